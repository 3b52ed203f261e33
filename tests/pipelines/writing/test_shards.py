"""What a run on a cluster rests on, and can be checked without one. tests/scale has the rest."""

import inspect
import sys

import pytest

import gtpipe
from gtpipe.errors import ArgumentError, ClusterError
from gtpipe.pipelines.writing.shards import shard_size


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize("address", ["", "local", "head", "head:port", "head:99999", "ray://head:10001", "auto"])
def test_an_address_that_names_no_running_cluster_is_refused(address, sample, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ArgumentError, match="gtpipe starts none"):
        gtpipe.convert(sample, tmp_path / "out", ray_address=address)


def test_without_the_extra(sample, tmp_path):
    with pytest.raises(ClusterError, match=r"pip install 'gtpipe\[ray\]'"):
        gtpipe.convert(sample, tmp_path / "out", ray_address="127.0.0.1:6379")
    assert not (tmp_path / "out").exists()


def test_ray_chooses_the_gpu(sample, tmp_path):
    with pytest.raises(ArgumentError, match="Ray chooses"):
        gtpipe.process(sample, tmp_path / "out", None, device=0, ray_address="127.0.0.1:6379")


@pytest.mark.parametrize("row_bytes", [1, 10**6, 10**8])
def test_a_hundred_million_rows_make_at_most_20_000_shards(row_bytes):
    assert 10**8 / shard_size(10**8, row_bytes) <= 20_000


def test_process_has_every_option_of_convert():
    few, many = (inspect.signature(function).parameters for function in (gtpipe.convert, gtpipe.process))
    assert dict(few) == {name: many[name] for name in few}
