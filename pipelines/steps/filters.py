"""Steps that leave out objects or captures."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._enums import NamedEnum
from gtpipe.errors import PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.kinds import Kind
from gtpipe.pipelines.census import Census, census, required_listing
from gtpipe.pipelines.flow import Flow
from gtpipe.pipelines.host import GROUP, Group, Host, Selection
from gtpipe.pipelines.objects import (
    label_names,
    labelled_lists,
    listed_in,
    remove_objects,
    require_instances,
    with_labels,
)
from gtpipe.pipelines.records import Lists, owners_and_ids, vectors
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting, several


class Pixels(NamedEnum):
    KEEP = "keep"
    BACKGROUND = "background"
    IGNORE = "ignore"


def _of_classes(flow: Flow, key: str, typed: str | Sequence[str]) -> Host:
    lists = labelled_lists(flow) or flow.required(kinds.BOXES2D)
    known = (name for column in lists for name in column.labels.values())
    return with_labels(flow, lists, label_names(key, several(typed), known))


class FilterObjects(BuiltInStep, name="filter_objects"):
    """Remove the objects that fail any of the tests, from all lists at once.

    An object passes a test that cannot be made on it, such as that of distance if it has no 3D box. Its pixels
    are found through the instance mask, so in a capture that lacks one they stay.
    """

    classes: str | Sequence[str] | None = setting("Keep only these classes.", default=None)
    exclude: str | Sequence[str] = setting("Remove these classes.", default=())
    min_pixels: int | None = setting("The fewest pixels in the instance mask.", default=None, least=0)
    min_width: float = setting("The narrowest 2D box, in pixels.", default=0.0, least=0)
    min_height: float = setting("The lowest 2D box, in pixels.", default=0.0, least=0)
    min_visibility: float | None = setting("The least `percent_visible`, 0 to 1.", default=None, least=0, most=1)
    min_distance: float = setting("The nearest centre of a 3D box, in metres.", default=0.0, least=0)
    max_distance: float | None = setting("The farthest centre of a 3D box, in metres.", default=None, least=0)
    pixels: Pixels = setting("What their pixels become in both kinds of mask.", default=Pixels.BACKGROUND)
    ignore_value: int = setting("For pixels = 'ignore'.", default=-1, least=-(2**31), most=2**31 - 1)

    def apply(self, flow: Flow) -> None:
        failures = list(self._failures(flow))
        if not failures:
            raise PipelineError("Give a test, such as 'classes' or 'min_pixels'.")
        fill = {Pixels.KEEP: None, Pixels.BACKGROUND: 0, Pixels.IGNORE: self.ignore_value}[self.pixels]
        if fill is not None:
            require_instances(flow, self.name, "Set pixels = 'keep', or drop whole classes with 'remap_labels'.")
        remove_objects(flow, Host(lambda *keys: np.concatenate(keys), *failures), fill, self.name)

    def _failures(self, flow: Flow) -> Iterator[Host]:
        """The keys of the objects that fail each test."""

        def failing(kind: Kind, fails: Callable[[Lists], Array]) -> Iterator[Host]:
            for column in flow.required(kind):
                yield Host(lambda each: each.keys[fails(each)], Host(Lists.of, flow.records(column.name)))

        if self.classes is not None:
            yield Host(np.setdiff1d, listed_in(flow, labelled_lists(flow)), _of_classes(flow, "classes", self.classes))
        if self.exclude:
            yield _of_classes(flow, "exclude", self.exclude)
        for mask in flow.required(kinds.INSTANCE) if self.min_pixels is not None else ():
            paintable = with_labels(flow, labelled_lists(flow), mask.labels.values())
            yield Host(self._too_few_pixels, census(flow, mask, required_listing(flow, mask)), paintable)
        if self.min_width or self.min_height:
            yield from failing(kinds.BOXES2D, lambda b: (b["width"] < self.min_width) | (b["height"] < self.min_height))
        if (least := self.min_visibility) is not None:
            warps = (warp for column in flow.required(kinds.OCCLUSION) for warp in flow.entry(column.name).warps)
            if any(warp.traits.crops for warp in warps):
                raise PipelineError("Visibility is unknown after a crop. Move this step before it.")
            yield from failing(kinds.OCCLUSION, lambda objects: objects["percent_visible"] < least)
        if self.min_distance or self.max_distance is not None:
            yield from failing(kinds.BOXES3D, self._is_out_of_reach)

    def _too_few_pixels(self, found: Census, paintable: Array) -> Array:
        """An object of a class that the mask paints has no pixel if the mask does not list it."""
        if found.stats is None or not self.min_pixels:
            return paintable[:0]
        keys = found.objects.keys
        judged = np.union1d(keys, paintable[~found.objects.is_null[owners_and_ids(paintable)[0]]])
        return np.setdiff1d(judged, keys[found.stats[:, 0] >= self.min_pixels])

    def _is_out_of_reach(self, boxes: Lists) -> Array:
        distances = np.linalg.norm(vectors(boxes.items, "translation", 3), axis=1)
        farthest = math.inf if self.max_distance is None else self.max_distance
        return np.asarray((distances < self.min_distance) | (distances > farthest))


class FilterFrames(BuiltInStep, name="filter_frames"):
    """Keep only the captures that pass all the tests. The pictures of the others are never decoded.

    Given `classes` or `objects` and no bound, it asks for at least one object.
    """

    min_objects: int | None = setting("The fewest objects.", default=None, least=0)
    max_objects: int | None = setting("The most objects.", default=None, least=0)
    classes: str | Sequence[str] | None = setting("Count only the objects of these classes.", default=None)
    objects: str | None = setting("Count only the objects in this list.", default=None)
    sensors: str | Sequence[str] | None = setting("The cameras, by id.", default=None)
    has: str | Sequence[str] = setting("Columns that must not be null.", default=())

    def apply(self, flow: Flow) -> None:
        tests = []
        if any(key is not None for key in (self.min_objects, self.max_objects, self.classes, self.objects)):
            named = [flow.pick(self.objects, *kinds.OBJECT_LISTS, key="objects")] if self.objects else []
            objects = listed_in(flow, named or labelled_lists(flow) or flow.required(kinds.BOXES2D))
            if self.classes is not None:
                objects = Host(np.intersect1d, objects, _of_classes(flow, "classes", self.classes))
            tests.append(Host(self._has_objects, objects, GROUP))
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
        flow.selections.append(Host(_passing, GROUP, *tests))

    def _has_objects(self, keys: Array, group: Group) -> Array:
        counts = np.bincount(owners_and_ids(keys)[0], minlength=len(group.captures))
        fewest = self.max_objects is None if self.min_objects is None else self.min_objects
        return np.logical_and(counts >= fewest, counts <= (math.inf if self.max_objects is None else self.max_objects))


def _passing(group: Group, *tests: pa.Array | Array) -> Selection:
    passes = [np.broadcast_to(test, len(group.captures)) for test in tests]
    return Selection(np.flatnonzero(np.all(passes, axis=0)))
