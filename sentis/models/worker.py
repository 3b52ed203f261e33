"""`WorkerFactory` and `Worker`, which runs a model on one backend."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError, suggest
from gtpipe.sentis.backends import CPUOps, create_ops
from gtpipe.sentis.eager import EagerOps
from gtpipe.sentis.enums import BackendType, DataType, DeviceType
from gtpipe.sentis.graph.kernel import OwnKernel
from gtpipe.sentis.models.graph import ModelGraph
from gtpipe.sentis.models.model import Model, TensorInfo
from gtpipe.sentis.models.segments import REMEMBERED_SHAPES, Forms, Segment, forms_of
from gtpipe.sentis.shape import TensorShape
from gtpipe.sentis.storage import Disposable
from gtpipe.sentis.symbolic import SymbolicTensorShape
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor, TensorFloat, TensorInt


class Worker(Disposable):
    """Runs a model. It traces and fuses the layers once for each set of input shapes. Use one for each thread."""

    def __init__(self, model: Model, ops: EagerOps, verbose: bool = False) -> None:
        if not isinstance(model, Model):
            raise ArgumentTypeError(f"'model' must be what ModelLoader.load gives, not {model!r:.80}.")
        self._graph = graph = ModelGraph(model)
        self._ops, self._verbose = ops, verbose
        self._segments = functools.lru_cache(REMEMBERED_SHAPES)(
            functools.partial(Segment, graph, ops._device, graph.constants, 0)
        )
        self._latest: Segment | None = None
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self.schedule_progress = 0.0
        """How much of the latest run has been scheduled, from 0 to 1."""

    def set_input(self, name: Any, tensor: Any = None) -> None:
        """Set the input of that name, or with one argument the first. It is a tensor, or an array of any library."""
        if tensor is None:
            name, tensor = None, name
        wanted = self._input(name)
        kind = TENSOR_CLASSES[wanted.data_type or DataType.FLOAT]
        if not isinstance(tensor, Tensor):
            is_foreign = hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray | np.generic)
            tensor = kind.from_dlpack(tensor) if is_foreign else kind.from_numpy(tensor)
        if not isinstance(tensor, kind) or not wanted.shape.is_compatible(SymbolicTensorShape(tensor.shape)):
            raise ArgumentError(f"The model takes {wanted}, but {tensor!r} came.")
        self._inputs[wanted.name] = tensor

    def _input(self, name: str | None) -> TensorInfo:
        inputs = {each.name: each for each in self._graph.inputs}
        return inputs[_chosen(name, list(inputs), "input")]

    def execute(self, inputs: Any = None) -> Self:
        """Run the model on the first input, or a dict of inputs, or else on those that were set. Returns the worker."""
        for _ in self.start_manual_schedule(inputs):
            pass
        return self

    def start_manual_schedule(self, inputs: Any = None) -> Iterator[None]:
        """Do what `execute` does, one kernel at each step of the iterator. A kernel is one or more layers."""
        if self._ops._disposed:
            raise ArgumentError("This worker has been disposed.")
        for name, tensor in inputs.items() if isinstance(inputs, Mapping) else [(None, inputs)] * (inputs is not None):
            self.set_input(name, tensor)
        self._graph.check_shapes({name: SymbolicTensorShape(each.shape) for name, each in self._inputs.items()})
        tensors = {each.name: self._inputs[each.name] for each in self._graph.inputs}
        arrays = {name: self._ops._operand(tensor).reshape(tuple(tensor.shape)) for name, tensor in tensors.items()}
        self.schedule_progress = 0.0
        return self._schedule(self._prepared(forms_of(arrays)), arrays)

    def _schedule(self, segment: Segment, arrays: Mapping[str, Any]) -> Iterator[None]:
        run = segment.run(arrays)
        try:
            while True:
                self.schedule_progress = next(run)
                yield
        except StopIteration as end:
            results = end.value
        # Only now, since an input may be an output of the run before.
        self._ops._allocator.reset(keep_cached_memory=False)
        self._outputs = {name: self._borrowed(results[name]) for name in self._graph.outputs}
        self.schedule_progress = 1.0

    def _borrowed(self, array: Any) -> Tensor:
        kind = TensorFloat if array.dtype.kind == "f" else TensorInt
        tensor = kind._over(self._ops._storage._own(array, array.shape), array.shape)
        self._ops._allocator._adopt(tensor)
        return tensor

    def prepare_for_input(self, shapes: Mapping[str, Iterable[int]]) -> None:
        """Trace and fuse the model for inputs of these shapes, ahead of the first run."""
        sizes = {self._input(name).name: tuple(TensorShape(shape)) for name, shape in shapes.items()}
        self._graph.check_shapes({name: SymbolicTensorShape(shape) for name, shape in sizes.items()})
        inputs = self._graph.inputs
        self._prepared(
            tuple((each.name, (each.data_type or DataType.FLOAT).dtype, sizes[each.name]) for each in inputs)
        )

    def _prepared(self, forms: Forms) -> Segment:
        previous, self._latest = self._latest, self._segments(forms)
        if self._verbose and self._latest is not previous:
            print(self.summary())
        return self._latest

    def peek_output(self, name: str | TensorInfo | None = None) -> Tensor:
        """Return an output, by default the first. The next run disposes it, unless you call its `take_ownership`."""
        chosen = _chosen(name.name if isinstance(name, TensorInfo) else name, self._graph.outputs, "output")
        if not self._outputs or self.schedule_progress < 1:
            raise ArgumentError("The worker has no outputs yet. Call execute() first.")
        return self._outputs[chosen]

    def finish_execution_and_download_output(self, name: str | TensorInfo | None = None) -> Tensor:
        """Return an output, as `peek_output` does, once it is on the host."""
        tensor = self.peek_output(name)
        tensor.make_readable()
        return tensor

    def flush_schedule(self, blocking: bool = False) -> None:
        """With `blocking`, wait for the outputs. Kernels start as they are scheduled, so nothing else is to do."""
        for tensor in self._outputs.values() if blocking else ():
            if tensor.tensor_on_device is not None:
                tensor.complete_all_pending_operations()

    def get_backend(self) -> EagerOps:
        """Return the `Ops` of this worker's backend."""
        return self._ops

    def summary(self) -> str:
        """Say how many layers there are, and which kernels they became for the latest shapes."""
        text = f"{len(self._graph.layers):,} layers on {self._ops.backend_type.name.lower()}"
        if self._latest is None:
            return text
        kernels = self._latest.executable.schedule.kernels
        counts = Counter(each.op.name if isinstance(each, OwnKernel) else "fused" for each in kernels)
        rest = "" if self._latest.is_last else ", and more once the shapes that depend on the data are known"
        return f"{text}, as {len(kernels):,} kernels: {', '.join(f'{n} {name}' for name, n in counts.items())}{rest}"

    def dispose(self) -> None:
        """Dispose the outputs that were not taken, and let go of the kernels' memory."""
        self._ops.dispose()
        self._segments.cache_clear()
        self._latest, self._inputs = None, {}


