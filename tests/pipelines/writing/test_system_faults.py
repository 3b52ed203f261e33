"""A failing disk, short memory or an odd path is no missing file and no damage."""

import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import OpenEXR
import pytest
from PIL import Image
from rows import rows_of

import gtpipe
from gtpipe.errors import GtpipeError, StorageError
from gtpipe.perception.codecs import decoders
from gtpipe.perception.io.source_files import Damage

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and file names")

# Decodes a large EXR with less address space left than one of its planes takes.
SHORT_OF_MEMORY = """
import pathlib, resource, sys
from gtpipe.perception.codecs.decoders import decode_floats
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), resource.RLIM_INFINITY))
decode_floats(pathlib.Path(sys.argv[1]), (4096, 4096), 1)
"""


def disk_error(*_, **__):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def fail_for(monkeypatch, owner, function, ending):
    """From now on, the function fails for paths with that ending."""
    sound = getattr(owner, function)

    def failing(path, *arguments, **options):
        return (disk_error if str(path).endswith(ending) else sound)(path, *arguments, **options)

    monkeypatch.setattr(owner, function, failing)


def write_exr(path, plane):
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}, {"R": plane}).write(str(path))
    return path


@pytest.mark.parametrize(("owner", "function"), [(os, "stat"), (Path, "open")])
@pytest.mark.parametrize("ending", ["camera.png", "segmentation.png", "Depth.exr"])
def test_a_disk_error_is_neither_a_null_nor_skipped(sample, tmp_path, monkeypatch, owner, function, ending):
    opened = gtpipe.open(sample)
    fail_for(monkeypatch, owner, function, ending)
    with pytest.raises(StorageError, match="Input/output error"):
        dict(opened[0])
    with pytest.raises(StorageError, match="Input/output error"):
        gtpipe.convert(sample, tmp_path / "out", on_error="skip")


def test_a_sequence_that_cannot_be_listed_is_not_left_out(sample, monkeypatch):
    for function in ("listdir", "scandir"):
        fail_for(monkeypatch, os, function, "sequence.1")
    with pytest.raises(StorageError, match="Input/output error"):
        gtpipe.open(sample, on_error="skip")


def test_an_image_that_vanishes_after_the_scan_is_an_error(sample, tmp_path):
    opened = gtpipe.open(run := shutil.copytree(sample, tmp_path / "run"))
    (run / "sequence.0" / "step0.camera.png").unlink()
    with pytest.raises(GtpipeError, match=r"step0\.camera\.png"):
        opened[0]["rgb"]


def test_a_disk_error_inside_the_exr_library_is_not_damage(tmp_path, monkeypatch):
    plane, read = np.arange(12, dtype="f4").reshape(3, 4), OpenEXR.File
    file = write_exr(tmp_path / "depth.exr", plane)

    def failing_on_disk(source, **options):
        if not isinstance(source, io.BytesIO):
            raise RuntimeError("Unable to open")
        return read(source, **options)

    monkeypatch.setattr(OpenEXR, "File", failing_on_disk)
    assert np.array_equal(decoders.decode_floats(file, (3, 4), 1), [plane])
    monkeypatch.setattr(Path, "read_bytes", disk_error)
    with pytest.raises(OSError, match="Input/output error"):
        decoders.decode_floats(file, (3, 4), 1)


def test_a_disk_error_in_a_jpegs_header_is_not_damage(tmp_path, monkeypatch):
    Image.new("RGB", (4, 3)).save(file := tmp_path / "image.jpg")
    assert decoders.header_size(file) == (3, 4)
    opens = iter([Path.open, disk_error])
    monkeypatch.setattr(Path, "open", lambda *arguments: next(opens)(*arguments))
    with pytest.raises(OSError, match="Input/output error"):
        decoders.header_size(file)


@linux_only
def test_short_memory_is_not_damage(tmp_path):
    file = write_exr(tmp_path / "large.exr", np.zeros((4096, 4096), "f4"))
    result = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY, file], capture_output=True, text=True)
    assert "MemoryError" in result.stderr.splitlines()[-1]


def test_a_png_is_damaged_only_if_it_fails_again(tmp_path, monkeypatch):
    Image.new("RGB", (4, 3), (1, 2, 3)).save(file := tmp_path / "image.png")
    decode, failures = decoders.imagecodecs.png_decode, [RuntimeError("insufficient memory")]

    def failing(content, **options):
        if failures:
            raise failures.pop()
        return decode(content, **options)

    monkeypatch.setattr(decoders.imagecodecs, "png_decode", failing)
    assert (decoders.decode_colors(file, (3, 4)) == (1, 2, 3)).all()
    file.write_bytes(file.read_bytes()[:45])
    with pytest.raises(Damage):
        decoders.decode_colors(file, (3, 4))


@linux_only
@pytest.mark.parametrize(("to", "layout"), [("arrow", "packed"), ("arrow", "plain"), ("npz", "packed")])
def test_a_path_that_is_not_utf8(sample, tmp_path, to, layout):
    folder = tmp_path / os.fsdecode("données".encode("latin-1"))
    run = shutil.copytree(sample, folder / sample.name)
    assert not gtpipe.convert(run, folder / "out", to=to, layout=layout, on_error="skip").skipped
    assert rows_of(folder / "out") == rows_of(gtpipe.convert(sample, tmp_path / "out", to=to).destination)
