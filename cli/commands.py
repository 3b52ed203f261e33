"""The commands. Each only parses, calls the API and prints. The API loads on first use, so `--help` is instant."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gtpipe
from gtpipe.cli import evaluation, views
from gtpipe.cli.model_view import model_info
from gtpipe.cli.options import as_keywords, given, with_options
from gtpipe.cli.terminal import reporting
from gtpipe.pipelines.inspect.evaluation.options import EvaluateOptions, ScoringOptions
from gtpipe.pipelines.writing.options import ConvertOptions, ProcessOptions, descriptions

app = typer.Typer(
    help="From Unity Perception ground truth to training tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SRC = "A renderer's run, a folder of runs, a dataset, photos and their labels, or tensor files. Several are merged."
# Strings, since a Path would make "s3:/bucket" of "s3://bucket".
Sources = Annotated[list[str], Argument(metavar="SRC...", help=_SRC)]
Dst = Annotated[str, Argument(metavar="DST", help="The folder to write.")]
WorkerCount = Annotated[
    int | None, Option(metavar="N", help="The number of processes or threads: by default one for each core.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed of random steps.")]
Compared = Annotated[Path | None, Option(metavar="FILE", help="Show before and after these steps.")]
_AGAINST = "Show another source, such as real photos, beside SRC. Several are merged."
Against = Annotated[list[str] | None, Option(metavar="SRC", help=_AGAINST)]
Images = Annotated[str | None, Option(metavar="FOLDER", help="The folder that the images were moved to.")]
Where = Annotated[str | None, Option(metavar="SQL", help=descriptions(ConvertOptions)["where"])]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Channels = Annotated[bool, Option("--channels", help="Read every image, for each channel's mean and deviation.")]
_OVERWRITE = "Replace a file that gtpipe did not write, unless it lies in a run or a dataset."
_PREDICTIONS = "COCO results, a folder of Ultralytics' text files, a column of SRC, or a dataset."
_BY = "Give the results for each value or range of this field, in place of the ranking of causes. Repeatable."
Overwrite = Annotated[bool, Option("--overwrite", help=_OVERWRITE)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gtpipe {gtpipe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Take the options that come before a command."""


@app.command()
@with_options(ConvertOptions)
def convert(src: Sources, dst: Dst, **options: Any) -> None:
    """Store SRC as an Arrow dataset, or export it. After an interruption, the same command resumes."""
    with reporting() as progress, _ray_on_stderr(options["ray_address"]):
        result = gtpipe.convert(src, dst, progress=progress, **as_keywords(options))
    views.summary(result)


@app.command()
@with_options(ProcessOptions)
def process(
    src: Sources,
    dst: Dst,
    pipeline: Annotated[Path, Option(metavar="FILE", help="The steps, as TOML.")],
    **options: Any,
) -> None:
    """Run a pipeline over SRC and store the result."""
    with reporting() as progress, _ray_on_stderr(options["ray_address"]):
        result = gtpipe.process(src, dst, pipeline, progress=progress, **as_keywords(options))
    (views.dry_run if options["dry_run"] else views.summary)(result)


def _ray_on_stderr(ray_address: str | None) -> AbstractContextManager[object]:
    """Keep stdout for the result: Ray reports dead workers there."""
    return redirect_stdout(sys.stderr) if ray_address else nullcontext()


@app.command()
def info(
    src: Sources, where: Where = None, as_json: AsJson = False, channels: Channels = False, images: Images = None
) -> None:
    """Say what SRC holds. It may also be an ONNX model."""
    with reporting() as progress:
        facts = gtpipe.info(src, where=where, channels=channels, progress=progress, images=images)
    if as_json:
        print(json.dumps(facts, indent=2))
    elif "operators" in facts:
        model_info(facts)
    else:
        views.info(facts)


@app.command()
def validate(
    src: Sources, where: Where = None, as_json: AsJson = False, workers: WorkerCount = None, images: Images = None
) -> None:
    """Check SRC's files, and its labels against each other and its images. Exits with 1 if anything is wrong."""
    with reporting() as progress:
        validation = gtpipe.validate(src, where=where, workers=workers, progress=progress, images=images)
    if as_json:
        print(json.dumps(validation.to_json(), indent=2))
    else:
        views.validation(validation)
    raise typer.Exit(0 if validation.ok else 1)


@app.command()
def steps(name: Annotated[str | None, Argument(metavar="[NAME]", help="A step, or ops.<name>.")] = None) -> None:
    """List the steps, or show the settings of one."""
    from gtpipe.pipelines.plan.describe import op_names, step_help, step_names

    if name is None:
        views.step_list(map(step_help, step_names()), op_names())
    else:
        with reporting():
            described = step_help(name)
        views.step(described)


@app.command()
def preview(
    src: Sources,
    out: Annotated[str, Argument(metavar="OUT.png", help="The image to write.")],
    where: Where = None,
    row: Annotated[int, Option(metavar="N", help="Which capture, counted from 0.")] = 0,
    pipeline: Compared = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    images: Images = None,
) -> None:
    """Draw one capture with its labels."""
    with reporting():
        gtpipe.preview(src, out, pipeline, where=where, row=row, seed=seed, overwrite=overwrite, images=images)
    print(f"Wrote row {row} of {'the matching captures of ' if where else ''}{', '.join(src)} to {out}.")


@app.command()
@with_options(EvaluateOptions)
def evaluate(
    src: Sources,
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help=_PREDICTIONS)],
    by: Annotated[list[str] | None, Option(metavar="FIELD", help=_BY)] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a model's predictions against SRC, and find what its misses have in common."""
    with reporting() as progress:
        found = gtpipe.evaluate(src, predictions, progress=progress, **given(options)).to_json(by or ())
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        evaluation.evaluation(found)


@app.command()
@with_options(ScoringOptions)
def report(
    src: Sources,
    out: Annotated[str, Argument(metavar="OUT.html", help="The page to write.")],
    where: Where = None,
    pipeline: Compared = None,
    against: Against = None,
    predictions: Annotated[str | None, Option(metavar="FILE", help=f"Show how a model did: {_PREDICTIONS}")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    workers: WorkerCount = None,
    images: Images = None,
    **scoring: Any,
) -> None:
    """Write one HTML file with charts of SRC, the findings of validate, and a gallery."""
    with reporting() as progress:
        path = gtpipe.report(
            src,
            out,
            pipeline,
            against=against or None,
            predictions=predictions,
            where=where,
            seed=seed,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
            images=images,
            **given(scoring),
        )
    views.written(path)
