"""`Ops`, the abstract class that has one method for each declared op."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gtpipe.errors import suggest
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Op


class Ops(ABC):
    """Sentis's operations. Each call returns a new tensor and leaves its operands as they are."""

    @abstractmethod
    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Carry out a call of `op`: compute it, or record it."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"There is no op '{name}'. {suggest(name, OPS)}")


def _method(owner: type, op: Op) -> Callable[..., Any]:
    """Make the method for an op, with the op's name, parameters and docstring."""

    def call(self: Ops, *args: Any, **kwargs: Any) -> Any:
        return self._apply(op, args, kwargs)

    plain = [entry.replace(annotation=entry.empty) for entry in op.signature.parameters.values()]
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    call.__signature__ = inspect.Signature([self, *plain])  # type: ignore[attr-defined]
    call.__name__, call.__qualname__, call.__doc__ = op.name, f"{owner.__name__}.{op.name}", op.rule.__doc__
    return call


def add_methods(owner: type, ops: Iterable[Op]) -> None:
    """Give a class that has `_apply` a method for each op."""
    for op in ops:
        setattr(owner, op.name, _method(owner, op))


add_methods(Ops, OPS.values())
