"""How predictions find their captures and classes, and what is refused."""

import codecs
import json
import shutil

import cv2
import numpy as np
import pytest
from predicting import exact_results
from small_runs import crate_and_cone, write_solo

import gtpipe
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning, MissingPathError

pytest.importorskip("hotcoco")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_solo(
        tmp_path_factory.mktemp("run") / "solo", ("boxes", "boxes3d", "instance", "keypoints"), sequences=10
    )


def exported(run, folder, to, steps=()):
    options = {"to": to, "split": "train=0.6,val=0.4", "classes": "cone,unseen,crate,truck,barrel"}
    return gtpipe.process(run, folder / "export", list(steps), backend="cpu", **options).destination


def as_ultralytics(export, folder, keeps=lambda line: True):
    """The labels of `val` with a score after each, as `save_txt` and `save_conf` write them."""
    (folder / "labels").mkdir(parents=True)
    for file in (export / "labels/val").iterdir():
        lines = filter(keeps, file.read_text().splitlines())
        (folder / "labels" / file.name).write_text("".join(f"{line} 0.8\n" for line in lines))
    return folder


@pytest.fixture(scope="module")
def export(run, tmp_path_factory):
    return exported(run, tmp_path_factory.mktemp("yolo"), "yolo", [{"use": "letterbox", "width": 32, "height": 32}])


def test_text_files_find_captures_classes_size_and_split_through_their_export(run, export, tmp_path):
    predictions = as_ultralytics(export, tmp_path, lambda line: line.startswith("2 "))
    found = gtpipe.evaluate(run, predictions, export=export)
    lines = map(json.loads, (export / "sources.jsonl").read_text().splitlines())
    val = [line["sequence"] for line in lines if line["split"] == "val"]
    assert found.summary["classes"] == pytest.approx({"cone": 0, "crate": 1})
    assert found.summary["captures"] == len(val) == 4 and "scored: val" in found.notes[0]
    objects = found.objects().to_pylist()
    assert [(each["row"], each["class"], each["found"]) for each in objects] == [
        (row, name, name == "crate") for row in val for name in ("crate", "cone")
    ]
    # Only the run has 3D boxes.
    assert [each["translation"][2] for each in objects] == [each.depth for row in val for each in crate_and_cone(row)]
    assert gtpipe.evaluate(export, predictions).summary == found.summary
    with pytest.raises(DataError, match="give its folder with `export=`"):
        gtpipe.evaluate(run, predictions)


@pytest.mark.parametrize(("to", "task"), [("yolo-seg", "masks"), ("yolo-obb", "masks"), ("yolo-pose", "keypoints")])
def test_polygons_and_poses_are_read(to, task, run, tmp_path):
    export = exported(run, tmp_path, to)
    summary = gtpipe.evaluate(run, as_ultralytics(export, tmp_path / "p"), export=export).summary
    assert (summary["task"], summary["ap"]) == (task, pytest.approx(1))


@pytest.mark.parametrize("first", [0, 1])
def test_the_json_of_old_and_new_ultralytics_is_read(first, run, export, tmp_path):
    results = []
    for file in (export / "labels/val").iterdir():
        for number, x, y, width, height in np.loadtxt(file) * [1, 32, 32, 32, 32]:
            box = [x - width / 2, y - height / 2, width, height]
            result = {"image_id": file.stem, "category_id": int(number) + first, "bbox": box, "score": 0.5}
            results.append(result | ({"file_name": f"{file.stem}.png"} if first else {}))
    (tmp_path / "predictions.json").write_bytes(codecs.BOM_UTF8 + json.dumps(results).encode())
    assert gtpipe.evaluate(run, tmp_path, export=export).summary["ap"] == pytest.approx(1)


def test_an_export_of_another_run_of_that_name_is_refused(export, tmp_path):
    other = write_solo(tmp_path / "solo", sequences=10, scene=lambda number: crate_and_cone(number + 3), seed=5)
    with pytest.raises(ArgumentError, match="another run called 'solo'"):
        gtpipe.evaluate(other, as_ultralytics(export, tmp_path / "p"), export=export)


