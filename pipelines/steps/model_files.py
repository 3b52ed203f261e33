"""What the steps `model` and `detections` read from files: the model, and the names of its classes."""

import ast
import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import xxhash

from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.io.locations import as_location, local_path
from gtpipe.perception.labels.class_lists import read_classes
from gtpipe.perception.model.schema import LabelTable, match_name
from gtpipe.pipelines.steps.declaration import TableOf
from gtpipe.sentis.models.composite import FusedModel
from gtpipe.sentis.models.graph import ModelGraph
from gtpipe.sentis.models.loader import ModelLoader

_MODELS_KEPT = 4
_MOST_NAMES_LENGTH = 1 << 20


class _APath:
    """The annotation rule of a setting that is a path."""

    def describe(self, plural: bool) -> str:
        return "a path"

    def accept(self, value: Any) -> str | None:
        return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


FilePath = Annotated[str | os.PathLike[str], _APath()]
ModelClasses = Sequence[str] | Annotated[Mapping[str, int], TableOf(int)] | FilePath | None
CLASSES_HELP = (
    "The names of the model's classes: all of them in order, or a file that lists them; or a table such as "
    "{ person = 1 }, of only those that you want, with the model's numbers. By default, those that the model names."
)


def path_from(folder: Path, typed: str | os.PathLike[str]) -> str:
    """Return the path of a file that a pipeline in that folder names."""
    if (path := local_path(as_location(os.fspath(typed).strip(), "path"))) is None:
        raise PipelineError(f"{typed} is in a bucket, but it must be on this machine. Download it.")
    # A pipeline that was written on Windows may have backslashes.
    return str((folder / str(path).replace("\\", "/")).absolute())


def with_files_in(folder: Path, table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's table, with `path` starting at the folder, and `classes` too if it names a file there."""

    def located(key: str, value: Any) -> Any:
        if not (isinstance(value, str | os.PathLike) and (name := match_name(key, ["path", "classes"]))):
            return value
        path = path_from(folder, value)
        return path if name == "path" or os.path.exists(path) else value  # noqa: PTH110 - it may be too long for Path

    return {key: located(str(key), value) for key, value in table.items()}


class ModelFile:
    """A loaded model, which all the plans of a process share."""

    def __init__(self, path: str, version: object) -> None:
        self.model = ModelLoader.load(path)
        self._weight_versions = [_version(file) for file in self.model.weight_files]
        digest = xxhash.xxh3_64(Path(path).read_bytes())
        for constant in self.model.constants:  # which may lie in other files
            digest.update(constant.weights.ravel().data)
        self.digest = digest.hexdigest()
        self.fused = functools.cache(self._fused)

    @staticmethod
    def at(path: str) -> "ModelFile":
        """Load the model, unless it was loaded before and none of its files has changed since."""
        version = _version(Path(path))
        file = _loaded(path, version)
        if file._weight_versions != [_version(each) for each in file.model.weight_files]:
            _loaded.cache_clear()
            file = _loaded(path, version)
        return file

    def _fused(self, outputs: tuple[str, ...]) -> FusedModel:
        """Make the op that gives these outputs or inner layers."""
        known = [each.name for each in self.model.outputs]
        inner = {name for layer in self.model.layers for name in layer.outputs if name}
        if unknown := [name for name in outputs if name not in {*known, *inner}]:
            raise PipelineError(f"The model has no output or layer '{unknown[0]}'. {suggest(unknown[0], known)}")
        return FusedModel(ModelGraph(self.model, outputs))

    @property
    def class_names(self) -> list[str]:
        """The classes that Ultralytics writes into its models, as "{0: 'person', ...}". Empty if there are none."""
        with contextlib.suppress(ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError):
            names = ast.literal_eval(self.model.metadata["names"][:_MOST_NAMES_LENGTH])
            if isinstance(names, dict | list):
                return [str(names[number]) for number in range(len(names))]
        return []


_loaded = functools.lru_cache(_MODELS_KEPT)(ModelFile)


def _version(path: Path) -> object:
    with contextlib.suppress(OSError):  # loading says what is wrong
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def classes_in_file(classes: ModelClasses) -> dict[str, Any]:
    """What a step adds to its settings if `classes` is a file, so that an edit of that file makes it another step."""
    return {"class_ids": dict(read_classes(classes).ids)} if isinstance(classes, str | os.PathLike) else {}


def numbered_classes(classes: ModelClasses, own: Sequence[str], count: int | None) -> dict[int, str]:
    """Return the wanted classes by the model's numbers. It has `count` classes, if that is known, and `own` names."""
    if isinstance(classes, Mapping):
        names = {number: name.strip() for name, number in classes.items()}
        if not names or len(names) < len(classes) or min(names) < 0 or (count and max(names) >= count):
            limit = f"from 0 to {count - 1}" if count else "from 0"
            raise PipelineError(f"'classes' must give each name a number of its own, {limit}, not {dict(classes)}.")
        return names
    if classes is None:
        names = dict(enumerate(own))
    elif isinstance(classes, str | os.PathLike):
        listed = read_classes(classes)
        first = 0 if listed.label_table is LabelTable.EXACT else 1
        names = {number - first: name for name, number in listed.ids.items()}
    else:
        names = {number: name.strip() for number, name in enumerate(classes)}
    if count and (classes is not None or own) and (length := max(names, default=-1) + 1) != count:
        raise PipelineError(
            f"The model has {count} classes, but {length} are named. Give 'classes' as a list of all, "
            "or as a table of some, such as { person = 1 }."
        )
    return names
