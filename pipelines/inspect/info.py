"""What a source holds, without reading its pixels."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.dataset import Dataset
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Progress
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.readers.registry import open_source
from gtpipe.perception.store import StoreSource
from gtpipe.perception.views.splits import SPLIT, has_splits, splits_of
from gtpipe.pipelines.plan.describe import contents

_LINKS = "camera", "mask", "derived_from", "superseded_by"


def info(src: str | os.PathLike[str], progress: Progress | None = None) -> dict[str, Any]:
    """As JSON values, which name no folder above the source."""
    source = open_source(src, progress=progress)
    keys, relative = Dataset(source, columns=[SPLIT] * has_splits(source.schema)).table(), RelativePaths(source.roots)
    path = os.fspath(src)
    facts: dict[str, Any] = {"path": Path(path).name if Path(path).is_absolute() else path, "format": source.format}
    sizes = {}
    if isinstance(source, StoreSource):
        sizes = dict(source.size_bytes)
        facts |= {
            "format_version": source.format_version,
            "layout": source.layout.name.lower(),
            "bytes": sum(sizes.values()),
        }
    return facts | {
        "captures": len(source),
        "sequences": keys.group_by(["run", "sequence"]).aggregate([]).num_rows,
        "runs": pc.unique(keys["run"]).to_pylist(),
        "sensors": sorted(pc.unique(keys["sensor"]).to_pylist()),
        "splits": _split_sizes(keys) if has_splits(source.schema) else {},
        "columns": {
            name: {
                "kind": column.kind.name,
                "holds": contents(column),
                "element_type": column.element_type and str(column.element_type),
                "shape": list(column.shape) if column.is_tensor else None,
                "units": column.units,
                "axes": column.axes,
                "labels": {str(label_id): label for label_id, label in column.labels.items()},
                "label_table": column.label_table.value if column.labels else None,
                **{link: getattr(column, link) or None for link in _LINKS},
                "bytes": sizes.get(name) if column.is_tensor else None,
            }
            for name, column in Dataset(source).schema.items()
            if name not in KEYS
        },
        "warnings": list(map(relative, source.warnings)),
        "notes": list(map(relative, source.notes)),
        "skipped": [skipped._asdict() for skipped in relative.skipped([*source.skipped_before, *source.skipped])],
    }


def _split_sizes(records: pa.Table) -> dict[str, int]:
    counts = pc.value_counts(splits_of(records)).to_pylist()
    return {each["values"]: each["counts"] for each in sorted(counts, key=lambda each: -each["counts"])}
