"""The README's main job on Unity's own runs, read back with json, PyYAML and Pillow alone."""

import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

from gtpipe.cli.commands import app

ROOT = Path(__file__).resolve().parents[1]
RUNS = "solo-groceries", "solo-0.10", "solo-custom-type", "solo-multistep", "legacy-people"
# Boxes from this area on are never too small to see.
CLEARLY_VISIBLE = 1000


def pixels(path):
    with Image.open(path) as image:
        return image.convert("RGB").tobytes()


def unity_boxes(run):
    """For each image's pixels, Unity's boxes as (class name, x, y, width, height)."""
    boxes = defaultdict(set)
    for path in run.glob("*/step*.frame_data.json"):
        for capture in json.loads(path.read_bytes())["captures"]:
            listed = (each for record in capture["annotations"] for each in record.get("values", ()))
            own = {(each["labelName"], *each["origin"], *each["dimension"]) for each in listed if "origin" in each}
            boxes[pixels(path.parent / capture["filename"])] |= own
    for path in run.glob("Dataset*/captures_*.json"):
        for capture in json.loads(path.read_bytes())["captures"]:
            listed = (each for record in capture["annotations"] for each in record.get("values", ()))
            own = {tuple(map(each.get, ("label_name", "x", "y", "width", "height"))) for each in listed if "x" in each}
            if (run / capture["filename"]).exists():
                boxes[pixels(run / capture["filename"])] |= own
    return boxes


def yolo_boxes(export, role):
    settings = yaml.safe_load((export / "data.yaml").read_bytes())
    for path in (export / settings[role]).glob("*") if settings[role] else ():
        with Image.open(path) as image:
            assert image.mode == "RGB"
            size = np.array(image.size)
        boxes = set()
        for line in (export / "labels" / path.parent.name / f"{path.stem}.txt").read_text().splitlines():
            number, *fractions = line.split()
            centre, extent = np.array(fractions, float).reshape(2, 2) * size
            boxes.add((settings["names"][int(number)], *np.round([*centre - extent / 2, *extent], 2).tolist()))
        yield pixels(path), boxes


@pytest.mark.parametrize("names", [*([name] for name in RUNS), RUNS], ids=[*RUNS, "merged"])
def test_the_main_job_exports_unitys_boxes(names, real_data, tmp_path, monkeypatch):
    (command,) = re.findall(r"gtpipe process run1 run2 yolo (.*)", (ROOT / "README.md").read_text("utf-8"))
    runs, export = [real_data / name for name in names], tmp_path / "yolo"
    monkeypatch.chdir(ROOT)
    result = CliRunner().invoke(app, ["process", *map(str, runs), str(export), *shlex.split(command)])
    assert result.exit_code == 0, result.output

    expected = {image: boxes for run in runs for image, boxes in unity_boxes(run).items()}
    train, val = (dict(yolo_boxes(export, role)) for role in ("train", "val"))
    assert train and bool(val) == (len(expected) > 1) and not train.keys() & val.keys()
    assert train.keys() | val.keys() == expected.keys()
    for image, boxes in (train | val).items():
        assert {box for box in expected[image] if box[3] * box[4] >= CLEARLY_VISIBLE} <= boxes <= expected[image]
