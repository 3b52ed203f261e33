"""A node with a real GPU. Skipped where there is none."""

import os

import clusters
import pytest
from ray_runs import cli
from rows import rows_of

import gtpipe


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_tasks_on_the_gpu_give_the_rows_of_a_local_run(backend, long_run, tmp_path):
    data, steps = gtpipe.convert(long_run, tmp_path / "data").destination, tmp_path / "steps.toml"
    steps.write_text('[[step]]\nuse = "random_flip"\n[[step]]\nuse = "ops.neg"\ninput = "depth"')
    expected = rows_of(gtpipe.process(data, tmp_path / "here", steps, backend="cpu").destination)
    with clusters.started({"num_cpus": 1}, {"num_cpus": min(os.cpu_count(), 4), "num_gpus": 1}) as cluster:
        for asked in backend, "auto":
            options = "--pipeline", steps, "--backend", asked, "--ray-address", cluster.address
            ended = cli("process", data, tmp_path / asked, *options)
            assert "and a GPU each" in " ".join((ended.stdout + ended.stderr).split())
            assert rows_of(tmp_path / asked) == expected
