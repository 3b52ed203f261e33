import numpy as np
from rows import boxes_by_id, extents
from stepping import run, step

import gtpipe


def test_renamed_columns_still_follow_steps_and_each_other(stored):
    renames = step("rename", input="instances", output="things"), step("rename", input="Instance", output="mask")
    crop = step("crop", x=50, width=60, height=100)
    for old, new in zip(run(stored, step("flip"), crop), run(stored, step("flip"), *renames, crop), strict=True):
        assert "instance" not in new and new["things"] == old["instances"]
        assert np.array_equal(new["mask"], old["instance"]) and boxes_by_id(new["boxes2d"]) == extents(new["mask"])


def test_a_column_that_cannot_follow_may_be_dropped_afterwards(stored):
    painted = step("ops.reduce_max", input="masks", axes=[0], keepdim=False, output="painted", kind="map")
    steps = step("instance_masks", count=64), painted, step("flip"), step("drop", input=["masks", "rgb"])
    row = run(stored, *steps)[0]
    assert set(gtpipe.open(stored).columns) - set(row) == {"rgb"}
    np.testing.assert_array_equal(row["painted"], np.isin(row["instance"], list(boxes_by_id(row["boxes2d"]))))


def test_colorize(stored, backend):
    steps = [step("colorize", input=name) for name in ("depth", "normal", "instance", "semantic")]
    row = run(stored, *steps, backend=backend)[0]
    depth, grey = row["depth"], row["depth_color"] @ [0.299, 0.587, 0.114]
    assert not grey[depth == 0].any()
    by_distance = grey[depth > 0][np.argsort(depth[depth > 0])]
    assert by_distance[0] > 230 and by_distance[-1] < 30 and np.diff(by_distance).max() < 1
    normals = (row["normal"] * 2 - 1) * [1, 1, -1]
    expected = (normals / np.linalg.norm(normals, axis=2, keepdims=True) + 1) * 127.5
    np.testing.assert_allclose(row["normal_color"], expected * (depth[..., None] > 0), atol=0.51)
    pairs = np.unique(np.dstack([row["instance"], row["instance_color"]]).reshape(-1, 4), axis=0)
    assert len(pairs) == len(np.unique(row["instance"])) == len(np.unique(pairs[:, 1:], axis=0)) and not pairs[0].any()
    column = gtpipe.open(stored).schema["semantic"]
    palette = np.zeros((1 + max(column.labels), 3))
    for number in np.unique(row["semantic"])[1:]:
        palette[number] = column.details["palette"][column.labels[number]][:3]
    np.testing.assert_array_equal(row["semantic_color"], palette[row["semantic"]])
