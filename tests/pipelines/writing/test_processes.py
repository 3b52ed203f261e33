"""Worker processes: which jobs get them, that the result is the same, and that no fault leaves one behind."""

import contextlib
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import types
import warnings

import numpy as np
import psutil
import pytest
from pausing import pausing_after
from rows import rows_of

import gtpipe
from gtpipe import _jit
from gtpipe.errors import DataError, GtpipeWarning, WorkerError
from gtpipe.perception.exporters.common.exporter import Exporter, Piece
from gtpipe.perception.model.distributed_map import distributed_map
from gtpipe.pipelines.runtime import processes
from gtpipe.pipelines.runtime.pickling import pickled
from gtpipe.pipelines.runtime.processes import ProcessPool
from gtpipe.pipelines.steps.custom.function import _holds_libraries
from gtpipe.pipelines.writing.shards import Tracker

ROWS = 390  # twelve shards

PAUSING = pausing_after(shards=8)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and limits")


@pytest.fixture
def started(monkeypatch):
    """The number of workers of each pool that was started."""
    counts, spawn = [], ProcessPool._spawn
    monkeypatch.setattr(ProcessPool, "_spawn", lambda pool, count: (spawn(pool, count), counts.append(count)))
    yield counts
    assert not multiprocessing.active_children()


@pytest.fixture
def on_processes(started, monkeypatch):
    """Makes every job count as large."""
    monkeypatch.setattr(processes, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(processes, "_LEAST_WORK", 0)
    yield
    assert started


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 99, (ROWS, 8, 8), "i4"))
    return tmp_path / "x.npy"


@contextlib.contextmanager
def paused(source, dst, *options):
    """Gives a command that is in the middle of its job, and afterwards checks that all its processes have ended."""
    (script := source.with_name("script.py")).write_text(PAUSING)
    command = [sys.executable, script, "convert", source, dst, "--workers", "2", *options]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "paused\n"
        assert sum("LokyProcess" in " ".join(each.cmdline()) for each in psutil.Process(process.pid).children()) == 2
        yield process
        process.communicate(timeout=20)  # each of them holds the pipes open


def contents(folder):
    """A result's files, without the random part of a shard's name."""
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {re.sub(r"-[0-9a-f]{16}", "", name): files[name] for name in files if not name.startswith("manifest")}


@pytest.mark.slow
def test_partners_and_photos_come_from_all_shards_on_processes_too(on_processes, tmp_path):
    rows = ({"rgb": np.full((4, 4, 3), at, np.uint8), "mask": np.eye(4, dtype="i4")} for at in range(100))
    data = gtpipe.write(tmp_path / "data", rows, kinds={"rgb": "rgb", "mask": "semantic"}).destination
    steps = [
        {"use": "background", "source": data},
        {"use": "mosaic", "width": 8, "height": 8, "scale": 0.5, "center": 0.5},
    ]
    here, there = (gtpipe.process(data, tmp_path / str(count), steps, backend="cpu", workers=count) for count in (1, 2))
    assert rows_of(there.destination) == rows_of(here.destination) and not there.notes
    assert max(row["rgb"].numpy()[7, 7, 0] for row in gtpipe.open(there.destination)[:25]) > 50


def test_a_small_job_starts_no_process(source, sample, tmp_path, started):
    gtpipe.convert(source, tmp_path / "tensors", workers=4)
    gtpipe.convert(sample, tmp_path / "run", workers=4)
    gtpipe.validate(sample, workers=4)
    assert not started


@pytest.mark.parametrize("to", ["arrow", "solo"])
def test_a_run_is_scanned_and_written_as_on_one_thread(sample, tmp_path, to, started, monkeypatch):
    monkeypatch.setattr(processes, "_FEWEST_FRAMES_IN_A_PASS", 1)
    monkeypatch.setattr("gtpipe.perception.readers.solo.scan._FRAMES_AT_ONCE", 1)
    monkeypatch.setattr("gtpipe.pipelines.writing.shards.shard_size", lambda *_: 3)
    here = gtpipe.convert(sample, tmp_path / "here", to=to, workers=1)
    told = []
    there = gtpipe.convert(sample, tmp_path / "there", to=to, workers=2, progress=lambda *now: told.append(now))
    assert started == [2] and told[-1] == ("Writing", here.read, here.read)
    assert (there.notes, there.warnings, there.splits) == (here.notes, here.warnings, here.splits)
    assert contents(there.destination) == contents(here.destination)


