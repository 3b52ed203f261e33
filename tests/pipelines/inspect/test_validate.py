"""Each check finds the fault that is planted for it, and nothing else."""

import shutil

import numpy as np
import OpenEXR
import pytest
from PIL import Image
from rows import extents

import gtpipe
from gtpipe.perception.codecs.colors import is_instance_color
from gtpipe.perception.labels.id_maps import regions

MASK, BOXES = "InstanceSegmentationAnnotation", "BoundingBox2DAnnotation"


def found(source, severity="error"):
    findings = gtpipe.validate(source).findings
    return [(each.check, each.row, each.instance_id) for each in findings if each.severity == severity]


def largest(run):
    return max(run.record(BOXES)["values"], key=lambda box: np.prod(box["dimension"]))


def entry(run, type_name, box):
    record = run.record(type_name)
    return next(each for each in record.get("values") or record["instances"] if each["instanceId"] == box["instanceId"])


def repaint(path, where, color):
    pixels = np.array(Image.open(path))
    pixels[where(pixels)] = color
    Image.fromarray(pixels).save(path)


def test_sound_data_has_no_finding(sample, stored):
    assert gtpipe.validate(sample).findings == gtpipe.validate(stored).findings == []
    assert gtpipe.validate([sample, stored]).captures == 16


def test_groceries_only_lacks_files(real_data):
    assert {check for check, *_ in found(real_data / "solo-groceries")} == {"missing_file"}
    assert {check for check, *_ in found(real_data / "solo-groceries", "note")} == {"source"}


@pytest.mark.parametrize(("key", "change"), [("origin", 1), ("dimension", -1), ("dimension", 1)])
def test_a_box_that_misses_its_mask_by_a_pixel(solo_run, key, change):
    (box := largest(solo_run))[key][0] += change
    assert found(solo_run.save()) == [("box_misses_mask", 0, box["instanceId"])]


@pytest.mark.parametrize("has_hierarchy", [True, False])
def test_a_parents_box_that_takes_in_its_child_is_only_noted(solo_run, has_hierarchy):
    parent, child = solo_run.record(BOXES)["values"][:2]
    low = np.minimum(parent["origin"], child["origin"])
    high = np.maximum(*(np.add(box["origin"], box["dimension"]) for box in (parent, child)))
    parent |= {"origin": low.tolist(), "dimension": (high - low).tolist()}
    if has_hierarchy:
        entry(solo_run, "RenderedObjectInfoMetric", child)["parentInstanceId"] = parent["instanceId"]
    else:
        assert found(solo_run.save()) == [("box_misses_mask", 0, parent["instanceId"])]
        solo_run.frame["metrics"].clear()
    assert found(solo_run.save(), "note") == [("box_misses_mask", 0, parent["instanceId"])]
    assert gtpipe.validate(solo_run.root).ok


def test_an_object_with_no_pixels(solo_run):
    color = entry(solo_run, MASK, box := largest(solo_run))["color"]
    repaint(solo_run.file(MASK), lambda pixels: (pixels == color).all(axis=2), [0, 0, 0, 255])
    assert found(solo_run.root) == [("no_pixels", 0, box["instanceId"])]


@pytest.mark.parametrize("mask", [MASK, "SemanticSegmentationAnnotation"])
def test_a_colour_that_nothing_lists(solo_run, mask):
    repaint(solo_run.file(mask), lambda pixels: (pixels == [0, 0, 0, 255]).all(axis=2), [10, 20, 30, 255])
    assert found(solo_run.root) == [("unlisted_color", 0, None)]


def test_a_smoothed_mask_gives_a_few_findings_not_one_a_colour(solo_run):
    Image.open(path := solo_run.file(MASK)).resize((400, 300)).resize((192, 144)).save(path)
    assert 11 <= sum(check == "unlisted_color" for check, *_ in found(solo_run.root)) <= 12


def test_unitys_palette_is_known(real_data):
    with pytest.warns(gtpipe.GtpipeWarning):
        colors = gtpipe.open(real_data / "solo-groceries").objects()["color"].drop_null().to_pylist()
    assert len(colors) > 100 and all(is_instance_color(tuple(color)) for color in colors)


