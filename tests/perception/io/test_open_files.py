"""Open files stay within the process's limit, however many datasets, shards and columns there are."""

import gc

import numpy as np
import psutil
import pytest

import gtpipe
from gtpipe.perception.io.disk import DiskStorage


@pytest.fixture
def limit():
    """Lowers the limit to about that of macOS, and gives it."""
    resource = pytest.importorskip("resource")
    gc.collect()
    limits, lower = resource.getrlimit(resource.RLIMIT_NOFILE), 256 + 2 * psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(lower, limits[1]), limits[1]))
    yield lower
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_many_storages_share_the_descriptors(tmp_path, limit):
    files = [DiskStorage(tmp_path).write(str(number), [bytes([number])]) for number in range(20)]
    before = psutil.Process().num_fds()
    storages, out, held = [DiskStorage(tmp_path) for _ in range(limit // 8)], np.empty(1, np.uint8), []
    for storage in storages:
        for number, file in enumerate(files):
            held.append(storage.kept_open(file))
            storage.read_into(file, 0, out)
            assert out[0] == number
    del storage, storages, held
    assert psutil.Process().num_fds() <= before


def test_more_columns_than_files_may_be_open(tmp_path, limit):
    columns = {f"c{number}": np.arange(6, dtype=np.int32).reshape(3, 2) + number for number in range(limit + 1)}
    np.savez(tmp_path / "wide.npz", **columns)
    gtpipe.convert(tmp_path / "wide.npz", tmp_path / "data", workers=1)
    row = gtpipe.open(tmp_path / "data")[2]
    assert [row[name].numpy().tolist() for name in columns] == [values[2].tolist() for values in columns.values()]
