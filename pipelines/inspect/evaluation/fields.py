"""Joining each scored object with all that the source knows of it and of its capture."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.boxes import NO_ID
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.labels.object_table import join_objects, listed_in, object_columns
from gtpipe.perception.labels.objects import BOX_FIELDS
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.views.custom_fields import CUSTOM_HOLDERS, custom_lists
from gtpipe.perception.views.metadata import count_names, counts, metadata
from gtpipe.perception.views.splits import SPLIT, has_splits
from gtpipe.perception.views.subset import Subset
from gtpipe.perception.views.where import identifier
from gtpipe.pipelines.inspect.evaluation.distances import distances_to
from gtpipe.pipelines.inspect.evaluation.outcomes import Outcomes
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.evaluation.scope import Scope

ROW, DISTANCE = "row", "distance"
_ID = "instance_id"
# The truth has these already, as the model saw them.
_REPEATED = *KEYS, _ID, *BOX_FIELDS, "label", "label_id", "color"
# Up to a colour or a quaternion, each element of a list is a field of its own.
_MOST_ELEMENTS = 4


class Field(NamedTuple):
    """A single value of each object, or of each capture."""

    name: str
    sql: str
    values: pa.Array
    owners: Array | None
    """For a value of captures, the capture of each object."""


class Fields:
    """The columns that describe the scored objects, and those that describe their captures."""

    def __init__(self, outcomes: Outcomes, scope: Scope, workers: Workers) -> None:
        self._outcomes = outcomes
        self.rows = scope.given_rows(outcomes.rows)
        """For each scored capture, its row in the source."""
        source = scope.chosen.take(scope.places[outcomes.rows]).with_split_column()
        schema = Schema(each for each in source.schema.values() if each.name in scope.known_columns)
        # The number of predictions goes with the misses, but is no cause of them.
        table = metadata(source).drop_columns(list(count_names(source.schema).keys() - count_names(schema).keys()))
        of_captures = dict(zip(table.column_names, table.columns, strict=True))
        if scope.is_exported and has_splits(scope.truth.schema):
            of_captures[SPLIT] = Subset(scope.truth, outcomes.rows).splits()
        self.of_objects: dict[str, pa.Array] = {}
        if outcomes.described:
            ids = _source_ids(outcomes, scope)
            keys = np.where(ids == NO_ID, -(2**62), object_keys(outcomes.captures, ids))
            known = _of_objects(source, schema, keys)
            distances = distances_to(source, schema, outcomes.captures, ids, workers)
            if not np.isnan(distances).all():
                known = {DISTANCE: pa.array(distances, mask=np.isnan(distances))} | _apart(known, {DISTANCE}, "object_")
            taken = {ROW, *outcomes.described, *outcomes.results}
            self.of_objects = {**outcomes.described, **_apart(known, taken, "object_")}
        taken = {ROW, *self.of_objects, *outcomes.results}
        self.of_captures = {
            name: each.combine_chunks() for name, each in _apart(of_captures, taken, "capture_").items()
        }

    def table(self) -> pa.Table:
        """A row for each object: its capture's row and key, the results, and then all else."""
        owners = self._outcomes.captures
        of_captures = {name: each.take(owners) for name, each in self.of_captures.items()}
        first = {ROW: self.rows[owners]} | {name: of_captures[name] for name in KEYS}
        first |= {name: self.of_objects[name] for name in list(self.of_objects)[:2]}
        return pa.table({**first, **self._outcomes.results, **self.of_objects, **of_captures})

    def __iter__(self) -> Iterator[Field]:
        """Yield the fields with single values: first those of objects."""
        for columns, owners in (self.of_objects, None), (self.of_captures, self._outcomes.captures):
            for name, values in columns.items():
                sql, parts = identifier(name), {"": values}
                if pa.types.is_list(values.type):
                    lengths = pc.unique(pc.list_value_length(values)).drop_null().to_pylist()
                    count = lengths[0] if len(lengths) == 1 and lengths[0] <= _MOST_ELEMENTS else 0
                    parts = {f"[{at + 1}]": pc.list_element(values, at) for at in range(count)}  # SQL counts from 1
                for index, part in parts.items():
                    if not pa.types.is_nested(part.type) and part.null_count < len(part):
                        yield Field(name + index, sql + index, part, owners)


def _apart(columns: Mapping[str, pa.Array], taken: set[str], prefix: str) -> dict[str, pa.Array]:
    """The columns, with a prefix before each name that is taken."""
    renamed = {}
    for name, values in columns.items():
        new = name
        while new in taken or (new != name and new in columns):
            new = prefix + new
        renamed[new] = values
    return renamed


def _source_ids(outcomes: Outcomes, scope: Scope) -> Array:
    """Each object's instance id in the source. An export has it only where it lists a distinct id for each object."""
    ids = np.asarray(outcomes.described[_ID].fill_null(NO_ID), np.int64)
    if not scope.is_exported:
        return ids
    names = count_names(Schema(scope.truth.schema.of_kind(kinds.BOXES2D, kinds.CROWDS)))
    lengths = counts(Subset(scope.truth, outcomes.rows), names).values()
    totals = np.sum([each.fill_null(0).to_numpy() for each in lengths if each is not None], axis=0)
    listed = [(line and line.instance_ids) or [] for line in map(scope.lines.__getitem__, outcomes.rows)]
    is_whole = np.array([len({id_ for id_ in own if id_ and id_ > 0}) for own in listed]) == totals
    is_whole &= np.array(list(map(len, listed))) == totals
    return np.where(is_whole[outcomes.captures], ids, NO_ID)


def _of_objects(source: Subset, schema: Schema, keys: Array) -> dict[str, pa.Array]:
    """The fields that `Dataset.objects` has, for the objects with these keys."""
    columns = [each for each in object_columns(schema) if each.kind not in (kinds.DETECTIONS, kinds.CROWDS)]
    holders = [each for each in schema.of_kind(kinds.JSON) if each.name in CUSTOM_HOLDERS]
    captures = source.records(Schema([*columns, *holders]))
    # Keys may repeat, as for the crops of one capture, so each capture's place is carried through the join.
    captures = captures.set_column(KEYS.index("step"), "step", [np.arange(len(captures))])
    table = join_objects(captures, [*(listed_in(captures, column) for column in columns), *custom_lists(captures)])
    places = first_places(object_keys(table["step"].to_numpy(), table[_ID].fill_null(NO_ID).to_numpy()), keys)
    repeated = {*_REPEATED, *(f"{column.name}_{name}" for column in columns for name in _REPEATED)}
    table = table.select([name for name in table.column_names if name not in repeated])
    table = table.take(pa.array(places, mask=places < 0))
    return {name: table[name].combine_chunks() for name in table.column_names}
