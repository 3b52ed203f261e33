"""Steps that cut a part out of the frame."""

from typing import ClassVar

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.keys import difference, distinct, is_among, object_keys, owners_and_ids
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import MAX_SIDE, Span, between, setting, several, span
from gtpipe.pipelines.steps.geometric import ANTIALIAS_HELP, Padding, Sized, rounded
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.trace import Entry, Flow, Host
from gtpipe.pipelines.trace.host import OBJECT, Selection, SourceColumn
from gtpipe.pipelines.transforms.geometry.warp import Traits, matrices, scalings
from gtpipe.pipelines.transforms.mask_statistics import Relatives, relatives_of
from gtpipe.pipelines.transforms.objects import listed_in, remove_objects, require_instances
from gtpipe.pipelines.transforms.views import object_groups, views

# As in torchvision, so that the same settings give the same spread of windows.
_TRIES = 10
_WINDOW_DRAWS = 3


class Cut(Sized):
    """A crop that keeps the pixels as they are, and must lie inside the frame."""

    def traits(self) -> Traits:
        return Traits(whole_pixels=True, crops=True)

    def _cut(self, corners: Array, old: Array) -> Array:
        is_outside = ((corners < 0) | (corners + self.size(old) > old)).any(axis=1)
        if is_outside.any():
            width, height = old[is_outside][0]
            raise DataError(
                f"The crop of {self.width}x{self.height} reaches outside the frame of {width:.0f}x{height:.0f}. "
                "Crop less, or add a 'pad' or 'resize' step before it."
            )
        return matrices(np.eye(2), -corners)


class Crop(Cut, name="crop"):
    """Cut out a fixed rectangle.

    After any crop, objects that are no longer in the image leave every list, and 2D boxes are tight on the instance
    mask if there is one.
    """

    x: int = setting("The left edge, in pixels.", default=0, least=0, most=MAX_SIDE)
    y: int = setting("The top edge, in pixels.", default=0, least=0, most=MAX_SIDE)

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return self._cut(np.array([[self.x, self.y]]), old)


class CenterCrop(Cut, name="center_crop"):
    """Cut out a rectangle from the centre."""

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return self._cut(np.where(new > old, -1, np.round((old - new) / 2)), old)


class RandomCrop(Cut, RandomStep, name="random_crop"):
    """Augmentation: cut out a rectangle of one size at a random place.

    A capture that `probability` passes over is cut at its centre.
    """

    draw_count: ClassVar[int] = 2

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return self._cut(np.where(new > old, -1, np.floor(draws * (old - new + 1))), old)


class RandomResizedCrop(Sized, RandomStep, name="random_resized_crop"):
    """Augmentation: cut out a window of random area, aspect ratio and place, and resize it to one size.

    It draws its windows as torchvision's `RandomResizedCrop` does. A capture that `probability` passes over is resized
    whole.
    """

    area: Span = setting(
        "The window's share of the image, as [lowest, highest].", default=(0.08, 1.0), least=1e-6, most=1
    )
    ratio: Span = setting(
        "Its width over its height, as [lowest, highest].", default=(0.75, 1.3333), least=0.01, most=100
    )
    antialias: bool = setting(ANTIALIAS_HELP, default=False)
    draw_count: ClassVar[int] = 2 + 2 * _TRIES

    def traits(self) -> Traits:
        return Traits(crops=True, antialias=self.antialias)

    def may_move(self, old: Array) -> bool:
        return span(self.area)[0] < 1 or super().may_move(old)

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        narrowest, widest = span(self.ratio)
        areas = between(span(self.area), draws[:, 2::2]) * old.prod(axis=1, keepdims=True)
        ratios = narrowest * (widest / narrowest) ** draws[:, 3::2]
        tries = rounded(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)))
        largest = np.minimum(old, rounded(old[:, ::-1] * [widest, 1 / narrowest]))
        tries = np.concatenate([tries, largest[:, None]], axis=1)
        windows = tries[np.arange(len(old)), (tries <= old[:, None]).all(axis=2).argmax(axis=1)]
        return scalings(new / windows, -np.floor(draws[:, :2] * (old - windows + 1)) * new / windows)

    def plain_mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return scalings(new / old)


