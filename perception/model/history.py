"""How often each run has been processed, so that a second random step does not repeat the draws of the first."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.perception.model.provenance import pipelines

HISTORIES = "histories"


class History(NamedTuple):
    """What a run's random draws depend on, beside the seed and the epoch."""

    name: str
    """The run's name before any merge changed it."""
    times_processed: int


class Histories:
    """Each run's history, from a source's provenance. It is the same whatever the run is merged with."""

    def __init__(self, provenance: Sequence[Mapping[str, Any]]) -> None:
        merges = [at for at, record in enumerate(provenance) if type(record.get(HISTORIES)) is dict]
        self._at_last_merge = provenance[merges[-1]][HISTORIES] if merges else {}
        since = provenance[merges[-1] :] if merges else provenance
        self._times_since = sum(bool(pipeline.get("step")) for pipeline in pipelines(since))

    def __bool__(self) -> bool:
        """Whether any run has been renamed or processed."""
        return bool(self._at_last_merge or self._times_since)

    def of(self, run: str) -> History:
        match self._at_last_merge.get(run):
            case [str(name), int(times)]:
                return History(name, times + self._times_since)
        return History(run, self._times_since)


def merged_histories(runs: Iterable[tuple[str, History]]) -> dict[str, Any]:
    """What a merge adds to its provenance record, given each run's new name and its history so far."""
    changed = {name: list(history) for name, history in runs if history != (name, 0)}
    return {HISTORIES: changed} if changed else {}
