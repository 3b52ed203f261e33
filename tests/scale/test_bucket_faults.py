"""Buckets that fail, runs that die, and writers that race."""

import gc
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulty_proxy import BUSY, CUT, DROP, LOSE, THROTTLE, every
from outputs import exported
from rows import rows_of
from s3_server import ACCESS_KEY, READ_ONLY_KEY, SECRET

import gtpipe
from gtpipe.errors import DataError, DestinationExistsError, StorageError
from gtpipe.perception.io.buckets import bucket as bucket_module
from gtpipe.pipelines.writing import shards

ROWS, SHARDS = 8, 4
both_sinks = pytest.mark.parametrize("to", ["arrow", "npz"])


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(shards, "shard_size", lambda *_: ROWS // SHARDS)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """Two small datasets of several shards."""
    return [
        gtpipe.write(
            tmp_path_factory.mktemp("numbers") / "n", ({"n": np.int32([n, k])} for n in range(ROWS))
        ).destination
        for k in range(2)
    ]


@pytest.fixture
def check(s3, bucket, tmp_path):
    """That the bucket holds what a local run makes of a source, and nothing more."""

    def check(source, to):
        local = gtpipe.convert(source, tmp_path / "local", to=to).destination
        copy = s3.download(bucket, tmp_path / "copy")
        assert rows_of(copy) == rows_of(local)
        assert len(exported(copy)) == len(exported(local))

    return check


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bucket_module, "_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(bucket_module, "_RETRY_SECONDS_AT_FIRST", 0.2)


def is_note(request):
    return request.method == "PUT" and "/unfinished-0" in request.path


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def killed(proxy, is_counted, count, *arguments):
    """Run `convert`, and kill it in place of answering its `count`-th such request."""
    process, seen = None, []

    def rule(request):
        if is_counted(request):
            seen.append(request)
        if len(seen) >= count:
            process.kill()
            return DROP

    proxy.rule = rule
    code = f"from gtpipe import cli; import {shards.__name__} as s; s.shard_size = lambda *_: {ROWS // SHARDS}"
    process = subprocess.Popen([sys.executable, "-c", f"{code}; cli.main()", "convert", *map(str, arguments)])
    assert process.wait(60) < 0
    proxy.reset()


def test_a_connection_that_keeps_failing(solo_in_bucket, stored, bucket, proxy):
    proxy.rule = every(5)
    gtpipe.convert(solo_in_bucket, bucket)
    assert rows_of(bucket) == rows_of(stored)
    assert set(proxy.faults) == {BUSY, CUT, DROP, LOSE}


@pytest.mark.parametrize("fault", [BUSY, THROTTLE, CUT, DROP, LOSE])
def test_every_kind_of_request_is_tried_again(numbers, bucket, proxy, check, fault):
    kinds = set()

    def fail_the_first_of_each_kind(request):
        query = request.path.partition("?")[2]
        kind = request.method, request.is_commit, is_copy(request), "delimiter" in query, "list-type" in query
        if kind not in kinds:
            kinds.add(kind)
            return fault

    proxy.rule = fail_the_first_of_each_kind
    gtpipe.convert(numbers[0], bucket, to="npz")
    assert {kind[0] for kind in kinds} == {"GET", "HEAD", "PUT", "POST"}
    check(numbers[0], "npz")


def test_an_export_and_an_upload_in_parts_over_it(s3, numbers, bucket, proxy, check):
    proxy.rule = every(7)
    gtpipe.convert(numbers[0], bucket, to="npz")
    check(numbers[0], "npz")
    values, proxy.rule = np.random.default_rng(0).integers(0, 256, 20 << 20, np.uint8), every(3)
    assert np.array_equal(gtpipe.open(gtpipe.write(s3.new_url(), [{"t": values}]).destination)[0]["t"].numpy(), values)


@both_sinks
@pytest.mark.parametrize("fault", [LOSE, DROP])
def test_a_commit_without_an_answer_is_read_back(numbers, bucket, proxy, check, to, fault):
    proxy.rule = lambda request: fault if request.is_commit and not proxy.faults else None
    gtpipe.convert(numbers[0], bucket, to=to)
    assert sum(request.is_commit for request in proxy.requests) == 2
    check(numbers[0], to)


def test_a_rivals_commit_is_not_taken_for_ones_own(numbers, bucket, proxy, check):
    rival = []

    def rule(request):
        if request.is_commit and not rival:
            rival.append(numbers[1])
            gtpipe.convert(numbers[1], bucket)
            return LOSE

    proxy.rule = rule
    with pytest.raises(DestinationExistsError, match="Another run finished"):
        gtpipe.convert(numbers[0], bucket)
    check(numbers[1], "arrow")


def test_a_commit_that_cannot_be_read_back_keeps_its_files(bucket, proxy, impatient):
    proxy.rule = lambda request: LOSE if request.is_commit or (proxy.faults and request.method == "HEAD") else None
    with pytest.raises(StorageError, match="not known whether the commit arrived"):
        gtpipe.write(bucket, [{"n": np.int32([5])}])
    proxy.reset()
    assert gtpipe.open(bucket)[0]["n"].numpy() == 5


@both_sinks
@pytest.mark.parametrize("other", [0, 1], ids=["one job", "two jobs"])
def test_of_two_writers_that_commit_at_once_one_does(numbers, bucket, proxy, check, to, other):
    together, arrived = threading.Barrier(2, timeout=30), threading.Event()

    def rule(request):
        if request.is_commit:
            arrived.set()
            together.wait()

    proxy.rule = rule
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(gtpipe.convert, numbers[0], bucket, to=to)]
        assert arrived.wait(30)  # so that a second writer of the same job takes over the first one's shards
        runs.append(pool.submit(gtpipe.convert, numbers[other], bucket, to=to))
    errors = [run.exception() for run in runs]
    assert {type(error) for error in errors} == {type(None), DestinationExistsError}
    check(numbers[other * errors.index(None)], to)


