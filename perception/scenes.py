"""Which scene each sequence shows, so that renders and copies of one scene can be kept in one split.

A scene is a scenario's iteration and a fingerprint of its content. Neither depends on a folder's name. Both are
recorded in the provenance when a run is first read, before any step changes the content.
"""

import bisect
import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception import kinds
from gtpipe.perception.captures import Captures, Source, record_batches
from gtpipe.perception.element_type import Array
from gtpipe.perception.kinds import Kind
from gtpipe.perception.provenance import Provenance, run_metadata
from gtpipe.perception.schema import Schema

SCENES_KEY = "gtpipeScenes"
"""In the metadata of a SOLO run that gtpipe wrote, whose sequences may be renumbered or processed."""

# Later sequences share a fingerprint made of these, so that a run's record stays small.
_FINGERPRINTED_ITERATIONS = 3
# The runs beyond these, in one source of users' own rows, are told apart by their names.
_MOST_RUNS = 10_000
# In order of preference: a second render may have another resolution, and seldom has exactly the same image.
_GEOMETRY = {
    kinds.BOXES3D: ("translation", "size", "rotation"),
    kinds.BOXES2D: ("x", "y", "width", "height"),
    kinds.KEYPOINTS: ("points",),
}
_PIXELS = kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.RGB, kinds.IMAGE, kinds.MAP, kinds.TENSOR


class Span(NamedTuple):
    """The sequences from this one up to the next span's. They show consecutive iterations."""

    sequence: int
    iteration: int
    fingerprint: str


class Scenes:
    """Looks up the scenes that a provenance records."""

    def __init__(self, provenance: Provenance) -> None:
        records = {record.get("run"): record for record in provenance if _are_spans(record.get("scenes"))}
        by_origin: dict[str, Mapping[str, Any]] = {}
        for record in sorted(records.values(), key=lambda record: bool(record.get("is_late"))):
            by_origin.setdefault(str(record.get("origin")), record)
        self._spans = {}
        for run, record in records.items():
            # A dataset that was stored without its scenes may have been processed. Its source knows better.
            best = by_origin[str(record["origin"])] if record.get("is_late") and record.get("origin") else record
            self._spans[run] = [Span(*span) for span in best["scenes"]]

    def of(self, keys: pa.Table) -> tuple[Array, Array]:
        """Each row's iteration, and its scene's fingerprint as a number."""
        sequences = keys["sequence"].to_numpy()
        iterations, fingerprints = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        runs = pc.run_end_encode(keys["run"].combine_chunks())
        bounds = itertools.pairwise([0, *runs.run_ends.to_pylist()])
        for run, (start, end) in zip(runs.values.to_pylist(), bounds, strict=True):
            spans = self._spans.get(run) or [Span(0, 0, _hash(_own_name(run)))]
            table = np.array([(first, iteration, int(text, 16)) for first, iteration, text in spans], np.int64)
            own = table[np.maximum(np.searchsorted(table[:, 0], sequences[start:end], side="right") - 1, 0)]
            iterations[start:end], fingerprints[start:end] = own[:, 1] + sequences[start:end] - own[:, 0], own[:, 2]
        return iterations, fingerprints

    def renumbered(self, keys: Iterable[pa.Table], in_a_row: bool) -> list[Span]:
        """The spans of one run made of these rows. Its sequences keep their numbers, or are numbered `in_a_row`."""

        def sequences() -> Iterator[tuple[str, int, int, int]]:
            for table in keys:
                columns = table["run"].to_pylist(), table["sequence"].to_pylist(), *map(list, self.of(table))
                yield from zip(*columns, strict=True)

        return _joined(
            Span(place if in_a_row else sequence, int(iteration), f"{fingerprint:015x}")
            for place, ((_, sequence, iteration, fingerprint), _) in enumerate(itertools.groupby(sequences()))
        )


