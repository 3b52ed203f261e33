"""The commands. Each imports its part of the API when it runs, so that `--help` is instant."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gtpipe
from gtpipe.cli import views
from gtpipe.cli.terminal import reporting

app = typer.Typer(
    help="From Unity Perception ground truth to training tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Src = Annotated[Path, Argument(metavar="SRC", help="A SOLO folder or a dataset.")]
Dst = Annotated[Path, Argument(metavar="DST", help="The folder to write.")]
To = Annotated[str, Option(metavar="FORMAT", help="What to write.")]
Layout = Annotated[str, Option(metavar="packed|plain", help="Compressed, or Arrow's own tensor types.")]
OnError = Annotated[str, Option(metavar="stop|skip", help="What to do about a damaged capture.")]
Strict = Annotated[bool, Option("--strict", help="Treat warnings as errors.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what gtpipe wrote at DST.")]
WorkerCount = Annotated[int | None, Option(metavar="N", help="Threads. By default, one for each core.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gtpipe {gtpipe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Options before the command."""


@app.command()
def convert(
    src: Src,
    dst: Dst,
    to: To = "arrow",
    layout: Layout = "packed",
    on_error: OnError = "stop",
    strict: Strict = False,
    overwrite: Overwrite = False,
    workers: WorkerCount = None,
) -> None:
    """Store SRC as an Arrow dataset."""
    with reporting() as progress:
        result = gtpipe.convert(
            src,
            dst,
            to=to,
            layout=layout,
            on_error=on_error,
            strict=strict,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    views.summary(result)


@app.command()
def process(
    src: Src,
    dst: Dst,
    pipeline: Annotated[Path, Option(metavar="FILE", help="The steps, as TOML.")],
    backend: Annotated[str, Option(metavar="auto|cpu|gpu", help="auto takes the GPU if one is usable.")] = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Check the plan and print each step's shapes.")] = False,
    seed: Annotated[int, Option(metavar="N", help="For random steps.")] = 0,
    to: To = "arrow",
    layout: Layout = "packed",
    on_error: OnError = "stop",
    strict: Strict = False,
    overwrite: Overwrite = False,
    workers: WorkerCount = None,
) -> None:
    """Run a pipeline over SRC and store the result."""
    with reporting() as progress:
        result = gtpipe.process(
            src,
            dst,
            pipeline,
            backend=backend,
            dry_run=dry_run,
            seed=seed,
            to=to,
            layout=layout,
            on_error=on_error,
            strict=strict,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    (views.dry_run if dry_run else views.summary)(result)


@app.command()
def info(src: Src, as_json: AsJson = False) -> None:
    """Say what SRC holds."""
    from gtpipe.pipelines.info import info

    with reporting() as progress:
        facts = info(src, progress)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        views.info(facts)


@app.command()
def steps(name: Annotated[str | None, Argument(metavar="[NAME]", help="A step, or ops.<name>.")] = None) -> None:
    """List the steps, or show the keys of one."""
    from gtpipe.pipelines.describe import op_names, step_help, step_names

    with reporting():
        if name is None:
            views.step_list(map(step_help, step_names()), op_names())
        else:
            views.step(step_help(name))


@app.command()
def preview(
    src: Src,
    out: Annotated[Path, Argument(metavar="OUT.png", help="The picture to write.")],
    row: Annotated[int, Option(metavar="N", help="Which capture, counted from 0.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is no preview.")] = False,
) -> None:
    """Draw one capture with its labels."""
    from gtpipe.pipelines.preview import preview

    with reporting():
        preview(gtpipe.open(src), out, row, overwrite)
    print(f"Wrote row {row} of {src} to {out}.")


def main() -> None:
    # A Windows pipe has a code page that cannot hold every label.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="gtpipe")
