"""Packing and unpacking on the GPU, and its manners towards a trainer."""

import functools
import multiprocessing
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
import zstandard
from nvrtc_device import compile_cuda
from rows import rows_in, rows_of
from stepping import run, step

import gtpipe
from gtpipe.errors import BackendError, DataError
from gtpipe.perception.codecs import bands, bulk_read, native
from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.store import packed_column
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.device import pin
from gtpipe.pipelines.backends.cuda.packer import PackedResults

RANDOM = np.random.default_rng(0)
BIG = [step("resize", width=1024, height=768), step("normalize", output="image")]


@pytest.fixture
def gpu(backend):
    if backend != "gpu":
        pytest.skip("needs a GPU")
    assert nvcomp.library(), "Install the 'gpu' extra."
    return backend


@pytest.fixture
def on_cpu(monkeypatch):
    """The calls of the CPU's codec, on whole tensors."""
    calls = []
    compiled = bulk_read.unpack
    monkeypatch.setattr(
        bulk_read, "unpack", lambda *given: calls.extend(["compiled"] * len(given[0])) or compiled(*given)
    )
    for own in (bands.pack, bands.unpack):
        monkeypatch.setattr(bands, own.__name__, lambda *given, own=own: calls.append(own.__name__) or own(*given))
    return calls


def smooth(shape, dtype, order):
    """Values whose differences of that order, down the rows, are small."""
    values = RANDOM.integers(-2, 3, shape)
    for _ in range(order):
        values = values.cumsum(axis=0)
    values += RANDOM.integers(0, 200, (1, *shape[1:]))
    return values.astype(np.int32).view(dtype) if dtype is np.float32 else values.astype(dtype)


