"""The step that works out how each pixel moves between two steps of a sequence."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe._enums import NamedEnum
from gtpipe.errors import PipelineError
from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.keys import object_keys
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.provenance import (
    Provenance,
    applied_steps,
    runs_without_lasting_ids,
    step_that_mixed_scenes,
)
from gtpipe.perception.model.schema import Column, Schema, match_name
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.steps.filters import class_names
from gtpipe.pipelines.steps.geometric import Geometric
from gtpipe.pipelines.trace import (
    PLANE,
    Entry,
    Flow,
    Host,
    Symbol,
    fed,
    maximum,
    minimum,
    read_pixels,
    stack,
    write_pixels,
)
from gtpipe.pipelines.trace.expressions import look_up, neighbours
from gtpipe.pipelines.transforms import rigid_motion
from gtpipe.pipelines.transforms.objects import with_labels
from gtpipe.pipelines.transforms.other_step import OtherStep
from gtpipe.pipelines.transforms.rays import Lens, Rays, Vector, change_axes, length_of
from gtpipe.pipelines.transforms.rigid_motion import Listed, Motions
from gtpipe.pipelines.transforms.views import LABELLED, painted_by
from gtpipe.sentis.enums import DataType, PadMode
from gtpipe.sentis.ops.grids import stored
from gtpipe.sentis.ops.remaps import remap_nearest

# A point is on a surface if their depths differ by less than this many pixels' widths, and this share for rounding.
_PIXELS_APART, _SHARE_APART = 2.0, 2e-3
# Places in a capture's table of motions: of objects that no list has, of the background, and then of the others.
_UNLISTED, _BACKGROUND, _FIRST_OBJECT = range(3)
_NUMBERS_OF_A_MOTION = 12
_NO_FLOW = "Captures with no flow, for lack of the other step, its depth or its camera"


class Direction(NamedEnum):
    NEXT = "next"
    PREVIOUS = "previous"


class Static(NamedEnum):
    NONE = "none"
    BACKGROUND = "background"
    UNBOXED = "unboxed"
    ALL = "all"


class OpticalFlow(BuiltInStep, name="optical_flow"):
    """Work out where each pixel's surface is in the same camera's next or previous step.

    It goes by depth, the camera's pose and each object's 3D box, and writes four columns:

    - `flow`, Float (H, W, 2): dx and dy in pixels, with y down.
    - `scene_flow`, Float (H, W, 3): metres from the point in this camera's frame to the point in the other step's.
    - `flow_occluded`, Bool (H, W): the point is hidden in the other step, or outside its image.
    - `flow_valid`, Bool (H, W): the three are known. They are 0 elsewhere: on the sky, on an object that deforms or has
      no 3D box, and in a capture that has no such step.

    It reads the source's own columns, whatever steps have done to them. Put it before geometric steps, which its
    results follow.
    """

    to: Direction = setting("Which way in time.", default=Direction.NEXT)
    stride: int | None = setting(
        "How many steps away the other capture is. By default 1, or the `stride` of a loader's clips.",
        default=None,
        least=1,
        most=2**31,
    )
    static: Static = setting(
        "What stands still in the world: the mask's background; also objects without a 3D box (unboxed); none of "
        "them; or all, so that only the camera moves and no mask is needed.",
        default=Static.BACKGROUND,
    )
    deforming: str | Sequence[str] = setting(
        "Classes whose motion is unknown, besides objects whose box changes its size or whose joints move.", default=()
    )
    input: str | None = setting("A depth or range column of the source. By default, whichever it has.", default=None)
    mask: str | None = setting("An instance mask of the source. By default, that of the same camera.", default=None)
    output: str | None = setting(
        "The flow's name, from which the other three are made. By default flow, or backward_flow.", default=None
    )

    def __post_init__(self) -> None:
        if self.static is Static.ALL and (self.deforming or self.mask):
            raise PipelineError("With static = 'all' it looks at no object, so leave out 'deforming' and 'mask'.")

    def for_samples(self, views: Sequence[str], stride: int) -> "OpticalFlow":
        return dataclasses.replace(self, stride=self.stride or stride)

    def apply(self, flow: Flow) -> None:
        _check_comes_first(flow)
        _check_history(flow.state.provenance, flow.source, self.static)
        source = flow.as_read()
        rays, mask = Rays(source, source.pick(self.input, kinds.DEPTH, kinds.RANGE)), None
        lists = []
        if self.static is not Static.ALL:
            mask = self._mask(source, rays.column)
            lists = [each for kind in (kinds.BOXES3D, kinds.KEYPOINTS) for each in painted_by(source, mask, kind)]
        steps = (self.stride or 1) * (1 if self.to is Direction.NEXT else -1)
        other = OtherStep(source, [rays.column, rays.camera, *lists], steps)
        depths, has_depth = other.tensors(rays.column)
        cameras = [
            Host(Camera.of_batch, each, axes=Axes.of(rays.camera))
            for each in (source.records(rays.camera.name), other.records(rays.camera))
        ]
        is_usable = Host(lambda fits, then: fits & (then.has_rays & ~then.is_distorted)[:, 0], has_depth, cameras[1])
        flow.count(_NO_FLOW, Host(np.logical_not, is_usable))

        background = Host(rigid_motion.of_background, *cameras)
        if mask is None:
            numbers = list(fed(Host(_as_numbers, background, is_usable), [_NUMBERS_OF_A_MOTION]))
        else:
            motions = self._motions(source, other, mask, lists, cameras)
            boxes = (source.objects(each.name) for each in lists if each.kind == kinds.BOXES3D)
            table = Host(_Table, background, motions, is_usable, *boxes, static=self.static)
            ids = read_pixels(source, mask, DataType.INT)
            places = look_up(ids, Host(_Table.places, table), _UNLISTED).apply(stored)
            rows = fed(Host(_Table.numbers, table), [None, _NUMBERS_OF_A_MOTION])
            numbers = list(rows.apply("gather", places, 0).transpose([2, 0, 1]))
        seen = source.symbol(Entry(rays.column, depths, rays.size), DataType.FLOAT)
        then = Lens(Host(lambda own, other: own and other, rays.cameras, cameras[1]), rays.size)
        self._write(flow, rays, *_moved(rays, numbers, then, seen))

    def _mask(self, source: Flow, depth: Column) -> Column:
        if self.mask is None and not source.of_kind(kinds.INSTANCE):
            raise PipelineError(
                "It needs an instance mask to tell objects from the background, and the source has none. "
                "If nothing but the camera moves, set static = 'all'."
            )
        own = source.mask_of(depth) if self.mask is None and depth.camera else None
        return own or source.pick(self.mask, kinds.INSTANCE, setting="mask")

    def _motions(
        self, source: Flow, other: OtherStep, mask: Column, lists: Sequence[Column], cameras: Sequence[Host]
    ) -> Host:
        """The `Motions` of all objects of which anything is known, be it only that they deform."""

        def listed(kind: kinds.Kind) -> list[tuple[Host, Host]]:
            return [
                (
                    Host(_listed, source.objects(each.name), cameras[0], axes=Axes.of(each)),
                    Host(_listed, other.records(each).as_objects, cameras[1], axes=Axes.of(each)),
                )
                for each in lists
                if each.kind == kind
            ]

        by_place = sorted(runs_without_lasting_ids(source.state.provenance))
        ids_last = Host(lambda runs: ~np.isin(np.asarray(runs), by_place), source.records("run"))
        boxes = Host(Motions.joined, *(Host(rigid_motion.of_boxes, *pair, ids_last) for pair in listed(kinds.BOXES3D)))
        unknown = [Host(rigid_motion.not_rigid, *pair, boxes) for pair in listed(kinds.KEYPOINTS)]
        # A box or joints that only the other step has show that the object is not one of those that never get any.
        unknown += [Host(_only_later, *pair) for kind in (kinds.BOXES3D, kinds.KEYPOINTS) for pair in listed(kind)]
        if self.deforming:
            labelled = [each for kind in LABELLED for each in painted_by(source, mask, kind)]
            unknown.append(with_labels(source, labelled, class_names(source, "deforming", self.deforming)))
        return Host(Motions.without, boxes, *unknown)

    def _write(self, flow: Flow, rays: Rays, pixels: Vector, scene: Vector, occluded: Symbol, valid: Symbol) -> None:
        name = flow.output_name(self.output, "flow" if self.to is Direction.NEXT else "backward_flow")
        # After an `axes` step, vectors have the axes that the camera now has.
        axes = Axes(Axes.of(next(iter(flow.of_kind(kinds.CAMERA)), rays.camera)).convention)
        scene = change_axes(flow, scene, rays.column, OPENCV, axes)
        camera, scene_name = rays.column.camera, flow.output_name(f"scene_{name}")
        of_flags = {kinds.STRIDE: self.stride or 1}
        details = of_flags if of_flags[kinds.STRIDE] > 1 else {}  # so that it merges with a renderer's own flow
        for vector, column in (
            (pixels, Column.of_kind(name, kinds.FLOW, camera=camera, details=details)),
            (scene, Column.of_kind(scene_name, kinds.SCENE_FLOW, camera=camera, axes=str(axes), details=details)),
        ):
            write_pixels(flow, stack([part.where(valid, 0) for part in vector]), column, rays.size)
        for flags, suffix in (occluded, "occluded"), (valid, "valid"):
            column = Column(
                flow.output_name(f"{name}_{suffix}"), kinds.MAP, dims=PLANE, camera=camera, details=of_flags
            )
            write_pixels(flow, flags, column, rays.size, ElementType.BOOL)
        flow.state.validity |= dict.fromkeys([name, scene_name, f"{name}_occluded"], f"{name}_valid")


def _check_comes_first(flow: Flow) -> None:
    """Raise if an earlier step has changed what the pixels show, since the other capture has not been through it."""
    if composite := flow.state.composited:
        raise PipelineError(f"No other capture shows what {composite} puts into the image. Leave out either step.")
    for number, step in enumerate(flow.state.steps[: flow.step_number - 1], 1):
        if any(isinstance(part, Geometric) for part in step.parts()):
            raise PipelineError(
                f"It compares captures as the source has them. Put it before step {number} ({step.name}), "
                "or in a second job."
            )


def _check_history(provenance: Provenance, source: Schema, static: Static) -> None:
    """Raise if the steps that made the source have lost what flow is worked out from."""
    remedy = "Make the flow in that pipeline, before that step, or start from the renderer's run."
    if name := step_that_mixed_scenes(provenance):
        raise PipelineError(f"The source went through '{name}', so its captures no longer show one scene. {remedy}")
    for step in applied_steps(provenance):
        name, pixels = str(step.get("use")), _pixels_of_removed_objects(step, source)
        if name == "depth_noise":
            raise PipelineError(f"The source went through '{name}', so its depth is not the true one. {remedy}")
        if pixels and (static is Static.UNBOXED or (static is Static.BACKGROUND and pixels == "background")):
            raise PipelineError(
                f"The source went through '{name}', so objects that move may now pass for the background. {remedy} "
                "With static = 'none', only the remaining objects get flow."
            )


def _pixels_of_removed_objects(step: Mapping[str, Any], source: Schema) -> str | None:
    """What a recorded step makes of objects' pixels in the mask, as `pixels` of `filter_objects`. None if nothing."""
    name = step.get("use")
    if name == "filter_objects":
        return str(step.get("pixels", "background"))
    if name == "random_erasing" and step.get("labels") != "keep":
        return "ignore" if step.get("mask_fill") else "background"
    is_dropping = (name == "remap_labels" and step.get("drop")) or step.get("alone")
    return "background" if is_dropping or (step.get("numpy") and _rewrites_objects(step, source)) else None


