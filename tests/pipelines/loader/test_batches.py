import os
import subprocess
import sys

import numpy as np
import pytest
from rows import rows_in, rows_of
from stepping import step

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.codecs.packing import as_bytes
from gtpipe.perception.store import source
from gtpipe.perception.store.captures_file import CapturesReader
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cpu import CPUBackend, serial_runner
from gtpipe.pipelines.runtime.backend import Pace
from gtpipe.pipelines.runtime.runner import Runner

KEYS = ["sequence", "step", "sensor"]


def keys(stored, **options):
    return [tuple(row.values()) for row in rows_in(gtpipe.batches(stored, columns=KEYS, **options))]


def test_without_a_pipeline_batches_hold_the_datasets_rows(stored, backend):
    columns = ["run", *KEYS, "rgb", "normal", "boxes3d", "camera"]
    batches = gtpipe.batches(stored, batch_size=3, columns=columns, backend=backend)
    assert (len(batches), [batch.size for batch in batches], batches.backend) == (3, [3, 3, 2], backend)
    assert rows_in(batches) == [{name: row[name] for name in columns} for row in rows_of(stored)]


def test_the_order_depends_on_seed_and_epoch_alone(stored):
    shuffled = keys(stored, shuffle=True, seed=1, epoch=0)
    assert sorted(shuffled) == keys(stored) != shuffled
    assert keys(stored, shuffle=True, seed=1, epoch=0, batch_size=3, workers=1) == shuffled
    assert keys(stored, shuffle=True, seed=2, epoch=0) != shuffled != keys(stored, shuffle=True, seed=1, epoch=1)


def test_ranks_get_equal_shares_that_do_not_overlap(stored):
    shares = [keys(stored, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert [len(share) for share in shares] == [2, 2, 2]
    assert len({key for share in shares for key in share}) == 6


def test_drop_last_and_slices(stored):
    assert keys(stored, batch_size=3, drop_last=True) == keys(stored)[:6]
    assert keys(gtpipe.open(stored)[1::3]) == keys(stored)[1::3]


def test_column_names_match_in_any_case(stored):
    batch = next(gtpipe.batches(stored, columns=[" RGB", "Boxes2D"]))
    assert list(batch)[4:] == ["rgb", "boxes2d"] and "RGB" in batch
    assert batch["Rgb"] is batch["rgb"] and batch.present("BOXES2D").all()


def test_a_batch_stays_valid_while_it_is_held(stored, feed, backend):
    one_at_a_time = rows_in(gtpipe.batches(stored, feed, 1, backend=backend))
    held = list(gtpipe.batches(stored, feed, 1, backend=backend))
    list(gtpipe.batches(stored, feed, 1, backend=backend, shuffle=True))
    assert rows_in(held) == one_at_a_time


def test_a_missing_tensor_is_an_error_only_when_its_column_is_read(stored, backend):
    (batch,) = gtpipe.batches(stored, columns=["rgb", "depth"], backend=backend)
    assert batch["rgb"].shape[0] == 8 and "depth" in batch and batch.present("depth").sum() == 4
    with pytest.raises(DataError, match=r"sequence 0, step 0, sensor 'camera_0' has no 'depth'.*missing='skip'"):
        batch["depth"]


def test_captures_that_lack_a_column_are_skipped_before_they_are_dealt(stored, backend):
    whole = [row["depth"] for row in rows_of(stored) if row["sensor"] == "camera"]
    for rank in range(2):
        loader = gtpipe.batches(
            stored, None, 1, columns="depth", missing="skip", rank=rank, world_size=2, backend=backend
        )
        assert len(loader) == 2 and [row["depth"] for row in rows_in(loader)] == whole[rank::2]
    assert len(gtpipe.batches(stored, None, 1, columns="rgb", missing="skip")) == 8


def test_skipping_goes_by_tensors_and_named_columns_and_says_when_nothing_is_left(tmp_path):
    one = np.ones(2, np.float32)
    rows = [{"a": one, "b": None, "name": "x"}, {"a": None, "b": one, "name": "y"}, {"a": one, "b": None, "name": None}]
    data = gtpipe.write(tmp_path / "data", rows).destination
    assert next(gtpipe.batches(data, {"keep": ["a", "name"]}, missing="skip"))["name"] == ["x", None]
    assert next(gtpipe.batches(data, columns=["a", "name"], missing="skip"))["name"] == ["x"]
    with pytest.raises(DataError, match="have all of a, b"):
        list(gtpipe.batches(data, missing="skip"))


def test_missing_tensors_are_zeros_when_that_is_asked_for(stored, backend):
    (batch,) = gtpipe.batches(stored, columns=["depth", "sensor"], missing="zeros", backend=backend)
    assert batch.present("depth").tolist() == [sensor == "camera" for sensor in batch["sensor"]]
    assert batch["depth"].numpy().any(axis=(1, 2)).tolist() == batch.present("depth").tolist()


def test_torch_takes_a_batch_with_no_copy(stored, feed, backend):
    torch = pytest.importorskip("torch")
    image = next(gtpipe.batches(stored, feed, 2, backend=backend))["image"]
    tensor = torch.from_dlpack(image)
    assert tensor.is_cuda == (backend == "gpu")
    tensor.fill_(7)
    assert np.unique(image.numpy()).tolist() == [7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "'batch_size' must be at least 1"),
        ({"rank": 2, "world_size": 2}, "'rank' must be at most 1"),
        ({"columns": ["rbg"]}, "Did you mean 'rgb'"),
        ({"backend": "gpus"}, "gpu"),
        ({"device": 0}, "needs the backend 'gpu'"),
        ({"gpu_memory": 4e9}, "gigabytes"),
        ({"workers": "many"}, "'workers'"),
        ({"missing": "zero"}, "zeros"),
        ({"start": 1, "shuffle": True}, "Give 'epoch' too"),
    ],
)
def test_bad_arguments_fail_at_the_call(stored, options, words):
    with pytest.raises(gtpipe.GtpipeError, match=words):
        gtpipe.batches(stored, **options)


