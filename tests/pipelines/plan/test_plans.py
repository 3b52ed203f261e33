"""A row's plan is its own, and every step of it has to matter."""

import numpy as np
import pytest
from small_runs import write_legacy, write_solo
from stepping import run, step

import gtpipe
from gtpipe.errors import DataError, GtpipeWarning, PipelineError

HALF = step("resize", scale=0.5)
JITTER = step("color_jitter", brightness=0.5)
TO_IMAGE = step("normalize", output="image")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("small") / "run", ["boxes", "instance", "depth"], sequences=24)


@pytest.fixture
def gappy(tmp_path):
    """A legacy run of 5 captures, of which the second and the fourth have lost their image."""
    root = write_legacy(tmp_path / "old", ["boxes"], sequences=1, steps=5)
    for file in sorted(root.rglob("rgb_*.png"))[1::2]:
        file.unlink()
    return root


def test_a_photo_merged_with_a_run_has_the_size_of_its_image(small, tmp_path):
    photo = np.arange(20 * 30 * 3).reshape(20, 30, 3).astype(np.uint8)
    gtpipe.write(tmp_path / "photos", [{"rgb": photo}], kinds={"rgb": "rgb"})
    result = gtpipe.process([tmp_path / "photos", small], tmp_path / "out", [step("flip")], backend="cpu")
    row = gtpipe.open(result.destination)[0]
    np.testing.assert_array_equal(row["rgb"].numpy(), photo[:, ::-1])
    assert (result.written, row["camera"], row["boxes2d"]) == (25, None, None)


@pytest.mark.filterwarnings("ignore::gtpipe.errors.GtpipeWarning")
def test_geometric_steps_pass_over_rows_with_no_image(gappy, tmp_path):
    result = gtpipe.process(gappy, tmp_path / "out", [HALF], backend="cpu")
    assert [row["step"] for row in gtpipe.open(result.destination)] == [0, 2, 4]
    assert [("step 1" in what or "step 3" in what, "no image" in why) for what, why in result.skipped] == [(1, 1)] * 2
    filtered = [step("filter_frames", has="rgb"), HALF]
    assert not gtpipe.process(gappy, tmp_path / "filtered", filtered, backend="cpu").skipped

    stored = gtpipe.convert(gappy, tmp_path / "stored").destination
    with pytest.raises(DataError, match=r"step 1.*no image.*`strict=True`"):
        gtpipe.process(stored, tmp_path / "strict", [HALF], backend="cpu", strict=True)
    with pytest.warns(GtpipeWarning, match="no frame size: 2"):
        assert [row["step"] for row in run(stored, HALF, columns="boxes2d")] == [0, 2, 4]


def test_counts_are_exact_where_rows_are_retried_or_multiplied(small, tmp_path):
    damaged = write_solo(tmp_path / "damaged", ["boxes"], sequences=40)
    untestable = step("filter_objects", min_pixels=1, unknown="keep")
    image = next((damaged / "sequence.7").glob("*.png"))
    image.write_bytes(image.read_bytes()[:200])
    steps = [untestable, step("crop_objects", width=8, height=8)]
    result = gtpipe.process([small, damaged], tmp_path / "out", steps, on_error="skip", backend="cpu", workers=2)
    assert len(result.skipped) == 1
    assert [note.rpartition(": ")[2] for note in result.notes if "could not test" in note] == ["78."]


def test_steps_measure_on_columns_that_were_not_selected(small):
    whole = run(small, step("points"), columns="points")[0]
    [row] = run(gtpipe.open(small, columns=["rgb"])[:1], step("points"))
    assert set(row) == {"run", "sequence", "step", "sensor", "rgb", "points"}
    np.testing.assert_array_equal(row["points"], whole["points"])


def flips(source, *steps):
    """Whether each row of the run is mirrored: its crate starts on the left."""
    rows = run(source, *steps, columns="boxes2d", epoch=0)
    return [row["boxes2d"][0]["x"] > 20 for row in rows]


