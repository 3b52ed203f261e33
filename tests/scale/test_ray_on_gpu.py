"""A node with a real GPU. Skipped where there is none."""

import os

import clusters
import pytest
from ray_runs import STEPS, cli
from rows import rows_of

import gtpipe


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_tasks_on_the_gpu_give_the_rows_of_a_local_run(backend, long_run, tmp_path):
    data = gtpipe.convert(long_run, tmp_path / "data").destination
    expected = rows_of(gtpipe.process(data, tmp_path / "here", STEPS, backend="cpu").destination)
    with clusters.started({"num_cpus": 1}, {"num_cpus": min(os.cpu_count(), 4), "num_gpus": 1}) as cluster:
        result = gtpipe.process(data, tmp_path / "there", STEPS, backend=backend, ray_address=cluster.address)
        (tmp_path / "none.toml").write_text("")
        options = "--pipeline", tmp_path / "none.toml", "--ray-address", cluster.address
        chosen = cli("process", result.destination, tmp_path / "auto", *options)
    assert result.backend == "gpu" and rows_of(result.destination) == expected
    assert "and a GPU" in chosen.stdout + chosen.stderr and rows_of(tmp_path / "auto") == expected
