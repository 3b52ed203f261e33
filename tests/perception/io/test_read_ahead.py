"""When a bucket's ranges are fetched, and in how many requests. A stand-in records the requests."""

from concurrent.futures import Future

import pytest

from gtpipe.perception.io.buckets import concurrency
from gtpipe.perception.io.buckets.concurrency import ReadAhead, Span
from gtpipe.perception.io.buckets.listing import Listings

CONTENT = bytes(range(256)) * 1024
SPANS = [Span("a", 200_000, 200_010), Span("a", 0, 10), Span("a", 20, 30)]


class RecordingBucket:
    def __init__(self):
        self.spans = []

    def get(self, key, span):
        self.spans.append(span)
        return memoryview(CONTENT)[slice(*span)], len(CONTENT)


@pytest.fixture
def listings(monkeypatch):
    def start_at_once(request, *arguments):
        future = Future()
        future.set_result(request(*arguments))
        return future

    monkeypatch.setattr(concurrency, "start", start_at_once)
    return Listings(RecordingBucket())


def test_the_first_read_fetches_all_spans_in_order_and_neighbours_together(listings):
    ahead = ReadAhead(listings, SPANS, "rgb")
    assert listings.bucket.spans == []
    for span in [*SPANS, Span("a", 500, 600)]:
        assert ahead.get(span)[0] == CONTENT[span.start : span.end]
    assert listings.bucket.spans == [(200_000, 200_010), (0, 30), (500, 600)]


def test_a_column_is_fetched_at_once_for_as_long_as_it_is_read(listings):
    def requests_before_a_read(group):
        listings.bucket.spans.clear()
        ReadAhead(listings, SPANS, group)
        return len(listings.bucket.spans)

    ReadAhead(listings, SPANS, "rgb").get(SPANS[0])
    assert [requests_before_a_read(group) for group in ("depth", "rgb", "rgb")] == [0, 2, 0]
