"""`mosaic`: four captures in one frame."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np

from gtpipe.perception.labels.keys import difference, object_keys, owners_and_ids, union
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.composites import columns
from gtpipe.pipelines.steps.declaration import Span, between, setting, span
from gtpipe.pipelines.steps.geometric import Padding, Sized, rounded
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.steps.resize import Letterbox
from gtpipe.pipelines.trace import NOTHING, Entry, Flow, Host, Symbol, fed, read_pixels
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.pixel_rules import padded
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Traits, scalings
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain, Without
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask, recounted, tightened
from gtpipe.pipelines.transforms.views import object_groups
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.warps import pixel_numbers

# For each tile, the corner of its image that lies at the centre, as shares of its width and height.
_CORNERS = (1, 1), (0, 1), (1, 0), (0, 0)
_TILES = len(_CORNERS)
# A layout has a row for each capture.
_CENTRE, _SCALE, _IS_CHOSEN = np.s_[:, :2], np.s_[:, 2:3], np.s_[:, 3]
_NO_CAMERA = "No one camera sees a mosaic."
_NOT_JOINED = "It fits one capture and its camera, not four."


class _AsGiven:
    """The annotation rule of a setting that no user gives."""

    def accept(self, value: Host) -> Host:
        return value


class _Tile(Sized, Padding):
    """Scales a capture, and puts one of its corners at the centre of a mosaic."""

    number: int = setting("Its place in the mosaic.")
    layout: Annotated[Host, _AsGiven()] = setting("The centre, the scale, and whether there is a mosaic at all.")
    draw_count: ClassVar[int] = 4

    def traits(self) -> Traits:
        return Traits(crops=True, pads=True)

    def may_move(self, old: Array) -> bool:
        return True

    def choices(self, flow: Flow) -> Host:
        return self.layout

    def mapping(self, old: Array, new: Array, draws: Array) -> Array:
        inner = rounded(old * (new / old).min(axis=1, keepdims=True) * draws[_SCALE])
        alone = (new - inner) // 2 if self.number == 0 else new
        in_mosaic = draws[_CENTRE] - inner * _CORNERS[self.number]
        return scalings(inner / old, np.where(draws[_IS_CHOSEN][:, None] > 0, in_mosaic, alone))

    def plain_mapping(self, old: Array, new: Array, draws: Array) -> Array:
        return self.mapping(old, new, draws)


class Mosaic(Letterbox, RandomStep, name="mosaic"):
    """Augmentation: put the capture and three others around a random centre, as YOLO does.

    Each is resized as by `letterbox`, times `scale`, and touches the centre with a corner. What reaches outside the
    frame is cut off, so no `random_affine` need follow. A capture that is passed over is only letterboxed.

    The other three are random captures of the same split, after the steps before this one. The ids of the objects
    become 4 * id + the tile's number, 0 to 3. No one camera sees a mosaic, so leave out the camera, 3D boxes, points,
    normals and flow with `keep`; keypoints lose their 3D positions.
    """

    scale: Span = setting(
        "A factor for all four, as [lowest, highest]. At 1, each would just fit the frame.",
        default=(0.5, 1.5),
        least=1e-3,
        most=1e3,
    )
    center: Span = setting(
        "Where they meet, as a share of the width and of the height.", default=(0.25, 0.75), least=0, most=1
    )
    moves_labels: ClassVar[bool] = True

    def keeps_size(self, flow: Flow) -> bool:
        return False

    def apply(self, flow: Flow) -> None:
        if self.probability == 0:
            super().apply(flow)
            return
        columns.require_one_view(flow)
        columns.note_composite(flow)
        others = [flow.partner(columns.needed_of_partners(flow)) for _ in range(1, _TILES)]
        layout = Host(self._layout, flow.draws(3), flow.chosen() or NOTHING)
        shared = {each.name: getattr(self, each.name) for each in dataclasses.fields(Padding)}
        for number, each in enumerate([flow, *others]):
            _Tile(width=self.width, height=self.height, number=number, layout=layout, **shared).apply(each)
        for camera in flow.usable(flow.of_kind(kinds.CAMERA)):
            columns.refuse(flow, camera, _NO_CAMERA)
        wanted = *columns.JOINED_PIXELS, *columns.JOINED_LISTS
        found = columns.joinable(flow, wanted, _NOT_JOINED)
        joined = [each for each in found if columns.is_usable_in_all(flow, each.name, others)]
        # Where it gives the same boxes, one mask is measured, and not four.
        mask = _mask_of_tight_boxes([flow, *others])
        departed = mask and _departed([flow, *others], mask, layout)
        for column in joined:
            if column.is_tensor:
                _join_pixels(flow, column, others, layout)
            else:
                _join_lists(flow, column, others, layout, is_measured_later=bool(mask))
        if mask and departed:
            _measure(TracedMask(flow, flow.column(mask.name)), departed)

    def _layout(self, draws: Array, chosen: Array | None) -> Array:
        size = np.array([self.width, self.height])
        layout = np.ones((len(draws), _Tile.draw_count))
        layout[_CENTRE] = np.rint(between(span(self.center), draws[:, :2]) * size)
        layout[_SCALE] = between(span(self.scale), draws[:, 2:])
        if chosen is not None:
            layout[~chosen] = *size, 1, 0  # the first tile is then the whole frame
        return layout


def _join_pixels(flow: Flow, column: Column, others: Sequence[Flow], layout: Host) -> None:
    flows = flow, *others
    centre = flow.once((_join_pixels, layout), lambda: fed(Host(lambda each: each[_CENTRE], layout), [2], DataType.INT))
    _sample_at_once(flows, column, centre)
    # Interpolated bytes are Floats until they are stored, and converting each tile would cost more than joining them.
    tiles = [read_pixels(each, column, _type_of(each, column)) for each in flows]
    element_type = None
    if column.kind == kinds.INSTANCE:
        tiles = columns.with_new_ids(flow, column, tiles, Host(_tile_counts, layout))
        element_type = columns.type_for_new_ids(column)
    x, y = (tiles[0].apply(pixel_numbers, tiles[0].rank - back) for back in (1, 2))
    is_left, is_above = x < centre[0], y[:, None] < centre[1]
    joined = tiles[0].where(is_left, tiles[1]).where(is_above, tiles[2].where(is_left, tiles[3]))
    columns.replace_pixels(flow, column, joined, element_type)


def _type_of(flow: Flow, column: Column) -> DataType:
    return DataType.FLOAT if column.kind in kinds.IMAGES else flow.tensor(column.name).data_type


def _sample_at_once(flows: Sequence[Flow], column: Column, centre: Symbol) -> None:
    """Where the tiles come straight from the source, sample one for each pixel, and not all four."""
    chains = [WarpChain.of(each, column.name) for each in flows]
    resamplers = [
        Resampler(each, dataclasses.replace(chain, warps=chain.warps[:-1]), chain.warps[-1])
        for each, chain in zip(flows, chains, strict=True)
    ]
    if (values := Resampler.quadrants(resamplers, centre, interpolates=column.kind in kinds.IMAGES)) is not None:
        for resampler in resamplers:
            resampler.flow.amend(column.name, value=padded(resampler, values))


def _tile_counts(layout: Array) -> Array:
    return np.where(layout[_IS_CHOSEN] > 0, _TILES, 1)


def _join_lists(flow: Flow, column: Column, others: Sequence[Flow], layout: Host, is_measured_later: bool) -> None:
    chains = (WarpChain.of(each, column.name) for each in (flow, *others))
    tiles = (chain.unmeasured if is_measured_later else chain.value for chain in chains)
    parts = [
        Host(_in_tile, lists.as_objects, layout, number=number, kind=column.kind)
        for number, lists in enumerate(tiles)
        if isinstance(lists, Host)
    ]
    columns.put_lists(flow, column.name, parts, others)


def _in_tile(objects: Objects, layout: Array, number: int, kind: kinds.Kind) -> Objects:
    """A capture's objects as those of one tile."""
    if number and not (is_chosen := layout[_IS_CHOSEN] > 0).all():
        objects = objects.take(is_chosen[objects.owners])
        objects = Objects(objects.items, objects.offsets, objects.is_null & is_chosen)
    objects = columns.renumbered(objects, _tile_counts(layout), number, kind)
    return columns.without_positions(objects) if kind == kinds.KEYPOINTS else objects


