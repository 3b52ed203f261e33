"""Which scene each sequence shows, so that renders and copies of one scene can be kept in one split.

A scene is a scenario's iteration and a fingerprint of its content. Neither depends on a folder's name. Both are
recorded in the provenance when a run is first read, before any step changes the content.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.captures import Source, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance, run_metadata
from gtpipe.perception.views.fingerprints import content_hashes, image_hash, json_hash

SCENES_KEY = "gtpipeScenes"
"""In the metadata of a SOLO run that gtpipe wrote, whose sequences may be renumbered or processed."""

# Later sequences share a fingerprint made of these, so that a run's record stays small.
_FINGERPRINTED_ITERATIONS = 3
# The runs beyond these, in one source of users' own rows, are told apart by their names.
_MOST_RUNS = 10_000
_FINGERPRINT = re.compile(r"[0-9a-f]{15}( [0-9a-f]{15})*")


class Span(NamedTuple):
    """The sequences from this one up to the next span's. They show consecutive iterations."""

    sequence: int
    iteration: int
    fingerprint: str
    """Hashes with spaces between them. Fingerprints that share one are of the same content."""


class Scenes:
    """Looks up the scenes that a provenance records."""

    def __init__(self, provenance: Provenance) -> None:
        records = {record.get("run"): record for record in provenance if _are_spans(record.get("scenes"))}
        by_origin: dict[str, Mapping[str, Any]] = {}
        for record in sorted(records.values(), key=lambda record: bool(record.get("is_late"))):
            by_origin.setdefault(str(record.get("origin")), record)
        self._spans = {}
        self._tables: dict[str, Array] = {}
        for run, record in records.items():
            # A dataset that was stored without its scenes may have been processed. Its source knows better.
            best = by_origin[str(record["origin"])] if record.get("is_late") and record.get("origin") else record
            self._spans[run] = [Span(*span) for span in best["scenes"]]
        self._alike = _alike(span.fingerprint for spans in self._spans.values() for span in spans)

    def of(self, keys: pa.Table) -> tuple[Array, Array]:
        """Each row's iteration, and its scene's fingerprint as a number."""
        sequences = keys["sequence"].to_numpy()
        iterations, fingerprints = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        runs = pc.run_end_encode(keys["run"].combine_chunks())
        bounds = itertools.pairwise([0, *runs.run_ends.to_pylist()])
        for run, (start, end) in zip(runs.values.to_pylist(), bounds, strict=True):
            table = self._table(run)
            own = table[np.maximum(np.searchsorted(table[:, 0], sequences[start:end], side="right") - 1, 0)]
            iterations[start:end], fingerprints[start:end] = own[:, 1] + sequences[start:end] - own[:, 0], own[:, 2]
        return iterations, fingerprints

    def _table(self, run: str) -> Array:
        """The run's spans, each with the lowest hash of its content for a fingerprint."""
        if run not in self._tables:
            spans = self._spans.get(run) or [Span(0, 0, json_hash(_own_name(run)))]
            lowest = {text: int(min(self._same_content(text)), 16) for text in {span.fingerprint for span in spans}}
            self._tables[run] = np.array([(first, iteration, lowest[text]) for first, iteration, text in spans])
        return self._tables[run]

    def _same_content(self, fingerprint: str) -> set[str]:
        first = fingerprint.split()[0]
        return self._alike.get(first, {first})

    def renumbered(self, keys: Iterable[pa.Table], in_a_row: bool) -> list[Span]:
        """The spans of one run made of these rows. Its sequences keep their numbers, or are numbered `in_a_row`."""

        def as_text(fingerprint: int) -> str:
            return " ".join(sorted(self._same_content(f"{fingerprint:015x}")))

        def sequences() -> Iterator[tuple[str, int, int, int]]:
            for table in keys:
                columns = table["run"].to_pylist(), table["sequence"].to_pylist(), *map(list, self.of(table))
                yield from zip(*columns, strict=True)

        return _joined(
            Span(place if in_a_row else sequence, int(iteration), as_text(fingerprint))
            for place, ((_, sequence, iteration, fingerprint), _) in enumerate(itertools.groupby(sequences()))
        )


def run_digest(provenance: Provenance, run: str) -> str | None:
    """Eight hex digits that tell a run from others of its name, wherever it is moved or merged."""
    digests = (record.get("digest") for record in provenance if record.get("run") == run and "scenes" in record)
    return next((f"{json_hash(digest):.8}" for digest in digests), None)


