"""Every two things that describe one object are held against each other, whatever else the run has."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from small_runs import FOCAL_LENGTH, HEIGHT, WIDTH, Rectangle, save_image, truck_with_cargo, write_solo

import gtpipe
from gtpipe.perception.dataset import find_sources
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.duplicates import ImageIndex, hashes_of
from gtpipe.pipelines.inspect.validation.frame import Capture, Frame

ALL = "boxes", "boxes3d", "keypoints", "instance", "semantic", "depth", "info"


def errors(source):
    return {(each.check, each.row) for each in gtpipe.validate(source).findings if each.severity == "error"}


def coverage(source):
    return {each.check: each.captures for each in gtpipe.validate(source).coverage}


def jumping(number):
    """The crate is 26 pixels from where it was a frame ago. The cone stays."""
    return [Rectangle(1, "crate", (4 + 26 * (number % 2), 3, 22, 16)), Rectangle(2, "cone", (20, 26, 18, 16), 3.0)]


def frame_file(run, number, suffix="frame_data.json"):
    return run / f"sequence.{number}" / f"step0.{suffix}"


def make_stale(run, labeler):
    """Give the second frame the first one's output of that labeler."""
    old, new = (json.loads(frame_file(run, number).read_text()) for number in (0, 1))
    for record, stale in zip(new["captures"][0]["annotations"], old["captures"][0]["annotations"], strict=True):
        if record["id"] == labeler:
            record |= stale
            if "filename" in record:
                shutil.copy(run / "sequence.0" / record["filename"], run / "sequence.1")
    frame_file(run, 1).write_text(json.dumps(new))


def change_image(path, change):
    Image.fromarray(change(np.array(Image.open(path)))).save(path)


@pytest.mark.parametrize("scene", [jumping, truck_with_cargo])
@pytest.mark.parametrize("labelers", [ALL, ("boxes", "semantic", "boxes3d", "keypoints", "depth"), ("boxes", "count")])
def test_a_sound_run(tmp_path, labelers, scene):
    assert errors(write_solo(tmp_path, labelers, scene=scene, cameras=("left", "right"))) == set()


@pytest.mark.parametrize(
    ("stale", "other", "check"),
    [
        ("boxes", "instance", "box_misses_mask"),
        ("boxes", "semantic", "semantic_mismatch"),
        ("boxes", "depth", "depth_misses_object"),
        ("semantic", "instance", "semantic_mismatch"),
        ("depth", "instance", "depth_misses_object"),
        ("depth", "semantic", "depth_misses_object"),
        ("boxes3d", "instance", "box3d_misses_object"),
        ("boxes3d", "boxes", "box3d_misses_object"),
        ("boxes3d", "semantic", "semantic_mismatch"),
        ("boxes3d", "depth", "depth_outside_box"),
        ("keypoints", "instance", "keypoint_off_object"),
        ("keypoints", "boxes", "keypoint_off_object"),
        ("keypoints", "semantic boxes3d", "keypoint_off_object"),
        ("keypoints", "boxes3d", "keypoint_off_object"),
        ("keypoints", "depth", "keypoint_off_object"),
    ],
)
def test_one_labeler_is_a_frame_old(tmp_path, stale, other, check):
    run = write_solo(tmp_path, [stale, *other.split()], sequences=2, scene=jumping)
    make_stale(run, stale)
    found = errors(run)
    assert (check, 1) in found and {row for _, row in found} == {1}


@pytest.mark.parametrize("labeler", ["instance", "semantic", "depth", "boxes", "boxes3d"])
@pytest.mark.parametrize(
    "change", [np.fliplr, np.flipud, lambda pixels: np.roll(pixels, (4, 5), (0, 1))], ids=["flip", "upside", "shift"]
)
def test_an_image_that_has_moved(tmp_path, labeler, change):
    def scene(number):
        return [Rectangle(1, "crate", (4, 3, 22, 16)), Rectangle(2, "cone", (8, 23, 16, 14), 3.0)]

    run = write_solo(tmp_path, [labeler], sequences=1, scene=scene)
    change_image(frame_file(run, 0, "camera.png"), change)
    assert errors(run) == {("image_misses_labels", 0)}


