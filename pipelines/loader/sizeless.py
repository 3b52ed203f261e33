"""Leaving out, before a training loop starts, the rows that geometric steps pass over."""

import warnings

import numpy as np

from gtpipe.errors import GtpipeWarning
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import serial_job

_ROWS_AT_ONCE = 1024


def rows_with_a_size(source: Source, plan: Plan, rows: Array) -> Array:
    """The rows, less those whose frame has no size where a step needs one. It warns of these."""
    # Other formats state each camera's size, so no time goes into looking through them.
    if not plan.needs_size or not any(record.get("format") == "legacy" for record in source.provenance):
        return rows
    job, parts = serial_job(source, plan), (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))
    sizeless = [row for part in parts for row in job.without_size(part.tolist())]
    if sizeless:
        warnings.warn(
            f"Captures left out, since they have no image and so no frame size: {len(sizeless):,}. "
            f"The first is {source.read(sizeless[:1], []).key(0)}.",
            GtpipeWarning,
            stacklevel=3,
        )
    return rows[~np.isin(rows, sizeless)]
