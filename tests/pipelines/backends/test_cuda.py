"""Packing and unpacking on the GPU, and its manners towards a trainer."""

import functools
import gc
import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rows import rows_of
from stepping import run, step

import gtpipe
from gtpipe.errors import BackendError, DataError
from gtpipe.perception.codecs import tiles
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.model.captures import ParallelMap
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import backend as cuda_backend
from gtpipe.pipelines.backends.cuda.budget import Budget, even_parts, work_of_row
from gtpipe.pipelines.backends.cuda.device import open_device
from gtpipe.pipelines.runtime.backend import Unread
from gtpipe.sentis import DataType
from gtpipe.sentis.gpu.runtime import cupy
from gtpipe.sentis.graph.fusion import fuse
from gtpipe.sentis.graph.kernel import Buffer
from gtpipe.sentis.graph.tracing import Input, TracingOps

RANDOM = np.random.default_rng(0)
BIG = [step("resize", width=1024, height=768), step("normalize", output="image")]


@pytest.fixture
def on_cpu(monkeypatch):
    """The calls of the CPU's tile codec."""
    calls = []
    for own in (tiles.encode, tiles.decode_cells):
        monkeypatch.setattr(tiles, own.__name__, lambda *given, own=own: calls.append(own.__name__) or own(*given))
    return calls


def smooth(shape, dtype, order):
    """Values whose differences of that order, down the rows, are small."""
    values = RANDOM.integers(-2, 3, shape)
    for _ in range(order):
        values = values.cumsum(axis=0)
    values += RANDOM.integers(0, 200, (1, *shape[1:]))
    return values.astype(np.int32).view(dtype) if dtype is np.float32 else values.astype(dtype)


def tensors(row):
    """Every element type, tiled or not, with odd lengths."""
    grey = smooth((301, 333), np.uint8, 1)
    return {
        "rgb": np.dstack([grey, grey + 1, grey]) if row else RANDOM.integers(0, 2, (301, 333, 3), np.uint8) * 255,
        "grey": grey,
        "rgb in words": np.dstack([grey, grey + 1, grey - row])[:, :332].copy(),
        "planes": np.stack([grey, grey + 1, grey]),
        "floats": smooth((211, 157), np.float32, 2 - row % 3) if row < 2 else np.full((211, 157), np.nan, np.float32),
        "flags": RANDOM.random((70, 1501)) < 0.1,
        "ids": smooth((200, 301), np.int32, 0),
        **{np.dtype(each).name: smooth((150_001,), each, 0) for each in (np.uint16, np.uint32, np.int64, np.float64)},
        "single": np.array(row, np.float32),
        "empty": np.zeros((0, 3), np.uint8),
        "sometimes": None if row == 1 else smooth((5, 7), np.uint8, 0),
    }


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    rows = [tensors(row) for row in range(3)]
    return gtpipe.write(tmp_path_factory.mktemp("varied") / "data", rows).destination, rows


def tensors_of(src, rows, name):
    return find_sources(src).open().source.read(rows, [name]).tensors[name]


def cells_of(src, name):
    tensors = tensors_of(src, range(len(gtpipe.open(src))), name)
    return [
        (content.tobytes(), checksum)
        for content, checksum in (tensors.packed_bytes(row).read() for row in range(len(tensors)))
    ]


def test_every_element_type_is_unpacked_bit_for_bit(varied, gpu, on_cpu):
    path, rows = varied
    for written, read in zip(rows, run(path, backend=gpu, missing="zeros"), strict=True):
        for name, value in written.items():
            assert read[name] is None if value is None else read[name].tobytes() == value.tobytes(), name
    assert not on_cpu


def test_zstd_cells_and_tiled_ones_come_in_one_batch(stored, backend):
    data = gtpipe.open([Path(__file__).parents[2] / "golden" / "packed", stored], columns=["rgb"])
    assert len(tensors_of(data, range(10), "rgb").pieces(PackedColumn)) == 2
    expected = np.stack([row["rgb"].numpy() for row in data])
    (batch,) = gtpipe.batches(data, [step("flip")], backend=backend)
    assert np.array_equal(batch["rgb"].numpy(), expected[:, :, ::-1])


