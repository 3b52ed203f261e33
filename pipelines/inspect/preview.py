"""One capture with its labels drawn on, as a PNG file."""

import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from gtpipe.perception.dataset import Dataset, Row
from gtpipe.perception.display.drawing import draw_capture
from gtpipe.perception.readers.registry import PathLike
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import serial_job

_GAP = 16


def preview(
    data: Dataset,
    out: PathLike,
    row: int = 0,
    overwrite: bool = False,
    pipeline: PipelineLike | None = None,
    seed: int = 0,
) -> Path | str:
    """With a pipeline, the capture before it is on the left, and the first row that it becomes is on the right."""
    file = OwnFile(out, "preview", [".png"], b"Software\0gtpipe", overwrite)
    file.check_not_in(data._source.roots)
    plan = None if pipeline is None else Plan(load_pipeline(pipeline), data._source.schema, selected=data.schema)
    picture = draw_capture(data.schema, data[row])
    if plan:
        result = serial_job(data._source, plan, seed).run_part(data._rows[row], 0)
        picture = _side_by_side(picture, draw_capture(plan.schema, Row(plan.schema, result, 0)) if result else None)
    signature, content = PngImagePlugin.PngInfo(), io.BytesIO()
    signature.add_text("Software", "gtpipe")
    picture.save(content, "PNG", pnginfo=signature)
    return file.write(content.getvalue())


def _side_by_side(before: Image.Image, after: Image.Image | None) -> Image.Image:
    if after is None:
        after = Image.new("RGB", before.size, "black")
        middle = after.width / 2, after.height / 2
        ImageDraw.Draw(after).text(
            middle, "The pipeline drops this capture", font=ImageFont.load_default(28), anchor="mm"
        )
    both = Image.new("RGB", (before.width + _GAP + after.width, max(before.height, after.height)), "white")
    both.paste(before)
    both.paste(after, (before.width + _GAP, 0))
    return both
