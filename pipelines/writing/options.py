"""The parameters of `convert`, `process` and `write`, each declared and documented once.

The Python functions get their signatures and docstrings from these classes, and the command line its options and its
help. So this module must import nothing heavy.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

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


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The options that all three functions take.

    Args:
        to: The format: arrow for a dataset, or an export: {FORMATS}.
        split: Split whole scenes by these shares, as in train=0.8,val=0.2. In Python, a dict works too.
        split_seed: The seed of the split: by default the stored one, or 0. Random steps have a seed of their own.
        split_by: Split by scene, or by time: into consecutive blocks of each sequence.
        resplit: Split anew, even the scenes whose split is stored.
        classes: Pin the class numbers: names in order, or a text file, data.yaml, COCO file or earlier export.
        layout: How a dataset stores tensors: packed (fastest to read), compact (smaller), or plain (Arrow's own).
        overwrite: Replace what gtpipe wrote at the destination.
        workers: The number of processes or threads: by default one for each core. On Ray, the cores of each task.
        progress: Called with what is being done, how many items are done, and how many there are.
    """

    to: str = ARROW
    split: "Shares | None" = None
    split_seed: int | None = None
    split_by: Literal["scene", "time"] | None = None
    resplit: bool = False
    classes: "ClassesLike | None" = None
    layout: Literal["packed", "compact", "plain"] = "packed"
    overwrite: bool = False
    workers: int | None = None
    progress: "Progress | None" = None


@dataclass(frozen=True)
class ConvertOptions(OutputOptions):
    """The parameters of `convert`.

    Args:
        src: A path that `open` takes, a `Dataset`, or a list of these to merge.
        dst: The folder to write, on a disk or in a bucket.
        where: Take only the captures for which this SQL is true, as in "sensor = 'left' AND step < 10".
        append: Add to the dataset at the destination the captures that it lacks.
        pick: The column to export, where there are several of a kind. It can name one of each kind.
        masks: How coco holds masks: as polygons (the default), as rle, or none.
        jpeg: Export images as JPEG.
        depth_scale: The millimetres in one level of a depth PNG: by default 1, which bop raises where needed.
        lidar: For kitti: also write the depth as lidar points.
        upright: For kitti: stand tilted 3D boxes upright, which moves them off their objects.
        on_error: What to do at a damaged capture: stop, or skip it and list it in the result.
        strict: Treat warnings as errors.
        tensors: Make a column of a tensor that SOLO wrote as base64, as in pose=Float:4x4. In Python, as for `open`.
        kinds: Say what a column means, so that steps move it, as in photo=rgb. In Python, as for `open`.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.
        ray_address: Run on the Ray cluster at HOST:PORT, or with auto on the one that this machine is in.
    """

    src: "SourceLike"
    dst: "PathLike"
    _: KW_ONLY
    where: str | None = None
    append: bool = False
    pick: str | Sequence[str] = ()
    masks: Literal["polygons", "rle", "none"] | None = None
    jpeg: bool = False
    depth_scale: float | None = None
    lidar: bool = False
    upright: bool = False
    on_error: Literal["stop", "skip"] = "stop"
    strict: bool = False
    tensors: Sequence[str] | Mapping[str, str] = ()
    kinds: "Kinds | None" = None
    images: "PathLike | None" = None
    ray_address: str | None = None


@dataclass(frozen=True)
class ProcessOptions(ConvertOptions):
    """The parameters of `process`. The other two functions run as `process` with no steps.

    Args:
        pipeline: A TOML file's path, the same structure as a dict, or a list of steps.
        backend: Where the steps run: cpu, gpu, or auto for a GPU if one is usable.
        device: Which GPU to use, counted from 0.
        gpu_memory: The most GPU memory to use, in gigabytes. By default 1.5, or more where single captures need more.
        dry_run: Check everything and give the plan, but read no pixel and write nothing.
        seed: The seed of random steps.
    """

    pipeline: "PipelineLike | None"
    _: KW_ONLY
    backend: Literal["auto", "cpu", "gpu"] = "auto"
    device: int | None = None
    gpu_memory: float | None = None
    dry_run: bool = False
    seed: int = 0


@dataclass(frozen=True)
class WriteOptions(OutputOptions):
    """The parameters of `write`.

    Args:
        dst: The folder to write, on a disk or in a bucket.
        rows: Any iterable of `{column: value}`. A value is a Tensor, an array, a number, a string, JSON or None.
        kinds: What columns mean, as in `{"photo": "rgb"}`, so that steps move them; or another dataset's schema.
        labels: For a column, the name of each label id.
        joints: For a column of keypoints, the names of its joints, as in `{"keypoints": ["nose", "neck"]}`.
        cameras: Where a row has several cameras, the camera of each column, as in `{"depth_b": "camera_b"}`.
        masks: Where a row has several instance masks, the mask of each list, as in `{"boxes_b": "instance_b"}`.
    """

    dst: "PathLike"
    rows: Iterable[Mapping[str, Any]]
    _: KW_ONLY
    kinds: "Kinds | None" = None
    labels: Mapping[str, Mapping[int, str]] | None = None
    joints: "JointNames | None" = None
    cameras: "Links | None" = None
    masks: "Links | None" = None


def descriptions(options: Any) -> dict[str, str]:
    """Return each parameter's line under "Args:" in the docstrings of an options class and its bases."""
    text = "\n".join(each.__doc__ or "" for each in options.__mro__).replace("{FORMATS}", ", ".join(FORMATS))
    return dict(re.findall(r"^ +([a-z_]+): (.+)$", text, re.MULTILINE))


def taking(
    options: Callable[_Parameters, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Parameters, _Result]]:
    """Turn a function of one options object into a function of that class's parameters.

    Type checkers and `inspect` see those parameters. Their descriptions go before the docstring's "Returns:".
    """
    parameters, described = inspect.signature(options).parameters, descriptions(options)
    arguments = "".join(f"    {name}: {described.get(name, '')}\n" for name in parameters)

    def decorate(function: Callable[[_Options], _Result]) -> Callable[_Parameters, _Result]:
        signature = inspect.signature(function).replace(parameters=list(parameters.values()))

        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                hint = " ".join(suggest(name, parameters) for name in kwargs if name not in parameters)
                raise ArgumentTypeError(f"{function.__name__}(): {error}. {hint}".rstrip()) from None
            return function(options(*args, **kwargs))

        vars(call)["__signature__"] = signature
        call.__doc__ = (inspect.getdoc(function) or "").replace("Returns:", f"Args:\n{arguments}\nReturns:")
        return call

    return decorate
