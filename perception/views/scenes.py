"""Which scene each sequence shows, so that renders and copies of one scene can be kept in one split.

A scene is a scenario's iteration and a fingerprint of its content. Neither depends on a folder's name. Both are
recorded in the provenance when a run is first read, before any step changes the content.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.captures import Source, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance, run_metadata
from gtpipe.perception.views.fingerprints import (
    EARLY,
    FINGERPRINT,
    content_numbers,
    content_tokens,
    image_tokens,
    json_hash,
)
from gtpipe.perception.views.row_groups import UNKNOWN, extremes, first_known, groups_of, one_row_each

SCENES_KEY = "gtpipeScenes"
"""In the metadata of a SOLO run that gtpipe wrote, whose sequences may be renumbered or processed."""

LONG_RUN = 3
"""A run with this many iterations is long, and is split by its iterations. Only that many are fingerprinted, and its
later sequences share a fingerprint made of those. A shorter run's scenes are told apart by their content."""

# The runs beyond these, in one source of users' own rows, are told apart by their names.
_MOST_RUNS = 10_000
# Beside its last frame, this many of a short run's sampled frames count as late.
_LATE_STEPS = 3
# With more sequences than this, decoding a frame of each would hold up the job, and their labels must do.
_MOST_DECODED = 64

_Frames = dict[int, int]
"""For each step of a sequence, its first row."""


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
        # A dataset that was stored without its scenes may have been processed. Its source knows better.
        spans = {
            run: (by_origin[str(own["origin"])] if own.get("is_late") and own.get("origin") else own)["scenes"]
            for run, own in records.items()
        }
        self.long_runs = [str(run) for run, record in records.items() if record.get("is_long")]
        """The runs that were long when they were first read, however few of their rows are left."""
        self._numbers = content_numbers(text for own in spans.values() for _, _, text in own)
        self._tables = {
            run: np.array([(sequence, iteration, self._numbers[text]) for sequence, iteration, text in own])
            for run, own in spans.items()
        }

    def of(self, keys: pa.Table) -> tuple[Array, Array]:
        """Each row's iteration, and a number for its content."""
        sequences = keys["sequence"].to_numpy()
        iterations, contents = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        runs = pc.run_end_encode(keys["run"].combine_chunks())
        bounds = itertools.pairwise([0, *runs.run_ends.to_pylist()])
        for run, (start, end) in zip(runs.values.to_pylist(), bounds, strict=True):
            table = self._tables[run] if run in self._tables else np.array([(0, 0, int(_name_hash(run), 16))])
            own = sequences[start:end]
            spans = table[np.maximum(np.searchsorted(table[:, 0], own, side="right") - 1, 0)]
            first_sequence, first_iteration, contents[start:end] = spans.T
            iterations[start:end] = first_iteration + own - first_sequence
        return iterations, contents

    def renumbered(self, keys: Iterable[pa.Table], in_a_row: bool) -> list[Span]:
        """The spans of one run made of these rows. Its sequences keep their numbers, or are numbered `in_a_row`."""
        tokens = defaultdict(set)
        for text, number in self._numbers.items():
            tokens[number].update(text.split())
        # A fingerprint starts with a plain hash, which is the shortest token.
        texts = {number: " ".join(sorted(sorted(own), key=len)) for number, own in tokens.items()}
        spans = (
            Span(place if in_a_row else sequence, iteration, texts.get(content, f"{content:015x}"))
            for place, ((_, sequence, iteration, content), _) in enumerate(itertools.groupby(self._of_each_row(keys)))
        )
        stretches = itertools.groupby(spans, lambda span: (span.iteration - span.sequence, span.fingerprint))
        return [next(stretch) for _, stretch in stretches]

    def _of_each_row(self, keys: Iterable[pa.Table]) -> Iterator[tuple[str, int, int, int]]:
        for table in keys:
            iterations, contents = self.of(table)
            columns = table["run"].to_pylist(), table["sequence"].to_pylist(), iterations.tolist(), contents.tolist()
            yield from zip(*columns, strict=True)


