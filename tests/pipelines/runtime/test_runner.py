"""Counting the rows that a plan gives, and computing only what is read."""

import numpy as np
import pytest
from scenes import sources, stripes, written
from stepping import step

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.model.captures import ParallelMap
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.backends.cpu import CPUBackend, serial_runner
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.runtime.threads import ThreadPool
from gtpipe.sentis.graph.program import Executable

IMAGE = np.zeros((8, 8, 3), np.uint8)
FILTERS = [step("filter_objects", min_pixels=1), step("filter_frames", min_objects=1)]


def row(objects, has_mask=True):
    boxes = [
        {"instance_id": 1 + at, "label_id": 1, "label": "box", "x": at, "y": 0, "width": 1, "height": 8}
        for at in range(objects)
    ]
    mask = np.tile(np.arange(1, 9, dtype=np.int32), (8, 1))
    return {"instance": mask * (mask <= objects) if has_mask else None, "boxes2d": boxes}


def test_an_error_while_rows_are_counted_names_its_capture(tmp_path):
    data = gtpipe.write(tmp_path / "data", [row(1), row(0), row(2, has_mask=False), row(3)]).destination
    with pytest.raises(DataError) as computed:
        list(gtpipe.batches(data, FILTERS, columns="boxes2d"))
    with pytest.raises(DataError, match="sequence 2, step 0") as counted:
        len(gtpipe.batches(data, FILTERS, columns="boxes2d"))
    assert str(counted.value) == str(computed.value)


@pytest.mark.parametrize("at_once", [1, 3, 64])
def test_each_row_of_the_source_is_counted_alike_on_any_threads(tmp_path, at_once):
    objects = [1, 0, 2, 3, 0]
    source = StoreSource(gtpipe.write(tmp_path / "data", [{**row(each), "rgb": IMAGE} for each in objects]).destination)
    rows = np.array([4, 3, 0, 2, 1])
    runner = serial_runner(source, Plan(load_pipeline([step("crop_objects", width=4, height=4)]), source.schema))
    with ThreadPool(2, 2) as pool:
        for counts in runner.count_rows(rows, at_once=at_once), runner.count_rows(rows, pool, at_once):
            assert counts.tolist() == [objects[each] for each in rows]
    assert serial_runner(source, Plan(load_pipeline([]), source.schema)).count_rows(rows).tolist() == [1] * 5


@pytest.mark.parametrize("is_torch", [False, True])
def test_an_error_that_only_reading_a_result_shows_names_its_capture(tmp_path, is_torch):
    data = gtpipe.write(tmp_path / "data", [{"wide": np.array([value], np.int64)} for value in (1, 2, 300)]).destination
    load = pytest.importorskip("gtpipe.torch").Dataset if is_torch else gtpipe.batches
    with pytest.raises(DataError, match=r"sequence 2, step 0, .*outside 0 to 255"):
        list(load(data, [step("cast", input="wide", to="byte")]))


@pytest.fixture
def kernel_runs(monkeypatch):
    """The number of captures in each run of a program."""
    counts, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, count, *rest: (counts.append(count), run(self, count, *rest)))
    return counts


def test_a_seldom_read_tensor_is_computed_when_it_is_read(tmp_path, kernel_runs):
    labels = {1: "a", 2: "b"}
    captures = [stripes(labels), stripes({2: "b", 1: "a"}), stripes(labels) | {"instance": None}]
    source = StoreSource(written(tmp_path / "data", captures, labels))
    plan = Plan(load_pipeline([step("filter_objects", exclude="b")]), source.schema)
    masks = (
        Runner(source, plan, CPUBackend(), ParallelMap(), seldom_read=["instance"]).run([0, 1, 2]).tensors["instance"]
    )
    assert (kernel_runs, masks[2], masks[1].shape) == ([], None, captures[1]["instance"].shape)
    for row, kept in enumerate([1, 2]):
        np.testing.assert_array_equal(masks[row].read(), (captures[row]["instance"] == kept) * kept)
    assert kernel_runs == [1, 1]


@pytest.mark.parametrize("options", [{"to": "yolo"}, {"to": "coco", "masks": "none"}])
def test_an_export_of_filtered_boxes_rewrites_no_mask(tmp_path, kernel_runs, options):
    labels = {1: "a", 2: "b"}
    data = written(tmp_path / "data", [stripes(labels)] * 2, labels)
    gtpipe.process(data, tmp_path / "out", [step("filter_objects", exclude="b")], split="train=1", **options)
    assert ([each["instance_ids"] for each in sources(tmp_path / "out")], kernel_runs) == ([[1], [1]], [])
