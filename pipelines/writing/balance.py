"""Counting what each split received, and finding the splits that are empty or lack a class."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Source, record_batches
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.splits import SPLIT, asked_for, has_splits, splits_of

Tally = tuple[str, int, Sequence[str]]
"""A split, a number of its captures, and the classes that they show."""

_MOST_NAMED = 5


def class_columns(schema: Schema) -> list[Column]:
    """Return the lists of objects whose classes every split should have."""
    if not has_splits(schema):
        return []
    return schema.of_kind(kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS) or schema.of_kind(kinds.INSTANCES)


def tallies(schema: Schema, captures: Captures, left_out: Collection[str]) -> Iterator[Tally]:
    """Count a batch's captures and classes for each split, apart from the captures named in `left_out`."""
    if not has_splits(schema):
        return
    records = captures.records
    if left_out:
        records = records.filter([str(captures.key(row)) not in left_out for row in range(len(captures))])
    splits = splits_of(records)
    for split in pc.unique(splits):
        own, classes = records.filter(pc.equal(splits, split)), set()
        for column in class_columns(schema):
            ids: pa.Array = pc.unique(pc.struct_field(pc.list_flatten(own[column.name]), "label_id"))
            classes |= {column.labels[id_] for id_ in ids.to_pylist() if id_ in column.labels}
        yield split.as_py(), len(own), sorted(classes)


def summed(parts: Iterable[Tally]) -> list[Tally]:
    """Add up tallies, so that each split has one."""
    counts: Counter[str] = Counter()
    classes: dict[str, set[str]] = defaultdict(set)
    for split, count, names in parts:
        counts[split] += count
        classes[split].update(names)
    return [(split, count, sorted(classes[split])) for split, count in counts.items()]


def totals(schema: Schema, parts: Iterable[Tally]) -> list[Tally]:
    """Add up tallies in the order in which the splits were asked for, the empty ones included."""
    return summed([*((name, 0, ()) for name in asked_for(schema)), *parts])


def complaints(splits: Sequence[Tally], source: Source) -> Iterator[str]:
    """Yield a message for each split that lost all its rows, or lacks a class that another has.

    A split of which `source` has no row either is no fault: the source may be the val part of a dataset.
    """
    everywhere = {name for _, _, names in splits for name in names}
    remedy = "Whole scenes are split, so add scenes, or try `resplit=True` with other shares or another `split_seed=`."
    for split, count, names in splits:
        lacking = sorted(everywhere.difference(names))
        if not count and _has_rows_in(source, split):
            yield f"The {SPLIT} '{split}' is empty. {remedy}"
        elif count and lacking:
            more = f" and {len(lacking) - _MOST_NAMED:,} more" if len(lacking) > _MOST_NAMED else ""
            yield f"The {SPLIT} '{split}' has no object of: {', '.join(lacking[:_MOST_NAMED])}{more}. {remedy}"


def _has_rows_in(source: Source, split: str) -> bool:
    tables = record_batches(source, [SPLIT] if has_splits(source.schema) else [])
    return any(split in pc.unique(splits_of(table)).to_pylist() for table in tables)