def test_a_second_random_flip_does_not_undo_the_first_whatever_the_rows_are_merged_with(small, tmp_path):
    flip = step("random_flip")
    once = gtpipe.process(small, tmp_path / "once", [flip], backend="cpu").destination
    first, twice = flips(once), flips(once, flip)
    assert first == flips(small, flip)
    assert 4 < sum(twice) < 20 and twice != first
    merged = flips(gtpipe.open([small, once]), flip)
    assert sorted([merged[:24], merged[24:]]) == sorted([first, twice])


@pytest.mark.parametrize(
    ("steps", "keep", "words"),
    [
        ([TO_IMAGE, JITTER], ["image"], "step 2 .*Put it before 'normalize'"),
        ([TO_IMAGE, JITTER], None, "step 2 .*Put it before 'normalize'"),
        ([HALF, step("depth_noise")], ["rgb"], "step 2 .*reaches none"),
        ([JITTER, step("drop", input="rgb")], None, "step 1 .*reaches none"),
        ([step("points"), step("points", frame="world")], None, "step 1 .*reaches none"),
    ],
)
def test_a_step_that_reaches_no_output_is_an_error(small, steps, keep, words):
    with pytest.raises(PipelineError, match=words):
        gtpipe.batches(small, {"keep": keep, "step": steps})


@pytest.mark.parametrize(
    "steps",
    [
        [JITTER, TO_IMAGE],
        [TO_IMAGE, JITTER | {"input": "rgb"}],
        [TO_IMAGE, JITTER, step("normalize", output="second_view")],
        [HALF, step("flip"), step("depth_noise"), TO_IMAGE],
    ],
)
def test_columns_may_still_prune(small, steps):
    assert list(gtpipe.batches(small, steps, columns="image").schema)[-1] == "image"


def two_cameras(folder, **options):
    """Both see a wall 4 m away. The second has half the focal length, and stands 10 m to the right."""
    wall = np.full((6, 8), 4, np.float32)
    camera = {"width": 8, "height": 6, "fx": 8.0, "fy": 8.0, "cx": 4.0, "cy": 3.0, "projection": "perspective"}
    camera |= {"position": [0.0, 0.0, 0.0], "rotation": [0.0, 0.0, 0.0, 1.0]}
    other = camera | {"fx": 4.0, "fy": 4.0, "position": [10.0, 0.0, 0.0]}
    row = {"near": wall, "wide": wall, "first": camera, "second": other}
    kinds = {"near": "depth", "wide": "depth", "first": "camera", "second": "camera"}
    return gtpipe.write(folder, [row], kinds=kinds, **options).destination


def test_each_column_uses_its_own_camera(tmp_path):
    data = two_cameras(tmp_path / "rig", cameras={"near": "first", "wide": "second"})
    renamed = step("rename", input="second", output="right")
    [row] = run(data, renamed, step("points", input="wide", frame="world"), step("disparity", input="wide", baseline=2))
    np.testing.assert_allclose(row["points"][0, 0], [10 - 3.5, 2.5, 4])
    np.testing.assert_allclose(row["disparity"], 4 * 2 / 4)
    with pytest.raises(PipelineError, match="'second', the camera of 'wide'"):
        run(data, step("drop", input="second"), step("points", input="wide"))


def test_a_column_that_could_have_either_camera_is_refused(tmp_path):
    with pytest.raises(gtpipe.errors.UsageError, match="which of first, second"):
        run(two_cameras(tmp_path / "rig"), step("points", input="wide"))


def test_a_step_that_needs_what_an_earlier_one_left_wrong_names_that_step(sample):
    def top_rows(ops, x):
        return ops.slice(x, [0], [10], [0])

    turned = {"keep": "boxes3d", "step": [step("resize", width=64, leave="camera"), step("affine", angle=10)]}
    with pytest.raises(PipelineError, match=r"only with its camera\. Step 1 \(resize\) leaves 'camera' as it is"):
        gtpipe.batches(sample, turned)
    with pytest.raises(PipelineError, match=r"size of the frame\. Step 1 \(top_rows\) may move the pixels of 'rgb'"):
        gtpipe.batches(sample, [step(top_rows, input="rgb", output="rgb"), HALF])