def test_an_object_outside_the_masks_table_is_only_noted(solo_run):
    box = largest(solo_run)
    solo_run.record(MASK)["instances"].remove(entry(solo_run, MASK, box))
    assert found(solo_run.save()) == [("box_misses_mask", 0, box["instanceId"])]
    solo_run.record(BOXES)["values"].remove(box)
    solo_run.record("RenderedObjectInfoMetric")["values"].clear()
    assert (found(solo_run.save()), found(solo_run.root, "note")) == ([], [("unlisted_color", 0, None)])


def test_labels_and_objects_that_share_a_colour(solo_run):
    first, second = solo_run.record("SemanticSegmentationAnnotation")["instances"][:2]
    solo_run.record("SemanticSegmentationAnnotation")["instances"].append(first | {"labelName": "twin"})
    listed = solo_run.record(MASK)["instances"]
    listed.append(listed[0] | {"instanceId": 999})
    assert second and found(solo_run.save()) == [("shared_color", None, None), ("shared_color", 0, 999)]


def test_depth_outside_a_3d_box(solo_run):
    entry(solo_run, "BoundingBox3DAnnotation", box := largest(solo_run))["translation"][2] += 2
    assert found(solo_run.save()) == [("depth_outside_box", 0, box["instanceId"])]


def test_depth_in_other_units(solo_run):
    path = solo_run.file("DepthAnnotation")
    OpenEXR.File({}, {"RGBA": OpenEXR.File(str(path)).channels()["RGBA"].pixels * 100}).write(str(path))
    assert {check for check, *_ in found(solo_run.root)} == {"depth_outside_box"}


def test_a_keypoint_off_its_projection(solo_run):
    person = next(o for o in solo_run.record("KeypointAnnotation")["values"] if any(p["state"] for p in o["keypoints"]))
    next(point for point in person["keypoints"] if point["state"])["location"][1] += 1
    assert found(solo_run.save()) == [("keypoint_off_projection", 0, person["instanceId"])]


@pytest.mark.parametrize(
    ("spoil", "check"),
    [
        (lambda path: Image.new("RGB", (192, 144), "gray").save(path), "blank_image"),
        (lambda path: Image.open(path).resize((96, 72)).save(path), "wrong_size"),
        (lambda path: path.unlink(), "missing_file"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "unreadable_file"),
    ],
)
def test_a_bad_image(solo_run, spoil, check):
    spoil(solo_run.file())
    assert found(solo_run.root) == [(check, 0, None)]


def test_a_damaged_frame_does_not_hide_the_others(solo_run):
    solo_run.path.write_text("{")
    (solo_run.folder / "step1.camera_0.png").unlink()
    assert found(solo_run.root) == [("unreadable_file", None, None), ("missing_file", 1, None)]


@pytest.mark.parametrize("pattern", ["*.arrow", "*.parquet", "*.json"])
@pytest.mark.parametrize("place", [0, 2000, -1])
def test_any_flipped_byte_of_a_dataset(stored, tmp_path, pattern, place):
    file = min(shutil.copytree(stored, tmp_path / "data").rglob(pattern))
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    validation = gtpipe.validate(tmp_path / "data")
    assert not validation.ok and file.name in validation.findings[0].message


def test_what_a_resize_does_to_small_objects_is_no_error(stored, tmp_path):
    gtpipe.process(stored, tmp_path / "small", [{"use": "resize", "width": 37, "height": 23}], backend="cpu")
    assert found(tmp_path / "small") == []


@pytest.mark.slow
def test_erased_crops_of_tiny_objects_are_no_error(stored, tmp_path):
    steps = [
        {"use": "resize", "width": 32, "height": 24},
        {"use": "random_erasing", "count": 2},
        {"use": "crop_objects", "width": 48, "height": 48, "jitter": 0.2},
        {"use": "random_erasing"},
    ]
    gtpipe.process(
        stored, tmp_path / "crops", {"step": steps, "keep": ["instance", "boxes3d", "camera"]}, backend="cpu"
    )
    assert found(tmp_path / "crops") == []


def test_regions_are_what_numpy_finds():
    ids = np.random.default_rng(0).integers(0, 200, (9, 8), "i4").repeat(2, axis=1)
    own = regions(ids)
    boxes = {
        id_: (x, y, right - x, bottom - y)
        for id_, (x, y, right, bottom) in zip(own.ids, own.extents, strict=True)
        if id_
    }
    assert boxes == extents(ids)
    assert own.counts.tolist() == np.unique(ids, return_counts=True)[1].tolist()
