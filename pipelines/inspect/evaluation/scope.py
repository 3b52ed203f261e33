"""Which capture a prediction is for, and which captures are scored."""

import copy
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.io.locations import absolute, as_location, is_file, is_folder
from gtpipe.perception.labels.keys import first_places
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Key, Progress, Source, all_records
from gtpipe.perception.model.column_names import FILE
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import PASTING_STEPS, Provenance, outlines
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.readers.photos import files
from gtpipe.perception.readers.photos.keys import Exported, OwnExport
from gtpipe.perception.store.names import EXPORT_SOURCES
from gtpipe.perception.views.scenes import record_scenes, run_digests
from gtpipe.perception.views.splits import has_splits
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.inspect.evaluation.reading import Workers

_IMAGE_ID = "image_id"
_READABLE_EXPORTS = "coco", "yolo", "yolo-seg", "yolo-pose", "yolo-obb", "voc"
_NOT_CHOSEN, _NOT_IN_SOURCE = -1, -2
_MOST_FOLDERS_UP = 5
_GIVE_THE_EXPORT = "If the predictions are for an export of this source, give its folder with `export=`."


def export_around(path: Location) -> Location | None:
    """The export that `path` is, or lies in."""
    path = absolute(path)
    folders = [path] if is_folder(path) else []
    while len(folders) < _MOST_FOLDERS_UP and path.parent != path:
        folders.append(path := path.parent)
    return next((folder for folder in folders if is_file(folder / EXPORT_SOURCES)), None)


def keys_of(source: Source) -> list[tuple[Any, ...]]:
    """The values of all key columns in each row. A crop of an object has one more than its capture."""
    names = [column.name for column in source.schema.of_kind(*kinds.KEYS)]
    return list(zip(*all_records(source, names).select(names).to_pydict().values(), strict=True))


