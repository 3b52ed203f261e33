"""The checks that need a whole run: objects that a labeler lacks, and a labeler that is blank throughout."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gtpipe.perception.labels.classes import covered_classes
from gtpipe.perception.model import kinds
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.checks.lists import LABELLED
from gtpipe.pipelines.inspect.validation.checks.masks import FEWEST_DIFFERENT, distinct_classes
from gtpipe.pipelines.inspect.validation.findings import CHECKED, MOST_KEPT, Finding, Problem, Severity
from gtpipe.pipelines.inspect.validation.frame import LABELS, LISTS, Frame
from gtpipe.pipelines.inspect.validation.labels import ObjectList, channels_last, is_uniform

_OF_OBJECTS = *kinds.IDS, *LISTS

_Absence = tuple[Problem, str]
"""An object that a list lacks, and its class. That is a fault only if the labeler covers the class."""


def _absences(frame: Frame) -> Iterator[_Absence | None]:
    """The objects that one list shows and another lacks."""
    visible = {each: _visible(frame, each) for each in frame.lists(*LABELLED)}
    for objects in frame.lists(*LISTS):
        shown: dict[int, tuple[str, str]] = {}
        for other in frame.partners(objects, *LABELLED):
            yield CHECKED
            for id_ in visible[other]:
                if id_ not in shown or shown[id_][0] not in objects.classes:
                    shown[id_] = other.names[id_], other.column.name
        for id_, (label, shown_in) in shown.items():
            if id_ not in objects.places and not _is_excused(frame, objects, id_):
                message = f"It lacks this '{label}', which '{shown_in}' shows."
                yield Problem(message, objects.column, id_), label


def _visible(frame: Frame, objects: ObjectList) -> list[int]:
    """Those of a list's objects that have a class and should have pixels."""
    kind, masks = objects.column.kind, frame.masks_of(objects.column)
    # Unity lists only what has pixels. A step or a user may list objects that cannot be seen.
    if kind == kinds.BOXES3D and not (frame.is_as_rendered or masks):
        return []
    ids = [id_ for id_ in objects.names if not frame.is_wrong(id_, objects)]
    if kind == kinds.KEYPOINTS:
        ids = [id_ for id_ in ids if objects.joints[id_].is_visible.any()]
    for mask in masks:
        # A colour that is not listed may be any object.
        if not frame.is_as_rendered or mask.regions.ids[0] < IGNORED or kind == kinds.INSTANCES:
            ids = [id_ for id_ in ids if id_ in mask.counts and not frame.is_wrong(id_, mask)]
    return ids


def _is_excused(frame: Frame, objects: ObjectList, id_: int) -> bool:
    """Whether a list may lack this object although its labeler covers the class."""
    return (
        (objects.column.kind == kinds.KEYPOINTS and bool(objects.ids))  # all its joints may be hidden
        or (objects.column.kind in (kinds.INSTANCES, kinds.KEYPOINTS) and frame.is_drawn)
        or (objects.column.kind == kinds.INSTANCES and frame.applied.is_processed)
        or frame.is_wrong(id_, *frame.masks_of(objects.column))
        or any(id_ in frame.children(parent) for parent in frame.capture.descendants.keys() & objects.places.keys())
    )


def _uncounted(frame: Frame) -> Iterator[_Absence | None]:
    """The classes in Unity's object count that have no 2D box, where no list says which objects it counted."""
    if frame.lists(kinds.INSTANCES) or frame.applied.is_processed or frame.capture.descendants:
        return
    for boxes in frame.lists(kinds.BOXES2D):
        for each in frame.capture.metric_values:
            label, count = each.get("labelName"), each.get("count")
            if type(label) is str and type(count) is int and "labelId" in each:
                yield CHECKED
                if count and label in boxes.classes and label not in boxes.names.values():
                    message = f"It has no '{label}', but the object count has {count:,}."
                    yield Problem(message, boxes.column), label


def _unboxed_classes(frame: Frame) -> Iterator[_Absence | None]:
    """The classes that a semantic mask shows, and of which a list of boxes has no object."""
    if frame.instance_masks or frame.applied.removes_objects or not frame.is_one_view:
        return
    for mask in frame.semantic_masks:
        classes = distinct_classes(frame, mask)
        shown = {name for id_, name in classes.items() if mask.counts.get(id_, 0) >= FEWEST_DIFFERENT}
        for boxes in frame.lists(kinds.BOXES2D, kinds.BOXES3D):
            yield CHECKED
            listed = set(boxes.names.values())
            # A box with a name that the mask does not know may be of any class.
            if listed <= covered_classes(mask.column):
                for label in sorted(shown - listed):
                    message = f"It has no '{label}', which '{mask.column.name}' shows."
                    yield Problem(message, boxes.column), label


