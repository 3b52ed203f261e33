"""Finding the sources that a path is or holds. Only names are read, so this is quick."""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gtpipe.errors import DataError, MissingPathError
from gtpipe.perception.io.locations import folders_in, is_file, is_folder, may_enter, names_in, read_each, storage_at
from gtpipe.perception.io.source_files import is_litter, storage_errors
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, Scope
from gtpipe.perception.readers.registry import reader_named, readers
from gtpipe.perception.store import is_store, names
from gtpipe.perception.store.export_list import unfinished_exports

# How far below a folder sources are looked for, and in how many folders. It may be a whole drive.
_MAX_DEPTH = 4
_MAX_SEARCHED = 20_000
_ARCHIVES = ".zip", ".tar", ".gz", ".7z"


class Found(NamedTuple):
    """A source that is not open yet."""

    reader: Reader
    path: Location


def search(paths: Sequence[Location]) -> list[list[Found]]:
    """Return the sources of each path. Raises DataError for a path that has none."""
    # A single source is listed in full in any case, so the quick test would save nothing.
    obvious = read_each(paths[0], _obvious_source, paths) if len(paths) > 1 else ([] for _ in paths)
    return [found or _sources_of(path) for path, found in zip(paths, obvious, strict=True)]


def is_result(folder: Location) -> bool:
    """Whether a folder is a dataset or an export that gtpipe wrote."""
    return is_file(folder / names.EXPORT_LIST) or is_store(folder)


def _sources_of(path: Location) -> list[Found]:
    """Return what `path` is, or else the sources inside it. What gtpipe made of them is passed over."""
    with storage_errors(path):
        if not path.exists():
            raise MissingPathError(f"{path} does not exist.{_similar_sibling(path)}")
        if is_folder(path / names.EXPORT_COMMITS) and unfinished_exports(storage_at(path)):
            raise DataError(
                f"{path} is an export that is still being put in place, or was stopped then. Run its command again."
            )
        here = _sources_at(path)
        if _is_scope(here, Scope.FOLDER):
            return here
        if not here and is_store(path):  # an unfinished one, of which opening says what to do
            return [Found(reader_named("dataset"), path)]
        below = dict(_sources_below(path)) if is_folder(path) else {}
    users = [found for found, made_by_gtpipe in below.items() if not made_by_gtpipe]
    inside = [found for found in users if found.reader.scope in (Scope.FOLDER, Scope.SHARED)]
    if _is_scope(here, Scope.SHARED):
        return list(dict.fromkeys([*here, *inside]))
    if not (inside or here):
        if len(sole := _outermost(users)) == 1 and _is_scope(sole, Scope.SOLE):
            return sole
        with storage_errors(path):
            if not users and (last := _sources_at(path, is_last=True)):
                return last
        raise _no_dataset(path, _outermost(list(below)))
    return sorted(inside, key=lambda found: found.path.parts) or here


def _sources_at(path: Location, is_last: bool = False) -> list[Found]:
    """Return what the first reader that recognises `path` finds there."""
    for reader in readers():
        if (reader.scope is Scope.LAST) == is_last and (paths := reader.find(path)):
            return [Found(reader, each) for each in paths]
    return []


def _obvious_source(path: Location) -> list[Found]:
    return next(([Found(reader, path)] for reader in readers() if reader.is_obvious(path)), [])


def _is_scope(found: Sequence[Found], scope: Scope) -> bool:
    return bool(found) and found[0].reader.scope is scope


def _outermost(found: Sequence[Found]) -> list[Found]:
    """Leave out the sources that lie in another, as a dataset's folder of annotations does."""
    paths = {each.path.parts for each in found}
    return [each for each in found if paths.isdisjoint(each.path.parts[:end] for end in range(len(each.path.parts)))]


def _sources_below(top: Location) -> Iterator[tuple[Found, bool]]:
    """Yield each source below a folder, breadth first, and whether gtpipe made it."""
    level, searched = [top], 0
    for _ in range(_MAX_DEPTH):
        children = [child for folder in level for child in _subfolders(folder)]
        level, searched = [], searched + len(children)
        if searched > _MAX_SEARCHED:
            raise DataError(f"{top} is not a dataset, and has too many folders to search. Give the runs themselves.")
        for child, obvious in zip(children, read_each(top, _obvious_source, children), strict=True):
            made_by_gtpipe = not obvious and is_result(child)
            here = obvious or _sources_at(child)
            for found in here:
                yield found, made_by_gtpipe
            if not (made_by_gtpipe or _is_scope(here, Scope.FOLDER)):
                level.append(child)


def _subfolders(folder: Location) -> list[Location]:
    children = (folder / name for name in sorted(folders_in(folder)) if not is_litter(name))
    return list(filter(may_enter, children))


def _no_dataset(path: Location, passed_over: Sequence[Found]) -> DataError:
    *formats, last = (reader.looks_for for reader in readers())
    problem = f"{path} is not a dataset. Looked for {', '.join(formats)} and {last}."
    if passed_over:
        inside = ", ".join(str(found.path) for found in passed_over[:5])
        return DataError(f"{problem} Give one or more of the folders inside it: {inside}")
    if path.suffix.casefold() in _ARCHIVES:
        return DataError(f"{problem} Unpack it first.")
    return DataError(problem if is_folder(path) else f"{problem} Give its folder.")


def _similar_sibling(path: Location) -> str:
    try:
        siblings = {name.casefold(): path.parent / name for name in names_in(path.parent)}
    except OSError:
        return ""
    near = difflib.get_close_matches(path.name.casefold(), siblings, n=1)
    return f" Did you mean '{siblings[near[0]]}'?" if near else ""
