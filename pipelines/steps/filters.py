"""Steps that leave out objects or captures, and the tests that they apply."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, PipelineError, suggest
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.keys import difference, first_places, intersection, owners_and_ids, union
from gtpipe.perception.labels.objects import VISIBLE, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting, several
from gtpipe.pipelines.trace import GROUP, Flow, Group, Host
from gtpipe.pipelines.trace.host import Selection
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, Relatives, TracedMask, relatives_of
from gtpipe.pipelines.transforms.objects import (
    clear_classes,
    clear_inside_boxes,
    listed_in,
    remove_objects,
    require_instances,
    with_labels,
)
from gtpipe.pipelines.transforms.views import LABELLED, ObjectGroup, View, object_groups

_Pixels = Literal["keep", "background", "ignore"]
_SINGLE_OBJECTS = [kind for kind in LABELLED if kind != kinds.CROWDS]
_CHOOSE = "Or set unknown = 'keep' or 'drop' for the objects that cannot be tested."


class Verdict(NamedTuple):
    """The result of a test, as keys of objects. One that neither `passed` nor `failed` could not be tested."""

    passed: Array
    failed: Array
    has_nulls: bool = False
    """Some object has a record of the right kind, but no value in it."""


def _labelled_lists(flow: Flow) -> list[Column]:
    return flow.usable(flow.of_kind(*LABELLED)) or flow.required(kinds.BOXES2D)


def class_names(flow: Flow, name: str, typed: str | Sequence[str]) -> list[str]:
    """The classes that the setting `name` means. Raises for one that no list of objects has."""
    known, found = sorted({label for column in _labelled_lists(flow) for label in column.labels.values()}), []
    for label in several(typed):
        if (match := match_name(label, known)) is None:
            raise PipelineError(f"'{name}' has '{label}', but there is no such label. {suggest(label, known)}")
        found.append(match)
    return found


class FilterObjects(BuiltInStep, name="filter_objects"):
    """Remove objects by class, size, visibility or distance, from all lists and masks at once.

    An object goes if it fails any test. A capture that lacks what a test needs, such as occlusion after a crop, is an
    error unless `unknown` is set. A single object that a list lacks, such as one with no 3D box, is kept unless
    `unknown` is 'drop'. A note counts the objects that could not be tested. Each camera's objects are tested apart.

    An object's pixels are found through the instance mask. Without one, the semantic mask loses all pixels of a removed
    class. For the other tests, set `unknown`: it then loses the pixels of the object's class inside its 2D box, unless
    a box that stays covers them.
    """

    classes: str | Sequence[str] | None = setting("Keep only these classes.", default=None)
    exclude: str | Sequence[str] = setting("Remove these classes.", default=())
    min_pixels: int | None = setting(
        "Remove objects with fewer visible pixels, children included. Without a mask, it goes by the box's area.",
        default=None,
        least=0,
    )
    min_width: float = setting("Remove objects whose 2D box is narrower, in pixels.", default=0.0, least=0)
    min_height: float = setting("Remove objects whose 2D box is lower, in pixels.", default=0.0, least=0)
    min_visibility: float | None = setting(
        "Remove objects of which a smaller share, 0 to 1, is visible.", default=None, least=0, most=1
    )
    min_distance: float = setting("Remove objects whose 3D centre is nearer, in metres.", default=0.0, least=0)
    max_distance: float | None = setting("Remove objects whose 3D centre is farther, in metres.", default=None, least=0)
    unknown: Literal["keep", "drop"] | None = setting("What becomes of an object that cannot be tested.", default=None)
    pixels: _Pixels = setting("What the pixels of removed objects become in the masks.", default="background")
    ignore_value: int = setting(
        "The id that they get with pixels = 'ignore'.", default=-1, least=-(2**31), most=2**31 - 1
    )

    def __post_init__(self) -> None:
        if self.classes is None and not self.exclude and not self._tests_objects():
            raise PipelineError("Give a test, such as 'classes' or 'min_pixels'.")

    def for_classes(self) -> "FilterObjects | None":
        tests_classes = self.classes is not None or self.exclude
        return FilterObjects(classes=self.classes, exclude=self.exclude) if tests_classes else None

    def _tests_objects(self) -> bool:
        """Whether it has a test that can tell two objects of one class apart."""
        optional = self.min_pixels, self.min_visibility, self.max_distance
        return any((self.min_width, self.min_height, self.min_distance)) or any(each is not None for each in optional)

    def _removed_classes(self, flow: Flow) -> set[str]:
        listed = own_classes(*_labelled_lists(flow))
        kept = listed if self.classes is None else class_names(flow, "classes", self.classes)
        return listed.difference(kept).union(class_names(flow, "exclude", self.exclude))

    def apply(self, flow: Flow) -> None:
        fill = {"keep": None, "background": 0, "ignore": self.ignore_value}[self.pixels]
        masks: Sequence[Column | None] = flow.of_kind(kinds.INSTANCE) or [None]
        groups = object_groups(flow) or [ObjectGroup(View([], None), [], mask) for mask in masks]
        # What the user did not open need not be testable, unless it is all there is.
        groups = [each for each in groups if not flow.state.unselected.issuperset(_names(each))] or groups
        # All are tested before any is changed, since one group may go by another's lists.
        for group, gone in [(group, self._failures(flow, group)) for group in groups]:
            if fill is not None and (self.classes is not None or self.exclude):
                clear_classes(flow, group, self._removed_classes(flow), fill)
            if fill is not None and self._tests_objects() and self.unknown is None:
                require_instances(flow, group, "Set pixels = 'keep', or drop whole classes with 'remap_labels'.")
            elif fill is not None and self._tests_objects():
                clear_inside_boxes(flow, group, gone, fill)
            remove_objects(flow, group, gone, fill)

    def _failures(self, flow: Flow, group: ObjectGroup) -> Host:
        """The keys of the objects to remove."""
        if group.doubt:
            raise PipelineError(group.doubt)
        lists = group.usable(flow, *LABELLED)
        everyone, failures = listed_in(flow, lists), []
        if self.classes is not None:
            wanted = with_labels(flow, lists, class_names(flow, "classes", self.classes))
            failures.append(Host(difference, everyone, wanted))
        if self.exclude:
            failures.append(with_labels(flow, lists, class_names(flow, "exclude", self.exclude)))
        verdicts = [Host(self._checked, each, name=name) for name, each in self._tests(flow, group)]
        failed = Host(union, *failures, *(Host(lambda verdict: verdict.failed, each) for each in verdicts))
        if not verdicts:
            return failed
        untested = Host(_untested, everyone, failed, *verdicts)
        fate = "dropped" if self.unknown == "drop" else "kept"
        note = f"Objects that step {flow.step_number} ({self.name}) could not test, and {fate}"
        flow.count(note, Host(len, untested))
        return Host(union, failed, untested) if self.unknown == "drop" else failed

    def _tests(self, flow: Flow, group: ObjectGroup) -> Iterator[tuple[str, Host]]:
        """Each test's setting and its Verdict."""

        def lists(kind: kinds.Kind) -> list[Column]:
            if not (columns := _evidence(flow, group, kind)):
                self._refuse_unknown(flow, kind)
            return columns

        if self.min_pixels:
            verdict, is_counted = _by_pixels(flow, group, self.min_pixels)
            if not is_counted:
                self._refuse_unknown(flow, kinds.INSTANCE)
            yield "min_pixels", verdict
        if self.min_width or self.min_height:
            yield "min_width", _by_margin(flow, lists(kinds.BOXES2D), self._size_margin)
        if (least := self.min_visibility) is not None:
            columns = lists(kinds.OCCLUSION)
            crops = [warp for column in columns for warp in WarpChain.of(flow, column.name).crops]
            if self.unknown is None and not all(warp.is_idle for warp in crops):
                raise PipelineError(f"Visibility is unknown after a crop. Move this step before it. {_CHOOSE}")
            yield "min_visibility", _by_margin(flow, columns, lambda objects: objects["percent_visible"] - least)
        if self.min_distance or self.max_distance is not None:
            name = "min_distance" if self.min_distance else "max_distance"
            yield name, _by_margin(flow, lists(kinds.BOXES3D), self._distance_margin)

    def _refuse_unknown(self, flow: Flow, kind: kinds.Kind) -> None:
        if self.unknown is None:
            try:
                flow.required(kind)
            except PipelineError as error:
                raise PipelineError(f"{error} {_CHOOSE}") from None
            raise PipelineError(f"It needs {kind}, which the capture lacks. Leave such captures out. {_CHOOSE}")

    def _checked(self, verdict: Verdict, name: str) -> Verdict:
        if verdict.has_nulls and self.unknown is None:
            raise DataError(
                f"What '{name}' of {self.name} tests is null for its objects, as after a saved crop. "
                f"Filter the source instead. {_CHOOSE}"
            )
        return verdict

    def _size_margin(self, boxes: Objects) -> Array:
        return np.asarray(np.minimum(boxes["width"] - self.min_width, boxes["height"] - self.min_height))

    def _distance_margin(self, boxes: Objects) -> Array:
        distances = np.linalg.norm(boxes.vectors("translation", 3), axis=1)
        farthest = math.inf if self.max_distance is None else self.max_distance
        return np.asarray(np.minimum(distances - self.min_distance, farthest - distances))


