"""The main jobs give the same results on Windows, and on the oldest libraries, as on Linux with the newest.

As a script, it runs the jobs in the folder that it is given. As a test, it runs them again and compares with the folder
that GTPIPE_EXPECTED names. `make test-windows` and `make test-floors` do both.
"""

import contextlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import OpenEXR
import pytest
from PIL import Image
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.perception.exporters.registry import FORMATS

ROOT = Path(__file__).resolve().parents[1]
# Some of these letters are in Windows's code page 1252, and some are not.
FOLDER, RUN, CLASS = "Mes données", "rendu d'été 猫", "caisse à 猫"
SPLIT = "--split entraîner=0.5,val=0.5"
EXPORTS = dict.fromkeys(FORMATS, "") | {"kitti": "--upright --lidar", "voc": "--jpeg"}

JOBS = {
    "packed": f'convert "{RUN}" packed',
    "plain": f'convert "{RUN}" plain --layout plain',
    "feed": "process packed feed --pipeline examples/feed.toml --backend cpu",
    "main job": f'process "{RUN}" "main job" --pipeline examples/clean.toml --to yolo --on-error skip --backend cpu',
    **{name: f"convert packed {name} --to {name} {SPLIT} {options}" for name, options in EXPORTS.items()},
    "preview.png": "preview packed preview.png --row 1",
}
"""Each command, by the name of what it writes."""
PRINTING = {"validate.json": f'validate "{RUN}" --json'}


def run_jobs(parent):
    folder = parent / FOLDER
    shutil.copytree(ROOT / "examples", folder / "examples")
    for file in shutil.copytree(ROOT / "sample_data" / "solo", folder / RUN).rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(b'"Crate"', f'"{CLASS}"'.encode()))
    with contextlib.chdir(folder):
        for name, command in (JOBS | PRINTING).items():
            result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
            if result.exit_code:
                raise RuntimeError(f"gtpipe {command}\n{result.output}")
            if name in PRINTING:
                Path(name).write_text(result.stdout, "utf-8")
        (batch,) = gtpipe.batches("packed", "examples/detection.toml", 8, shuffle=True, seed=1, backend="cpu")
        boxes = [
            [box[key] for key in ("label_id", "x", "y", "width", "height")] for row in batch["boxes2d"] for box in row
        ]
        np.savez("batch.npz", image=batch["image"].numpy()[..., ::4, ::4], boxes=boxes)
    return folder


def content(file):
    """What a file holds. Libraries may compress the same values into other bytes."""
    match file.suffix:
        case ".png" | ".jpg":
            with Image.open(file) as image:
                return np.asarray(image)
        case ".exr":
            return OpenEXR.File(str(file)).channels()["RGBA"].pixels
        case ".npz":
            with np.load(file) as arrays:
                return dict(arrays)
    return file.read_bytes()


def contents(path):
    if path.is_file():
        return content(path)
    if (path / "manifest").exists():
        return [
            {name: getattr(value, "numpy", lambda v=value: v)() for name, value in row.items()}
            for row in gtpipe.open(path)
        ]
    # The list of an export's files has the checksums of their bytes.
    files = (file for file in path.rglob("*") if file.is_file() and file.name != ".gtpipe-export")
    return {file.relative_to(path).as_posix(): content(file) for file in files}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="module")
def expected():
    return Path(os.environ["GTPIPE_EXPECTED"]) / FOLDER


@pytest.mark.parametrize("name", [*JOBS, "batch.npz"])
def test_the_result_is_the_same(name, results, expected):
    assert len(contents(expected / name))
    np.testing.assert_equal(contents(results / name), contents(expected / name))


def test_validate_finds_the_same(results, expected):
    ours, theirs = (json.loads((folder / "validate.json").read_bytes()) for folder in (results, expected))
    assert ours == theirs


if __name__ == "__main__":
    run_jobs(Path(sys.argv[1]).absolute())
