"""A loader that computes the labels of several groups at once, and their tensors later, gives what any other does."""

import shutil

import numpy as np
import pytest
from rows import rows_in
from stepping import step

import gtpipe
from gtpipe.errors import DataError
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.backends.cuda import backend as cuda_backend
from gtpipe.pipelines.runtime.backend import Pace
from gtpipe.pipelines.runtime.deferred import DeferredWork

AUGMENTED = [step("random_crop", width=48, height=32), step("random_flip"), step("filter_objects", min_pixels=9)]
COLUMNS = ["rgb", "instance", "boxes2d"]


@pytest.fixture
def defer(monkeypatch):
    """Makes either backend defer, in groups of one batch. It returns a list of the rows of each deferred run."""
    runs, run = [], DeferredWork.run

    def start():
        monkeypatch.setattr(DeferredWork, "run", lambda self, rows, pool: runs.append(rows) or run(self, rows, pool))
        monkeypatch.setattr(CPUBackend, "should_defer", lambda *_: True)
        monkeypatch.setattr(CPUBackend, "pace_loader", lambda self, size, batch_size, *_: Pace(batch_size, 2))
        monkeypatch.setattr(cuda_backend, "_MOST_ROWS", 1)
        return runs

    return start


def warm(loader):
    """Groups are read together only after a quick read."""
    for _ in range(2):
        list(loader)
    return loader


@pytest.mark.parametrize(
    "steps",
    [AUGMENTED, [*AUGMENTED, step("filter_frames", min_objects=2)], [step("crop_objects", width=16, height=16)]],
    ids=["every row", "fewer rows", "more rows"],
)
def test_the_batches_are_the_same(stored, backend, defer, steps):
    options = {"columns": COLUMNS, "shuffle": True, "epoch": 3}
    expected = rows_in(gtpipe.batches(stored, steps, 64, **options))
    runs = defer()
    loader = warm(gtpipe.batches(stored, steps, 2, backend=backend, **options))
    runs.clear()
    assert rows_in(loader) == expected and runs


def test_nulls_and_mixed_sizes_keep_their_rows(backend, defer, tmp_path):
    rows = [{"depth": np.ones((64, 64 + 64 * (row % 3)), np.float32)} for row in range(14)]
    for number, row in enumerate(rows):
        row["rgb"] = None if number % 5 == 3 else np.full((*row["depth"].shape, 3), number, np.uint8)
    data = gtpipe.write(tmp_path / "data", rows, kinds={"rgb": "rgb", "depth": "depth"}).destination
    runs = defer()
    loader = warm(gtpipe.batches(data, [step("resize", width=8, height=8)], 2, backend=backend, missing="zeros"))
    found = np.concatenate([batch["rgb"].numpy() for batch in loader])
    assert [np.unique(each).tolist() for each in found] == [[0 if row % 5 == 3 else row] for row in range(14)] and runs


def test_nothing_is_deferred_where_the_host_reads_pixels(stored, defer):
    runs = defer()
    warm(gtpipe.batches(stored, [step("ops.non_zero", input="instance", output="places")], 1, columns=["places"]))
    assert not runs


@pytest.mark.parametrize("column", ["rgb", "instance"])  # read for the tensors, and for the labels
def test_an_error_names_its_capture(stored, backend, defer, tmp_path, column):
    defer()
    data = gtpipe.open(shutil.copytree(stored, tmp_path / "data"))
    loader = warm(gtpipe.batches(data, AUGMENTED, 1, backend=backend, columns=COLUMNS))
    cells = loader._loading.source.read([5], [column]).tensors[column]
    with (tmp_path / "data" / cells.homes[0].file.name).open("r+b") as file:
        file.seek(cells.entry(0).offset + 8)
        file.write(b"wrong")
    delivered = []
    with pytest.raises(DataError) as raised:
        delivered.extend(loader)
    with pytest.raises(DataError) as expected:
        list(gtpipe.batches(data[[5]], AUGMENTED, columns=COLUMNS))
    assert len(delivered) == 5 and str(raised.value) == str(expected.value) and "sequence" in str(raised.value)