def record_scenes(source: Source) -> None:
    """Add to the source's provenance the scenes of each run that lacks them."""
    known = {record.get("run") for record in source.provenance if "scenes" in record}
    if known and source.format != "rows":
        return
    origins = {record.get("run"): record for record in source.provenance if "files" in record}
    is_late = any("gtpipe" in record for record in source.provenance)
    source.provenance = [
        *source.provenance,
        *(
            _record(source, run, first_rows, origins.get(run, {})) | ({"is_late": True} if is_late else {})
            for run, first_rows in _first_rows(source, origins).items()
            if run not in known
        ),
    ]


def _first_rows(source: Source, origins: Mapping[Any, Mapping[str, Any]]) -> dict[str, dict[int, int]]:
    """For each run, the first row of each sequence that shows one of its first iterations."""
    runs: dict[str, dict[int, int]] = {}
    last_run = source.read([len(source) - 1], []).key(0).run if len(source) else None
    keys = (key for table in record_batches(source, []) for key in table.select(["run", "sequence"]).to_pylist())
    for run, rows in itertools.islice(itertools.groupby(enumerate(keys), lambda row: row[1]["run"]), _MOST_RUNS):
        runs[run], offsets, iterations = {}, _Offsets(origins.get(run, {})), set[int]()
        for row, key in rows:
            iteration = offsets.iteration(key["sequence"])
            if iteration in iterations or len(iterations) < _FINGERPRINTED_ITERATIONS:
                iterations.add(iteration)
                runs[run].setdefault(key["sequence"], row)
            elif run == last_run and key["sequence"] > offsets.starts[-1] + _FINGERPRINTED_ITERATIONS:
                return runs
    return runs


class _Offsets:
    """The iteration of each sequence of a run, from the reader's list of where they stop counting together."""

    def __init__(self, origin: Mapping[str, Any]) -> None:
        self.starts, self._iterations = zip(*origin.get("iterations") or [(0, 0)], strict=True)

    def iteration(self, sequence: int) -> int:
        at = max(bisect.bisect_right(self.starts, sequence) - 1, 0)
        return int(self._iterations[at] + sequence - self.starts[at])


def _record(source: Source, run: str, first_rows: Mapping[int, int], origin: Mapping[str, Any]) -> dict[str, Any]:
    metadata, offsets, first_row = run_metadata(origin), _Offsets(origin), min(first_rows.values())
    # Only a short run's scenes are ever told apart by content, so only there is decoding an image worthwhile.
    is_short = len(set(map(offsets.iteration, first_rows))) < _FINGERPRINTED_ITERATIONS
    by_name = {"name": json_hash(_own_name(run))}
    hashes = {sequence: content_hashes(source, row, is_short) or by_name for sequence, row in first_rows.items()}
    fingerprints = {sequence: " ".join(own.values()) for sequence, own in hashes.items()}
    described = sorted({what for own in hashes.values() for what in own})
    shared = " ".join(json_hash([own.get(what) for own in hashes.values()]) for what in described)
    if not _are_spans(spans := metadata.get(SCENES_KEY, [])):
        starts = sorted({*offsets.starts, *fingerprints, *(sequence + 1 for sequence in fingerprints)})
        spans = [Span(start, offsets.iteration(start), fingerprints.get(start, shared)) for start in starts]
    return {
        "run": run,
        "scenes": [list(span) for span in spans],
        "origin": json_hash([_own_name(run), origin["files"]]) if origin else None,
        "digest": json_hash([shared, metadata.get("simulationStartTime") or image_hash(source, first_row)]),
    }


def _alike(fingerprints: Iterable[str]) -> dict[str, set[str]]:
    """For each hash, all those of the same content."""
    groups: dict[str, set[str]] = {}
    for hashes in map(str.split, set(fingerprints)):
        joined = set(hashes).union(*(groups.get(each, ()) for each in hashes))
        groups |= dict.fromkeys(joined, joined)
    return groups


def _joined(spans: Iterable[Span]) -> list[Span]:
    """Without the spans that only continue the one before."""
    groups = itertools.groupby(spans, lambda span: (span.iteration - span.sequence, span.fingerprint))
    return [next(group) for _, group in groups]


def _are_spans(value: Any) -> bool:
    """A run's metadata is a file that anyone may have edited."""

    def is_span(span: Any) -> bool:
        if not isinstance(span, Sequence) or list(map(type, span)) != [int, int, str]:
            return False
        return max(map(abs, span[:2])) < 2**63 and bool(_FINGERPRINT.fullmatch(span[2]))

    return type(value) is list and bool(value) and all(map(is_span, value))


def _own_name(run: str) -> str:
    """Without the folders that a merge puts before a name that several runs have."""
    return run.rpartition("/")[2]
