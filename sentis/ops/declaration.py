"""How an op is declared.

An op is one function. Its annotations give its types, and its body checks the arguments and gives the
result's shape, without seeing data. It runs on symbolic shapes when a graph is traced, and again on known
shapes when kernels are made; only then is the result's `element` called.

A composite op is a function over other ops instead, and its first parameter is `ops`. It too runs twice, so it may
choose its ops by the lengths where they are known. Only a composite can give several results, or one whose length
depends on the data.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, get_args, get_origin

from gtpipe._arguments import choices, coerce
from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import Expr, Index, Type, Value, constant
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape

MOST_ELEMENTS = 2**40


class Operand:
    """A tensor as a declaration sees it: a data type, a shape, and an expression for each element."""

    def __init__(self, data_type: DataType, shape: SymbolicTensorShape) -> None:
        self.data_type = data_type
        self.shape = shape

    @property
    def rank(self) -> int:
        return self.shape.rank

    @property
    def type(self) -> Type:
        return Type.of(self.data_type)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The lengths, which are known inside `element`."""
        return tuple(dim.value for dim in self.shape)

    def element(self, index: Index) -> Expr:
        """Return the element at an index that is known to be in bounds."""
        raise NotImplementedError

    def __getitem__(self, index: Iterable[Value]) -> Expr:
        """Return one element. Kernels check no bounds, so the index must be provably within them."""
        exprs = tuple(at if isinstance(at, Expr) else constant(at, Type.INDEX) for at in index)
        if any(at.low < 0 or at.high >= size for at, size in zip(exprs, self.sizes, strict=True)):
            raise IndexError(f"An index from {[(at.low, at.high) for at in exprs]} could lie outside {self!r}.")
        return self.element(exprs)

    def broadcast(self, index: Index) -> Expr:
        """Return the element that broadcasting puts at an index of the result."""
        aligned = index[len(index) - self.rank :]
        return self[(0 if size == 1 else at for at, size in zip(aligned, self.sizes, strict=True))]

    def __repr__(self) -> str:
        return f"Tensor{self.data_type}{self.shape}"


@dataclass(frozen=True)
class TensorOf:
    """The annotation rule of a parameter that takes a tensor."""

    data_types: tuple[DataType, ...]

    def accept(self, value: Any) -> Operand | None:
        return value if isinstance(value, Operand) and value.data_type in self.data_types else None

    def describe(self, plural: bool) -> str:
        names = " or ".join(map(str, self.data_types))
        article = "an" if names.startswith("I") else "a"
        return f"{names} tensors" if plural else f"{article} {names} tensor"


Floats = Annotated[Operand, TensorOf((DataType.FLOAT,))]
Ints = Annotated[Operand, TensorOf((DataType.INT,))]
Numbers = Annotated[Operand, TensorOf((DataType.FLOAT, DataType.INT))]


class Result:
    """What an op gives. Without `element`, each backend has a kernel of its own for the op."""

    def __init__(
        self, data_type: DataType, shape: Iterable[DimLike], element: Callable[[Index], Expr] | None = None
    ) -> None:
        self.data_type = data_type
        self.shape = SymbolicTensorShape(list(shape))
        self.element = element
        if math.prod(dim.value or 1 for dim in self.shape if dim.is_value) > MOST_ELEMENTS:
            raise ArgumentError(f"A tensor has at most {MOST_ELEMENTS:,} elements, but the result is {self.shape}.")


@dataclass(frozen=True)
class Ragged:
    """A result of which only the first `count` entries on `axis` exist. `count` is an Int of rank 0."""

    padded: Operand
    count: Operand
    axis: int


Composed = Operand | list[Operand] | Ragged
"""What a composite op gives."""

Builder = Any
"""The `Ops` that a composite op is written on. Its methods are made from these declarations."""


def parts(result: Composed | Sequence[Operand]) -> list[Any]:
    """List the tensors that a composite's result is made of."""
    if isinstance(result, Ragged):
        return [result.padded, result.count]
    return result if isinstance(result, list) else [result]


