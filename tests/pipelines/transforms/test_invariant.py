"""Whatever the geometric steps, the labels of a frame still describe one scene.

A new pixel takes the depth of the source pixel under its centre, whose own centre is up to half a diagonal away.
So a point may miss its surface by 0.71 source pixels, which is 0.71 * depth / the source's fx in metres.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import boxes_by_id, extents
from stepping import by_id, distances_outside, projected, rotation, run, step, unprojected

HALF_DIAGONAL = 0.71
COLUMNS = ["instance", "depth", "range", "normal", "boxes2d", "boxes3d", "keypoints", "instances", "camera"]
SIDES = st.integers(40, 120)


def steps_of(use, **settings):
    return st.fixed_dictionaries({"use": st.just(use), **settings})


# These keep pixels square, so a turn by any angle may follow them.
SIMILAR = st.one_of(
    steps_of("flip", direction=st.sampled_from(["horizontal", "vertical"])),
    steps_of("random_flip"),
    steps_of("rotate90", turns=st.integers(-2, 3)),
    steps_of("pad", left=st.integers(1, 30), bottom=st.integers(0, 30)),
    steps_of("affine", angle=st.integers(-180, 180), scale=st.floats(0.7, 1.4), x=st.integers(-20, 20)),
    steps_of("random_affine", angle=st.just(40), scale=st.just([0.8, 1.3]), shift=st.just(0.1)),
)
FIRST = st.one_of(
    steps_of("crop", x=st.integers(0, 70), y=st.integers(0, 24), width=SIDES, height=SIDES),
    *(steps_of(use, width=SIDES, height=SIDES) for use in ("center_crop", "random_crop")),
    SIMILAR,
)
LAST = st.one_of(
    *(steps_of(use, width=SIDES, height=SIDES) for use in ("resize", "letterbox", "random_resized_crop")), SIMILAR
)
CUTS = {"crop", "center_crop", "random_crop", "random_resized_crop", "affine", "random_affine"}


def may_be_idle(each):
    return each == step("affine", angle=0, scale=pytest.approx(1), x=0)


def in_world(row, points):
    return points @ rotation(row["camera"]["rotation"]).T + row["camera"]["position"]


def assert_boxes_are_extents(row, is_measured):
    mask, boxes, tight = row["instance"], boxes_by_id(row["boxes2d"]), extents(row["instance"])
    assert mask.shape == (row["camera"]["height"], row["camera"]["width"])
    assert all(each["visible_pixels"] == (mask == each["instance_id"]).sum() for each in row["instances"])
    if is_measured:
        assert boxes == tight
        assert set(by_id(row["instances"])) == set(tight)
    for instance_id, (x, y, width, height) in tight.items():
        # Scaled, not measured: a box holds the centre of each of its pixels.
        left, top, across, down = boxes[instance_id]
        assert left <= x + 0.501 and top <= y + 0.501
        assert left + across >= x + width - 0.501 and top + down >= y + height - 0.501


def assert_keypoints_are_projections(row):
    boxes = by_id(row["boxes3d"])
    for person in row["keypoints"]:
        box = boxes[person["instance_id"]]
        for point in person["points"]:
            if point["state"]:
                assert 0 <= point["x"] < row["camera"]["width"] and 0 <= point["y"] < row["camera"]["height"]
                assert projected(point["position"], row["camera"]) == pytest.approx([point["x"], point["y"]], abs=0.01)
            else:
                assert (point["x"], point["y"]) == (0, 0)
                if not any(point["position"]):  # the renderer did not see it; one that a step cut off keeps its place
                    continue
            # The joints are the box's corners, the first four on its left: a flip must have swapped them.
            local = np.subtract(point["position"], box["translation"]) @ rotation(box["rotation"])
            assert np.abs(local) == pytest.approx(np.divide(box["size"], 2), abs=1e-3)
            assert (local[0] < 0) == (point["index"] < 4)


def assert_normals_follow_depth(row, points):
    """Steps along an object's surface are at right angles to its normals, on the whole."""
    normals = (row["normal"] * 2 - 1) * [1, 1, -1]
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    for here, there in ((np.s_[:-4], np.s_[4:]), (np.s_[:, :-4], np.s_[:, 4:])):
        same = (row["instance"][here] == row["instance"][there]) & (row["instance"][here] > 0)
        same &= (normals[here] * normals[there]).sum(axis=2) > 0.999
        along = (points[there] - points[here])[same]
        if len(along) > 100:
            assert np.median(np.abs((along * normals[here][same]).sum(axis=1)) / np.linalg.norm(along, axis=1)) < 0.15


@settings(max_examples=25)
@given(FIRST, st.lists(SIMILAR, max_size=2), LAST, st.integers(0, 99))
def test_labels_describe_one_scene_after_any_chain(stored, backend, first, middle, last, seed):
    chain = [first, *middle, last]
    for old, new in zip(
        run(stored, columns=COLUMNS), run(stored, *chain, columns=COLUMNS, backend=backend, seed=seed), strict=True
    ):
        points = unprojected(new)
        distances, depths = distances_outside(new, points)
        assert len(distances) == (new["instance"] > 0).sum()
        assert (distances <= HALF_DIAGONAL * depths / old["camera"]["fx"] + 1e-4).all()
        assert_boxes_are_extents(new, any(each["use"] in CUTS and not may_be_idle(each) for each in chain))
        assert_keypoints_are_projections(new)
        assert_normals_follow_depth(new, points)
        for box in new["boxes3d"]:
            # In the world nothing has moved, but for a mirroring of x.
            was, now = (
                in_world(old, by_id(old["boxes3d"])[box["instance_id"]]["translation"]),
                in_world(new, box["translation"]),
            )
            assert [abs(now[0]), *now[1:]] == pytest.approx([abs(was[0]), *was[1:]], abs=1e-4)


@pytest.mark.parametrize("chain", [[], [step("crop", x=130, y=70, width=700, height=601), step("flip")]])
def test_unitys_pixels_unproject_into_their_own_boxes(real_data, backend, chain):
    columns = ["instance", "points", "boxes3d"]
    for row in run(real_data / "solo-groceries", *chain, step("points"), columns=columns, backend=backend):
        distances, _ = distances_outside(row, row["points"])
        assert len(distances) == (row["instance"] > 0).sum() > 100_000
        assert (distances < 0.001).mean() >= 0.999
