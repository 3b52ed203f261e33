"""Steps that show the scene as another camera in the same place would have seen it."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import OPENCV, UNITY_WORLD, Axes
from gtpipe.perception.labels.camera import OPENCV_BROWN, OPENCV_FISHEYE, PERSPECTIVE, Camera, opencv_intrinsics
from gtpipe.perception.labels.distortion import MOST_COEFFICIENTS, Distortion
from gtpipe.perception.labels.records import numbers, with_fields
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.affine import AffineStep
from gtpipe.pipelines.steps.declaration import setting
from gtpipe.pipelines.steps.geometric import Padding
from gtpipe.pipelines.trace import Flow, Host, Size
from gtpipe.pipelines.transforms.branches import matrices_in_rows
from gtpipe.pipelines.transforms.geometry.reprojection import CameraChange, Reprojection, sizes_of, turns
from gtpipe.pipelines.transforms.geometry.reprojection_rules import whole_objects
from gtpipe.pipelines.transforms.geometry.warp import Traits, in_rows
from gtpipe.pipelines.transforms.rays import with_rays
from gtpipe.pipelines.transforms.views import View

_STEEPEST = 75
_FISHEYE_COEFFICIENTS, _USUAL_BROWN = 4, 5
_OPENCV_LENGTHS = 4, 5, 8, 12, 14
_WORLD_DOWN = np.array([0.0, -1.0, 0.0])


class CameraStep(Padding):
    """A step that changes the camera, so that the columns follow a `Reprojection`."""

    @abstractmethod
    def mapping(self, old: Array, new: Array, draws: Any) -> Array:
        """The rotations from the rays of the old cameras, which it gets as `draws`, to those of the new."""

    @abstractmethod
    def new_cameras(self, old: pa.StructArray, sizes: Array, rotations: Array) -> pa.StructArray:
        """The records of the new cameras, still with the old poses."""

    def lens(self, was_distorted: bool) -> dict[str, Any]:
        """What the plan knows of the new cameras, as fields of a `Reprojection`."""
        return {"is_distorted": was_distorted}

    def may_move(self, old: Array) -> bool:
        return True

    def _warp(self, flow: Flow, view: View, old: Size, draws: Host) -> Reprojection:
        camera = _camera_of(flow, view)
        records, chosen, presence = flow.records(camera), flow.chosen(), flow.state.presence
        new = self._new_size(old)
        change = Host(self._change, records, old.values, new.values, axes=Axes.of(flow.column(camera)))
        was_distorted = presence.is_distorted(camera)
        lens = self.lens(was_distorted)
        if chosen:
            change = Host(_only_chosen, change, chosen)
            lens |= {"is_distorted": lens["is_distorted"] or was_distorted, "shared": None}
        # Inside `one_of`, other captures keep the lens that they had, or that another alternative gave them.
        is_alone = flow.step_name == self.name
        presence.set_distorted(camera, lens["is_distorted"] or (was_distorted and not is_alone))
        solids = [each for each in flow.usable(flow.of_kind(kinds.BOXES3D)) if each.name in view.names]
        if len(solids) == 1 and not (axes := Axes.of(solids[0])).is_world:
            lens["whole"] = Host(whole_objects, flow.objects(solids[0].name), change, axes=axes)
        rotations = Host(lambda each: each.rotations, change)
        lens |= {"was_distorted": was_distorted, "fill": self.padding(), "mask_fill": self.mask_fill}
        return Reprojection(old, new, rotations, self.traits(), change=change, **lens)

    def _change(self, records: pa.StructArray, old: Array, new: Array, axes: Axes) -> CameraChange:
        if with_rays(records).is_orthographic.any():
            raise DataError("Its camera is orthographic, and no lens sees along parallel rays. Leave it out.")
        rotations = np.broadcast_to(self.mapping(old, new, Camera.of_batch(records, axes)), (len(records), 3, 3))
        return CameraChange(records, self.new_cameras(records, new, rotations), rotations)


def _camera_of(flow: Flow, view: View) -> str:
    """The name of a view's camera. Raises if there is none."""
    if view.doubt:
        raise PipelineError(view.doubt)
    camera = flow.column(view.camera or flow.required(kinds.CAMERA)[0].name).name
    if flow.lacks(camera):
        raise PipelineError("It needs the capture's camera, and there is none. Leave such captures out.")
    return camera


