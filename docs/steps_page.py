"""Writes reference/steps.md from the steps' declarations."""

from pathlib import Path

from gtpipe.pipelines.plan.describe import step_help
from gtpipe.pipelines.steps import FAMILIES, STEPS

PAGE = Path(__file__).resolve().parent / "reference" / "steps.md"
PICTURES = PAGE.parents[1] / "images" / "steps"
INTRO = """\
# Steps

<!-- Written by steps_page.py: change a step's declaration, then run `make docs`. -->

A step is one operation of a [pipeline](../guides/pipelines.md): an augmentation, a filter or a conversion. Name it with
`use`, and give its settings beside that. Steps that move pixels move [every label with them](step-rules.md).

![A frame with its labels, before and after](../images/before_and_after.png)

A frame of `sample_data/`, before and after `flip`, `affine` and `color_jitter`. Masks, 2D and 3D boxes and keypoints
are drawn from the stored labels, through the stored camera.

`gtpipe steps NAME` prints an entry of this page. Any [op](ops.md), or a function of your own,
[is a step too](../guides/custom-steps.md).
"""


def page() -> str:
    families = {
        title: [name for name, step in STEPS.items() if f".steps.{module}." in f"{step.__module__}."]
        for module, title in FAMILIES.items()
    }
    lines = [INTRO, "| Family | Steps |", "|---|---|"]
    lines += [f"| {title} | {', '.join(f'[{name}](#{name})' for name in own)} |" for title, own in families.items()]
    for title, own in families.items():
        lines += ["", f"## {title}"]
        for step in map(step_help, own):
            lines += ["", f"### {step.name}", "", step.text, ""]
            if (PICTURES / f"{step.name}.webp").exists():
                lines += [f"![A capture before and after {step.name}](../images/steps/{step.name}.webp)", ""]
            lines += ["| Setting | Takes | Default | Meaning |", "|---|---|---|---|"]
            lines += [f"| `{each.name}` | {each.takes} | {each.default} | {each.help} |" for each in step.settings]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
