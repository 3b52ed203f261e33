"""Keeping an empty result from replacing a good one."""

import contextlib
from collections.abc import Sequence

import pyarrow.compute as pc

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.storage import Storage
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import NO_OBJECTS
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.manifest import load_manifest


def object_columns(schema: Schema) -> list[Column]:
    """Find the columns that say whether a capture has objects: its lists of labels, or else its masks."""
    lists = [column for column in schema.of_kind(*kinds.OBJECT_LISTS) if column.kind != kinds.OCCLUSION]
    return lists or schema.of_kind(*kinds.IDS)


def has_objects(schema: Schema, captures: Captures) -> bool:
    """Whether any of the captures has an object. Masks are decoded only until one shows something."""
    for column in object_columns(schema):
        if column.is_tensor:
            if any(_shows_something(captures, column, row) for row in range(len(captures))):
                return True
        elif len(pc.list_flatten(captures.records[column.name])):
            return True
    return False


def _shows_something(captures: Captures, column: Column, row: int) -> bool:
    mask = captures.tensors[column.name][row]
    try:
        return mask is not None and bool((mask.read() > 0).any())
    except DataError:  # the format did without this mask, or it would have refused the capture
        return False


def lacks_objects(schema: Schema, shards: Sequence[ShardRecord]) -> bool:
    """Whether a result has columns for objects, and no object in them."""
    return bool(object_columns(schema)) and not any(shard.has_objects for shard in shards)


def check_not_emptied(destination: Storage, schema: Schema, shards: Sequence[ShardRecord]) -> None:
    """Raise if these shards have no rows or no objects, and would replace a result that may have some."""
    has_rows = any(shard.rows for shard in shards)
    if has_rows and not lacks_objects(schema, shards):
        return
    old_has_rows = old_lacks_objects = False
    if destination.has(names.EXPORT_LIST):
        old_has_rows, old_lacks_objects = True, destination.read(names.EXPORT_LIST).endswith(NO_OBJECTS)
    else:
        with contextlib.suppress(DataError):  # there is no dataset, or a damaged one
            manifest = load_manifest(destination)
            old_has_rows, old_lacks_objects = bool(manifest.shards), manifest.lacks_objects
    if old_has_rows and not (has_rows and old_lacks_objects):
        raise DestinationExistsError(
            f"The new result has no {'objects' if has_rows else 'rows'}, so the one in {destination.root} was kept. "
            "Check the pipeline's filters against `gtpipe info`, or delete the old result yourself."
        )
