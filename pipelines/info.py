"""What a source holds, without reading its pixels."""

import os
from typing import Any

import pyarrow.compute as pc

from gtpipe.perception.captures import Progress
from gtpipe.perception.dataset import Dataset
from gtpipe.perception.schema import KEYS
from gtpipe.perception.sources import open_source
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.describe import contents


def info(src: str | os.PathLike[str], progress: Progress | None = None) -> dict[str, Any]:
    """As JSON values."""
    source = open_source(src, progress=progress)
    keys = Dataset(source, columns=[]).table()
    facts: dict[str, Any] = {"path": os.fspath(src), "format": source.format}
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
        "columns": {
            name: {
                "kind": column.kind.name,
                "holds": contents(column),
                "element_type": column.element_type and str(column.element_type),
                "shape": list(column.shape) if column.is_tensor else None,
                "units": column.units,
                "axes": column.axes,
                "labels": {str(label_id): label for label_id, label in column.labels.items()},
                "bytes": sizes.get(name) if column.is_tensor else None,
            }
            for name, column in Dataset(source).schema.items()
            if name not in KEYS
        },
        "warnings": list(source.warnings),
        "notes": list(source.notes),
        "skipped": [skipped._asdict() for skipped in (*source.skipped_before, *source.skipped)],
    }
