"""Finding the detections of captures in whichever labels they have. Exports and training targets both use it."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.boxes import NO_ID, UNCLASSED, UNSEEN, Detections, Search, find_boxes, listed_in
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.classes import OTHER_CLASS, own_classes
from gtpipe.perception.labels.column_choice import ColumnChooser, RunLabelers
from gtpipe.perception.labels.id_maps import components
from gtpipe.perception.labels.keys import is_among
from gtpipe.perception.labels.masks import BlankMasks, InstanceMask, InstanceMaskColumns, MaskReader, class_map
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.provenance import Provenance, pipelines
from gtpipe.perception.model.schema import Column

_NO_LABELS = "it has no labels, which is not the same as showing no object"
_STAND_INS = {kinds.KEYPOINTS: "keypoints", kinds.SEMANTIC: "a semantic mask"}


class Detector:
    """Finds a run's objects in its box labelers, or else in its instance mask, or else in a kind of `stand_ins`.

    Args:
        first_class: the number of the first class.
        with_masks: whether the objects' masks are used too, so that a doubt about which mask it is must be settled.
        needs_masks: whether boxes alone are of no use. A run without an instance mask then takes a semantic one.
        background: whether the class number 0 is kept for the background.
    """

    def __init__(
        self,
        chooser: ColumnChooser,
        first_class: int,
        stand_ins: Sequence[Kind] = (kinds.KEYPOINTS, kinds.SEMANTIC),
        *,
        with_masks: bool = False,
        needs_masks: bool = False,
        background: bool = False,
    ) -> None:
        if needs_masks:
            stand_ins, with_masks = [kinds.SEMANTIC], True
        only_semantic = kinds.SEMANTIC in stand_ins and chooser.has_pick(kinds.SEMANTIC)
        self._boxes = chooser.use_all([] if only_semantic else chooser.together(kinds.BOXES2D))
        self.masks = InstanceMaskColumns(chooser, self._boxes, are_written=with_masks or not self._boxes)
        choices: list[Sequence[Column]]
        if only_semantic:
            choices = [chooser.candidates(kinds.SEMANTIC)]
        elif chooser.has_pick(kinds.BOXES2D):
            choices = [self._boxes]
        else:
            choices = [self._boxes, self.masks.listings, *map(chooser.candidates, stand_ins)]
        self._labelers = RunLabelers(chooser, choices, self.masks.columns if needs_masks else None)
        if not self._labelers.columns:
            chooser.refuse_stale(kinds.BOXES2D, kinds.INSTANCE, *stand_ins)
            needs = "2D boxes", "an instance mask and its list", *(_STAND_INS[kind] for kind in stand_ins)
            raise chooser.lack(", or ".join(needs))
        taken = {column.kind for column in self._labelers.columns}
        for kind in taken.intersection(stand_ins):
            chooser.together(kind)  # raises if there is a choice
        if taken.issubset(stand_ins):
            chooser.used.difference_update(column.name for column in self._boxes)
            self._boxes = []
        self.seldom_read = [each.name for each in self.masks.columns] if self._boxes and not with_masks else []
        """The masks that only give a box to an object which lacks one."""
        self.has_masks = bool(self.masks.columns) or kinds.SEMANTIC in taken
        self.classes = self._labelers.classes(first_class, background=background)
        self._blank_masks = BlankMasks(chooser) if kinds.SEMANTIC in taken else None
        self._keypoints = chooser.consult(kinds.KEYPOINTS) if self._boxes else []
        # Unity can count objects' pixels without saving a mask.
        self._listings = self.masks.listings or chooser.consult(kinds.INSTANCES)
        self._blank_boxes = BlankBoxes(chooser, self._boxes, self._listings)
        self._numbers: dict[tuple[str, ...], Array] = {}

    def find(self, records: pa.Table, reader: MaskReader, size: tuple[int, int] | None = None) -> Detections:
        """The objects of a batch of captures, in the order of their rows.

        Boxes are cut off at `size`, the images' height and width. A mask is read only where the other labels of a
        capture are incomplete. Look at the result's `unknown` before using a capture.
        """
        search = Search(records, reader, size, self.classes, self.masks)
        if self._labelers.differ:
            runs = np.asarray(records["run"])
            found = Detections.empty(search)
            for run in np.unique(runs).tolist():
                found += self._find(dataclasses.replace(search, rows=runs == run), self._labelers.of(run))
        else:
            found = self._find(search, self._labelers.of(None))
        is_classed, has_box = found.classes > OTHER_CLASS, found.has_box
        classed, kept = int(np.count_nonzero(is_classed)), found.take(is_classed & has_box)
        search.left_out[UNCLASSED] += len(found) - classed
        search.left_out[UNSEEN] += classed - len(kept)
        found = kept
        is_sorted = len(records) == 1 or (found.owners[1:] >= found.owners[:-1]).all()
        return found if is_sorted else found.take(np.argsort(found.owners, kind="stable"))

    def _find(self, search: Search, own: Sequence[Column]) -> Detections:
        """The objects of rows whose runs take the columns `own`."""
        rows = np.arange(len(search.records)) if search.rows is None else np.flatnonzero(search.rows)
        if not own or own[0].kind not in _STAND_INS:
            return self._from_boxes_and_masks(search, own, rows)
        found = listed_in(search, own) if own[0].kind == kinds.KEYPOINTS else Detections.empty(search)
        for row in rows.tolist():
            if not all(search.has(column, row) for column in own):
                search.unknown[row] = _NO_LABELS
            elif self._blank_masks and own[0].kind == kinds.SEMANTIC:
                regions, mask = _regions(search, row, own, self.classes.names)
                found, search.masks[row] = found + regions, mask
                if not regions and (fault := self._blank_masks.fault(search.records, row, mask.ids, own)):
                    search.unknown[row] = fault
        return found

    def _from_boxes_and_masks(self, search: Search, own: Sequence[Column], rows: Array) -> Detections:
        has_boxes = bool(own) and own[0].kind == kinds.BOXES2D
        if not has_boxes or any(search.records[column.name].null_count for column in own):
            for row in rows.tolist():
                if reason := self._missing_labels(search, own, row):
                    search.unknown[row] = reason
        wanted = self._class_numbers(self._boxes if has_boxes else own)
        found = find_boxes(search, self._boxes, self._listings, wanted)
        check_joints(found, self._keypoints, wanted)
        return found + self._blank_boxes.missed(found, own, rows) if has_boxes else found

    def _class_numbers(self, labelers: Sequence[Column]) -> Array:
        key = tuple(column.name for column in labelers)
        if key not in self._numbers:
            names = {name for column in labelers for name in column.labels.values()} or self.classes.names
            self._numbers[key] = self.classes.numbers_of(names)
        return self._numbers[key]

    def _missing_labels(self, search: Search, own: Sequence[Column], row: int) -> str | None:
        """Why a capture's columns cannot show all objects of its run's classes, if they cannot."""
        usable = [*self._boxes, *(self._listings if search.mask(row) else ())]
        if not (present := [column for column in usable if search.has(column, row)]):
            return _NO_LABELS
        for column in own:
            if not search.has(column, row) and (unknown := own_classes(column) - own_classes(*present)):
                return f"it has no '{column.name}', so nothing says where it shows a '{min(unknown)}'"
        return None


def check_joints(found: Detections, keypoints: Sequence[Column], wanted: Array) -> None:
    """Refuse each capture in which an object of the `wanted` class numbers has visible joints and was not found."""
    if keypoints:
        posed = listed_in(found.search, keypoints)
        is_lost = posed.has_box & np.isin(posed.classes, wanted) & ~is_among(posed.keys, found.keys)
        found.search.refuse(posed, np.flatnonzero(is_lost), "has visible joints but no box")


class BlankBoxes:
    """Looks in the semantic mask and the 3D boxes for the classes of which a capture's box labelers say nothing.

    Those are the classes of a labeler that reports no object, and in a merge those that only other runs give boxes.
    This is only for the classes that no instance list has, since a list settles it at less cost.
    """

    def __init__(self, chooser: ColumnChooser, boxes: Sequence[Column], listings: Sequence[Column]) -> None:
        self._chooser, self._listings, self._least_pixels = chooser, listings, _least_pixels(chooser.provenance)
        unlisted = {run: own_classes(*boxes) - chooser.classes_in(run, listings) for run in chooser.lacking or [""]}
        self.unlisted = set[str]().union(*unlisted.values())
        """The classes of the boxes that some run has no instance list of."""

        def consult(kind: Kind) -> list[Column]:
            return chooser.consult(kind) if self.unlisted & own_classes(*chooser.beside_image(kind)) else []

        self._semantic = consult(kinds.SEMANTIC) if self._least_pixels < math.inf else []
        self._boxes3d = consult(kinds.BOXES3D)
        self._cameras = chooser.consult(kinds.CAMERA) if self._boxes3d else []
        self._occlusion = chooser.consult(kinds.OCCLUSION) if self._boxes3d else []
        self.unboxed = {
            run: lost
            for run, names in unlisted.items()
            if (lost := names & chooser.classes_in(run, self._semantic) - chooser.classes_in(run, boxes))
        }
        """By run, the classes that its semantic masks paint and only other runs give boxes."""

    def missed(self, found: Detections, own: Sequence[Column], rows: Array) -> Detections:
        """The objects that only the semantic mask shows. A capture where only 3D boxes show some is unknown."""
        search, classes_in = found.search, self._chooser.classes_in
        missed = Detections.empty(search)
        if not (self._semantic or self._boxes3d):
            return missed
        is_blank = np.array([search.objects(column).lengths[rows] == 0 for column in own])
        for place in np.flatnonzero(is_blank.any(axis=0) | bool(self.unboxed)):
            row = int(rows[place])
            run = search.records["run"][row].as_py()
            names = classes_in(run, (column for column, flags in zip(own, is_blank, strict=True) if flags[place]))
            names -= classes_in(run, (column for column in self._listings if search.has(column, row)))
            names |= self.unboxed.get(run, set())
            names -= {search.classes.by_number.get(number) for number in found.classes[found.owners == row].tolist()}
            masks = [mask for mask in self._semantic if names & classes_in(run, [mask]) and search.has(mask, row)]
            if masks and row not in search.unknown:
                regions, _ = _regions(search, row, masks, names)
                regions.mask_ids[:] = NO_ID
                missed += regions.take(regions.visible_pixels >= self._least_pixels)
            names -= classes_in(run, masks)
            if unknown := names & self.unboxed.get(run, set()):
                reason = f"it has no semantic mask, so nothing says where it shows a '{min(unknown)}'"
                search.unknown.setdefault(row, reason)
            elif names:
                self._check_boxes3d(search, row, search.classes.numbers_of(names))
        return missed

    def _check_boxes3d(self, search: Search, row: int, wanted: Array) -> None:
        """Refuse a capture that has the centre of a 3D box in view, unless its object is known to be hidden."""
        search = dataclasses.replace(search, rows=np.arange(len(search.records)) == row)
        camera = Camera.of(None)
        if len(self._cameras) == 1:
            camera = Camera.of(search.records[self._cameras[0].name][row].as_py(), Axes.of(self._cameras[0]))
        occlusion = map(search.objects, self._occlusion)
        hidden = [id_ for each in occlusion for id_ in each.ids[each["percent_visible"] == 0]]
        for column in self._boxes3d:
            centres = camera.seen(search.objects(column).vectors("translation", 3), Axes.of(column))
            u, v, is_in_view = camera.project(centres)
            if camera.has_rays:
                is_in_view &= (u >= 0) & (u < camera["width"]) & (v >= 0) & (v < camera["height"])
            listed = listed_in(search, [column])
            is_lost = is_in_view & np.isin(listed.classes, wanted) & ~np.isin(listed.ids, hidden)
            search.refuse(listed, np.flatnonzero(is_lost), "has a 3D box in view, but the capture has no 2D box")


def _regions(
    search: Search, row: int, masks: Sequence[Column], names: Collection[str]
) -> tuple[Detections, InstanceMask]:
    """Each connected region of these classes in a capture's semantic masks as an object, and the map of them."""
    # Classes go by their place, since a class's own number may be 0.
    ordered = [name for name in search.classes.names if name in names]
    ids, places = components(class_map(search.reader, row, masks, {name: at for at, name in enumerate(ordered, 1)}, 0))
    mask, mask_ids = InstanceMask(lambda: ids, {}), np.arange(1, len(places) + 1)
    counts, boxes = mask.measure(mask_ids)
    classes = np.array([search.classes.numbers[ordered[place - 1]] for place in places], np.int64)
    owners, no_ids = np.full(len(places), row), np.full(len(places), NO_ID)
    return Detections(search, owners, no_ids, mask_ids, classes, boxes.astype(float), counts.astype(float)), mask


def _least_pixels(provenance: Provenance) -> float:
    """The size from which a region without a box cannot be an object that `filter_objects` removed on purpose."""
    least = 0.0
    for pipeline in pipelines(provenance):
        for step in pipeline["step"] if type(pipeline.get("step")) is list else ():
            if type(step) is dict and step.get("use") == "filter_objects":
                tests = {name for name, value in step.items() if value} - {"use", "unknown", "pixels", "ignore_value"}
                is_by_size = tests == {"min_pixels"} and type(step["min_pixels"]) is int
                least = max(least, step["min_pixels"] if is_by_size else math.inf)
    return least