def _mask_of_tight_boxes(flows: Sequence[Flow]) -> Column | None:
    """The mask that paints all lists, if each object is known to be just its own pixels there."""
    groups = object_groups(flows[0])
    if len(groups) != 1 or not (mask := groups[0].mask) or flows[0].of_kind(kinds.HIERARCHY):
        return None
    if not all(each.is_usable(name) for each in flows for name in (mask.name, mask.objects)):
        return None
    is_tight = all(boxes.tight for each in flows for boxes in each.usable(each.of_kind(kinds.BOXES2D)))
    return mask if is_tight and not any(map(flows[0].lacks, (mask.name, mask.objects or ""))) else None


def _departed(flows: Sequence[Flow], mask: Column, layout: Host) -> Host:
    """The new keys of the objects that their lists show to be outside the frame."""

    def renumbered(layout: Array, *keys: Array, number: int) -> Array:
        rows, ids = owners_and_ids(union(*keys))
        counts = _tile_counts(layout)[rows]
        return object_keys(rows, columns.new_ids(ids, counts, number))[number < counts]

    tiles = enumerate(WarpChain.of(each, mask.name).departures for each in flows)
    return Host(union, *(Host(renumbered, layout, *keys, number=number) for number, keys in tiles))


def _measure(mask: TracedMask, departed: Host) -> None:
    """Do for the joined lists what a crop does: measure them, and remove the objects that have no pixel left."""

    def gone(found: MaskStatistics, departed: Array) -> Array:
        return union(found.objects.keys[found.counts == 0], difference(departed, found.objects.keys))

    flow, found = mask.flow, mask.measure_alone()
    keys = Host(gone, found, departed)
    for column in flow.usable(flow.of_kind(*kinds.OBJECT_LISTS)):
        objects = flow.objects(column.name)
        if column.kind == kinds.BOXES2D or column.name == mask.column.objects:
            update = tightened if column.kind == kinds.BOXES2D else recounted
            objects = Host(lambda each, found, update: update(each, found.of(each)), objects, found, update=update)
        flow.put(Entry(column, Without(ObjectLists(objects), keys)))
