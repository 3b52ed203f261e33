"""A table of single values for each capture: its keys, its counts of objects, and what the randomizers reported."""

from collections.abc import Collection

import pyarrow as pa

from gtpipe.perception.labels.capture_values import capture_values, columns_with_values, length_of, taken
from gtpipe.perception.labels.metric_values import PREFIX
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import CaptureValues, Wanted
from gtpipe.perception.model.column_names import METRICS
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.splits import SPLIT, has_splits, splits_of
from gtpipe.perception.views.subset import Subset


def metadata(subset: Subset) -> pa.Table:
    """Return the keys, the columns of single values, the counts and the metrics, in the order of the subset's rows."""
    plain = [column.name for column in subset.schema.of_kind(*kinds.KEYS, *kinds.SCALARS)]
    return pa.table(record_columns(subset, plain) | counts(subset, count_names(subset.schema)) | metric_values(subset))


def record_columns(subset: Subset, names: Collection[str]) -> CaptureValues:
    """Read these columns. A capture without a split is in train, as it is for every other reader."""
    if not names:
        return {}
    records = subset.table(pa.schema({name: subset.whole.schema[name].kind.arrow_type for name in names}))
    columns = {name: records[name] for name in names}
    return columns | {SPLIT: splits_of(records)} if SPLIT in names and has_splits(subset.whole.schema) else columns


def count_names(schema: Schema) -> dict[str, str]:
    """Map the name of each count to the list of objects that it counts. A column of the same name comes first."""
    names = {f"{column.name}_count": column.name for column in schema.of_kind(*kinds.OBJECT_LISTS)}
    return {name: column for name, column in names.items() if name not in schema}


def counts(subset: Subset, names: dict[str, str]) -> CaptureValues:
    """Count each capture's objects. `names` is a part of what `count_names` gives."""
    values = _of_subset(subset, list(names.values()), None)
    unknown = pa.chunked_array([pa.nulls(len(subset), pa.int64())])
    return {name: values.get(length_of(column), unknown) for name, column in names.items()}


def metric_values(subset: Subset, wanted: Wanted = None) -> CaptureValues:
    """Return a column for each name in the metrics of the whole source. It is None if it is not `wanted`."""
    schema = subset.schema
    if METRICS not in columns_with_values(schema):
        return {}
    own_names = wanted and wanted | {name.removeprefix(PREFIX) for name in wanted}
    in_use = {name.lower() for name in (SPLIT, *subset.whole.schema, *count_names(schema))}
    values = _of_subset(subset, [METRICS], own_names)
    return {PREFIX + name if name in in_use else name: values[name] for name in sorted(values)}


def _of_subset(subset: Subset, columns: list[str], wanted: Wanted) -> CaptureValues:
    # From the whole source, so that names and types do not depend on which rows are chosen.
    return taken(capture_values(subset.whole, columns, wanted), subset.rows)