@pytest.mark.parametrize(
    "steps",
    [
        [step("crop", y=400, width=99, height=70)],
        [step("random_resized_crop", width=20, height=20, area=[0.02, 0.2], antialias=True)],
        [step("random_affine", width=150, height=90, angle=180, scale=[0.5, 2], shift=0.9)],
        [step("rotate90"), step("random_crop", width=50, height=300), step("flip")],
    ],
)
def test_a_crop_unpacks_only_its_tiles_and_gives_the_same(tall, steps, monkeypatch):
    untouched = []

    def poisoning(self, out, own=PackedColumn.read_into):
        as_bytes(out)[:] = 77
        own(self, out)
        untouched.append(int((as_bytes(out).reshape(-1, 100) == 77).all(axis=1).sum()) * 100)

    monkeypatch.setattr(PackedColumn, "read_into", poisoning)
    packed, plain = (rows_in(gtpipe.batches(tall / layout, steps, epoch=0)) for layout in ("packed", "plain"))
    assert packed == plain and sum(untouched) > 0.3 * 8 * 900 * 500 * 7


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("tall"), np.random.default_rng(0)
    rows = [
        {
            "run": "tall",
            "rgb": random.integers(0, 9, (900, 500, 3), np.uint8).cumsum(0, np.uint8),
            "depth": random.random((900, 500), np.float32),
        }
        for _ in range(8)
    ]
    for layout in ("packed", "plain"):
        gtpipe.write(folder / layout, rows, kinds={"rgb": "rgb", "depth": "depth"}, layout=layout)
    return folder


