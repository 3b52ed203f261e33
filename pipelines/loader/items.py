"""The rows that a pipeline gives, one at a time and by number, for a map-style dataset."""

import operator
import os
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from gtpipe.errors import OutOfRangeError, PipelineError
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.splits import SomeRows
from gtpipe.pipelines.loader.epochs import FetchCounter
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import Job, serial_job
from gtpipe.pipelines.trace.host import OBJECT

_ROWS_AT_ONCE = 64
_EPOCHS_COMPARED = 1, 2, 3


class Place(NamedTuple):
    row: int
    """In the source."""
    part: int
    """Among the rows that this one becomes."""


class Items:
    """Their number is the same in every epoch. Steps whose draws change it are refused."""

    def __init__(self, loading: Loading, plan: Plan, seed: int) -> None:
        self._loading, self._seed, self._rows = loading, seed, loading.rows(plan)
        self._own_job: tuple[int, Job] | None = os.getpid(), serial_job(loading.data._source, plan, seed)
        self._ends = np.cumsum(self._constant_counts(plan)) if plan.selections else None
        """Where each capture's items end. None if each is one item."""
        if not len(self):
            loading.explain_no_rows()
        self._fetches = FetchCounter(loading.pass_counter(("items", seed)))

    def __len__(self) -> int:
        return len(self._rows) if self._ends is None or not len(self._ends) else int(self._ends[-1])

    def place(self, index: SupportsIndex) -> Place:
        length, number = len(self), operator.index(index)
        if not -length <= number < length:
            raise OutOfRangeError(f"There is no item {number}: the dataset has {length}.")
        number %= length
        if self._ends is None:
            return Place(int(self._rows[number]), 0)
        at = int(np.searchsorted(self._ends, number, "right"))
        return Place(int(self._rows[at]), number - (int(self._ends[at - 1]) if at else 0))

    def fetch(self, place: Place, epoch: int | None) -> Captures:
        """With that epoch's draws; or, with None, draws that no other fetch has."""
        job = self._job(self._fetches.next_epoch() if epoch is None else epoch)
        # A rare draw may still drop the item. It then gets the draws with which it was counted.
        captures = job.run_part(*place) or self._job(0).run_part(*place)
        assert captures
        return captures

    def image_id(self, place: Place, captures: Captures) -> int:
        """What a COCO export of the whole source calls the item that was fetched from that place."""
        source, row = self._loading.data._source, place.row
        while isinstance(source, SomeRows):
            row = int(source._rows[row])
            source = source._inner
        is_crop = OBJECT in captures.records.column_names and OBJECT not in source.schema
        return image_id(row, captures.records[OBJECT][0].as_py() if is_crop else None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_own_job": None}

    def _constant_counts(self, plan: Plan) -> Array:
        counts = self._counts(0)
        # Most random steps, such as a flip before `crop_objects`, reach the choice of rows without changing it.
        if plan.selects_at_random and any((self._counts(epoch) != counts).any() for epoch in _EPOCHS_COMPARED):
            raise PipelineError(
                "A random step changes which rows 'filter_frames' or 'crop_objects' gives, so the dataset's length "
                "would change by epoch. Move the random step after it, or use gtpipe.torch.batches."
            )
        return counts

    def _counts(self, epoch: int) -> Array:
        """How many items each capture becomes."""
        job, rows = self._job(epoch), self._rows.tolist()
        parts = (job.counts(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE))
        return np.array([count for part in parts for count in part], np.int64)

    def _job(self, epoch: int) -> Job:
        """Each process makes its own."""
        if self._own_job is None or self._own_job[0] != os.getpid():
            self._own_job = os.getpid(), serial_job(self._loading.data._source, self._loading.plan(), self._seed)
        return self._own_job[1].at_epoch(epoch)
