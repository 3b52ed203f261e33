"""Windows's refusals while a virus scanner has a file open, injected so that they are tested on every system."""

import errno
import os
from collections import Counter

import pytest
from rows import rows_of
from small_runs import write_solo

import gtpipe
from gtpipe.errors import ArgumentError, StorageError
from gtpipe.perception.exporters.common.file_names import is_safe_path
from gtpipe.perception.io import held_files
from gtpipe.perception.io.disk import DiskStorage

SHARING_VIOLATION = 32


class Scanner:
    """Refuses the renames and deletes of the paths that `holds`, and lets every third try through unless it `stays`."""

    def __init__(self, monkeypatch):
        self.holds, self.stays, self.tries, self.waited = lambda path: False, False, Counter(), 0
        for name in ("rename", "replace", "unlink"):
            monkeypatch.setattr(os, name, self._refusing(getattr(os, name)))
        monkeypatch.setattr(held_files, "time", self)

    def sleep(self, seconds):
        self.waited += seconds

    def _refusing(self, function):
        def call(path, *arguments, **options):
            if self.holds(name := os.path.basename(path)):  # noqa: PTH119
                self.tries[name] += 1
                if self.stays or self.tries[name] % 3:
                    error = PermissionError(errno.EACCES, "The file is being used by another process")
                    error.winerror = SHARING_VIOLATION
                    raise error
            return function(path, *arguments, **options)

        return call


@pytest.fixture
def scanner(monkeypatch):
    return Scanner(monkeypatch)


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "out" / "dst"


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_a_result_replaces_another_while_a_scanner_opens_each_file(scanner, dst, tmp_path, to):
    undisturbed = gtpipe.write(tmp_path / "undisturbed", [{"new": 2}], to=to).destination
    gtpipe.write(dst, [{"old": 1}], to=to)
    scanner.holds = lambda name: name != "unfinished.gtpipe"  # the lock's file, which this process has open itself
    gtpipe.write(dst, [{"new": 2}], to=to, overwrite=True)
    assert scanner.waited and [row["new"] for row in rows_of(dst)] == [2]
    assert len(files_in(dst)) == len(files_in(undisturbed)) and list(dst.parent.iterdir()) == [dst]


@pytest.mark.parametrize("held", ["dst", "new"])
def test_a_folder_that_stays_open_is_an_error_that_loses_nothing(scanner, dst, tmp_path, held):
    run = write_solo(tmp_path / "run")
    old = rows_of(gtpipe.write(dst, [{"old": 1}], to="npz").destination)
    scanner.holds, scanner.stays = lambda name: name == held, True
    with pytest.raises(StorageError, match="Close any program that has it or a file in it open"):
        gtpipe.convert(run, dst, to="npz", overwrite=True)
    assert rows_of(dst) == old and 10 < scanner.waited < 30
    scanner.holds = lambda name: False
    result = gtpipe.convert(run, dst, to="npz", overwrite=True)
    assert result.resumed == len(gtpipe.open(dst)) == len(gtpipe.open(run)) and list(dst.parent.iterdir()) == [dst]


@pytest.mark.parametrize(("to", "suffix"), [("arrow", ".parquet"), ("npz", ".npz")])
def test_an_old_file_that_a_reader_keeps_stops_no_later_job_and_goes_in_the_end(scanner, dst, to, suffix):
    def write(value):
        gtpipe.write(dst, [{"x": value}], to=to, overwrite=True)
        assert [row["x"] for row in rows_of(dst)] == [value]
        return len(list(dst.parent.rglob(f"*{suffix}")))

    assert write(1) == 1
    scanner.holds, scanner.stays = lambda name: name.endswith(suffix), True
    assert (write(2), write(3)) == (2, 3)
    scanner.holds = lambda name: False
    assert write(4) == 1 and list(dst.parent.iterdir()) == [dst]


def test_many_files_that_stay_open_share_one_wait(scanner, tmp_path):
    storage, names = DiskStorage(tmp_path), [f"{number}.bin" for number in range(50)]
    for name in (*names, "free"):
        storage.write(name, [b"0"])
    scanner.holds, scanner.stays = lambda name: name in names, True
    storage.delete(*names, "free")
    assert sorted(storage.list()) == sorted(names) and 1 < scanner.waited < 3


def test_single_files_are_replaced_and_published_after_a_wait(scanner, tmp_path, monkeypatch):
    def no_hard_links(*_):
        raise OSError(errno.EPERM, "as on exFAT")

    monkeypatch.setattr(os, "link", no_hard_links)
    storage, scanner.holds = DiskStorage(tmp_path), lambda name: True
    assert storage.publish("report.html", b"old")
    storage.replace("report.html", b"new")
    assert [file.read_bytes() for file in files_in(tmp_path)] == [b"new"]


def test_other_errors_are_not_tried_again(scanner, tmp_path):
    with pytest.raises(FileNotFoundError):
        held_files.rename(tmp_path / "missing", tmp_path / "new")
    held_files.delete_folder(tmp_path / "missing")
    assert not scanner.waited


@pytest.mark.parametrize("name", ["con", "NUL", "Prn", "aux", "com1", "LPT9", "com²"])
def test_a_split_cannot_have_the_name_of_a_windows_device(name, dst):
    with pytest.raises(ArgumentError, match="cannot name a folder on Windows"):
        gtpipe.write(dst, [{"x": 1}], to="npz", split={name: 1})


def test_an_export_makes_no_name_that_windows_reserves():
    reserved = ["con.txt", "a/NUL/b", "aux .png", "COM¹.tar.gz", "conin$", "CONOUT$", "a.", "a ", *'<>:"\\|?*\x01']
    assert not any(map(is_safe_path, reserved))
    assert all(map(is_safe_path, ["console.txt", "com10", "icon.png", "a.con", "données/猫.png"]))
