import numpy as np
from surfaces import rotated

from gtpipe.perception.labels.axes import OPENCV
from gtpipe.perception.labels.poses import Extrinsics, quaternion_of

IN_CAMERA = Extrinsics.from_world(np.eye(3), np.zeros(3), OPENCV)


def test_a_matrix_gives_its_quaternion_back_also_for_half_turns():
    quaternions = np.vstack([np.eye(4), np.random.default_rng(0).normal(size=(50, 4))])
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    matrices = np.array([rotated(each, np.eye(3)).T for each in quaternions])
    np.testing.assert_allclose(np.abs((quaternion_of(matrices) * quaternions).sum(axis=1)), 1)


def test_mirrored_flattened_and_sheared_boxes_keep_their_corners():
    axes = np.array(
        [np.diag([-2, 3, 4]), np.diag([2, 0, 4]), [[1, 0, 0], [0.5, 1, 0], [0, 0, 1]], np.full((3, 3), np.nan)]
    )
    centres, sizes, rotations = IN_CAMERA.boxes(np.tile([1.0, 2, 3], (4, 1)), axes, np.ones((4, 3)))
    np.testing.assert_allclose(centres[:3], [[1, -2, 3]] * 3)
    np.testing.assert_allclose(sizes[:2], [[2, 4, 3], [2, 4, 0]], atol=1e-12)
    for own, size, rotation in zip(axes[:3], sizes, rotations, strict=False):
        corners = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) @ own * [1, -1, 1]
        np.testing.assert_allclose(np.abs(rotated(rotation, corners, -1)).max(axis=0), size / 2, atol=1e-12)
    assert np.isnan([*centres[3], *sizes[3], *rotations[3]]).all()
