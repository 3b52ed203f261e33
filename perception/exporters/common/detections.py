"""A capture's objects, from whichever labels it has, with the classes of the format."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.perception.exporters.common.boxes import Box, around_joints
from gtpipe.perception.exporters.common.class_masks import class_map
from gtpipe.perception.exporters.common.columns import Columns, classes_of
from gtpipe.perception.exporters.common.components import components
from gtpipe.perception.exporters.common.exporter import IncompleteLabels, Unusable
from gtpipe.perception.exporters.common.frame import UNBOXED, UNCLASSED, UNSEEN, Frame
from gtpipe.perception.exporters.common.instance_masks import InstanceMasks, Pixels
from gtpipe.perception.exporters.common.labelers import JoinedClasses, Labelers
from gtpipe.perception.exporters.common.run_lengths import Region
from gtpipe.perception.exporters.common.sightings import Sighting, label_of, sightings
from gtpipe.perception.model import kinds
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column

_NO_LABELS = "it has no labels, which is not the same as showing no object"
_STAND_INS = {kinds.KEYPOINTS: "keypoints", kinds.SEMANTIC: "a semantic mask"}
# A box that is narrower than this may hold no pixel's centre.
_SURE_TO_HAVE_A_PIXEL = 2


class Detection(NamedTuple):
    instance_id: int | None
    """None for a region of a semantic mask."""
    label: str
    number: int
    """Of its class."""
    box: Box
    mask_id: int
    """Its id in the capture's `Pixels`."""


class Found(NamedTuple):
    things: list[Detection]
    pixels: Pixels | None
    vanished: Container[int] = ()
    """The objects that are known to have no pixel, as a sliver may after a resize."""

    def regions(self) -> dict[int, Region]:
        """By `mask_id`, for the things that have a pixel."""
        return self.pixels.regions({each.mask_id for each in self.things}) if self.pixels else {}

    def lack_a_mask(self, painted: Container[int]) -> list[Detection]:
        """The things that should have pixels, and whose `mask_id` is not among the `painted`."""
        unpainted = (each for each in self.things if each.mask_id not in painted and each.mask_id not in self.vanished)
        return [each for each in unpainted if not self.pixels or min(each.box[2:]) >= _SURE_TO_HAVE_A_PIXEL]

    def masked(self, frame: Frame, painted: Container[int], remedy: str = "") -> list[Detection]:
        """The things, for a format in which each needs a mask. Raises if one lacks it."""
        for each in self.lack_a_mask(painted):
            raise IncompleteLabels.of(each.instance_id, each.label, f"has a box but no mask{remedy}")
        kept = [each for each in self.things if each.mask_id in painted]
        frame.losses["Objects left out, since they are too thin to have a pixel"] += len(self.things) - len(kept)
        return kept


