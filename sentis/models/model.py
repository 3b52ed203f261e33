"""`Model`: a network's inputs, outputs, layers and constants."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gtpipe.errors import ArgumentError, suggest
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorShape


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model. An inner layer that was made an output has no known type or shape."""

    name: str
    data_type: DataType | None = None
    shape: SymbolicTensorShape = field(default_factory=SymbolicTensorShape.unknown_shape)

    def __str__(self) -> str:
        return f"'{self.name}' {self.data_type or ''}{self.shape}"


@dataclass(frozen=True, eq=False)
class ModelConstant:
    """Weights, as a read-only array of float32 or int32."""

    name: str
    weights: HostArray = field(repr=False)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.weights.shape)

    @property
    def data_type(self) -> DataType:
        return DataType.FLOAT if self.weights.dtype.kind == "f" else DataType.INT


@dataclass(frozen=True, eq=False)
class Layer:
    """One ONNX node. An input or an output that it omits is an empty string."""

    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    element_type: str = ""
    """That of its first result in the file, such as "int64", if it is known."""

    @property
    def name(self) -> str:
        """The name of its first result."""
        return next(filter(None, self.outputs), "")


@dataclass(eq=False, repr=False)
class Model:
    """A network. `ModelLoader.load` reads one, and `WorkerFactory.create_worker` makes it ready to run."""

    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    """In running order."""
    constants: list[ModelConstant] = field(default_factory=list)
    producer_name: str = ""
    ir_version: int = 0
    default_opset_version: int = 15
    metadata: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    param_names: dict[str, str] = field(default_factory=dict)
    """The file's name for each one-letter param of the shapes."""
    weight_files: list[Path] = field(default_factory=list)
    """The other files that its weights were read from."""

    def add_input(self, name: str, data_type: DataType | str, shape: SymbolicTensorShape | TensorShape) -> None:
        """Add an input. If a layer or a constant has that name, the input takes its place."""
        self.inputs.append(TensorInfo(name, DataType(data_type), SymbolicTensorShape(shape)))

    def add_output(self, name: str) -> None:
        """Make a layer's result an output, so that a worker that is created afterwards can give it."""
        known = [result for layer in self.layers for result in layer.outputs]
        known += [each.name for each in self.inputs] + [each.name for each in self.constants]
        if not name or name not in known:
            raise ArgumentError(f"The model has no layer {name!r}. {suggest(str(name), known):.300}")
        if all(output.name != name for output in self.outputs):
            self.outputs.append(TensorInfo(name))

    def add_layer(self, layer: Layer) -> None:
        """Add a layer after all others."""
        self.layers.append(layer)

    def add_constant(self, constant: ModelConstant) -> None:
        self.constants.append(constant)

    def shallow_copy(self) -> "Model":
        """Return a model with lists of its own, which shares the layers and the weights."""
        containers = {name: value.copy() for name, value in vars(self).items() if isinstance(value, list | dict)}
        return dataclasses.replace(self, **containers)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"Model({inputs} -> {outputs}; {len(self.layers):,} layers)"