@pytest.mark.parametrize("most_uploaded", [1, 300_000, 10**9])
def test_crops_of_a_frame_are_right_however_the_work_is_cut(gpu, on_cpu, tmp_path, monkeypatch, most_uploaded):
    monkeypatch.setattr(cuda_backend, "_MOST_UPLOAD_BYTES", most_uploaded)
    frames = [{"rgb": RANDOM.integers(0, 2 + 50 * row, (100, 600, 3), np.uint8)} for row in range(5)]
    gtpipe.write(tmp_path / "data", frames, kinds={"rgb": "rgb"})
    data, steps = gtpipe.open(tmp_path / "data"), [step("random_crop", width=40, height=20)]
    tensors = tensors_of(data, range(5), "rgb").repeated([0, 3, 0, 0, 4, 3])
    bounds = np.array(
        [[0, 9, 0, 9], [60, 70, 250, 260], [90, 100, 590, 600], [40, 41, 300, 301], [0, 100, 0, 600], [0, 1, 0, 1]]
    )
    on_cpu.clear()
    backend = cuda_backend.CUDABackend(None, 1_200_000)
    with backend.stream():
        found = backend.read(Unread(tensors.cropped(bounds), (100, 600, 3), np.dtype("u1")), ParallelMap()).get()
    for image, row, (top, bottom, left, right) in zip(found, [0, 3, 0, 0, 4, 3], bounds, strict=True):
        assert np.array_equal(image[top:bottom, left:right], frames[row]["rgb"][top:bottom, left:right])
    (ours,) = gtpipe.batches(data, steps, backend=gpu, epoch=0)
    assert not on_cpu
    (expected,) = gtpipe.batches(data, steps, epoch=0)
    assert np.array_equal(ours["rgb"].numpy(), expected["rgb"].numpy())


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8"])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_a_shuffled_merge_is_unpacked_and_renumbered_there(backend, on_cpu, tmp_path, dtype, has_nulls):
    tables = {"a": {1: "cat", 2: "dog"}, "b": {1: "dog", 2: "cat", 3: "owl"}, "c": {1: "owl", 2: "cat"}}
    merged_ids, expected = {"cat": 1, "dog": 2, "owl": 3}, []
    for run_name, labels in tables.items():
        masks = [RANDOM.integers(0, len(labels) + 1, (257, 259)).astype(dtype) for _ in range(3)]
        masks[1] = None if has_nulls else masks[1]
        rows = [{"run": run_name, "sequence": at, "ids": mask} for at, mask in enumerate(masks)]
        gtpipe.write(tmp_path / run_name, rows, labels={"ids": labels})
        table = np.array([0, *map(merged_ids.get, labels.values())], dtype)
        expected += [None if mask is None else table[mask].tobytes() for mask in masks]
    on_cpu.clear()
    rows = run([tmp_path / name for name in tables], size=9, shuffle=True, backend=backend)
    rows.sort(key=lambda row: (row["run"], row["sequence"]))
    assert [None if row["ids"] is None else row["ids"].tobytes() for row in rows] == expected
    assert not on_cpu or backend == "cpu"


def test_an_unnamed_id_that_a_merge_gives_to_a_label_is_refused_there(backend, tmp_path):
    mask = np.ones((300, 300), np.int32)
    gtpipe.write(tmp_path / "a", [{"run": "a", "ids": mask}], labels={"ids": {1: "cat", 2: "dog"}})
    mask[-1, -1] = 2
    gtpipe.write(tmp_path / "b", [{"run": "b", "ids": mask}], labels={"ids": {1: "dog"}})
    with pytest.raises(DataError, match="'ids' of b holds the id 2, which has no name"):
        run([tmp_path / "a", tmp_path / "b"], backend=backend)