def test_labels_that_outgrow_the_cache_are_decoded_at_most_twice(monkeypatch, tmp_path):
    gtpipe.write(tmp_path / "data", ({"name": f"row {row}"} for row in range(600)))
    reads, read = [], CapturesReader.read
    monkeypatch.setattr(CapturesReader, "read", lambda self, *rest: reads.append(1) or read(self, *rest))
    monkeypatch.setattr(source, "_CACHE_SIZE", 1)
    rows = rows_in(gtpipe.batches(tmp_path / "data", shuffle=True, workers=1))
    assert sorted(row["name"] for row in rows) == sorted(f"row {row}" for row in range(600))
    assert 12 < len(reads) <= 12 * 4  # each of the two drivers may load a row group at the same time


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(("steps", "size"), [(None, 3), ([{"use": "crop_objects", "width": 16, "height": 16}], 5)])
def test_an_epoch_resumes_midway(steps, size, world_size, stored, backend):
    options = {"columns": "boxes2d", "shuffle": True, "epoch": 2, "world_size": world_size, "backend": backend}
    whole = [rows_in([batch]) for batch in gtpipe.batches(stored, steps, size, **options)]
    for start in (1, len(whole) - 1, len(whole), len(whole) + 1):
        rest = gtpipe.batches(stored, steps, size, start=start, **options)
        assert [rows_in([batch]) for batch in rest] == whole[start:] and len(rest) == len(whole[start:])


def test_a_warm_start_imports_neither_pandas_nor_numbas_compiler(stored, feed, tmp_path):
    """Together they would double the time to the first batch."""
    (tmp_path / "pandas.py").write_text("raise AssertionError('pandas was imported')")
    script = """
import sys, gtpipe
for batch in gtpipe.batches(*sys.argv[1:], shuffle=True):
    pass
print("numba" in sys.modules, "numba.np.linalg" in sys.modules)
"""
    list(gtpipe.batches(stored, feed))
    command = [sys.executable, "-c", script, stored, feed]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["True", "False"]


@pytest.fixture
def numbers(tmp_path):
    """Twelve shards."""
    return gtpipe.write(tmp_path / "data", ({"number": number} for number in range(12 * 32))).destination


def test_damaged_labels_stop_no_batch_before_their_own(numbers, monkeypatch):
    last = sorted(numbers.glob("captures/*"))[-1]
    last.write_bytes(last.read_bytes()[:-1])
    monkeypatch.setattr(CPUBackend, "pace_loader", lambda *_: Pace(rows=32, groups=3))
    monkeypatch.setattr(Runner, "bundles", lambda _, groups: [list(groups)])
    seen = []
    with pytest.raises(DataError, match=last.name):
        for batch in gtpipe.batches(numbers):
            seen += batch["number"]
    assert seen == list(range(11 * 32))


def test_groups_are_read_together_only_once_their_labels_are_decoded(numbers):
    data, rows = gtpipe.open(numbers), list(range(383, 0, -17))
    assert data[0]["number"] == 0
    loading = gtpipe.batches(data)._loading
    runner = serial_runner(loading.source, loading.plan)
    bundles, sizes = runner.bundles([rows] * 7), []
    for bundle in bundles:
        sizes.append(len(bundle))
        assert all(read.captures.records["number"].to_pylist() == rows for read in runner.read_bundle(bundle))
    assert sizes == [1, 1, 4, 1]


@pytest.mark.parametrize(("workers", "rows_a_task"), [(1, 8), (2, 16), (16, 4)])
def test_large_captures_share_tasks_that_leave_no_worker_idle(tmp_path, monkeypatch, workers, rows_a_task):
    rows = ({"image": np.full((1024, 1024), number, np.uint8)} for number in range(64))
    data, read_into, sizes = gtpipe.write(tmp_path / "data", rows).destination, PackedColumn.read_into, []
    monkeypatch.setattr(PackedColumn, "read_into", lambda self, out: (sizes.append(len(out)), read_into(self, out)))
    (batch,) = gtpipe.batches(data, batch_size=64, backend="cpu", workers=workers)
    assert (batch["image"].numpy() == np.arange(64)[:, None, None]).all()
    assert sizes == [rows_a_task] * (64 // rows_a_task)


def test_a_dataset_is_read_where_numba_is_turned_off(stored):
    script = "import sys, gtpipe; print(gtpipe.open(sys.argv[1])[0]['rgb'].numpy().sum())"
    total = subprocess.check_output([sys.executable, "-c", script, stored], env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert int(total) == gtpipe.open(stored)[0]["rgb"].numpy().sum()