class Detections:
    """A run's objects are those of its box labelers, or else of its instance mask, or else of a kind in `stand_ins`."""

    def __init__(
        self,
        columns: Columns,
        first_class: int,
        stand_ins: Sequence[Kind],
        *,
        with_masks: bool,
        background: bool = False,
    ) -> None:
        only_semantic = kinds.SEMANTIC in stand_ins and columns.has_pick(kinds.SEMANTIC)
        self._boxes = columns.use_all([] if only_semantic else columns.together(kinds.BOXES2D))
        self.masks = InstanceMasks(columns, self._boxes, are_written=with_masks or not self._boxes)
        if only_semantic:
            choices = [columns.candidates(kinds.SEMANTIC)]
        elif columns.has_pick(kinds.BOXES2D):
            choices = [list(self._boxes)]
        else:
            choices = [list(self._boxes), list(self.masks.listings), *map(columns.candidates, stand_ins)]
        self._labelers = Labelers(columns, choices)
        if not self._labelers.columns:
            columns.refuse_stale(kinds.BOXES2D, kinds.INSTANCE, *stand_ins)
            needs = "2D boxes", "an instance mask and its list", *(_STAND_INS[kind] for kind in stand_ins)
            raise columns.lack(", or ".join(needs))
        taken = {column.kind for column in self._labelers.columns}
        for kind in taken.intersection(stand_ins):
            columns.together(kind)  # raises if there is a choice
        self.has_masks = bool(self.masks.columns) or kinds.SEMANTIC in taken
        self._keypoints = columns.consult(kinds.KEYPOINTS) if self._boxes else []
        # Unity can count objects' pixels without saving a mask.
        self._listings = self.masks.listings or columns.consult(kinds.INSTANCES)
        self.classes = JoinedClasses(self._labelers.columns, first_class, background=background)

    def of(self, frame: Frame) -> Found:
        """Boxes are cut off at the picture's edges. Call it after the picture is added.

        Raises unless every object of the run's classes is known.
        """
        own = self._labelers.of(frame)
        if not own or own[0].kind not in _STAND_INS:
            return self._from_boxes_and_masks(frame, own)
        if not all(map(frame.has, own)):
            raise Unusable(_NO_LABELS)
        return self._from_regions(frame, own) if own[0].kind == kinds.SEMANTIC else self._from_joints(frame, own)

    def _from_boxes_and_masks(self, frame: Frame, own: Sequence[Column]) -> Found:
        pixels = self.masks.of(frame)
        boxes, listings = (list(filter(frame.has, each)) for each in (self._boxes, self._listings))
        if not (present := boxes + (listings if pixels else [])):
            raise Unusable(_NO_LABELS)
        for column in own:
            if not frame.has(column) and (unknown := classes_of(column) - classes_of(*present)):
                raise Unusable(f"it has no '{column.name}', so nothing says where it shows a '{min(unknown)}'")
        classes = {name for column in own for name in column.labels.values()} or self.classes.numbers
        seen = sightings(frame, boxes, listings, pixels, classes)
        known = {each.instance_id for each in seen}
        for each in self._joint_sightings(frame, self._keypoints, but=known):
            if each.box and each.label in classes:
                raise IncompleteLabels.of(each.instance_id, each.label, "has visible joints but no box")
        counts = {each["instance_id"]: each["visible_pixels"] for each in frame.records(listings)}
        vanished = {id_ for id_, count in counts.items() if count == 0}
        frame.losses[UNBOXED if boxes else UNCLASSED] += len(counts.keys() - vanished - known)
        return Found(self._classed(frame, seen), pixels, vanished)

    def _from_joints(self, frame: Frame, columns: Sequence[Column]) -> Found:
        return Found(self._classed(frame, self._joint_sightings(frame, columns, but=set())), self.masks.of(frame))

    def _joint_sightings(self, frame: Frame, columns: Sequence[Column], but: set[int]) -> list[Sighting]:
        assert frame.size
        found = {}
        for column in columns:
            for record in frame[column] or ():
                if (id_ := record["instance_id"]) not in but:
                    label = label_of(record, column)
                    found[id_, label] = Sighting(id_, label, around_joints(record, frame.size))
        return list(found.values())

    def _from_regions(self, frame: Frame, masks: Sequence[Column]) -> Found:
        # By place, since a class's own number may be 0.
        names = self.classes.names
        ids, places = components(class_map(frame, masks, {name: place for place, name in enumerate(names, 1)}))
        pixels = Pixels(lambda: ids, {})
        regions = pixels.regions(range(1, len(places) + 1))
        seen = [Sighting(id_, names[place - 1], regions[id_].box) for id_, place in enumerate(places, 1)]
        return Found([each._replace(instance_id=None) for each in self._classed(frame, seen)], pixels)

    def _classed(self, frame: Frame, seen: Iterable[Sighting]) -> list[Detection]:
        things = []
        for id_, label, box in seen:
            if label is None or label not in self.classes.numbers:
                frame.losses[UNCLASSED] += 1
            elif box is None:
                frame.losses[UNSEEN] += 1
            else:
                things.append(Detection(id_, label, self.classes.numbers[label], box, id_))
        return things


def fraction(record: Mapping[str, Any] | None, field: str) -> float | None:
    """A share from the occlusion metric, if it has one."""
    value = record and record[field]
    return min(max(value, 0.0), 1.0) if isinstance(value, float) and math.isfinite(value) else None