class RowScenes:
    """What the rows with these keys show, as arrays with a value for each row."""

    def __init__(self, scenes: Scenes, keys: pa.Table) -> None:
        self.runs = keys["run"].combine_chunks().dictionary_encode().indices.to_numpy()
        self.iterations, self.contents = scenes.of(keys)
        self.steps = keys["step"].to_numpy()
        one_each = one_row_each(groups_of(self.runs, self.iterations), np.ones(len(keys), bool))
        self._is_long = np.bincount(self.runs[one_each])[self.runs] >= LONG_RUN
        self._is_long |= pc.is_in(keys["run"], pa.array(scenes.long_runs, pa.string())).to_numpy()
        self.only_short_runs = ~np.isin(self.iterations, self.iterations[self._is_long])
        """Whether no long run has the row's iteration. Only then may it go to several splits, since long runs lack a
        fingerprint for each scene."""

    def compared_contents(self, source: Source) -> Array:
        """Return `contents` with one number for all renders of a scenario, found by reading runs where they overlap."""
        frames, is_long = groups_of(self.iterations, self.steps), self._is_long
        # Two runs that overlap do so at the first row of one of them.
        first_frames = frames[one_row_each(self.runs, ~self.only_short_runs)]
        is_compared = np.isin(frames, first_frames) & np.isin(frames, frames[is_long])
        by_run: dict[int, list[str]] = {}
        for row in one_row_each(groups_of(self.runs, frames), is_compared).tolist():
            by_run.setdefault(int(self.runs[row]), []).extend(content_tokens(source, row, with_pixels=True).values())
        fingerprints = {run: " ".join(tokens) for run, tokens in by_run.items() if tokens}
        same = content_numbers(fingerprints.values())
        numbers = np.full(self.runs.max() + 1, UNKNOWN)
        numbers[list(fingerprints)] = [same[fingerprint] for fingerprint in fingerprints.values()]
        # A processed copy shows something else, but has its source's fingerprints.
        contents, scenes = numbers[self.runs], groups_of(self.iterations, self.contents)
        # Short runs that are like no long one keep their own fingerprints, since they may only start alike.
        is_known = (contents != UNKNOWN) & np.isin(contents, contents[is_long])
        by_scene = extremes(scenes, contents, is_known)[1]
        return first_known(extremes(groups_of(contents), by_scene, is_known)[1], by_scene, self.contents)


def run_digests(provenance: Provenance) -> dict[str, str]:
    """For each run, eight hex digits that tell it from others of its name, wherever it is moved or merged."""
    records = (record for record in reversed(provenance) if "scenes" in record)
    return {str(record.get("run")): json_hash(record.get("digest"))[:8] for record in records}


def record_scenes(source: Source) -> None:
    """Add to the source's provenance the scenes of each run that lacks them."""
    known = {record.get("run") for record in source.provenance if "scenes" in record}
    if known and source.format != "rows":
        return
    origins = {record.get("run"): record for record in source.provenance if "files" in record}
    was_stored = any("gtpipe" in record for record in source.provenance)
    source.provenance = [
        *source.provenance,
        *(
            _record(source, run, sequences, origins.get(run, {})) | ({"is_late": True} if was_stored else {})
            for run, sequences in _first_sequences(source, origins).items()
            if run not in known
        ),
    ]


class _Iterations:
    """The iteration of each sequence of a run, from its reader's list of where the two stop counting together."""

    def __init__(self, origin: Mapping[str, Any]) -> None:
        self.starts, self._firsts = zip(*origin.get("iterations") or [(0, 0)], strict=True)

    def of(self, sequence: int) -> int:
        at = max(bisect.bisect_right(self.starts, sequence) - 1, 0)
        return int(self._firsts[at] + sequence - self.starts[at])


