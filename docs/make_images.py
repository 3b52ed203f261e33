"""Draws the manual's images from generated scenes. It runs the tutorial, so it needs PyTorch.

Given the names of steps, it draws only their pictures.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import gtpipe

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from doc_examples import blocks_of, run_blocks  # noqa: E402
from step_pictures import draw_steps  # noqa: E402

STEPS = [{"use": "flip"}, {"use": "affine", "angle": 20, "scale": 1.25}, {"use": "color_jitter", "hue": [0.1, 0.1]}]


def save(image: Image.Image, name: str, width: int) -> None:
    small = image.convert("RGB").resize((width, image.height * width // image.width), Image.Resampling.BOX)
    small.quantize(256, Image.Quantize.FASTOCTREE).save(DOCS / "images" / f"{name}.png", optimize=True)


def predictions(tutorial: dict) -> Image.Image:
    """Four validation images, above their true masks and the predicted ones."""
    val, shown = tutorial["val"], slice(0, 16, 4)
    colors = np.zeros((max(tutorial["names"]) + 1, 3), np.uint8)
    colors[list(tutorial["names"])] = [
        (222, 160, 84),
        (232, 76, 70),
        (52, 130, 224),
        (40, 178, 140),
        (150, 96, 214),
        (128, 128, 0),
    ]
    images = (val["image"][shown].permute(0, 2, 3, 1).numpy() * 0.25 + 0.5) * 255
    rows = [
        images.round(),
        colors[val["semantic"][shown].numpy()],
        colors[tutorial["predict"](val["image"][shown]).numpy()],
    ]
    tiles = np.pad(np.array(rows, np.uint8), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    return Image.fromarray(np.vstack([np.hstack(row) for row in tiles]))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        draw_steps(folder / "steps", sys.argv[1:])
        if sys.argv[1:]:
            return
        grid = predictions(run_blocks(blocks_of("docs/tutorial.md"), folder))
        save(grid, "tutorial_predictions", 3 * grid.width)
        save(Image.open(folder / "demo" / "capture.png"), "tutorial_capture", 640)
        save(Image.open(folder / "demo" / "augmented.png"), "tutorial_augmented", 1200)
        gtpipe.preview(folder / "run1", folder / "both.png", STEPS, row=1)
        save(Image.open(folder / "both.png"), "before_and_after", 1400)


if __name__ == "__main__":
    main()