def _blank_columns(frame: Frame) -> Iterator[tuple[str, bool]]:
    """For each labeler's column that has a value: its name, and whether that value says nothing."""
    for column, values in frame.of_kind(*LABELS):
        if column.is_tensor:
            # One object may fill a mask, and a crop may show just a wall. A whole render has more than one depth.
            may_be_blank = (frame.is_as_rendered and column.kind not in kinds.IDS) or not values.flat[0] > 0
            yield column.name, may_be_blank and is_uniform(channels_last(column, values))
    for objects in frame.lists(*LISTS):
        has_joints = objects.column.kind == kinds.KEYPOINTS
        is_filled = any(len(each.places) for each in objects.joints.values()) if has_joints else objects.ids
        yield objects.column.name, not is_filled


class FrameFacts(NamedTuple):
    """What a `RunSummary` needs of a frame. It holds no image."""

    is_blank: list[tuple[str, bool]]
    classes: set[str]
    listed: dict[str, set[str]]
    """The classes that each list has an object of."""
    absences: list[tuple[tuple[str, str], Finding]]
    """Each with its list and its class."""


def facts_of(frame: Frame) -> FrameFacts:
    """Gather a frame's facts, and note in its capture which checks they allow."""
    capture, facts = frame.capture, FrameFacts(list(_blank_columns(frame)), set(), {}, [])
    if facts.is_blank:
        capture.checked.add("blank_labeler")
    for mask in frame.semantic_masks:
        facts.classes.update(filter(None, map(mask.column.labels.get, mask.counts)))
    for objects in frame.lists(*LISTS):
        facts.classes.update(objects.names.values())
        namings = objects, *frame.partners(objects, *LABELLED)
        facts.listed[objects.column.name] = {
            label for naming in namings for id_, label in naming.names.items() if id_ in objects.places
        }
    if absences := [*_absences(frame), *_uncounted(frame), *_unboxed_classes(frame)]:
        capture.checked.add("missing_object")
    for problem, label in filter(None, absences):
        finding = problem.as_finding("missing_object", capture.key, capture.row)
        facts.absences.append(((problem.column.name, label), finding))
    return facts


@dataclass
class _Sensor:
    captures: Counter[str] = field(default_factory=Counter)
    """How many have each column."""
    filled: set[str] = field(default_factory=set)
    """The columns that are not blank in all of them."""
    classes: set[str] = field(default_factory=set)


class RunSummary:
    """Gathers one run's frames, in memory that does not grow with their number."""

    def __init__(self, name: str, schema: Schema, applied: AppliedSteps) -> None:
        self._name, self._schema, self._applied = name, schema, applied
        self._sensors: dict[str, _Sensor] = defaultdict(_Sensor)
        self._listed: dict[str, set[str]] = defaultdict(set)
        """The classes that each list has had an object of."""
        self._absences: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        self._absence_counts: Counter[tuple[str, str]] = Counter()
        self._kept = 0

    def add(self, sensor_name: str, facts: FrameFacts) -> None:
        sensor = self._sensors[sensor_name]
        for name, is_blank in facts.is_blank:
            sensor.captures[name] += 1
            if not is_blank:
                sensor.filled.add(name)
        sensor.classes |= facts.classes
        for name, labels in facts.listed.items():
            self._listed[name] |= labels
        for group, finding in facts.absences:
            self._absence_counts[group] += 1
            # The first of each group is kept in any case, so that none goes unreported.
            if self._kept < MOST_KEPT or group not in self._absences:
                self._absences[group].append(finding)
                self._kept += 1

    def missing_objects(self) -> Iterator[tuple[list[Finding], int]]:
        """For each list and class that its labeler covers: the absences that were kept, and how many there are."""
        for (name, label), findings in self._absences.items():
            column = self._schema[name]
            # Not every model has joints, and before Perception 1.0 one with a skeleton has no 3D box.
            is_declared = column.kind in (kinds.BOXES2D, kinds.INSTANCES) and label in covered_classes(column)
            if label in self._listed[name] or (is_declared and not self._applied.is_merged):
                yield findings, self._absence_counts[name, label]

    def blank_labelers(self) -> Iterator[Finding]:
        """Find the columns that are blank in all captures of a sensor. A blank mask stands for its list too."""
        for name, sensor in self._sensors.items():
            blank = [self._schema[column] for column in sensor.captures if column not in sensor.filled]
            lists_of_masks = {column.objects for column in blank if column.kind == kinds.INSTANCE}
            for column in (each for each in blank if each.name not in lists_of_masks):
                severity, reason = self._judged(column, sensor)
                count = sensor.captures[column.name]
                captures = f"all {count:,} captures" if count > 1 else "the only capture"
                message = f"It is blank in {captures} of {self._name}, sensor '{name}'. {reason}"
                yield Finding("blank_labeler", message, severity, column.name)

    def _judged(self, column: Column, sensor: _Sensor) -> tuple[Severity, str]:
        """Decide whether a blank column is a fault, and say why."""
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
