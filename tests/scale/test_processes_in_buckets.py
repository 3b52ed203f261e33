"""Worker processes that read from a bucket and write to one."""

import pytest
from rows import rows_of

import gtpipe
from gtpipe.pipelines.runtime import processes


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_workers_scan_and_write_in_a_bucket(solo_in_bucket, sample, bucket, tmp_path, to, monkeypatch):
    expected = rows_of(gtpipe.convert(sample, tmp_path / "out", to=to).destination)
    monkeypatch.setattr(processes, "_FEWEST_FRAMES_IN_A_PASS", 1)
    monkeypatch.setattr("gtpipe.perception.readers.solo.scan._FRAMES_AT_ONCE", 1)
    monkeypatch.setattr("gtpipe.pipelines.writing.shards.shard_size", lambda *_: 3)
    monkeypatch.delattr("gtpipe.pipelines.writing.shards.ShardWriter.write")  # which threads would call
    gtpipe.convert(solo_in_bucket, bucket, to=to, workers=2)
    assert rows_of(bucket) == expected
