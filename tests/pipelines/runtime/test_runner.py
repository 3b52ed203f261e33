"""Counting the rows that a plan gives."""

import numpy as np
import pytest
from stepping import step

import gtpipe
from gtpipe.errors import DataError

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
