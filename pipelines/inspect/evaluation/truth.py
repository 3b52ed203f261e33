"""The true objects of the scored captures. They are those that a COCO export has."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.inspect.evaluation.instances import KEYPOINTS, MASKS, Instances
from gtpipe.pipelines.inspect.evaluation.reading import DAMAGED, FrameSizes, Workers, by_capture, detections_by_size
from gtpipe.pipelines.inspect.evaluation.scope import Scope

_NO_MASK = "has a box but no mask, so only `task='boxes'` can score it"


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
        masks = used.of_kind(*kinds.IDS)
        self._decoded = Schema(each for each in masks if each.name not in self._detector.seldom_read)

    def numbered(self, first: int) -> dict[int, str]:
        """The classes by their numbers in an export that counts from `first`."""
        return self._numbered[first].by_number

    def read(self, rows: Array, workers: Workers) -> Truth:
        """Read these rows of the truth, of which there is at least one."""

        def read(places: Array) -> Truth:
            return self._part(self._source.read(rows[places].tolist(), list(self._schema)), places)

        parts, damaged = workers.map("Reading the truth", read, len(rows), self._decoded)
        if not parts:
            raise damaged[0]
        objects, sizes = Instances.concatenate([each.objects for each in parts]), np.zeros((len(rows), 2), np.int64)
        sizes[~np.isin(np.arange(len(rows)), list(damaged))] = np.concatenate([each.sizes for each in parts])
        unknown = {place: reason for each in parts for place, reason in each.unknown.items()}
        unknown |= dict.fromkeys(damaged, DAMAGED)
        return Truth(objects.take(np.argsort(objects.captures, kind="stable")), sizes, unknown)

    def _part(self, captures: Captures, places: Array) -> Truth:
        sizes, parts, unknown = self._frame.of(captures), [], dict[int, str]()
        for own, found in detections_by_size(self._detector, captures, sizes):
            objects, reasons = self._objects(found), found.unknown
            objects = objects.take(~np.isin(objects.captures, list(reasons)))
            parts.append(dataclasses.replace(objects, captures=places[own][objects.captures]))
            unknown |= {int(places[own[row]]): reason for row, reason in reasons.items()}
        return Truth(Instances.concatenate(parts), sizes, unknown)

    def _objects(self, found: Detections) -> Instances:
        ordinary, size = len(found), found.search.size
        if self._crowds:
            found += crowds_in(found.search, self._crowds, size)
        classes = np.searchsorted(list(self._detector.classes.by_number), found.classes)
        objects = Instances(
            found.owners,
            classes,
            np.ascontiguousarray(found.boxes),
            found.boxes[:, 2] * found.boxes[:, 3],
            ids=found.ids,
            is_crowd=np.arange(len(found)) >= ordinary,
        )
        if self.joints:
            name = self.joints.column.name
            posed = Objects.of(found.search.records[name])
            for row in np.flatnonzero(posed.is_null).tolist():
                found.unknown.setdefault(row, f"it has no '{name}'")
            objects = dataclasses.replace(objects, keypoints=self.joints.of(posed, found.keys, size))
        if self._needs_masks:
            return _with_masks(objects, found)
        # Without a mask the area is the box's, as in an export, even if Unity has counted the pixels.
        return self._with_mask_areas(objects, found) if self._detector.has_masks else objects

    def _with_mask_areas(self, objects: Instances, found: Detections) -> Instances:
        """Give the objects that have pixels the count of those as their area. A mask is read if nothing counts them."""
        areas, places = found.visible_pixels.copy(), by_capture(found)
        for row in np.unique(found.owners[np.isnan(areas) | self._has_parents]).tolist():
            own = places[row]
            if (mask := found.mask(row)) and (mask.descendants or np.isnan(areas[own]).any()):
                areas[own] = mask.measure(found.mask_ids[own])[0]
            del found.search.masks[row]  # or all the masks of a part would be held
        return dataclasses.replace(objects, areas=np.where(areas > 0, areas, objects.areas))


def _with_masks(objects: Instances, found: Detections) -> Instances:
    """The objects that have pixels, with their masks and areas. A capture is unknown if an object lacks its mask."""
    masks, areas = np.full(len(found), None), np.zeros(len(found))
    for row, own in enumerate(by_capture(found)):
        if row in found.unknown or not len(own):
            continue
        mask, ids, encoded = found.mask(row), found.mask_ids[own].tolist(), dict[int, tuple[int, str]]()
        for layer, shown in mask.layers(ids) if mask else ():
            encoded |= rle.encode(layer, shown)
        for place, id_ in zip(own.tolist(), ids, strict=True):
            if mask and id_ in encoded:
                areas[place], counts = encoded[id_]
                masks[place] = {"size": mask.ids.shape, "counts": counts}
        if not areas[own].all():
            for lacking in lack_a_mask(found.take(own), encoded, row)[:1]:
                found.unknown[row] = object_fault(lacking.instance_id, lacking.label, _NO_MASK)
    return dataclasses.replace(objects, masks=masks, areas=areas).take(areas > 0)
