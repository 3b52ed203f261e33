"""The commands. Each only parses, calls the API and prints. The API loads on first use, so `--help` is instant."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gtpipe
from gtpipe.cli import views
from gtpipe.cli.options import as_keywords, with_options
from gtpipe.cli.terminal import reporting
from gtpipe.pipelines.writing.options import ConvertOptions, ProcessOptions

app = typer.Typer(
    help="From Unity Perception ground truth to training tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SRC = "A SOLO or legacy run, a folder of runs, a dataset, or NumPy, Arrow or Parquet files. Several are merged."
# Strings, since a Path would make "s3:/bucket" of "s3://bucket".
Sources = Annotated[list[str], Argument(metavar="SRC...", help=_SRC)]
Dst = Annotated[str, Argument(metavar="DST", help="The folder to write.")]
WorkerCount = Annotated[
    int | None, Option(metavar="N", help="The number of processes or threads: by default one for each core.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed of random steps.")]
Compared = Annotated[Path | None, Option(metavar="FILE", help="Show before and after these steps.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
_OVERWRITE = "Replace a file that gtpipe did not write, unless it lies in a run or a dataset."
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
def info(src: Sources, as_json: AsJson = False) -> None:
    """Say what SRC holds."""
    with reporting() as progress:
        facts = gtpipe.info(src, progress=progress)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        views.info(facts)


@app.command()
def validate(src: Sources, as_json: AsJson = False, workers: WorkerCount = None) -> None:
    """Check SRC's files, and its labels against each other and its images. Exits with 1 if anything is wrong."""
    with reporting() as progress:
        validation = gtpipe.validate(src, workers=workers, progress=progress)
    if as_json:
        print(json.dumps(validation.to_json(), indent=2))
    else:
        views.validation(validation)
    raise typer.Exit(0 if validation.ok else 1)


@app.command()
def steps(name: Annotated[str | None, Argument(metavar="[NAME]", help="A step, or ops.<name>.")] = None) -> None:
    """List the steps, or show the settings of one."""
    from gtpipe.pipelines.plan.describe import op_names, step_help, step_names

    with reporting():
        if name is None:
            views.step_list(map(step_help, step_names()), op_names())
        else:
            views.step(step_help(name))


@app.command()
def preview(
    src: Sources,
    out: Annotated[str, Argument(metavar="OUT.png", help="The image to write.")],
    row: Annotated[int, Option(metavar="N", help="Which capture, counted from 0.")] = 0,
    pipeline: Compared = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Draw one capture with its labels."""
    with reporting():
        gtpipe.preview(src, out, pipeline, row=row, seed=seed, overwrite=overwrite)
    print(f"Wrote row {row} of {', '.join(src)} to {out}.")


@app.command()
def report(
    src: Sources,
    out: Annotated[str, Argument(metavar="OUT.html", help="The page to write.")],
    pipeline: Compared = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    workers: WorkerCount = None,
) -> None:
    """Write one HTML file with charts of SRC, the findings of validate, and a gallery."""
    with reporting() as progress:
        path = gtpipe.report(src, out, pipeline, seed=seed, overwrite=overwrite, workers=workers, progress=progress)
    views.written(path)


def main() -> None:
    """Run the command line."""
    # A Windows pipe has a code page that cannot hold every label.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="gtpipe")