def _rewrites_objects(step: Mapping[str, Any], source: Schema) -> bool:
    """Whether a recorded NumPy step took and returned a mask or a list, and so may have taken objects out."""

    def names(setting: str) -> list[str]:
        given = step.get(setting) or []
        listed = given if isinstance(given, list) else [given]
        return [str(each.get("name") if isinstance(each, dict) else each) for each in listed]

    # A list that was not kept is known only by its name.
    known = {**kinds.KINDS, **{name: column.kind for name, column in source.items()}}
    of_objects = [name for name, kind in known.items() if kind in (kinds.INSTANCE, *kinds.OBJECT_LISTS)]
    inputs = names("input")
    return any(match_name(name, inputs) and match_name(name, of_objects) for name in names("output") or inputs[:1])


def _listed(objects: Objects, cameras: Camera, axes: Axes) -> Listed:
    return Listed(objects.identified(), axes, cameras)


def _only_later(now: Listed, then: Listed) -> Array:
    return then.objects.without(now.objects.keys).keys


def _as_numbers(matrices: Array, is_usable: Array) -> Array:
    """For (..., 4, 4) motions: what they add to a point, as 3 rows of 4 factors. All are NaN if that is unknown.

    Without the identity, float32 keeps all the digits of a small motion.
    """
    changes = (matrices - np.eye(4))[..., :3, :].reshape(*matrices.shape[:-2], _NUMBERS_OF_A_MOTION)
    is_known = (np.abs(changes) < np.finfo(np.float32).max).all(axis=-1) & is_usable
    return np.where(is_known[..., None], changes, np.nan)


