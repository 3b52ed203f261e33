"""Selections and appends in a bucket and on Ray."""

import pytest
from ray_runs import connected
from rows import rows_of
from small_runs import write_solo

import gtpipe
from gtpipe.errors import DestinationExistsError


@pytest.fixture
def runs(tmp_path):
    return [write_solo(tmp_path / name, ["boxes", "count"], seed=seed) for seed, name in enumerate("mab")]


def test_appending_in_a_bucket(runs, bucket):
    gtpipe.convert(runs[0], bucket)
    reader = gtpipe.open(bucket)
    assert gtpipe.convert(runs, bucket, append=True).written == 6
    assert rows_of(bucket) == rows_of(runs) and rows_of(reader) == rows_of(runs[0])
    assert rows_of(gtpipe.open(bucket).where("count_cone = 1 AND sequence = 2")) == rows_of(runs)[2::3]
    assert gtpipe.convert(runs, bucket, append=True).written == 0 and gtpipe.validate(bucket).ok


def test_the_loser_of_a_race_in_a_bucket_is_told_and_adds_its_run_next_time(runs, bucket):
    gtpipe.convert(runs[0], bucket)
    others = [runs[2]]

    def meanwhile(doing, done, total):
        if doing == "Writing" and done == total and others:
            gtpipe.convert(others.pop(), bucket, append=True)

    with pytest.raises(DestinationExistsError, match="Run the same command again"):
        gtpipe.convert(runs[1], bucket, append=True, progress=meanwhile, workers=1)
    assert rows_of(bucket) == rows_of([runs[0], runs[2]]) and gtpipe.validate(bucket).ok
    gtpipe.convert(runs[1], bucket, append=True)
    assert rows_of(bucket) == rows_of(runs)


def test_a_selection_is_appended_on_ray(runs, cluster, tmp_path):
    data = gtpipe.convert(runs[0], tmp_path / "data").destination
    with connected(cluster) as address:
        gtpipe.convert(runs[1], data, append=True, where="count_cone = 1 AND sequence > 0", ray_address=address)
    assert rows_of(data) == rows_of([runs[0], gtpipe.open(runs[1])[1:]])