def _names(group: ObjectGroup) -> list[str]:
    return [column.name for column in (*group.lists, group.mask) if column]


def _untested(everyone: Array, failed: Array, *verdicts: Verdict) -> Array:
    """The objects that failed no test, but did not pass all."""
    passed = functools.reduce(intersection, (each.passed for each in verdicts))
    return difference(everyone, failed, passed)


class FilterFrames(BuiltInStep, name="filter_frames"):
    """Keep only the captures that pass all the tests. The images of the others are never decoded.

    With `classes` or `objects` and no bound, it asks for at least one object. A capture whose lists are all null has an
    unknown number of objects, and passes no bound.
    """

    min_objects: int | None = setting("Keep captures with at least this many objects.", default=None, least=0)
    max_objects: int | None = setting("Keep captures with at most this many objects.", default=None, least=0)
    classes: str | Sequence[str] | None = setting("Count only the objects of these classes.", default=None)
    objects: str | None = setting("Count only the objects in this list.", default=None)
    sensors: str | Sequence[str] | None = setting("Keep the captures of these cameras, by id.", default=None)
    has: str | Sequence[str] = setting("Keep captures in which these columns are not null.", default=())

    def apply(self, flow: Flow) -> None:
        tests = []
        if any(value is not None for value in (self.min_objects, self.max_objects, self.classes, self.objects)):
            named = [flow.pick(self.objects, *kinds.OBJECT_LISTS, setting="objects")] if self.objects else []
            lists = named or [column for column in _labelled_lists(flow) if column.kind in _SINGLE_OBJECTS]
            objects = listed_in(flow, lists)
            if self.classes is not None:
                wanted = with_labels(flow, _labelled_lists(flow), class_names(flow, "classes", self.classes))
                objects = Host(intersection, objects, wanted)
            tests.append(Host(self._has_objects, objects, GROUP))
            tests.append(Host(_has_any_list, *(WarpChain.of(flow, column.name).objects for column in lists)))
        if self.sensors is not None:
            wanted = pc.utf8_lower(pa.array([name.strip() for name in several(self.sensors)], pa.string()))
            tests.append(Host(lambda sensors: pc.is_in(pc.utf8_lower(sensors), wanted), flow.records("sensor")))
        for column in map(flow.column, several(self.has)):
            if column.is_tensor:
                tests.append(Host(functools.partial(np.logical_not, flow.lacks(column.name))))
            else:
                tests.append(Host(pc.is_valid, flow.records(column.name)))
        if not tests:
            raise PipelineError("Give a test, such as min_objects = 1.")
        flow.select_rows(Host(_passing, GROUP, *tests))

    def _has_objects(self, keys: Array, group: Group) -> Array:
        counts = np.bincount(owners_and_ids(keys)[0], minlength=len(group.captures))
        fewest = self.min_objects
        if fewest is None:
            fewest = 1 if self.max_objects is None else 0
        return np.logical_and(counts >= fewest, counts <= (math.inf if self.max_objects is None else self.max_objects))


