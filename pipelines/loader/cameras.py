"""A batch's cameras as matrices."""

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import OPENCV_FISHEYE, Camera
from gtpipe.perception.labels.poses import homogeneous, inverted
from gtpipe.perception.labels.rigs import opencv_poses
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.loader.loading import key_of


def camera_matrices(records: pa.Table, column: Column, allows_zeros: bool) -> dict[str, Array]:
    """What `Batch.cameras` gives, with one axis for the captures."""
    cameras = Camera.of_batch(records[column.name].combine_chunks(), Axes.of(column))
    has_matrix = (cameras.has_rays & ~cameras.is_orthographic)[:, 0]
    if not (allows_zeros or has_matrix.all()):
        raise DataError(
            f"{key_of(records, int(has_matrix.argmin()))}: '{column.name}' is missing, orthographic or without "
            "intrinsics, so it has no matrix K. Leave such captures out, or pass missing='zeros' to take zeros."
        )
    intrinsics = np.ascontiguousarray(cameras.matrices())
    intrinsics[~has_matrix] = 0
    poses = opencv_poses(cameras)
    matrices = {
        "K": intrinsics,
        "distortion": cameras.distortion,
        "camera_to_world": homogeneous(*poses),
        "world_to_camera": homogeneous(*inverted(*poses)),
    }
    floats = {name: each.astype(np.float32) for name, each in matrices.items()}
    return floats | {"is_fisheye": (cameras["projection"] == OPENCV_FISHEYE)[:, 0]}
