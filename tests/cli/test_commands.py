import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from rows import rows_of
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_refused(result, status, *words):
    assert result.exit_code == status
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and all(word in line for word in words), line


def assert_no_dataset(folder):
    with pytest.raises(gtpipe.GtpipeError):
        gtpipe.open(folder)


def test_the_main_job(sample, feed, tmp_path):
    data, small = tmp_path / "mes données", tmp_path / "small"
    assert f"Read 8 captures, wrote 8 to {data}" in run("convert", sample, data).stdout
    assert rows_of(data) == rows_of(sample)
    assert "Backend: cpu" in run("process", data, small, "--pipeline", feed, "--backend", "CPU").stdout
    facts = json.loads(run("info", small, "--json").stdout)
    assert (facts["captures"], facts["sequences"], facts["sensors"]) == (8, 2, ["camera", "camera_0"])
    assert "(3, 384, 512)" in run("info", small).stdout


def test_a_dry_run_prints_each_steps_shapes_and_writes_nothing(stored, feed, tmp_path):
    result = run("process", stored, tmp_path / "out", "--pipeline", feed, "--dry-run")
    places = [result.stdout.index(text) for text in ("resize", "384, 512, 3)", "normalize", "3, 384, 512)")]
    assert places == sorted(places)
    assert not list(tmp_path.iterdir())


def test_steps_lists_and_explains():
    assert all(name in run("steps").stdout for name in ("resize", "boxes_from_mask", "max_pool"))
    assert "height" in run("steps", "resize").stdout
    assert_refused(run("steps", "rezise"), 2, "Did you mean 'resize'")


def test_preview_draws_on_the_frame_and_spares_other_files(stored, tmp_path):
    out = tmp_path / "frame.png"
    assert [run("preview", stored, out).exit_code for _ in range(2)] == [0, 0]
    image, capture = Image.open(out), gtpipe.open(stored)[0]
    box = max(capture["boxes2d"], key=lambda box: box["width"] * box["height"])
    assert image.size == (960, 720)
    bottom = [
        image.getpixel((5 * box["x"] + x, 5 * (box["y"] + box["height"]) - 1)) for x in range(5 * int(box["width"]))
    ]
    assert max(map(bottom.count, bottom)) > 0.8 * len(bottom)
    Image.new("RGB", (1, 1)).save(out)
    assert_refused(run("preview", stored, out), 2, "is no preview")
    assert Image.open(out).size == (1, 1)
    assert run("preview", stored, out, "--overwrite").exit_code == 0 and Image.open(out).size == (960, 720)


def test_a_wrong_source(tmp_path):
    assert_refused(run("convert", tmp_path / "missing", tmp_path / "out"), 2, "missing")
    (tmp_path / "letters").mkdir()
    (tmp_path / "letters" / "note.txt").write_text("hello")
    assert_refused(run("convert", tmp_path / "letters", tmp_path / "out"), 1, "letters")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", ["step1.frame_data.json", "step1.camera.png", "step1.camera.*.exr"])
def test_a_file_that_is_cut_off(sample, pattern, tmp_path, capfd):
    solo = shutil.copytree(sample, tmp_path / "solo")
    file = min((solo / "sequence.1").glob(pattern))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert_refused(run("convert", solo, tmp_path / "out"), 1, file.name, "--on-error skip")
    assert capfd.readouterr().err == ""
    assert_no_dataset(tmp_path / "out")
    skipping = run("convert", solo, tmp_path / "out", "--on-error", "skip")
    assert skipping.exit_code == 0 and file.name in skipping.stderr
    assert len(gtpipe.open(tmp_path / "out")) == (6 if file.suffix == ".json" else 7)


def test_a_missing_image_warns_unless_strict(sample, tmp_path):
    solo = shutil.copytree(sample, tmp_path / "solo")
    (solo / "sequence.0" / "step0.camera.png").unlink()
    assert_refused(run("convert", solo, tmp_path / "out", "--strict"), 1, "step0.camera.png")
    assert run("convert", solo, tmp_path / "out").stderr.startswith("warning: ")
    assert gtpipe.open(tmp_path / "out")[0]["rgb"] is None


def test_an_existing_destination(stored, feed, tmp_path):
    out = shutil.copytree(stored, tmp_path / "out")
    assert_refused(run("process", stored, out, "--pipeline", feed), 2, "--overwrite")
    assert rows_of(out) == rows_of(stored)
    assert run("process", stored, out, "--pipeline", feed, "--overwrite").exit_code == 0
    assert "image" in gtpipe.open(out).columns


def test_a_mistyped_pipeline_or_option(stored, tmp_path):
    (pipeline := tmp_path / "feed.toml").write_text('[[step]]\nuse = "normalise"')
    assert_refused(run("process", stored, tmp_path / "out", "--pipeline", pipeline), 2, "Did you mean 'normalize'")
    assert_refused(run("process", stored, tmp_path / "out", "--pipeline", tmp_path / "no.toml"), 2, "no.toml")
    assert_refused(run("convert", stored, tmp_path / "out", "--layout", "pakced"), 2, "packed")
    assert not (tmp_path / "out").exists()


def test_the_gpu_backend_never_falls_back(stored, feed, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "gtpipe", "process", stored, tmp_path / "out", "--pipeline", feed]
    result = subprocess.run([*command, "--backend", "gpu"], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "--backend cpu" in line
    assert not (tmp_path / "out").exists()


def test_import_and_help_load_nothing_heavy():
    code = (
        "import sys, gtpipe, gtpipe.cli; print([m for m in ('numba', 'cupy', 'numpy', 'pyarrow') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_several_sources_are_merged_and_exported(sample, stored, tmp_path):
    result = run("convert", sample, stored, tmp_path / "both", "--to", "SOLO")
    assert "wrote 16" in result.stdout and "note: Several runs are called 'solo'" in result.stderr
    assert_refused(run("convert", sample, tmp_path / "out", "--to", "sollo"), 2, "Did you mean 'solo'")


def test_kinds_and_tensors_are_declared_as_options(sample, tmp_path):
    np.save(tmp_path / "heights.npy", np.ones((2, 3, 4), "f4"))
    assert run("convert", tmp_path / "heights.npy", tmp_path / "data", "--kind", "heights=depth").exit_code == 0
    assert gtpipe.open(tmp_path / "data").schema["heights"].units == "m"
    assert_refused(run("convert", sample, tmp_path / "out", "--kind", "depth"), 2, "COLUMN=KIND")
    assert_refused(run("convert", sample, tmp_path / "out", "--tensor", "pose=Float:4x4"), 2, "No capture has")


def test_validate_lists_by_capture_and_exits_with_1(sample, tmp_path):
    assert run("validate", sample).stdout == "Checked 8 captures: 0 errors, 0 notes.\n"
    solo = shutil.copytree(sample, tmp_path / "solo")
    Image.new("RGB", (192, 144)).save(solo / "sequence.1" / "step0.camera.png")
    text, as_json = run("validate", solo), run("validate", solo, "--json")
    assert (text.exit_code, as_json.exit_code) == (1, 1)
    assert "sequence 1, step 0, sensor 'camera' (row 4)\n  error: blank_image (rgb)" in text.stdout
    [finding] = json.loads(as_json.stdout)["findings"]
    assert (finding["check"], finding["capture"]["sequence"], finding["row"]) == ("blank_image", 1, 4)
    assert_refused(run("validate", tmp_path / "nothing"), 2, "does not exist")
