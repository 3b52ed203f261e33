"""Cameras and single values, such as a row's number or flag, as inputs of ops and traced functions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError, DataError, PipelineError, suggest
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.records import numbers, vectors
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Symbol, fed
from gtpipe.sentis.enums import DataType

VALUE_TYPES = {
    kinds.NUMBER: DataType.FLOAT,
    **dict.fromkeys((kinds.INTEGER, kinds.NUMBER_KEY, kinds.FLAG), DataType.INT),
}
"""The kinds of single values that can be traced, and their types."""
_CAMERA_FIELDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("width", "height", "fx", "fy", "cx", "cy"), ()),
    "K": (3, 3),
    "position": (3,),
    "rotation": (4,),
    "distortion": (8,),
}


class TracedCamera(Mapping[str, Symbol]):
    """The numbers of a camera's record, and its matrix `K`, as Float tensors: `camera["fx"]` or `camera.fx`."""

    def __init__(self, fields: Iterator[Symbol]) -> None:
        self._fields = {name: next(fields) for name in _CAMERA_FIELDS}
        self.read: set[str] = set()
        """The fields that the function has asked for."""

    def __getitem__(self, name: str) -> Symbol:
        if name not in self._fields:
            raise ArgumentError(f"A traced camera has no '{name}'. {suggest(str(name), self._fields)}")
        self.read.add(name)
        return self._fields[name]

    def __getattr__(self, name: str) -> Symbol:
        if name not in _CAMERA_FIELDS:
            raise AttributeError(f"A traced camera has no '{name}'. {suggest(name, _CAMERA_FIELDS)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def camera_fields(flow: Flow, column: Column, any_lens: bool) -> list[Symbol]:
    """What a `TracedCamera` is made of. A field that a capture's camera lacks is an error only if it is used."""
    return [
        _fed_record(flow, column, _camera_field, shape, DataType.FLOAT, field=field, any_lens=any_lens)
        for field, shape in _CAMERA_FIELDS.items()
    ]


def single_value(flow: Flow, column: Column) -> Symbol:
    """A column of numbers or flags, as a tensor without axes."""
    if column.kind not in VALUE_TYPES:
        raise PipelineError(
            f"'{column.name}' holds {column.kind} records, not tensors, and cannot be traced. "
            "A function with numpy = true can take it."
        )
    symbol = _fed_record(flow, column, _values, (), VALUE_TYPES[column.kind])
    symbol.is_bool = column.kind == kinds.FLAG
    return symbol


def _fed_record(
    flow: Flow, column: Column, read: Callable[..., Array], shape: tuple[int, ...], data_type: DataType, **more: Any
) -> Symbol:
    """Feed numbers from a column of records. What is computed from them is null where the column is."""
    records = flow.records(column.name)
    values = NOTHING if flow.lacks(column.name) else Host(read, records, name=column.name, **more)
    symbol = fed(values, shape, data_type)
    flow.state.presence.load(symbol, column.name, values)
    return symbol


def _values(values: pa.Array, name: str) -> Array:
    if values.null_count:
        raise DataError(f"It has no value of '{name}'.")
    array: Array = values.to_numpy(zero_copy_only=False)
    if array.dtype.kind == "i" and (is_large := array.astype(np.int32) != array).any():
        raise DataError(f"'{name}' is {array[is_large][0]}, which is past the 32 bits of a traced integer.")
    return array


def _camera_field(cameras: pa.StructArray, name: str, field: str, any_lens: bool) -> Array:
    if field == "distortion":
        return np.asarray(Camera.of_batch(cameras).distortion)
    if field == "K":
        matrices = np.tile(np.eye(3), (len(cameras), 1, 1))
        for part, (row, column) in {"fx": (0, 0), "fy": (1, 1), "cx": (0, 2), "cy": (1, 2)}.items():
            matrices[:, row, column] = _camera_field(cameras, name, part, any_lens)
        return matrices
    shape = _CAMERA_FIELDS[field]
    values = np.asarray(vectors(cameras, field, *shape) if shape else numbers(cameras, field), float)
    if np.isnan(values).any():
        raise DataError(f"Its camera, '{name}', does not state its {field}, which a step uses.")
    if field in ("fx", "fy") and not any_lens and Camera.of_batch(cameras).is_distorted.any():
        raise DataError(
            f"Its camera, '{name}', has lens distortion, so its {field} alone gives no rays. Put the step before "
            "'to_camera', start from 'points', or use the camera's 'distortion' too."
        )
    return values
