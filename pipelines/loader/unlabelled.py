"""What missing="skip" does in a merge of runs that have different labelers."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import Step
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.trace.host import Selection


@dataclass(frozen=True)
class SkipUnlabelled(Step):
    """Leave out the captures that lack the labels which their own run's objects come from.

    A capture needs those of `labelers` that its run has. If its run has none, it needs one of `others`.
    """

    labelers: Sequence[str]
    others: Sequence[str]
    lacking: Mapping[str, Set[str]]
    """For each run, the columns that only other runs have."""
    name = "filter_frames"

    def apply(self, flow: Flow) -> None:
        masks = [name for name in self.others if flow.column(name).is_tensor]
        lists = map(flow.records, [*self.labelers, *(name for name in self.others if name not in masks)])
        flow.select_rows(Host(self._labelled, flow.records("run"), *lists, has_mask=not all(map(flow.lacks, masks))))

    def _labelled(self, runs: pa.Array, *lists: pa.Array, has_mask: bool) -> Selection:
        is_present: Array = np.array([np.asarray(each.is_valid()) for each in lists])
        names, places = np.unique(np.asarray(runs), return_inverse=True)
        is_own = np.array([[each not in self.lacking.get(run, ()) for run in names] for each in self.labelers])
        is_own = is_own[:, places]
        has_own = (is_present[: len(is_own)] | ~is_own).all(axis=0)
        return Selection(np.flatnonzero(np.where(is_own.any(axis=0), has_own, is_present.any(axis=0) | has_mask)))

    def settings(self) -> dict[str, Any]:
        return {"labelers": list(self.labelers), "others": list(self.others)}
