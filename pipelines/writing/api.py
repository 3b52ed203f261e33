"""Source, steps, sink. `convert` is `process` with no steps, and `write` takes its source from the caller."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gtpipe._arguments import coerce
from gtpipe.perception.dataset import Dataset
from gtpipe.perception.exporters.common.options import ExportOptions
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model.captures import Progress
from gtpipe.perception.readers.registry import OnError, PathLike, Paths, find_sources, open_found
from gtpipe.perception.readers.tensors import spooled
from gtpipe.perception.views.declarations import JointNames, Kinds, Links
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import Shares
from gtpipe.perception.views.splitting import SplitOptions
from gtpipe.pipelines.backends.choice import GPU_MEMORY, open_device
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.workers import worker_count
from gtpipe.pipelines.writing.executors.ray import RayExecutor
from gtpipe.pipelines.writing.executors.threads import Executor, ThreadExecutor
from gtpipe.pipelines.writing.output import Output
from gtpipe.pipelines.writing.result import Result
from gtpipe.pipelines.writing.writer import Options, run


def convert(
    src: Paths,
    dst: PathLike,
    *,
    to: str = "arrow",
    split: Shares | None = None,
    split_seed: int | None = None,
    split_by: str | None = None,
    resplit: bool = False,
    classes: ClassesLike | None = None,
    pick: str | Sequence[str] = (),
    masks: str | None = None,
    jpeg: bool = False,
    depth_scale: float | None = None,
    lidar: bool = False,
    upright: bool = False,
    layout: str = "packed",
    on_error: str = "stop",
    strict: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    tensors: Sequence[str] | Mapping[str, str] = (),
    kinds: Kinds | None = None,
    ray_address: str | None = None,
    progress: Progress | None = None,
) -> Result:
    """Write `src` at `dst`, as a dataset or in another format. The options are those of `process`."""
    return process(**locals(), pipeline=None, backend="cpu")


def process(
    src: Paths,
    dst: PathLike,
    pipeline: PipelineLike | None,
    *,
    backend: str = "auto",
    device: int | None = None,
    gpu_memory: float = GPU_MEMORY,
    dry_run: bool = False,
    seed: int = 0,
    to: str = "arrow",
    split: Shares | None = None,
    split_seed: int | None = None,
    split_by: str | None = None,
    resplit: bool = False,
    classes: ClassesLike | None = None,
    pick: str | Sequence[str] = (),
    masks: str | None = None,
    jpeg: bool = False,
    depth_scale: float | None = None,
    lidar: bool = False,
    upright: bool = False,
    layout: str = "packed",
    on_error: str = "stop",
    strict: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    tensors: Sequence[str] | Mapping[str, str] = (),
    kinds: Kinds | None = None,
    ray_address: str | None = None,
    progress: Progress | None = None,
) -> Result:
    """Run a pipeline over `src` and write the result at `dst`. After an interruption, the same call resumes.

    Args:
        src: a path that `open` takes, or a list of them to merge.
        pipeline: a TOML file's path, the same structure as a dict, or a list of steps.
        backend: "cpu", "gpu", or "auto" for the GPU where one is usable.
        device, gpu_memory: as for `batches`.
        dry_run: check everything and fill in `Result.plan`, but read no pixel and write nothing.
        seed: for random steps.
        to: "arrow" for a dataset, or an export format such as "coco" or "yolo".
        split: shares of whole scenes, as in "train=0.8,val=0.2" or the same as a dict.
        split_seed: for `split`. It is apart from `seed`, so that differently augmented copies are split alike.
        split_by: "scene", or "time" to cut each sequence into consecutive blocks.
        resplit: split anew, even the scenes whose split is stored.
        classes: pins the class numbers: the names in order, or a text file, data.yaml, COCO file or earlier export.
        pick: the columns to export, where there are several of a kind.
        masks: for "coco": "polygons" (the default), "rle" or "none".
        jpeg: export pictures as JPEG.
        depth_scale: the millimetres in one level of a depth PNG. By default 1, which "bop" raises where needed.
        lidar: for "kitti": also write the depth as lidar points.
        upright: for "kitti": stand tilted 3D boxes upright, which moves them off their objects.
        layout: "packed" (compressed) or "plain" (Arrow's own tensor types).
        on_error: "stop" at a damaged capture, or "skip" it and list it in the result.
        strict: raise for what would be a warning.
        overwrite: replace what gtpipe wrote at `dst`.
        workers: threads; by default one for each core. On Ray, the cores of each task.
        tensors, kinds: as for `open`.
        ray_address: run on the Ray cluster at "host:port", or with "auto" on the one that this machine is in.
        progress: called with what is being done, how many items are done, and how many there are.
    """
    steps = load_pipeline(pipeline, classes)
    export_options = ExportOptions.checked(pick, masks, jpeg, depth_scale, lidar, upright)
    if ray_address is None:
        site: Executor = ThreadExecutor(open_device(backend, device, gpu_memory), worker_count(workers))
    else:
        site = RayExecutor(ray_address, steps, backend, device, gpu_memory, workers)
    options = Options(
        output=Output.checked(dst, to, layout, overwrite, export_options),
        splits=SplitOptions.checked(split, split_seed, split_by, resplit),
        skips=coerce("on_error", on_error, OnError) is OnError.SKIP,
        seed=coerce("seed", seed, int),
        pipeline=steps,
        site=site,
        strict=strict,
        dry_run=dry_run,
        progress=progress,
    )
    found = find_sources(src)
    options.output.check_free(each.path for each in found)
    with site:
        site.check_sees([each.path for each in found], options.output.path)
        if not dry_run:
            site.check_may_write(options.output.path)
        source = open_found(found, skip_damaged=options.skips, progress=progress, tensors=tensors, kinds=kinds)
        return run(source, options)


def write(
    dst: PathLike,
    rows: Iterable[Mapping[str, Any]],
    *,
    kinds: Kinds | None = None,
    labels: Mapping[str, Mapping[int, str]] | None = None,
    joints: JointNames | None = None,
    cameras: Links | None = None,
    masks: Links | None = None,
    to: str = "arrow",
    split: Shares | None = None,
    split_seed: int | None = None,
    split_by: str | None = None,
    resplit: bool = False,
    classes: ClassesLike | None = None,
    layout: str = "packed",
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Write your own tensors as a dataset. The other options are those of `process`.

    Args:
        rows: any iterable of {column: value}. A value is a Tensor, an array, a number, text, JSON or None.
        kinds: what columns mean, as in {"photo": "rgb"}, so that steps move them; or another dataset's schema.
        labels: for a column, the name of each label id.
        joints: for a column of keypoints, the names of its joints, as in {"keypoints": ["nose", "neck"]}.
        cameras: where a row has several cameras, the camera of each column, as in {"depth_b": "camera_b"}.
        masks: where a row has several instance masks, the mask of each list, as in {"boxes_b": "instance_b"}.
    """
    options = Options(
        output=Output.checked(dst, to, layout, overwrite, ExportOptions()),
        splits=SplitOptions.checked(split, split_seed, split_by, resplit),
        pipeline=load_pipeline(None, classes),
        site=ThreadExecutor(open_device("cpu"), worker_count(workers)),
        progress=progress,
    )
    options.output.check_free()
    options.site.check_may_write(options.output.path)
    if isinstance(rows, Dataset):
        rows = rows._with_split_column()
        record_scenes(rows._source)
    with spooled(rows, options.output.path, kinds, labels, joints=joints, cameras=cameras, masks=masks) as source:
        if isinstance(rows, Dataset):  # its `extras` and `metrics` leave out what the provenance says
            source.provenance = [*rows._source.provenance, *source.provenance]
            source.roots = rows._source.roots
            source.skipped_before = [*rows._source.skipped_before, *rows._source.skipped]
        return run(source, options)
