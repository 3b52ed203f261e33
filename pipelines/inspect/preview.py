"""`preview`: one capture with its labels drawn on, as a PNG file."""

import io
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from gtpipe._arguments import coerce
from gtpipe.perception.dataset import Dataset, Row, SourceLike, find_sources
from gtpipe.perception.display.drawing import draw_capture
from gtpipe.perception.io.locations import PathLike
from gtpipe.perception.views.where import matching
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan

_GAP = 16


def preview(
    src: SourceLike,
    out: PathLike,
    pipeline: PipelineLike | None = None,
    *,
    where: str | None = None,
    row: int = 0,
    seed: int = 0,
    overwrite: bool = False,
    images: PathLike | None = None,
) -> Path | str:
    """Draw one capture with its labels, and write it as a PNG file.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged.
        out: The file to write. Its name ends in `.png`.
        pipeline: Steps to run on the CPU. The capture is then on the left, and the first row that it becomes is on
            the right.
        where: An SQL condition, as for `Dataset.where`. Only the captures for which it is true are counted by `row`.
        row: Which capture, counting from 0.
        seed: For random steps.
        overwrite: Whether to replace a file that is no preview. A file of a run or a dataset is never replaced.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.

    Returns:
        The path or URL of the file.

    Raises:
        UsageError: There is no such row, the pipeline does not fit the source, or `out` may not be replaced.
        DataError: A file of the source is damaged.
        StorageError: `out` cannot be written.
    """
    row, seed, sources = coerce("row", row, int), coerce("seed", seed, int), find_sources(src, images)
    file, subset = OwnFile(out, "preview", overwrite, sources.roots), sources.open(warn=True)
    (subset,) = matching([subset], where)
    plan_of = partial(Plan, source=subset.whole.schema, selected=subset.schema, provenance=subset.whole.provenance)
    plan = None if pipeline is None else plan_of(load_pipeline(pipeline))
    image = draw_capture(subset.schema, Dataset(subset)[row])
    if plan:
        result = serial_runner(subset.whole, plan, seed, pool=subset).run_part(int(subset.rows[row]), 0)
        image = _side_by_side(image, draw_capture(plan.schema, Row(plan.schema, result, 0)) if result else None)
    signature, content = PngImagePlugin.PngInfo(), io.BytesIO()
    signature.add_text("Software", "gtpipe")
    image.save(content, "PNG", pnginfo=signature)
    return file.write(content.getvalue())


def _side_by_side(before: Image.Image, after: Image.Image | None) -> Image.Image:
    if after is None:
        after = Image.new("RGB", before.size, "black")
        middle, font = (after.width / 2, after.height / 2), ImageFont.load_default(28)
        ImageDraw.Draw(after).text(middle, "The pipeline drops this capture", font=font, anchor="mm")
    both = Image.new("RGB", (before.width + _GAP + after.width, max(before.height, after.height)), "white")
    both.paste(before)
    both.paste(after, (before.width + _GAP, 0))
    return both