def _first_sequences(source: Source, origins: Mapping[Any, Mapping[str, Any]]) -> dict[str, dict[int, _Frames]]:
    """For each run, the frames of the sequences that show one of its first iterations."""
    runs: dict[str, dict[int, _Frames]] = {}
    last_run = source.read([len(source) - 1], []).key(0).run if len(source) else None
    keys = (key for table in record_batches(source, []) for key in table.to_pylist())
    for run, rows in itertools.islice(itertools.groupby(enumerate(keys), lambda row: row[1]["run"]), _MOST_RUNS):
        runs[run], iterations, seen = {}, _Iterations(origins.get(run, {})), set[int]()
        for row, key in rows:
            iteration = iterations.of(key["sequence"])
            if iteration in seen or len(seen) < LONG_RUN:
                seen.add(iteration)
                runs[run].setdefault(key["sequence"], {}).setdefault(key["step"], row)
            elif run == last_run and key["sequence"] > iterations.starts[-1] + LONG_RUN:
                return runs  # no later sequence can show one of those iterations
    return runs


def _record(source: Source, run: str, sequences: Mapping[int, _Frames], origin: Mapping[str, Any]) -> dict[str, Any]:
    """The provenance record of one run's scenes."""
    metadata, iterations = run_metadata(origin), _Iterations(origin)
    is_short = len(set(map(iterations.of, sequences))) < LONG_RUN
    tokens = {}
    for sequence, frames in sequences.items():
        if is_short:
            own = _video_tokens(source, frames, with_pixels=len(sequences) <= _MOST_DECODED)
        else:
            own = content_tokens(source, frames[min(frames)], with_pixels=False)
        tokens[sequence] = own or {"name": _name_hash(run)}
    described = sorted({what for own in tokens.values() for what in own})
    shared = " ".join(json_hash([own.get(what) for own in tokens.values()]) for what in described)

    spans = metadata.get(SCENES_KEY, [])
    if not _are_spans(spans):
        fingerprints = {sequence: " ".join(own.values()) for sequence, own in tokens.items()}
        starts = sorted({*iterations.starts, *sequences, *(sequence + 1 for sequence in sequences)})
        spans = [Span(start, iterations.of(start), fingerprints.get(start, shared)) for start in starts]
    first_row = min(row for frames in sequences.values() for row in frames.values())
    rendering = metadata.get("simulationStartTime") or image_tokens(source, first_row).get("image")
    return {
        "run": run,
        "is_long": not is_short,
        "scenes": [list(span) for span in spans],
        "origin": json_hash([own_name(run), origin["files"]]) if origin else None,
        "digest": json_hash([shared, rendering]),
    }


def _video_tokens(source: Source, frames: _Frames, with_pixels: bool) -> dict[str, str]:
    """Fingerprint a sequence by its last frame and by the powers of two, which a copy that was cut short has too."""
    last = max(frames)
    sampled = [step for step in frames if step < last and step.bit_count() < 2]
    late = [*(step for step in sampled[-_LATE_STEPS:] if step > 1), last]
    tokens = {
        f"{what} {step}": token
        for step in late
        for what, token in content_tokens(source, frames[step], with_pixels and step == last).items()
    }
    for step in sampled if tokens else ():
        early = {} if step in late else content_tokens(source, frames[step], with_pixels=False)
        tokens |= {f"{what} {step}": EARLY + token for what, token in early.items() if what != "thumbnail"}
    return tokens


def _are_spans(value: Any) -> bool:
    """Whether a JSON value is a list of spans. A run's metadata is a file that anyone may have edited."""

    def is_span(span: Any) -> bool:
        if not isinstance(span, Sequence) or list(map(type, span)) != [int, int, str]:
            return False
        return max(map(abs, span[:2])) < 2**63 and bool(FINGERPRINT.fullmatch(span[2]))

    return type(value) is list and bool(value) and all(map(is_span, value))


def _name_hash(run: str) -> str:
    return json_hash(own_name(run))


def own_name(run: str) -> str:
    """A run's name without the folders that a merge puts before it."""
    return run.rpartition("/")[2]
