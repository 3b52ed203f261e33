"""The commands. Each imports its part of the API when it runs, so that `--help` is instant."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gtpipe
from gtpipe.cli import views
from gtpipe.cli.terminal import reporting
from gtpipe.errors import ArgumentError

app = typer.Typer(
    help="From Unity Perception ground truth to training tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SRC = "A SOLO or legacy run, a folder of runs, a dataset, or NumPy, Arrow or Parquet files."
# Text, since a Path would make "s3:/bucket" of "s3://bucket".
Src = Annotated[str, Argument(metavar="SRC", help=_SRC)]
Sources = Annotated[list[str], Argument(metavar="SRC...", help=f"{_SRC} Several are merged.")]
Dst = Annotated[str, Argument(metavar="DST", help="The folder to write.")]
_FORMATS = "coco, coco-panoptic, yolo, yolo-seg, yolo-pose, yolo-obb, voc, kitti, bop, ply, images, solo or npz"
To = Annotated[str, Option(metavar="FORMAT", help=f"arrow for a dataset, or an export: {_FORMATS}.")]
Split = Annotated[str | None, Option(metavar="NAME=SHARE,...", help="Split whole scenes: train=0.8,val=0.2.")]
SplitSeed = Annotated[int | None, Option(metavar="N", help="For --split. By default the stored one, or 0.")]
SplitBy = Annotated[str | None, Option(metavar="scene|time", help="time cuts sequences into consecutive blocks.")]
Resplit = Annotated[bool, Option("--resplit", help="Split anew, even the scenes whose split is stored.")]
Classes = Annotated[
    str | None,
    Option(metavar="FILE|a,b,c", help="Pin the class numbers: names, a text file, data.yaml, COCO file or export."),
]
Pick = Annotated[list[str] | None, Option(metavar="COLUMN", help="The column to export, of several of a kind.")]
Masks = Annotated[str | None, Option(metavar="rle|polygons|none", help="How coco holds masks. By default, polygons.")]
Jpeg = Annotated[bool, Option("--jpeg", help="Export pictures as JPEG.")]
DepthScale = Annotated[float | None, Option(metavar="MM", help="One level of a depth PNG. By default, 1 mm.")]
Lidar = Annotated[bool, Option("--lidar", help="For kitti: also write the depth as lidar points.")]
Upright = Annotated[bool, Option("--upright", help="For kitti: stand tilted 3D boxes upright.")]
Layout = Annotated[str, Option(metavar="packed|plain", help="Compressed, or Arrow's own tensor types.")]
OnError = Annotated[str, Option(metavar="stop|skip", help="What to do about a damaged capture.")]
Strict = Annotated[bool, Option("--strict", help="Treat warnings as errors.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what gtpipe wrote at DST.")]
WorkerCount = Annotated[int | None, Option(metavar="N", help="Threads. By default, one for each core.")]
Tensors = Annotated[
    list[str] | None,
    Option("--tensor", metavar="KEY=TYPE:SHAPE", help="Make a column of a tensor that SOLO wrote as base64."),
]
Kinds = Annotated[
    list[str] | None, Option("--kind", metavar="COLUMN=KIND", help="Say what a column means, so that steps move it.")
]
RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT|auto", help="Run on this Ray cluster, with --workers cores for each task.")
]
Seed = Annotated[int, Option(metavar="N", help="For random steps.")]
Compared = Annotated[Path | None, Option(metavar="FILE", help="Show before and after these steps.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _kinds(pairs: list[str] | None) -> dict[str, str]:
    parts = [pair.rpartition("=") for pair in pairs or ()]
    if not all(column for column, _, _ in parts):
        raise ArgumentError("--kind takes COLUMN=KIND, as in --kind photo=rgb.")
    return {column.strip(): kind for column, _, kind in parts}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gtpipe {gtpipe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Options before the command."""