def tensors(row):
    """Every element type and filter, with odd lengths and a short last band."""
    grey = smooth((301, 333), np.uint8, 1)
    return {
        "rgb": np.dstack([grey, grey + 1, grey]) if row else RANDOM.integers(0, 2, (301, 333, 3), np.uint8) * 255,
        "grey": grey,
        "rgb in words": np.dstack([grey, grey + 1, grey - row])[:, :332].copy(),
        "grey in words": grey[:, :332].copy(),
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


def entries_of(tensors):
    return [each.entry(row) for _, each in tensors.pieces(PackedColumn) for row in range(len(each))]


def filters_in(path):
    source = find_sources(path).open().source
    columns = source.read(range(len(source)), list(source.schema)).tensors.values()
    return {entry.packing.filter for tensors in columns for entry in entries_of(tensors)}


@pytest.mark.parametrize("threads", [1, 3, 20])
@pytest.mark.parametrize("is_compiled", [sys.platform == "linux", False])
def test_cells_read_in_bulk_are_the_cells_or_the_same_error(stored, tmp_path, monkeypatch, threads, is_compiled):
    monkeypatch.setattr(packed_column, "_SHARE_BYTES", 1)
    if not is_compiled:
        monkeypatch.setattr(native, "addresses", lambda: None)
    cells = tensors_of(shutil.copytree(stored, tmp_path / "données"), range(8), "rgb")
    *starts, size = np.cumsum([0, *(entry.length for entry in entries_of(cells))]).tolist()
    expected = b"".join(cells.packed_bytes(row).read()[0].tobytes() for row in range(8))
    out = np.zeros(size, np.uint8)

    def read():
        return [task() for task in cells.read_packed(np.array(starts), out, threads)]

    assert bool(read()) != is_compiled and out.tobytes() == expected
    with next(tmp_path.glob("*/tensors/rgb/*")).open("r+b") as file:
        file.seek(cells.entry(3).offset + 20)
        file.write(b"wrong")
    with pytest.raises(DataError, match=f"byte {cells.entry(3).offset:,} does not match its checksum"):
        read()


@pytest.mark.skipif(sys.platform != "linux", reason="the compiled reader is for Linux")
def test_compiled_code_unpacks_every_element_type_and_filter(varied, on_cpu):
    path, rows = varied
    names = [name for name, value in rows[1].items() if value is not None and value.nbytes > 1 << 16]
    (batch,) = gtpipe.batches(path, columns=names, shuffle=False)
    assert len(names) == 11 and on_cpu == ["compiled"] * 33
    assert all(batch[name].numpy().tobytes() == b"".join(row[name].tobytes() for row in rows) for name in names)


def test_the_gpu_is_told_where_each_band_is_unless_the_bands_do_not_fill_their_cell(varied):
    path, rows = varied
    cells = tensors_of(path, range(3), "ids")
    staged = np.concatenate([np.zeros(1, np.uint8), *(cells.packed_bytes(row).read()[0] for row in range(3))])
    starts = np.cumsum([1, *(entry.length for entry in entries_of(cells[:2]))])
    table = np.zeros((2, 3 * -(-cells.size // cells.band_size)), np.int64)
    assert gpu_bands.list_bands(staged, starts, cells.table, 1000, table) == -1
    decoded = (zstandard.decompress(staged[place - 1000 :][:length].tobytes()) for place, length in table.T)
    assert b"".join(decoded) == b"".join(row["ids"].tobytes() for row in rows)
    staged[starts[1] + 3] = 255
    assert gpu_bands.list_bands(staged, starts, cells.table, 1000, table) == 1


def test_the_kernels_compile():
    for source in gpu_bands.SOURCES:
        compile_cuda(source)


def test_every_element_type_and_filter_is_unpacked_bit_for_bit(varied, backend, on_cpu):
    path, rows = varied
    assert filters_in(path) == set(Filter)
    for written, read in zip(rows, run(path, backend=backend, missing="zeros"), strict=True):
        for name, value in written.items():
            assert read[name] is None if value is None else read[name].tobytes() == value.tobytes(), name
    assert len(on_cpu) == (3 if backend == "gpu" else 41)  # the empty ones


def test_cells_that_are_cut_in_several_ways_are_unpacked_there_too(stored, backend, on_cpu):
    data = gtpipe.open([Path(__file__).parents[2] / "golden" / "packed", stored], columns=["rgb"])
    assert len({entry.packing.band_size for entry in entries_of(tensors_of(data, range(10), "rgb"))}) == 2
    expected = np.stack([row["rgb"].numpy() for row in data])
    on_cpu.clear()
    (batch,) = gtpipe.batches(data, [step("flip")], backend=backend)
    assert np.array_equal(batch["rgb"].numpy(), expected[:, :, ::-1]) and bool(on_cpu) == (backend == "cpu")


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
    if backend == "gpu":
        assert not on_cpu
    elif sys.platform == "linux" and not has_nulls:
        assert on_cpu == ["compiled"] * 9


def test_an_unnamed_id_that_a_merge_gives_to_a_label_is_refused_there(backend, tmp_path):
    mask = np.ones((300, 300), np.int32)
    gtpipe.write(tmp_path / "a", [{"run": "a", "ids": mask}], labels={"ids": {1: "cat", 2: "dog"}})
    mask[-1, -1] = 2
    gtpipe.write(tmp_path / "b", [{"run": "b", "ids": mask}], labels={"ids": {1: "dog"}})
    with pytest.raises(DataError, match="'ids' of b holds the id 2, which has no name"):
        run([tmp_path / "a", tmp_path / "b"], backend=backend)


@pytest.mark.parametrize("is_compiled", [sys.platform == "linux", False])
def test_cells_that_the_gpu_packed_get_their_checksums(is_compiled, monkeypatch):
    grey = smooth((301, 333), np.uint8, 1)
    (first, packing), (second, _) = bands.pack(grey, ()), bands.pack(grey[::-1].copy(), ())
    stored, bounds = np.concatenate([first, second]), np.cumsum([0, len(first), len(second)])
    for start in bounds[:-1]:
        stored[start:][:24].view(bands.TABLE_ENTRY)["checksum"] = 0
    if not is_compiled:
        monkeypatch.setattr(native, "addresses", lambda: None)
    results = PackedResults(stored, bounds, grey.shape, grey.dtype, packing)
    for row, cell in enumerate([first, second]):
        content, checksum = results.packed_bytes(row).read()
        assert content.tobytes() == cell.tobytes() and checksum == xxhash.xxh3_64_intdigest(cell.data)
    assert np.array_equal(results[0].read(), grey)
    assert results[1:].packed_bytes(0).read()[1] == checksum and np.array_equal(results[1:][0].read(), grey[::-1])


def test_what_the_gpu_packs_the_cpu_reads(varied, gpu, on_cpu, tmp_path):
    _, rows = varied
    names, seen = ["rgb", "grey", "floats", "flags", "ids", "uint16", "single"], set()
    pipeline = {"keep": names, "step": [step("ops.copy", input=name) for name in names]}
    for first in range(3):
        gtpipe.write(source := tmp_path / f"in{first}", [rows[first], *rows])
        on_cpu.clear()
        gtpipe.process(source, out := tmp_path / f"out{first}", pipeline, backend=gpu)
        assert not on_cpu
        seen |= filters_in(out)
        assert gtpipe.validate(out).ok
        for written, read in zip([rows[first], *rows], gtpipe.open(out), strict=True):
            assert all(read[name].numpy().tobytes() == written[name].tobytes() for name in names)
    assert seen == set(Filter)


def test_without_nvcomp_the_cpu_decodes_and_says_so_once(stored, feed, gpu, on_cpu, monkeypatch):
    expected = rows_in(gtpipe.batches(stored, feed, 8, backend=gpu))
    assert not on_cpu
    monkeypatch.setitem(sys.modules, "nvidia.libnvcomp", None)
    monkeypatch.setattr(nvcomp, "library", functools.cache(nvcomp.library.__wrapped__))
    with pytest.warns(gtpipe.GtpipeWarning, match="nvCOMP") as warned:
        assert rows_in(gtpipe.batches(stored, feed, 2, backend=gpu)) == expected
    assert len(warned) == 1 and len(on_cpu) >= 16


def error_of(path, backend):
    """The same whether cells are read together or one by one."""
    with pytest.raises(DataError) as alone:
        [row["rgb"] for row in gtpipe.open(path)]
    with pytest.raises(DataError) as raised:
        run(path, step("flip"), columns="rgb", backend=backend)
    assert str(raised.value).endswith(str(alone.value))
    return str(raised.value)


def test_a_damaged_band_is_the_same_error_as_on_the_cpu(stored, backend, tmp_path):
    file = next(shutil.copytree(stored, tmp_path / "data").glob("tensors/rgb/*"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert "checksum" in error_of(tmp_path / "data", backend)


def test_a_band_that_was_written_short_is_the_same_error_too(sample, backend, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(native, "addresses", lambda: None)
        patch.setattr(bands, "apply_filter", lambda which, data, *_: data[:-3])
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


def pools(feed):
    memory = feed._backend.memory
    return memory.small, memory.work, memory.results


def held(feed):
    buffers = [len(stream.buffers[1]) for stream in feed._backend.streams._streams if stream.buffers]
    return sum(pool.total_bytes() for pool in pools(feed)) + sum(buffers)


def test_memory_stays_under_the_cap_and_is_freed_on_leaving_early(stored, gpu, tmp_path):
    gtpipe.process(stored, tmp_path / "big", {"keep": ["rgb"], "step": BIG[:1]}, backend=gpu)
    threads = set(threading.enumerate())
    feed = gtpipe.batches(tmp_path / "big", BIG[1:], 1, backend=gpu, columns="image", gpu_memory=0.09)
    assert 20e6 < max(held(feed) for _ in range(5) for batch in feed) <= 90e6
    old = pools(feed)
    for batch in feed:
        del batch
        break
    # The test alone now holds these pools, and nothing holds their blocks.
    assert not set(old) & set(pools(feed)) and sum(pool.used_bytes() for pool in old) < 1e6
    assert held(feed) == 0 and not set(threading.enumerate()) - threads


def test_a_column_that_two_stages_read_is_not_kept_between_them(stored, gpu, tmp_path):
    gtpipe.process(stored, tmp_path / "big", BIG[:1], layout="plain", backend="cpu")
    steps = [step("filter_objects", min_pixels=2000), step("resize", width=32)]
    on_gpu, on_cpu = (gtpipe.batches(tmp_path / "big", steps, 8, backend=b, columns="instance") for b in (gpu, "cpu"))
    (ours,), (expected,) = on_gpu, on_cpu
    assert np.array_equal(ours["instance"].numpy(), expected["instance"].numpy())
    assert on_gpu._backend.memory.results.total_bytes() < 1e6  # the masks take 25 MB


def test_ctrl_c_while_a_stream_waits_for_its_turn_is_only_that(stored, gpu):
    streams = gtpipe.batches(stored, backend=gpu)._backend.streams
    turn, interrupts = streams._turn, [KeyboardInterrupt]

    def acquire():
        if interrupts:
            raise interrupts.pop()
        turn.acquire()

    with pytest.raises(KeyboardInterrupt), streams.use(), streams.waiting():
        streams._turn = SimpleNamespace(acquire=acquire, release=turn.release)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(turn.acquire, timeout=5).result()


def test_too_little_memory_says_what_to_lower(stored, gpu, tmp_path):
    with pytest.raises(BackendError, match=r"0.1 GB.*Lower 'batch_size'"):
        gtpipe.batches(stored, BIG, 64, backend=gpu, gpu_memory=0.1)
    gtpipe.process(stored, tmp_path / "big", {"keep": ["rgb"], "step": BIG[:1]}, backend=gpu)
    with pytest.raises(BackendError, match="gpu_memory"):
        run(tmp_path / "big", step("resize", width=8), backend=gpu, gpu_memory=0.003)


def test_choosing_the_gpu(stored, feed, gpu, tmp_path):
    assert gtpipe.process(stored, tmp_path / "auto", feed).backend == "gpu"
    gtpipe.process(stored, tmp_path / "first", feed, device=0)
    assert rows_of(tmp_path / "first") == rows_of(tmp_path / "auto")
    with pytest.raises(gtpipe.GtpipeError, match="numbered 0 to"):
        gtpipe.batches(stored, feed, backend=gpu, device=99)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_the_gpu_sees_what_is_written_to_pinned_memory_after_a_fork(gpu):
    cupy = nvcomp.cupy()
    host = np.frombuffer(pin(cupy.cuda, 5_000_000), np.uint8)
    assert len(host) == 5_000_000 and cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data).type == 1  # pinned
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start()
    try:
        host[:] = 7
        assert int(cupy.asarray(host).sum()) == 35_000_000
    finally:
        worker.kill()
        worker.join()
