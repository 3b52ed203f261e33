"""Finding the captures whose semantic mask failed to render, which missing="skip" leaves out."""

import contextlib
from collections.abc import Collection

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.masks import BlankMasks, with_one_ignored_id
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.runtime.resources import captures_at_once, worker_count
from gtpipe.pipelines.runtime.runner import bytes_per_capture
from gtpipe.pipelines.runtime.threads import ThreadPool

_ROWS_AT_ONCE = 64


def rows_with_blank_masks(source: Source, rows: Array, required: Collection[str]) -> Array:
    """Select the rows in which a `required` semantic mask is blank, though a box shows one of its classes."""
    masks = [each for each in source.schema.of_kind(kinds.SEMANTIC) if each.name in required]
    return np.array([row for mask in masks for row in _rows_with_blank(mask, source, rows)], np.int64)


def _rows_with_blank(mask: Column, source: Source, rows: Array) -> list[int]:
    chooser = ColumnChooser(source.schema, [mask.name], "", as_read=False, provenance=source.provenance)
    blank_masks, boxes = BlankMasks(chooser), chooser.consult(kinds.BOXES2D)
    if not own_classes(mask) & own_classes(*boxes):
        return []

    def blank_among(some: list[int]) -> list[int]:
        try:
            captures = source.read(some, [mask.name, *(each.name for each in boxes)])
        except DataError:  # damage is reported when the capture's turn comes
            return [row for each in some for row in blank_among([each])] if len(some) > 1 else []
        found = []
        for at, tensor in enumerate(captures.tensors[mask.name]):
            with contextlib.suppress(DataError):
                ids = with_one_ignored_id(mask, tensor.read()) if tensor else None
                if (
                    ids is not None
                    and blank_masks.is_blank(ids)
                    and blank_masks.fault(captures.records, at, ids, [mask])
                ):
                    found.append(some[at])
        return found

    parts = (rows[start : start + _ROWS_AT_ONCE].tolist() for start in range(0, len(rows), _ROWS_AT_ONCE))
    with ThreadPool(1, captures_at_once(worker_count(None), bytes_per_capture(Schema([mask])))) as pool:
        return [row for found in pool.ahead(blank_among, parts) for row in found]
