"""`--to kitti`: KITTI's 3D object format."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.exporter import Export, Unusable
from gtpipe.perception.formats.exporting.base import Captured, File, TrainerFormat, lines, stem_lists
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.pictures import PNG
from gtpipe.perception.formats.exporting.run_lengths import measure
from gtpipe.perception.formats.exporting.space import Depths, Pose, Poses, camera_matrix
from gtpipe.perception.formats.exporting.things import UNSEEN, Box, box_of, by_id, clipped, fraction, ids_in
from gtpipe.perception.formats.numbering import Numbering
from gtpipe.perception.geometry import CORNER_SIGNS
from gtpipe.perception.schema import KEYS

_LIDAR_TO_CAMERA = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]], np.float32)
_MOST_TILT = 2
_TILTED = f"3D boxes that lean over {_MOST_TILT} degrees from the camera's vertical"
_UNKNOWN_OCCLUSION = (
    "Objects with occlusion 3, unknown, which KITTI's evaluation ignores (add Unity's occlusion labeler)"
)
# The least share in view for occlusion 0, and for 1.
_CLEAR, _PARTLY_HIDDEN = 0.95, 0.5
_NEAR = 1e-3


class Kitti(TrainerFormat, name="kitti"):
    takes = "pick", "lidar"

    def prepare(self, export: Export) -> None:
        if len(keys := export.schema.of_kind(*kinds.KEYS)) > len(KEYS):
            raise ArgumentError(f"KITTI numbers whole frames, but '{keys[-1].name}' tells parts apart. Use --to bop.")
        self.choose_picture()
        self._poses = Poses(self.columns, 0)
        self._boxes, self._occlusion = self.columns.one(kinds.BOXES2D), self.columns.one(kinds.OCCLUSION)
        self._mask = None if self._boxes else self.columns.one(kinds.INSTANCE)
        self._listing = self.columns.objects_of(self._mask)
        self._depths = Depths(self.columns) if self.options.lidar else None
        if self._depths and not self._depths.columns:
            raise self.columns.lack("depth or range for --lidar")
        self._rows = Numbering(export.keys(), KEYS)
        classes = self._poses.classes
        self._names = _without_spaces(classes.names)
        self.facts["classes"] = [each | {"id": self._names[each["id"]]} for each in classes.to_json()]
        if changed := [new for old, new in zip(classes.names, self._names, strict=True) if old != new]:
            self.notes.append(f"KITTI's classes are single words, so _ stands for a space, as in {changed[0]}.")

    def write(self, frame: Frame) -> Any:
        stem = f"{self._rows.get(tuple(frame.key.values())):06}"
        matrix = camera_matrix(frame[self._poses.camera])
        self.add_picture(frame, f"training/image_2/{stem}", PNG)
        assert frame.size
        boxes, occlusion, rows = self._boxes_2d(frame), by_id(frame, self._occlusion), {}
        poses = list(self._poses.of(frame))
        for place, pose in enumerate(poses):
            whole = _projected(pose, matrix)
            box = boxes.get(pose.instance_id, whole)
            if box and (box := clipped(box, frame.size)):
                rows[place, pose.instance_id] = self._row(frame, pose, box, whole, occlusion.get(pose.instance_id))
            else:
                frame.losses[UNSEEN] += 1
        frame.instance_ids = [instance_id for _, instance_id in rows]
        posed = {pose.instance_id for pose in poses}
        frame.losses["Objects left out, since they have no 3D box"] += len(boxes.keys() - posed)
        frame.files[f"training/label_2/{stem}.txt"] = lines(rows.values())
        frame.files[f"training/calib/{stem}.txt"] = _calibration(matrix)
        if self._depths:
            if (points := self._depths.points(frame)) is None:
                raise Unusable("it has no depth to make lidar points of")
            points = points[points[..., 2] > 0] @ _LIDAR_TO_CAMERA
            frame.files[f"training/velodyne/{stem}.bin"] = np.pad(points, ((0, 0), (0, 1))).astype("<f4").tobytes()
        return stem

    def _boxes_2d(self, frame: Frame) -> dict[int, Box]:
        if self._mask and frame.has(self._mask):
            return {id_: each.box for id_, each in measure(frame.ids(self._mask), ids_in(frame, self._listing)).items()}
        return {id_: box_of(record) for id_, record in by_id(frame, self._boxes).items()}

    def _row(self, frame: Frame, pose: Pose, box: Box, whole: Box | None, seen: Mapping[str, Any] | None) -> str:
        assert frame.size
        inside, clear = fraction(seen, "percent_in_frame"), fraction(seen, "visibility_in_frame")
        if inside is None:
            part = whole and clipped(whole, frame.size)
            inside = part[2] * part[3] / (whole[2] * whole[3]) if whole and part else 0
        frame.losses[_UNKNOWN_OCCLUSION] += clear is None
        occlusion = 3 if clear is None else (clear < _CLEAR) + (clear < _PARTLY_HIDDEN)
        # A box that lies on its side or its back is as upright as one that stands.
        up = int(np.abs(pose.axes[1]).argmax())
        across, forward = ((1, 2), (0, 2), (0, 1))[up]
        frame.losses[_TILTED] += bool(abs(pose.axes[1, up]) < math.cos(math.radians(_MOST_TILT)))
        height, (x, y, z) = pose.size[up], pose.centre
        yaw = math.atan2(-pose.axes[2, forward], pose.axes[0, forward])
        alpha = math.remainder(yaw - math.atan2(x, z), math.tau)
        edges = " ".join(f"{edge:.2f}" for edge in (box[0], box[1], box[0] + box[2], box[1] + box[3]))
        solid = " ".join(f"{n:.4f}" for n in (height, pose.size[across], pose.size[forward], x, y + height / 2, z, yaw))
        return f"{self._names[pose.number]} {max(1 - inside, 0):.2f} {occlusion} {alpha:.4f} {edges} {solid}"

    def conclude(self, captured: Captured) -> Iterable[File]:
        if count := self.losses.pop(_TILTED, 0):
            self.warn(
                f"{_TILTED}: {count:,}. KITTI holds only a turn about that axis, so they were stood upright about "
                "their centres. --to bop keeps whole rotations."
            )
        yield from stem_lists("ImageSets", self.counts, lambda: ((each.split, each.details) for each in captured()))


def _projected(pose: Pose, matrix: Array) -> Box | None:
    """The 2D box of the corners, with hidden parts and those outside the picture."""
    corners = pose.centre + (CORNER_SIGNS * pose.size / 2) @ pose.axes.T
    if corners[:, 2].max() <= _NEAR:
        return None
    pixels = (corners[:, :2] / np.maximum(corners[:, 2:], _NEAR)) * matrix.diagonal()[:2] + matrix[:2, 2] + 0.5
    (x, y), (width, height) = pixels.min(axis=0), np.ptp(pixels, axis=0)
    return x, y, width, height


def _calibration(matrix: Array) -> bytes:
    """Some readers go by the order of the lines."""
    entries = {f"P{camera}": np.c_[matrix, [0, 0, 0]] for camera in range(4)} | {
        "R0_rect": np.eye(3),
        "Tr_velo_to_cam": np.c_[_LIDAR_TO_CAMERA, [0, 0, 0]],
        "Tr_imu_to_velo": np.eye(3, 4),
    }
    return lines(f"{name}: {' '.join(f'{value:.12e}' for value in values.flat)}" for name, values in entries.items())


def _without_spaces(names: Iterable[str]) -> list[str]:
    """Names that are single words stay, and the others become distinct ones."""
    words = {
        name: "".join(each if each.isprintable() and each != " " else "_" for each in name) or "_" for name in names
    }
    taken = {name for name, word in words.items() if name == word}
    for name, word in words.items():
        if name != word:
            while words[name] in taken:
                words[name] += "_"
            taken.add(words[name])
    return list(words.values())
