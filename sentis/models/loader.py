"""`ModelLoader`, which reads ONNX files. It needs the package `onnx`, which is loaded only then."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING

from gtpipe.errors import ArgumentTypeError, DataError, MissingPathError, StorageError, UsageError
from gtpipe.sentis.models.model import Model

if TYPE_CHECKING:
    from gtpipe.sentis.models.onnx_file import OnnxFile

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit. A larger model keeps its weights in other files."""

ModelSource = str | os.PathLike[str] | bytes | IO[bytes]


def read_onnx(source: ModelSource) -> "OnnxFile":
    """Parse a model, whether or not it can run. Raises DataError if it is damaged or too large."""
    try:
        from gtpipe.sentis.models.onnx_file import OnnxFile
        from gtpipe.sentis.models.onnx_tensors import Damage
    except ImportError as error:
        remedy = "Install the onnx extra from your clone of gtpipe: pip install '.[onnx]'"
        raise UsageError(f"Reading a model needs onnx, which cannot be imported ({error}). {remedy}") from None
    path = _path_of(source)
    try:
        if path and not path.is_file():
            cause = "is a folder. Give the .onnx file in it" if path.is_dir() else "does not exist"
            raise MissingPathError(f"The model {path} {cause}.")
        content = _content(source, path)
        if content is None:
            raise Damage("it is larger than the 2 GiB that an ONNX file may be. Export it with external weights")
        if content.startswith(b"version https://git-lfs"):
            raise Damage("it is only a pointer of Git LFS. Fetch the model with `git lfs pull`")
        return OnnxFile(content, path)
    except Damage as damage:
        raise DataError(f"{path or 'The model'}: {damage}.") from None
    except MissingPathError:
        raise
    except OSError as error:
        raise StorageError(f"{error.filename or path or 'The model'} cannot be read: {error.strerror}.") from None


def _path_of(source: ModelSource) -> Path | None:
    return Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None  # noqa: PTH111


def _content(source: ModelSource, path: Path | None) -> bytes | None:
    """Return the bytes, or None if there are too many."""
    if path:
        return path.read_bytes() if path.stat().st_size <= MAX_FILE_BYTES else None
    content = source.read(MAX_FILE_BYTES + 1) if hasattr(source, "read") else source
    if not isinstance(content, bytes):
        raise ArgumentTypeError(f"A model is a path, bytes or a binary stream, not {source!r:.80}.")
    return content if len(content) <= MAX_FILE_BYTES else None


def listed(unsupported: Mapping[str, int]) -> list[str]:
    """Put each unsupported thing into words, with how often it occurs."""
    return [what if count == 1 else f"{what} ({count:,} times)" for what, count in sorted(unsupported.items())]


class ModelLoader:
    """Reads models."""

    @staticmethod
    def load(source: ModelSource) -> Model:
        """Read an ONNX model from a path, bytes or a binary stream. External weights must lie in its folder.

        Raises DataError if it is damaged, or has any operator, attribute or type that cannot run. That lists them all.
        """
        file = read_onnx(source)
        if file.unsupported:
            place, missing = _path_of(source) or "The model", "; ".join(listed(file.unsupported))
            raise DataError(f"{place} needs what is not supported: {missing}. Export it without these.")
        return file.model