class _Table:
    """For each capture, the motions that its pixels can have, and which instance id has which."""

    def __init__(self, background: Array, motions: Motions, is_usable: Array, *boxes: Objects, static: Static) -> None:
        self._background, self._is_usable = background, is_usable
        self._is_static = np.zeros((len(background), _FIRST_OBJECT), bool)
        self._is_static[:, _BACKGROUND] = static is not Static.NONE
        if static is Static.UNBOXED:  # in a capture with no list of boxes, nothing is known to lack one
            self._is_static[:, _UNLISTED] = np.any([~each.is_null for each in boxes], axis=0)
        firsts = np.unique(motions.keys, return_index=True)[1]
        self._objects = Objects.of_keys(motions.keys[firsts], len(background))
        self._matrices = motions.matrices[firsts]

    def places(self) -> tuple[Array, Array]:
        """Object keys, and the place of each in its capture's table."""
        count = len(self._background)
        zeros = object_keys(np.arange(count), np.zeros(count, int))
        of_zeros = np.full(count, _BACKGROUND)
        return np.r_[zeros, self._objects.keys], np.r_[of_zeros, _FIRST_OBJECT + self._objects.places[1]]

    def numbers(self) -> Array:
        """The tables as (N, places, 12)."""
        first = np.where(self._is_static[..., None, None], self._background[:, None], np.nan)
        matrices = np.hstack([first, self._objects.padded(self._matrices, np.nan)])
        return _as_numbers(matrices, self._is_usable[:, None])


