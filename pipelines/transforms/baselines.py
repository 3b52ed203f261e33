"""Finding a capture's stereo partner among the other cameras of its frame, and the distance to it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError, suggest
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.rigs import baselines, opencv_poses
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import COMPOSITE_STEPS, applied_steps
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.perception.views.timeline import NO_ROW, timeline_of
from gtpipe.pipelines.trace import GROUP, Flow, Group, Host

_MOST_TILT = 1e-3
_REMEDY = "Give 'baseline' in metres."


def baseline_from_poses(flow: Flow, camera: Column, sensors: Sequence[str]) -> Host:
    """For each capture, the metres to the nearest camera that makes a rectified pair with it.

    The cameras are the source's, before any step, and those of `sensors` if any are named.
    """
    if step := flow.state.composited:
        raise PipelineError(f"What {step} put into the images is not shifted between the views. Leave out either step.")
    if used := [each["use"] for each in applied_steps(flow.state.provenance) if each.get("use") in COMPOSITE_STEPS]:
        raise PipelineError(
            f"The source went through '{used[0]}', and what that put into the images is not shifted between the views. "
            "Start from the captures as they were before."
        )
    names = [column.name for column in flow.of_kind(*kinds.KEYS)]

    def measured(group: Group, cameras: pa.StructArray, *keys: pa.Array) -> Array:
        return _baselines(
            group, Camera.of_batch(cameras, Axes.of(camera)), dict(zip(names, keys, strict=True)), sensors
        )

    return Host(measured, GROUP, flow.records(camera.name), *map(flow.records, names))


def _baselines(group: Group, after_steps: Camera, keys: dict[str, pa.Array], typed: Sequence[str]) -> Array:
    timeline, columns = timeline_of(group.whole), group.whole.schema.of_kind(kinds.CAMERA)
    if len(columns) != 1:
        raise DataError(f"Its row has {len(columns)} cameras, and a baseline from the poses needs one. {_REMEDY}")
    for name in (name for name in typed if not match_name(name, timeline.sensors)):
        raise DataError(f"There is no sensor '{name}'. {suggest(name, timeline.sensors)}")
    sensors = [match_name(name, timeline.sensors) for name in typed] or timeline.sensors
    own, column = timeline.find(keys), columns[0]
    others = np.array([timeline.find(keys | {"sensor": pa.array([name] * len(own))}) for name in sensors])
    others = np.where(others == NO_ROW, own, others)  # a camera makes no pair with itself

    rows, places = np.unique(np.append(np.tile(own, len(sensors)), others), return_inverse=True)
    records = group.whole.read(rows.tolist(), [column.name]).records[column.name].combine_chunks()
    firsts, seconds = (Camera.of_batch(records.take(each), Axes.of(column)) for each in np.split(places, 2))
    nearest: Array = np.fmin.reduce(baselines(firsts, seconds).reshape(others.shape))
    if np.isnan(nearest).any():
        raise DataError(
            "No other camera of its frame makes a rectified pair with it: one with a pose, the same direction and "
            f"intrinsics, and a place straight to its left or right. {_REMEDY}"
        )
    # The direction of an image's rows in the world. A mirror changes only its signs.
    before, after = (np.abs(opencv_poses(each)[0][: len(own), :, 0]) for each in (firsts, after_steps))
    if not np.allclose(before, after, atol=_MOST_TILT):
        raise DataError("A step has rotated it, so its pair's rows no longer match. Leave out the rotation.")
    return nearest