@pytest.mark.parametrize("gpu_memory", [None, 0.009])
def test_the_gpu_packs_the_same_bytes_as_the_cpu(varied, gpu, on_cpu, tmp_path, gpu_memory):
    path, _ = varied
    names = ["rgb", "grey", "planes", "floats", "flags", "ids", "uint16", "single"]
    pipeline = {"keep": names, "step": [step("ops.copy", input=name) for name in names]}
    gtpipe.process(path, tmp_path / "out", pipeline, backend=gpu, gpu_memory=gpu_memory)
    assert on_cpu == ["decode_cells"] * 3  # the images that are fingerprinted for a later append
    assert all(cells_of(tmp_path / "out", name) == cells_of(path, name) for name in names)


def error_of(path, backend):
    """The same whether cells are read together or one by one."""
    with pytest.raises(DataError) as alone:
        [row["rgb"] for row in gtpipe.open(path)]
    with pytest.raises(DataError) as raised:
        run(path, step("flip"), columns="rgb", backend=backend)
    assert str(raised.value).endswith(str(alone.value))
    return str(raised.value)


def test_a_damaged_cell_is_the_same_error_as_on_the_cpu(stored, backend, tmp_path):
    file = next(shutil.copytree(stored, tmp_path / "data").glob("tensors/rgb/*"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert "checksum" in error_of(tmp_path / "data", backend)


def test_a_forged_tile_with_a_right_checksum_is_the_same_error_too(sample, backend, monkeypatch, tmp_path):
    def add_checksums(stored, bounds, grid, own=tiles.add_checksums):
        stored[bounds[0] + grid.table_size + 1] = 9  # a width
        return own(stored, bounds, grid)

    with monkeypatch.context() as patch:
        patch.setattr(tiles, "add_checksums", add_checksums)
        gtpipe.process(sample, tmp_path / "data", {"keep": ["rgb"]}, backend="cpu")
    assert "does not decompress" in error_of(tmp_path / "data", backend)


def test_a_batch_outlives_the_kernels_that_a_trainer_queued_on_its_own_stream(stored, gpu):
    torch = pytest.importorskip("torch")
    expected = [float(row["image"].sum(dtype=np.float64)) for row in run(stored, *BIG, columns="image")]
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in gtpipe.batches(stored, BIG, 1, backend=gpu, columns="image", gpu_memory=0.1):
            image = torch.from_dlpack(batch["image"])
            torch.cuda._sleep(100_000_000)
            sums.append(image.sum(dtype=torch.float64))
        assert [float(each) for each in sums] == pytest.approx(expected, rel=1e-6)


@pytest.fixture
def memory(gpu):
    """The GPU's pools, empty."""
    gc.collect()  # earlier tests' batches
    open_device(None).release()
    return open_device(None).memory


def test_memory_stays_under_the_cap_and_is_freed_on_leaving_early(stored, gpu, memory, tmp_path):
    gtpipe.process(stored, tmp_path / "big", {"keep": ["rgb"], "step": BIG[:1]}, backend=gpu)
    feed = functools.partial(
        gtpipe.batches, tmp_path / "big", BIG[1:], 1, backend=gpu, columns="image", gpu_memory=0.09
    )
    assert 20e6 < max(memory.held() for _ in range(5) for batch in feed()) <= 90e6
    gc.collect()
    assert memory.held() > 20e6  # for the next loader
    for batch in feed():
        del batch
        break
    assert memory.held() < 1e6  # the kernels' constants


def test_what_one_pipeline_leaves_does_not_add_to_the_next(stored, gpu, memory, tmp_path):
    gtpipe.process(stored, tmp_path / "big", {"keep": ["rgb"], "step": BIG[:1]}, backend=gpu)
    # The first needs its memory for results, and the second for decoding.
    for steps in BIG[1:], [step("resize", width=8), *BIG[1:]]:
        loader = gtpipe.batches(tmp_path / "big", steps, 2, backend=gpu, columns="image", gpu_memory=0.07)
        assert max(memory.held() for _ in loader) <= 70e6


def test_a_column_that_two_stages_read_is_not_kept_between_them(stored, gpu, memory, tmp_path):
    gtpipe.process(stored, tmp_path / "big", BIG[:1], layout="plain", backend="cpu")
    steps = [step("filter_objects", min_pixels=2000), step("resize", width=32)]
    on_gpu, on_cpu = (gtpipe.batches(tmp_path / "big", steps, 8, backend=b, columns="instance") for b in (gpu, "cpu"))
    (ours,), (expected,) = on_gpu, on_cpu
    assert np.array_equal(ours["instance"].numpy(), expected["instance"].numpy())
    assert memory._results.total_bytes() < 1e6  # the masks take 25 MB


def test_ctrl_c_while_a_thread_waits_for_its_turn_is_only_that(gpu):
    turns = cuda_backend.CUDABackend(None, None)._turns
    turn, interrupts = turns._turn, [KeyboardInterrupt]

    def acquire():
        if interrupts:
            raise interrupts.pop()
        turn.acquire()

    with pytest.raises(KeyboardInterrupt), turns.take(), turns.waiting():
        turns._turn = SimpleNamespace(acquire=acquire, release=turn.release)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(turn.acquire, timeout=5).result()


def test_too_little_memory_says_what_to_lower(stored, gpu, tmp_path):
    with pytest.raises(BackendError, match=r"0.1 GB.*smaller batches"):
        gtpipe.batches(stored, BIG, 64, backend=gpu, gpu_memory=0.1)
    gtpipe.process(stored, tmp_path / "big", {"keep": ["rgb"], "step": BIG[:1]}, backend=gpu)
    with pytest.raises(BackendError, match="gpu_memory"):
        run(tmp_path / "big", step("resize", width=8), backend=gpu, gpu_memory=0.003)


def test_only_the_default_cap_gives_way_to_large_batches():
    usual, large = (Budget.of(None).with_results(size, is_exact=True) for size in (10**9, 5 * 10**9))
    assert usual.results + usual.work <= usual.cap == 1.5e9
    assert large.results == 5e9 and large.work > 2e8 and large.results + large.work <= large.cap
    with pytest.raises(BackendError, match=r"1\.5 GB"):
        Budget.of(1_500_000_000).with_results(5 * 10**9, is_exact=True)


@pytest.mark.parametrize(("layers", "tensors"), [(1, 0), (2, 1), (4, 3), (30, 4)])
def test_a_row_is_not_charged_for_tensors_that_were_freed(layers, tensors):
    last = first = Input(DataType.FLOAT, (250,))
    for _ in range(layers):
        last = TracingOps().softmax(last, 0)
    assert work_of_row(fuse({first: Buffer((250,), first.dtype)}, [(last, first.dtype)])) == 1000 * tensors


def test_many_layers_fit_where_a_few_do(stored, gpu, memory):
    def deep(ops, image):
        return functools.reduce(lambda x, _: ops.softmax(x, 0), range(40), image)

    steps = [step("resize", width=400, height=300), BIG[1], step(deep, input="image")]  # 1.44 MB a layer
    loader = gtpipe.batches(gtpipe.open(stored)[:2], steps, 2, backend=gpu, columns="image", gpu_memory=0.03)
    assert max(memory.held() for _ in loader) <= 30e6


def test_rows_are_cut_into_even_parts_that_fit():
    assert even_parts(10, 3, 27) == [slice(0, 5), slice(5, 10)]
    assert even_parts(10, 3, 30) == [slice(0, 10)]
    assert even_parts(2, 3, -1) == [slice(0, 1), slice(1, 2)]


def test_choosing_the_gpu(stored, feed, gpu, tmp_path):
    assert gtpipe.process(stored, tmp_path / "auto", feed).backend == "gpu"
    gtpipe.process(stored, tmp_path / "first", feed, device=0)
    assert rows_of(tmp_path / "first") == rows_of(tmp_path / "auto")
    with pytest.raises(gtpipe.GtpipeError, match="numbered 0 to"):
        gtpipe.batches(stored, feed, backend=gpu, device=99)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_the_gpu_sees_what_is_written_to_pinned_memory_after_a_fork(gpu):
    host = open_device(None).staging((5_000_000,), np.dtype(np.uint8))
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start()
    try:
        host[:] = 7
        assert int(cupy().asarray(host).sum()) == 35_000_000
    finally:
        worker.kill()
        worker.join()
