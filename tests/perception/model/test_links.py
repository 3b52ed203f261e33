import numpy as np
import pytest

import gtpipe
from gtpipe.errors import ArgumentError, UsageError
from gtpipe.perception.model.links import camera_of, mask_of

CAMERA = {"width": 4, "height": 2, "fx": 2.0, "fy": 2.0, "cx": 2.0, "cy": 1.0}
VALUES = {
    "camera": CAMERA,
    "depth": np.ones((2, 4), np.float32),
    "instance": np.ones((2, 4), np.int32),
    "instances": [{"instance_id": 1}],
    "boxes2d": [{"instance_id": 1, "x": 0, "y": 0, "width": 4, "height": 2}],
}


def written(path, columns, **options):
    """`columns` has the kind of each name."""
    gtpipe.write(path, [{name: VALUES[kind] for name, kind in columns.items()}], kinds=columns, **options)
    return path


def link(find, source, name, **options):
    schema = gtpipe.open(source, **options).schema
    found = find(schema[name], schema.values())
    return found and found.name


@pytest.mark.parametrize(
    ("cameras", "depths"),
    [
        (["camera_left", "camera_right"], ["depth_left", "depth_right"]),
        (["left_cam", "right_cam"], ["left_depth", "rightDepth"]),
        (["camera", "camera_2"], ["depth", "depth2"]),
        (["camera", "camera_b"], ["z", "z_b"]),
    ],
)
def test_names_that_leave_no_doubt_link_the_columns(tmp_path, cameras, depths):
    data = written(tmp_path / "data", dict.fromkeys(cameras, "camera") | dict.fromkeys(depths, "depth"))
    assert [link(camera_of, data, name) for name in depths] == cameras


@pytest.mark.parametrize(("name", "kind"), [("depth", "depth"), ("bright", "depth"), ("boxes2d", "boxes2d")])
def test_a_doubt_is_refused_even_if_one_camera_is_left_out(tmp_path, name, kind):
    data = written(tmp_path / "data", {"camera_2": "camera", "camera_right": "camera", name: kind})
    for columns in (None, [name, "camera_2"]):
        with pytest.raises(ArgumentError, match="cameras="):
            link(camera_of, data, name, columns=columns)


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_given_links_are_kept_and_never_fall_to_another_column(tmp_path, to):
    columns = {"near": "camera", "far": "camera", "a": "instance", "b": "instance", "c": "boxes2d", "d": "instances"}
    links = {"cameras": {"a": "near", "b": "far"}, "masks": {"c": "b", "d": "b"}}
    data = written(tmp_path / "data", columns, to=to, **links)
    assert (link(camera_of, data, "c"), link(mask_of, data, "c")) == ("far", "b")
    assert [gtpipe.open(data).schema[name].objects for name in "ab"] == [None, "d"]
    assert [link(find, data, "c", columns=["near", "a", "c"]) for find in (camera_of, mask_of)] == [None, None]


def test_the_only_mask_is_not_that_of_another_cameras_boxes(tmp_path):
    columns = {"camera_l": "camera", "camera_r": "camera", "mask_l": "instance", "box_l": "boxes2d", "box_r": "boxes2d"}
    data = written(tmp_path / "data", columns)
    assert [link(mask_of, data, name) for name in ("box_l", "box_r")] == ["mask_l", None]


def test_a_column_keeps_its_only_camera_in_a_merge(tmp_path):
    one = written(tmp_path / "one", {"camera": "camera", "z": "depth"})
    two = written(tmp_path / "two", {"cam_a": "camera", "cam_b": "camera", "z_b": "depth"})
    assert [link(camera_of, [one, two], name) for name in ("z", "z_b")] == ["camera", "cam_b"]
    three = written(tmp_path / "three", {"camera": "camera", "other": "camera", "z": "depth"}, cameras={"z": "other"})
    with pytest.raises(ArgumentError, match="Nothing says"):
        link(camera_of, [one, three], "z")


def test_points_are_made_with_the_depths_own_camera(tmp_path):
    row = {"near": CAMERA, "far": CAMERA | {"fx": 10.0}, "depth": VALUES["depth"] * 5}
    gtpipe.write(tmp_path / "data", [row], kinds={"near": "camera", "far": "camera"}, cameras={"depth": "far"})
    [batch] = gtpipe.batches(tmp_path / "data", [{"use": "points"}], backend="cpu")
    np.testing.assert_allclose(batch["points"].numpy()[0, 0, :, 0], np.array([-1.5, -0.5, 0.5, 1.5]) * 5 / 10)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cameras": {"depth": "camrea"}}, "Did you mean 'camera'"),
        ({"masks": {"depth": "camera"}}, "Name a column of kind instance"),
        ({"cameras": {"camera": "camera"}}, "has no camera"),
        ({"cameras": ["camera"]}, "must be a dict"),
    ],
)
def test_a_link_that_cannot_be_is_refused(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        written(tmp_path / "data", {"camera": "camera", "depth": "depth"}, **options)
