"""`--to yolo`, `yolo-seg`, `yolo-pose` and `yolo-obb`: Ultralytics' four tasks."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gtpipe.perception.exporters.common.exporter import Export, File, Unusable
from gtpipe.perception.exporters.common.polygons import Ring, joined, outlines, smallest_rectangle
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, lines
from gtpipe.perception.labels.boxes import Detection, Detections
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.skeletons import Joints, unsure_joints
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

Rows = Iterable[tuple[Detection, str]]
"""The objects of a label file, each with the numbers that follow its class."""


class Yolo(TrainerFormat):
    """`yolo`: boxes. The other tasks give other `rows`."""

    default_split = "train=0.8,val=0.2"
    applies_exif = True
    is_2d = True
    needs_masks = False
    stand_ins: Sequence[Kind] = kinds.KEYPOINTS, kinds.SEMANTIC

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._detector = Detector(self.chooser, 0, self.stand_ins, needs_masks=self.needs_masks)
        if self.needs_masks and not self._detector.has_masks:
            raise self.chooser.lack("an instance or a semantic mask")
        self.seldom_read = self._detector.seldom_read
        self._names = self._detector.classes.padded_names()
        self.facts["classes"] = self._detector.classes.to_json()

    def write(self, frame: Frame) -> None:
        self.add_image(frame, f"images/{frame.split}/{frame.stem}")
        if min(frame.size) < _LEAST_SIDE:
            raise Unusable(f"its image is under {_LEAST_SIDE} pixels a side, which Ultralytics refuses")
        rows = list(self.rows(frame, frame.detections(self._detector)))
        frame.instance_ids = [each.instance_id for each, _ in rows]
        frame.files[f"labels/{frame.split}/{frame.stem}.txt"] = lines(f"{each.number} {text}" for each, text in rows)

    def rows(self, frame: Frame, found: Detections) -> Rows:
        corners, sizes = found.boxes[:, :2], found.boxes[:, 2:]
        fractions = np.hstack([corners + sizes / 2, sizes]) / np.tile(frame.size[::-1], 2)
        return zip(found, map(_decimals, fractions.tolist()), strict=True)

    def settings(self) -> list[str]:
        """The task's own lines of data.yaml."""
        return []

    def conclude(self, captured: Captured) -> Iterable[File]:
        paths = {role: _quoted(f"images/{split}") for role, split in _roles(self.counts).items()}
        if "val" not in paths:
            self.notes.append(
                "No split is for validation, so data.yaml has no 'val' images. Ultralytics needs some to train: "
                "name your own there, or split several scenes with `split='train=0.8,val=0.2'`."
            )
            if "test" in paths:  # Given a null, some versions of Ultralytics validate on these.
                paths["val"] = _quoted(_NO_IMAGES)
                yield _NO_IMAGES, [b""]
        text = [f"{role}: {path}" for role, path in ({"train": "null", "val": "null"} | paths).items()]
        names = [f"  {number}: {_quoted(name)}" for number, name in enumerate(self._names)]
        text += [*self.settings(), f"nc: {len(names)}", "names:" if names else "names: {}", *names]
        yield "data.yaml", [lines(text)]


class Keypoints(Yolo):
    """`yolo-pose`: boxes and keypoints."""

    stand_ins = (kinds.KEYPOINTS,)

    def prepare(self, export: Export) -> None:
        super().prepare(export)
        column = self.chooser.one(kinds.KEYPOINTS)
        if not (column and (joints := Joints(column)).names):
            raise self.chooser.lack("keypoints, with their template from annotation_definitions.json")
        self._joints = joints
        self.facts["keypoints"] = joints.names

    def rows(self, frame: Frame, found: Detections) -> Rows:
        frame.require(self._joints.column.name)
        points = self._joints.of(frame.objects(self._joints.column), found.keys, frame.size) / [*frame.size[::-1], 1]
        for (detection, box), own in zip(super().rows(frame, found), points.tolist(), strict=True):
            yield detection, box + "".join(f" {x:.6f} {y:.6f} {state:.0f}" for x, y, state in own)

    def settings(self) -> list[str]:
        partners = self._joints.partners
        # Without it Ultralytics does not flip, which is right where the names do not say how joints pair up.
        is_known = partners != sorted(partners) and not unsure_joints(self._joints.column.details["template"])
        flips = [f"flip_idx: {partners}"] if is_known else []
        return [f"kpt_shape: [{len(partners)}, 3]", *flips]


class Segments(Yolo):
    """`yolo-seg`: one polygon for each object."""

    needs_masks = True

    def rows(self, frame: Frame, found: Detections) -> Rows:
        for detection, rings in _outlined(frame, found, through_pixels=True):
            parts = sum(ring.area > 0 for ring in rings)
            frame.losses["Objects in several parts, joined by a line of pixels"] += parts > 1
            yield detection, _fractions(_with_area(joined(rings) + 0.5), frame.size)


class OrientedBoxes(Yolo):
    """`yolo-obb`: the smallest rotated rectangle around each object."""

    needs_masks = True

    def rows(self, frame: Frame, found: Detections) -> Rows:
        for detection, rings in _outlined(frame, found, through_pixels=False):
            corners, is_loose = smallest_rectangle(rings, frame.size)
            frame.losses["Boxes rotated from their tightest angle, so that their corners are in the image"] += is_loose
            yield detection, _fractions(corners, frame.size)


def _outlined(frame: Frame, found: Detections, through_pixels: bool) -> list[tuple[Detection, list[Ring]]]:
    """The objects with their outlines. Raises if one lacks its mask."""
    rings = outlines(found.mask(0), found.mask_ids.tolist(), through_pixels=through_pixels)
    return [(detection, rings[detection.mask_id]) for detection in frame.masked(found, rings)]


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
    """A polygon that has an area. That of a dot or a straight line of pixels would have none."""
    low, high = centres.min(axis=0), centres.max(axis=0)
    if len(centres) > 2 and (high > low).all():
        return centres
    return np.asarray((centres[:, None] + _INSIDE_A_PIXEL).reshape(-1, 2))


def _fractions(points: Array, size: tuple[int, int]) -> str:
    """(N, 2) points in pixels as fractions of the image's width and height."""
    return _decimals(np.divide(points, size[::-1]).ravel().tolist())


def _decimals(values: Sequence[float]) -> str:
    # One format for all is several times as fast as one for each.
    return ("%.6f " * len(values) % tuple(values))[:-1]


def _quoted(text: str) -> str:
    """YAML that reads back as this string."""
    escaped = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return f'"{"".join(escaped)}"'