def test_text_files_without_scores_are_scored_with_a_warning(export, tmp_path):
    with pytest.warns(GtpipeWarning, match="save_conf=True"):
        assert gtpipe.evaluate(export, shutil.copytree(export / "labels/val", tmp_path / "p")).summary["recall"] == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0 0.5 0.5 0.1", "line 3 of .* is not a class, a box"),
        ("0 16 16 4 4 0.9", "line 3 of .* no fraction"),
        ("0,0.5,0.5,0.1,0.1,0.9", "line 3 of .* is not numbers"),
        ("0.5 0.5 0.5 0.1 0.1 0.9", "starts with no class"),
        ("9 0.5 0.5 0.1 0.1 0.9", "no class has the number 9"),
        ("0 0.5 0.5 0.1 0.1 nan", "not finite"),
    ],
)
def test_a_bad_line_is_named(line, words, export, tmp_path):
    with min((as_ultralytics(export, tmp_path) / "labels").iterdir()).open("a") as file:
        file.write(line)
    with pytest.raises(DataError, match=words):
        gtpipe.evaluate(export, tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image_id": 0}, "no image with the id 0"),
        ({"image_id": "cat"}, "no image called 'cat'"),
        ({"category_id": 0}, "no class has the number 0"),
        ({"bbox": [1, 2, 3]}, "bbox of result 0"),
        ({"bbox": None}, "result 0 has no bbox"),
        ({"bbox": [9, 9, -3, 3]}, "negative side"),
        ({"score": None}, "result 1 has 'score', but result 0 has none"),
        ({"score": "high"}, r"\$\[0\].score"),
    ],
)
def test_a_bad_result_is_an_error(change, words, run):
    first, *others = exact_results(gtpipe.open(run))
    with pytest.raises(DataError, match=words):
        gtpipe.evaluate(run, [first | change, *others])


def test_what_is_no_predictions_is_refused(run, tmp_path):
    with pytest.raises(DataError, match="holds no predictions"):
        gtpipe.evaluate(run, tmp_path)
    (tmp_path / "cut.json").write_text('[{"image_id": 1,')
    with pytest.raises(DataError, match=r"cut\.json: the JSON is cut off"):
        gtpipe.evaluate(run, tmp_path / "cut.json")
    with pytest.raises(MissingPathError, match="no column"):
        gtpipe.evaluate(run, "detections")
    with pytest.raises(ArgumentError, match="of the kind rgb"):
        gtpipe.evaluate(run, "rgb")
    mask = {"image_id": 1, "category_id": 1, "score": 1, "segmentation": {"size": [2, 2], "counts": [1, 3]}}
    with pytest.raises(DataError, match="its RLE is for 2x2"):
        gtpipe.evaluate(run, [mask])
    mask["segmentation"] = {"size": gtpipe.open(run)[0]["instance"].numpy().shape, "counts": "0O"}
    with pytest.raises(DataError, match="prediction 0 cannot be used, since its counts are damaged"):
        gtpipe.evaluate(run, [mask])


def test_predictions_that_match_nothing_get_a_warning(run):
    moved = [each | {"bbox": np.add(each["bbox"], [0, 20, 0, 0])} for each in exact_results(gtpipe.open(run))]
    with pytest.warns(GtpipeWarning, match="almost nothing matches"):
        gtpipe.evaluate(run, moved)


def test_ids_count_the_whole_source_and_rows_the_selection(run):
    data = gtpipe.open(run)
    results = exact_results(data, lambda row, _: row["sequence"] != 7)
    found = gtpipe.evaluate(data[[7, 2]], results)
    assert [(each["row"], each["sequence"], each["found"]) for each in found.objects().to_pylist()[::2]] == [
        (1, 2, True),
        (0, 7, False),
    ]
    assert gtpipe.evaluate(data, []).summary["ap"] == 0
    with pytest.raises(ArgumentError, match="none of those was chosen"):
        gtpipe.evaluate(data, results, where="sequence = 7")


def test_rows_are_those_of_the_source_also_with_a_condition(run):
    data = gtpipe.open(run)[::-1]
    stray = {"image_id": 4, "category_id": 1, "score": 1, "bbox": [50, 40, 5, 5]}
    found = gtpipe.evaluate(data, [*exact_results(gtpipe.open(run)), stray], where="sequence < 5")
    objects = found.objects().to_pydict()
    assert [data[row]["sequence"] for row in objects["row"]] == objects["sequence"]
    assert [data[row]["sequence"] for row in found.false_positives()["row"].to_pylist()] == [3]


