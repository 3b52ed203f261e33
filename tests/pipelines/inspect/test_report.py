"""What a report holds, and the other ways of looking at data. tests/consumers opens reports in a browser."""

import shutil
import sys
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from reports import content_of
from scenes import ODD_LABELS, capture, stripes, written
from small_runs import write_legacy, write_solo
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import DestinationExistsError, UsageError


def bars(content, title, series=0):
    [chart] = (each for each in content["histograms"] if each["title"] == title)
    return Counter(dict(zip(chart["labels"], chart["series"][series]["values"], strict=True)))


def test_the_charts_count_what_the_data_holds(sample, tmp_path):
    content, data = content_of(gtpipe.report(sample, tmp_path / "report.html")), gtpipe.open(sample)
    boxes, classes = [box for each in data for box in each["boxes2d"]], content["classes"]
    assert dict(zip(classes["labels"], classes["series"][0]["values"], strict=True)) == Counter(
        b["label"] for b in boxes
    )
    assert classes["unused"] == ["pallet"]
    assert bars(content, "Objects per capture") == Counter(str(len(each["boxes2d"])) for each in data)
    assert bars(content, "Object size")["16 to 32"] == sum(256 <= b["width"] * b["height"] < 1024 for b in boxes)
    shares = [each["percent_visible"] for row in data for each in row["occlusion"]]
    assert bars(content, "Visibility")["90 to 100"] == sum(share >= 0.9 for share in shares)
    depths = np.array([each["depth"] for each in data if each["depth"]])
    assert bars(content, "Depth")["3 to 5"] == ((depths >= 3) & (depths < 5)).sum()
    grid = np.array(content["positions"][0]["rows"])
    assert grid[:, :8].sum() == sum(b["x"] + b["width"] / 2 < 96 for b in boxes) and grid.sum() == len(boxes)
    assert [frame["row"] for frame in content["frames"]] == list(range(8))
    assert set(content["frames"][0]["views"][0]["images"]) == {"image", "masks", "depth", "normals"}


def test_a_pipeline_shows_before_and_after(stored, tmp_path):
    steps = [{"use": "filter_frames", "sensors": "camera"}, {"use": "filter_objects", "classes": "carton"}]
    content = content_of(gtpipe.report(stored, tmp_path / "report.html", steps))
    cartons = sum(box["label"] == "carton" for each in gtpipe.open(stored)[::2] for box in each["boxes2d"])
    assert [(each["captures"], each["objects"]) for each in content["totals"]] == [(8, 86), (4, cartons)]
    kept, dropped = (frame["views"][1] for frame in content["frames"][:2])
    assert kept["classes"] == ["carton"] and "drops" in dropped["problem"]


def test_damage_is_a_finding_and_its_capture_is_shown(sample, tmp_path):
    run = shutil.copytree(sample, tmp_path / "solo")
    (run / "sequence.1/step0.camera.instance segmentation.png").write_bytes(b"x")
    content = content_of(gtpipe.report(run, tmp_path / "report.html", [{"use": "boxes_from_mask"}]))
    assert [each["check"] for each in content["findings"]["groups"]] == ["pipeline", "unreadable_file"]
    frame = content["frames"][4]
    assert (
        frame["checks"] == ["unreadable_file"] and frame["views"][0]["boxes"] and "PNG" in frame["views"][1]["problem"]
    )