def _has_any_list(*columns: Objects) -> Array:
    return np.asarray(~np.all([each.is_null for each in columns], axis=0))


def _passing(group: Group, *tests: pa.Array | Array) -> Selection:
    passes = [np.broadcast_to(test, len(group.captures)) for test in tests]
    return Selection(np.flatnonzero(np.all(passes, axis=0)))


def _evidence(flow: Flow, group: ObjectGroup, kind: kinds.Kind) -> list[Column]:
    """The lists of a kind that these captures have for a group's objects. One camera's masks paint the same ids."""
    others = [each for each in object_groups(flow) if each.view == group.view and group.view.camera]
    own = [column for column in group.lists if column.kind == kind]
    columns = own or [column for each in others for column in each.lists if column.kind == kind]
    return [flow.column(column.name) for column in flow.preferred(columns) if not flow.lacks(column.name)]


def _by_margin(flow: Flow, columns: Sequence[Column], margin: Callable[[Objects], Array]) -> Host:
    """Trace a test that an object fails if `margin` is negative for any of its records. NaN means no value."""

    def verdict(*lists: Objects) -> Verdict:
        keys = union(*(each.keys for each in lists))
        margins = np.concatenate([np.empty(0), *map(margin, lists)])
        passed, failed = keys.compress(margins >= 0), keys.compress(margins < 0)
        return Verdict(passed, failed, len(passed) + len(failed) < len(keys))

    return Host(verdict, *(flow.objects(column.name) for column in columns))