class Scope:
    """The captures that the model saw, and their places among those that the user chose.

    Given an export, the truth is the export's own labels, since only those have been through its steps. The source
    then adds what else is known of each object.
    """

    def __init__(self, chosen: Subset, given: Subset, export: object, progress: Progress | None) -> None:
        self.chosen, self._given, self.is_exported = chosen, given, export is not None
        self.notes: list[str] = []
        places = np.full(len(chosen.whole), _NOT_CHOSEN)
        places[chosen.row_array()] = np.arange(len(chosen))
        self.truth: Source = chosen.whole
        self.schema = chosen.schema
        """The truth's columns that may be used."""
        self.known_columns = set(chosen.schema)
        """The source's columns that say what is true."""
        self.places: Array = places
        """For each row of `truth`, its place in `chosen`. Negative if it has none."""
        if export is not None:
            self.truth = _opened_export(as_location(export, "export"), progress)
            self.schema = self.truth.schema
            self._check_runs()
            self._check_objects_are_the_sources()
            rows = {key: row for row, key in enumerate(keys_of(chosen.whole))}
            # Crops of objects lead to their capture, unless the source's rows are crops too.
            length = len(chosen.whole.schema.of_kind(*kinds.KEYS))
            found = np.array([rows.get(_key(line)[:length], -1) if line else -1 for line in self.lines], np.int64)
            self.places = np.where(found < 0, _NOT_IN_SOURCE, places[found])

    def set_aside(self, name: str) -> None:
        """Stop counting a column as truth, since it holds the predictions."""
        self.known_columns.discard(name)
        others = (each for each in self.schema.values() if each.name != name)
        self.schema = Schema(
            replace(each, superseded_by=None) if each.superseded_by == name else each for each in others
        )

    @cached_property
    def provenance(self) -> Provenance:
        """The source's, with its scenes."""
        source = copy.copy(self.chosen.whole)
        record_scenes(source)
        return source.provenance

    @cached_property
    def lines(self) -> Sequence[Exported | None]:
        """What each row of `truth` has in sources.jsonl. Empty unless it is an export."""
        is_one = self.truth.format in _READABLE_EXPORTS and len(self.truth.roots) == 1
        if not (is_one and (root := export_around(self.truth.roots[0]))):
            return []
        return list(map(OwnExport(root).of, self._column(FILE)))

    def _column(self, name: str) -> list[Any]:
        return list(all_records(self.truth, [name])[name].to_pylist()) if name in self.truth.schema else []

    def _check_runs(self) -> None:
        """Raise if the export is of another run of the same name. Unity calls every run `solo`."""
        own, exported = run_digests(self.provenance), run_digests(self.truth.provenance)
        if others := sorted(run for run in own.keys() & exported.keys() if own[run] != exported[run]):
            raise ArgumentError(
                f"The export {self.truth.roots[0]} was made from another run called '{others[0]}' than the source's. "
                "Give the source that it was made from, or give the export itself as the source."
            )

    def _check_objects_are_the_sources(self) -> None:
        """Raise if a step has brought objects of other captures into the export, with ids that mean others here."""
        earlier = outlines(self.chosen.whole.provenance)
        steps = [name for each in outlines(self.truth.provenance) if each not in earlier for name in each["steps"]]
        if pasting := [name for name in PASTING_STEPS if name in steps]:
            raise ArgumentError(
                f"The export {self.truth.roots[0]} has been through '{pasting[0]}', so its objects cannot be found in "
                "the source. Give the export itself as the source, or a dataset that it was converted from."
            )

    @property
    def has_string_ids(self) -> bool:
        return _IMAGE_ID in self.schema and self.schema[_IMAGE_ID].kind == kinds.TEXT

    def rows_of_ids(self, ids: Sequence[int | str], place: str) -> Array:
        """The row of each of COCO's image ids: as the source states them, or else as its export would have them."""
        stated: Iterable[Any] = map(image_id, range(len(self.truth)))
        if self.lines:
            stated = (line and line.id for line in self.lines)
        elif _IMAGE_ID in self.schema:
            stated = self._column(_IMAGE_ID)
        else:
            self._check_ids_are_no_names(set(map(str, ids)), place)
        return self._rows_of(ids, str, stated, f"{place}: the source has no image with the id")

    def _check_ids_are_no_names(self, ids: set[str], place: str) -> None:
        """Raise if ids could be rows or numbered files. Older Ultralytics gives 000012.jpg the id 12."""
        stems = (_stem(name or "") for name in self._column(FILE))
        numbered = {str(int(stem)): row for row, stem in enumerate(stems) if stem.isdecimal()}
        if ids <= numbered.keys() and any(id_ != str(image_id(numbered[id_])) for id_ in ids):
            raise DataError(
                f"{place}: its image ids could count the source's rows from 1, or be the numbers in the images' "
                "names. Give each result a 'file_name', or give Ultralytics' text files."
            )

    def rows_of_names(self, names: Sequence[str], place: str) -> Array:
        """The row of each image, by its file's name with or without the suffix."""
        return self._rows_of(names, _stem, self._column(FILE), f"{place}: the source has no image called")

    def _rows_of(
        self, wanted: Sequence[Any], plain: Callable[[Any], Hashable], stated: Iterable[Any], problem: str
    ) -> Array:
        candidates: dict[Hashable, list[int]] = defaultdict(list)
        for row, value in enumerate(stated):
            if value is not None:
                candidates[plain(value)].append(row)
        rows = {}
        for value in dict.fromkeys(wanted):
            if not (own := candidates.get(plain(value))):
                remedy = "Give the export that the model ran on." if self.lines else _GIVE_THE_EXPORT
                raise DataError(f"{problem} {value!r:.200}. {remedy}")
            # Each split of a dataset may count its images from 0.
            if len(own := [row for row in own if self.places[row] >= 0] or own[:1]) > 1:
                raise ArgumentError(
                    f"Several images are known as {value!r:.200}: {self.key(own[0])}, and {self.key(own[1])}. "
                    "Choose the captures that were predicted, as with `where=\"split = 'val'\"`."
                )
            rows[value] = own[0]
        return np.fromiter(map(rows.__getitem__, wanted), np.int64, len(wanted))

    def rows_of_keys(self, other: Source, rows: Array, place: str) -> Array:
        """The row of the truth that has the key of each of these rows of another source."""
        own, keys = {key: row for row, key in enumerate(keys_of(self.truth))}, keys_of(other)
        found = np.array([own.get(keys[row], -1) for row in rows.tolist()], np.int64)
        if (found < 0).any():
            raise DataError(
                f"{place}: the source has no capture {Key(*keys[rows[found.argmin()]][: len(KEYS)])}. "
                "Each row of predictions needs the run, sequence, step and sensor of its capture."
            )
        return found

    def given_rows(self, rows: Array) -> Array:
        """The numbers of these rows of the truth in the source as the user gave it, before `where` chose some."""
        return first_places(self._given.row_array(), self.chosen.row_array()[self.places[rows]]).astype(np.int64)

    def key(self, row: int) -> Key:
        return self.truth.read([int(row)], []).key(0)

    def scored_rows(self, named: Array, is_complete: bool, saw_all: bool = False) -> Array:
        """The rows of the truth to score, given those that the predictions name.

        If those are not `complete`, as in files that list only what was found, the model is taken to have seen
        every split in which it found something, but for captures without an image, unless it `saw_all`.
        """
        if len(strangers := named[self.places[named] == _NOT_IN_SOURCE]):
            raise ArgumentError(
                f"The export has a capture that the source lacks: {self.key(strangers[0])}. "
                "Give the source that it was made from, or give the export itself as the source."
            )
        is_chosen, is_named = self.places >= 0, np.isin(np.arange(len(self.places)), named)
        if outside := int(np.count_nonzero(is_named & ~is_chosen)):
            if not (is_named & is_chosen).any():
                raise ArgumentError(
                    f"The predictions are for {outside:,} captures, and none of those was chosen. Check `where=`."
                )
            self.notes.append(f"Captures that have predictions but were not chosen, and are not scored: {outside:,}.")
        if is_complete:
            if lacking := int(np.count_nonzero(is_chosen & ~is_named)):
                self.notes.append(f"Captures that the model was not run on, and that are not scored: {lacking:,}.")
            return np.flatnonzero(is_chosen & is_named)
        if has_splits(self.truth.schema) and len(named):
            splits = Subset.of(self.truth).splits()
            seen = sorted(splits.filter(pa.array(is_named & is_chosen)).unique().to_pylist())
            if (is_chosen & ~(is_seen := np.isin(splits.to_numpy(), seen))).any():
                self.notes.append(f"Only the splits that have predictions are scored: {', '.join(seen)}.")
            is_chosen &= is_seen
        unseen = [] if saw_all or not len(named) else self._without_image(np.flatnonzero(is_chosen & ~is_named))
        # A prediction for a capture without an image shows that the model had images which this copy lacks.
        if unseen and not self._without_image(named):
            self.notes.append(f"Captures with no image and no prediction, which are not scored: {len(unseen):,}.")
            is_chosen[unseen] = False
        if silent := int(np.count_nonzero(is_chosen & ~is_named)):
            self.notes.append(
                f"Captures with no prediction, whose objects count as missed: {silent:,} of {is_chosen.sum():,}. "
                "If the model did not see them, leave them out with `where=`."
            )
        return np.flatnonzero(is_chosen)

    def _without_image(self, rows: Array) -> list[int]:
        """Those of these rows of the truth whose image is missing. There are none if it has no column of images."""
        if not (names := [column.name for column in self.truth.schema.of_kind(kinds.RGB)]):
            return []

        def missing(places: Array) -> list[int]:
            own = rows[places].tolist()
            tensors = self.truth.read(own, names).tensors
            return [row for at, row in enumerate(own) if all(tensors[name][at] is None for name in names)]

        # Damage is dealt with when the truth is read.
        parts, _ = Workers(1, skips_damage=True).map("", missing, len(rows), Schema([]))
        return [row for part in parts for row in part]


def _opened_export(path: Location, progress: Progress | None) -> Source:
    sources = find_sources(str(path))
    if not (root := export_around(path)) or OwnExport(root).summary.get("format") not in _READABLE_EXPORTS:
        raise ArgumentError(f"`export=` takes the folder of a COCO, YOLO or VOC export by gtpipe, and {path} is none.")
    return sources.open(progress=progress).whole


def _key(line: Exported) -> tuple[Any, ...]:
    return line.run, line.sequence, line.step, line.sensor, line.object


def _stem(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("\\", "/").rpartition("/")[2].casefold()
    return files.stem_of(name) if files.is_image(name) else name
