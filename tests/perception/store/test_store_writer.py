import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gtpipe.errors import DataError, DestinationExistsError, StorageError
from gtpipe.perception.io.disk import DiskStorage
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.store import StoreSource, StoreWriter, is_store


def fail_to_load():
    raise DataError("a.png is cut off")


@pytest.fixture
def schema(kit):
    return Schema([kit.tensor("t", "i4", ())])


@pytest.fixture
def write_shard(kit, schema):
    """Writes these numbers as one shard, with a damaged tensor for each None."""

    def write(writer, numbers, shard=0, **options):
        damaged = LazyTensor.loading((), fail_to_load)
        tensors = [damaged if number is None else np.array(number, "i4") for number in numbers]
        return writer.write_shard(shard, [kit.captures(schema, {"t": tensors})], kit.serial_map, **options)

    return write


def numbers_in(path):
    source = StoreSource(path)
    return [cell.read() for cell in source.read(range(len(source)), ["t"]).tensors["t"]]


def files_in(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


def test_shards_written_at_once_are_ordered_by_number(tmp_path, schema, write_shard):
    with StoreWriter(tmp_path, schema) as writer, ThreadPoolExecutor(4) as pool:
        writer.commit(list(pool.map(lambda n: write_shard(writer, [n] * (n % 3), n), range(11, -1, -1))))
    assert numbers_in(tmp_path) == [n for n in range(12) for _ in range(n % 3)]


def test_damaged_captures_are_left_out_if_the_caller_says_so(tmp_path, schema, write_shard, layout):
    told = []
    with StoreWriter(tmp_path, schema, layout=layout) as writer:
        with pytest.raises(DataError, match="cut off"):
            write_shard(writer, [1, None])
        writer.commit(
            [
                write_shard(writer, numbers, shard, on_damage=lambda key, error: told.append(key))
                for shard, numbers in enumerate([[1, None, 3], [None]])
            ]
        )
    assert told == [Key("r", 1, 0, "c"), Key("r", 0, 0, "c")]
    assert numbers_in(tmp_path) == [1, 3]
    assert StoreSource(tmp_path).read([0, 1], []).records["sequence"].to_pylist() == [0, 2]
    assert len(files_in(tmp_path)) == 3


def test_a_provisional_column_is_kept_only_if_it_says_something(kit, tmp_path, layout):
    opaque = np.full((2, 2), 255, "u1")
    values = {"silent": [opaque, None, opaque], "alpha": [opaque, None, opaque - 1], "sure": [opaque] * 3}
    columns = [Column.of_kind(name, kinds.ALPHA, 2, 2, provisional=name != "sure") for name in values]
    source = kit.write(tmp_path, columns, values, layout=layout, shard_rows=1)
    assert "silent" not in source.schema
    assert kit.contents(source)["alpha"] == kit.bits(values["alpha"])
    assert {folder.name for folder in (tmp_path / "tensors").iterdir()} == {"alpha", "sure"}


def test_leaving_without_a_commit_leaves_things_as_they_were(tmp_path, schema, write_shard):
    for path in tmp_path / "new" / "deep", tmp_path:
        with pytest.raises(KeyboardInterrupt), StoreWriter(path, schema) as writer:
            write_shard(writer, [1])
            raise KeyboardInterrupt
        assert list(tmp_path.iterdir()) == []


def test_an_interrupt_just_after_the_commit_does_not_undo_it(tmp_path, schema, write_shard, monkeypatch):
    def interrupted(*arguments, publish=DiskStorage.publish):
        publish(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(DiskStorage, "publish", interrupted)
    with pytest.raises(KeyboardInterrupt), StoreWriter(tmp_path, schema) as writer:
        writer.commit([write_shard(writer, [1])])
    assert numbers_in(tmp_path) == [1]


def test_a_killed_run_is_no_dataset_and_can_be_run_again(kit, tmp_path, schema, write_shard):
    assert not is_store(tmp_path)
    with StoreWriter(tmp_path / "running", schema) as writer:
        write_shard(writer, [1])
        killed = shutil.copytree(tmp_path / "running", tmp_path / "killed")  # the same files, and nobody holds the lock
    assert is_store(killed)
    with pytest.raises(DataError, match=r"never finished.*again"):
        StoreSource(killed)
    assert len(kit.small(killed)) == 3
    assert len(files_in(killed)) == 3


def test_overwriting_keeps_the_old_dataset_until_the_new_one_is_whole(kit, tmp_path, schema, write_shard):
    old, old_files = kit.contents(kit.small(tmp_path)), files_in(tmp_path)
    with pytest.raises(DestinationExistsError, match="`overwrite=True`"):
        StoreWriter(tmp_path, schema)
    with StoreWriter(tmp_path, schema, overwrite=True) as writer:
        write_shard(writer, [1])
    assert files_in(tmp_path) == old_files
    with StoreWriter(tmp_path, schema, overwrite=True) as writer:
        record = write_shard(writer, [2])
        assert kit.contents(StoreSource(tmp_path)) == old
        with pytest.raises(DestinationExistsError):
            StoreWriter(tmp_path, schema)
        writer.commit([record])
    assert numbers_in(tmp_path) == [2]
    assert not any(file.exists() for file in old_files)


def test_a_damaged_dataset_with_a_file_managers_litter_can_be_overwritten(kit, tmp_path):
    kit.small(tmp_path)
    (tmp_path / "manifest" / "00000001.json").write_text("{")
    (tmp_path / "tensors" / ".DS_Store").touch()
    assert len(kit.small(tmp_path, overwrite=True)) == 3


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["", "notes.txt", "captures/mine.parquet", "manifest/00000001.json"])
def test_what_gtpipe_did_not_write_is_never_replaced(tmp_path, schema, name, overwrite):
    file = tmp_path / "dst" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("{}")
    with pytest.raises(DestinationExistsError):
        StoreWriter(tmp_path / "dst", schema, overwrite=overwrite)
    assert files_in(tmp_path) == [file]


@pytest.mark.parametrize("hard_links", [True, False])
def test_publishing_never_replaces_a_file(tmp_path, monkeypatch, hard_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    files = DiskStorage(tmp_path)
    assert [files.publish("a/b", b"first"), files.publish("a/b", b"second")] == [True, False]
    assert (list(files.list()), files.read("a/b")) == (["a/b"], b"first")


def test_a_manifest_that_was_only_reserved_hides_nothing(kit, tmp_path):
    kit.small(tmp_path)
    (tmp_path / "manifest" / "00000002.json").touch()
    assert len(StoreSource(tmp_path)) == len(kit.small(tmp_path, overwrite=True)) == 3


def test_where_locks_do_not_work_the_second_to_commit_is_told(tmp_path, schema, write_shard):
    with StoreWriter(tmp_path, schema) as slow:
        record = write_shard(slow, [1])
        (tmp_path / "unfinished.gtpipe").unlink()
        with StoreWriter(tmp_path, schema, overwrite=True) as fast:
            fast.commit([write_shard(fast, [2])])
        with pytest.raises(DestinationExistsError, match="Another run finished"):
            slow.commit([record])
    assert numbers_in(tmp_path) == [2]


def test_a_later_writer_is_told_and_does_no_harm(tmp_path, schema, write_shard):
    with StoreWriter(tmp_path, schema) as first:
        record = write_shard(first, [1])
        with pytest.raises(DestinationExistsError, match="Another run is writing"), StoreWriter(tmp_path, schema):
            pass
        first.commit([record])
    assert numbers_in(tmp_path) == [1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full device here")
@pytest.mark.parametrize("suffix", [".arrow", ".parquet", ".tmp"])
def test_a_full_disk_names_the_file_and_leaves_nothing(kit, tmp_path, monkeypatch, suffix):
    def open_on_full_disk(path, *arguments, real_open=Path.open, **options):
        if path.suffix != suffix:
            return real_open(path, *arguments, **options)

        return real_open(Path("/dev/full"), "wb", buffering=0)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(StorageError, match=rf"dst.*\{suffix}: No space left"):
        kit.small(tmp_path / "dst")
    assert list(tmp_path.iterdir()) == []


def test_a_destination_under_a_file_is_a_storage_error(kit, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write"):
        kit.small(tmp_path / "file" / "dst")


def test_a_file_added_while_a_dataset_is_written_stays_and_stops_nothing(tmp_path, schema, write_shard):
    with StoreWriter(tmp_path, schema) as writer:
        (tmp_path / "log.txt").write_text("mine")
        writer.commit([write_shard(writer, [1])])
    assert (numbers_in(tmp_path), (tmp_path / "log.txt").read_text()) == ([1], "mine")


@pytest.mark.parametrize("is_unfinished", [False, True])
def test_a_failed_overwrite_keeps_the_files_of_a_damaged_manifest(kit, tmp_path, schema, write_shard, is_unfinished):
    kit.small(tmp_path)
    (tmp_path / "manifest" / "00000001.json").write_text("{")
    before = files_in(tmp_path)
    if is_unfinished:
        (tmp_path / "unfinished.gtpipe").touch()
    with StoreWriter(tmp_path, schema, overwrite=True) as writer:
        write_shard(writer, [1])
    assert files_in(tmp_path) == before