@pytest.mark.parametrize("labeler", ["instance", "boxes"])
def test_an_image_in_which_one_object_is_elsewhere(tmp_path, labeler):
    run = write_solo(tmp_path / "run", [labeler], sequences=1, scene=jumping)
    other = write_solo(tmp_path / "other", [labeler], sequences=2, scene=jumping)
    shutil.copy(frame_file(other, 1, "camera.png"), frame_file(run, 0, "camera.png"))
    [finding] = gtpipe.validate(run).findings
    assert finding.instance_id == 1 and "26 pixels to the right" in finding.message


def test_two_cameras_that_saved_one_image(tmp_path):
    def edit(frame):
        frame.captures[1]["position"] = [0.1, 0.0, 0.0]
        frame.record("boxes_0")["values"][0]["origin"][0] += 1
        shutil.copy(frame.folder / "step0.left.png", frame.folder / "step0.right.png")

    assert errors(write_solo(tmp_path, ["boxes"], sequences=1, cameras=("left", "right"), edit=edit)) == {
        ("shared_image", 1)
    }


def test_a_scene_that_stands_still_may_repeat_its_image(tmp_path):
    run = write_solo(tmp_path, ALL, sequences=2, scene=lambda _: jumping(0))
    shutil.copy(frame_file(run, 0, "camera.png"), frame_file(run, 1, "camera.png"))
    assert errors(run) == set()


