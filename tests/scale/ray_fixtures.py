"""What the tests on Ray share."""

import contextlib
import logging
import shutil
import subprocess
import sys

import clusters
import pytest
from clusters import ray

CAPTURES = 136  # five shards


@pytest.fixture(scope="session")
def cluster():
    with clusters.started({"num_cpus": 1}, {"num_cpus": 1}) as running:
        yield running


@pytest.fixture(scope="session")
def long_run(sample, tmp_path_factory):
    """The sample's sequences, repeated. Tests must not change it."""
    run = tmp_path_factory.mktemp("long") / "solo"
    shutil.copytree(sample, run, ignore=shutil.ignore_patterns("sequence.*", "metadata.json"))
    (run / "metadata.json").write_text("{}")
    for number in range(CAPTURES // 4):
        for frame in shutil.copytree(sample / f"sequence.{number % 2}", run / f"sequence.{number}").glob("*.json"):
            frame.write_text(frame.read_text().replace(f'"sequence": {number % 2},', f'"sequence": {number},', 1))
    return run


@contextlib.contextmanager
def connected(cluster, **runtime_env):
    """As a program that uses Ray itself. Its runs share workers, which saves starting new ones for each."""
    ray.init(cluster.address, logging_level=logging.ERROR, runtime_env=runtime_env)
    try:
        yield cluster.address
    finally:
        ray.shutdown()


def command(*arguments):
    return [sys.executable, "-m", "gtpipe", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120, **options)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