def test_a_models_own_numbers_are_named_by_classes(run):
    results = [each | {"category_id": {1: 2, 3: 1}[each["category_id"]]} for each in exact_results(gtpipe.open(run))]
    assert gtpipe.evaluate(run, results, classes=["CONE", "crate"]).summary["ap"] == pytest.approx(1)


def test_ignoring_every_class_is_no_quiet_zero(run):
    with pytest.raises(DataError, match="None of the predicted classes"):
        gtpipe.evaluate(run, exact_results(gtpipe.open(run)), classes="a,b,c", other_classes="ignore")


def detections(row, names, scale=1):
    sides = "x", "y", "width", "height"
    return [
        {"label": names[box["label"]], "score": 0.7, **{side: box[side] * scale for side in sides}}
        for box in row["boxes2d"]
    ]


def test_a_column_meets_the_classes_by_name(run, tmp_path):
    names = {"crate": "Crate", "cone": "pylon"}
    rows = [
        {"boxes2d": row["boxes2d"], "detections": detections(row, names) if row["sequence"] else None}
        for row in gtpipe.open(run)
    ]
    data = gtpipe.write(tmp_path / "data", rows).destination
    with pytest.raises(DataError, match="truth lacks: pylon"):
        gtpipe.evaluate(data, "detections")
    assert gtpipe.evaluate(data, "detections", other_classes="ignore").summary["ap"] == pytest.approx(0.5)
    with pytest.raises(ArgumentError, match="`classes=` has no use"):
        gtpipe.evaluate(data, "detections", classes=["crate", "cone"])
    found = gtpipe.evaluate(data, "detections", rename={"Pylon": "cone"})
    # Where the model was not run, nothing was missed.
    assert (found.summary["ap"], found.summary["captures"]) == (pytest.approx(1), 9)


def test_another_dataset_is_joined_by_key_and_scaled(run, export, tmp_path):
    data, names = gtpipe.open(run), {"crate": "crate", "cone": "cone"}
    rows = [
        {name: row[name] for name in ("run", "sequence", "step", "sensor")}
        | {"camera": {side: 2 * row["camera"][side] for side in ("width", "height")}}
        | {"detections": detections(row, names, 2)}
        for row in data[3:6]
    ]
    found = gtpipe.evaluate(data, gtpipe.write(tmp_path / "p", rows).destination)
    assert (found.summary["ap"], found.summary["captures"]) == (pytest.approx(1), 3)
    with pytest.raises(DataError, match="no capture other, sequence 3"):
        gtpipe.evaluate(data, gtpipe.write(tmp_path / "q", [rows[0] | {"run": "other"}]).destination)
    steps = {"keep": ["boxes2d", "camera"], "step": [{"use": "letterbox", "width": 32, "height": 32}]}
    with pytest.raises(ArgumentError, match="has been through 'letterbox'"):
        gtpipe.evaluate(data, gtpipe.process(data, tmp_path / "r", steps, backend="cpu").destination)
    gtpipe.process(data, tmp_path / "data", {"keep": ["boxes2d"]}, backend="cpu")
    # Without a camera or an image, nothing says by how much the boxes were resized.
    steps = {"keep": ["boxes2d"], "step": [{"use": "resize", "width": 32, "height": 32}]}
    resized = gtpipe.process(data, tmp_path / "s", steps, backend="cpu").destination
    for sides in (data, resized), (resized, tmp_path / "data"):
        with pytest.raises(ArgumentError, match="has been through 'resize'"):
            gtpipe.evaluate(*sides)


def test_a_dataset_from_another_run_of_that_name_is_refused(run, tmp_path):
    other = write_solo(tmp_path / "solo", sequences=10, scene=lambda number: crate_and_cone(number + 3), seed=5)
    predicted = gtpipe.process(gtpipe.open(other)[4:], tmp_path / "p", {"keep": ["boxes2d"]}, backend="cpu").destination
    with pytest.raises(ArgumentError, match="another run called 'solo'"):
        gtpipe.evaluate(run, predicted)
    with pytest.warns(GtpipeWarning, match="no scores"):
        assert gtpipe.evaluate(other, predicted).summary["ap"] == pytest.approx(1)


PAD, FLIP = {"use": "pad", "left": 8}, {"use": "random_flip"}


