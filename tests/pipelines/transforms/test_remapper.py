"""The compiled kernels of a change of camera, against OpenCV's projection."""

import numpy as np
import pytest
from stepping import projected_by_opencv, run, step

import gtpipe
from gtpipe.perception import Column
from gtpipe.perception.model import kinds

CAMERA = {"width": 200, "height": 160, "fx": 90.0, "fy": 92.0, "cx": 101.0, "cy": 78.5, "projection": "perspective"}
K = np.array([[70.0, 0, 47.2], [0, 71.0, 33.9], [0, 0, 1]])
FLOW = [3.5, -2.25]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each pixel of `places` holds its own x and y, which bilinear interpolation keeps exact."""
    places = np.dstack(np.meshgrid(np.arange(200), np.arange(160))).astype(np.float32) + 0.5
    row = {"places": places, "ids": (places[..., 0] // 1 + 1000 * (places[..., 1] // 1)).astype(np.int32)}
    row |= {"flow": np.full_like(places, FLOW), "camera": CAMERA}
    image = Column("places", kinds.IMAGE, dims=(kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL))
    declared = {"places": image, "ids": "semantic", "flow": "flow"}
    return gtpipe.write(tmp_path_factory.mktemp("ramps") / "data", [row], kinds=declared).destination


def seen_at(places, camera):
    rays = (places - [CAMERA["cx"], CAMERA["cy"]]) / [CAMERA["fx"], CAMERA["fy"]]
    return projected_by_opencv(np.dstack([rays, np.ones(rays.shape[:2])]), camera, "opencv").reshape(places.shape)


@pytest.mark.parametrize(
    "lens",
    [
        {"distortion": np.array([[-0.2, 0.05, 0.004, -0.006, 0.01]])},
        {"distortion": np.array([[0.05], [0.02], [-0.01], [0.003]]), "model": "fisheye"},
    ],
)
def test_pixels_and_flow_land_where_opencv_projects_their_rays(source, backend, lens):
    [row] = run(source, step("to_camera", width=96, height=72, K=K, **lens), backend=backend)
    camera, centres = row["camera"], np.dstack(np.meshgrid(np.arange(96), np.arange(72))) + 0.5
    assert (camera["fx"], camera["cx"], camera["distortion"]) == (70, 47.7, lens["distortion"].ravel().tolist())
    assert np.abs(seen_at(row["places"], camera) - centres).max() < 0.01
    assert np.abs(seen_at(row["places"] + FLOW, camera) - centres - row["flow"]).max() < 0.01
    assert np.array_equal(row["ids"], row["places"] // 1 @ [1, 1000])
