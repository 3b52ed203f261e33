"""The interface of executors, and what can be checked of Ray's without a cluster. tests/scale has the rest."""

import pickle
import sys
from types import SimpleNamespace

import pytest
from rows import rows_of

import gtpipe
from gtpipe.errors import ArgumentError, ClusterError
from gtpipe.perception.model import distributed_map
from gtpipe.pipelines.backends.choice import create_backend
from gtpipe.pipelines.writing import executors
from gtpipe.pipelines.writing.executors.base import Executor
from gtpipe.pipelines.writing.shards import ShardWriter


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Pickling(Executor):
    """Works on copies, as worker processes would, and writes the last shard first."""

    backend = "cpu"

    def __init__(self, options, pipeline):
        self.notes = []

    def running(self):
        return distributed_map.using(self._map, 2)

    def _map(self, function, items):
        self.notes.append("scanned")
        return (sent(sent(function)(sent(item))) for item in items)

    def write(self, shards, sink, tracker):
        self.notes.append("wrote")
        writer = ShardWriter(sent(shards), sent(sink), create_backend("cpu"), 1)
        writer.write(tracker.pending[::-1], tracker.add_rows, lambda record: tracker.add_shard(sent(record)))


def test_a_new_executor_needs_only_its_line_in_the_registry(sample, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "toy", SimpleNamespace(Pickling=Pickling))
    monkeypatch.setattr(executors, "EXECUTORS", ["toy:Pickling", *executors.EXECUTORS])
    result = gtpipe.convert(sample, tmp_path / "out")
    assert {"scanned", "wrote"} <= set(result.notes)
    assert rows_of(result.destination) == rows_of(sample)


@pytest.mark.parametrize("address", ["", "local", "head", "head:port", "head:99999", "ray://head:10001", "auto"])
def test_an_address_that_names_no_running_cluster_is_refused(address, sample, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ArgumentError, match="gtpipe starts none"):
        gtpipe.convert(sample, tmp_path / "out", ray_address=address)


def test_without_the_ray_extra(sample, tmp_path):
    with pytest.raises(ClusterError, match=r"pip install '\.\[ray\]'"):
        gtpipe.convert(sample, tmp_path / "out", ray_address="127.0.0.1:6379")
    assert not (tmp_path / "out").exists()


def test_ray_chooses_the_gpu(sample, tmp_path):
    with pytest.raises(ArgumentError, match="Ray chooses"):
        gtpipe.process(sample, tmp_path / "out", None, device=0, ray_address="127.0.0.1:6379")