def run_digest(provenance: Provenance, run: str) -> str | None:
    """Eight hex digits that tell a run from others of its name, wherever it is moved or merged."""
    digests = (record.get("digest") for record in provenance if record.get("run") == run and "scenes" in record)
    return next((f"{_hash(digest):.8}" for digest in digests), None)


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
        runs[run], offsets, iterations = {}, _Offsets(origins.get(run, {})), set()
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
    by_name, metadata, offsets = _hash(_own_name(run)), run_metadata(origin), _Offsets(origin)
    fingerprints = {sequence: _fingerprint(source, row) or by_name for sequence, row in first_rows.items()}
    shared, first_row = _hash(list(fingerprints.values())), min(first_rows.values())
    if not _are_spans(spans := metadata.get(SCENES_KEY)):
        starts = sorted({*offsets.starts, *fingerprints, *(sequence + 1 for sequence in fingerprints)})
        spans = [Span(start, offsets.iteration(start), fingerprints.get(start, shared)) for start in starts]
    return {
        "run": run,
        "scenes": [list(span) for span in spans],
        "origin": _hash([_own_name(run), origin["files"]]) if origin else None,
        "digest": _hash([shared, metadata.get("simulationStartTime") or _pixel_hash(source, first_row, [kinds.RGB])]),
    }


def _fingerprint(source: Source, row: int) -> str | None:
    """A hash of the camera's pose and the objects' geometry, or else of some pixels. None if there is neither."""
    schema = source.schema
    # Damage is reported when the row is read for its own sake.
    with contextlib.suppress(DataError):
        captures = source.read([row], [column.name for column in schema.of_kind(kinds.CAMERA, *_GEOMETRY)])
        cameras = filter(None, (captures.records[column.name][0].as_py() for column in schema.of_kind(kinds.CAMERA)))
        poses = [(camera["position"], camera["rotation"]) for camera in cameras]
        if content := _geometry(captures, schema) or _pixel_hash(source, row, _PIXELS):
            return _hash([poses, content])
    return None


def _geometry(captures: Captures, schema: Schema) -> list[str]:
    """Each object's geometry as text, sorted, since ids and their order may differ between renders."""
    for kind, fields in _GEOMETRY.items():
        objects = [each for column in schema.of_kind(kind) for each in captures.records[column.name][0].as_py() or ()]
        if objects:
            return sorted(json.dumps([each[field] for field in fields]) for each in objects)
    return []


def _pixel_hash(source: Source, row: int, wanted: Sequence[Kind]) -> str | None:
    """Of the first tensor that is not all zeros. Of a mask only the edges count, since its ids may be renumbered."""
    with contextlib.suppress(DataError):
        for column in (column for kind in wanted for column in source.schema.of_kind(kind)):
            if cell := source.read([row], [column.name]).tensors[column.name][0]:
                values = np.diff(cell.read()) != 0 if column.kind in kinds.IDS else cell.read()
                if values.any():
                    return xxhash.xxh3_64_hexdigest(values.tobytes())
    return None


def _joined(spans: Iterable[Span]) -> list[Span]:
    """Without the spans that only continue the one before."""
    groups = itertools.groupby(spans, lambda span: (span.iteration - span.sequence, span.fingerprint))
    return [next(group) for _, group in groups]


def _are_spans(value: Any) -> bool:
    """A run's metadata is a file that anyone may have edited."""

    def is_span(span: Any) -> bool:
        if not isinstance(span, Sequence) or list(map(type, span)) != [int, int, str]:
            return False
        return max(map(abs, span[:2])) < 2**63 and len(span[2]) == 15 and set(span[2]) <= set("0123456789abcdef")

    return type(value) is list and bool(value) and all(map(is_span, value))


def _own_name(run: str) -> str:
    """Without the folders that a merge puts before a name that several runs have."""
    return run.rpartition("/")[2]


def _hash(content: Any) -> str:
    """15 hex digits, which fit an int64."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())[:15]