def _chosen(name: str | None, names: list[str], what: str) -> str:
    if name is None and names:
        return names[0]
    if name is None or name not in names:
        inner = " A layer needs Model.add_output before the worker is created." if what == "output" else ""
        raise ArgumentError(f"The model has no {what} {name!r:.80}. {suggest(str(name), names)}{inner}")
    return name


class WorkerFactory:
    """Makes workers and `Ops`."""

    create_ops = staticmethod(create_ops)

    @staticmethod
    def create_worker(
        backend_type: Any, model: Any = None, verbose: bool = False, *, threads: int | None = None
    ) -> Worker:
        """Create a worker from `(backend_type, model)` or, as Unity also allows, `(model, device_type)`.

        The backend is "cpu", "gpu", a `BackendType` or a `DeviceType`. `threads` is that of `CPUOps`.
        """
        if isinstance(backend_type, Model):
            backend_type, model = model, backend_type
        if isinstance(backend_type, DeviceType) or str(backend_type).strip().casefold() == "gpu":
            backend_type = BackendType(DeviceType(backend_type).value)
        if BackendType(backend_type) is BackendType.CPU:
            return Worker(model, CPUOps(threads=threads), verbose)
        if threads is not None:
            raise ArgumentError("'threads' is for the CPU backend only.")
        return Worker(model, create_ops(backend_type), verbose)