def _moved(rays: Rays, motion: Sequence[Symbol], then: Lens, seen: Symbol) -> tuple[Vector, Vector, Symbol, Symbol]:
    """Each pixel's flow, its scene flow, whether it is occluded, and whether all that is known.

    `motion` is what `_as_numbers` gives, `then` the other step's lens, and `seen` its depth or range.
    """
    # With these few in memory, no scattered read or division is done twice.
    depth = rays.depth().apply(stored)
    x, y, z = start = rays.point(depth, rays.x, rays.y)
    scene = _stored([x * motion[at] + y * motion[at + 1] + z * motion[at + 2] + motion[at + 3] for at in (0, 4, 8)])
    end = [place + change for place, change in zip(start, scene, strict=True)]
    # Both ends are projected alike, so what does not move gets exactly 0.
    (u, v), (from_u, from_v) = _stored(then.project(end)), Lens(rays.cameras, rays.size).project(start)
    width, height = fed(rays.size.values, [2])
    across, down = u * (1 / width), v * (1 / height)
    is_inside = (across >= 0) & (across < 1) & (down >= 0) & (down < 1)
    places = across.where(is_inside, 0), down.where(is_inside, 0)
    farthest, nearest = _inverse_depths(seen).apply(remap_nearest, *places, (1, 0)).apply(stored).transpose([2, 0, 1])
    distance = end[2] if rays.column.kind == kinds.DEPTH else length_of(end)
    margin = then.pixel_width(end[2]) * _PIXELS_APART + distance * _SHARE_APART
    occluded = ~is_inside | ((distance - margin) * farthest > 1)
    # If the other step sees through the place where the point should be, it has not moved as assumed.
    is_missing = is_inside & ((distance + margin) * nearest < 1)
    valid = (depth > 0) & (depth < np.inf) & (end[2] > 0) & ~is_missing  # an unknown motion has made `end` NaN
    state = (occluded.astype(int) + 1).where(valid, 0).apply(stored)
    return [u - from_u, v - from_v], scene, state > 1, state > 0


def _stored(parts: Sequence[Symbol]) -> Vector:
    """The same tensors, computed by one kernel, which reads what they share once."""
    return list(stack(list(parts)).apply(stored))


def _inverse_depths(depths: Symbol) -> Symbol:
    """(H, W, 2): 1 / depth of the farthest and of the nearest surface that each pixel may show. The sky has 0.

    On a plane, 1 / depth is linear, so the pixel's own surface goes on by half its slope. That is the smaller of the
    differences to its neighbours, since the other may be an edge. Any neighbour may reach into it.
    """
    inverse = farthest = nearest = (1 / depths).where(depths > 0, 0).apply(stored)
    for axis in range(2):
        before, _, after = neighbours(inverse, axis, 1, PadMode.EDGE)
        farthest = farthest - minimum(abs(before - inverse), abs(after - inverse)) / 2
        nearest = maximum(*neighbours(nearest, axis, 1, PadMode.EDGE))
    return stack([farthest, nearest], 2).apply(stored)