@both_sinks
def test_a_loser_leaves_the_shards_that_the_winner_took_from_it(numbers, bucket, check, to):
    winners = []

    def overtake(doing, done, total):
        if done == total and not winners:
            winners.append(gtpipe.convert(numbers[0], bucket, to=to))

    with pytest.raises(DestinationExistsError, match="Another run finished"):
        gtpipe.convert(numbers[0], bucket, to=to, workers=1, progress=overtake)
    assert 0 < winners[0].resumed < ROWS
    check(numbers[0], to)


def test_a_writer_that_fails_leaves_the_shards_that_another_is_using(numbers, bucket, proxy, check):
    at_commit, may_commit = threading.Event(), threading.Event()

    def hold(request):
        if request.is_commit:
            at_commit.set()
            may_commit.wait(30)

    proxy.rule = hold
    with ThreadPoolExecutor(1) as pool:
        others = []

        def fail(doing, done, total):
            if done == total:
                others.append(pool.submit(gtpipe.convert, numbers[0], bucket))
                assert at_commit.wait(30)
                raise DataError("Bad data.")

        with pytest.raises(DataError, match="Bad data"):
            gtpipe.convert(numbers[0], bucket, progress=fail)
        may_commit.set()
    assert others[0].result().resumed
    check(numbers[0], "arrow")


@both_sinks
def test_bad_data_leaves_what_was_there(s3, numbers, bucket, to):
    def fail(doing, done, total):
        if done == total:
            raise DataError("Bad data.")

    for _ in "empty", "full":
        before = s3.keys(bucket)
        with pytest.raises(DataError, match="Bad data"):
            gtpipe.convert(numbers[0], bucket, to=to, overwrite=True, progress=fail)
        assert s3.keys(bucket) == before
        gtpipe.write(bucket, [{"n": 1}], to=to, overwrite=True)


@both_sinks
def test_a_killed_run_is_resumed_and_its_other_files_are_removed(s3, numbers, bucket, proxy, check, to):
    killed(proxy, is_note, SHARDS, numbers[0], bucket, "--to", to)
    with pytest.raises(DataError, match="never finished"):
        gtpipe.open(bucket)
    assert 0 < gtpipe.convert(numbers[0], bucket, to=to).resumed < ROWS
    assert not [each for each in proxy.requests if each.method == "GET" and each.path.endswith((".arrow", ".npz"))]
    check(numbers[0], to)


@both_sinks
def test_an_outage_keeps_the_old_result_and_the_finished_shards(numbers, bucket, proxy, check, impatient, to):
    old = rows_of(gtpipe.write(bucket, [{"n": 1}], to=to).destination)
    proxy.rule = lambda request: BUSY if request.is_commit else None
    with pytest.raises(StorageError, match="answered 503"):
        gtpipe.convert(numbers[0], bucket, to=to, overwrite=True)
    proxy.reset()
    assert rows_of(bucket) == old
    assert gtpipe.convert(numbers[0], bucket, to=to, overwrite=True).resumed == ROWS
    check(numbers[0], to)


