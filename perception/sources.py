"""Telling what a path holds, and opening it."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, MissingPathError
from gtpipe.perception.captures import Progress, Source
from gtpipe.perception.formats.files import storage_errors
from gtpipe.perception.formats.solo import SoloSource, is_sequence_folder, is_solo
from gtpipe.perception.store import StoreSource, is_store

PathLike = str | os.PathLike[str]

# Hints look into a folder's children, and the folder may be anything.
_MAX_CHILDREN_SEARCHED = 200


class _Format(NamedTuple):
    looks_like: str
    matches: Callable[[Path], bool]
    open: Callable[[Path, bool, Progress | None], Source]


_FORMATS = (
    _Format("a gtpipe dataset (manifest/*.json)", is_store, lambda path, *_: StoreSource(path)),
    _Format(
        "a SOLO folder (sequence.*/step*.frame_data.json)",
        is_solo,
        lambda path, skip, progress: SoloSource(path, skip_damaged=skip, progress=progress),
    ),
)


def open_source(
    src: PathLike | Sequence[PathLike],
    *,
    skip_damaged: bool = False,
    progress: Progress | None = None,
    tensors: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
) -> Source:
    """Open a path as the first format that it matches, or several paths as one merged source."""
    paths = list(src) if isinstance(src, list | tuple) else [src]
    if len(paths) != 1 or tensors or kinds:
        raise ArgumentError("Give one source, with no tensors or kinds declared.")
    path = paths[0]
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected the path of a dataset, but got {type(path).__name__}.")
    path = Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for an unknown "~name"
    with storage_errors(path):
        if not path.exists():
            raise MissingPathError(f"{path} does not exist.{_near_sibling(path)}")
        found = _format_of(path)
        if found is None:
            raise DataError(_why_not_a_dataset(path))
    return found.open(path, skip_damaged, progress)


def _format_of(path: Path) -> _Format | None:
    return next((known for known in _FORMATS if known.matches(path)), None)


def _near_sibling(path: Path) -> str:
    siblings = {sibling.name.casefold(): sibling for sibling in path.parent.glob("*")}
    near = difflib.get_close_matches(path.name.casefold(), siblings, n=1)
    return f" Did you mean '{siblings[near[0]]}'?" if near else ""


def _why_not_a_dataset(path: Path) -> str:
    if any(path.glob("Dataset*/captures_*.json")) or any(path.glob("captures_*.json")):
        return f"{path} is in Perception's legacy format, which gtpipe does not read yet. It reads SOLO."
    if is_sequence_folder(path):
        return f"{path} is one sequence of a SOLO run. Give the run's folder: {path.resolve().parent}"
    problem = f"{path} is not a dataset. Looked for {' and '.join(known.looks_like for known in _FORMATS)}."
    if not path.is_dir():
        return f"{problem} Give a folder, not a file."
    children = sorted(islice(path.iterdir(), _MAX_CHILDREN_SEARCHED))
    runs = [str(child) for child in children if os.access(child, os.R_OK) and _format_of(child)]
    return f"{problem} Give a folder inside it: {', '.join(runs[:5])}" if runs else problem
