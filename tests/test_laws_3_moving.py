"""Law 3: whatever moves with the pixels moves, or the run stops.

The image is the reference. Each object is a bright rectangle at a depth of its own, so every other column can be
held against the image and the scene, whatever the steps were.
"""

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_exports import formats_for, read_export
from law_sources import JOINTS, SOURCES, fresh, processed, rectangle_of, seeded, solo
from law_steps import CAMERAS, DERIVING, GEOMETRIC, busy, dealt, usable
from small_runs import FOCAL_LENGTH

import gtpipe
from gtpipe.errors import GtpipeError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

_BRIGHT = 100


def interior(mask, margin):
    """The pixels whose neighbours within the margin are all in the mask."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mask, margin), (2 * margin + 1,) * 2)
    return windows.all(axis=(2, 3))


def corners_of(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def projected(camera, point):
    x, y, z = point
    return camera["cx"] + camera["fx"] * x / z, camera["cy"] - camera["fy"] * y / z


def unprojected(camera, depth):
    v, u = np.indices(depth.shape) + 0.5
    return np.stack([(u - camera["cx"]) / camera["fx"] * depth, (camera["cy"] - v) / camera["fy"] * depth, depth], -1)


def rotated_back(quaternion, vectors):
    axis, w = -np.array(quaternion[:3]), quaternion[3]
    return vectors + 2 * np.cross(axis, np.cross(axis, vectors) + w * vectors)


def assert_labels_fit_the_image(row):
    values = {name: value.numpy() if hasattr(value, "numpy") else value for name, value in row.items()}
    ids, camera, bright = values["instance"], values.get("camera"), values["rgb"][..., 1] > _BRIGHT
    # Photos have no camera. No chain enlarges them more than this one would say.
    camera = camera or {"height": ids.shape[0], "width": ids.shape[1], "fx": 3 * FOCAL_LENGTH, "fy": 0}
    assert ids.shape == bright.shape == (camera["height"], camera["width"]), "the sizes differ"
    margin = round(max(camera["fx"], camera["fy"], FOCAL_LENGTH) / FOCAL_LENGTH) + 1
    assert bright[interior(ids > 0, margin)].all(), "the mask is not on the image's objects"
    assert not bright[interior(ids == 0, margin)].any(), "the image's objects are not in the mask"
    shown = np.unique(ids[ids > 0]).tolist()
    for instance_id in shown:
        _assert_object_fits(values, rectangle_of(instance_id), margin)
    _assert_derived_columns_fit(values, shown, margin)


def _assert_object_fits(values, rectangle, margin):
    def own(column):
        return [each for each in values.get(column, ()) if each["instance_id"] == rectangle.instance_id]

    pixels, camera = values["instance"] == rectangle.instance_id, values.get("camera")
    [box] = own("boxes2d")
    corners = box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]
    np.testing.assert_allclose(corners, corners_of(pixels), atol=margin, err_msg="boxes2d")
    if "semantic" in values:
        assert len(np.unique(values["semantic"][pixels])) == 1 and values["semantic"][pixels].all(), "semantic"
    if "depth" in values:
        assert (values["depth"][pixels] == rectangle.depth).all(), "depth"
    if "normal" in values:
        assert (values["normal"][pixels][:, 2] != 0).all(), "normal"
    for box in own("boxes3d"):
        surface = unprojected(camera, values["depth"])[pixels]
        offsets = np.abs(rotated_back(box["rotation"], surface - box["translation"]))
        assert (offsets <= np.divide(box["size"], 2) + rectangle.depth / FOCAL_LENGTH).all(), "boxes3d"
    for points in (each["points"] for each in own("keypoints")):
        for point in (each for each in points if each["state"]):
            x, y = int(point["x"]), int(point["y"])
            assert pixels[max(y - margin, 0) : y + margin + 1, max(x - margin, 0) : x + margin + 1].any(), "keypoints"
            if camera:
                np.testing.assert_allclose(projected(camera, point["position"]), (point["x"], point["y"]), atol=0.01)
        nose, left, right = (points[JOINTS.index(name)] for name in ("nose", "left_eye", "right_eye"))
        if nose["state"] and left["state"] and right["state"]:
            (ax, ay), (bx, by) = ((each["x"] - nose["x"], each["y"] - nose["y"]) for each in (left, right))
            assert ax * by - ay * bx > 0, "left and right are exchanged"
    for box in own("projected_boxes"):
        left, top, right, bottom = corners_of(pixels)
        assert box["x"] - margin <= left and right <= box["x"] + box["width"] + margin, "projected_boxes"
        assert box["y"] - margin <= top and bottom <= box["y"] + box["height"] + margin, "projected_boxes"


def _assert_derived_columns_fit(values, shown, margin):
    ids, surface = values["instance"], values["instance"] > 0
    covering = {
        "disparity": lambda array: array > 0,
        "unit_normal": lambda array: array.any(axis=2),
        "masks": lambda array: array.any(axis=0),
        "one_hot": lambda array: array[1:].any(axis=0),
        "classes": lambda array: array > 0,
        "long_ids": lambda array: array > 0,
    }
    for name in covering.keys() & values.keys():
        assert np.array_equal(covering[name](values[name]), surface), name
    if "image" in values:
        assert (values["image"][1] > _BRIGHT / 255)[interior(surface, margin)].all(), "image"
    for name in {"slopes", "depth_color"} & values.keys():
        filled = values[name].any(axis=2)
        assert filled[interior(surface, margin)].all() and not filled[interior(~surface, margin)].any(), name
    if "heatmaps" in values:
        assert values["heatmaps"].shape[1:] == ids.shape, "heatmaps"
        assert not (values["heatmaps"].max(axis=0) > 0.9)[interior(~surface, margin)].any(), "heatmaps"
    if "coco" in values:
        assert [each["points"] for each in values["coco"]] == [each["points"] for each in values["keypoints"]], "coco"
    if "depth" in values:
        # A resampled point comes from the source pixel under this one's centre.
        points, tolerance = unprojected(values["camera"], values["depth"]), 4 / FOCAL_LENGTH
        for name, expected in {"points": points, "range": np.linalg.norm(points, axis=2)}.items():
            if name in values:
                np.testing.assert_allclose(values[name], expected, atol=tolerance, err_msg=name)


def is_refused(source, folder, steps, **options):
    try:
        gtpipe.process(source, fresh(folder), steps, backend="cpu", dry_run=True, **options)
    except UsageError:
        return True
    return False


def assert_result_fits(source, folder, steps):
    rows = gtpipe.open(result := processed(source, folder, steps))
    assert len(rows)
    for row in rows:
        try:
            assert_labels_fit_the_image(row)
        except AssertionError as error:
            error.add_note(f"after {steps}")
            raise
    return result


@pytest.mark.parametrize("kind", SOURCES)
def test_labels_and_exports_follow_geometric_steps(tmp_path, kind):
    source, rng = SOURCES[kind](tmp_path / "run"), seeded(kind)
    results = [assert_result_fits(source, tmp_path, busy(rng, chain)) for chain in dealt(rng, GEOMETRIC, 5)]
    for format in formats_for(gtpipe.open(source).columns):
        # KITTI refuses a tilted box, BOP and nerfstudio a mirror, and SOLO and MOT several crops of a frame.
        try:
            export = gtpipe.convert(rng.choice(results), fresh(tmp_path), to=format).destination
        except GtpipeError:
            assert format in ("kitti", "bop", "solo", "mot", "nerfstudio")
            continue
        for frame in (each for each in read_export(format, export) if each.boxes is not None):
            boxed = np.zeros(frame.image.shape[:2], bool)
            for left, top, right, bottom in np.round(frame.boxes).astype(int).reshape(-1, 4).clip(0):
                boxed[top:bottom, left:right] = True
            assert boxed[interior(frame.image[..., 1] > _BRIGHT, 3)].all(), f"{format} misses an object"


def test_labels_follow_a_change_of_camera(tmp_path):
    source, rng = solo(tmp_path / "run"), seeded("cameras")
    for name in CAMERAS:
        assert_result_fits(source, tmp_path, busy(rng, ["affine", name, rng.choice(["flip", "pad", "crop"])]))


@pytest.mark.parametrize("derives_first", [False, True])
def test_a_derived_column_follows_or_is_refused(tmp_path, derives_first):
    source, rng = solo(tmp_path / "run"), seeded(derives_first)
    moves = busy(rng, ["flip", rng.choice(["affine", "random_affine", "rotate90"])])
    deriving = busy(rng, usable(DERIVING, gtpipe.open(source).columns))
    following = [step for step in deriving if not is_refused(source, tmp_path, [step, *moves])]
    assert len(following) > len(deriving) // 2
    # An op that rewrites a column must not make it forget how to follow.
    clip = {"use": "ops.clip", "input": "points", "min": -99.0, "max": 99.0}
    assert_result_fits(source, tmp_path, [*following, clip, *moves] if derives_first else [*moves, *deriving])


def mirror(ops, image):
    return ops.slice(image, [-1], [-10_000], [1], [-1])


MOVING_THE_PIXELS = {
    "slice": {"use": "ops.slice", "starts": [-1], "ends": [-10_000], "axes": [1], "steps": [-1]},
    "transpose": {"use": "ops.transpose", "permutations": [1, 0, 2]},
    "pad": {"use": "ops.pad", "pad": [0, 8, 0, 0, 0, 0]},
    "resize": {"use": "ops.resize", "scale": [0.5, 0.5, 1], "interpolation_mode": "nearest"},
    "function": {"use": mirror},
    "index": {"use": lambda ops, image: image[:, ::-1]},
    "numpy": {"use": lambda image: image[:, ::-1], "numpy": True},
}


@pytest.mark.parametrize("name", MOVING_THE_PIXELS)
def test_an_op_cannot_move_the_image_away_from_its_labels(tmp_path, name):
    source, step = solo(tmp_path / "run"), MOVING_THE_PIXELS[name] | {"input": "rgb"}
    assert not is_refused(source, tmp_path, {"keep": ["rgb"], "step": [step]}), "the step itself is sound"
    if not is_refused(source, tmp_path, [step]):
        assert_result_fits(source, tmp_path, [step])


@pytest.mark.parametrize("changed", ["depth", "range", "points"])
def test_no_export_uses_a_column_that_a_step_has_outdated(tmp_path, changed):
    """The objects are 2 to 4 m away. Halving any one measure of that must halve the exported depth."""
    source = solo(tmp_path / "run")
    derived = [{"use": name} for name in ("range", "points") if changed in (name, "depth")]
    steps, checked = [*derived, {"use": "ops.mul", "a": changed, "b": 0.5}], 0
    for format in formats_for(gtpipe.open(source).columns):
        if not is_refused(source, tmp_path, steps, to=format):
            for frame in read_export(format, processed(source, tmp_path, steps, to=format)):
                if frame.depths is not None:
                    assert frame.depths.max() == pytest.approx(2.0, abs=0.01), format
                    checked += 1
    assert checked
