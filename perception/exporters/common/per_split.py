"""A format that knows nothing of splits, written once for each, in a folder of its name."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.splits import PART_KEY, SPLIT, TRAIN, asked_for, splits_of


class PerSplit(Exporter):
    """Gives each split's rows to an exporter of its own."""

    def __init__(self, export: Export, format: type[Exporter]) -> None:
        super().__init__(export)
        schema = Schema(each for each in export.schema.values() if each.name != SPLIT)
        self._part = dataclasses.replace(export, schema=schema, is_part=True)
        self._format, self._details = format, export.schema[SPLIT].details
        self._exporters: dict[str, Exporter] = {}
        self.notes = format(self._part).notes  # raises now if the columns do not fit
        for split in asked_for(export.schema):  # now, or each worker of a cluster would read every key
            self._of(split)

    def _of(self, split: str) -> Exporter:
        def own_keys() -> Iterator[pa.Table]:
            for keys in self._part.keys():  # noqa: SIM118 - no dict
                yield keys.filter(pc.equal(splits_of(keys), split)) if SPLIT in keys.column_names else keys

        if split not in self._exporters:
            provenance = [*self._part.provenance, {PART_KEY: {"name": split, **self._details}}]
            part = dataclasses.replace(self._part, keys=own_keys, provenance=provenance)
            self._exporters.setdefault(split, self._format(part))
        return self._exporters[split]

    def export(self, capture: Row) -> Piece:
        split = capture[SPLIT] or TRAIN
        files, record = self._of(split).export(capture._only(self._part.schema))
        folder = self._part.folder_of(split)
        return Piece({f"{folder}/{name}": content for name, content in files.items()}, [split, record])

    def finish(self, records: Records) -> Iterable[File]:
        def records_of(split: str) -> Iterator[Any]:
            return (record for own, record in records() if own == split)

        columns = {SPLIT}
        for split in dict.fromkeys(split for split, _ in records()):
            exporter = self._of(split)
            for name, parts in exporter.finish(functools.partial(records_of, split)):
                yield f"{self._part.folder_of(split)}/{name}", parts
            self.notes += [f"{split}: {note}" for note in exporter.notes if note not in self.notes]
            columns.update(exporter.schema)
        self.schema = self.schema.select(name for name in self.schema if name in columns)
