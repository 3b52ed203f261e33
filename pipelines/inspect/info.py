"""`info`: what a source holds."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.locations import PathLike
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Progress
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.store import StoreSource
from gtpipe.perception.views.splits import SPLIT, has_splits, splits_of
from gtpipe.perception.views.where import where_each
from gtpipe.pipelines.inspect.channels import channel_statistics
from gtpipe.pipelines.inspect.model_info import model_info, model_path
from gtpipe.pipelines.plan.describe import contents

_LINKS = "camera", "mask", "derived_from", "superseded_by"


def info(
    src: SourceLike,
    *,
    where: str | None = None,
    channels: bool = False,
    progress: Progress | None = None,
    images: PathLike | None = None,
) -> dict[str, Any]:
    """Say what a source holds. No image is decoded, unless `channels` is set.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged. Or the path of an ONNX model.
        where: An SQL condition, as for `Dataset.where`. Only the captures for which it is true are counted.
        channels: Whether to read every image, for the mean and the standard deviation of each channel.
        progress: Called with what is being done, how many items are done, and how many there are.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.

    Returns:
        What `gtpipe info --json` prints: `path`, `format`, the numbers of `captures` and `sequences`, the names of
        `runs` and `sensors`, the sizes of `splits`, a description of each of the `columns`, and `warnings`, `notes`
        and what was `skipped`. A whole stored dataset also has `format_version`, `layout` and `bytes`. With
        `channels`, that key has for each image column the `mean` and the `std` that the step `normalize` takes.
        For a model: its `opset`, `producer`, number of `weights`, `inputs` and `outputs`, the counts of its
        `operators` and of what is `unsupported`, and under `unity` those that Unity's Sentis would get wrong.

    Raises:
        UsageError: A path does not exist, or an argument is wrong.
        DataError: A path holds nothing that gtpipe can read, or a file is damaged.
    """
    given = src if isinstance(src, list | tuple) else [src]
    if len(given) == 1 and (model := model_path(given[0])):
        if where is not None or channels or images is not None:
            raise ArgumentError(f"{model} is a model, so `where=`, `channels=` and `images=` do not apply.")
        return model_info(model)
    subset = find_sources(src, images).open(progress=progress)
    if where is not None:
        (subset,) = where_each([subset], where)
    source, is_split = subset.source, has_splits(subset.whole.schema)
    keys, relative = subset.records(source.schema.select([SPLIT] if is_split else [])), RelativePaths(source.roots)
    typed = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    # The folders of an absolute path are private to this machine.
    names = [Path(each).name if Path(each).is_absolute() else each for each in typed]
    path = ", ".join(names if len(typed) == len(given) else (each.name for each in source.roots))
    facts: dict[str, Any] = {"path": path, "format": source.format}
    sizes = {}
    if isinstance(source, StoreSource):
        sizes, layout = dict(source.size_bytes), source.layout.name.lower()
        facts |= {"format_version": source.format_version, "layout": layout, "bytes": sum(sizes.values())}
    if coerce("channels", channels, bool):
        facts["channels"] = channel_statistics(subset, progress)
    return facts | {
        "captures": len(source),
        "sequences": keys.group_by(["run", "sequence"]).aggregate([]).num_rows,
        "runs": pc.unique(keys["run"]).to_pylist(),
        "sensors": sorted(pc.unique(keys["sensor"]).to_pylist()),
        "splits": dict(Counter(splits_of(keys).to_pylist()).most_common()) if is_split else {},
        "columns": {name: _facts(each, sizes.get(name)) for name, each in subset.schema.items() if name not in KEYS},
        "warnings": list(map(relative, source.warnings)),
        "notes": list(map(relative, source.notes)),
        "skipped": [skipped._asdict() for skipped in relative.skipped([*source.skipped_before, *source.skipped])],
    }


def _facts(column: Column, size: int | None) -> dict[str, Any]:
    return {
        "kind": column.kind.name,
        "holds": contents(column),
        "element_type": column.element_type and str(column.element_type),
        "shape": list(column.shape) if column.is_tensor else None,
        "units": column.units,
        "axes": column.axes,
        "labels": {str(label_id): label for label_id, label in column.labels.items()},
        "label_table": column.label_table.value if column.labels else None,
        **{link: getattr(column, link) or None for link in _LINKS},
        "bytes": size if column.is_tensor else None,
    }
