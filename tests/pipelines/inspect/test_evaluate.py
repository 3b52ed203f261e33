"""The figures of `evaluate`, against pycocotools and against counts worked out by hand."""

import json
import sys
from collections import Counter

import numpy as np
import photo_sets
import pytest
from predicting import boxed_rows, by_pycocotools, coco_of, exact_results, noisy_results
from reports import content_of
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app

pytest.importorskip("hotcoco")


def written(path, rows, **options):
    return gtpipe.open(gtpipe.write(path, rows, **options).destination)


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    rows = boxed_rows(np.random.default_rng(0), metrics=lambda rng: {"fog": int(rng.integers(2))})
    return written(tmp_path_factory.mktemp("boxed") / "data", rows)


@pytest.fixture(scope="module")
def noisy(boxed):
    return noisy_results(coco_of(boxed), np.random.default_rng(1))


@pytest.fixture(scope="module")
def document(stored, tmp_path_factory):
    folder = gtpipe.convert(stored, tmp_path_factory.mktemp("coco") / "out", to="coco", masks="rle").destination
    return json.loads((folder / "annotations/instances_train.json").read_text())


def assert_figures(summary, expected):
    assert 0.05 < expected["ap"] < 0.95
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("task", ["boxes", "masks", "keypoints"])
def test_ap_and_matches_are_those_of_pycocotools(task, stored, document, monkeypatch):
    monkeypatch.setattr("gtpipe.pipelines.inspect.evaluation.matching._MATCHED_AT_ONCE", 20)
    results = noisy_results(document, np.random.default_rng(2), task)
    found = gtpipe.evaluate(stored, results, min_score=0)
    expected, scorer = by_pycocotools(document, results, task, kpt_oks_sigmas=np.full(8, 1 / 8))
    assert found.summary["task"] == task
    assert_figures(found.summary, expected)
    annotations = {each["id"]: (each["image_id"] - 1, each["instance_id"]) for each in document["annotations"]}
    matched = {
        annotations[id_]: bool(partner)
        for cell in scorer.evalImgs
        if cell and cell["aRng"] == scorer.params.areaRng[0]
        for id_, partner, is_ignored in zip(cell["gtIds"], cell["gtMatches"][0], cell["gtIgnore"], strict=True)
        if not is_ignored
    }
    assert {(each["row"], each["instance_id"]): each["found"] for each in found.objects().to_pylist()} == matched


@pytest.mark.slow
def test_real_people_have_the_ap_of_pycocotools(real_data, tmp_path):
    run = real_data / "legacy-people"
    export = gtpipe.convert(run, tmp_path / "coco", to="coco").destination
    document = json.loads((export / "annotations/instances_train.json").read_text())
    results = noisy_results(document, np.random.default_rng(0), "keypoints")
    assert_figures(
        gtpipe.evaluate(run, results, export=export).summary, by_pycocotools(document, results, "keypoints")[0]
    )


@pytest.mark.parametrize("task", ["boxes", "masks"])
def test_a_coco_file_keeps_its_ids_and_its_crowds(task, tmp_path):
    objects = [photo_sets.rectangle(2 + 11 * at, 3, 9, 12 + at, category_id=(1, 5)[at % 2]) for at in range(5)]
    file = photo_sets.coco(tmp_path, [[*objects, photo_sets.rectangle(5, 24, 40, 14, iscrowd=1)]] * 6)
    document = json.loads(file.read_text())
    for each in document["annotations"]:  # pycocotools loses the match of the id 0
        each |= {"id": each["id"] + 1, "area": each["bbox"][2] * each["bbox"][3]}
    results = noisy_results(document, np.random.default_rng(3), task)
    found = gtpipe.evaluate(file, results)
    assert_figures(found.summary, by_pycocotools(document, results, task)[0])
    assert found.summary["objects"] == 30


def test_a_dense_scene_is_not_capped(tmp_path):
    rows = [
        row | {"boxes2d": [box | {"label": "ball"} for box in row["boxes2d"]]}
        for row in boxed_rows(np.random.default_rng(0), 2, objects=150)
    ]
    dense = written(tmp_path / "dense", rows)
    assert by_pycocotools(coco_of(dense), exact_results(dense), maxDets=[100])[0]["ap"] < 0.7
    assert gtpipe.evaluate(dense, exact_results(dense)).summary["ap"] == pytest.approx(1)


