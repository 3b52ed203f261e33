"""Adding shards to a dataset. Its files stay as they are, and one new manifest lists both."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped, all_records
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.manifest import FORMAT_VERSION, Manifest
from gtpipe.perception.store.sink import OnDamage, object_columns, stop
from gtpipe.perception.store.source import StoreSource
from gtpipe.perception.store.writer import StoreWriter


class Base(NamedTuple):
    """The dataset that is added to."""

    manifest: Manifest
    keys: pa.Table
    """Of all its rows, in order."""
    stored_rows: Array
    """Where each of those rows is in the shards."""


class Appender(StoreWriter):
    """Writes new shards beside those of `base`.

    Args:
        schema: the base's columns, and then any new ones.
        fitted: gives a batch that schema, and the names that its runs have in the dataset.
        own_names: the name that each of those runs has in its source, for messages.
        provenance: makes the dataset's provenance from that of the new rows.
    """

    def __init__(
        self,
        path: Location,
        base: Base,
        schema: Schema,
        fitted: Callable[[Captures], Captures],
        own_names: Mapping[str, str],
        provenance: Callable[[Provenance], Provenance],
        job: str | None,
    ) -> None:
        super().__init__(path, schema, layout=base.manifest.layout, overwrite=True, job=job, base=base.manifest)
        self._base, self._fitted, self._own_names, self._provenance = base, fitted, own_names, provenance

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_base", "_provenance")}

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        def under_own_name(key: Key, error: DataError) -> None:
            on_damage(key._replace(run=self._own_names[key.run]), error)

        return super().write_shard(number, map(self._fitted, batches), parallel_map, under_own_name)

    def commit(
        self, shards: Sequence[ShardRecord], *, provenance: Provenance = (), skipped: Sequence[Skipped] = ()
    ) -> Schema:
        old = self._base.manifest
        if not any(shard.rows for shard in shards):
            return old.schema
        had_objects = bool(old.shards and object_columns(old.schema)) and not old.lacks_objects
        has_objects = had_objects or any(shard.has_objects for shard in shards)
        lacks_objects = bool(object_columns(self._schema)) and not has_objects
        in_order = sorted(shards, key=lambda shard: shard.number)
        new = self._manifest_of(in_order, self._provenance(provenance), skipped, lacks_objects)
        try:
            keys = all_records(StoreSource(self._storage.root, new), [])
        finally:
            self._transaction.check_not_lost()  # the winner of a race removes the others' files
        added = tuple(new.stored_names[name] for name in new.schema if name not in old.schema)
        # A capture that was skipped as damaged may have been repaired.
        arrived = {str(Key(**key)) for key in keys.to_pylist()} if old.skipped else set()
        schema = self._publish(
            dataclasses.replace(
                new,
                shards=[*(shard._replace(lacks=(*shard.lacks, *added)) for shard in old.shards), *new.shards],
                skipped=list(dict.fromkeys([*(each for each in old.skipped if each.what not in arrived), *skipped])),
                order=_order(self._base, keys),
            )
        )
        self.bytes_written -= sum(file.size for shard in old.shards for file in shard.files)
        if old.format_version < FORMAT_VERSION:
            self.notes = [f"The dataset had format version {old.format_version}, and has {FORMAT_VERSION} from now on."]
        return schema


def _order(base: Base, keys: pa.Table) -> list[tuple[int, int]]:
    """Return the spans of stored rows that make the key order, or none if the rows are stored in it."""
    stored = np.concatenate([base.stored_rows, len(base.keys) + np.arange(len(keys))])
    # The sort is stable, so the rows that a step made of one capture stay in their order.
    ranks = pc.sort_indices(pa.concat_tables([base.keys, keys]), [(name, "ascending") for name in KEYS])
    rows = stored[ranks.to_numpy()]
    firsts = np.append(0, np.flatnonzero(np.diff(rows) != 1) + 1)
    lengths = np.diff(firsts, append=len(rows))
    return list(zip(rows[firsts].tolist(), lengths.tolist(), strict=True)) if len(firsts) > 1 else []
