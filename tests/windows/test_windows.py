"""What differs on Windows: its console, its open files, and how processes start and end. Run by Windows's Python."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import psutil
import pytest
from pausing import pausing_after
from rows import rows_of

import gtpipe

ROOT = Path(__file__).resolve().parents[2]
ROWS, SHARD = 96, 32
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)

PAUSING = pausing_after(shards=2)

# Exports slowly and notes each capture in a folder. At the first, it presses Ctrl-C for every process of its console.
INTERRUPTED = """
import os, pathlib, signal, sys, time
from gtpipe.cli import main
from gtpipe.perception.exporters.common.exporter import Exporter, Piece
from gtpipe.pipelines.runtime import processes
from gtpipe.pipelines.writing import output
notes = pathlib.Path(sys.argv.pop(1))
if sys.argv.pop(1) == "processes":
    processes._FEWEST_ROWS = processes._LEAST_WORK = 0
class Slow(Exporter):
    def export(self, capture):
        (notes / f"{capture['sequence']} {os.getpid()}").touch()
        if capture["sequence"] == 0:
            os.kill(0, signal.CTRL_C_EVENT)
        time.sleep(0.5)
        return Piece({}, None)
    def finish(self, records):
        return ()
output.exporter_named = lambda name: Slow
main()
"""

# Processes that need each of several kernels at the same moment, as a DataLoader's do in its first epoch.
TOGETHER = """
import multiprocessing
def work(barrier):
    from gtpipe.sentis import CPUOps, TensorFloat
    try:
        for name, expected in [("neg", [1.5, -4]), ("abs", [1.5, 4]), ("relu", [0, 4]), ("floor", [-2, 4])]:
            op, x = getattr(CPUOps(), name), TensorFloat([2], [-1.5, 4])
            barrier.wait()
            assert op(x).numpy().tolist() == expected
    except BaseException:
        barrier.abort()
        raise
if __name__ == "__main__":
    barrier = multiprocessing.Barrier(3)
    workers = [multiprocessing.Process(target=work, args=[barrier]) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print([worker.exitcode for worker in workers])
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Mes données 猫").mkdir()
    return folder


@pytest.fixture
def source(folder):
    np.save(folder / "x.npy", np.random.default_rng(0).integers(0, 99, (ROWS, 8, 8), "i4"))
    return folder / "x.npy"


@pytest.fixture
def dst(folder):
    return folder / "out" / "jeu d'été"


def script(folder, code):
    (folder / "script.py").write_text(code, "utf-8")
    return [sys.executable, folder / "script.py"]


def assert_tidy(dst):
    assert list(dst.parent.iterdir()) == [dst] and not list(dst.glob("unfinished*"))


def test_this_is_windows_with_a_clone_that_has_no_links():
    assert sys.platform == "win32" and not sys.flags.utf8_mode
    assert (ROOT / "gtpipe" / "sentis").read_text() == "../sentis"
    assert Path(gtpipe.__file__).is_relative_to(sysconfig.get_path("purelib"))


def test_python_that_starts_in_the_clone_can_import_it():
    code = "import gtpipe; print(gtpipe.__file__, len(gtpipe.open('sample_data/solo')))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == f"{ROOT / 'gtpipe' / '__init__.py'} 8\n"


def test_the_command_prints_into_a_pipe_what_its_code_page_lacks(dst):
    gtpipe.write(dst, [{"猫": np.zeros((2, 2), "f4")}], layout="plain")
    command = Path(sysconfig.get_path("scripts"), "gtpipe.exe")
    assert b"Float" in subprocess.check_output([command, "info", dst])
    assert "猫" in str(json.loads(subprocess.check_output([command, "info", dst, "--json"])))


@pytest.mark.parametrize("name", ["what?", "a|b", "nul", "con"])
def test_a_destination_that_windows_cannot_have_is_a_clear_error(folder, name):
    for to in ("arrow", "npz"):
        with pytest.raises(gtpipe.GtpipeError):
            gtpipe.write(folder / name, [{"x": 1}], to=to)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_a_path_in_the_form_for_long_paths(dst, to):
    long_path = rf"\\?\{dst}"
    gtpipe.write(long_path, [{"x": np.ones((2, 2), "i4")}], to=to)
    assert gtpipe.open(long_path)[0]["x"].numpy().tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(("to", "layout"), [("arrow", "packed"), ("arrow", "plain"), ("npz", "packed")])
def test_a_result_is_replaced_while_a_reader_has_it_open_and_after(dst, to, layout):
    def write(value):
        gtpipe.write(dst, [{"x": np.full((40, 40), value, "i4")}], to=to, layout=layout, overwrite=True)
        assert (gtpipe.open(dst)[0]["x"].numpy() == value).all()
        return sum(file.is_file() for file in dst.rglob("*"))

    files = write(1)
    reader, loader = gtpipe.open(dst), gtpipe.batches(dst, batch_size=1, backend="cpu")
    tensor, batch = reader[0]["x"], next(loader)
    if to != "arrow":
        # Windows would refuse to rename an export's folder for any open file. Wine refuses only to rename the file.
        for file in filter(Path.is_file, list(dst.rglob("*"))):
            file.rename(file.with_name("moved")).rename(file)
    write(2)
    assert (tensor.numpy() == 1).all() and (batch["x"].numpy() == 1).all()
    del reader, loader, tensor, batch
    assert write(3) == files
    assert_tidy(dst)


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_a_second_writer_is_refused_and_a_kill_leaves_the_old_result_and_no_process(folder, source, dst, to):
    old = rows_of(gtpipe.write(dst, [{"old": 1}], to=to).destination)
    command = [*script(folder, PAUSING), "convert", source, dst, "--workers", "2", "--to", to, "--overwrite"]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        assert process.stdout.readline() == "paused\n", process.stderr.read()
        children = psutil.Process(process.pid).children()
        assert len(children) >= 2
        with pytest.raises(gtpipe.DestinationExistsError, match="Another run is writing"):
            gtpipe.convert(source, dst, to=to, overwrite=True)
        process.kill()
    assert not psutil.wait_procs(children, timeout=60)[1]
    assert rows_of(dst) == old
    assert gtpipe.convert(source, dst, to=to, overwrite=True).resumed == 2 * SHARD
    assert rows_of(dst) == rows_of(source)
    assert_tidy(dst)


@pytest.mark.parametrize("on", ["threads", "processes"])
def test_ctrl_c_does_not_wait_for_a_shard_and_prints_one_line(folder, source, dst, on):
    (notes := folder / "notes").mkdir()
    command = [*script(folder, INTERRUPTED), notes, on, "convert", source, dst, "--to", "npz", "--workers", "2"]
    # In a console of its own, or Ctrl-C would reach this process too.
    with subprocess.Popen(command, text=True, creationflags=subprocess.CREATE_NO_WINDOW, **PIPES) as process:
        assert (process.communicate(timeout=120)[1], process.returncode) == ("error: Interrupted.\n", 130)
    exported = dict(map(int, note.name.split()) for note in notes.iterdir())
    assert (exported[0] == process.pid) == (on == "threads")
    assert not exported.keys() >= set(range(SHARD))


def test_processes_that_meet_a_new_kernel_together(folder):
    environment = os.environ | {"GTPIPE_CACHE_DIR": str(folder / "kernels")}
    result = subprocess.run(script(folder, TOGETHER), env=environment, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr) == ("[0, 0, 0]\n", "")
