"""Checking what a NumPy step's function returned against the columns that it declared."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.common.inference import misfit
from gtpipe.pipelines.steps.custom.declared import Shape, has_classes

# With all that are floats, these are the fields that a record must have.
_MEASURES = {"width", "height", "translation", "size", "rotation", "position", "points", "projection"}


def shown(value: Any) -> str:
    """Describe a wrong result in a few words. An array's own text would fill a page."""
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


def checked_tensor(value: Any, column: Column, shape: Shape) -> Array:
    """Return a copy in the column's type, so that the function may use its array again."""
    assert column.element_type
    dtype, array = column.element_type.dtype, _array(value)
    if array.dtype.kind not in "buif":
        raise DataError(f"It returned {shown(value)} for '{column.name}', which must be an array of numbers.")
    if array.ndim != len(shape) or any(each not in (None, size) for each, size in zip(shape, array.shape, strict=True)):
        declared = tuple(-1 if each is None else each for each in shape)
        raise DataError(
            f"It returned the shape {array.shape} for '{column.name}', which is declared as {declared}. "
            "If that is meant, say so with 'shape'."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.array(array, dtype, order="C")
    # Floats for integers are refused even if they are whole, or a black frame would pass and the next one fail.
    if dtype.kind != "f" and array.dtype != dtype and (array.dtype.kind == "f" or (converted != array).any()):
        raise DataError(
            f"It returned {array.dtype} for '{column.name}', which is declared as {dtype} and cannot hold that. "
            "Convert it, or say what it is with 'dtype'."
        )
    return converted


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):  # PyTorch's, which may be on a GPU
        value = value.detach().cpu().numpy()
    try:
        return np.asarray(value)
    except ValueError:
        return np.asarray(None)


def check_ids(mask: Array, column: Column, before: Array | None, listed: Sequence[int]) -> None:
    """Raise for an id that the mask did not have, and that no class or listed object has. Interpolating makes such."""
    if before is None and not column.labels:
        return
    changed = mask[mask != before] if before is not None and before.shape == mask.shape else mask.ravel()
    known = list(column.labels) if column.kind == kinds.SEMANTIC else listed
    strays = changed[(changed > 0) & ~np.isin(changed, known)]
    if before is not None and len(strays):
        strays = strays[~np.isin(strays, before)]
    if len(strays):
        remedy = "Name a new class in 'labels'" if column.kind == kinds.SEMANTIC else "List a new object in an output"
        raise DataError(
            f"It returned the id {strays[0]} in '{column.name}', which stands for nothing. "
            f"Resample masks with nearest neighbours. {remedy}."
        )


def checked_record(value: Any, column: Column) -> Any:
    """Return a copy in Python's own types, in which each object has both the name and the id of its class."""
    value, arrow_type = _plain(value), column.kind.arrow_type
    if column.kind == kinds.JSON:
        try:
            return json.dumps(value, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise DataError(f"What it returned for '{column.name}' is not JSON: {error}.") from None
    if isinstance(arrow_type, pa.StructType) and isinstance(value, dict):
        _check_fields(value, arrow_type, column)
    if isinstance(arrow_type, pa.ListType) and isinstance(value, list):
        if not all(isinstance(each, dict) for each in value):
            fields = ", ".join(arrow_type.value_type.names)
            raise DataError(f"It must return a list of dicts for '{column.name}', each with {fields}.")
        for record in value:
            _check_fields(record, arrow_type.value_type, column)
            if has_classes(column):
                _complete_class(record, column)
    return value


def as_records(values: Sequence[Any], column: Column) -> pa.Array:
    """Return the checked records of some captures as a column."""
    if why := misfit(values, column.kind.arrow_type):
        raise DataError(f"What it returned for '{column.name}' is not of kind {column.kind}: {why}.")
    return pa.array(values, column.kind.arrow_type)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _check_fields(record: Mapping[str, Any], fields: pa.StructType, column: Column) -> None:
    """A field that is left out would become null unnoticed. One that is not known must be given as None."""
    measures = (each.name for each in fields if each.type == pa.float64() or each.name in _MEASURES)
    if lacking := [name for name in measures if name not in record]:
        raise DataError(f"A record that it returned for '{column.name}' has no '{lacking[0]}'.")
    if "instance_id" in fields.names and record.get("instance_id") is None:
        raise DataError(f"A record that it returned for '{column.name}' has no 'instance_id'. Give each object one.")


def _complete_class(record: dict[str, Any], column: Column) -> None:
    id_, name = record.get("label_id"), record.get("label")
    if id_ is None and name is None:
        if "label" not in record and "label_id" not in record:
            raise DataError(f"A record that it returned for '{column.name}' has no 'label'.")
        return
    fitting = [each for each in column.labels.items() if id_ in (None, each[0]) and name in (None, each[1])]
    if not fitting:
        raise DataError(
            f"It returned the label {name!r} with the label_id {id_} in '{column.name}', whose classes are "
            f"{dict(column.labels)!r:.200}. To change a class, give just one of the two. Name new classes in 'labels'."
        )
    record["label_id"], record["label"] = fitting[0]
