"""`info`: what a source holds, without reading its pixels."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Progress
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.store import StoreSource
from gtpipe.perception.views.splits import SPLIT, has_splits, splits_of
from gtpipe.pipelines.plan.describe import contents

_LINKS = "camera", "mask", "derived_from", "superseded_by"


def info(src: SourceLike, *, progress: Progress | None = None) -> dict[str, Any]:
    """Say what a source holds, without decoding its images.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged.
        progress: Called with what is being done, how many items are done, and how many there are.

    Returns:
        What `gtpipe info --json` prints: `path`, `format`, the numbers of `captures` and `sequences`, the names of
        `runs` and `sensors`, the sizes of `splits`, a description of each of the `columns`, and `warnings`, `notes`
        and what was `skipped`. A whole stored dataset also has `format_version`, `layout` and `bytes`.

    Raises:
        UsageError: A path does not exist, or an argument is wrong.
        DataError: A path holds nothing that gtpipe can read, or a file is damaged.
    """
    subset = find_sources(src).open(progress=progress)
    source, is_split = subset.source, has_splits(subset.whole.schema)
    keys, relative = subset.records(source.schema.select([SPLIT] if is_split else [])), RelativePaths(source.roots)
    given = src if isinstance(src, list | tuple) else [src]
    typed = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    # The folders of an absolute path are private to this machine.
    names = [Path(each).name if Path(each).is_absolute() else each for each in typed]
    path = ", ".join(names if len(typed) == len(given) else (each.name for each in source.roots))
    facts: dict[str, Any] = {"path": path, "format": source.format}
    sizes = {}
    if isinstance(source, StoreSource):
        sizes, layout = dict(source.size_bytes), source.layout.name.lower()
        facts |= {"format_version": source.format_version, "layout": layout, "bytes": sum(sizes.values())}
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
