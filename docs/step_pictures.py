"""Draws a capture before and after each of the steps that words describe poorly. make_images.py calls it."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from steps_page import PICTURES

import gtpipe
from gtpipe.perception.display.drawing import draw_capture

ROOT = Path(__file__).resolve().parents[1]
WIDTH, HEIGHT, GAP = 360, 270, 6
BOXES = ["rgb", "instance", "instances", "boxes2d"]


class Picture(NamedTuple):
    """A step's settings, and the columns to draw."""

    settings: dict
    columns: Sequence[str] = ("rgb",)
    before: Sequence[dict] = ()
    """Steps that both sides get."""
    rows: int = 1
    """How many rows of the result to show."""
    seeds: Sequence[int] = (0,)
    """The result is shown for each."""


def pictures(photos: Path) -> dict[str, Picture]:
    solid = ["rgb", "boxes3d", "camera"]
    return {
        "crop_objects": Picture(
            {"width": HEIGHT, "height": HEIGHT, "jitter": 0.2, "scale": [1, 1.5], "inside": True}, BOXES, rows=2
        ),
        "to_camera": Picture({"distortion": [-0.5, 0.2, 0, 0, 0]}, solid),
        "level_camera": Picture({}, solid, before=[{"use": "affine", "angle": 12, "scale": 1.3}]),
        "optical_flow": Picture({}, ["rgb", "flow"]),
        "one_of": Picture({"steps": [{"use": "flip"}, {"use": "grayscale"}]}, seeds=[2, 0]),
        "gamma": Picture({"gamma": 2.2}),
        "jpeg": Picture({"quality": 8}),
        "motion_blur": Picture({"length": 15, "angle": 20}),
        "fog": Picture({"visibility": 25}),
        "defocus": Picture({"radius": 12, "max_radius": 6, "focus": 4.0}),
        "random_erasing": Picture({"count": 3, "area": [0.04, 0.1], "fill": 114}, BOXES, seeds=[1]),
        "background": Picture({"source": photos}),
        "copy_paste": Picture({"share": 1}, BOXES),
        "mosaic": Picture({"width": WIDTH, "height": HEIGHT, "scale": 0.7, "fill": 114}, BOXES),
    }


def backdrop(folder: Path) -> Path:
    """A folder with one generated image, a wall of bricks."""
    rng, (y, x) = np.random.default_rng(0), np.indices((HEIGHT, WIDTH))
    course, brick = y // 18, (x + y // 18 % 2 * 22) // 44
    bricks = rng.uniform(0.7, 1.1, (HEIGHT, WIDTH))[course, brick, None] * [170, 95, 70]
    is_mortar = (y % 18 < 2) | ((x + course % 2 * 22) % 44 < 2)
    folder.mkdir()
    Image.fromarray(np.where(is_mortar[..., None], 200, bricks).astype(np.uint8)).save(folder / "wall.png")
    return folder


def panels(source: gtpipe.Dataset, steps: list, keep: list, folder: Path, seed: int = 0, rows: int = 1) -> list:
    """The first rows after the steps, with the kept labels drawn on."""
    pipeline = {"keep": keep, "step": steps}
    done = gtpipe.process(source, folder, pipeline, seed=seed, backend="cpu", workers=1, overwrite=True)
    result = gtpipe.open(done.destination)
    if keep == ["rgb"]:
        return [Image.fromarray(row["rgb"].numpy()) for row in result[:rows]]
    return [draw_capture(result.schema, row, max(row["rgb"].shape)) for row in result[:rows]]


def side_by_side(parts: Sequence[Image.Image]) -> Image.Image:
    sheet, left = Image.new("RGB", (sum(part.width + GAP for part in parts) - GAP, HEIGHT), "white"), 0
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width + GAP
    return sheet


def draw_steps(folder: Path, names: Sequence[str] = ()) -> None:
    """Draw the named steps, or else all. `folder` is for scratch files."""
    size = ["--width", str(WIDTH), "--height", str(HEIGHT), "--sequences", "3", "--objects", "6", "--workers", "1"]
    subprocess.run([sys.executable, ROOT / "sample_data" / "generate.py", folder / "run", *size], check=True)
    source, known = gtpipe.open(folder / "run"), pictures(backdrop(folder / "photos"))
    PICTURES.mkdir(exist_ok=True)
    for name in names or known:
        settings, keep, before, rows, seeds = known[name]
        parts = panels(source, [*before], [each for each in keep if each in source.columns], folder / "out")
        for seed in seeds:
            parts += panels(source, [*before, {"use": name, **settings}], [*keep], folder / "out", seed, rows)
        side_by_side(parts).save(PICTURES / f"{name}.webp", quality=75, method=6)
