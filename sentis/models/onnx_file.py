"""Turning an ONNX file into a `Model`, and finding all in it that cannot run."""

import dataclasses
import graphlib
import itertools
import math
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.models.folding import narrowed
from gtpipe.sentis.models.graph import unsupported
from gtpipe.sentis.models.large_integers import has_large_integers, refused_uses
from gtpipe.sentis.models.model import Layer, Model, ModelConstant, TensorInfo
from gtpipe.sentis.models.onnx_tensors import FLOAT_TYPES, NARROW_TYPES, TYPES, Damage, TensorReader, type_name
from gtpipe.sentis.models.operators import OPERATORS
from gtpipe.sentis.ops.declaration import MOST_ELEMENTS
from gtpipe.sentis.shape import MAX_RANK
from gtpipe.sentis.symbolic import SymbolicTensorShape

OLDEST_OPSET = 7
MAX_NODES = 100_000
_OWN_DOMAINS = "", "ai.onnx"
_CUT_OFF = "it is cut off, or is no ONNX model. Copy or export it again"
_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}
_UNKNOWN = ""


class OnnxFile:
    """A parsed file. `unsupported` counts what keeps `model` from running. Raises Damage if there is no model."""

    def __init__(self, content: bytes, path: Path | None) -> None:
        try:
            proto = onnx.ModelProto.FromString(content)
        except DecodeError:
            raise Damage(_CUT_OFF) from None
        graph = proto.graph
        # The opsets follow the graph, so a file that ends between two fields lacks them.
        if not graph.output or not proto.opset_import:
            raise Damage(_CUT_OFF)
        if len(graph.node) > MAX_NODES:
            raise Damage(f"it has {len(graph.node):,} nodes, and the limit is {MAX_NODES:,}")
        if not all(isinstance(name, str) for name in _names_in(graph)):  # protobuf gives bytes for broken UTF-8
            raise Damage("a name in it is damaged. Copy or export it again")
        self.unsupported = Counter[str]()
        self.model = model = Model(producer_name=str(proto.producer_name), ir_version=proto.ir_version)
        model.metadata = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
        self._read_opset(proto)
        inline = (each.t for node in graph.node for each in node.attribute if each.HasField("t"))
        self._tensors = TensorReader(path, [*graph.initializer, *inline])
        self._types = {tensor.name: type_name(tensor.data_type) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            self._types[sparse.values.name] = "sparse tensors"
        inputs = [each for each in graph.input if each.name not in self._types]
        self._types |= {each.name: _declared_type(each) for each in inputs}
        nodes = _in_running_order(graph.node, set(self._types), [each.name for each in graph.output])
        self._clamped: list[str] = []
        for tensor in graph.initializer:
            self._add_constant(tensor.name, self._tensors.read(tensor))
        for node in nodes:
            self._add(node)
        model.inputs, model.outputs = list(map(self._described, inputs)), list(map(self._described, graph.output))
        self.unsupported.update(refused_uses(model, self._clamped))
        model.weight_files = sorted(self._tensors.files)
        if others := sorted(FLOAT_TYPES.intersection(self._types.values()) - {"float32"}):
            model.warnings.append(f"Its {' and '.join(others)} tensors are computed in float32.")

    def _read_opset(self, proto: Any) -> None:
        newest = onnx.defs.onnx_opset_version()
        opset = next((each.version for each in proto.opset_import if each.domain in _OWN_DOMAINS), newest)
        self.model.default_opset_version = opset
        if opset < OLDEST_OPSET:
            self.unsupported[f"opset {opset} (the oldest is {OLDEST_OPSET})"] = 1
        elif opset > newest:
            self.unsupported[f"opset {opset} (the installed onnx package knows up to {newest})"] = 1

    def _described(self, value: Any) -> TensorInfo:
        name = self._types[value.name] or _declared_type(value)
        if name not in TYPES:
            self.unsupported[f"inputs or outputs of {name}"] += 1
        data_type = DataType.FLOAT if "float" in name else DataType.INT
        if not value.type.tensor_type.HasField("shape"):
            return TensorInfo(value.name, data_type)
        dims = [self._dim(dim) for dim in value.type.tensor_type.shape.dim]
        if len(dims) > MAX_RANK or math.prod(dim for dim in dims if isinstance(dim, int)) > MOST_ELEMENTS:
            raise Damage(f"'{value.name}' is larger than the limit, which is 8 axes and {MOST_ELEMENTS:,} elements")
        return TensorInfo(value.name, data_type, SymbolicTensorShape(dims))

    def _dim(self, dim: Any) -> int | str | None:
        """Return a length, or the one letter that stands for its name: its initial, if that is free."""
        if not (name := str(dim.dim_param)):
            return int(dim.dim_value) if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        names = self.model.param_names
        free = (each for each in (name[0].upper(), *string.ascii_letters) if each not in names)
        taken = (letter for letter in names if names[letter] == name)
        letter = next((each for each in itertools.chain(taken, free) if len(each) == 1 and each.isalpha()), None)
        if letter:
            names[letter] = name
        return letter

    def _add_constant(self, name: str, values: Any) -> None:
        self.model.constants.append(ModelConstant(name, narrowed(values)))
        if has_large_integers(values):
            self._clamped.append(name)

    def _add(self, node: Any) -> None:
        name = node.op_type if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}"
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        self._types |= dict.fromkeys(node.output, _UNKNOWN)
        if name == "Constant" and len(attributes) == len(node.output) == 1:
            ((key, value),) = attributes.items()
            if key in _PLAIN_CONSTANTS or (key == "value" and node.attribute[0].HasField("t")):
                self._types[node.output[0]] = _PLAIN_CONSTANTS.get(key) or type_name(node.attribute[0].t.data_type)
                self._add_constant(node.output[0], np.asarray(value, _PLAIN_CONSTANTS.get(key)))
                return
            name = f"Constant with {key}"
        layer = Layer(name, tuple(node.input), tuple(node.output), attributes)
        if name in OPERATORS and (schema := self._schema(name)):
            operator = OPERATORS[name]
            for key, attribute in schema.attributes.items():
                if attribute.default_value.type and (operator.has_attribute(key) or key in operator.only):
                    attributes.setdefault(key, self._attribute(attribute.default_value))
            if sum(map(bool, node.input)) < schema.min_input:
                raise Damage(f"its node '{layer.name}' ({name}) lacks an input. Export it again")
            if name in ("Cast", "CastLike"):
                code = attributes.get("to")
                attributes["to"] = type_name(code) if isinstance(code, int) else self._types[node.input[-1]]
            self._types |= zip(node.output, self._result_types(node, layer, schema), strict=False)
        self.model.layers.append(dataclasses.replace(layer, element_type=self._types.get(layer.name, _UNKNOWN)))
        self.unsupported.update({*unsupported(layer), *self._unsupported_types(layer)})

    def _schema(self, name: str) -> Any:
        try:
            return onnx.defs.get_schema(name, min(max(self.model.default_opset_version, 1), 1 << 16))
        except onnx.defs.SchemaError:  # exporters have used some operators before ONNX defined them
            return None

    def _attribute(self, attribute: Any) -> Any:
        if attribute.type == attribute.TENSOR:
            return self._tensors.read(attribute.t)
        if attribute.type == attribute.STRING:
            return attribute.s.decode(errors="replace")
        is_plain = attribute.type in (attribute.INT, attribute.FLOAT, attribute.INTS, attribute.FLOATS)
        return onnx.helper.get_attribute_value(attribute) if is_plain and not attribute.ref_attr_name else ...

    def _result_types(self, node: Any, layer: Layer, schema: Any) -> Iterator[str]:
        """Yield the type of each result: the one that is asked for, or that of an input, or the only one allowed."""
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        given = {
            formal.type_str: self._types[name] for formal, name in zip(schema.inputs, node.input, strict=False) if name
        }
        for formal in itertools.chain(schema.outputs, itertools.repeat(schema.outputs[-1])):
            choices = allowed.get(formal.type_str, [formal.type_str])
            if "to" in layer.attributes:
                yield layer.attributes["to"]
            elif layer.operator == "ConstantOfShape":
                yield type_name(node.attribute[0].t.data_type) if node.attribute else "float32"
            elif formal.type_str in given:
                yield given[formal.type_str]
            else:
                yield "bool" if choices == ["tensor(bool)"] else "int64" if "tensor(int64)" in choices else "float32"

    def _unsupported_types(self, layer: Layer) -> Iterator[str]:
        if not (operator := OPERATORS.get(layer.operator)):
            return
        allowed = {_UNKNOWN, *TYPES} - (set() if operator.narrow else NARROW_TYPES)
        refused = {self._types[name] for name in (*layer.inputs, *layer.outputs) if name} - allowed
        for parameter, name in operator.parameters(layer):
            rule, own = operator.op.tensor_parameters.get(parameter), self._types[name]
            if rule and own and (DataType.FLOAT if own in FLOAT_TYPES else DataType.INT) not in rule.data_types:
                refused.add(own)
        yield from (f"{layer.operator} on {name}" for name in refused)