def _only_chosen(change: CameraChange, chosen: Array) -> CameraChange:
    rotations = matrices_in_rows(chosen, change.rotations, np.eye(3))
    return CameraChange(change.old, in_rows(chosen, change.new, change.old), rotations)


class ToCamera(AffineStep, CameraStep, name="to_camera"):
    """Show the scene as a real camera would: with its size, its K and its lens distortion, as OpenCV calibrates them.

    The camera stays where it is, so 3D labels keep their values, and its record gets the new intrinsics and
    `distortion`. What the source does not show is padded: render a wider view than the lens has. Without `K`, each
    capture keeps its own, scaled to the new size as by `resize`; without `distortion`, the result has none.
    """

    K: Sequence[Sequence[float]] | None = setting(
        "[[fx, 0, cx], [0, fy, cy], [0, 0, 1]] for an image of `width` and `height`. "
        "As in OpenCV, the first pixel's centre is at 0.",
        default=None,
    )
    distortion: Sequence[float] | Sequence[Sequence[float]] = setting(
        "OpenCV's coefficients. Brown: k1, k2, p1, p2, and perhaps k3, and k4 to k6. Fisheye: k1 to k4.", default=()
    )
    model: Literal["brown", "fisheye"] | None = setting(
        "Whose they are: `cv2.calibrateCamera`'s or `cv2.fisheye`'s. Needed for four coefficients; else brown.",
        default=None,
    )

    def __post_init__(self) -> None:
        if self.K is not None:
            _check_matrix(self.K)
            if not (self.width and self.height):
                raise PipelineError("'K' needs 'width' and 'height': the size of the images that it was calibrated on.")
        coefficients = self._coefficients()
        if not all(map(math.isfinite, coefficients)):
            raise PipelineError(f"'distortion' must be finite numbers, not {coefficients}.")
        lengths = (_FISHEYE_COEFFICIENTS,) if self.model == "fisheye" else _OPENCV_LENGTHS
        if coefficients and len(coefficients) not in lengths:
            raise PipelineError(
                f"'distortion' has {len(coefficients)} numbers. Brown has 4, 5 or 8 (k1, k2, p1, p2, k3, k4, k5, k6), "
                "and a fisheye 4 (k1 to k4). Give 0 for those that were not calibrated."
            )
        if any(coefficients[MOST_COEFFICIENTS:]):
            raise PipelineError("'distortion' has thin-prism or tilt terms. Calibrate without them.")
        if len(coefficients) == _FISHEYE_COEFFICIENTS and self.model is None:
            raise PipelineError("Four coefficients fit both models. Set model = 'brown' or model = 'fisheye'.")

    def _coefficients(self) -> list[float]:
        """OpenCV gives them as one row or one column."""
        return [number for each in self.distortion for number in np.ravel(each).tolist()]

    def _distortion(self) -> Distortion | None:
        is_fisheye, coefficients = self.model == "fisheye", self._coefficients()
        return Distortion.of(is_fisheye, coefficients) if is_fisheye or any(coefficients) else None

    def _fields(self) -> dict[str, Any]:
        """Those fields of the new record that the settings fix."""
        fields: dict[str, Any] = {"projection": PERSPECTIVE, "distortion": None}
        if distortion := self._distortion():
            is_fisheye, coefficients = distortion
            length = MOST_COEFFICIENTS if any(coefficients[_USUAL_BROWN:]) else _USUAL_BROWN
            fields["projection"] = OPENCV_FISHEYE if is_fisheye else OPENCV_BROWN
            fields["distortion"] = coefficients[: _FISHEYE_COEFFICIENTS if is_fisheye else length]
        if self.K is not None:
            fields |= opencv_intrinsics(np.ravel(self.K).tolist())._asdict()
        return fields

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True)

    def mapping(self, old: Array, new: Array, draws: Any) -> Array:
        return np.eye(3)

    def lens(self, was_distorted: bool) -> dict[str, Any]:
        distortion, size = self._distortion(), {"width": self.width, "height": self.height}
        shared = None if self.K is None else Camera.of(self._fields() | size)
        is_idle = not (was_distorted or distortion or self.width or self.height)
        return {"is_distorted": distortion is not None, "distortion": distortion, "shared": shared, "is_idle": is_idle}

    def new_cameras(self, old: pa.StructArray, sizes: Array, rotations: Array) -> pa.StructArray:
        across, down = sizes.T / sizes_of(old)[..., 0]
        scales = {"fx": across, "cx": across, "fy": down, "cy": down}
        fields = {name: numbers(old, name) * scale for name, scale in scales.items()}
        fields |= {name: pa.array([value] * len(old), old.type[name].type) for name, value in self._fields().items()}
        width, height = sizes.astype(np.int32).T
        return with_fields(old, width=width, height=height, **fields)