@dataclass(frozen=True, eq=False)
class Op:
    """One op's declaration."""

    name: str
    rule: Callable[..., Any]
    reference: Any = None
    """The same op in plain NumPy: the slow twin that tests hold the kernels to. A stage has none."""
    onnx: str | None = None
    extension: bool = False
    """Not one of Unity's."""
    elementwise: bool = False
    """Every value stays where it is."""
    moves_only: bool = False
    """Every value of the result is a value of the first operand."""
    channels_first: bool = False
    """The first operand is (N, C, spatial axes...)."""
    is_stored: bool = False
    """Its result is never folded into its readers."""

    @cached_property
    def composite(self) -> bool:
        """Whether the rule takes a `Builder` before the parameters, and gives `Composed` instead of a `Result`."""
        return "ops" in inspect.signature(self.rule).parameters

    @cached_property
    def signature(self) -> inspect.Signature:
        """The parameters that a caller gives."""
        return inspect.Signature(
            [each for each in inspect.signature(self.rule).parameters.values() if each.name != "ops"]
        )

    @cached_property
    def tensor_parameters(self) -> Mapping[str, TensorOf]:
        """The rule of each parameter that takes tensors."""
        rules = {name: _tensor_rule(each.annotation) for name, each in self.signature.parameters.items()}
        return {name: rule for name, rule in rules.items() if rule}

    def takes_list(self, name: str) -> bool:
        """Whether a parameter takes a list."""
        return any(get_origin(choice) is Sequence for choice in choices(self.signature.parameters[name].annotation))

    @property
    def family(self) -> str:
        """The name of the module that declares it."""
        return self.rule.__module__.rpartition(".")[2]

    def __call__(self, ops: Builder, *args: Any, **kwargs: Any) -> Any:
        return ops._apply(self, args, kwargs)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, defaults included."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.name}({', '.join(self.signature.parameters)}): {error}.") from None
        bound.apply_defaults()
        return bound.arguments

    def infer(self, arguments: Mapping[str, Any], ops: Builder = None) -> tuple[dict[str, Any], Any]:
        """Check the arguments and run the rule. Return both results. An error names the op."""
        try:
            checked = {
                name: coerce(name, arguments[name], parameter.annotation)
                for name, parameter in self.signature.parameters.items()
            }
            return checked, self.rule(ops, **checked) if self.composite else self.rule(**checked)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None


OPS: dict[str, Op] = {}


def _tensor_rule(annotation: Any) -> TensorOf | None:
    for choice in choices(annotation):
        inner = get_args(choice)[0] if get_origin(choice) is Sequence else choice
        if get_origin(inner) is Annotated and isinstance(rule := inner.__metadata__[0], TensorOf):
            return rule
    return None


def op(onnx: str | None, reference: Callable[..., Any], **traits: bool) -> Callable[[Any], None]:
    """Declare the decorated function as an op. A leading underscore, which avoids shadowing a built-in, is dropped."""

    def declare(rule: Callable[..., Result | Composed]) -> None:
        name = rule.__name__.removeprefix("_")
        OPS[name] = Op(name, rule, reference, onnx, **traits)

    return declare


def stage(rule: Callable[..., Result | Composed]) -> Op:
    """Declare an internal op, which is not in `OPS`. Only composites call it, as `name(ops, ...)`."""
    return Op(rule.__name__, rule)


def require(condition: bool, argument: str, wanted: str, came: object) -> None:
    """Unless `condition` holds, raise an error that says what the argument must be."""
    if not condition:
        shown = list(came) if isinstance(came, tuple) else came
        raise ArgumentError(f"'{argument}' must {wanted}, but {shown} came.")


def common_type(operands: Sequence[Operand]) -> DataType:
    """Return the one data type of some tensors. Sentis never promotes."""
    if len({operand.data_type for operand in operands}) > 1:
        raise ArgumentTypeError(
            f"The tensors must have one data type, but {' and '.join(map(repr, operands))} came. Cast one."
        )
    return operands[0].data_type


def replace_operands(value: Any, replacement: Callable[[Any], Any], kind: Any = Operand) -> Any:
    """Apply `replacement` to an argument that is a tensor, or to the tensors that it lists."""
    if isinstance(value, kind):
        return replacement(value)
    if isinstance(value, list | tuple):
        return tuple(replacement(item) if isinstance(item, kind) else item for item in value)
    return value


def operands_of(arguments: Mapping[str, Any]) -> list[Any]:
    """List the tensors among some arguments, in order."""
    operands: list[Any] = []
    for value in arguments.values():
        replace_operands(value, operands.append)
    return operands
