"""The default number of workers, and the bound on the work in flight."""

import loky
import pytest

from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.runtime import resources

GIB = 1 << 30


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Gives a function that puts this process in a control group with these files, on 16 cores."""
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "memory_limit", resources.memory_limit.__wrapped__)
    monkeypatch.setattr(loky, "cpu_count", lambda: 16)

    def enter(own, files):
        for name, content in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return enter


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 2 * GIB}),
        ("0::/job/step", {"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 2 * GIB}),
    ],
)
def test_a_containers_memory_limits_the_workers_and_their_work(container, own, files):
    container(own, files)
    assert (resources.worker_count(None), resources.worker_count(9)) == (4, 9)
    assert resources.bytes_in_flight(4) == 256 << 20
    assert [resources.captures_at_once(4, size << 20) for size in (1, 100, 900)] == [4, 2, 1]


@pytest.mark.parametrize("threads", [1, 2, 16, 32, 1024])
@pytest.mark.parametrize("row_bytes", [1, 10**6, 3 * 10**7, 4 * 10**8, 2 * GIB])
def test_threads_have_at_most_a_gibibyte_or_one_capture_under_way(threads, row_bytes):
    rows, groups = CPUBackend().pace_writing(row_bytes, 1, threads, True)
    assert 1 <= rows * groups <= max(GIB // row_bytes, 1)
