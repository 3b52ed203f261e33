"""Law 4: unknown is not empty. A missing file, labeler or measurement never becomes zeros or background."""

import json

import pytest
from law_backend import on_references  # noqa: F401
from law_exports import FORMATS, formats_for, read_export
from law_sources import LABELERS, dataset, fresh, legacy, processed, scene, seeded, solo, written
from law_steps import ALONE, busy, dealt, usable

import gtpipe
from gtpipe.errors import GtpipeError

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

HOLED = 1
"""The sequence that lacks something. Its objects are still in its image."""


def no_boxes(frame):
    frame.record("boxes")["values"] = []


def no_box_labeler(frame):
    frame.captures[0]["annotations"].remove(frame.record("boxes"))


def no_labelers(frame):
    frame.captures[0]["annotations"].clear()
    frame.metrics.clear()


def no_image(frame):
    (frame.folder / frame.captures[0]["filename"]).unlink()


def no_masks(frame):
    for labeler in ("instance", "semantic"):
        (frame.folder / frame.record(labeler)["filename"]).unlink()


def one_object_without_a_mask(frame):
    record = frame.record("instance")
    record["instances" if "instances" in record else "values"].pop()


NULL_COLUMNS = {
    no_boxes: [],
    no_box_labeler: ["boxes2d"],
    no_labelers: ["boxes2d", "instance", "instances", "semantic", "depth", "normal", "boxes3d", "keypoints"],
    no_image: ["rgb"],
    no_masks: ["instance", "semantic"],
    one_object_without_a_mask: [],
}


def holed(kind, hole, folder):
    if kind is not written:
        return kind(folder / "run", edit=lambda frame: frame.number == HOLED and hole(frame))
    whole = gtpipe.open(written(fresh(folder)))
    nulls = dict.fromkeys(whole.schema.keys() & NULL_COLUMNS[hole])
    rows = [{**row, "run": "run"} | (nulls if row["sequence"] == HOLED else {}) for row in whole]
    return gtpipe.write(folder / "run", rows, kinds=whole.schema).destination


def cases():
    """Every hole in SOLO, and a seeded half of them in each other kind of source."""
    yield from ((solo, hole) for hole in NULL_COLUMNS)
    for kind in (legacy, dataset, written):
        holes = [hole for hole, nulls in NULL_COLUMNS.items() if nulls or kind is not written]
        yield from ((kind, hole) for hole in seeded(kind.__name__).sample(holes, len(holes) // 2))


@pytest.mark.parametrize(("kind", "hole"), list(cases()), ids=lambda each: each.__name__)
def test_an_export_has_all_of_a_frames_objects_or_lists_it_as_left_out(tmp_path, kind, hole):
    source = holed(kind, hole, tmp_path)
    for format in formats_for(gtpipe.open(source).columns):
        result = gtpipe.convert(source, fresh(tmp_path), to=format, split="train=1")
        frames = {frame.key[1]: frame for frame in read_export(format, result.destination)}
        if FORMATS[format].is_lossless:
            assert (frames[HOLED].classes is None) == ("boxes2d" in NULL_COLUMNS[hole]), format
            assert (frames[HOLED].image is None) == (hole is no_image), format
        elif HOLED not in frames:
            [listed] = json.loads((result.destination / "export.json").read_text())["skipped"]
            assert f"sequence {HOLED}" in listed["what"] and sorted(frames) == [0, 2]
        elif format == "coco-panoptic" and hole is one_object_without_a_mask:
            continue  # its pixels are void, which says that they are unknown
        elif (classes := frames[HOLED].classes) is not None:
            assert len(classes) == len(scene(HOLED)), f"{format} gives an object as background"


@pytest.mark.parametrize(
    ("kind", "hole"), [(solo, no_labelers), (legacy, no_masks), (dataset, no_image), (written, no_masks)]
)
def test_no_step_fills_in_a_null(tmp_path, kind, hole):
    source = holed(kind, hole, tmp_path)
    columns = gtpipe.open(source).columns
    for number, chain in enumerate(dealt(seeded(2), ALONE, 4)):
        names = usable(chain, columns)
        steps = busy(seeded(number), names)
        # What a step makes of a null is null too.
        made = [step["output"] for step in steps if "output" in step and step.get("input") in NULL_COLUMNS[hole]]
        for row in gtpipe.open(processed(source, tmp_path, steps)):
            nulls = [name for name in (*NULL_COLUMNS[hole], *made) if name in row]
            assert [name for name in nulls if (row[name] is None) != (row["sequence"] == HOLED)] == [], steps


def test_a_row_with_no_labels_stops_no_filter(tmp_path):
    steps = [{"use": "filter_objects", "exclude": "truck"}, {"use": "one_hot"}]
    rows = gtpipe.open(processed(holed(solo, no_labelers, tmp_path), tmp_path, steps))
    assert [row["one_hot"] is None for row in rows] == [sequence == HOLED for sequence in range(3)]


@pytest.mark.parametrize("kind", [solo, legacy, dataset, written])
@pytest.mark.parametrize(("hole", "column"), [(no_image, "rgb"), (no_masks, "instance")])
def test_a_batch_gives_no_zeros_for_a_missing_file(tmp_path, kind, hole, column):
    batch = next(iter(gtpipe.batches(holed(kind, hole, tmp_path), None, 3, columns=[column], epoch=0)))
    assert list(batch.present(column)) == [sequence != HOLED for sequence in range(3)]
    with pytest.raises(GtpipeError):
        batch[column]


@pytest.mark.parametrize(
    ("labeler", "test"), [("instance", {"min_pixels": 10_000}), ("boxes3d", {"max_distance": 0.1})], ids=str
)
def test_an_object_that_cannot_be_measured_passes_no_test(tmp_path, labeler, test):
    """No object can pass these tests, so any that is left was let through untested."""
    blind = solo(tmp_path / "blind", [each for each in LABELERS if each not in (labeler, "info")])
    try:
        result = processed([solo(tmp_path / "run"), blind], tmp_path, [{"use": "filter_objects", **test}])
    except GtpipeError as error:
        assert "unknown" in str(error)
    else:
        assert not any(row["boxes2d"] for row in gtpipe.open(result))