def test_buckets_of_classes_and_of_captures_have_the_ap_of_those_alone(boxed, noisy):
    found, document = gtpipe.evaluate(boxed, noisy), coco_of(boxed)
    for number, bucket in enumerate(found.by("Class").to_pylist(), 1):
        expected = by_pycocotools(document, noisy, catIds=[number])[0]["ap"]
        assert (bucket["ap"], found.summary["classes"][bucket["bucket"]]) == pytest.approx((expected, expected))
    for bucket in found.by("fog").to_pylist():
        ids = (np.flatnonzero(boxed.metadata()["fog"].to_numpy() == int(bucket["bucket"])) + 1).tolist()
        assert bucket["ap"] == pytest.approx(by_pycocotools(document, noisy, imgIds=ids)[0]["ap"])
        assert bucket["captures"] == len(ids) == len(boxed.where(bucket["condition"]))
        assert 0 < bucket["ap_low"] < bucket["ap"] < bucket["ap_high"] < bucket["ap"] + 0.2


def test_buckets_count_their_objects(boxed):
    found = gtpipe.evaluate(boxed, exact_results(boxed, lambda _, box: box["percent_visible"] >= 0.3))
    shares, buckets = boxed.objects()["percent_visible"].to_numpy(), found.by("percent_visible").to_pydict()
    assert buckets["objects"] == np.histogram(shares, 10, (0, 1))[0].tolist()
    assert buckets["recall"] == [0] * 3 + [1] * 7 and buckets["ap"] == pytest.approx(buckets["recall"])
    assert found.by("percent_visible", [0.5])["recall"].to_pylist() == [(shares[shares < 0.5] >= 0.3).mean(), 1]
    assert sum(found.by("size")["objects"].to_pylist()) == len(shares)
    with pytest.raises(gtpipe.ArgumentError, match="Did you mean 'percent_visible'"):
        found.by("percent_visable")


def test_the_default_score_is_the_one_with_the_best_f1(boxed):
    right = exact_results(boxed)
    false = [each | {"score": 0.2, "bbox": [900, 900, 50, 50]} for each in right[:30]]
    taken_for_another = right[0] | {"category_id": right[0]["category_id"] % 3 + 1}
    found = gtpipe.evaluate(boxed, [taken_for_another, *right[1:], *false])
    assert (found.summary["min_score"], found.summary["precision"]) == (0.9, 319 / 320)
    names = list(boxed.labels("boxes2d").values())
    true, other = names[right[0]["category_id"] - 1], names[taken_for_another["category_id"] - 1]
    assert [each["confused_with"] for each in found.objects().to_pylist() if not each["found"]] == [other]
    everything = gtpipe.evaluate(boxed, [taken_for_another, *right[2:], *false], min_score=0)
    counts = Counter({(each["true"], each["predicted"]): each["count"] for each in everything.confusion().to_pylist()})
    assert counts[true, other] == 1 and counts[names[right[1]["category_id"] - 1], None] == 1
    assert sum(counts[None, name] for name in names) == 30 and len(everything.false_positives()) == 31


def test_distance_is_to_the_3d_box_or_else_to_the_pixels(stored, document):
    results, data = noisy_results(document, np.random.default_rng(0)), gtpipe.open(stored)
    first = data[0]
    to_boxes = {each["instance_id"]: np.linalg.norm(each["translation"]) for each in first["boxes3d"]}
    metres, ids = np.linalg.norm(first["position"].numpy(), axis=2), first["instance"].numpy()
    to_pixels = {id_: metres[ids == id_].mean() for id_ in to_boxes}
    for columns, expected in (data.columns, to_boxes), (set(data.columns) - {"boxes3d"}, to_pixels):
        objects = gtpipe.evaluate(gtpipe.open(stored, columns=columns)[:1], results).objects().to_pydict()
        assert dict(zip(objects["instance_id"], objects["distance"], strict=True)) == pytest.approx(expected, rel=1e-3)


def keyed(row):
    return {name: row[name] for name in ("run", "sequence", "step", "sensor")}