def _names_in(graph: Any) -> Iterator[str | bytes]:
    yield from (each.name for each in (*graph.input, *graph.output, *graph.initializer))
    for node in graph.node:
        yield from (node.op_type, node.domain, *node.input, *node.output, *(each.name for each in node.attribute))


def _declared_type(value: Any) -> str:
    kind = value.type.WhichOneof("value") or "tensor_type"
    return type_name(value.type.tensor_type.elem_type) if kind == "tensor_type" else kind.replace("_", " ")


def _in_running_order(nodes: Sequence[Any], given: set[str], outputs: Sequence[str]) -> list[Any]:
    """Put each node after those that it reads. ONNX asks for that order, but edited files often lack it."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or name in makers:
                raise Damage(f"two of its tensors are called '{name}'. Export it again")
            makers[name] = position
    for name in itertools.chain(outputs, *(filter(None, node.input) for node in nodes)):
        if name not in given and name not in makers:
            raise Damage(f"it uses '{name}', which no input, weight or node gives. Export it again")
    reads = {position: [makers[name] for name in node.input if name in makers] for position, node in enumerate(nodes)}
    if all(earlier < position for position, read in reads.items() for earlier in read):
        return list(nodes)
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(reads).static_order()]
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].output[0]
        raise Damage(f"its graph has a cycle: '{name}' is computed from itself. Export it again") from None
