"""`--to yolo`, `yolo-seg`, `yolo-pose` and `yolo-obb`: Ultralytics' four tasks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.exporters.common.base import Captured, File, TrainerFormat, lines
from gtpipe.perception.exporters.common.detections import Detection, Detections, Found
from gtpipe.perception.exporters.common.exporter import Export, Unusable
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.joints import Joints
from gtpipe.perception.exporters.common.outlines import Ring, joined, smallest_rectangle
from gtpipe.perception.labels.skeletons import unsure_joints
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind

_LEAST_SIDE = 10
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing", "holdout"),
}
_NO_IMAGES = "val.txt"
_INSIDE_A_PIXEL = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * 0.4

Rows = Iterator[tuple[Detection, str]]


class Yolo(TrainerFormat, name="yolo"):
    takes = "pick", "jpeg"
    default_split = "train=0.8,val=0.2"
    with_masks = False
    stand_ins: Sequence[Kind] = kinds.KEYPOINTS, kinds.SEMANTIC

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self.things = Detections(self.columns, 0, self.stand_ins, with_masks=self.with_masks)
        self._names = self.things.classes.padded_names()
        self.facts["classes"] = self.things.classes.to_json()

    def write(self, frame: Frame) -> Any:
        self.add_image(frame, f"images/{frame.split}/{frame.stem}")
        assert frame.size
        if min(frame.size) < _LEAST_SIDE:
            raise Unusable(f"its picture is under {_LEAST_SIDE} pixels a side, which Ultralytics refuses")
        rows = list(self.rows(frame, self.things.of(frame), frame.size))
        frame.instance_ids = [thing.instance_id for thing, _ in rows]
        frame.files[f"labels/{frame.split}/{frame.stem}.txt"] = lines(f"{thing.number} {text}" for thing, text in rows)

    def rows(self, frame: Frame, found: Found, size: tuple[int, int]) -> Rows:
        for thing in found.things:
            x, y, width, height = thing.box
            yield thing, _fractions([[x + width / 2, y + height / 2], [width, height]], size)

    def settings(self) -> list[str]:
        return []

    def conclude(self, captured: Captured) -> Iterable[File]:
        paths = {role: _quoted(f"images/{split}") for role, split in _roles(self.counts).items()}
        if "val" not in paths:
            self.notes.append(
                "No split is for validation, so data.yaml has no 'val' images. Ultralytics needs some to train: "
                "name your own there, or split several scenes with --split train=0.8,val=0.2."
            )
            if "test" in paths:  # Given a null, some versions of Ultralytics validate on these.
                paths["val"] = _quoted(_NO_IMAGES)
                yield _NO_IMAGES, [b""]
        text = [f"{role}: {path}" for role, path in ({"train": "null", "val": "null"} | paths).items()]
        names = [f"  {number}: {_quoted(name)}" for number, name in enumerate(self._names)]
        yield (
            "data.yaml",
            [lines([*text, *self.settings(), f"nc: {len(names)}", "names:" if names else "names: {}", *names])],
        )


class Pose(Yolo, name="yolo-pose"):
    stand_ins = (kinds.KEYPOINTS,)

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        if not (column := self.columns.one(kinds.KEYPOINTS)) or not (joints := Joints(column)).names:
            raise self.columns.lack("keypoints, with their template from annotation_definitions.json")
        self._joints = joints
        self.facts["keypoints"] = joints.names

    def rows(self, frame: Frame, found: Found, size: tuple[int, int]) -> Rows:
        if not frame.has(self._joints.column):
            raise Unusable(f"it has no '{self._joints.column.name}'")
        people = frame.by_id([self._joints.column])
        for thing, box in super().rows(frame, found, size):
            points = self._joints.of(people.get(thing.instance_id), size)
            yield thing, box + "".join(f" {x / size[1]:.6f} {y / size[0]:.6f} {state}" for x, y, state in points)

    def settings(self) -> list[str]:
        partners = self._joints.partners
        # Without it Ultralytics does not flip, which is right where the names do not say how joints pair up.
        is_known = partners != sorted(partners) and not unsure_joints(self._joints.column.details["template"])
        flips = [f"flip_idx: {partners}"] if is_known else []
        return [f"kpt_shape: [{len(partners)}, 3]", *flips]


class _Outlined(Yolo):
    with_masks = True
    stand_ins = (kinds.SEMANTIC,)

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        if not self.things.has_masks:
            raise self.columns.lack("an instance mask, or --pick with a semantic mask")

    def outlined(self, frame: Frame, found: Found, through_pixels: bool) -> list[tuple[Detection, list[Ring]]]:
        ids = {thing.mask_id for thing in found.things}
        rings = found.pixels.outlines(ids, through_pixels=through_pixels) if found.pixels else {}
        return [(thing, rings[thing.mask_id]) for thing in found.masked(frame, rings)]


class Segments(_Outlined, name="yolo-seg"):
    def rows(self, frame: Frame, found: Found, size: tuple[int, int]) -> Rows:
        for thing, rings in self.outlined(frame, found, through_pixels=True):
            frame.losses["Objects in several parts, joined by a line of pixels"] += (
                sum(not each.is_hole for each in rings) > 1
            )
            yield thing, _fractions(_with_area(joined(rings) + 0.5), size)


class OrientedBoxes(_Outlined, name="yolo-obb"):
    def rows(self, frame: Frame, found: Found, size: tuple[int, int]) -> Rows:
        for thing, rings in self.outlined(frame, found, through_pixels=False):
            corners, is_loose = smallest_rectangle(rings, size)
            frame.losses["Boxes turned from their tightest angle, so that their corners are in the picture"] += is_loose
            yield thing, _fractions(corners, size)


def _roles(counts: Mapping[str, int]) -> dict[str, str]:
    """The split for each of Ultralytics' roles. Splits whose names say no role fill the vacant ones, largest first."""
    roles = {}
    for role, names in _SPLIT_NAMES.items():
        if named := [split for name in names for split in sorted(counts, reverse=True) if split.casefold() == name]:
            roles[role] = named[0]
    others = [split for split in counts if not any(split.casefold() in names for names in _SPLIT_NAMES.values())]
    vacant = [role for role in ("train", "val") if role not in roles]
    return roles | dict(zip(vacant, sorted(others, key=lambda split: -counts[split]), strict=False))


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
