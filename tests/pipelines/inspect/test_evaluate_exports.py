"""Predictions for an export find the right truth, or are refused."""

import json

import numpy as np
import pytest
from predicting import boxed_rows, coco_of, exact_results, noisy_results
from reports import content_of
from small_runs import crate_and_cone, write_solo

import gtpipe
from gtpipe.errors import ArgumentError, DataError

pytest.importorskip("hotcoco")

KEYS = "run", "sequence", "step", "sensor"
CROP = [{"use": "crop_objects", "width": 16, "height": 16}]
LETTERBOX = [{"use": "letterbox", "width": 32, "height": 32}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("run") / "solo", ("boxes", "boxes3d"), sequences=10)


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    rows = boxed_rows(np.random.default_rng(0), 60, objects=4, metrics=lambda rng: {"order": int(rng.integers(2))})
    return gtpipe.open(gtpipe.write(tmp_path_factory.mktemp("boxed") / "data", rows).destination)


def processed(source, folder, steps, **options):
    return gtpipe.process(source, folder, steps, backend="cpu", **options).destination


def own_labels(export):
    document = json.loads((export / "annotations/instances_train.json").read_text())
    return [each | {"score": 0.9, "segmentation": None} for each in document["annotations"]]


def as_detections(source, folder):
    rows = (
        {name: row[name] for name in KEYS} | {"detections": [box | {"score": 0.9} for box in row["boxes2d"]]}
        for row in gtpipe.open(source)
    )
    return gtpipe.write(folder, rows).destination


