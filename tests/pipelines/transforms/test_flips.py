"""What a mirror does to joints, poses and a custom labeler's images."""

import dataclasses

import numpy as np
import pytest
import yaml
from PIL import Image
from small_runs import HEIGHT, WIDTH, write_solo
from stepping import run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError, UsageError

# The crate's first two joints are at x = 5.5 and 22.5, and its third at 14.5.
SWAPPED, UNSWAPPED = [41.5, 58.5, 49.5], [58.5, 41.5, 49.5]


def with_joints(tmp_path, *joints, **options):
    return write_solo(tmp_path / "run", ["boxes", "keypoints"], sequences=1, joints=joints, **options)


def flipped(source, **settings):
    row = run(source, step("flip", **settings), columns="keypoints")[0]
    return [point["x"] for point in row["keypoints"][0]["points"]]


@pytest.mark.parametrize("joints", [("lhip", "rhip", "root"), ("wheel_FL", "wheel_FR", "hitch")])
def test_short_names_of_sides_swap(tmp_path, joints):
    assert flipped(with_joints(tmp_path, *joints)) == SWAPPED


@pytest.mark.parametrize("pairs", [[["Port", "starboard"]], [[0, 1]], {"port": "starboard"}])
def test_other_names_need_pairs(tmp_path, pairs):
    source = with_joints(tmp_path, "port", "starboard", "bow")
    with pytest.raises(PipelineError, match=r"pairs = \[\['port', 'starboard'\]\]"):
        run(source, step("random_flip"))
    assert (flipped(source, pairs=pairs), flipped(source, pairs=[])) == (SWAPPED, UNSWAPPED)


@pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")
def test_joints_without_names_swap_by_index(tmp_path):
    source = with_joints(tmp_path, top_files=False)
    with pytest.raises(PipelineError, match="Give the indices"):
        flipped(source)
    assert flipped(source, pairs=[[0, 1]]) == SWAPPED


@pytest.mark.parametrize(
    ("pairs", "message"),
    [([["port", "aft"]], "no keypoints have both"), ([[0, 1], [1, 2]], "twice"), ([[0]], "two")],
)
def test_bad_pairs_are_refused(tmp_path, pairs, message):
    with pytest.raises(PipelineError, match=message):
        flipped(with_joints(tmp_path, "port", "starboard", "bow"), pairs=pairs)


@pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")
def test_pairs_are_stored_and_exported(tmp_path):
    source = with_joints(tmp_path, "port", "starboard", "bow")
    saved = gtpipe.process(source, tmp_path / "saved", [step("flip", pairs=[[0, 1]])], backend="cpu").destination
    assert flipped(saved) == [5.5, 22.5, 14.5]
    gtpipe.convert(saved, tmp_path / "yolo", to="yolo-pose", split="train=1")
    assert yaml.safe_load((tmp_path / "yolo" / "data.yaml").read_text())["flip_idx"] == [1, 0, 2]


def test_mirrored_poses_do_not_reach_bop_even_through_a_dataset(tmp_path):
    source = write_solo(tmp_path / "run", ["boxes", "boxes3d", "instance", "depth"], sequences=1)
    saved = gtpipe.process(source, tmp_path / "saved", [step("random_flip")], backend="cpu").destination
    for path, steps in ((source, [step("flip")]), ([source, saved], None), (saved, [step("flip")] * 2)):
        with pytest.raises(UsageError, match="mirror"):
            gtpipe.process(path, tmp_path / "out", steps, to="bop", dry_run=True)
    half_turn = [step("flip"), step("flip", direction="vertical")]
    assert "mirrored" not in gtpipe.batches(source, half_turn).schema["boxes3d"].details


def with_thermal_image(tmp_path, name, image):
    def edit(frame):
        Image.fromarray(image).save(frame.folder / name)
        record = {"@type": "example.Thermal", "id": "thermal", "sensorId": "camera", "filename": name}
        frame.captures[0]["annotations"].append(record)

    return write_solo(tmp_path / "run", ["boxes"], sequences=1, edit=edit)


def test_a_custom_image_follows(tmp_path):
    image = np.random.default_rng(0).integers(0, 255, (HEIGHT, WIDTH, 4), np.uint8)
    row = run(with_thermal_image(tmp_path, "heat.png", image), step("flip"), columns="custom_thermal")[0]
    assert np.array_equal(row["custom_thermal"], image[:, ::-1])


def test_a_custom_image_that_is_only_a_file_is_refused(tmp_path):
    source = with_thermal_image(tmp_path, "heat.jpg", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    with pytest.raises(PipelineError, match="images of 'thermal'"):
        run(source, step("flip"))
    assert run(source, step("flip", leave="files"), columns="files")[0]["files"].size
    # A dataset of an earlier release does not say what its files are.
    dataset = gtpipe.open(source)
    kinds = {**dataset.schema, "files": dataclasses.replace(dataset.schema["files"], details={})}
    older = gtpipe.write(tmp_path / "older", [dict(dataset[0])], kinds=kinds).destination
    with pytest.raises(DataError, match=r"cannot move its image .*heat\.jpg"):
        run(older, step("flip"), columns="files")
