"""Runs that are killed, interrupted, short of disk, or in each other's way."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from rows import rows_of

import gtpipe
from gtpipe.errors import ArgumentError, DestinationExistsError, GtpipeError, StorageError
from gtpipe.perception.io.storage import NewFile, writing

ROWS = 130  # five shards

# Runs the command, and signals itself just before its Nth change to the file system.
SIGNALLED = """
import itertools, os, sys
from gtpipe.cli import main
number, moment, folder = int(sys.argv.pop(1)), sys.argv.pop(1), sys.argv.pop(1)
counts = itertools.count(1)
def hook(event, arguments):
    is_change = event in ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir")
    if (is_change or (event == "open" and arguments[2] & os.O_CREAT)) and str(arguments[0]).startswith(folder):
        name, _, count = moment.rpartition(":")
        if name in f"{event} {arguments[0]}" and next(counts) == int(count):
            os.kill(os.getpid(), number)
sys.addaudithook(hook)
main()
"""

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture(params=["arrow", "npz"])
def to(request):
    return request.param


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 99, (ROWS, 8, 8), "i4"))
    return tmp_path / "x.npy"


def signalled(number, moment, source, dst, *options):
    command = [sys.executable, "-c", SIGNALLED, int(number), moment, dst.parent, "convert", source, dst, *options]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def rows_or_none(path):
    try:
        return rows_of(path)
    except GtpipeError:
        return None


def interrupt(source, dst, pipeline=None, **options):
    def progress(doing, done, total):
        if doing == "Writing" and done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gtpipe.process(source, dst, pipeline, backend="cpu", progress=progress, workers=1, **options)


def assert_tidy(dst):
    assert list(dst.parent.iterdir()) == [dst] and not list(dst.glob("unfinished*"))


@posix_only
@pytest.mark.parametrize("has_old", [False, True])
def test_a_kill_leaves_the_old_dataset_or_none_and_the_same_command_resumes(source, dst, to, has_old):
    new, seeded = rows_of(source), random.Random(f"{to}{has_old}")
    commit = ["os.link:1", "os.remove:2"] if to == "arrow" else ["os.rename:1", "os.rename:2"][: 1 + has_old]
    resumed = []
    for moment in (*map(str, seeded.sample(range(1, 30 if to == "arrow" else ROWS), 3)), *commit):
        shutil.rmtree(dst, ignore_errors=True)
        old = rows_of(gtpipe.write(dst, [{"old": 1}], to=to).destination) if has_old else None
        assert signalled(signal.SIGKILL, moment, source, dst, "--to", to, "--overwrite").returncode == -signal.SIGKILL
        left = rows_or_none(dst)
        assert left in (old, new) or (left is None and moment == "os.rename:2")
        resumed.append(gtpipe.convert(source, dst, to=to, overwrite=has_old or left == new).resumed)
        assert rows_of(dst) == new
        assert_tidy(dst)
    assert resumed[3] == ROWS


@posix_only
def test_a_solo_export_of_a_solo_run_resumes(sample, dst, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run", ignore=shutil.ignore_patterns("*.exr", "*.json"))
    for frame in sample.glob("*/*.json"):
        for step in range(int(frame.name[4]), 10, 2):
            shutil.copy(frame, run / frame.parent.name / f"step{step}.frame_data.json")
    assert signalled(signal.SIGKILL, "step3.frame_data:1", run, dst, "--to", "solo").returncode == -signal.SIGKILL
    assert not dst.exists()
    with pytest.warns(gtpipe.GtpipeWarning):
        assert gtpipe.convert(run, dst, to="solo").resumed == 40
        gtpipe.convert(run, tmp_path / "whole", to="solo")
    files = [
        {p.relative_to(top): p.read_bytes() for p in top.rglob("*") if p.is_file()} for top in (dst, tmp_path / "whole")
    ]
    assert files[0] == files[1]


@posix_only
def test_ctrl_c(source, dst, to):
    result = signalled(signal.SIGINT, "unfinished-:3", source, dst, "--to", to)
    assert (result.returncode, result.stderr) == (130, "error: Interrupted.\n")
    assert rows_or_none(dst) is None
    assert gtpipe.convert(source, dst, to=to).resumed >= 64
    assert rows_of(dst) == rows_of(source)


def test_a_full_disk(source, dst, to, monkeypatch):
    old, write, journal = rows_of(gtpipe.write(dst, [{"old": 1}]).destination), NewFile.write, set()

    def write_until_full(file, content):
        if file.name.startswith("unfinished-"):
            journal.add(file.name)
        with writing(file.name):
            if len(journal) > 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, content)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(NewFile, "write", write_until_full)
        gtpipe.convert(source, dst, to=to, overwrite=True)
    assert rows_of(dst) == old
    assert gtpipe.convert(source, dst, to=to, overwrite=True).resumed > 0
    assert rows_of(dst) == rows_of(source)
    assert_tidy(dst)


@pytest.mark.parametrize("change", ["nothing", "source", "pipeline", "option", "kinds", "function"])
def test_only_the_same_job_resumes(source, dst, change):
    steps = [{"use": (lambda ops, x: ops.neg(x)) if change == "function" else "ops.neg", "input": "x"}]
    interrupt(source, dst, steps)
    if change == "source":
        np.save(source, np.load(source) + 1)
    steps = steps * (3 if change == "pipeline" else 1)
    options = {"option": {"layout": "plain"}, "kinds": {"kinds": {"x": "map"}}}.get(change, {})
    assert bool(gtpipe.process(source, dst, steps, backend="cpu", **options).resumed) == (change == "nothing")
    assert np.array_equal([row["x"] for row in gtpipe.open(dst)], -np.load(source))
    assert len(list(dst.rglob("*.*"))) == 11


@pytest.mark.parametrize("pattern", ["unfinished-*", "*.[an][rp][rz]*"])
def test_a_shard_that_was_damaged_meanwhile_is_written_again(source, dst, to, pattern):
    interrupt(source, dst, to=to)
    for file in dst.parent.rglob(pattern):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert gtpipe.convert(source, dst, to=to).resumed == 0
    assert rows_of(dst) == rows_of(source)


def test_what_was_skipped_before_an_interruption_is_still_listed(tmp_path, dst):
    (tmp_path / "files").mkdir()
    for row in range(ROWS):
        np.savez(tmp_path / "files" / f"{row}.npz", x=np.full((1, 1), row + 0.1 * (row == 3)))
    options = {"kinds": {"x": "depth"}, "on_error": "skip"}
    interrupt(tmp_path / "files", dst, **options)
    result = gtpipe.convert(tmp_path / "files", dst, **options)
    assert result.resumed and result.written == ROWS - 1 and "sequence 3" in result.skipped[0].what


def test_of_two_writers_one_wins_and_the_other_is_told(source, dst, to):
    others = []

    def progress(doing, done, total):
        if doing == "Writing" and not others:
            command = [sys.executable, "-m", "gtpipe", "convert", source, dst, "--to", to, "--overwrite"]
            others.append(subprocess.run(command, capture_output=True, text=True))

    gtpipe.convert(source, dst, to=to, progress=progress)
    assert others[0].returncode == 2 and "Another run is writing" in others[0].stderr
    assert rows_of(dst) == rows_of(source)
    assert_tidy(dst)


@pytest.mark.parametrize("old", ["arrow", "npz"])
def test_overwrite_replaces_only_what_gtpipe_wrote(source, dst, to, old):
    gtpipe.write(dst, [{"old": 1}], to=old)
    with pytest.raises(DestinationExistsError, match="`overwrite=True`"):
        gtpipe.convert(source, dst, to=to)
    with pytest.raises(ArgumentError, match="holds the source"):
        gtpipe.convert(dst, dst, to=to, overwrite=True)
    (dst / "notes.txt").write_text("mine")
    with pytest.raises(DestinationExistsError, match=r"notes\.txt, which gtpipe did not write"):
        gtpipe.convert(source, dst, to=to, overwrite=True)
    (dst / "notes.txt").rename(dst / "Thumbs.db")
    gtpipe.convert(source, dst, to=to, overwrite=True)
    assert rows_of(dst) == rows_of(source)
    assert not list(dst.glob("dst*")) and (dst / "manifest").exists() == (to == "arrow")


def test_a_file_put_there_during_an_export_is_not_lost(source, dst):
    def progress(doing, *_):
        if doing == "Writing":
            dst.mkdir(exist_ok=True)
            (dst / "notes.txt").write_text("mine")

    with pytest.raises(DestinationExistsError):
        gtpipe.convert(source, dst, to="npz", overwrite=True, progress=progress)
    assert [file.name for file in dst.parent.rglob("*")] == ["dst", "notes.txt"]


@pytest.mark.parametrize("pattern", ["captures/*", "tensors/x/*"])
def test_the_whole_captures_of_a_damaged_dataset_can_be_saved(source, dst, tmp_path, pattern):
    file = min(gtpipe.convert(source, tmp_path / "damaged").destination.glob(pattern))
    file.write_bytes(file.read_bytes()[:20])
    assert len(gtpipe.convert(tmp_path / "damaged", dst, on_error="skip").skipped) == 32
    assert rows_of(dst) == rows_of(source)[32:]
