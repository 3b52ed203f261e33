"""Runs on a cluster of two nodes, from bucket to bucket, while workers, drivers and the network fail."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faulty_proxy
import pytest
from outputs import exported
from ray_runs import CAPTURES, STEPS, cli, command, connected
from rows import rows_of
from s3_server import READ_ONLY_KEY

import gtpipe
from gtpipe.errors import ClusterError, DataError, StorageError
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.store.manifest import load_manifest


@pytest.fixture(scope="module")
def long_run_in_bucket(s3, long_run):
    return s3.upload(long_run, f"{s3.new_url()}/solo")


@pytest.fixture(scope="module")
def converted(long_run):
    """The rows of a local run."""
    return rows_of(gtpipe.convert(long_run, long_run.with_name("converted")).destination)


def assert_holds_only_what_it_lists(s3, url, folder):
    listed = {file.name for shard in load_manifest(storage_at(s3.download(url, folder))).shards for file in shard.files}
    assert set(s3.keys(url)) == listed | {"manifest/00000001.json"}


class TestInABucket:
    @pytest.fixture(scope="class")
    @classmethod
    def deaths(cls, cluster, tmp_path_factory):
        """A file made here names a shard, whose next worker is killed "amid" it or just "after" it."""
        folder = tmp_path_factory.mktemp("deaths")

        def install():
            from gtpipe.perception.exporters.common.export_sink import ExportSink
            from gtpipe.perception.store import StoreWriter

            def die_if_told(name):
                with contextlib.suppress(FileNotFoundError):
                    (folder / name).unlink()
                    os.kill(os.getpid(), signal.SIGKILL)

            def mortal(write_shard):
                def write(sink, number, batches, *rest):
                    def halves():
                        for batch in batches:
                            yield batch.slice(0, len(batch) // 2)
                            die_if_told(f"amid-{number}")
                            yield batch.slice(len(batch) // 2, len(batch))

                    record = write_shard(sink, number, halves(), *rest)
                    die_if_told(f"after-{number}")
                    return record

                return write

            for sink in (StoreWriter, ExportSink):
                sink.write_shard = mortal(sink.write_shard)

        with connected(cluster, worker_process_setup_hook=install):
            yield folder

    def test_solo_converted_and_processed_through_a_faulty_proxy(
        self, deaths, cluster, s3, proxy, bucket, long_run, long_run_in_bucket, converted, tmp_path
    ):
        proxy.rule = faulty_proxy.every(23)
        gtpipe.convert(long_run_in_bucket, f"{bucket}/data", ray_address=cluster.address)
        gtpipe.process(f"{bucket}/data", f"{bucket}/small", STEPS, seed=5, ray_address=cluster.address)
        assert len(set(proxy.faults)) == 4
        for name in ("data", "small"):
            assert_holds_only_what_it_lists(s3, f"{bucket}/{name}", tmp_path / name)
        assert rows_of(tmp_path / "data") == converted
        here = gtpipe.process(long_run, tmp_path / "here", STEPS, seed=5, backend="cpu")
        assert rows_of(tmp_path / "small") == rows_of(here.destination)

    def test_the_driver_fetches_no_frame(self, deaths, cluster, s3, proxy, bucket, solo_in_bucket, monkeypatch):
        with faulty_proxy.FaultyProxy(s3.port) as own:
            monkeypatch.setenv("AWS_ENDPOINT_URL", own.endpoint)
            gtpipe.convert(solo_in_bucket, bucket, ray_address=cluster.address)
        drivers, workers = ({request.path.rpartition(".")[2] for request in each.requests} for each in (own, proxy))
        assert {"exr", "arrow", "parquet"} <= workers - drivers
        assert not any("frame_data" in request.path for request in own.requests)
        # Nor does each worker list all the sequences again.
        listings = [each.path for each in proxy.requests if "delimiter" in each.path]
        assert not [each for each in listings if re.search("/solo/(&|$)", each)]

    def test_a_destination_that_only_the_driver_reaches(self, deaths, cluster, proxy, s3, bucket, numbers, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        proxy.rule, started = lambda request: faulty_proxy.DROP, time.monotonic()
        with pytest.raises(ClusterError, match=f"^The Ray worker on .*{bucket}: .* cannot be reached.*`ray start`"):
            gtpipe.convert(numbers, bucket, ray_address=cluster.address)
        assert time.monotonic() - started < 25 and not s3.keys(bucket)

    def test_workers_are_killed(self, deaths, cluster, s3, proxy, bucket, long_run_in_bucket, converted, tmp_path):
        for name in ("amid-1", "after-2"):
            (deaths / name).touch()
        assert gtpipe.convert(long_run_in_bucket, bucket, ray_address=cluster.address).written == CAPTURES
        assert not list(deaths.iterdir())
        assert_holds_only_what_it_lists(s3, bucket, tmp_path)
        assert rows_of(tmp_path) == converted

    @pytest.mark.parametrize(("to", "is_local"), [("arrow", True), ("npz", True), ("npz", False)])
    def test_a_killed_worker_leaves_nothing(self, deaths, to, is_local, cluster, s3, proxy, bucket, numbers, tmp_path):
        (deaths / "amid-1").touch()
        there = tmp_path / "place" / "there"
        gtpipe.convert(numbers, there if is_local else bucket, to=to, ray_address=cluster.address)
        assert not list(deaths.iterdir())
        here = gtpipe.convert(numbers, tmp_path / "here", to=to).destination
        assert len(exported(there if is_local else s3.download(bucket, there))) == len(exported(here))
        assert rows_of(there) == rows_of(here) and list(there.parent.iterdir()) == [there]


def test_a_worker_whose_credentials_may_only_read_is_named(cluster, proxy, bucket, numbers):
    with (
        connected(cluster, env_vars={"AWS_ACCESS_KEY_ID": READ_ONLY_KEY}),
        pytest.raises(StorageError, match=r"^The Ray worker on \S+: Cannot write .* refused the credentials"),
    ):
        gtpipe.convert(numbers, bucket, ray_address=cluster.address, progress=lambda *_: pytest.fail("work began"))


def test_the_driver_is_killed_and_run_again(cluster, s3, proxy, bucket, long_run_in_bucket, converted, tmp_path):
    arguments, notes = ["convert", long_run_in_bucket, bucket, "--ray-address", cluster.address], set()

    def kill_at_the_third_note(request):
        notes.update(re.findall(r"unfinished-\d+\.gtpipe", request.path) * (request.method == "PUT"))
        if len(notes) == 3 and driver.poll() is None:
            driver.kill()
            return faulty_proxy.DROP
        return None

    proxy.rule = kill_at_the_third_note
    with subprocess.Popen(command(*arguments)) as driver:
        assert driver.wait(120) == -signal.SIGKILL
    with pytest.raises(DataError, match="never finished"):
        gtpipe.open(bucket)
    again = cli(*arguments)
    assert again.returncode == 0 and "Resumed: 64 captures" in again.stderr, again.stderr
    assert_holds_only_what_it_lists(s3, bucket, tmp_path)
    assert rows_of(tmp_path) == converted


def test_of_two_drivers_racing_one_commits(cluster, s3, proxy, bucket, solo_in_bucket, sample, tmp_path):
    both = threading.Barrier(2)

    def commit_together(request):
        if request.is_commit:
            both.wait(60)

    proxy.rule = commit_together
    layouts = "packed", "plain"
    with ThreadPoolExecutor() as pool:
        arguments = "convert", solo_in_bucket, bucket, "--ray-address", cluster.address, "--layout"
        ended = list(pool.map(lambda layout: cli(*arguments, layout), layouts))
    statuses = [each.returncode for each in ended]
    assert sorted(statuses) == [0, 2] and not both.broken
    assert "Another run finished writing" in ended[statuses.index(2)].stderr
    assert_holds_only_what_it_lists(s3, bucket, tmp_path)
    assert load_manifest(storage_at(tmp_path)).layout.value == layouts[statuses.index(0)]
    assert rows_of(tmp_path) == rows_of(sample)