def test_miou_counts_pixels_over_all_captures(stored, tmp_path):
    data = gtpipe.open(stored)
    truth, names = np.array([row["semantic"] for row in data]), data.labels("semantic")
    half = np.roll(truth, 3, axis=2)[:, ::2, ::2]
    guesses = written(tmp_path / "p", (keyed(row) | {"semantic": each} for row, each in zip(data, half, strict=True)))
    found, predicted = gtpipe.evaluate(data, guesses), half.repeat(2, axis=1).repeat(2, axis=2)
    pairs = {name: (truth == id_, predicted == id_) for id_, name in names.items() if id_ in truth}
    ious = {name: (one & other).sum() / (one | other).sum() for name, (one, other) in pairs.items()}
    assert found.summary["classes"] == pytest.approx(ious)
    assert found.summary["miou"] == pytest.approx(np.mean(list(ious.values())))
    for each in found.objects().to_pylist()[::9]:
        own = data[each["row"]]["instance"].numpy() == each["instance_id"]
        assert each["accuracy"] == pytest.approx((truth == predicted)[each["row"]][own].mean())
    worst = content_of(gtpipe.report(data[:2], tmp_path / "r.html", predictions=guesses))["evaluation"]["worst"][0]
    assert worst["sides"][0]["images"]["masks"] != worst["sides"][1]["images"]["masks"]
    with pytest.raises(gtpipe.DataError, match="no class has the number 77"):
        gtpipe.evaluate(data, written(tmp_path / "q", [keyed(data[0]) | {"semantic": np.full((4, 4), 77, np.int32)}]))


