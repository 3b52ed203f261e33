"""Cutting a source into shards."""

import pytest

from gtpipe.pipelines.writing.shards import shard_size


@pytest.mark.parametrize("row_bytes", [1, 10**6, 10**8])
def test_a_hundred_million_rows_make_at_most_20_000_shards(row_bytes):
    assert 10**8 / shard_size(10**8, row_bytes) <= 20_000


def test_two_thousand_frames_give_each_of_16_workers_several_shards():
    assert 2000 / shard_size(2000, 640 * 480 * 3) > 3 * 16