class CropObjects(Sized, Padding, RandomStep, name="crop_objects"):
    """Make one row for each object: a crop around its 2D box, resized to one size.

    Use it for classifiers, top-down keypoints and 6D poses. The new column `object` holds the instance id, and is a
    part of the row's key. A capture with no box gives no row. A window that reaches outside the image is padded.
    With `jitter` or `scale` it stays `inside`, so that the scene fills it. An object that `probability` passes over
    gets the window that it has without those two.
    """

    input: str | None = setting("The boxes. By default, the only column of them.", default=None)
    margin: float = setting("Room on each side, as a share of the box's size.", default=0.1, least=0, most=100)
    jitter: float = setting(
        "Shift each window at random, by up to this share of the box's width and height.", default=0.0, least=0, most=10
    )
    scale: Span = setting(
        "A factor for the window's sides, or [lowest, highest] for a random one. Above 1, it shows more of the scene.",
        default=1.0,
        least=0.01,
        most=100,
    )
    inside: bool | None = setting(
        "Slide the window back into the image, and let `scale` enlarge it only as far as it fits. "
        "By default, true if `jitter` or `scale` is set.",
        default=None,
    )
    stretch: bool = setting("Stretch the box to the new size, instead of widening the window.", default=False)
    alone: bool = setting("Remove all but the object and its descendants from the lists and masks.", default=False)
    antialias: bool = setting(ANTIALIAS_HELP, default=False)
    draw_count: ClassVar[int] = len(BOX_FIELDS) + _WINDOW_DRAWS

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True, antialias=self.antialias)

    def may_move(self, old: Array) -> bool:
        return True

    def keeps_size(self, flow: Flow) -> bool:
        return False

    def choices(self, flow: Flow) -> Host:
        if OBJECT in flow.entries:
            raise PipelineError(f"There is a column '{OBJECT}' already. Objects can be cropped only once.")
        column = flow.pick(self.input, kinds.BOXES2D)
        boxes, groups = Host(_with_area, flow.objects(column.name)), object_groups(flow)
        group = next(each for each in groups if column in each.lists)
        flow.select_rows(Host(_row_for_each, boxes))
        flow.put(Entry(Column(OBJECT, kinds.NUMBER_KEY), SourceColumn(OBJECT)))
        own = Host(lambda ids: object_keys(np.arange(len(ids)), ids.to_numpy()), flow.records(OBJECT))
        if group.doubt:
            raise PipelineError(group.doubt)
        left = {flow.column(name).name for name in several(self.leave)}
        for name in {name for view in views(flow) if view != group.view for name in view.names} - left:
            fault = f"cuts out the boxes of '{column.name}', and '{name}' is not known to be of their camera."
            flow.invalidate(name, f"{fault} Leave it out with 'keep'.")
        if self.alone:
            require_instances(flow, group, "Leave it out with 'keep', or do not set 'alone'.")
            family = Host(_with_descendants, own, relatives_of(flow, group.mask))
            for each in (each for each in groups if each.view == group.view):
                remove_objects(flow, each, Host(difference, listed_in(flow, flow.usable(each.lists)), family), 0)
        windows = Host(_own_boxes, boxes, own)
        # Each object has draws of its own, since it is a row by now.
        return Host(np.append, windows, flow.draws(_WINDOW_DRAWS), axis=1) if self._is_random() else windows

    def _is_random(self) -> bool:
        return self.jitter > 0 or len(set(span(self.scale))) > 1

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        inside = (self.jitter > 0 or span(self.scale) != (1, 1)) if self.inside is None else self.inside
        if not self._is_random():
            return self._around(draws, old, new, inside, factors=span(self.scale)[0])
        shifts, factors = between(span(self.jitter, 0), draws[:, 4:6]), between(span(self.scale), draws[:, 6:])
        return self._around(draws, old, new, inside, shifts, factors)

    def plain_mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return self._around(draws, old, new, bool(self.inside))

    def _around(
        self, boxes: Array, old: Array, new: Array, inside: bool, shifts: Array | float = 0, factors: Array | float = 1
    ) -> Array:
        """The mappings of windows around boxes, shifted by shares of their sizes and enlarged by factors."""
        corners, sizes = boxes[:, :2], boxes[:, 2:4]
        scales = new / (sizes * (1 + 2 * self.margin))
        scales = scales if self.stretch else scales.min(axis=1, keepdims=True).repeat(2, axis=1)
        centres = corners + sizes / 2 + sizes * shifts
        if inside:
            # A window that is too large from the start keeps its size, since a smaller one might cut the object.
            factors = np.minimum(factors, (old * scales / new).min(axis=1, keepdims=True).clip(1))
            room = np.abs(old - new / scales * factors) / 2
            centres = centres.clip(old / 2 - room, old / 2 + room)
        scales = scales / factors
        return scalings(scales, new / 2 - centres * scales)


def _with_descendants(keys: Array, relatives: Relatives) -> Array:
    parents, children = relatives
    return np.concatenate([keys, children[is_among(parents, keys)]])


def _with_area(boxes: Objects) -> Objects:
    return boxes.take((boxes["width"] > 0) & (boxes["height"] > 0))


def _row_for_each(boxes: Objects) -> Selection:
    return Selection(*owners_and_ids(np.sort(distinct(boxes.keys))))


def _own_boxes(boxes: Objects, keys: Array) -> Array:
    return boxes.boxes[boxes.find(keys)]
