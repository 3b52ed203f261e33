"""`--to yolo`, `yolo-seg`, `yolo-pose` and `yolo-obb`: Ultralytics' four tasks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.exporter import Export, Unusable
from gtpipe.perception.formats.exporting.base import Captured, File, TrainerFormat, lines
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.joints import Joints
from gtpipe.perception.formats.exporting.outlines import Ring, joined, smallest_rectangle, trace
from gtpipe.perception.formats.exporting.things import Thing, Things, by_id
from gtpipe.perception.splits import TRAIN

_LEAST_SIDE = 10
_VALIDATION_NAMES = "val", "valid", "validation", "dev", "eval", "test"
_INSIDE_A_PIXEL = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * 0.4

Rows = Iterator[tuple[Thing, str]]


class Yolo(TrainerFormat, name="yolo"):
    takes = "pick", "jpeg"
    default_split = "train=0.8,val=0.2"
    with_masks = False

    def prepare(self, export: Export) -> None:
        self.choose_picture()
        self.things = Things(self.columns, 0, with_masks=self.with_masks)
        self.facts["classes"] = self.things.classes.to_json()

    def write(self, frame: Frame) -> Any:
        self.add_picture(frame, f"images/{frame.split}/{frame.stem}")
        assert frame.size
        if min(frame.size) < _LEAST_SIDE:
            raise Unusable(f"its picture is under {_LEAST_SIDE} pixels a side, which Ultralytics refuses")
        rows = list(self.rows(frame, self.things.of(frame), frame.size))
        frame.instance_ids = [thing.instance_id for thing, _ in rows]
        frame.files[f"labels/{frame.split}/{frame.stem}.txt"] = lines(f"{thing.number} {text}" for thing, text in rows)

    def rows(self, frame: Frame, things: Sequence[Thing], size: tuple[int, int]) -> Rows:
        for thing in things:
            x, y, width, height = thing.box
            yield thing, _fractions([[x + width / 2, y + height / 2], [width, height]], size)

    def settings(self) -> list[str]:
        return []

    def conclude(self, captured: Captured) -> Iterable[File]:
        splits = list(self.counts)
        train = TRAIN if TRAIN in splits else max(splits, key=self.counts.__getitem__, default=TRAIN)
        others = [name for name in (*_VALIDATION_NAMES, *splits) if name in splits and name != train]
        roles = {"train": train, "val": next(iter(others), train)} | ({"test": "test"} if "test" in others else {})
        if not others:
            self.notes.append(
                "data.yaml validates on the training images, for lack of others. Add --split train=0.8,val=0.2."
            )
        text = [f"{role}: {_quoted(f'images/{split}')}" for role, split in roles.items()]
        names = [f"  {number}: {_quoted(name)}" for name, number in self.things.classes.numbers.items()]
        yield (
            "data.yaml",
            [lines([*text, *self.settings(), f"nc: {len(names)}", "names:" if names else "names: {}", *names])],
        )


class Pose(Yolo, name="yolo-pose"):
    def prepare(self, export: Export) -> None:
        super().prepare(export)
        if not (column := self.columns.one(kinds.KEYPOINTS)) or not (joints := Joints(column)).names:
            raise self.columns.lack("keypoints, with their template from annotation_definitions.json")
        self._joints = joints
        self.facts["keypoints"] = joints.names

    def rows(self, frame: Frame, things: Sequence[Thing], size: tuple[int, int]) -> Rows:
        if not frame.has(self._joints.column):
            raise Unusable(f"it has no '{self._joints.column.name}'")
        people = by_id(frame, self._joints.column)
        for thing, box in super().rows(frame, things, size):
            points = self._joints.of(people.get(thing.instance_id), size)
            yield thing, box + "".join(f" {x / size[1]:.6f} {y / size[0]:.6f} {state}" for x, y, state in points)

    def settings(self) -> list[str]:
        partners = self._joints.partners
        # Without it Ultralytics does not flip, which is right where the names do not say how joints pair up.
        flips = [f"flip_idx: {partners}"] if partners != sorted(partners) else []
        return [f"kpt_shape: [{len(partners)}, 3]", *flips]


class _Outlined(Yolo):
    with_masks = True

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        if not self.things.mask:
            raise self.columns.lack("an instance mask")

    def outlined(self, frame: Frame, things: Sequence[Thing], through_pixels: bool) -> list[tuple[Thing, list[Ring]]]:
        assert self.things.mask
        shown = [thing for thing in things if thing.region]
        frame.losses["Objects left out, since they have a box but no mask shows them"] += len(things) - len(shown)
        rings = trace(frame.ids(self.things.mask), [each.instance_id for each in shown], through_pixels=through_pixels)
        return [(thing, rings[thing.instance_id]) for thing in shown]


class Segments(_Outlined, name="yolo-seg"):
    def rows(self, frame: Frame, things: Sequence[Thing], size: tuple[int, int]) -> Rows:
        for thing, rings in self.outlined(frame, things, through_pixels=True):
            frame.losses["Objects in several parts, joined by a line of pixels"] += (
                sum(not each.is_hole for each in rings) > 1
            )
            yield thing, _fractions(_with_area(joined(rings) + 0.5), size)


class OrientedBoxes(_Outlined, name="yolo-obb"):
    def rows(self, frame: Frame, things: Sequence[Thing], size: tuple[int, int]) -> Rows:
        for thing, rings in self.outlined(frame, things, through_pixels=False):
            corners, is_loose = smallest_rectangle(rings, size)
            frame.losses["Boxes turned from their tightest angle, so that their corners are in the picture"] += is_loose
            yield thing, _fractions(corners, size)


def _with_area(centres: Array) -> Array:
    """A dot or a straight line of pixels would have too few points, or a box with no width."""
    low, high = centres.min(axis=0), centres.max(axis=0)
    if len(centres) > 2 and (high > low).all():
        return centres
    return np.asarray((centres[:, None] + _INSIDE_A_PIXEL).reshape(-1, 2))


def _fractions(points: Any, size: tuple[int, int]) -> str:
    values = np.divide(points, size[::-1]).ravel().tolist()
    return ("%.6f " * len(values) % tuple(values))[:-1]


def _quoted(text: str) -> str:
    """YAML that reads back as this text."""
    escaped = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return f'"{"".join(escaped)}"'
