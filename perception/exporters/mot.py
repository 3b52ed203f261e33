"""`--to mot`: MOTChallenge's format for tracking, as in MOT17."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.exporter import Export, File, Records, Unusable
from gtpipe.perception.exporters.common.images import JPEG, PNG
from gtpipe.perception.exporters.common.numbering import FrameNumbers
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, Written, lines
from gtpipe.perception.labels.boxes import Detection, object_fault
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.tracks import is_track
from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import EXTRAS
from gtpipe.perception.model.provenance import (
    applied_steps,
    mirrors_some_captures,
    pasting_step,
    runs_without_lasting_ids,
)
from gtpipe.perception.views.splits import PHOTOS, SHOWS_KEY

# MOT's other class numbers mean distractors and occluders, which its evaluation leaves out.
_TARGET = 1
_UNKNOWN_VISIBILITY = -1
_JUMPS = "Sequences that jump in time, since the frames after a skipped or filtered capture moved up"


class _Details(NamedTuple):
    """What `conclude` needs of a capture."""

    sequence: str
    size: Sequence[int]
    seconds: float | None
    objects: Sequence[tuple[str, int, float]]
    """For each: its line from the id up to the class, its class, and its visibility."""


class Mot(TrainerFormat):
    """A MOT sequence is one camera in one sequence, and a track is an instance id."""

    def prepare(self, export: Export) -> None:
        self.refuse_parts("MOT follows objects through whole frames")
        if pasting := pasting_step(export.provenance):
            raise ArgumentError(f"{self.flag} needs ids that last, and '{pasting}' gives new ones in each capture.")
        if runs := runs_without_lasting_ids(export.provenance):
            raise ArgumentError(f"{self.flag} needs ids that last, and '{min(runs)}' is BOP, which numbers each image.")
        if runs := {str(each["run"]) for each in export.provenance if each.get(SHOWS_KEY) == PHOTOS and "run" in each}:
            raise ArgumentError(
                f"{self.flag} needs ids that last, and '{min(runs)}' has photos, whose objects are numbered in each "
                "image. Export them as COCO or YOLO."
            )
        if any(map(mirrors_some_captures, applied_steps(export.provenance))):
            raise ArgumentError(
                f"{self.flag} needs videos, and a step mirrors only some frames of each, so its tracks would jump. "
                "Give the random step same_for = 'sequence'."
            )
        self.choose_image()
        self._detector = Detector(self.chooser, 1, [kinds.KEYPOINTS])
        self.seldom_read = self._detector.seldom_read
        self._occlusion = self.chooser.use_all(self.chooser.beside_image(kinds.OCCLUSION))
        self._extras = next((each for each in export.schema.of_kind(kinds.JSON) if each.name == EXTRAS), None)
        self.chooser.consulted.add(EXTRAS)
        self._numbers = FrameNumbers(export.keys)
        self._suffix = JPEG if self.options.jpeg else PNG
        self.facts["classes"] = self._detector.classes.to_json()
        if len(self._detector.classes.names) > 1:
            self.notes.append(
                "gt.txt gives every object the class 1, the only one that TrackEval scores. "
                "gt_classes.txt has the same lines with the objects' own classes."
            )

    def write(self, frame: Frame) -> _Details:
        run, sequence, sensor = (frame.key[name] for name in ("run", "sequence", "sensor"))
        name = self.names.of_sequence(run, sequence, sensor)
        self.add_image(frame, f"{frame.split}/{name}/img1/{_stem(self._numbers.of(frame.key))}", self._suffix)
        tracked, visibility = _tracked(frame, frame.detections(self._detector)), frame.visibility(self._occlusion)
        frame.instance_ids = [each.instance_id for each in tracked]
        objects = []
        for each in tracked:
            x, y, width, height = each.box
            box = ",".join(f"{value:.2f}".rstrip("0").rstrip(".") for value in (x + 1, y + 1, width, height))
            share = visibility.get(each.instance_id, {}).get("percent_visible")
            frame.losses["Objects with a visibility of -1, for lack of Unity's occlusion metric"] += share is None
            share = _UNKNOWN_VISIBILITY if share is None else round(share, 5)
            objects.append((f"{each.instance_id},{box},1", each.number, share))
        return _Details(name, frame.size, _timestamp(frame[self._extras]), objects)

    def new_names(self, records: Records) -> Mapping[str, str]:
        """Close the gaps that skipped captures have left, which an evaluation would take for frames without objects."""
        counts, names = Counter[str](), {}
        for (file, *_), _ in records():
            folder = file.rpartition("/")[0]
            counts[folder] += 1
            if (name := f"{folder}/{_stem(counts[folder])}{self._suffix}") != file:
                names[file] = name
        return names

    def conclude(self, captured: Captured) -> Iterable[File]:
        names: dict[str, list[str]] = defaultdict(list)
        for split, captures in _sequences(captured()):
            frames = [_Details(*each.details) for each in captures]
            _check_one_size(captures, frames)
            first, last = (self._numbers.of(captures[at].key) for at in (0, -1))
            self.losses[_JUMPS] += last - first >= len(captures)
            names[split].append(frames[0].sequence)
            folder = f"{split}/{frames[0].sequence}"
            objects = [(f"{at},{start}", *rest) for at, each in enumerate(frames, 1) for start, *rest in each.objects]
            yield f"{folder}/seqinfo.ini", [self._info(frames)]
            yield f"{folder}/gt/gt.txt", [lines(f"{start},{_TARGET},{share:g}" for start, _, share in objects)]
            yield f"{folder}/gt/gt_classes.txt", [lines(f"{start},{n},{share:g}" for start, n, share in objects)]
        for split, own in names.items():
            yield f"seqmaps/{split}.txt", [lines(["name", *own])]

    def _info(self, frames: Sequence[_Details]) -> bytes:
        (height, width), rate = frames[0].size, _frame_rate(frames)
        self.losses["Sequences with no frameRate in seqinfo.ini, for lack of timestamps"] += rate is None
        fields = {"name": frames[0].sequence, "imDir": "img1", "frameRate": rate, "seqLength": len(frames)}
        fields |= {"imWidth": width, "imHeight": height, "imExt": self._suffix}
        return lines(["[Sequence]", *(f"{name}={value}" for name, value in fields.items() if value is not None)])


def _stem(frame_number: int) -> str:
    return f"{frame_number:06}"


def _tracked(frame: Frame, found: Iterable[Detection]) -> list[Detection]:
    """Each object once, since a track has one box in a frame. Raises for one that has no id."""
    by_id: dict[int | None, Detection] = {}
    for each in found:
        if not is_track(each.instance_id):
            raise Unusable(object_fault(each.instance_id, each.label, "has no id that a track could have"))
        if (first := by_id.setdefault(each.instance_id, each)) is not each:
            if first.label == each.label:
                raise Unusable(object_fault(each.instance_id, each.label, "has several boxes, and a track has one"))
            frame.losses["Objects written with only the first of their labels"] += 1
    return list(by_id.values())


def _timestamp(extras: Any) -> float | None:
    seconds = extras.get("timestamp") if isinstance(extras, dict) else None
    return seconds if isinstance(seconds, int | float) and math.isfinite(seconds) else None


def _frame_rate(frames: Sequence[_Details]) -> int | None:
    """Frames a second, as an integer because trackers parse it as one. None if that is unknown."""
    times = itertools.pairwise(each.seconds for each in frames)
    # The median, which a missing frame does not change.
    intervals = [end - start for start, end in times if start is not None and end is not None and end > start]
    return max(round(1 / max(statistics.median_low(intervals), 1e-9)), 1) if intervals else None


def _sequences(captured: Iterable[Written]) -> Iterator[tuple[str, list[Written]]]:
    """Yield the split and the captures of each MOT sequence. The cameras of a sequence alternate by row."""
    for _, group in itertools.groupby(captured, lambda each: (each.key["run"], each.key["sequence"])):
        videos = defaultdict(list)
        for each in group:
            videos[each.split, each.key["sensor"]].append(each)
        yield from ((split, captures) for (split, _), captures in videos.items())


def _check_one_size(captures: Sequence[Written], frames: Sequence[_Details]) -> None:
    for capture, frame in zip(captures, frames, strict=True):
        if frame.size != frames[0].size:
            raise DataError(f"{capture}: a MOT sequence has one size, but this differs from its first. Add a 'resize'.")
