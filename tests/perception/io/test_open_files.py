"""The files that are kept open for reading stay within the process's limit, however many datasets are open."""

import numpy as np
import psutil
import pytest

from gtpipe.perception.io.disk import DiskStorage


def test_many_storages_share_the_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    files = [DiskStorage(tmp_path).write(str(number), [bytes([number])]) for number in range(256)]
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    try:
        storages, out = [DiskStorage(tmp_path) for _ in range(10)], np.empty(1, np.uint8)
        for storage in storages:
            for number, file in enumerate(files):
                storage.read_into(file, 0, out)
                assert out[0] == number
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del storage, storages
    assert psutil.Process().num_fds() <= before
