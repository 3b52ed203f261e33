"""`BurstCPUOps`, which has one method for each declared Barracuda op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gtpipe.errors import ArgumentTypeError, suggest
from gtpipe.sentis import tensor as sentis
from gtpipe.sentis.allocator import TensorCachingAllocator
from gtpipe.sentis.backends import CPUOps
from gtpipe.sentis.barracuda import layers  # noqa: F401 (importing it declares its methods)
from gtpipe.sentis.barracuda.declaration import METHODS
from gtpipe.sentis.barracuda.tensor import Tensor
from gtpipe.sentis.interface import add_methods
from gtpipe.sentis.ops.declaration import Op, replace_operands
from gtpipe.sentis.storage import BurstTensorData, Disposable


def _values_of(tensor: object) -> sentis.TensorFloat:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(
            f"BurstCPUOps takes Barracuda's channels-last Tensor, not {tensor!r:.80}. Use Tensor.from_numpy."
        )
    return tensor._values


class BurstCPUOps(Disposable):
    """Barracuda's operations. Each call returns a new tensor, which this object's allocator owns."""

    def __init__(self, allocator: TensorCachingAllocator | None = None) -> None:
        self._ops = CPUOps(allocator)

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        def unwrapped(value: Any) -> Any:
            return replace_operands(value, _values_of, (Tensor, sentis.Tensor))

        result = op(self._ops, *map(unwrapped, args), **{name: unwrapped(value) for name, value in kwargs.items()})
        return Tensor._adopting(result)

    @staticmethod
    def pin(x: Tensor) -> BurstTensorData:
        """Give x a BurstTensorData, with no copy, and return it."""
        return BurstTensorData.pin(_values_of(x))

    def prepare(self, x: Tensor) -> Tensor:
        """Pin x, and return it."""
        self.pin(x)
        return x

    def dispose(self) -> None:
        """Dispose the allocator, and so every result not taken with `take_ownership()`. Their arrays stay valid."""
        self._ops.dispose()

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        raise AttributeError(f"BurstCPUOps has no method '{name}'. {suggest(name, METHODS)}")


add_methods(BurstCPUOps, METHODS.values())
