"""The parameters of `convert`, `process` and `write`, each declared and documented once.

The Python functions get their signatures and docstrings from these classes, and the command line its options and its
help. So this module must import nothing heavy.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, ParamSpec, TypeVar

from gtpipe.errors import ArgumentTypeError, suggest
from gtpipe.perception.exporters.registry import FORMATS

if TYPE_CHECKING:
    from gtpipe.perception.dataset import SourceLike
    from gtpipe.perception.io.locations import PathLike
    from gtpipe.perception.labels.class_lists import ClassesLike
    from gtpipe.perception.model.captures import Progress
    from gtpipe.perception.views.declarations import JointNames, Kinds, Links
    from gtpipe.perception.views.splits import Shares
    from gtpipe.pipelines.plan.pipeline import PipelineLike

_Parameters = ParamSpec("_Parameters")
_Options = TypeVar("_Options")
_Result = TypeVar("_Result")

ARROW = "arrow"
"""The format of a dataset, as opposed to an export."""


class Help(NamedTuple):
    """The documentation of a parameter, and how the command line spells it."""

    text: str
    metavar: str | None = None
    python: str = ""
    """What only the docstring adds to `text`."""
    repeated_as: str | None = None
    """The flag that the command line takes once for each value, if there can be several."""


_Destination = Annotated["PathLike", Help("The folder to write, on a disk or in a bucket.")]


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The options that all three functions take."""

    to: Annotated[str, Help(f"{ARROW} for a dataset, or an export: {', '.join(FORMATS)}.", "FORMAT")] = ARROW
    split: Annotated[
        "Shares | None",
        Help("Split whole scenes by these shares, as in train=0.8,val=0.2.", "NAME=SHARE,...", "A dict works too."),
    ] = None
    split_seed: Annotated[
        int | None,
        Help("The seed of the split: by default the stored one, or 0. Random steps have a seed of their own.", "N"),
    ] = None
    split_by: Annotated[
        Literal["scene", "time"] | None, Help("Split by scene, or by time: into consecutive blocks of each sequence.")
    ] = None
    resplit: Annotated[bool, Help("Split anew, even the scenes whose split is stored.")] = False
    classes: Annotated[
        "ClassesLike | None",
        Help("Pin the class numbers: names in order, or a text file, data.yaml, COCO file or export.", "FILE|a,b,c"),
    ] = None
    layout: Annotated[
        Literal["packed", "plain"], Help("How a dataset stores tensors: compressed, or as Arrow's own tensor types.")
    ] = "packed"
    overwrite: Annotated[bool, Help("Replace what gtpipe wrote at the destination.")] = False
    workers: Annotated[
        int | None, Help("The number of threads: by default one for each core. On Ray, the cores of each task.", "N")
    ] = None
    progress: Annotated[
        "Progress | None", Help("Called with what is being done, how many items are done, and how many there are.")
    ] = None


@dataclass(frozen=True)
class ConvertOptions(OutputOptions):
    """The parameters of `convert`."""

    src: Annotated["SourceLike", Help("A path that `open` takes, a `Dataset`, or a list of these to merge.")]
    dst: _Destination
    _: KW_ONLY
    pick: Annotated[
        str | Sequence[str],
        Help("The column to export, where there are several of a kind.", "COLUMN", repeated_as="--pick"),
    ] = ()
    masks: Annotated[
        Literal["polygons", "rle", "none"] | None, Help("How coco holds masks: by default as polygons.")
    ] = None
    jpeg: Annotated[bool, Help("Export images as JPEG.")] = False
    depth_scale: Annotated[
        float | None, Help("The millimetres in one level of a depth PNG: by default 1, or for bop what fits.", "MM")
    ] = None
    lidar: Annotated[bool, Help("For kitti: also write the depth as lidar points.")] = False
    upright: Annotated[bool, Help("For kitti: stand tilted 3D boxes upright, which moves them off their objects.")] = (
        False
    )
    on_error: Annotated[Literal["stop", "skip"], Help("Stop at a damaged capture, or skip it and list it.")] = "stop"
    strict: Annotated[bool, Help("Treat warnings as errors.")] = False
    tensors: Annotated[
        Sequence[str] | Mapping[str, str],
        Help("Make a column of a tensor that SOLO wrote as base64.", "FIELD=TYPE:SHAPE", "As for `open`.", "--tensor"),
    ] = ()
    kinds: Annotated[
        "Kinds | None",
        Help("Say what a column means, so that steps move it.", "COLUMN=KIND", "As for `open`.", "--kind"),
    ] = None
    ray_address: Annotated[
        str | None, Help("Run on the Ray cluster at this address, or with auto on this machine's.", "HOST:PORT|auto")
    ] = None


