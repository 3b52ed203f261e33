import numpy as np
import pyarrow as pa
import pytest
from stepping import projected_by_opencv

from gtpipe.errors import DataError
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.model import kinds

PINHOLE = {"width": 1280, "height": 720, "fx": 900.0, "fy": 905.0, "cx": 630.5, "cy": 371.0}
PINHOLE |= {"projection": "perspective", "distortion": None}
LENSES = [
    PINHOLE,
    PINHOLE | {"projection": "opencv", "distortion": [-0.28, 0.07, 0.004, -0.003, 0.01]},
    PINHOLE | {"projection": "opencv", "distortion": [2.1, 0.6, -0.001, 0.002, 0.01, 2.5, 1.3, 0.12]},
    PINHOLE | {"projection": "opencv_fisheye", "distortion": [-0.04, 0.02, -0.01, 0.002]},
    PINHOLE | {"projection": "opencv_fisheye", "distortion": [0.0] * 4},
]
POINTS = np.vstack([[0, 0, 1], np.random.default_rng(0).uniform([-2, -2, 2], [2, 2, 5], (200, 3))])


@pytest.mark.parametrize("record", LENSES)
def test_it_projects_as_opencv_does_and_finds_the_rays_again(record):
    camera = Camera.of(record)
    u, v, is_seen = camera.project(POINTS)
    assert is_seen.all() and camera.has_rays
    np.testing.assert_allclose(np.c_[u, v], projected_by_opencv(POINTS, record, "opencv"), atol=1e-8)
    np.testing.assert_allclose(np.transpose(camera.rays(u, v)), POINTS[:, :2] / POINTS[:, 2:], atol=1e-7)


def test_each_camera_of_a_batch_has_its_own_lens():
    cameras = Camera.of_batch(pa.array([*LENSES, None], kinds.CAMERA.arrow_type))
    u, v, _ = cameras.project(np.tile(POINTS, (6, 1, 1)))
    assert cameras.is_distorted.ravel().tolist() == [False, True, True, True, True, False]
    expected = [projected_by_opencv(POINTS, record, "opencv") for record in LENSES]
    np.testing.assert_allclose(np.dstack([u, v])[:5], expected, atol=1e-8)
    np.testing.assert_allclose(cameras.rays(u, v)[0][:5], [POINTS[:, 0] / POINTS[:, 2]] * 5, atol=1e-7)


def test_a_point_that_the_polynomial_folds_back_is_not_seen():
    """r - r**3 / 3 is greatest at r = 1, where it is 2/3."""
    record = PINHOLE | {"projection": "opencv", "distortion": [-1 / 3, 0, 0, 0]}
    points = np.array([[0.99, 0, 1], [1.7, 0, 1]])
    assert 0 < projected_by_opencv(points, record, "opencv")[1, 0] < record["width"]
    assert Camera.of(record).project(points)[2].tolist() == [True, False]
    x, _ = Camera.of(record).rays(record["cx"] + record["fx"] * np.array([0.66, 0.67]), np.array(record["cy"]))
    assert x[0] - x[0] ** 3 / 3 == pytest.approx(0.66) and np.isnan(x[1])


def test_coefficients_that_no_model_here_has_are_refused():
    with pytest.raises(DataError, match="up to 8 numbers"):
        Camera.of(PINHOLE | {"distortion": [0.1] * 12}).project(POINTS)
