"""Fingerprints of a few captures of each run, by which an append knows the run after steps have changed its rows."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source, all_records
from gtpipe.perception.model.provenance import Provenance, pipelines
from gtpipe.perception.views.fingerprints import content_tokens, json_hash
from gtpipe.perception.views.splits import SPLIT

SAMPLES = "samples"
"""In a provenance record: a list of `[sequence, step, sensor, tokens]`."""

KeyInRun = tuple[int, int, str]
Tokens = dict[str, str]

_SAMPLED = 3
# A merge may add joints, and which mask is hashed depends on the columns.
_UNRELIABLE = {kinds.KEYPOINTS.name, "pixels", "thumbnail"}

_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], count: int = _SAMPLED) -> list[_Item]:
    """Choose up to `count` items at even distances, with the first and the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def rows_of_runs(keys: pa.Table) -> dict[str, range]:
    """Find the rows of each run in a table that is sorted by run."""
    ends = pc.run_end_encode(keys["run"].combine_chunks())
    bounds = itertools.starmap(range, itertools.pairwise([0, *ends.run_ends.to_pylist()]))
    return dict(zip(ends.values.to_pylist(), bounds, strict=True))


def is_changed(provenance: Provenance) -> bool:
    """Whether a step has changed the captures."""
    lists = (each["step"] for each in pipelines(provenance) if type(each.get("step")) is list)
    return any(changes_captures(step) for steps in lists for step in steps)


def changes_captures(step: object) -> bool:
    """Whether a recorded step does more than pin the classes."""
    return type(step) is dict and step.get("use") != "classes"


def capture_tokens(source: Source, row: int) -> Tokens:
    """Hash a capture's image and its geometry; or whatever else it has."""
    tokens = content_tokens(source, row, with_pixels=True)
    tokens = {what: token for what, token in tokens.items() if what not in _UNRELIABLE} or tokens
    scalars = [] if tokens else [each.name for each in source.schema.of_kind(*kinds.SCALARS) if each.name != SPLIT]
    values = source.read([row], scalars).records.select(scalars).to_pylist()[0] if scalars else {}
    return tokens | {f"column {name}": json_hash(value) for name, value in values.items() if value is not None}


def sample_records(source: Source) -> list[dict[str, Any]]:
    """Make a provenance record for each run. A changed source already has its own."""
    if is_changed(source.provenance):
        return []
    keys = all_records(source, [])

    def sample(at: int) -> list[Any]:
        key = (keys[name][at].as_py() for name in ("sequence", "step", "sensor"))
        return [*key, capture_tokens(source, at)]

    return [{"run": run, SAMPLES: list(map(sample, spread(own)))} for run, own in rows_of_runs(keys).items()]


def recorded_samples(provenance: Provenance) -> dict[str, dict[KeyInRun, Tokens]]:
    """Collect each run's samples."""
    samples = defaultdict[str, dict[KeyInRun, Tokens]](dict)
    for record in provenance:
        for sample in record[SAMPLES] if type(record.get(SAMPLES)) is list else ():
            match sample:
                case [int(sequence), int(step), str(sensor), dict(tokens)]:
                    samples[str(record.get("run"))][sequence, step, sensor] = tokens
    return samples
