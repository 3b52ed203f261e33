import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gtpipe.errors import ArgumentError, DataError, OutOfRangeError, UnknownColumnError
from gtpipe.perception.codecs import bands
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.perception.store import FORMAT_VERSION, Layout, StoreSource, StoreWriter

SHAPES = {
    "scalar": ((), [None, (), (), None, ()]),
    "fixed": ((2, 3), [None, None, None, (2, 3), None]),
    "empty": ((0, 4), [(0, 4), None, (0, 4), (0, 4), (0, 4)]),
    "varying": ((None, 2, None), [(1, 2, 3), (0, 2, 5), None, (4, 2, 0), (3, 2, 1)]),
    "absent": ((5,), [None] * 5),
}


@pytest.mark.parametrize("element_type", ElementType, ids=str)
def test_any_bits_of_any_shape_come_back(kit, tmp_path, layout, element_type):
    random, dtype = np.random.default_rng(1), element_type.dtype

    def any_bits(shape):
        return np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

    columns = [kit.tensor(name, dtype, shape) for name, (shape, _) in SHAPES.items()]
    values = {
        name: [None if shape is None else any_bits(shape) for shape in shapes] for name, (_, shapes) in SHAPES.items()
    }
    source = kit.write(tmp_path, columns, values, layout=layout)
    stored = kit.contents(source)
    for name, cells in source.read(range(5), list(SHAPES)).tensors.items():
        assert stored[name] == kit.bits(values[name])
        assert kit.bits(cell and cell.read(np.empty(cell.shape, dtype)) for cell in cells) == stored[name]


def test_images_come_back_in_place_or_into_a_strided_array(kit, tmp_path, layout, images):
    columns = [kit.tensor(name, array.dtype, array.shape) for name, array in images.items()]
    source = kit.write(tmp_path, columns, {name: [each] for name, each in images.items()}, layout=layout)
    for name, [cell] in source.read([0], list(images)).tensors.items():
        for out in np.empty_like(images[name]), np.empty_like(images[name])[::-1]:
            assert cell.read(out) is out
            assert out.tobytes() == images[name].tobytes()


def test_reading_allocates_nothing_large(kit, tmp_path, layout, images):
    image = images["channels_last"]
    source = kit.write(tmp_path, [kit.tensor("t", "f4", image.shape)], {"t": [image]}, layout=layout)
    [cell] = source.read([0], ["t"]).tensors["t"]
    out = cell.read(np.empty_like(image))
    tracemalloc.start()
    cell.read(None if layout is Layout.PLAIN else out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 10


def test_every_field_of_a_column_is_kept(kit, tmp_path):
    fields = {"labels": {3: "é", -1: "x"}, "objects": "boxes", "details": {"palette": {"road": [1, 2, 3, 255]}}}
    schema = Schema(
        Column.of_kind(name, kind, None, 4, **fields)
        for name, kind in kinds.KINDS.items()
        if kind.arrow_type or kind.element_type
    )
    provenance, skipped = [{"from": "a", "steps": [1]}], [Skipped("a file", "cut off")]
    with StoreWriter(tmp_path, schema) as writer:
        assert writer.commit([], provenance=provenance, skipped=skipped) == schema
    source = StoreSource(tmp_path)
    assert list(source.schema.values()) == list(schema.values())
    assert (list(source.provenance), list(source.skipped_before)) == (provenance, skipped)
    assert (len(source), source.format, source.format_version) == (0, "arrow", FORMAT_VERSION)
    nothing = source.read([], list(schema))
    assert nothing.records.schema == schema.records_schema()
    assert {name: len(each) for name, each in nothing.tensors.items()} == {
        name: 0 for name in schema if schema[name].is_tensor
    }


def test_rows_come_in_the_order_asked_across_shards_and_row_groups(kit, tmp_path):
    count = 2500
    columns = [Column("camera", kinds.CAMERA), kit.tensor("t", "i8", ()), Column("ids", kinds.INSTANCES)]
    values = {
        "camera": [{"width": row, "position": [1.0]} if row % 5 else None for row in range(count)],
        "t": [np.array(row, "i8") for row in range(count)],
        "ids": [[{"instance_id": row, "color": [1]}] * (row % 3) if row % 7 else None for row in range(count)],
    }
    source = kit.write(tmp_path, columns, values, shard_rows=1200, batch_rows=100)
    expected = kit.captures(source.schema, values)
    shuffled = np.random.default_rng(2).integers(0, count, (6, 32))
    with ThreadPoolExecutor(3) as pool:
        choices = [*shuffled, range(count), [5, 5, 4], []]
        results = pool.map(lambda rows: source.read(rows, ["ids", "t", "camera", "step"]), choices)
    for rows, captures in zip(choices, results, strict=True):
        assert captures.records.equals(expected.take(list(rows)).records)
        assert str(captures.records.schema) == str(source.schema.records_schema())
        assert {column.num_chunks for column in captures.records.columns} == {1}
        assert [cell.read() for cell in captures.tensors["t"]] == list(rows)
    assert source.read([1], []).records.column_names == list(KEYS)
    for row in -1, count:
        with pytest.raises(OutOfRangeError):
            source.read([row], [])
    with pytest.raises(UnknownColumnError, match="Did you mean 'camera'"):
        source.read([0], ["camra"])


def test_any_text_can_name_a_column(kit, tmp_path, layout):
    names = ["a b", "a/b", "a\\b", "a.b", "a", "A", "..", "../../x", "CON", "con", "nul.txt", "é", "猫", ""]
    names += ["_a", "a-8", "a_b", "x" * 300, "captures", "Run", "\0"]
    for swap in 0, 1:
        is_tensor = {name: position % 2 == swap for position, name in enumerate(names)}
        columns = [kit.tensor(name, "i4", ()) if is_tensor[name] else Column(name, kinds.JSON) for name in names]
        values = {name: [np.array(at, "i4") if is_tensor[name] else name] for at, name in enumerate(names)}
        stored = kit.contents(kit.write(tmp_path / "data", columns, values, layout=layout, overwrite=True))
        for name in names:
            assert stored[name] == (kit.bits(values[name]) if is_tensor[name] else [name])
        folders = {folder.name.casefold() for folder in (tmp_path / "data" / "tensors").iterdir()}
        assert len(folders) == sum(is_tensor.values())
        assert "con" not in folders
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("array", [np.zeros((2, 4), "i4"), np.zeros(3, "i4"), np.zeros((2, 3), "f4")])
def test_a_cell_that_contradicts_its_column_is_refused(kit, tmp_path, layout, array):
    with pytest.raises(DataError, match=r"sequence 0.*but column 't' holds"):
        kit.write(tmp_path, [kit.tensor("t", "i4", (None, 3))], {"t": [array]}, layout=layout)


def test_a_column_that_could_not_be_read_back_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="column 't' has kind tensor"):
        StoreWriter(tmp_path, Schema([Column("t", kinds.TENSOR)]))