@pytest.mark.filterwarnings("ignore:.*no scores")
@pytest.mark.parametrize(
    ("true", "predicted", "seed", "fit"),
    [
        ([PAD], [PAD | {"fill": 114}], 1, True),
        ([PAD], [PAD | {"left": 9}], 0, False),
        ([FLIP], [FLIP], 0, True),
        ([FLIP], [FLIP], 1, False),
    ],
)
def test_two_datasets_fit_if_steps_moved_them_alike(true, predicted, seed, fit, run, tmp_path):
    sides = [
        gtpipe.process(run, tmp_path / name, {"keep": ["boxes2d"], "step": steps}, backend="cpu", seed=own).destination
        for name, steps, own in (("true", true, 0), ("predicted", predicted, seed))
    ]
    if fit:
        assert gtpipe.evaluate(*sides).summary["ap"] == pytest.approx(1)
    else:
        with pytest.raises(ArgumentError, match="has moved each in its own way"):
            gtpipe.evaluate(*sides)


@pytest.mark.parametrize("scale", [1, 1.6, 4])
def test_contours_give_back_the_masks_that_they_were_traced_around(scale, tmp_path):
    """Ultralytics traces a mask at the model's resolution, and divides the pixels' numbers by its sides."""
    small, (width, height) = np.zeros((40, 60), np.uint8), (int(60 * scale), int(40 * scale))
    for id_, centre, axes in (1, (9, 9), (3, 2)), (2, (30, 20), (9, 4)), (3, (58, 38), (4, 5)):
        cv2.ellipse(small, centre, axes, 30, 0, 360, id_, -1)
    ids = np.int32(cv2.resize(small, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
    row = {"file": "a.png", "instance": ids, "instances": [{"instance_id": id_, "label": "ball"} for id_ in (1, 2, 3)]}
    data = gtpipe.write(tmp_path / "data", [row]).destination
    masks = (np.uint8(small == id_) for id_ in (1, 2, 3))
    contours = [cv2.findContours(each, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0][0] for each in masks]
    lines = (" ".join(f"{value:g}" for value in (0, *(each / [60, 40]).ravel(), 0.9)) for each in contours)
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert gtpipe.evaluate(data, tmp_path / "a.txt").objects()["passed_iou"].to_pylist() == [0.95] * 3


@pytest.mark.parametrize("shape", ["dots", "diamond"])
def test_the_polygons_of_an_export_keep_their_pixels_however_small(shape, tmp_path):
    ids = np.zeros((48, 64), np.int32)
    if shape == "dots":
        cv2.circle(ids, (20, 20), 14, 1, -1)
        ids[5, 50] = ids[7, 52] = 2
    else:  # its sides are as long as those of a contour at half the size
        cv2.fillPoly(ids, [np.array([[20, 18], [22, 20], [20, 22], [18, 20]])], 1)
    objects = [{"instance_id": id_, "label": "ball"} for id_ in range(1, ids.max() + 1)]
    row = {"rgb": np.zeros((48, 64, 3), np.uint8), "instance": ids, "instances": objects}
    export = gtpipe.convert(gtpipe.write(tmp_path / "data", [row]).destination, tmp_path / "yolo", to="yolo-seg")
    with pytest.warns(GtpipeWarning, match="no scores"):
        summary = gtpipe.evaluate(export.destination, export.destination / "labels/train").summary
    assert summary["ap"] == pytest.approx(1)


def test_a_damaged_capture_stops_or_is_left_out(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "solo")
    results = exact_results(gtpipe.open(run), lambda row, _: row["sequence"] != 4)
    (mask,) = (copy / "sequence.4").glob("*instance*")
    mask.write_bytes(mask.read_bytes()[:-30])
    with pytest.raises(DataError, match=r"sequence\.4"):
        gtpipe.evaluate(copy, results)
    found = gtpipe.evaluate(copy, results, on_error="skip")
    assert (found.summary["captures"], found.summary["recall"]) == (9, 1) and "damaged" in found.notes[-1]


def test_the_corners_of_a_rotated_box_are_its_mask(run):
    results = []
    for each in exact_results(gtpipe.open(run)):
        x, y, width, height = each.pop("bbox")
        results.append(each | {"poly": [x, y, x + width, y, x + width, y + height, x, y + height]})
    summary = gtpipe.evaluate(run, results).summary
    assert (summary["task"], summary["ap"]) == ("masks", pytest.approx(1))
