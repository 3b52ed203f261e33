"""Ops in threads, and in forked and spawned processes."""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gtpipe.sentis import CPUOps, TensorFloat, create_ops
from gtpipe.sentis.cpu.threads import SharedKernel


def test_threads_share_one_ops_and_its_allocator(ops):
    def work(seed):
        rng, kept = np.random.default_rng(seed), []
        for step in range(150):
            # The long ones are split over the kernel threads, and come from the memory pool.
            array = rng.random(600_000 if step % 50 == 0 else rng.integers(5, 9), np.float32)
            with shared.neg(TensorFloat.from_numpy(array)) as negated, shared.add(negated, negated) as result:
                kept.append((array, result.numpy() if step % 2 else result.to_read_only_array()))
        return all(np.array_equal(-2 * array, values) for array, values in kept)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with create_ops(ops.backend_type) as shared, ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)


def test_kernel_threads_do_every_part_of_every_job_whether_awake_or_asleep():
    ops, zeros = CPUOps(threads=4), TensorFloat.zeros([300_000])
    for number in range(600):
        assert (ops.add(zeros, TensorFloat(number)).numpy() == number).all()
        if number % 100 == 0:
            time.sleep(0.05)


def _allocate(start, stop, sizes):
    for unit in range(start, stop):
        sizes[unit] = np.ones(sizes[unit]).sum()


def test_running_out_of_memory_in_a_kernel_thread_reaches_the_caller():
    with pytest.raises(MemoryError):
        SharedKernel(_allocate, "int64[::1]")(2, 4, 1 << 20, np.array([1, 1, 1, 1 << 58]))


# The parent has used its kernel threads before any worker starts, which is what breaks numba's own in a fork.
PROGRAM = """
import sys

import numpy as np

from gtpipe.sentis import CPUOps, TensorFloat


class Offsets:
    def __init__(self):
        self.ops = CPUOps(threads=2)
        self.ones = self.ops.add(TensorFloat.zeros([600_000]), 1.0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.ops.add(self.ones, float(index)).numpy()


def with_pool(dataset, method):
    import multiprocessing

    with multiprocessing.get_context(method).Pool(2) as pool:
        return pool.map(dataset.__getitem__, range(len(dataset)))


def with_loader(dataset, method):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=method)


if __name__ == "__main__":
    items = globals()[sys.argv[1]](Offsets(), sys.argv[2])
    print([np.unique(np.asarray(item)).tolist() for item in items])
"""


@pytest.mark.parametrize("workers", ["with_pool", "with_loader"])
@pytest.mark.parametrize(
    "method", [name for name in ("fork", "spawn") if name in multiprocessing.get_all_start_methods()]
)
def test_worker_processes(tmp_path, pytestconfig, monkeypatch, workers, method):
    if workers == "with_loader":
        pytest.importorskip("torch")
    (script := tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    output = subprocess.check_output([sys.executable, script, workers, method], text=True, timeout=200)
    assert output.strip() == "[[1.0], [2.0], [3.0], [4.0]]"