@pytest.mark.parametrize("is_source_cropped", [False, True])
def test_the_crop_of_an_object_is_joined_with_that_object(is_source_cropped, run, tmp_path):
    source = processed(run, tmp_path / "crops", CROP) if is_source_cropped else run
    export = processed(source, tmp_path / "coco", [] if is_source_cropped else CROP, to="coco")
    found = gtpipe.evaluate(source, own_labels(export), export=export)
    assert found.summary["ap"] == pytest.approx(1)
    objects = found.objects().to_pydict()
    assert objects["row"] == [at if is_source_cropped else at // 2 for at in range(20)]
    assert [z for _, _, z in objects["translation"]] == [each.depth for at in range(10) for each in crate_and_cone(at)]


@pytest.mark.filterwarnings("ignore:.*has no scores")
def test_a_column_must_have_been_through_the_steps_of_the_export(run, tmp_path):
    export = processed(run, tmp_path / "coco", LETTERBOX, to="coco")
    of_source, of_export = (processed(each, tmp_path / f"of {each.name}", []) for each in (run, export))
    for source, predictions, options in (run, of_source, {"export": export}), (run, of_export, {}), (export, run, {}):
        with pytest.raises(ArgumentError, match="has been through 'letterbox'"):
            gtpipe.evaluate(source, predictions, **options)
    alike = processed(run, tmp_path / "alike", LETTERBOX)
    written = as_detections(alike, tmp_path / "written")
    for predictions in of_export, alike, written:
        assert gtpipe.evaluate(run, predictions, export=export).summary["ap"] == pytest.approx(1)
    assert gtpipe.evaluate(alike, written).summary["ap"] == pytest.approx(1)


def test_an_alternative_that_moved_the_frame_is_refused(boxed, tmp_path):
    moved = processed(boxed, tmp_path / "moved", [{"use": "one_of", "steps": [{"use": "flip"}, *LETTERBOX]}])
    with pytest.raises(ArgumentError, match="has been through 'flip'"):
        gtpipe.evaluate(boxed, moved)


@pytest.mark.slow
def test_a_mosaic_is_scored_only_against_itself(run, tmp_path):
    steps = {"keep": ["rgb", "boxes2d"], "step": [{"use": "mosaic", "width": 64, "height": 64}]}
    export = processed(run, tmp_path / "coco", steps, to="coco")
    with pytest.raises(ArgumentError, match="has been through 'mosaic'"):
        gtpipe.evaluate(run, own_labels(export), export=export)
    assert gtpipe.evaluate(export, own_labels(export)).summary["ap"] == pytest.approx(1)


@pytest.mark.parametrize("split", ["train", "val"])
def test_results_for_one_split_are_refused_for_the_whole(split, boxed, tmp_path):
    stored = gtpipe.open(gtpipe.convert(boxed, tmp_path / "split", split="train=0.8,val=0.2").destination)
    seen = set(stored.where(f"split = '{split}'").table()["sequence"].to_pylist())
    results = exact_results(boxed, lambda row, _: row["sequence"] in seen)
    with pytest.raises(ArgumentError, match=f"nothing for {60 - len(seen)} of the 60 captures"):
        gtpipe.evaluate(boxed, results)
    assert gtpipe.evaluate(boxed, results, saw_all=True).summary["recall"] == len(seen) / 60
    assert gtpipe.evaluate(stored, results).summary["recall"] == 1


def test_results_for_a_few_chosen_captures_are_refused_for_the_whole(boxed):
    results = exact_results(boxed, lambda row, _: row["sequence"] < 15)
    with pytest.raises(ArgumentError, match="nothing for 45 of the 60"):
        gtpipe.evaluate(boxed, results)
    assert gtpipe.evaluate(boxed, results, where="sequence < 15").summary["recall"] == 1


def test_renumbered_classes_are_refused_until_they_are_named(run, tmp_path):
    classes = "crate,cone,truck,barrel"
    export = gtpipe.convert(run, tmp_path / "coco", to="coco", classes=classes).destination
    with pytest.raises(ArgumentError, match="10 objects of 'cone' for 'barrel'"):
        gtpipe.evaluate(run, own_labels(export))
    for options in {"export": export}, {"classes": classes}:
        assert gtpipe.evaluate(run, own_labels(export), **options).summary["ap"] == pytest.approx(1)


@pytest.mark.parametrize("scale", [0.5, 0.9, 1.25])
def test_noisy_results_for_resized_images_are_refused(scale, boxed):
    results = noisy_results(coco_of(boxed), np.random.default_rng(0))
    with pytest.raises(ArgumentError, match="times the truth's width"):
        gtpipe.evaluate(boxed, [each | {"bbox": np.multiply(each["bbox"], scale)} for each in results])


def test_boxes_that_are_only_too_small_are_scored(boxed):
    results = [each | {"bbox": np.multiply(each["bbox"], [1, 1, 0.8, 0.8])} for each in exact_results(boxed)]
    assert gtpipe.evaluate(boxed, results).summary["ap"] == pytest.approx(0.3)


def test_an_id_that_could_be_a_row_or_a_numbered_file_is_refused(tmp_path):
    rows = [row | {"file": f"{at:06}.jpg"} for at, row in enumerate(boxed_rows(np.random.default_rng(0), 4))]
    data = gtpipe.open(gtpipe.write(tmp_path / "data", rows).destination)
    results = exact_results(data)
    assert gtpipe.evaluate(data, results).summary["recall"] == 1
    with pytest.raises(DataError, match="numbers in the images' names"):
        gtpipe.evaluate(data, [each | {"image_id": each["image_id"] - 1} for each in results if each["image_id"] > 1])


@pytest.mark.filterwarnings("ignore:.*has no scores")
def test_the_number_of_predictions_is_no_cause(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        row | {"guess": [box for box in row["boxes2d"] if rng.random() < 0.5]}
        for row in boxed_rows(rng, 100, objects=2)
    ]
    data = gtpipe.write(tmp_path / "data", rows, kinds={"guess": "boxes2d"}).destination
    assert gtpipe.evaluate(data, "guess").causes == []


def test_a_cause_named_as_a_word_of_sql_selects_its_rows(boxed):
    (cause,) = gtpipe.evaluate(boxed, exact_results(boxed, lambda row, _: "0" in row["metrics"])).causes
    assert boxed.where(cause.condition).table() == boxed[cause.rows].table()


def test_names_in_the_predictions_section_stay_text(tmp_path):
    name = "</script><!--<u>"
    run = write_solo(tmp_path / "run", ["boxes"], labels={"crate": 1, "cone": 2, name: 3})
    results = exact_results(gtpipe.open(run))
    page = gtpipe.report(run, tmp_path / "r.html", predictions=[*results, results[0] | {"category_id": 3}])
    assert name in content_of(page)["evaluation"]["confusion"]["labels"] and "<u>" not in page.read_text("utf-8")
