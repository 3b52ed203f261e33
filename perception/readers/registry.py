"""Telling what a path holds, and opening it."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentError, DataError, MissingPathError
from gtpipe.perception.io.locations import (
    Location,
    as_locations,
    folders_in,
    is_file,
    is_folder,
    may_enter,
    names_in,
    read_each,
    real,
)
from gtpipe.perception.io.source_files import is_litter, storage_errors
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.distributed_map import go_round, spread
from gtpipe.perception.readers import tensors as own_tensors
from gtpipe.perception.readers.legacy import LegacyRun, json_folders
from gtpipe.perception.readers.solo import RunSource, SoloRun, is_solo
from gtpipe.perception.readers.solo.embedded import parse_declarations, with_tensors
from gtpipe.perception.readers.solo.layout import is_sequence_folder, starts_as_a_run
from gtpipe.perception.store import StoreSource, is_store, names
from gtpipe.perception.store.export_list import unfinished_exports
from gtpipe.perception.store.files import Files
from gtpipe.perception.views.declarations import Kinds, with_kinds
from gtpipe.perception.views.merge import MergedSource
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import with_split_of_part, without_null_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

# How far below a folder runs are looked for, and in how many folders. It may be a whole drive.
_MAX_DEPTH = 4
_MAX_SEARCHED = 20_000
_LOOKED_FOR = (
    "a gtpipe dataset (manifest/*.json), a SOLO run (sequence.*/step*.frame_data.json), a legacy run "
    f"(Dataset*/captures_*.json) and files of tensors ({', '.join(own_tensors.SUFFIXES)})"
)


class OnError(NamedEnum):
    STOP = "stop"
    SKIP = "skip"


class Found(NamedTuple):
    """A source that is not open yet."""

    path: Location
    open: Callable[..., Source]
    """Takes `skip_damaged` and `progress`."""
    root: Location | None = None
    """The folder of all its files, where that is not `path`."""


def open_source(
    src: Paths,
    *,
    skip_damaged: bool = False,
    progress: Progress | None = None,
    tensors: Sequence[str] | Mapping[str, str] = (),
    kinds: Kinds | None = None,
) -> Source:
    """Open a path as the format that it holds, or several paths as one merged source."""
    source = open_found(find_sources(src), skip_damaged=skip_damaged, progress=progress, tensors=tensors, kinds=kinds)
    return with_splits(source, SplitOptions())


def open_found(
    found: Sequence[Found],
    *,
    skip_damaged: bool,
    progress: Progress | None,
    tensors: Sequence[str] | Mapping[str, str],
    kinds: Kinds | None,
) -> Source:
    """In a merge, the rows of a source without splits have a null split until `with_splits` gives them one."""
    declared = parse_declarations(tensors)
    open_one = _opened if len(found) == 1 else _opened_for_a_merge
    if go_round(len(found)):
        sources = []
        for opened in spread(partial(open_one, skip_damaged, None), found):
            sources.append(opened)
            if progress:
                progress("Scanning sources", len(sources), len(found))
    else:
        sources = [open_one(skip_damaged, progress, each) for each in found]
    parts = [(each.path, opened) for each, opened in zip(found, sources, strict=True)]
    source = parts[0][1] if len(parts) == 1 else MergedSource(parts)
    source.roots = [each.root or each.path for each in found]
    return with_kinds(with_tensors(source, declared), kinds)


def _opened(skip_damaged: bool, progress: Progress | None, found: Found) -> Source:
    with storage_errors(found.path):
        return with_split_of_part(found.open(skip_damaged=skip_damaged, progress=progress))


def _opened_for_a_merge(skip_damaged: bool, progress: Progress | None, found: Found) -> Source:
    """Scenes are recorded first, so that they do not depend on what the source is merged with."""
    source = _opened(skip_damaged, progress, found)
    record_scenes(source)
    return without_null_splits(source)


def find_sources(src: Paths) -> list[Found]:
    """What these paths are or hold. This is quick: nothing is read but names."""
    paths = as_locations(src if isinstance(src, list | tuple) else [src], "src")
    if not paths:
        raise ArgumentError("'src' is an empty list. Give at least one path.")
    found: dict[Location, Found] = {}
    # One source is listed whole in any case.
    are_runs = read_each(paths[0], starts_as_a_run, paths) if len(paths) > 1 else [False]
    for path, is_run in zip(paths, are_runs, strict=True):
        with storage_errors(path):
            if not (is_run or path.exists()):
                raise MissingPathError(f"{path} does not exist.{_near_sibling(path)}")
            for each in [_solo_run(path)] if is_run else _within(path):
                if found.setdefault(real(each.path), each) is not each:
                    raise ArgumentError(f"{each.path} is given twice, and would be merged with itself. Name it once.")
    for real_path, each in found.items():
        if (run := found.get(real_path.parent)) and run is not each and is_sequence_folder(each.path):
            raise ArgumentError(f"{each.path} is a part of {run.path}, and would be merged with itself. Name one.")
    return list(found.values())


def _within(path: Location) -> list[Found]:
    """What `path` is, or else the runs in it. What gtpipe made of them may lie beside them, and is not read."""
    if is_folder(path / names.EXPORT_COMMITS) and unfinished_exports(Files.at(path)):
        raise DataError(
            f"{path} is an export that is still being put in place, or was stopped then. Run its command again."
        )
    if own := _runs_at(path):
        # A SOLO run warns of runs inside it. A legacy run's folders simply lie beside other runs.
        return own if is_solo(path) else [*own, *_runs_beside(own, path)]
    if (is_store(path) or not is_folder(path)) and (own := _others_at(path)):
        return own
    found = list(_search(path)) if is_folder(path) else []
    runs, others = ([each for each, is_unitys in found if is_unitys is wanted] for wanted in (True, False))
    if own := sorted(runs, key=lambda each: each.path.parts) or _others_at(path):
        return own
    problem = f"{path} is not a dataset. Looked for {_LOOKED_FOR}."
    if others:
        inside = ", ".join(str(each.path) for each in others[:5])
        raise DataError(f"{problem} Give one or more of the folders inside it: {inside}")
    if path.suffix.casefold() in (".zip", ".tar", ".gz", ".7z"):
        raise DataError(f"{problem} Unpack it first.")
    raise DataError(problem if is_folder(path) else f"{problem} Give its folder.")


def _runs_at(path: Location) -> list[Found]:
    if _is_finished_store(path):
        return []
    if is_solo(path):
        return [_solo_run(path)]
    runs = {folder: LegacyRun(folder) for folder in json_folders(path)}
    return [Found(folder, partial(RunSource, run), run.root) for folder, run in runs.items()]


def _solo_run(path: Location) -> Found:
    return Found(path, partial(RunSource, SoloRun(path)))


def _runs_beside(legacy: Sequence[Found], folder: Location) -> list[Found]:
    known = {each.path for each in legacy}
    return [each for each, is_unitys in _search(folder) if is_unitys and each.path not in known]


def _others_at(path: Location) -> list[Found]:
    # An export stays readable while a dataset is being written over it.
    if own_tensors.holds_tensors(path) and not _is_finished_store(path):
        return [Found(path, partial(own_tensors.open_tensors, path))]
    return [Found(path, lambda **_: StoreSource(path))] if is_store(path) else []


def _is_finished_store(path: Location) -> bool:
    return is_folder(path / names.MANIFESTS) and is_store(path)


def _search(top: Location) -> Iterator[tuple[Found, bool]]:
    """The sources below a folder, and whether Unity wrote each."""
    level, searched, seen = [top], 0, set()
    for _ in range(_MAX_DEPTH):
        children = [child for folder in level for child in _subfolders(folder)]
        level, searched = [], searched + len(children)
        if searched > _MAX_SEARCHED:
            raise DataError(f"{top} is not a dataset, and has too many folders to search. Give the runs themselves.")
        for child, is_run in zip(children, read_each(top, starts_as_a_run, children), strict=True):
            if is_run:
                yield _solo_run(child), True
                continue
            is_gtpipes = is_file(child / names.EXPORT_LIST) or is_store(child)
            runs = [] if is_gtpipes else _runs_at(child)
            for each in runs or _runs_at(child) or _others_at(child):
                if each.path not in seen:  # a legacy run is found from its own folder, and again from its JSON's
                    seen.add(each.path)
                    yield each, bool(runs)
            if not (is_gtpipes or (runs and is_solo(child))):
                level.append(child)


def _subfolders(folder: Location) -> list[Location]:
    found = [folder / name for name in sorted(folders_in(folder)) if not is_litter(name)]
    return list(filter(may_enter, found))


def _near_sibling(path: Location) -> str:
    try:
        siblings = {name.casefold(): path.parent / name for name in names_in(path.parent)}
    except OSError:
        return ""
    near = difflib.get_close_matches(path.name.casefold(), siblings, n=1)
    return f" Did you mean '{siblings[near[0]]}'?" if near else ""