def test_captures_of_any_size_count_for_miou_even_if_their_objects_are_unknown(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for at, size in enumerate([(6, 8), (5, 5), (6, 8), (5, 5)]):
        true, guess = rng.integers(3, size=(2, *size), dtype=np.int32)
        objects = [{"instance_id": 10 * id_, "label_id": id_} for id_ in (1, 2)]
        rows.append({"semantic": true, "guess": guess, "instance": 10 * true, "instances": objects if at else None})
    labels = {name: {1: "ball", 2: "cone"} for name in ("semantic", "instances")}
    found = gtpipe.evaluate(written(tmp_path / "d", rows, kinds={"guess": "semantic"}, labels=labels), "guess")
    true, guess = (np.concatenate([row[name].ravel() for row in rows]) for name in ("semantic", "guess"))
    ious = [np.sum((true == id_) & (guess == id_)) / np.sum((true == id_) | (guess == id_)) for id_ in (1, 2)]
    assert (found.summary["captures"], found.summary["miou"]) == (4, pytest.approx(np.mean(ious)))
    accuracies = [np.mean(row["guess"][row["semantic"] == id_] == id_) for row in rows[1:] for id_ in (1, 2)]
    assert found.objects()["accuracy"].to_pylist() == pytest.approx(accuracies)


def test_a_capture_without_3d_boxes_has_the_distances_of_its_pixels(tmp_path):
    box = {"instance_id": 1, "label": "ball"}
    row = {"depth": np.float32([[2, 4, 0, 9]]), "instance": np.int32([[1, 1, 1, 0]])}
    row["boxes2d"] = [box | {"x": 0.0, "y": 0.0, "width": 3.0, "height": 1.0}]
    rows = [row | {"boxes3d": each} for each in ([box | {"translation": [0.0, 3.0, 4.0]}], None)]
    data = written(tmp_path / "d", rows)
    assert gtpipe.evaluate(data, exact_results(data)).objects()["distance"].to_pylist() == [5, 3]


def test_depth_is_scored_where_there_is_a_surface(tmp_path):
    true = np.array([[2, 4], [0, 8]], np.float32)
    guesses = [true * 1.1, np.array([[2, 6], [5, np.nan]], np.float32), None]
    data = written(tmp_path / "d", [{"depth": true, "guess": each} for each in guesses], kinds={"guess": "depth"})
    found = gtpipe.evaluate(data, "guess")
    assert found.objects()["abs_rel"].to_pylist() == pytest.approx([0.1, (0 + 0.5 + 1) / 3])
    assert (found.summary["captures"], found.summary["delta1"]) == (2, pytest.approx((1 + 1 / 3) / 2))
    assert "it has no prediction" in found.notes[0]
    assert found.by("sequence")["abs_rel"].to_pylist() == pytest.approx([0.1, 0.5])
    assert gtpipe.evaluate(data[:1], "guess", align=True).summary["abs_rel"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("kind", ["depth", "range"])
def test_range_is_compared_as_depth(kind, stored, tmp_path):
    data = gtpipe.open(stored)
    axes = slice(2 if kind == "depth" else 0, 3)
    rows = (keyed(row) | {kind: np.linalg.norm(row["position"].numpy()[..., axes], axis=2)} for row in data)
    guesses = written(tmp_path / "p", rows)
    assert data[1]["depth"] is None
    summary = gtpipe.evaluate(data, guesses).summary
    assert (summary["captures"], summary["delta1"]) == (8, 1) and summary["abs_rel"] < 1e-3


def test_the_command_prints_causes_or_buckets(boxed, tmp_path):
    file, source = tmp_path / "results.json", gtpipe.write(tmp_path / "data", boxed).destination
    file.write_text(json.dumps(exact_results(boxed, lambda row, _: "0" in row["metrics"])))

    def run(*options):
        return CliRunner().invoke(app, ["evaluate", str(source), str(file), *options], catch_exceptions=False)

    assert "fog = 1" in run().stdout and "under 0.1" in run("--by", "percent_visible").stdout
    found = json.loads(run("--by", "fog", "--by", "class", "--json").stdout)
    assert [each["recall"] for each in found["by"]["fog"]] == [1, 0] and len(found["by"]["class"]) == 3
    refused = run("--iou", "0.33")
    assert refused.exit_code == 2 and refused.stderr.startswith("error: --iou must be")


@pytest.mark.parametrize("task", ["masks", "keypoints"])
def test_a_report_shows_the_worst_captures(task, stored, document, tmp_path):
    results = [each for each in noisy_results(document, np.random.default_rng(4), task) if each["image_id"] < 3]
    data = gtpipe.open(stored)[:3]
    shown = content_of(gtpipe.report(data, tmp_path / "r.html", predictions=results, min_score=0.9))["evaluation"]
    found = gtpipe.evaluate(data, results, min_score=0.9)
    assert shown["summary"]["ap"] == found.summary["ap"]
    assert {"class", "size", "percent_visible", "distance"} <= {each["title"] for each in shown["charts"]}
    assert np.sum(shown["confusion"]["rows"][:-1]) == found.summary["objects"]
    for each in shown["worst"]:
        own = [one["found"] for one in found.objects().to_pylist() if one["row"] == each["row"]]
        true, predicted = (side["boxes"] for side in each["sides"])
        assert [box[0] == "#3ddc84" for box in true] == sorted(own)
        assert len(predicted) <= sum(one["image_id"] == each["row"] + 1 and one["score"] >= 0.9 for one in results)
    assert len(shown["worst"]) == 3
    with pytest.raises(gtpipe.ArgumentError, match="for scoring predictions"):
        gtpipe.report(data, tmp_path / "r.html", min_score=0.9)


def test_the_missing_library_is_named(boxed, noisy, monkeypatch):
    monkeypatch.setitem(sys.modules, "hotcoco", None)
    with pytest.raises(gtpipe.UsageError, match=r"pip install '\.\[evaluate\]'"):
        gtpipe.evaluate(boxed, noisy)


def test_counted_pixels_without_a_mask_leave_the_areas_of_a_coco_export(tmp_path):
    box = {"instance_id": 1, "label": "ball", "x": 0.0, "y": 0.0, "width": 40.0, "height": 40.0}
    row = {"rgb": np.zeros((48, 48, 3), np.uint8), "boxes2d": [box]}
    data = written(tmp_path / "d", [row | {"instances": [{"instance_id": 1, "label": "ball", "visible_pixels": 100}]}])
    export = gtpipe.convert(data, tmp_path / "coco", to="coco").destination
    document = json.loads((export / "annotations/instances_train.json").read_text())
    expected = by_pycocotools(document, exact_results(data))[0]
    summary = gtpipe.evaluate(data, exact_results(data)).summary
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_objects_are_not_missed_where_the_model_had_no_image(tmp_path):
    rows, image = boxed_rows(np.random.default_rng(0), 5, objects=1), np.zeros((8, 8, 3), np.uint8)
    data = written(tmp_path / "d", (row | {"rgb": image if row["sequence"] < 3 else None} for row in rows))
    first_two = exact_results(data, lambda row, _: row["sequence"] < 2)
    found = gtpipe.evaluate(data, first_two)
    assert found.summary["captures"] == 3
    assert "Captures with no image and no prediction, which are not scored: 2." in found.notes
    assert gtpipe.evaluate(data, first_two, saw_all=True).summary["captures"] == 5
    assert gtpipe.evaluate(data, exact_results(data, lambda row, _: row["sequence"] != 4)).summary["captures"] == 5


def test_a_bucket_starts_at_a_round_number_below_a_common_value(tmp_path):
    values = [*range(1, 15), *[59.3403741] * 14]
    rows = boxed_rows(np.random.default_rng(0), len(values), objects=1)
    data = written(tmp_path / "d", (row | {"metrics": {"fog": float(values[row["sequence"]])}} for row in rows))
    last = gtpipe.evaluate(data, exact_results(data)).by("fog").to_pylist()[-1]
    assert (last["bucket"], last["objects"]) == ("40 or more", 14)