@pytest.mark.parametrize("other", [0, 1], ids=["finished", "replaced"])
def test_an_export_that_was_stopped_while_it_was_put_in_place(numbers, bucket, proxy, check, impatient, other):
    gtpipe.write(bucket, [{"n": 1}])
    proxy.rule = lambda request: BUSY if is_copy(request) and sum(map(is_copy, proxy.requests)) > 4 else None
    with pytest.raises(StorageError, match="answered 503"):
        gtpipe.convert(numbers[0], bucket, to="npz", overwrite=True)
    proxy.reset()
    with pytest.raises(DataError, match="still being put in place"):
        gtpipe.open(bucket)
    with pytest.raises(DestinationExistsError, match="another export"):
        gtpipe.convert(numbers[1], bucket, to="npz")
    assert gtpipe.convert(numbers[other], bucket, to="npz", overwrite=bool(other)).resumed == (0 if other else ROWS)
    check(numbers[other], "npz")


def test_an_export_whose_old_files_cannot_be_removed_is_not_called_done(numbers, bucket, proxy, impatient):
    gtpipe.convert(numbers[0], bucket, to="npz")
    proxy.rule = lambda request: DROP if "?delete" in request.path else None
    with pytest.raises(StorageError, match="Cannot write"):
        gtpipe.write(bucket, [{"n": 1}], to="npz", overwrite=True)


def test_a_copy_in_another_process_outlasts_a_busy_start(numbers, bucket, proxy, monkeypatch):
    monkeypatch.setattr(bucket_module, "_RETRY_SECONDS_AT_FIRST", 0)
    sent = pickle.dumps(gtpipe.open(gtpipe.convert(numbers[0], bucket).destination))
    gc.collect()
    proxy.reset()
    proxy.rule = lambda request: BUSY if len(proxy.requests) < 4 else None
    assert pickle.loads(sent)[3]["n"].numpy().tolist() == [3, 0]


def test_an_outage_is_not_taken_for_damage(solo_in_bucket, bucket, proxy, impatient):
    proxy.rule = lambda request: BUSY if request.path.endswith(".exr") else None
    with pytest.raises(StorageError, match="answered 503"):
        gtpipe.convert(solo_in_bucket, bucket, on_error="skip")
    with pytest.raises(StorageError, match="answered 503"):
        gtpipe.validate(solo_in_bucket)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", f"http://me:{SECRET}@127.0.0.1:{{port}}", r": 127\.0\.0\.1:\d+ cannot be reached"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}", "AWS_ENDPOINT_URL must be an address that starts with"),
        ("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong", r"refused the credentials \(403 SignatureDoesNotMatch\)"),
        ("AWS_ACCESS_KEY_ID", f"{ACCESS_KEY}-wrong", r"refused the credentials \(403 InvalidAccessKeyId\)"),
        ("AWS_ACCESS_KEY_ID", f"{ACCESS_KEY}\r", "AWS_ACCESS_KEY_ID holds a space, a line end"),
        ("AWS_SECRET_ACCESS_KEY", None, "incomplete or wrong. Check AWS_ACCESS_KEY_ID and AWS_SECRET"),
    ],
)
def test_wrong_settings_are_named_and_no_credentials_are(
    numbers, bucket, monkeypatch, impatient, capfd, variable, value, message
):
    monkeypatch.delenv(variable)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if value:
            monkeypatch.setenv(variable, value.format(port=closed.getsockname()[1]))
        for attempt in lambda: gtpipe.open(bucket), lambda: gtpipe.convert(numbers[0], bucket):
            with pytest.raises(StorageError, match=message) as raised:
                attempt()
            shown = "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])
            assert SECRET not in shown and ACCESS_KEY not in shown


def test_credentials_that_may_only_read(numbers, solo_in_bucket, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READ_ONLY_KEY)
    assert len(gtpipe.open(solo_in_bucket))
    with pytest.raises(StorageError, match=r"Cannot write .* refused the credentials \(403 AccessDenied\)"):
        gtpipe.convert(solo_in_bucket, bucket, progress=lambda *_: pytest.fail("the scan began"))
    assert gtpipe.process(numbers[0], bucket, None, backend="cpu", dry_run=True).plan


def test_a_missing_bucket(s3, numbers):
    for attempt in lambda: gtpipe.open("s3://absent/x"), lambda: gtpipe.convert(numbers[0], "s3://absent/x"):
        with pytest.raises(StorageError, match="has no bucket 'absent'"):
            attempt()


def test_no_credentials_are_stored_or_pickled(s3, solo_in_bucket, bucket):
    gtpipe.convert(solo_in_bucket, bucket)
    kept = [pickle.dumps(gtpipe.open(src)) for src in (solo_in_bucket, bucket)]
    kept.append(s3.get(f"{bucket}/manifest/00000001.json"))
    assert not [text for text in (SECRET, ACCESS_KEY, s3.endpoint) for each in kept if text.encode() in each]
