"""Which of a source's runs and captures a dataset already has. A run is known by its content, not by its name."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.io.locations import absolute
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.model.captures import Key, Source, all_records
from gtpipe.perception.model.column_names import FILE
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import BY_PLACE_KEY, run_metadata
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.views.capture_differences import has_files, other_files, other_labels, same_stored_image
from gtpipe.perception.views.capture_samples import (
    KeyInRun,
    Tokens,
    capture_tokens,
    is_changed,
    recorded_samples,
    rows_of_runs,
    spread,
)
from gtpipe.perception.views.scenes import own_name
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits, splits_of

# A photo's labels are at hand. Those of a rendered capture take reading its files, so only this many are compared.
_MOST_LABELS_READ = 100
_ADVICE = (
    "Nothing was added. If these are the same captures, convert all of them to a new dataset. "
    "Only if they are other captures, rename their folder or file to add them as another run."
)


class Runs:
    """A source's runs: their rows, and what its provenance says of each. Its scenes must have been recorded."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.keys = all_records(source, []).select(KEYS)
        self.sequences: Array = self.keys["sequence"].to_numpy()
        self.rows = rows_of_runs(self.keys)
        self.is_changed, self.samples = is_changed(source.provenance), recorded_samples(source.provenance)
        self.start_times: dict[str, Any] = {}
        self.digests: dict[str, set[str]] = defaultdict(set)
        self.numbered_by_place: set[str] = set()
        self._tokens = functools.cache(functools.partial(capture_tokens, source))
        for record in source.provenance:
            run = str(record.get("run"))
            if start_time := run_metadata(record).get("simulationStartTime"):
                self.start_times[run] = start_time
            if record.get("scenes") and record.get("digest"):
                self.digests[run].add(record["digest"])
            if record.get(BY_PLACE_KEY) or record.get("format") == "legacy":
                self.numbered_by_place.add(run)

    def keys_of(self, rows: Sequence[int] | Array) -> list[KeyInRun]:
        """Return the keys of these rows, without their runs."""
        columns = self.keys.select(KEYS[1:]).take(np.asarray(rows, np.int64))
        return list(zip(*columns.to_pydict().values(), strict=True))

    def captures(self, run: str, sequences: Array) -> dict[KeyInRun, int]:
        """Map the key of each of a run's captures in these sequences to its row."""
        own = self.rows[run]
        rows = own.start + np.flatnonzero(np.isin(self.sequences[own.start : own.stop], sequences))
        return dict(zip(self.keys_of(rows), rows.tolist(), strict=True))

    def tokens(self, run: str, key: KeyInRun, row: int | None) -> Tokens:
        """Return a capture's fingerprint from before any step. It is empty if that is unknown."""
        return self.samples[run].get(key) or ({} if row is None or self.is_changed else self._tokens(row))

    def probes(self, run: str) -> dict[KeyInRun, int | None]:
        """Return the keys, and perhaps the rows, of a few of a run's captures whose fingerprints can be had."""
        rows = [] if self.samples[run] or self.is_changed else spread(self.rows[run])
        return dict.fromkeys(self.samples[run]) | dict(zip(self.keys_of(rows), rows, strict=True))


class Matches(NamedTuple):
    """How a source's runs relate to a dataset's."""

    names: dict[str, str]
    """The name that each has in the dataset, or will get."""
    is_new: Array
    """For each row of the source, whether the dataset lacks it."""
    is_relabelled: Array
    """For each row of the source, whether the dataset was found to have it with other labels."""


def match_runs(old: Runs, new: Runs) -> Matches:
    """Find the source's runs in the dataset, and give each of the others a name that is free.

    Raises where it cannot be told whether the dataset has a capture.
    """
    names: dict[str, str] = {}
    is_new, is_relabelled = np.ones(len(new.keys), bool), np.zeros(len(new.keys), bool)
    added, comparer = defaultdict[str, set[KeyInRun]](set), _Comparer(old, new)
    for run, rows in new.rows.items():
        keys = new.keys_of(rows)
        if found := comparer.find(run, dict(zip(keys, rows, strict=True))):
            names[run] = found[0].known
            present = added[names[run]].union(*(each.shared for each in found))
            is_new[rows.start : rows.stop] = [key not in present for key in keys]
            is_relabelled[[row for each in found for row in each.relabelled]] = True
            added[names[run]].update(keys)  # the source may have a run and its copy
    for run in new.rows:
        if run not in names:
            names[run] = _free_name(run, new.source, {*old.rows, *names.values(), *(new.rows.keys() - {run})})
    return Matches(names, is_new, is_relabelled)


