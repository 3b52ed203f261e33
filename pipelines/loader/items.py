"""The rows that a pipeline gives, one at a time and by number, for a map-style dataset."""

import copy
import operator
import os
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from gtpipe.errors import DataError, OutOfRangeError, PipelineError
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader.epochs import FetchCounter, PassCounter
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.trace.host import OBJECT

_EPOCHS_COMPARED = 1, 2, 3


class Place(NamedTuple):
    """Where an item comes from: a row of the source, and which of the rows that the steps make of that one."""

    row: int
    part: int


class Items:
    """A pipeline's rows by number. There are as many in every epoch: steps whose draws change that are refused."""

    def __init__(self, loading: Loading, seed: int) -> None:
        self._loading, self._seed, self._rows = loading, seed, loading.rows
        self._runners: dict[int, Runner] = {}
        self._ends = np.cumsum(self._constant_counts())
        """Where each capture's items end."""
        if not len(self):
            loading.explain_no_rows()
        self._fetches = FetchCounter(PassCounter((loading.identity(), "items", seed)))

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def place(self, index: SupportsIndex) -> Place:
        length, number = len(self), operator.index(index)
        if not -length <= number < length:
            raise OutOfRangeError(f"There is no item {number}: the dataset has {length}.")
        number %= length
        at = int(self._ends.searchsorted(number, "right"))
        return Place(int(self._rows[at]), number - (int(self._ends[at - 1]) if at else 0))

    def fetch(self, place: Place, epoch: int | None) -> Captures:
        """Compute an item with that epoch's draws or, for None, with draws that no other fetch has."""
        runner = self._runner(self._fetches.next_epoch() if epoch is None else epoch)
        # A rare draw may still drop the item. It then gets the draws with which it was counted.
        if captures := runner.run_part(*place) or self._runner(0).run_part(*place):
            return captures
        raise DataError(f"Row {place.row} of the source has changed since the dataset was made. Make it again.")

    def image_id(self, place: Place, captures: Captures) -> int:
        """The id that a COCO export of the whole source gives the item that was fetched from that place."""
        is_crop = OBJECT in captures.records.column_names and OBJECT not in self._loading.source.schema
        return image_id(place.row, captures.records[OBJECT][0].as_py() if is_crop else None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def _constant_counts(self) -> Array:
        """How many items each capture becomes."""
        counts = self._runner(0).count_rows(self._rows)
        # Most random steps, such as a flip before `crop_objects`, reach the choice of rows without changing it.
        for epoch in _EPOCHS_COMPARED if self._loading.plan.selects_at_random else ():
            if (self._runner(epoch).count_rows(self._rows) != counts).any():
                raise PipelineError(
                    "A random step changes which rows 'filter_frames' or 'crop_objects' gives, so the dataset's length "
                    "would change by epoch. Move the random step after it, or use gtpipe.torch.batches."
                )
        return counts

    def _runner(self, epoch: int) -> Runner:
        """Each process has a runner of its own, and a fresh plan: a forked one may hold locks of the parent's."""
        if os.getpid() not in self._runners:
            plan = copy.copy(self._loading.plan) if self._runners else self._loading.plan
            self._runners = {os.getpid(): serial_runner(self._loading.source, plan, self._seed)}
        return self._runners[os.getpid()].at_epoch(epoch)
