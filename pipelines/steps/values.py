"""Steps that change the values or the type of one tensor column."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.captures import Cell
from gtpipe.perception.element_type import Array, ElementType
from gtpipe.perception.schema import Column
from gtpipe.pipelines import bridge
from gtpipe.pipelines.flow import NORMALIZED, Entry, Flow
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, setting
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol


class Normalize(BuiltInStep, name="normalize"):
    """Turn a picture of 0 to 255, (H, W, C), into Float (C, H, W): (x / 255 - mean) / std."""

    input: str | None = setting("The picture. By default, the only rgb column.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    mean: float | Sequence[float] = setting("One number, or one for each channel.", default=0.0)
    std: float | Sequence[float] = setting("One number, or one for each channel.", default=1.0, least=1e-12)

    def apply(self, flow: Flow) -> None:
        column = flow.column(self.input) if self.input else flow.pick(None, kinds.RGB)
        is_picture = column.kind in kinds.PICTURES or column.element_type is ElementType.BYTE
        if not column.dims or not is_picture or column.encoding == NORMALIZED:
            raise PipelineError(
                f"It takes a picture of 0 to 255, but '{column.name}' is {column.encoding or column.kind}. "
                "For other values, use ops.sub and ops.div."
            )
        ops, x, dims = flow.ops, flow.tensor(column.name, DataType.FLOAT), column.dims
        if kinds.CHANNEL not in dims:
            x, dims = ops.unsqueeze(x, [0]), (kinds.CHANNEL, *dims)
        x = ops.transpose(x, [dims.index(dim) for dim in kinds.CHANNELS_FIRST])
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        for key, values in (("mean", mean), ("std", std)):
            if x.shape[0] != len(values) != 1:
                raise PipelineError(
                    f"'{key}' has {len(values)} numbers, but '{column.name}' has {x.shape[0]} channels."
                )
        x = ops.add(ops.mul(x, flow.constant(1 / (255 * std))), flow.constant(-mean / std))
        name, details = (
            flow.output_name(self.output, column.name),
            {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()},
        )
        result = Column(name, kinds.IMAGE, dims=kinds.CHANNELS_FIRST, encoding=NORMALIZED, details=details)
        flow.put(Entry.of_tensor(result, x, flow.entry(column.name).size))


class Cast(BuiltInStep, name="cast"):
    """Give a tensor column another element type.

    Floats become whole numbers toward zero, and anything but 0 becomes true. A value that the new type cannot
    hold, NaN included, stops the run unless `clip` is set, so ids never merge unnoticed.
    """

    input: str = setting("The column.")
    to: ElementType = setting("The new element type.")
    output: str | None = setting(OUTPUT_HELP, default=None)
    clip: bool = setting("Use the nearest value that the type can hold, and 0 for NaN.", default=False)

    def apply(self, flow: Flow) -> None:
        entry = flow.entry(self.input)
        column = dataclasses.replace(entry.column, name=flow.output_name(self.output, entry.column.name))
        if isinstance(entry.value, Host) and column.element_type in (*bridge.WIDE_TYPES, self.to):
            # Sentis cannot hold these values, or need not see them.
            cells = Host(self._converted, entry.value) if column.element_type is not self.to else entry.value
            flow.put(Entry(dataclasses.replace(column, element_type=self.to), cells, entry.size))
            return
        x = flow.tensor(self.input)
        if self.to is ElementType.BOOL:
            x = flow.ops.not_(flow.ops.equal(x, flow.constant(0, x.data_type)))
        elif self.to is ElementType.FLOAT:
            x = flow.ops.cast(x, DataType.FLOAT)
        elif self.to is not ElementType.DOUBLE:
            x = self._as_integers(flow, x, column)
        flow.put(Entry.of_tensor(column, x, entry.size, self.to))

    def _as_integers(self, flow: Flow, x: Symbol, column: Column) -> Symbol:
        assert column.element_type
        if np.can_cast(column.element_type.dtype, self.to.dtype):
            return x
        ops, limits = flow.ops, np.iinfo(self.to.dtype)
        low, high = max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)
        whole = ops.cast(x, DataType.INT)
        held: Symbol = ops.min([ops.max([whole, flow.constant(low, DataType.INT)]), flow.constant(high, DataType.INT)])
        if self.clip:
            return held
        fits = ops.equal(whole, held)
        if x.data_type is DataType.FLOAT:
            fits = ops.and_(fits, ops.less(ops.abs(x), flow.constant(2.0**31)))
        return flow.refuse(held, ops.not_(fits), self._overflow(low, high))

    def _overflow(self, low: int, high: int) -> str:
        return (
            f"'{self.input}' has a value outside {low} to {high}, so it cannot be cast to {self.to}. "
            "Choose a wider type, or set clip = true."
        )

    def _converted(self, cells: Sequence[Cell | None]) -> list[Cell | None]:
        return [cell and bridge.ConvertedCell(cell, self._convert) for cell in cells]

    def _convert(self, values: Array) -> Array:
        dtype = self.to.dtype
        with np.errstate(invalid="ignore", over="ignore"):
            if dtype.kind in "fb":
                return values.astype(dtype)
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            whole = np.trunc(values) if values.dtype.kind == "f" else values
            below, above, is_nan = whole < low, whole >= high + 1, whole != whole
            if not self.clip and (below | above | is_nan).any():
                raise DataError(self._overflow(low, high))
            return np.select([below, above, is_nan], np.array([low, high, 0], dtype), whole.astype(dtype))