def _free_name(run: str, source: Source, taken: Container[str]) -> str:
    """Keep a run's name, or else put its folder before it as a merge does, or else a number."""
    roots = [root for root in map(absolute, source.roots) if own_name(run) in (root.name, root.stem)]
    folders = [printable(root.parent.name) for root in roots if root.parent.name] if len(roots) == 1 else []
    prefixes: Iterator[object] = itertools.chain(folders, itertools.count(2))
    return next(name for name in itertools.chain([run], (f"{each}/{run}" for each in prefixes)) if name not in taken)


def _last_name(run: str) -> str:
    """A run's name without the folders before it. That of a split, such as `pets/val`, keeps one."""
    return "/".join(run.split("/")[-2:]) if own_name(run) in (TRAIN, "val", "test") else own_name(run)


class _Comparison(NamedTuple):
    """A run of the source beside the dataset's run `known`."""

    known: str
    shared: dict[KeyInRun, tuple[int, int]]
    """For each key that both have, its row in the dataset and in the source."""
    answers: dict[KeyInRun, set[bool]]
    """For each capture that was compared, what the evidence says to whether it is the same in both."""
    relabelled: list[int]

    @property
    def verdict(self) -> set[bool]:
        return set().union(*self.answers.values())


class _Comparer:
    """Decides which runs of the dataset have captures of a run of the source."""

    def __init__(self, old: Runs, new: Runs) -> None:
        self._old, self._new = old, new
        self._are_photos = has_files(old.source) and has_files(new.source)
        self._by_name, self._by_digest = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for known in old.rows:
            self._by_name[_last_name(known)].append(known)
            for digest in old.digests[known]:
                self._by_digest[digest].append(known)
        self._by_content: dict[KeyInRun, dict[str, list[str]]] = {}

    def find(self, run: str, offered: Mapping[KeyInRun, int]) -> list[_Comparison]:
        """Return the dataset's runs that are this one, or parts of it. Raises if one of its name leaves doubt."""
        old, new = self._old, self._new
        namesakes = sorted(self._by_name[_last_name(run)], key=lambda known: known != run)
        missing, found, others, seen = set(offered), list[_Comparison](), list[_Comparison](), set[str]()
        for known in itertools.chain(namesakes, self._renamed(run, offered)):
            times = {old.start_times.get(known), new.start_times.get(run)} - {None}
            if known in seen or len(times) > 1:
                continue
            seen.add(known)
            compared = self._compare(known, run, offered)
            has_same_origin = not old.digests[known].isdisjoint(new.digests[run]) or (
                known in namesakes and known in old.start_times and run in new.start_times
            )
            if compared.verdict == {True} or (not compared.verdict and has_same_origin):
                if known not in namesakes:
                    self._check_same_splits(run, compared, missing)
                found.append(compared)
                missing -= compared.shared.keys()
                if not missing:
                    break
            elif known in namesakes:
                others.append(compared)
        for compared in others if missing else ():
            self._check_is_another(run, offered, compared, missing, may_have_shifted=not found)
        return found

    def _renamed(self, run: str, offered: Mapping[KeyInRun, int]) -> Iterator[str]:
        """Yield the dataset's runs that may be this one under another name."""
        old, new = self._old, self._new
        yield from (known for digest in sorted(new.digests[run]) for known in self._by_digest[digest])
        if start_time := new.start_times.get(run):
            yield from (known for known in old.rows if old.start_times.get(known) == start_time)
        elif self._are_photos:  # one photo may have moved, as from train to val
            yield from old.rows
        else:
            for key in sorted(self._probes.keys() & offered.keys()):
                for token in new.tokens(run, key, offered[key]).values():
                    yield from self._runs_showing(key).get(token, ())

    @functools.cached_property
    def _probes(self) -> dict[KeyInRun, list[tuple[str, int | None]]]:
        """By its key, one capture of each of the dataset's runs."""
        probes = defaultdict(list)
        for known in self._old.rows:
            for key, row in itertools.islice(self._old.probes(known).items(), 1):
                probes[key].append((known, row))
        return probes

    def _runs_showing(self, key: KeyInRun) -> dict[str, list[str]]:
        """The dataset's runs, by the tokens of their capture with this key."""
        if key not in self._by_content:
            runs = self._by_content[key] = defaultdict(list)
            for known, row in self._probes[key]:
                for token in self._old.tokens(known, key, row).values():
                    runs[token].append(known)
        return self._by_content[key]

    def _compare(self, known: str, run: str, offered: Mapping[KeyInRun, int]) -> _Comparison:
        """Compare a few captures, and then each one whose file name or labels differ."""
        old, new = self._old, self._new
        stored = old.captures(known, new.sequences[new.rows[run].start : new.rows[run].stop])
        shared = {key: (row, offered[key]) for key, row in stored.items() if key in offered}
        compared = _Comparison(known, shared, {}, [])

        def answers(key: KeyInRun) -> set[bool]:
            rows = stored.get(key), offered[key]
            return _agreement(old.tokens(known, key, rows[0]), new.tokens(run, key, rows[1]))

        keys, pairs = list(shared), list(shared.values())
        recorded = [key for key in (*old.samples[known], *new.samples[run]) if key in offered]
        compared.answers.update((key, answers(key)) for key in (*spread(recorded, 9), *spread(keys)))
        if False in compared.verdict:
            return compared
        renamed = set(itertools.compress(keys, other_files(old.source, new.source, pairs)))
        relabelled = set[KeyInRun]()
        if not (old.is_changed or new.is_changed):
            read = keys if self._are_photos else spread(keys, _MOST_LABELS_READ)
            differs = other_labels(old.source, new.source, [shared[key] for key in read])
            relabelled.update(itertools.compress(read, differs))
        for key in sorted(renamed | relabelled):
            is_same = same_stored_image(old.source, new.source, shared[key])
            compared.answers[key] = {True} if is_same else answers(key) or {False}
            if False in compared.answers[key]:
                break
        compared.relabelled.extend(shared[key][1] for key in relabelled)
        return compared

    def _check_is_another(
        self,
        run: str,
        offered: Mapping[KeyInRun, int],
        compared: _Comparison,
        missing: set[KeyInRun],
        may_have_shifted: bool,
    ) -> None:
        """Raise unless the dataset's run of the same name clearly has none of the captures that would be added."""
        known, overlaps = compared.known, not missing.isdisjoint(compared.shared)
        if overlaps and not compared.verdict:
            raise ArgumentError(
                f"The run '{run}' has keys that the dataset's '{known}' has too, but those captures are blank "
                f"or steps have changed them, so it cannot be told whether they are the same. {_ADVICE}"
            )
        if overlaps and True in compared.verdict:
            key = next(key for key, answers in compared.answers.items() if False in answers)
            raise ArgumentError(
                f"The run '{run}' is in part like the dataset's '{known}', but {self._title(run, key, offered[key])} "
                f"is not the capture that is stored under its key. {_ADVICE}"
            )
        if may_have_shifted and run in self._new.numbered_by_place and self._has_moved(known, run, offered):
            raise ArgumentError(
                f"The run '{run}' has captures of the dataset's '{known}' under other keys. Its rows are numbered in "
                "their order, so new ones must come last. Nothing was added. Put them last, give them alone under "
                "another name, or convert all of them to a new dataset."
            )

    def _has_moved(self, known: str, run: str, offered: Mapping[KeyInRun, int]) -> bool:
        """Whether the sampled captures of the dataset's run are all somewhere in the source's."""
        probes = (self._old.tokens(known, key, row) for key, row in self._old.probes(known).items())
        sought = list(filter(None, probes))
        for key, row in offered.items() if sought else ():
            tokens = self._new.tokens(run, key, row)
            if not (sought := [each for each in sought if _agreement(each, tokens) != {True}]):
                return True
        return False

    def _check_same_splits(self, run: str, compared: _Comparison, missing: set[KeyInRun]) -> None:
        """Raise if a photo has moved to another split, whose run would otherwise be taken for the stored one."""
        keys = [key for key in compared.shared if key in missing]
        if not (keys and self._are_photos and has_splits(self._new.source.schema)):
            return
        old_rows, new_rows = zip(*map(compared.shared.__getitem__, keys), strict=True)
        columns = [SPLIT] if has_splits(self._old.source.schema) else []
        stored = splits_of(self._old.source.read(old_rows, columns).records).to_pylist()
        stated = self._new.source.read(new_rows, [SPLIT]).records[SPLIT].to_pylist()
        for key, row, before, after in zip(keys, new_rows, stored, stated, strict=True):
            if after and after != before:
                raise ArgumentError(
                    f"{self._title(run, key, row)} is in '{after}', but the dataset has it in '{before}'. Adding to "
                    "a dataset moves no photo. Remove it from the source, or convert all photos to a new dataset."
                )

    def _title(self, run: str, key: KeyInRun, row: int) -> str:
        source = self._new.source
        return str(source.read([row], [FILE]).records[FILE][0].as_py() if has_files(source) else Key(run, *key))


def _agreement(old: Tokens, new: Tokens) -> set[bool]:
    """What two fingerprints say to whether they are of one capture.

    The image decides: another render of a scene has the same labels, and labels may have been corrected.
    """
    answers = {what: old[what] == new[what] for what in old.keys() & new.keys()}
    if "image" in answers:
        return {answers["image"]}
    return {all(answers.values())} if answers else set()