def test_an_image_in_two_splits(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    rows = [{"rgb": images[at], "split": split} for at, split in [(0, "train"), (1, "train"), (0, "train"), (1, "val")]]
    [finding] = gtpipe.validate(gtpipe.write(tmp_path / "both", rows).destination).findings
    assert (finding.check, finding.row) == ("image_in_two_splits", 3) and "(row 1)" in finding.message
    apart = [gtpipe.write(tmp_path / name, part).destination for name, part in [("a", rows[:3]), ("b", rows[3:])]]
    assert errors(apart[0]) == set() and errors(apart) == {("image_in_two_splits", 0)}
    [finding] = (each for each in gtpipe.validate(apart).findings if each.check == "image_in_two_splits")
    assert finding.message.startswith("This image is in 'val', and also in 'train' as ")


def test_an_image_takes_a_few_bytes_to_remember(tmp_path):
    rows = [{"rgb": np.eye(3, dtype=np.uint8)[None] * (row + 1)} for row in range(20)]
    source = find_sources(gtpipe.write(tmp_path / "data", rows).destination).open().source
    index = ImageIndex()
    for row in range(20):
        capture = Capture(source, row, AppliedSteps([]))
        index.add(0, row, capture.key, *hashes_of(Frame(capture, None, [source.schema["rgb"]])))
    assert len(index._records) == 46 * 20


@pytest.mark.parametrize(
    ("emptied", "other"),
    [
        *(("boxes", other) for other in ("instance", "info", "count", "semantic", "boxes3d", "keypoints")),
        ("boxes3d", "boxes"),
        ("keypoints", "boxes"),
    ],
)
def test_objects_that_one_labeler_lost(tmp_path, emptied, other):
    run = write_solo(tmp_path, [emptied, other], edit=lambda f: f.number == 1 and f.record(emptied).pop("values"))
    assert errors(run) == {("missing_object", 1)}


def test_a_class_that_never_has_a_3d_box_is_not_missed(tmp_path):
    assert errors(write_solo(tmp_path, ALL, edit=lambda frame: frame.record("boxes3d")["values"].pop())) == set()


def test_merged_runs_keep_their_own_labelers(tmp_path):
    def edit(frame):
        frame.record("boxes")["values"].pop()

    whole, part = write_solo(tmp_path / "whole", seed=1), write_solo(tmp_path / "part", edit=edit)
    assert errors(part) == {("missing_object", row) for row in range(3)}
    definitions = json.loads((path := part / "annotation_definitions.json").read_text())
    definitions["annotationDefinitions"][0]["spec"] = [{"label_id": 1, "label_name": "crate"}]
    path.write_text(json.dumps(definitions))
    assert errors(part) == errors(gtpipe.convert([whole, part], tmp_path / "data").destination) == set()


@pytest.mark.parametrize(
    ("labeler", "other", "change", "check"),
    [
        ("boxes", "instance", {"labelId": 2, "labelName": "barrel"}, "label_mismatch"),
        ("boxes3d", "boxes", {"labelId": 2, "labelName": "barrel"}, "label_mismatch"),
        ("keypoints", "boxes", {"labelId": 2}, "label_mismatch"),
        ("instance", "semantic", {"labelId": 3, "labelName": "cone"}, "semantic_mismatch"),
        ("boxes", "semantic", {"labelId": 3, "labelName": "cone"}, "semantic_mismatch"),
        ("info", "instance", {"visiblePixels": 239}, "pixel_count"),
        ("info", "boxes", {"visiblePixels": 241}, "pixel_count"),
        ("boxes", "count", {"origin": [50.0, 5.0]}, "box_outside_image"),
    ],
)
def test_a_wrong_field(tmp_path, labeler, other, change, check):
    def edit(frame):
        record = frame.record(labeler)
        (record.get("values") or record["instances"])[0] |= change if frame.number == 1 else {}

    assert (check, 1) in errors(write_solo(tmp_path, [labeler, other], edit=edit))


@pytest.mark.parametrize("labelers", [["boxes"], ["boxes", "instance"]])
@pytest.mark.parametrize("has_crates", [True, False])
def test_a_class_that_is_wrong_throughout(tmp_path, labelers, has_crates):
    """The crate is a barrel in every list. That is meant only if the lists' labelers have no class for crates."""

    def edit(frame):
        for record in map(frame.record, labelers):
            (record.get("values") or record["instances"])[0] |= {"labelId": 2, "labelName": "barrel"}

    run = write_solo(tmp_path, [*labelers, "semantic"], edit=edit)
    if not has_crates:
        path = run / "annotation_definitions.json"
        path.write_text(path.read_text().replace('"crate"', '"pallet"'))
    assert errors(run) == {("semantic_mismatch", row) for row in range(3) if has_crates}


@pytest.mark.parametrize("labeler", ["boxes", "boxes3d", "keypoints"])
def test_an_object_that_is_listed_twice(tmp_path, labeler):
    def edit(frame):
        if frame.number == 1:
            (records := frame.record(labeler)["values"]).append(records[0])

    assert errors(write_solo(tmp_path, [labeler], edit=edit)) == {("duplicate_object", 1)}


@pytest.mark.parametrize("labeler", ["boxes", "boxes3d", "instance", "semantic", "depth"])
def test_a_labeler_that_is_blank_throughout(tmp_path, labeler):
    def edit(frame):
        record = frame.record(labeler)
        record.pop("values", None), record.pop("instances", None)
        if "filename" in record:
            black = np.full((HEIGHT, WIDTH, 4), (0, 0, 0, 255), np.float32 if labeler == "depth" else np.uint8)
            save_image(frame.folder / record["filename"], black)

    for name, others in [("alone", []), ("with_others", ["keypoints"])]:
        assert ("blank_labeler", None) in errors(write_solo(tmp_path / name, [labeler, *others], edit=edit))


def test_a_check_that_cannot_be_made_is_not_counted(tmp_path):
    run = write_solo(tmp_path, ["boxes", "instance"])
    frame_file(run, 0, "camera.instance.png").unlink()
    change_image(frame_file(run, 1, "camera.png"), np.zeros_like)
    made = coverage(run)
    assert (made["box_misses_mask"], made["image_misses_labels"], made["depth_outside_box"]) == (2, 2, 0)


def test_each_column_is_held_against_its_own_camera(tmp_path):
    def view(name, centre):
        """A square of 1 m, 5 m ahead, is 10 pixels wide."""
        mask = np.zeros((HEIGHT, WIDTH), np.int32)
        mask[19:29, centre - 5 : centre + 5] = 1
        lens = {"fx": FOCAL_LENGTH, "fy": FOCAL_LENGTH, "cx": centre, "cy": 24, "projection": "perspective"}
        box = {"instance_id": 1, "translation": [0, 0, 5], "size": [1, 1, 0], "rotation": [0, 0, 0, 1]}
        values = {"instance": mask, "boxes3d": [box], "camera": {"width": WIDTH, "height": HEIGHT, **lens}}
        return {f"{kind}_{name}": value for kind, value in values.items()}

    def written(name, row):
        kinds = {column: column.partition("_")[0] for column in row}
        return gtpipe.write(tmp_path / name, [row], kinds=kinds).destination

    row = view("left", 20) | view("right", 40)
    sound = written("sound", row)
    assert errors(sound) == set() and coverage(sound)["box3d_misses_object"] == 1
    [finding] = gtpipe.validate(written("wrong", row | {"instance_right": row["instance_left"]})).findings
    assert (finding.check, finding.column) == ("box3d_misses_object", "boxes3d_right")


@pytest.mark.parametrize(
    "change",
    [
        {"percentVisible": 0.5},
        {"percentVisible": 0.1, "visibilityInFrame": 0.1},
        {"percentVisible": 0.5, "percentInFrame": 0.5},
    ],
)
def test_occlusion_that_cannot_be(solo_run, change):
    listed = solo_run.record("OcclusionMetric")["values"]
    max(listed, key=lambda each: each["percentVisible"]).update(change)
    assert errors(solo_run.save()) == {("occlusion_mismatch", 0)}


def test_positions_that_are_a_frame_old(solo_run):
    annotations = solo_run.capture["annotations"]
    annotations[:] = [each for each in annotations if each["id"] in ("Depth", "PixelPosition")]
    path = solo_run.file("PixelPositionAnnotation")
    shutil.copy(path.with_name(path.name.replace("step0", "step1")), path)
    assert ("depth_mismatch", 0) in errors(solo_run.save())


def test_noise_in_depth_is_allowed_for_and_no_more(solo_run, sample, tmp_path):
    steps = [{"use": "depth_noise", "std": 0.004, "dropout": 0.2}]
    assert errors(gtpipe.process(sample, tmp_path / "sound", steps, backend="cpu").destination) == set()
    for box in solo_run.record("BoundingBox3DAnnotation")["values"]:
        box["translation"], box["size"] = (np.multiply(box[key], 2).tolist() for key in ("translation", "size"))
    wrong = gtpipe.process(solo_run.save(), tmp_path / "wrong", steps, backend="cpu").destination
    assert ("depth_outside_box", 0) in errors(wrong)


def test_a_recomputed_column_is_not_compared_under_its_new_name_either(sample, tmp_path):
    steps = [
        {"use": "ops.mul", "input": "depth", "output": "depth", "b": 2},
        {"use": "rename", "input": "depth", "output": "far"},
    ]
    validation = gtpipe.validate(gtpipe.process(sample, tmp_path / "data", steps, backend="cpu").destination)
    assert validation.ok and ("not_compared", "far") in {(each.check, each.column) for each in validation.findings}


def test_no_finding_names_a_folder_above_the_source(solo_run, tmp_path):
    solo_run.file().write_bytes(b"x")
    solo_run.file("DepthAnnotation").unlink()
    text = json.dumps(gtpipe.validate(solo_run.root).to_json())
    assert "sequence.0/step0.camera.png" in text and str(tmp_path) not in text


@pytest.mark.parametrize("name", ["legacy-cube-3d", "legacy-people", "solo-0.10", "solo-custom-type", "solo-multistep"])
def test_unitys_runs_lack_at_most_files(real_data, name):
    assert {check for check, _ in errors(real_data / name)} <= {"missing_file"}


@pytest.mark.parametrize("name", ["solo-multistep", "legacy-people"])
def test_unitys_images_in_the_wrong_order(real_data, tmp_path, name):
    run = shutil.copytree(real_data / name, tmp_path / name, copy_function=shutil.copyfile)
    first, second = sorted([*run.glob("sequence.*/step?.camera.png"), *run.glob("RGB*/rgb_?.png")])[:2]
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert {row for check, row in errors(run) if check == "image_misses_labels"} == {0, 1}
