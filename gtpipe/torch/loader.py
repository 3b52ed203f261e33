"""`batches` for PyTorch."""

import contextlib
import copy
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch

from gtpipe._arguments import checked_integer
from gtpipe.errors import ArgumentError
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.loader import batch
from gtpipe.pipelines.loader import batches as loader
from gtpipe.pipelines.loader.epochs import Epoch, data_loader_worker
from gtpipe.pipelines.loader.targets import Pick
from gtpipe.pipelines.runtime.backend import Backend
from gtpipe.torch.batch import Batch, torch_batch
from gtpipe.torch.devices import DeviceLike, Upload, as_device, pinned_array, uses_cuda
from gtpipe.torch.targets import GroupTargets, target_maker

_UNSET = -1
_GPU_IN_WORKER = "A loader for a GPU cannot run in another process. Give a DataLoader around it `num_workers=0`."


@dataclass
class _Position:
    """How far a pass has come."""

    epoch: int | None = None
    """None before the first pass, and once one has run to its end."""
    batches: int = 0
    is_loaded: bool = False
    """Whether the next pass goes on from here."""


class Batches(loader.Batches, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A loader as `gtpipe.batches` returns it, with the same members, whose batches hold torch tensors.

    It is also an `IterableDataset`, for a `DataLoader` with `batch_size=None`, whose workers take turns at the batches.
    """

    def __init__(self, inner: loader.Batches, device: torch.device | None) -> None:
        self.__dict__.update(vars(inner))
        self._device, self._position = device, _Position()
        # Shared, so that a DataLoader's persistent workers learn of `set_epoch`.
        self._set_epoch = torch.full((), _UNSET, dtype=torch.int64, device="cpu").share_memory_()

    @property
    def sampler(self) -> Any:
        """What Lightning tells its epoch to. Passes then follow that, unless `epoch` or `set_epoch` pins them."""
        return SimpleNamespace(set_epoch=self._passes.follow)

    def set_epoch(self, epoch: int) -> None:
        """Pin the order and the random steps of the passes that follow, also in a `DataLoader`'s workers.

        Args:
            epoch: The epoch's number, from 0. `start` holds only for the epoch with which it was given.
        """
        super().set_epoch(epoch)
        self._set_epoch.fill_(epoch)

    def state_dict(self) -> dict[str, int]:
        """Say where the loader is, for a checkpoint. Lightning and Accelerate call this.

        Returns:
            The `epoch`, and how many of its `batches` have been given.
        """
        if self._position.epoch is None:
            return {"epoch": self._epoch_in_state(), "batches": 0}
        return {"epoch": self._position.epoch, "batches": self._position.batches}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from a checkpoint: the next pass gives the rest of its epoch. `len` still counts the whole epoch.

        Args:
            state: What `state_dict` returned, for a loader with the same arguments.
        """
        epoch, done = (checked_integer(name, state[name], 0) for name in ("epoch", "batches"))
        self._passes.resume(epoch)
        self._position, self._iterator = _Position(epoch, done, is_loaded=True), None

    def classes(self, *, first_class: int = 1, pick: Pick = ()) -> dict[int, str]:
        """Name the classes of the targets.

        Args:
            first_class: As for `Batch.targets`.
            pick: As for `Batch.targets`.

        Returns:
            The name of each number in `labels`. Numbers may have gaps, so size a model by the highest.
        """
        return dict(target_maker(self._loading, False, False, first_class, pick).classes)

    def __iter__(self) -> Iterator[Batch]:
        worker = None if self._passes.was_made_here else data_loader_worker()
        part = self._for_worker(worker) if worker else copy.copy(self)
        number, epoch, position = self._next_epoch().number, self._epoch_in_state(), self._position
        if position.is_loaded and position.epoch == epoch and not worker:
            part._rows_done = {number: position.batches * self._size}
        position.epoch, position.is_loaded = epoch, False
        position.batches = part._rows_done.get(number, 0) // self._size
        batches: Any = loader.Batches.__iter__(part)
        with contextlib.closing(batches):
            for each in batches:
                position.batches += 1
                yield each
        position.epoch = None

    def __getstate__(self) -> dict[str, Any]:
        if self.backend == "gpu":
            raise ArgumentError(_GPU_IN_WORKER)
        return vars(self) | {"_iterator": None, "_backend": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _backend=loader._cpu_backend())

    def __copy__(self) -> Self:
        """Unlike a pickled loader, a copy keeps its backend."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def _epoch_in_state(self) -> int:
        """The next pass's epoch, or the trainer's, which moves on even if the loader's is pinned."""
        return self._next_epoch().number if self._passes.followed is None else self._passes.followed

    def _for_worker(self, worker: Any) -> Self:
        """Return a loader for one worker's batches. It has a new plan and backend, since a fork may hold locks."""
        if self.backend == "gpu" or (self._device and self._device.type != "cpu"):
            raise ArgumentError(_GPU_IN_WORKER)
        if (epoch := int(self._set_epoch)) != _UNSET:
            self._progress.pinned = Epoch.pinned(epoch)
        part = copy.copy(self)
        part._plan, part._backend = copy.copy(self._plan), loader._cpu_backend()
        part._sampling = self._sampling._replace(worker=worker.id, workers=worker.num_workers)
        part._threads = max(1, self._threads // worker.num_workers)
        return part

    def _backend_of_pass(self) -> Backend:
        """On the CPU, results go straight into pinned memory if they are likely to go on to a GPU."""
        backend, may_go_to_gpu = self._backend, self._device is None or self._device.type == "cuda"
        if isinstance(backend, CPUBackend) and may_go_to_gpu and uses_cuda():
            return backend.with_allocator(pinned_array)
        return backend

    def _hand_over(self, group: list[batch.Batch]) -> Iterator[Batch]:
        targets, device = GroupTargets(self._loading, [each._rows for each in group]), self._device
        batches = (torch_batch(each, targets) for each in super()._hand_over(group))
        if device is None:
            return batches
        if self.backend == "gpu":
            return (each.to(device) for each in batches)
        # The copies start here, so that the trainer's thread has only to wait for them.
        uploads = deque((each._with({}, device), Upload(each._tensors, device)) for each in batches)

        def arrived() -> Batch:
            empty, upload = uploads.popleft()
            return empty._with(upload.tensors(), device)

        return (arrived() for _ in range(len(uploads)))


def batches(*arguments: Any, to: DeviceLike | None = None, **options: Any) -> Batches:
    """Make a loader as `gtpipe.batches` does, with the same arguments and one more, whose batches hold torch tensors.

    Args:
        to: The torch device to which each batch is moved ahead of its turn, such as `"cuda"`. By default the tensors
            stay on the backend's device, and reach torch with no copy. A GPU's number is also the default of `device`.

    Returns:
        The loader.

    Raises:
        GtpipeError: As for `gtpipe.batches`, and if `to` is no usable device.
    """
    device = None if to is None else as_device(to)
    if device and device.type == "cuda" and options.get("backend") == "gpu" and options.get("device") is None:
        options["device"] = device.index
    return Batches(loader.batches(*arguments, **options), device)


# So that `help` and the manual list the arguments.
batches.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(loader.batches).parameters.values(), inspect.signature(batches).parameters["to"]]
)
