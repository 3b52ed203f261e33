"""Opening what a user gave as `src`, and merging it if it is several sources."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gtpipe.errors import ArgumentError, GtpipeWarning, MissingPathError
from gtpipe.perception.io.locations import absolute, as_location, as_locations, is_folder, real
from gtpipe.perception.io.source_files import storage_errors
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.distributed_map import distributed_map, parallelises_across
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import CAMERA, HIERARCHY, INSTANCE, INSTANCES, OCCLUSION, RGB
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.readers.base import ReadOptions
from gtpipe.perception.readers.common.search import Found, search
from gtpipe.perception.views.declarations import Kinds, with_kinds
from gtpipe.perception.views.embedded_tensors import TensorDeclarations, WithTensors, parse_declarations
from gtpipe.perception.views.merge import MergedSource
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import with_split_of_part, without_null_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits
from gtpipe.perception.views.subset import Subset

_Part = Found | Subset

# Steps consult columns of these kinds even where the user has not chosen them.
_CONSULTED = RGB, CAMERA, INSTANCE, INSTANCES, HIERARCHY, OCCLUSION


class _Item(NamedTuple):
    """One path or dataset that the user gave. A folder may be several parts, and datasets may share one."""

    parts: Sequence[int]
    subset: Subset | None


class Sources:
    """The sources that a user gave: found, but not yet read. Iterating gives each of them on its own."""

    def __init__(self, parts: Sequence[_Part], items: Sequence[_Item] = (), images: Location | None = None) -> None:
        self._parts, self._items, self._images = parts, items, images
        self._merge: MergedSource | None = None

    @classmethod
    def find(cls, given: Sequence[object], images: object = None) -> "Sources":
        """Look up the paths among `given`, whose other items are subsets. Raises if a capture would come twice."""
        if not given:
            raise ArgumentError("'src' is an empty list. Give at least one path.")
        found = iter(search(as_locations((each for each in given if not isinstance(each, Subset)), "src")))
        parts: list[_Part] = []
        items = []
        for each in given:
            if isinstance(each, Subset):
                items.append(_Item([_add_subset(parts, each)], each))
            else:
                own = next(found)
                items.append(_Item(range(len(parts), len(parts) + len(own)), None))
                parts += own
        _check_distinct(parts)
        return cls(parts, items, None if images is None else _image_folder(images, parts))

    def __iter__(self) -> Iterator["Sources"]:
        return (Sources([part], images=self._images) for part in self._parts)

    @property
    def paths(self) -> list[Location]:
        """The file or folder of each source."""
        return [path for part in self._parts for path in _paths(part)]

    @property
    def roots(self) -> list[Location]:
        """The files and folders that hold all that is read."""
        return [root for part in self._parts for root in _roots(part)]

    def open(
        self,
        *,
        skip_damaged: bool = False,
        progress: Progress | None = None,
        tensors: TensorDeclarations = (),
        kinds: Kinds | None = None,
        assign_splits: bool = True,
        warn: bool = False,
        cache_folder: Path | None = None,
    ) -> Subset:
        """Open the sources as one.

        Args:
            skip_damaged: list a damaged file in the source's `skipped` instead of raising.
            tensors, kinds: as for `gtpipe.open`.
            assign_splits: in a merge of sources with and without splits, give the rows of the latter theirs.
                A caller that has the user's split options turns this off, and calls `with_splits` itself.
            warn: issue a GtpipeWarning for what was skipped or worked around, unless all was open already.
            cache_folder: as for `ReadOptions`.
        """
        declared, options = parse_declarations(tensors), ReadOptions(skip_damaged, progress, self._images, cache_folder)
        is_merge = len(self._parts) > 1
        subset = self._merged(options) if is_merge else _opened(options, self._parts[0])
        source = with_kinds(WithTensors(subset.whole, declared) if declared else subset.whole, kinds)
        if is_merge and assign_splits:
            source = with_splits(source, SplitOptions())
        if warn and any(isinstance(part, Found) for part in self._parts):
            _warn(source)
        if subset.columns is None:
            return replace(subset, whole=source)
        return Subset(source, subset.rows, (*subset.columns, *(column.name for column in declared.values())))

    def places_in(self, opened: Subset) -> list[Array]:
        """For each item that was given, where its rows are among those that `open` has returned, in its own order."""
        if len(self._items) == 1:
            return [np.arange(len(opened))]
        found, chosen = [], opened.row_array()
        for parts, subset in self._items:
            rows = self._merge.rows_from(parts) if self._merge else np.arange(len(opened.whole))
            found.append(np.searchsorted(chosen, rows if subset is None else rows[subset.row_array()]))
        return found

    def _merged(self, options: ReadOptions) -> Subset:
        """Merge the whole sources and then choose rows, so that no key or split depends on which are chosen."""
        if parallelises_across(len(self._parts)):
            subsets = []
            for subset in distributed_map(partial(_opened_for_a_merge, options._replace(progress=None)), self._parts):
                subsets.append(subset)
                options.report("Scanning sources", len(subsets), len(self._parts))
        else:
            subsets = [_opened_for_a_merge(options, part) for part in self._parts]
        titles = [next(iter(_paths(part)), Path("dataset")) for part in self._parts]
        merged = MergedSource([(title, subset.whole) for title, subset in zip(titles, subsets, strict=True)])
        merged.roots, self._merge = self.roots, merged
        rows = _chosen_rows(merged, subsets)
        if all(subset.columns is None for subset in subsets):
            return Subset(merged, rows)
        # A column is shown if any source shows it. One that the merge has renamed is in neither set.
        shown = {name for subset in subsets for name in subset.offered}
        hidden = {name for subset in subsets for name in subset.whole.schema} - shown
        return Subset(merged, rows, tuple(name for name in merged.schema if name not in hidden))


def _image_folder(images: object, parts: Sequence[_Part]) -> Location:
    """Check the argument `images`."""
    folder, (part, *others) = as_location(images, "images"), parts
    if others:
        raise ArgumentError(
            "`images=` is for one source, since several may name their images alike. Convert each on its own, and "
            "merge the results."
        )
    if not (isinstance(part, Found) and part.reader.takes_images):
        raise ArgumentError("`images=` is for the path of a Unity run, or of COCO or VOC labels. Leave it out.")
    if not is_folder(folder):
        raise MissingPathError(f"`images=` names {folder}, but there is no such folder.")
    return absolute(folder)


def _paths(part: _Part) -> Sequence[Location]:
    return [part.path] if isinstance(part, Found) else part.whole.roots


def _roots(part: _Part) -> Sequence[Location]:
    return [part.reader.root_of(part.path)] if isinstance(part, Found) else part.whole.roots


def _add_subset(parts: list[_Part], new: Subset) -> int:
    """Add a subset, and return its place. Different rows of one source, such as two of its splits, are joined."""
    for at, old in enumerate(parts):
        if isinstance(old, Subset) and _identity(old) == _identity(new):
            rows = np.union1d(old.row_array(), new.row_array())
            if len(rows) == len(old) + len(new):
                parts[at] = replace(old, rows=rows)
                return at
    parts.append(new)
    return len(parts) - 1


def _identity(subset: Subset) -> object:
    whole = subset.whole
    return list(map(real, whole.roots)) or id(whole), len(whole), whole.schema, subset.schema


def _check_distinct(parts: Sequence[_Part]) -> None:
    by_path: dict[Location, _Part] = {}
    for part in parts:
        for path in dict.fromkeys(_paths(part)):
            if real(path) in by_path:
                raise ArgumentError(f"{path} is given twice, and would be merged with itself. Name it once.")
            by_path[real(path)] = part
    for path, part in by_path.items():
        outer = by_path.get(path.parent, part)
        if outer is not part and isinstance(part, Found) and part.reader.is_part_of_parent(part.path):
            raise ArgumentError(
                f"{part.path} is a part of {_paths(outer)[0]}, and would be merged with itself. Name one."
            )


def _opened(options: ReadOptions, part: _Part) -> Subset:
    if isinstance(part, Subset):
        return part
    with storage_errors(part.path):
        source = part.reader.open(part.path, options)
        source.roots = _roots(part)
        return Subset.of(with_split_of_part(source))


def _opened_for_a_merge(options: ReadOptions, part: _Part) -> Subset:
    """Open a part with only the columns that were chosen or that steps consult.

    Its scenes are recorded now, so that the merge cannot change them.
    """
    subset = _opened(options, part)
    source = copy.copy(subset.whole)
    record_scenes(source)
    source = without_null_splits(source)
    if subset.columns is not None:
        source.schema = Schema([*subset.with_split_column().offered.values(), *source.schema.of_kind(*_CONSULTED)])
    return replace(subset, whole=source)


def _chosen_rows(merged: MergedSource, subsets: Sequence[Subset]) -> range | Array:
    """The rows of the merge of their whole sources that these subsets have, in key order."""
    is_chosen = np.ones(len(merged), bool)
    for at, subset in enumerate(subsets):
        if subset.source_rows is not None:
            is_chosen[np.delete(merged.rows_from([at]), subset.source_rows)] = False
    return range(len(merged)) if is_chosen.all() else np.flatnonzero(is_chosen)


def _warn(source: Source) -> None:
    messages = list(source.warnings)
    if source.skipped:
        (what, reason), *others = source.skipped
        more = f", and {len(others):,} more" if others else ""
        messages.insert(0, f"Left out {what}: {reason}{more}.")
    for message in messages:
        warnings.warn(message, GtpipeWarning, stacklevel=4)