@dataclass(frozen=True)
class ProcessOptions(ConvertOptions):
    """The parameters of `process`. The other two functions run as `process` with no steps."""

    pipeline: Annotated["PipelineLike | None", Help("A TOML file, the same structure as a dict, or a list of steps.")]
    _: KW_ONLY
    backend: Annotated[Literal["auto", "cpu", "gpu"], Help("Where steps run. auto takes a GPU if one is usable.")] = (
        "auto"
    )
    device: Annotated[int | None, Help("Which GPU to use, counted from 0.", "N")] = None
    gpu_memory: Annotated[float, Help("The most GPU memory to use, in gigabytes.", "GB")] = 4.0
    dry_run: Annotated[bool, Help("Check everything and show the plan, but read no pixel and write nothing.")] = False
    seed: Annotated[int, Help("The seed of random steps.", "N")] = 0


@dataclass(frozen=True)
class WriteOptions(OutputOptions):
    """The parameters of `write`."""

    dst: _Destination
    rows: Annotated[
        Iterable[Mapping[str, Any]],
        Help("Any iterable of `{column: value}`. A value is a Tensor, an array, a number, a string, JSON or None."),
    ]
    _: KW_ONLY
    kinds: Annotated[
        "Kinds | None", Help('What columns mean, as in `{"photo": "rgb"}`, so that steps move them; or a schema.')
    ] = None
    labels: Annotated[Mapping[str, Mapping[int, str]] | None, Help("For a column, the name of each label id.")] = None
    joints: Annotated[
        "JointNames | None", Help('The names of the joints of each column, as in `{"keypoints": ["nose", "neck"]}`.')
    ] = None
    cameras: Annotated[
        "Links | None", Help('With several cameras in a row, that of each column, as in `{"depth_b": "camera_b"}`.')
    ] = None
    masks: Annotated[
        "Links | None", Help('With several instance masks, that of each list, as in `{"boxes_b": "instance_b"}`.')
    ] = None


def documented_parameters(options: Callable[..., object]) -> list[tuple[inspect.Parameter, Help]]:
    """List the parameters of an options class, each with its plain type and its documentation."""
    found = []
    for parameter in inspect.signature(options).parameters.values():
        plain, (help,) = parameter.annotation.__origin__, parameter.annotation.__metadata__
        found.append((parameter.replace(annotation=getattr(plain, "__forward_arg__", plain)), help))
    return found


def taking(
    options: Callable[_Parameters, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Parameters, _Result]]:
    """Turn a function of one options object into a function of that class's parameters.

    Type checkers and `inspect` see those parameters. Their documentation goes before the docstring's "Returns:".
    """
    documented = documented_parameters(options)
    names = [parameter.name for parameter, _ in documented]
    arguments = "\n".join(f"    {parameter.name}: {help.text} {help.python}".rstrip() for parameter, help in documented)

    def decorate(function: Callable[[_Options], _Result]) -> Callable[_Parameters, _Result]:
        signature = inspect.signature(function).replace(parameters=[parameter for parameter, _ in documented])

        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                hint = " ".join(suggest(name, names) for name in kwargs if name not in names)
                raise ArgumentTypeError(f"{function.__name__}(): {error}. {hint}".rstrip()) from None
            return function(options(*args, **kwargs))

        vars(call)["__signature__"] = signature
        call.__doc__ = (inspect.getdoc(function) or "").replace("Returns:", f"Args:\n{arguments}\n\nReturns:")
        return call

    return decorate