def _by_pixels(flow: Flow, group: ObjectGroup, least: int) -> tuple[Host, bool]:
    """The test of an object's pixel count, and whether these captures count pixels at all.

    Where nothing counts them, a box with a smaller area than the limit still fails.
    """
    boxes = _evidence(flow, group, kinds.BOXES2D)
    areas = _by_margin(flow, boxes, lambda each: each["width"] * each["height"] - least)
    mask = group.mask and flow.column(group.mask.name)
    if mask and not flow.lacks(mask.name):
        counts = [_on_mask(TracedMask(flow, mask), group, areas, least)]
    else:
        lists = (flow.objects(column.name) for column in _evidence(flow, group, kinds.INSTANCES))
        counts = [Host(_as_listed, relatives_of(flow, mask), each, least=least) for each in lists]
    return Host(_unless_too_small, areas, *counts), bool(counts)


def _unless_too_small(areas: Verdict, *counts: Verdict) -> Verdict:
    passed, failed = union(*(each.passed for each in counts)), union(*(each.failed for each in (areas, *counts)))
    return Verdict(passed, difference(failed, passed), any(each.has_nulls for each in counts))


def _on_mask(mask: TracedMask, group: ObjectGroup, areas: Host, least: int) -> Host:
    """Test pixel counts on the mask. An object whose box is loose can pass, but not fail."""
    flow = mask.flow
    boxes: Sequence[Column | None] = group.usable(flow, kinds.BOXES2D) or [None]
    paintable = with_labels(flow, group.usable(flow, *_SINGLE_OBJECTS), mask.column.labels.values())
    joints = (WarpChain.of(flow, column.name).objects for column in group.usable(flow, kinds.KEYPOINTS))
    is_listed = Host(lambda *lists: ~np.any([each.is_null for each in lists], axis=0), *map(mask.listed, boxes))
    unseen = Host(_unseen, paintable, areas, is_listed, *joints)

    def verdict(unseen: Array, scale: Array, *found: MaskStatistics) -> Verdict:
        passed, measured, loose = [], [], []
        for exact, at_least in zip(found[::2], found[1::2], strict=True):
            passed.append(at_least.objects.keys.compress(at_least.counts * scale.prod() >= least))
            measured.append(exact.objects.keys)
            if exact is not at_least:
                loose.append(difference(at_least.objects.keys, exact.objects.keys))
        return Verdict(union(*passed), difference(union(*measured, unseen), *passed, *loose))

    measured = [mask.measure(column, with_loose) for column in boxes for with_loose in (False, True)]
    return Host(verdict, unseen, flow.pixel_size(mask.column), *measured)


def _unseen(paintable: Array, areas: Verdict, is_listed: Array, *keypoints: Objects) -> Array:
    """Those objects of the mask's classes that have no pixel unless it lists them: no box or joint shows them."""
    keys = difference(paintable, areas.passed)
    keys = keys[is_listed[owners_and_ids(keys)[0]]]
    for objects in keypoints:
        points = objects.inner("points")
        keys = difference(keys, objects.keys[points.owners[points["state"] == VISIBLE]])
    return keys


def _as_listed(relatives: Relatives, objects: Objects, least: int) -> Verdict:
    """Test the source's own pixel counts. A parent fails only if all its descendants are counted."""
    parents, children = relatives
    own = objects["visible_pixels"].astype(float)
    at = first_places(objects.keys, parents)
    at, added = at[at >= 0], np.append(own, np.nan)[objects.find(children[at >= 0])]
    totals = own + np.bincount(at, np.nan_to_num(added), len(own))
    is_whole = np.bincount(at, np.isnan(added), len(own)) == 0
    return Verdict(objects.keys[totals >= least], objects.keys[is_whole & (totals < least)], bool(np.isnan(own).any()))