def test_the_size_of_a_batch_leaves_no_trace_in_a_dataset(sample, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("gtpipe.pipelines.backends.cpu.bytes_in_flight", lambda workers: 1)
    assert contents(gtpipe.convert(sample, tmp_path / "out").destination) == contents(stored)


def test_validate_and_report_find_the_same_as_on_one_thread(sample, feed, tmp_path, on_processes, monkeypatch):
    monkeypatch.setattr("gtpipe.pipelines.inspect.validation.rows._ROWS_A_TASK", 1)
    run = shutil.copytree(sample, tmp_path / "run")
    shutil.copy(run / "sequence.0" / "step1.camera.png", run / "sequence.0" / "step0.camera.png")
    assert "shared_image" in {each.check for each in gtpipe.validate(run, workers=1).findings}
    here, there = (gtpipe.report(run, tmp_path / f"{workers}.html", feed, workers=workers) for workers in (1, 2))
    assert here.read_bytes() == there.read_bytes()


def test_processes_that_write_one_name_must_agree_on_its_bytes(source, dst, on_processes, monkeypatch):
    def writing(content_of):
        class OneName(Exporter):
            def export(self, capture):
                return Piece({"shared.txt": content_of(capture["sequence"])}, None)

            def finish(self, records):
                return ()

        monkeypatch.setattr("gtpipe.pipelines.writing.output.exporter_named", lambda name: OneName)
        return gtpipe.convert(source, dst, to="npz", workers=2, overwrite=True)

    assert (writing(lambda row: b"same").destination / "shared.txt").read_bytes() == b"same"
    with pytest.raises(DataError, match="Two different files"):
        writing(lambda row: b"same" if row < 33 else b"other")


def test_a_lambda_is_a_step(source, dst, on_processes):
    result = gtpipe.process(source, dst, [{"use": lambda ops, x: ops.neg(x), "input": "x"}], backend="cpu", workers=2)
    assert not result.notes
    assert np.array_equal([row["x"] for row in gtpipe.open(dst)], -np.load(source))


OWN_MODULE = """
import threading
GAIN = 1
class Settings:
    offset = 0
def scaled(x):
    return x * GAIN + Settings.offset
def traced(ops, x):
    return scaled(x)
def failing(x):
    raise ValueError("no")
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """A module of the user's, which a worker could import too."""
    (tmp_path / "own_steps.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_steps")
    del sys.modules["own_steps"]


@pytest.mark.parametrize("use", ["a NumPy function", "a traced function", "the module"])
def test_a_step_sees_what_the_program_has_set_in_its_module(source, dst, use, own_module, on_processes):
    def through_the_module(x):
        own_module.GAIN = 5
        return own_module.scaled(x)

    own_module.Settings.offset = 2
    if use == "the module":
        step = {"use": through_the_module, "numpy": True}
    else:
        own_module.GAIN, own_module.unused = 5, threading.Lock()
        step = {"use": own_module.traced} if use == "a traced function" else {"use": own_module.scaled, "numpy": True}
    assert not gtpipe.process(source, dst, [{**step, "input": "x"}], backend="cpu", workers=2).notes
    assert np.array_equal([row["x"] for row in gtpipe.open(dst)], np.load(source) * 5 + 2)


def test_the_error_of_a_step_names_its_file(source, dst, own_module, on_processes):
    steps = [{"use": own_module.failing, "numpy": True, "input": "x"}]
    with pytest.raises(DataError, match=r"own_steps\.py, line 11"):
        gtpipe.process(source, dst, steps, backend="cpu", workers=2)


def test_installed_packages_are_imported_and_not_copied(own_module, tmp_path):
    assert b"GAIN" in pickled(own_module.scaled)
    (tmp_path / "own_steps-1.0.dist-info").mkdir()
    _holds_libraries.cache_clear()
    assert b"GAIN" not in pickled(own_module.scaled)


class ReopensAMissingFile:
    def __reduce__(self):
        return open, ("missing",)


@pytest.mark.parametrize("obstacle", ["a lock", "a module that only this process has", "a missing file"])
def test_a_step_that_cannot_be_sent_runs_on_threads(source, dst, obstacle, on_processes, monkeypatch):
    held = threading.Lock() if obstacle == "a lock" else types.ModuleType("made_up")
    if obstacle == "a missing file":
        held = ReopensAMissingFile()
    monkeypatch.setitem(sys.modules, "made_up", held)
    steps = [{"use": lambda ops, x: held and ops.neg(x), "input": "x"}]
    assert "Ran on threads" in gtpipe.process(source, dst, steps, backend="cpu", workers=2).notes[0]
    assert np.array_equal([row["x"] for row in gtpipe.open(dst)], -np.load(source))


@pytest.mark.parametrize("held", [threading.Lock(), ReopensAMissingFile()])
def test_a_scan_that_cannot_be_sent_runs_here(held, started):
    pool = ProcessPool(2)
    with pool.lent():
        assert pool.start()
        assert list(distributed_map(lambda item: held and -item, iter(range(20)))) == list(range(0, -20, -1))


def test_a_daemon_process_which_may_have_no_children_uses_threads(source, dst, started, monkeypatch):
    monkeypatch.setattr(processes, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(processes, "_LEAST_WORK", 0)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert gtpipe.convert(source, dst, workers=2).written == ROWS and not started


def test_the_first_damaged_capture_is_the_error(tmp_path, dst, on_processes):
    (tmp_path / "files").mkdir()
    for row in range(100):
        np.savez(tmp_path / "files" / f"{row}.npz", x=np.full((1, 1), row + 0.1 * (row in (31, 32))))
    with pytest.raises(DataError, match=r"sequence 31\b"):
        gtpipe.convert(tmp_path / "files", dst, kinds={"x": "depth"}, workers=2)
    assert not list(dst.parent.iterdir())


def test_warnings_progress_and_compiling_reach_this_process(started):
    def work(item):
        warnings.warn("flawed", GtpipeWarning, stacklevel=1)
        processes.report_progress(item)
        _jit.announce(1)
        return -item

    pool, done, compiling = ProcessPool(2), [], []
    with _jit.watching(compiling.append), pool.lent(), pytest.warns(GtpipeWarning) as caught:
        assert pool.start()
        assert list(pool.map(work, range(20), done.append)) == [-item for item in range(20)]
    assert len(caught) == 1 and sorted(done) == list(range(20)) and compiling == [1] * 20 + [-20]


@posix_only
def test_a_worker_that_dies_while_it_sends_a_result_is_an_error_too(started):
    def die_in_the_middle(item):
        from multiprocessing.connection import Connection

        def send_half(connection, content):
            send(connection, content[: len(content) // 2] if len(content) > 100 else content)
            if len(content) > 100:
                os._exit(1)

        send, Connection._send = Connection._send, send_half
        return bytes(1 << 20)

    pool = ProcessPool(2)
    with pool.lent(), pytest.raises(WorkerError):
        assert pool.start()
        list(pool.map(die_in_the_middle, [0]))


def test_a_killed_worker_is_a_clear_error_and_the_same_call_resumes(source, dst, on_processes):
    add_shard = Tracker.add_shard

    def killing(tracker, record):
        add_shard(tracker, record)
        if record.number == 0:
            psutil.Process(multiprocessing.active_children()[0].pid).kill()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(WorkerError, match="killed or crashed"):
        patch.setattr(Tracker, "add_shard", killing)
        gtpipe.convert(source, dst, workers=2)
    assert gtpipe.convert(source, dst, workers=1).resumed
    assert rows_of(dst) == rows_of(source)


@posix_only
@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_a_second_writer_is_refused_and_a_kill_leaves_the_old_result_and_no_process(source, dst, to):
    old = rows_of(gtpipe.write(dst, [{"old": 1}], to=to).destination)
    with paused(source, dst, "--to", to, "--overwrite") as process:
        with pytest.raises(gtpipe.DestinationExistsError, match="Another run is writing"):
            gtpipe.convert(source, dst, to=to, overwrite=True)
        process.kill()
    assert rows_of(dst) == old
    assert gtpipe.convert(source, dst, to=to, overwrite=True).resumed == 8 * 33
    assert rows_of(dst) == rows_of(source) and list(dst.parent.iterdir()) == [dst]


@posix_only
def test_ctrl_c_reaches_every_process_and_prints_one_line(source, dst, on_processes, monkeypatch):
    with paused(source, dst, "--to", "npz") as process:
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("error: Interrupted.\n", 130)
    monkeypatch.setattr(processes, "_FEWEST_FRAMES_IN_A_PASS", 1)  # so the workers check the finished shards too
    assert gtpipe.convert(source, dst, to="npz", workers=2).resumed == 8 * 33
    assert rows_of(dst) == rows_of(source)


@posix_only
@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_a_full_disk(tmp_path, dst, to, on_processes):
    resource = pytest.importorskip("resource")
    (source := tmp_path / "files").mkdir()
    for row in range(100):
        np.savez(source / f"{row}.npz", x=np.random.default_rng(row).random((1, 100_000 if row == 70 else 1), "f4"))
    old, limits = rows_of(gtpipe.write(dst, [{"old": 1}]).destination), resource.getrlimit(resource.RLIMIT_FSIZE)
    spawn = ProcessPool._spawn

    def with_little_room(pool, count):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # the workers inherit it
        try:
            spawn(pool, count)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    options = {"to": to, "overwrite": True, **({"layout": "plain"} if to == "arrow" else {})}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(gtpipe.StorageError, match="File too large"):
        patch.setattr(ProcessPool, "_spawn", with_little_room)
        gtpipe.convert(source, dst, workers=2, **options)
    assert rows_of(dst) == old
    assert gtpipe.convert(source, dst, workers=1, **options).resumed == 64
    assert rows_of(dst) == rows_of(source)
