"""The true objects of the scored captures. They are those that a COCO export has."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.exporters.common import rle
from gtpipe.perception.exporters.common.trainer_format import lack_a_mask
from gtpipe.perception.labels.boxes import Detections, crowds_in, object_fault
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.skeletons import Joints
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.instances import KEYPOINTS, MASKS, Instances
from gtpipe.pipelines.inspect.evaluation.reading import DAMAGED, LABELS_ALONE, WITH_PIXELS, FrameSizes, Masks, Workers
from gtpipe.pipelines.inspect.evaluation.scope import Scope

_Size = tuple[int, int] | None


def chooser_for(scope: Scope, picks: Sequence[str]) -> ColumnChooser:
    """Make a chooser among the columns of the truth."""
    return ColumnChooser(scope.schema, picks, "Scoring these predictions", provenance=scope.truth.provenance)


class Truth(NamedTuple):
    """What is known of the scored captures."""

    objects: Instances
    sizes: Array
    """Each capture's height and width, or zeros."""
    unknown: dict[int, str]
    """Why a capture cannot be scored, by its place. It has no objects here."""


class TruthReader:
    """Chooses the columns for a task, and reads their objects."""

    def __init__(self, scope: Scope, picks: Sequence[str], task: str) -> None:
        chooser, self._source, self._needs_masks = chooser_for(scope, picks), scope.truth, task == MASKS
        self._detector = Detector(chooser, 1, needs_masks=self._needs_masks)
        if self._needs_masks and not self._detector.has_masks:
            raise chooser.lack("an instance or a semantic mask")
        self._numbered = {1: self._detector.classes, 0: Detector(chooser, 0, needs_masks=self._needs_masks).classes}
        self.names = self._detector.classes.names
        self._crowds = chooser.use_all(chooser.beside_image(kinds.CROWDS))
        self.joints = None
        if task == KEYPOINTS:
            if not ((column := chooser.one(kinds.KEYPOINTS)) and (joints := Joints(column)).names):
                raise chooser.lack("keypoints with their template")
            self.joints = joints
        chooser.check_picks_are_used()
        used = scope.schema.select(name for name in scope.schema if name in chooser.used)
        self._frame = FrameSizes(scope.schema, next(each for each in used.values() if each.kind not in kinds.KEYS))
        self._schema = scope.schema.select(sorted({*used, *chooser.consulted, *self._frame.columns}))
        self._has_parents = bool(used.of_kind(kinds.HIERARCHY))
        self._at_once = WITH_PIXELS if self._needs_masks or used.of_kind(kinds.SEMANTIC) else LABELS_ALONE

    def numbered(self, first: int) -> dict[int, str]:
        """The classes by their numbers in an export that counts from `first`."""
        return self._numbered[first].by_number

    def read(self, rows: Array, workers: Workers) -> Truth:
        """Read these rows of the truth, of which there is at least one."""

        def read(places: Array) -> list[Truth]:
            try:
                return [self._part(self._source.read(rows[places].tolist(), list(self._schema)), places)]
            except DataError as error:
                if not workers.skips_damage:
                    raise
                if len(places) > 1:
                    return [part for place in places for part in read(place[None])]
                damaged[int(places[0])] = error
                return []

        damaged: dict[int, DataError] = {}
        reads = workers.map("Reading the truth", read, self._schema, len(rows), self._at_once)
        if not (parts := [part for own in reads for part in own]):
            raise damaged[0]
        objects, sizes = Instances.concatenate([each.objects for each in parts]), np.zeros((len(rows), 2), np.int64)
        sizes[~np.isin(np.arange(len(rows)), list(damaged))] = np.concatenate([each.sizes for each in parts])
        unknown = {place: reason for each in parts for place, reason in each.unknown.items()}
        unknown |= dict.fromkeys(damaged, DAMAGED)
        return Truth(objects.take(np.argsort(objects.captures, kind="stable")), sizes, unknown)

    def _part(self, captures: Captures, places: Array) -> Truth:
        sizes, parts, unknown = self._frame.of(captures), [], dict[int, str]()
        # Boxes are cut off at one size a search, and masks are encoded for one capture at a time.
        groups = places if self._needs_masks else sizes[:, 0] << 32 | sizes[:, 1]
        for group in np.unique(groups):
            own = np.flatnonzero(groups == group)
            height, width = sizes[own[0]].tolist()
            some = captures if len(own) == len(captures) else captures.take(own.tolist())
            objects, reasons = self._objects(some, (height, width) if height else None)
            objects = objects.take(~np.isin(objects.captures, list(reasons)))
            parts.append(dataclasses.replace(objects, captures=places[own][objects.captures]))
            unknown |= {int(places[own[row]]): reason for row, reason in reasons.items()}
        return Truth(Instances.concatenate(parts), sizes, unknown)

    def _objects(self, captures: Captures, size: _Size) -> tuple[Instances, dict[int, str]]:
        found = self._detector.find(captures.records, Masks(captures), size)
        ordinary = len(found)
        if self._crowds:
            found += crowds_in(found.search, self._crowds, size)
        classes = np.searchsorted(list(self._detector.classes.by_number), found.classes)
        objects = Instances(
            found.owners,
            classes,
            np.ascontiguousarray(found.boxes),
            self._areas(found),
            ids=found.ids,
            is_crowd=np.arange(len(found)) >= ordinary,
        )
        if self.joints:
            name = self.joints.column.name
            posed = Objects.of(captures.records[name])
            for row in np.flatnonzero(posed.is_null).tolist():
                found.unknown.setdefault(row, f"it has no '{name}'")
            objects = dataclasses.replace(objects, keypoints=self.joints.of(posed, found.keys, size))
        return _with_masks(objects, found) if self._needs_masks else objects, found.unknown

    def _areas(self, found: Detections) -> Array:
        """COCO's `area`: the mask's pixels, or else the box's. A mask is read only if nothing counts them."""
        of_boxes = np.asarray(found.boxes[:, 2] * found.boxes[:, 3])
        if not self._detector.has_masks:
            return of_boxes  # as in an export, even if Unity has counted the pixels
        areas = found.visible_pixels.copy()
        is_unsure = np.isnan(areas) | self._has_parents
        for row in np.unique(found.owners[is_unsure]).tolist():
            own = np.flatnonzero(found.owners == row)
            if (mask := found.mask(row)) and (mask.descendants or np.isnan(areas[own]).any()):
                areas[own] = mask.measure(found.mask_ids[own])[0]
            if not self._needs_masks:
                del found.search.masks[row]  # or all the masks of a part would be held
        return np.where(areas > 0, areas, of_boxes)


def _with_masks(objects: Instances, found: Detections) -> Instances:
    """One capture's objects that have pixels, with their masks. The capture is unknown if one lacks its mask."""
    encoded: dict[int, dict[str, object]] = {}
    if mask := found.mask(0):
        for layer, ids in mask.layers(found.mask_ids.tolist()):
            encoded |= {id_: {"size": layer.shape, "counts": text} for id_, (_, text) in rle.encode(layer, ids).items()}
    for lacking in lack_a_mask(found, encoded)[:1]:
        found.unknown.setdefault(0, object_fault(lacking.instance_id, lacking.label, "has a box but no mask"))
    masks = np.array([encoded.get(id_) for id_ in found.mask_ids.tolist()], np.object_)
    return dataclasses.replace(objects, masks=masks).take(masks.astype(bool))
