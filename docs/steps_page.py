"""Writes steps.md from the steps' declarations, and the pictures of the docs."""

import itertools
import tempfile
import warnings
from pathlib import Path

from PIL import Image

import gtpipe
from gtpipe.perception.display.drawing import draw_capture
from gtpipe.pipelines.plan.describe import step_help
from gtpipe.pipelines.steps.declaration import STEPS

DOCS = Path(__file__).resolve().parent
FAMILIES = {
    "Geometry": ["geometry", "crops", "turns"],
    "3D": ["depth", "normals", "poses"],
    "Labels": ["boxes", "labels", "filters", "masks", "keypoints"],
    "Real sensors": ["sensor"],
    "Columns": ["values", "columns", "colorize"],
}
SHOWN = [{"use": "flip"}, {"use": "affine", "angle": 20, "scale": 1.25}, {"use": "color_jitter", "hue": [0.1, 0.1]}]
INTRO = """\
# Steps

<!-- Written by steps_page.py: change a step's declaration, then run `make docs`. -->

![A frame with its labels, before and after](images/before_and_after.png)

A frame of `sample_data/`, before and after `flip`, `affine` and `color_jitter`. Masks, 2D and 3D boxes and keypoints
are drawn from the stored labels, through the stored camera. [Pipelines](pipelines.md) says how to use steps, and what
holds for all of them. `gtpipe steps NAME` prints an entry of this page.
"""


def page() -> str:
    modules = list(itertools.chain(*FAMILIES.values()))
    module_of = {name: step.__module__.rpartition(".")[2] for name, step in STEPS.items()}
    names = sorted(STEPS, key=lambda name: (modules.index(module_of[name]), name))
    families = {title: [name for name in names if module_of[name] in own] for title, own in FAMILIES.items()}
    lines = [INTRO, "| Family | Steps |", "|---|---|"]
    lines += [f"| {title} | {', '.join(f'[{name}](#{name})' for name in own)} |" for title, own in families.items()]
    for title, own in families.items():
        lines += ["", f"## {title}"]
        for step in map(step_help, own):
            lines += ["", f"### {step.name}", "", step.text, "", "| Key | Takes | Default | |", "|---|---|---|---|"]
            lines += [f"| `{key.name}` | {key.takes} | {key.default} | {key.help} |" for key in step.keys]
    return "\n".join(lines) + "\n"


def picture() -> Image.Image:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        sample = DOCS.parent / "sample_data" / "solo"
        after = gtpipe.process(sample, Path(folder) / "after", SHOWN, backend="cpu").destination
        halves = [draw_capture(data.schema, data[1]) for data in map(gtpipe.open, (sample, after))]
    width, height = halves[0].size
    both = Image.new("RGB", (2 * width + 20, height), "white")
    for at, half in enumerate(halves):
        both.paste(half, (at * (width + 20), 0))
    return both.quantize(256, dither=Image.Dither.NONE, method=Image.Quantize.FASTOCTREE)


if __name__ == "__main__":
    (DOCS / "steps.md").write_text(page(), "utf-8")
    (DOCS / "images").mkdir(exist_ok=True)
    picture().save(DOCS / "images" / "before_and_after.png", optimize=True)