def _check_matrix(matrix: Sequence[Sequence[float]]) -> None:
    if list(map(len, matrix)) == [3, 3, 3] and np.isfinite(matrix).all():
        (fx, skew, _), (zero, fy, _), last = matrix
        if skew:
            raise PipelineError(f"'K' has a skew of {skew:g}, which a camera record cannot hold. Calibrate without it.")
        if fx > 0 and fy > 0 and [zero, *last] == [0, 0, 0, 1]:
            return
    shown = [list(row) for row in matrix]
    raise PipelineError(f"'K' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0, not {shown}.")


class LevelCamera(CameraStep, name="level_camera"):
    """Turn the camera until it has no pitch and no roll, so that what is upright in the world is upright in the image.

    KITTI's 3D boxes hold only a rotation about the camera's vertical, and are then exact for objects that stand
    upright. The camera keeps its place, its heading, its size and its lens. It needs its pose, in a world with y up.
    """

    recenter: bool = setting(
        "Shift the principal point so that the middle of the image stays in the middle. "
        "Otherwise K stays, and a camera that looked down loses the lower part of its view.",
        default=True,
    )

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True, rotates=True)

    def mapping(self, old: Array, new: Array, draws: Any) -> Array:
        down = draws.transform(UNITY_WORLD, OPENCV)[0] @ _WORLD_DOWN
        if np.isnan(down).any():
            raise DataError("Its camera has no pose, so nothing says which way is down.")
        if (pitch := math.degrees(math.asin(min(np.abs(down[:, 2]).max(), 1)))) > _STEEPEST:
            raise DataError(
                f"Its camera is pitched by {pitch:.0f} degrees, and beyond {_STEEPEST} a level one shows next to "
                "nothing of its view. Leave such captures out."
            )
        right = np.cross(down, [0, 0, 1])
        right /= np.linalg.norm(right, axis=1, keepdims=True)
        rotations = np.stack([right, down, np.cross(right, down)], axis=1)
        return np.where(turns(rotations)[:, None, None], rotations, np.eye(3))

    def new_cameras(self, old: pa.StructArray, sizes: Array, rotations: Array) -> pa.StructArray:
        if not self.recenter:
            return old
        middle = sizes_of(old) / 2
        *moved, is_seen = CameraChange(old, old, rotations).moved(*middle)
        if not is_seen.all():
            raise DataError(
                "Once level, its camera cannot see the middle of its image. Put this step before 'to_camera'."
            )
        across, down = (middle - moved)[..., 0]
        return with_fields(old, cx=numbers(old, "cx") + across, cy=numbers(old, "cy") + down)
