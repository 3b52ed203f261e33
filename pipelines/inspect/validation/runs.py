"""What only a whole run can tell: a labeler that is blank throughout, and which classes a labeler covers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.findings import MOST_KEPT, Finding, Severity
from gtpipe.pipelines.inspect.validation.frame import LABELS, LISTS, Frame
from gtpipe.pipelines.inspect.validation.labels import covered_classes
from gtpipe.pipelines.inspect.validation.lists import Absence
from gtpipe.pipelines.inspect.validation.pixels import channels_last, is_uniform

_OF_OBJECTS = *kinds.IDS, *LISTS


def blank_columns(frame: Frame) -> dict[str, bool]:
    """For each labeler's column that has a value, whether that says nothing."""
    found = {}
    for column, value in frame.of_kind(*LABELS):
        frame.mark_checked("blank_labeler")
        if column.kind == kinds.KEYPOINTS:
            found[column.name] = not any(len(each.places) for each in frame.joints[column.name].values())
        elif column.is_tensor:
            # One object may fill a mask, and a crop may show just a wall. A whole render has more than one depth.
            is_render = frame.capture.source_capture and not frame.applied.is_processed and column.kind not in kinds.IDS
            may_be_blank = bool(is_render) or not value.flat[0] > 0
            found[column.name] = may_be_blank and is_uniform(channels_last(column, value))
        else:
            found[column.name] = not value
    return found


def classes_shown(frame: Frame) -> set[str]:
    names = {name for objects in frame.lists(*LISTS) for name in objects.names.values()}
    return names | {
        name for mask in frame.semantic_masks for id_ in mask.counts if (name := mask.column.labels.get(id_))
    }


@dataclass
class _Sensor:
    captures: Counter[str] = field(default_factory=Counter)
    """How many have each column."""
    filled: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)


class Run:
    """Gathers one run's captures. Its memory does not grow with their number."""

    def __init__(self, name: str, schema: Schema, applied: AppliedSteps) -> None:
        self.name, self._schema, self._applied = name, schema, applied
        self._sensors: dict[str, _Sensor] = defaultdict(_Sensor)
        self._listed: set[tuple[str, str]] = set()
        self._absences: dict[tuple[str, str, bool], list[Finding]] = defaultdict(list)
        self._absence_counts: Counter[tuple[str, str, bool]] = Counter()
        self._kept = 0

    def add(self, sensor: str, blank: dict[str, bool], shown: set[str], listed: set[tuple[str, str]]) -> None:
        own = self._sensors[sensor]
        own.captures.update(blank.keys())
        own.filled.update(name for name, is_blank in blank.items() if not is_blank)
        own.classes |= shown
        self._listed |= listed

    def add_absences(self, absences: Iterable[Absence]) -> None:
        for finding, label, is_declared in absences:
            sort = str(finding.column), label, is_declared
            self._absence_counts[sort] += 1
            # The first of each sort is kept in any case, so that no sort goes unreported.
            if self._kept < MOST_KEPT or sort not in self._absences:
                self._absences[sort].append(finding)
                self._kept += 1

    def missing_objects(self) -> Iterator[tuple[list[Finding], int]]:
        """The absences of classes that their labeler covers: those that were kept, and how many there are."""
        for sort, findings in self._absences.items():
            column, label, is_declared = sort
            if (column, label) in self._listed or (is_declared and not self._applied.is_merged):
                yield findings, self._absence_counts[sort]

    def blank_labelers(self) -> Iterator[Finding]:
        for name, sensor in self._sensors.items():
            masks = self._schema.of_kind(kinds.INSTANCE)
            lists_of_masks = {each.objects for each in masks if each.name in sensor.captures.keys() - sensor.filled}
            for column, count in sensor.captures.items():
                if column not in sensor.filled and column not in lists_of_masks:
                    severity, reason = self._judged(self._schema[column], sensor)
                    captures = f"all {count:,} captures" if count > 1 else "the only capture"
                    message = f"It is blank in {captures} of {self.name}, sensor '{name}'. {reason}"
                    yield Finding("blank_labeler", message, severity, column)

    def _judged(self, column: Column, sensor: _Sensor) -> tuple[Severity, str]:
        if self._applied.removes_objects and column.kind in _OF_OBJECTS:
            return "note", "A step may have removed all that it had."
        if not sensor.filled:
            is_alone = not any(each.filled for each in self._sensors.values())
            is_sure = is_alone and sensor.captures[column.name] > 1 and not self._applied.is_processed
            return "error" if is_sure else "note", "No other labeler of that sensor saw anything."
        if column.kind not in _OF_OBJECTS:
            return "error", "Other labelers of that sensor saw something."
        # Most objects have no joints, and the table of keypoints is borrowed from other labelers.
        classes = set() if column.kind == kinds.KEYPOINTS else covered_classes(column)
        if covered := sorted(sensor.classes & classes):
            return "error", f"Other labelers saw '{covered[0]}', which is one of its classes."
        saw_objects = any(self._schema[name].kind in _OF_OBJECTS for name in sensor.filled)
        if column.kind == kinds.KEYPOINTS or (saw_objects and classes) or sensor.captures[column.name] == 1:
            return "note", "No other labeler saw an object that it is known to cover."
        return "error", "Check its label table, and the labels of the scene's objects."