def test_a_large_dataset_gives_a_small_page_with_its_rare_class(tmp_path):
    labels = {number: f"class {number} " + "x" * 500 for number in range(1, 2001)} | {0: "rare"}
    noise, mask = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8), np.ones((400, 400), int)
    boxes = (capture(mask, {1: 0 if row == 57 else 1 + row // 9}, labels)["boxes2d"] for row in range(70))
    data = written(tmp_path / "data", [{"rgb": noise, "boxes2d": each} for each in boxes], labels)
    page = gtpipe.report(data, tmp_path / "report.html")
    shown = [frame["row"] for frame in content_of(page)["frames"]]
    assert page.stat().st_size < 4e6 and 57 in shown and 10 < len(shown) < 48


@pytest.mark.parametrize("name", ["legacy-people", "legacy-cube-3d", "solo-0.10", "solo-multistep"])
def test_unitys_runs(name, real_data, tmp_path):
    content = content_of(gtpipe.report(real_data / name, tmp_path / "report.html"))
    imaged = [row for row, each in enumerate(gtpipe.open(real_data / name)) if each.has("rgb")]
    assert content["totals"][0]["objects"]
    assert {frame["row"] for frame in content["frames"] if "images" in frame["views"][0]} >= set(imaged)


def test_tensors_without_a_image_have_no_gallery(tmp_path):
    data = gtpipe.write(tmp_path / "data", [{"x": np.arange(3)}] * 2).destination
    content = content_of(gtpipe.report(data, tmp_path / "report.html"))
    assert content["totals"][0]["captures"] == 2 and not content["frames"]
    assert "<img" not in gtpipe.open(data)._repr_html_()


def test_only_a_report_is_replaced_without_overwrite(tmp_path):
    data, out = written(tmp_path / "data", [stripes({1: "a"})], {1: "a"}), tmp_path / "new" / "Report.HTML"
    assert [CliRunner().invoke(app, ["report", str(data), str(out)]).exit_code for _ in range(2)] == [0, 0]
    out.write_text("mine")
    with pytest.raises(UsageError, match=r"is no report.* add `overwrite=True`"):
        gtpipe.report(data, out)
    with pytest.raises(UsageError, match=r"end in \.html"):
        gtpipe.report(data, tmp_path / "report.pdf")
    assert out.read_text() == "mine"
    np.save(out.parent / "weights.npy", np.zeros(3))  # loose tensors do not make a folder a dataset
    assert content_of(gtpipe.report(data, out, overwrite=True))["totals"][0]["captures"] == 1


def test_overwrite_replaces_no_file_of_any_run_or_dataset(tmp_path):
    solo, legacy = write_solo(tmp_path / "solo"), write_legacy(tmp_path / "legacy")
    data, frame = gtpipe.convert(solo, tmp_path / "data").destination, solo / "sequence.1" / "step0.camera.png"
    (tensors := tmp_path / "tensors").mkdir()
    np.savez(tensors / "0.npz", rgb=np.zeros((4, 4, 3), np.uint8))
    for source, out in [
        (solo / "sequence.0", frame),
        (data, frame),
        (data, min(legacy.glob("RGB*/*.png"))),
        (solo, shutil.copy(frame, data / "mine.png")),
        (tensors, shutil.copy(frame, tensors / "mine.png")),
    ]:
        before = out.read_bytes()
        with pytest.raises(DestinationExistsError, match="replaces no file of the data in"):
            gtpipe.preview(source, out, overwrite=True)
        assert out.read_bytes() == before
    beside = shutil.copy(frame, tmp_path / "mine.png")
    assert Image.open(gtpipe.preview(data, beside, overwrite=True)).info["Software"] == "gtpipe"


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_overwrite_follows_links_into_and_out_of_a_run(tmp_path):
    run, other = write_solo(tmp_path / "run"), write_solo(tmp_path / "other")
    (tmp_path / "images").mkdir()
    shutil.copy(run / "sequence.0" / "step0.camera.png", tmp_path / "images" / "a.png")
    (run / "linked").symlink_to(tmp_path / "images")
    (tmp_path / "frame.png").symlink_to(run / "sequence.0" / "step0.camera.png")
    for out in (run / "linked" / "a.png", tmp_path / "frame.png"):
        with pytest.raises(DestinationExistsError, match="replaces no file of the data in"):
            gtpipe.preview(other, out, overwrite=True)


def test_a_preview_shows_before_and_after(stored, tmp_path):
    data = gtpipe.open(stored, columns=["rgb", "instance"])
    both = np.asarray(Image.open(gtpipe.preview(data, tmp_path / "a.png", [{"use": "flip"}], row=1)))
    np.testing.assert_array_equal(both[:, :960], Image.open(gtpipe.preview(data, tmp_path / "b.png", row=1)))
    np.testing.assert_array_equal(both[:, :960], both[:, :-961:-1])


def test_a_dataset_and_a_capture_show_themselves_in_a_notebook(stored, tmp_path):
    assert gtpipe.open(stored)._repr_html_().count("<img ") == 4
    data = gtpipe.open(written(tmp_path / "data", [stripes(ODD_LABELS) | {"note": "<b>"}], ODD_LABELS))
    for page in (data._repr_html_(), data[0]._repr_html_()):
        assert page.count("<img ") == 1 and "&lt;b&gt;" in page and "<b>" not in page and "</script>" not in page
    assert "<img" not in data[:0]._repr_html_()


def test_a_box_labeler_for_each_class_counts_every_object(tmp_path):
    def edit(frame):
        boxes = frame.record("boxes")
        frame.captures[0]["annotations"].append(boxes | {"id": "cones", "values": [boxes["values"].pop()]})

    content = content_of(gtpipe.report(write_solo(tmp_path / "run", ["boxes"], edit=edit), tmp_path / "report.html"))
    assert [content["totals"][0][name] for name in ("objects", "classes", "empty captures")] == [6, 2, 0]
    assert len(content["frames"][0]["views"][0]["boxes"]) == 2


def test_an_image_is_drawn_with_the_labels_of_its_own_camera(tmp_path):
    def view(name, width, x):
        box = {"instance_id": 1, "label": name, "x": x, "y": 0, "width": 4, "height": 4}
        return {f"camera_{name}": {"width": width, "height": 12}, f"boxes2d_{name}": [box]}

    row = view("left", 160, 1) | view("right", 16, 12) | {"rgb_right": np.zeros((12, 16, 3), np.uint8)}
    data = gtpipe.write(tmp_path / "data", [row], kinds={name: name.partition("_")[0] for name in row}).destination
    content = content_of(gtpipe.report(data, tmp_path / "report.html"))
    [view] = content["frames"][0]["views"]
    assert view["size"] == [16, 12] and [box[1:3] for box in view["boxes"]] == [["right", 12]]
    assert [np.argwhere(each["rows"]).tolist() for each in content["positions"]] == [[[2, 0]], [[2, 14]]]


def test_captures_that_a_pipeline_passes_over_are_no_errors(tmp_path):
    run = write_legacy(tmp_path / "run", ["boxes"])
    min(run.glob("RGB*/*.png")).unlink()
    content = content_of(gtpipe.report(run, tmp_path / "report.html", [{"use": "flip"}]))
    assert [each["captures"] for each in content["totals"]] == [3, 2]
    assert [each["severity"] for each in content["findings"]["groups"] if each["check"] == "pipeline"] == ["note"]


def test_info_counts_splits_and_names_no_folder_above_the_source(tmp_path):
    run = write_solo(tmp_path / "run", sequences=10)
    (run / "sequence.0" / "step0.camera.png").unlink()
    data = gtpipe.convert(run, tmp_path / "data", split="train=0.8,val=0.2").destination
    assert gtpipe.info(data)["splits"] == {"train": 8, "val": 2}
    facts = gtpipe.info(run), gtpipe.info(data)
    assert "sequence.0/step0.camera.png" in str(facts[0]) and str(tmp_path) not in str(facts)


def test_info_gives_a_relative_path_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_solo(tmp_path / "runs" / "solo")
    assert [gtpipe.info(src)["path"] for src in ("runs/solo", ["runs/solo"], [run])] == ["runs/solo"] * 2 + ["solo"]


def test_a_dataset_or_a_list_is_a_source(tmp_path):
    first, second = write_solo(tmp_path / "first", sequences=4), write_solo(tmp_path / "second", sequences=2, seed=1)
    (first / "sequence.3" / "step0.camera.png").unlink()
    part = gtpipe.open(first, columns=["RGB", "boxes2d"])[2:]
    facts = gtpipe.info(part)
    assert (facts["path"], facts["captures"], list(facts["columns"])) == ("first", 2, ["rgb", "boxes2d"])
    assert gtpipe.info([part, second])["runs"] == ["first", "second"]
    assert [(each.check, each.row) for each in gtpipe.validate(part).findings if each.capture] == [("missing_file", 1)]
    assert gtpipe.validate([part, second]).captures == 4
    assert content_of(gtpipe.report([part, second], tmp_path / "report.html"))["totals"][0]["captures"] == 4
    alone = gtpipe.preview(second, tmp_path / "alone.png").read_bytes()
    assert gtpipe.preview([first, second], tmp_path / "merged.png", row=4).read_bytes() == alone