@pytest.mark.parametrize("target", Layout)
def test_a_store_copies_to_a_store(kit, tmp_path, layout, target, monkeypatch):
    source = kit.small(tmp_path / "a", layout=layout)
    if layout is target:
        monkeypatch.delattr(bands, "pack")
    with StoreWriter(tmp_path / "b", source.schema, layout=target) as writer:
        record = writer.write_shard(0, [source.read(range(3), list(source.schema))], kit.serial_map)
        writer.commit([pickle.loads(pickle.dumps(record))])
    copy = StoreSource(tmp_path / "b")
    assert (copy.layout, kit.contents(copy)) == (target, kit.contents(source))
    sizes = {path.suffix: path.stat().st_size for path in (tmp_path / "b").rglob("*.*")}
    assert copy.size_bytes == {"t": sizes[".arrow"], "captures": sizes[".parquet"]}
    assert writer.bytes_written == sum(sizes.values())


def test_a_source_in_use_can_be_pickled(kit, tmp_path, layout):
    source = kit.small(tmp_path, layout=layout)
    unused = len(pickle.dumps(source))
    assert kit.contents(source) == kit.contents(pickle.loads(pickle.dumps(source)))
    assert len(pickle.dumps(source)) <= 1.05 * unused


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_in_the_middle_of_a_read_can_read(kit, tmp_path, layout):
    source = kit.small(tmp_path, layout=layout)
    expected = kit.contents(source)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(kit.contents(source) != expected), daemon=True
    )
    with source._cache._lock:
        child.start()
    child.join(60)
    assert child.exitcode == 0


def test_reading_needs_no_posix_call(kit, tmp_path, layout, monkeypatch):
    expected = kit.contents(kit.small(tmp_path, layout=layout))
    monkeypatch.delattr(os, "preadv", raising=False)
    assert kit.contents(StoreSource(tmp_path)) == expected


def test_small_tensors_never_load_numba(kit, tmp_path, images):
    kit.write(tmp_path, [kit.tensor("t", "u1", (32, 64, 3))], {"t": [images["rgb"][:32, :64]]})
    script = """
import pathlib, sys
from gtpipe.perception.store import StoreSource
StoreSource(pathlib.Path(sys.argv[1])).read([0], ["t"]).tensors["t"][0].read()
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_the_cache_drops_what_was_used_longest_ago():
    cache, loaded = ByteCache(250), []
    for key in "abacab":
        cache.get(key, lambda key=key: loaded.append(key) or np.zeros(100, "u1"))
    assert loaded == list("abcb")


def test_threads_that_want_one_value_load_it_once():
    cache, attempts, started = ByteCache(250), [], threading.Event()

    def load():
        attempts.append(None)
        started.set()
        time.sleep(0.05)
        return np.zeros(100, "u1")

    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(cache.get, "a", load)
        started.wait()
        others = [pool.submit(cache.get, "a", load) for _ in range(3)]
    assert len(attempts) == 1 and all(each.result() is first.result() for each in others)


def test_threads_that_waited_for_a_load_that_failed_try_side_by_side():
    cache, started, together = ByteCache(250), threading.Event(), threading.Barrier(3, timeout=10)

    def fail():
        started.set()
        time.sleep(0.05)
        raise OSError

    def load():
        together.wait()
        return np.zeros(100, "u1")

    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(cache.get, "a", fail)
        started.wait()
        others = [pool.submit(cache.get, "a", load) for _ in range(3)]
    assert isinstance(first.exception(), OSError) and [len(each.result()) for each in others] == [100] * 3
    cache.get("b", lambda: np.zeros(100, "u1"))
    assert "a" in cache, "its bytes count once"
