"""Counting the rows that a plan gives."""

import numpy as np
import pytest
from stepping import step

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.threads import ThreadPool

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
