"""Objects, cameras and axes, against plain Python, OpenCV and numbers worked out by hand."""

import cv2
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from rows import extents

from gtpipe.perception.labels.axes import OPENCV, OPENGL, UNITY, Axes, Convention, Space
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.labels.keys import difference, distinct, first_places, intersection, object_keys, owners_and_ids
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column

small = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)))
any_size = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([-1, 0, 1, 2, 70_000, 2**31 - 1])))

# At (1, 2, 3), rotated a quarter to the right, so that it looks along the world's x.
RECORD = {"width": 8, "height": 6, "fx": 4.0, "fy": 2.0, "cx": 3.5, "cy": 2.5, "projection": "perspective"}
RECORD |= {"position": [1.0, 2.0, 3.0], "rotation": [0.0, 0.5**0.5, 0.0, 0.5**0.5]}
WORLD = Axes(Convention.UNITY, Space.WORLD)


@given(small | any_size, small | any_size)
def test_an_object_is_found_where_it_first_stands(listed, wanted):
    keys = (object_keys(*np.array(pairs, np.int64).reshape(-1, 2).T) for pairs in (listed, wanted))
    assert first_places(*keys).tolist() == [listed.index(each) if each in listed else -1 for each in wanted]


@given(small | any_size, small | any_size)
def test_keys_are_compared_as_their_pairs_are(some, others):
    keys, other_keys = (object_keys(*np.array(pairs, np.int64).reshape(-1, 2).T) for pairs in (some, others))
    results = difference(keys, other_keys), intersection(keys, other_keys), distinct(keys)
    assert [list(zip(*owners_and_ids(each), strict=True)) for each in results] == [
        [each for each in some if each not in others],
        [each for each in some if each in others],
        list(dict.fromkeys(some)),
    ]


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 5), st.none() | st.floats(0, 9)), max_size=4), min_size=1, max_size=3),
    st.lists(st.sampled_from(["shift", 0, 1, 2]), max_size=4),
)
def test_changes_that_wait_give_what_they_would_one_by_one(lists, changes):
    objects = Objects.of(pa.array(lists, pa.list_(pa.struct({"instance_id": pa.int32(), "x": pa.float64()}))))
    for change in changes:
        if change == "shift":
            objects = objects.with_fields(x=objects["x"] + 1)
            lists = [[(id, None if x is None else x + 1) for id, x in own] for own in lists]
        else:
            objects = objects.take(objects.ids != change)
            lists = [[(id, x) for id, x in own if id != change] for own in lists]
    np.testing.assert_array_equal(objects["x"], np.array([x for own in lists for _, x in own], float))
    assert [[tuple(each.values()) for each in own] for own in objects.to_arrow().to_pylist()] == lists


@given(st.integers(0, 100_000), st.integers(-(2**31), 2**31 - 1))
def test_a_key_gives_back_its_capture_and_any_id(owner, id):
    assert np.concatenate(owners_and_ids(object_keys(np.array([owner]), np.array([id])))).tolist() == [owner, id]


@given(arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(-1, 3)))
def test_a_parent_is_measured_with_its_descendants(ids):
    counts, boxes = regions(ids).of(np.array([3, 1, 4]), {1: [2]})
    merged = np.where(ids == 2, 1, ids)
    assert counts.tolist() == [(merged == id_).sum() for id_ in (3, 1, 4)]
    assert list(map(tuple, boxes.tolist())) == [extents(merged).get(id_, (0, 0, 0, 0)) for id_ in (3, 1, 4)]


def test_axes_are_read_from_a_column_and_written_back():
    axes = Axes.of(Column.of_kind("points", kinds.POSITION, axes="opengl_world"))
    assert (str(axes), axes.is_world, axes.signs_to(UNITY).tolist()) == ("opengl_world", True, [1, 1, -1])
    assert OPENCV.signs_to(OPENGL).tolist() == [1, -1, -1]


def test_points_project_as_in_opencv_for_one_camera_and_for_a_batch():
    points, matrix = np.array([[0.5, -1.0, 2.0], [3.0, 1.0, 4.0]]), np.array([[4, 0, 3.5], [0, 2, 2.5], [0, 0, 1]])
    expected = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, None)[0][:, 0].T
    assert np.allclose(Camera.of(RECORD).project(points)[:2], expected)
    batch = Camera.of_batch(pa.array([RECORD, None, RECORD | {"projection": "fisheye"}], kinds.CAMERA.arrow_type))
    assert batch.has_rays.ravel().tolist() == [True, False, False]
    assert np.allclose(np.array(batch.project(points[None])[:2])[:, 0], expected)


@pytest.mark.parametrize(("projection", "point"), [("perspective", (6, 8, 4)), ("orthographic", (1.5, 2, 4))])
def test_range_unprojects_to_the_point_at_that_distance(projection, point):
    camera = Camera.of(RECORD | {"projection": projection, "cx": 1.5, "cy": 1.5})
    x, y = (each.ravel()[-1] for each in camera.image_rays(6, 8))
    assert np.allclose(camera.unproject(x, y, camera.depth_from_range(x, y, np.linalg.norm(point))), point)


def test_a_point_goes_between_the_world_and_the_camera():
    camera, in_world, seen = Camera.of(RECORD), [6.0, 3.0, 1.0], [2.0, -1.0, 5.0]
    assert np.allclose(camera.seen(np.array([in_world]), WORLD), [seen])
    matrix, shift = camera.transform(OPENCV, WORLD)
    assert np.allclose(matrix @ seen + shift, in_world)