def _writing(
    to: To = "arrow",
    split: Split = None,
    split_seed: SplitSeed = None,
    split_by: SplitBy = None,
    resplit: Resplit = False,
    classes: Classes = None,
    pick: Pick = None,
    masks: Masks = None,
    jpeg: Jpeg = False,
    depth_scale: DepthScale = None,
    lidar: Lidar = False,
    upright: Upright = False,
    layout: Layout = "packed",
    on_error: OnError = "stop",
    strict: Strict = False,
    overwrite: Overwrite = False,
    workers: WorkerCount = None,
    tensors: Tensors = None,
    kinds: Kinds = None,
    ray_address: RayAddress = None,
) -> dict[str, Any]:
    """The options that `convert` and `process` share, as the API takes them."""
    return locals() | {"pick": pick or (), "tensors": tensors or (), "kinds": _kinds(kinds)}


def _writing_command(command: Callable[..., None]) -> Callable[..., None]:
    """A command whose `**options` are those of `_writing`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_writing).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    return app.command()(command)


def _rays_notices(options: dict[str, Any]) -> AbstractContextManager[object]:
    """Ray tells of dead workers on stdout, which is for the result."""
    return redirect_stdout(sys.stderr) if options["ray_address"] else nullcontext()


@_writing_command
def convert(src: Sources, dst: Dst, **options: Any) -> None:
    """Store SRC as an Arrow dataset, or export it. After an interruption, the same command resumes."""
    with reporting() as progress, _rays_notices(options):
        result = gtpipe.convert(src, dst, progress=progress, **_writing(**options))
    views.summary(result)


@_writing_command
def process(
    src: Sources,
    dst: Dst,
    pipeline: Annotated[Path, Option(metavar="FILE", help="The steps, as TOML.")],
    backend: Annotated[str, Option(metavar="auto|cpu|gpu", help="auto takes the GPU if one is usable.")] = "auto",
    device: Annotated[int | None, Option(metavar="N", help="Which GPU, counted from 0.")] = None,
    gpu_memory: Annotated[float, Option(metavar="GB", help="The most GPU memory to use.")] = 4,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the plan and print each step's shapes.")] = False,
    seed: Seed = 0,
    **options: Any,
) -> None:
    """Run a pipeline over SRC and store the result."""
    with reporting() as progress, _rays_notices(options):
        result = gtpipe.process(
            src,
            dst,
            pipeline,
            backend=backend,
            device=device,
            gpu_memory=gpu_memory,
            dry_run=dry_run,
            seed=seed,
            progress=progress,
            **_writing(**options),
        )
    (views.dry_run if dry_run else views.summary)(result)


@app.command()
def info(src: Src, as_json: AsJson = False) -> None:
    """Say what SRC holds."""
    from gtpipe.pipelines.inspect.info import info

    with reporting() as progress:
        facts = info(src, progress)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        views.info(facts)


@app.command()
def validate(src: Src, as_json: AsJson = False, workers: WorkerCount = None) -> None:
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
    """List the steps, or show the keys of one."""
    from gtpipe.pipelines.plan.describe import op_names, step_help, step_names

    with reporting():
        if name is None:
            views.step_list(map(step_help, step_names()), op_names())
        else:
            views.step(step_help(name))


@app.command()
def preview(
    src: Src,
    out: Annotated[str, Argument(metavar="OUT.png", help="The picture to write.")],
    row: Annotated[int, Option(metavar="N", help="Which capture, counted from 0.")] = 0,
    pipeline: Compared = None,
    seed: Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is no preview.")] = False,
) -> None:
    """Draw one capture with its labels."""
    from gtpipe.pipelines.inspect.preview import preview

    with reporting():
        preview(gtpipe.open(src), out, row, overwrite, pipeline, seed)
    print(f"Wrote row {row} of {src} to {out}.")


@app.command()
def report(
    src: Sources,
    out: Annotated[str, Argument(metavar="OUT.html", help="The page to write.")],
    pipeline: Compared = None,
    seed: Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is no report.")] = False,
    workers: WorkerCount = None,
) -> None:
    """Write one HTML file with charts of SRC, the findings of validate, and a gallery."""
    with reporting() as progress:
        path = gtpipe.report(src, out, pipeline, seed=seed, overwrite=overwrite, workers=workers, progress=progress)
    views.written(path)


def main() -> None:
    # A Windows pipe has a code page that cannot hold every label.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="gtpipe")
