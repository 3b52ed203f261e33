"""`make test-scale` runs these tests, against the programs that `make services` installs."""

import os
import shutil
import subprocess
import sys

import clusters
import numpy as np
import pytest
from faulty_proxy import FaultyProxy
from ray_runs import CAPTURES
from s3_server import S3Server


@pytest.fixture(scope="session", autouse=True)
def _no_real_account():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":  # in place of those in ~/.aws
            patch.setenv(name, os.devnull)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server. From here on, the environment leads every S3 client to it."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3):
    """A URL with nothing below it."""
    return s3.new_url()


@pytest.fixture(scope="session")
def solo_in_bucket(s3, sample):
    """The URL of a copy of the sample. Tests must not change it."""
    return s3.upload(sample, f"{s3.new_url()}/solo")


@pytest.fixture(scope="session")
def lasting_proxy(s3):
    """For processes that outlive a test: give them its `endpoint` as AWS_ENDPOINT_URL."""
    with FaultyProxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def proxy(lasting_proxy, monkeypatch):
    """The same proxy, with no faults yet. For this test, the environment leads through it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", lasting_proxy.endpoint)
    lasting_proxy.reset()
    yield lasting_proxy
    lasting_proxy.reset()


@pytest.fixture(scope="session")
def cluster(lasting_proxy):
    """Its workers reach the S3 server through the proxy."""
    with clusters.started({"num_cpus": 1}, {"num_cpus": 1}, AWS_ENDPOINT_URL=lasting_proxy.endpoint) as running:
        yield running


@pytest.fixture(scope="session")
def long_run(sample, tmp_path_factory):
    """A SOLO run of several shards, in tiny frames. Tests must not change it."""
    run = tmp_path_factory.mktemp("long") / "solo"
    options = "--width 32 --height 24 --objects 3 --workers 1 --annotations boxes2d,instance,depth"
    subprocess.run([sys.executable, sample.with_name("generate.py"), run, *options.split()], check=True)
    (run / "metadata.json").write_text("{}")
    for number in range(2, CAPTURES // 4):
        for frame in shutil.copytree(run / f"sequence.{number % 2}", run / f"sequence.{number}").glob("*.json"):
            frame.write_text(frame.read_text().replace(f'"sequence": {number % 2},', f'"sequence": {number},', 1))
    return run


@pytest.fixture
def numbers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(CAPTURES * 4, dtype="f4").reshape(-1, 2, 2))
    return tmp_path / "x.npy"
