"""A source that workers open in pieces is the one that a single process opens."""

import json
import pickle
import shutil

import pytest
from opening import open_source

from gtpipe.errors import DataError
from gtpipe.perception.model import distributed_map


class Workers:
    """All goes there and back as bytes."""

    calls = 0

    def __call__(self, function, items):
        for item in items:
            self.calls += 1
            function_there, item_there = pickle.loads(pickle.dumps((function, item)))
            with distributed_map.using(map, 0):
                result = pickle.dumps(function_there(item_there))
            yield pickle.loads(result)


def facts(source):
    records = source.read(range(len(source)), list(source.schema)).records
    return records, dict(source.schema), source.warnings, source.skipped, source.fingerprint()


@pytest.fixture
def run(sample, tmp_path, monkeypatch):
    """Its frames differ in all that a scan notes."""
    monkeypatch.setattr(distributed_map, "_SMALLEST_CHUNK", 1)
    run = shutil.copytree(sample, tmp_path / "runs" / "solo", ignore=shutil.ignore_patterns("metadata.json", "*s.json"))
    for name in ("Sequence.02", "sequence.10", "renamed"):
        shutil.copytree(run / "sequence.1", run / name)
    for name, cameras in (("sequence.0/step0", slice(1, 2)), ("sequence.1/step1", slice(0))):
        frame = json.loads((path := run / f"{name}.frame_data.json").read_text())
        path.write_text(json.dumps(frame | {"captures": frame["captures"][cameras]}))
    for name in ("sequence.1/step0.camera.png", "sequence.10/step0.camera.png"):
        (run / name).unlink()
    (run / "Sequence.02" / "step0.frame_data.json").write_text("[]")
    (run / "sequence.10" / "step1.frame_data.json").write_text('{"step": ')
    (run / "sequence.1" / "step1.frame_data (1).json").touch()
    return run


@pytest.mark.parametrize("count", [1, 100])
def test_a_run_in_pieces(run, count):
    with distributed_map.using(workers := Workers(), count):
        there = facts(open_source(run, skip_damaged=True))
        with pytest.raises(DataError, match=r"Sequence\.02.step0"):
            open_source(run)
    assert there == facts(open_source(run, skip_damaged=True)) and workers.calls > 6
    assert len(there[3]) == 2


def test_many_runs_go_to_the_workers_whole(run):
    shutil.copytree(run, run.with_name("other"))
    with distributed_map.using(workers := Workers(), 4):
        there = facts(open_source(run.parent, skip_damaged=True))
    assert there == facts(open_source(run.parent, skip_damaged=True)) and workers.calls == 4


@pytest.mark.parametrize(("sources", "workers", "whole"), [(1, 2, False), (8, 4000, False), (1000, 4000, True)])
def test_a_large_cluster_does_not_open_a_farms_runs_in_turn(sources, workers, whole):
    with distributed_map.using(map, workers):
        assert distributed_map.parallelises_across(sources) == whole
