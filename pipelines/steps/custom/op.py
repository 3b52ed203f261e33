"""Any Sentis op as a step."""

from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, get_args

import numpy as np

from gtpipe._arguments import choices
from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.custom.single_values import single_value
from gtpipe.pipelines.steps.custom.tensor_step import COMMON_SETTINGS, TensorStep, entering_type, names_in
from gtpipe.pipelines.steps.declaration import known_settings
from gtpipe.pipelines.trace import Entry, Flow, bridge
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol
from gtpipe.sentis.ops import OPS


class OpStep(TensorStep):
    """`ops.<name>`. The op sees one capture's tensors, so it has no batch axis and cannot mix captures."""

    def __init__(self, name: str, table: Mapping[str, Any]) -> None:
        op = self._op = OPS[name.removeprefix("ops.")]
        super().__init__(name, known_settings(table, [*COMMON_SETTINGS, *op.signature.parameters]))
        operands = [key for key in op.tensor_parameters if key != "seed"]
        if "input" in self._table:
            free = [key for key in operands if key not in self._arguments]
            names = names_in("input", self._table["input"])
            if not free or (len(names) > len(free) and not op.takes_list(free[0])):
                raise PipelineError(f"'input' names more columns than its operands, which are {operands}, can take.")
            self._arguments |= {free[0]: names} if op.takes_list(free[0]) else dict(zip(free, names, strict=False))
        for key, parameter in op.signature.parameters.items():
            if key not in self._arguments and parameter.default is parameter.empty:
                if NoneType not in get_args(parameter.annotation):
                    raise PipelineError(f"It needs the setting '{'input' if [key] == operands[:1] else key}'.")
                self._arguments[key] = None
        if isinstance(self._arguments.get("seed"), str):
            operands.append("seed")
        self._operands = {key: self._arguments[key] for key in operands if self._arguments.get(key) is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpStep, (self.name, self._table)

    def apply(self, flow: Flow) -> None:
        op, arguments = self._op, dict(self._arguments)
        listed = {
            key: list(value) if op.takes_list(key) and isinstance(value, list | tuple) else [value]
            for key, value in self._operands.items()
        }
        either = self._shared_type(flow, [item for key in listed if self._is_either(key) for item in listed[key]])
        inputs: dict[Symbol, Entry] = {}
        for key, items in listed.items():
            data_type = either if self._is_either(key) else op.tensor_parameters[key].data_types[0]
            operands = [self._operand(flow, key, item, data_type, inputs) for item in items]
            arguments[key] = operands if op.takes_list(key) else operands[0]
        first_value = next(iter(self._operands.values()), None)
        first = flow.column(first_value) if isinstance(first_value, str) else None
        if op.channels_first and first:
            result, dims = self._over_channels(flow, arguments, first)
            self._write(flow, result, inputs, dims=dims)
        else:
            kept = first.element_type if first and op.moves_only else None
            self._write(flow, getattr(flow.ops, op.name)(**arguments), inputs, element_type=kept)

    def _is_either(self, key: str) -> bool:
        return len(self._op.tensor_parameters[key].data_types) > 1

    def _shared_type(self, flow: Flow, items: Sequence[Any]) -> DataType:
        """The data type of the operands that may be Float or Int: the columns decide, or else the constants."""
        if columns := [flow.column(item) for item in items if isinstance(item, str)]:
            types = {entering_type(each) for each in [each for each in columns if each.is_tensor] or columns}
            return DataType.INT if DataType.INT in types else DataType.FLOAT
        return DataType.INT if all(_array(item).dtype.kind != "f" for item in items) else DataType.FLOAT

    def _operand(self, flow: Flow, key: str, item: Any, data_type: DataType, inputs: dict[Symbol, Entry]) -> Any:
        if not isinstance(item, str):
            takes_number = float in choices(self._op.signature.parameters[key].annotation)
            if takes_number and data_type is DataType.FLOAT and isinstance(item, int | float):
                return item
            return flow.constant(_array(item), data_type)
        entry = flow.entry(item)
        if not entry.column.is_tensor:
            value = single_value(flow, entry.column)
            return value.astype(data_type) if data_type is DataType.FLOAT else value
        may_widen = entry.column.element_type in bridge.NARROW_TYPES and entry.column.kind not in kinds.IDS
        symbol = flow.symbol(entry, data_type if may_widen else None)
        if symbol.data_type is not data_type:
            raise PipelineError(
                f"'{key}' must be {data_type} here, but '{entry.column.name}' is {entry.column.element_type}. "
                "Add a 'cast' step before it."
            )
        inputs[symbol] = entry
        return symbol

    def _over_channels(self, flow: Flow, arguments: dict[str, Any], column: Column) -> tuple[Any, tuple[str, ...]]:
        """Call an op that wants (N, C, H, W) on a column with its own order of axes, and give the result that order."""
        ops, key, dims = flow.ops, next(iter(self._operands)), column.dims
        x = arguments[key]
        if dims:
            x = ops.transpose(x, [dims.index(dim) for dim in kinds.CHANNELS_FIRST if dim in dims])
        arguments[key] = ops.unsqueeze(x, [0, 1] if len(dims) == 2 else [0])
        if "grid" in arguments:
            arguments["grid"] = ops.unsqueeze(arguments["grid"], [0])
        result = getattr(ops, self._op.name)(**arguments)
        if "rois" in arguments:  # its first axis counts regions
            return result, ()
        if len(dims) == 2 and result.shape[1] == 1:
            return ops.squeeze(result, [0, 1]), dims
        result = ops.squeeze(result, [0])
        if len(dims) == 3:
            return ops.transpose(result, [kinds.CHANNELS_FIRST.index(dim) for dim in dims]), dims
        return result, kinds.CHANNELS_FIRST if dims else ()


def _array(constant: Any) -> Array:
    try:
        array = np.asarray(constant)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "buif":
        raise PipelineError(f"An operand is a column's name, a number or rows of numbers, not {constant!r:.80}.")
    return array
