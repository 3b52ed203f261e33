"""`copy_paste`: objects of another capture, pasted into this one."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.labels.keys import difference, distinct, is_among, owners_and_ids, union
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.composites import columns
from gtpipe.pipelines.steps.declaration import setting
from gtpipe.pipelines.steps.filters import class_names
from gtpipe.pipelines.steps.geometric import rounded
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Size, Symbol, read_pixels
from gtpipe.pipelines.trace.expressions import is_listed
from gtpipe.pipelines.trace.rng import bits, whole_numbers
from gtpipe.pipelines.transforms.geometry.follow import follow
from gtpipe.pipelines.transforms.geometry.warp import Traits, Warp, scalings
from gtpipe.pipelines.transforms.mask_statistics import Relatives, TracedMask, relatives_of
from gtpipe.pipelines.transforms.objects import listed_in, with_labels
from gtpipe.pipelines.transforms.pixel_occluder import occlude
from gtpipe.pipelines.transforms.views import views
from gtpipe.sentis.enums import DataType

_DISTANCES = kinds.DEPTH, kinds.RANGE
_JOINED = *columns.JOINED_PIXELS, kinds.NORMAL, *columns.JOINED_LISTS


class CopyPaste(RandomStep, name="copy_paste"):
    """Augmentation: paste objects of another capture into this one, each where it is in its own image.

    The other is a random capture of the same split, after the steps before this one: put `random_affine` or
    `random_flip` first to vary the objects' places and sizes. Where there is depth, the nearer surface wins at each
    pixel. Masks, depth, normals, 2D boxes, pixel counts, visibility and the states of keypoints follow, and an object
    that is wholly hidden leaves the lists. The capture's own ids become 2 * id, and pasted ones 2 * id + 1.

    It needs an instance mask. The pasted objects were seen by another camera, so leave out 3D boxes, points and flow
    with `keep`, and make points after this step.
    """

    share: float = setting("The probability that an object is pasted.", default=0.5, least=0, most=1)
    max_objects: int | None = setting("The most objects to paste. By default, no limit.", default=None, least=1)
    classes: str | Sequence[str] | None = setting("Paste only objects of these classes.", default=None)
    order: Literal["depth", "front"] = setting(
        "Whether nearer surfaces hide pasted objects, where there is depth, or these always lie in front.",
        default="depth",
    )
    passes_over_itself: ClassVar[bool] = True
    moves_labels: ClassVar[bool] = True

    def apply(self, flow: Flow) -> None:
        columns.require_one_view(flow)
        mask = flow.pick(None, kinds.INSTANCE)
        if len(flow.usable(flow.of_kind(kinds.INSTANCE))) > 1:
            raise PipelineError("It takes rows that have one instance mask. Use 'drop' first for the others.")
        listing = TracedMask(flow, mask).listing()
        names = None if self.classes is None else class_names(flow, "classes", self.classes)
        if self.probability == 0 or self.share == 0:
            return
        columns.note_composite(flow)
        other = flow.partner(columns.needed_of_partners(flow, *_DISTANCES, kinds.INSTANCES))
        draws, chosen = flow.draws(1), flow.chosen() or NOTHING
        joined = list(columns.joinable(flow, _JOINED, "The pasted objects were seen by another camera."))
        if flow.lacks(mask.name) or flow.lacks(listing.name):
            note = "Captures into which nothing was pasted, since they lack the instance mask or its objects"
            flow.count(note, Host(len, draws))
            return
        _fit_into(other, flow.frame_size())

        wanted = NOTHING if names is None else with_labels(other, [listing], names)
        pasted = Host(self._pasted, listed_in(other, [listing]), wanted, relatives_of(other, mask), draws, chosen)
        own_ids, other_ids = (read_pixels(each, mask, DataType.INT) for each in (flow, other))
        is_pasted = is_listed(other_ids, pasted) & self._is_in_front(flow, other, mask)
        parts = Host(_part_counts, pasted, draws)
        own_new, pasted_new = columns.with_new_ids(flow, mask, [own_ids, other_ids], parts)

        has_pasted = Host(lambda parts: parts > 1, parts)
        occlude(flow, mask, is_pasted, has_pasted)
        occlude(other, mask, (other_ids != 0) & ~is_pasted, has_pasted, keeps_unpainted=False)
        for column in (each for each in joined if columns.is_usable_in_all(flow, each.name, [other])):
            if not column.is_tensor:
                own = Host(columns.renumbered, flow.objects(column.name), parts, number=0, kind=column.kind)
                added = Host(_added, other.objects(column.name), pasted, parts, kind=column.kind)
                columns.put_lists(flow, column.name, [own, added], [other])
            elif column.name == mask.name:
                columns.replace_pixels(flow, mask, pasted_new.where(is_pasted, own_new), columns.type_for_new_ids(mask))
            else:
                _paste_pixels(flow, other, column, mask, is_pasted)

    def _is_in_front(self, flow: Flow, other: Flow, mask: Column) -> Symbol | bool:
        """Where the other capture's surface is the nearer one, or either distance is unknown."""
        distances = [each for each in flow.usable(flow.of_kind(*_DISTANCES)) if not flow.is_stale(each)]
        if self.order == "front" or not distances or flow.lacks((column := flow.pick(None, *_DISTANCES)).name):
            return True
        columns.require_one_size(flow, column, mask)
        own, pasted = read_pixels(flow, column), read_pixels(other, column)
        return ~((own > 0) & (own < pasted))

    def _pasted(
        self, listed: Array, wanted: Array | None, relatives: Relatives, draws: Array, chosen: Array | None
    ) -> Array:
        """The keys of the objects to paste. A parent brings its descendants, which are not drawn on their own."""
        parents, children = relatives
        keys = listed if wanted is None else listed[is_among(listed, wanted)]
        keys = difference(keys, children[is_among(parents, keys)])
        keys = keys[owners_and_ids(keys)[1] > 0]
        rows, ids = owners_and_ids(keys)
        # By id, so that an object's luck does not depend on which others are listed.
        lots = bits(whole_numbers(draws[:, 0])[rows] + bits(ids.astype(np.uint64), (), 1)[:, 0], (), 1)[:, 0] / 2**64
        order = np.lexsort((lots, rows))
        rows, ranks = rows[order], np.arange(len(keys)) - np.searchsorted(rows[order], rows[order])
        is_drawn = (lots[order] <= self.share) & (ranks < (self.max_objects or len(keys)))
        keys = keys[order][is_drawn if chosen is None else is_drawn & chosen[rows]]
        return distinct(union(keys, children[is_among(parents, keys)]))


def _fit_into(other: Flow, frame: Size) -> None:
    """Letterbox a partner to the capture's frame, unless all frames are known to have one size."""
    if frame.width and frame.height:
        return

    def mappings(old: Array, new: Array) -> Array:
        inner = rounded(old * (new / old).min(axis=1, keepdims=True))
        return scalings(inner / old, (new - inner) // 2)

    own = other.frame_size()
    warp = Warp(own, frame, Host(mappings, own.values, frame.values), Traits(pads=True))
    follow(other, [(view, warp) for view in views(other)], ())
    other.state.size = frame


def _paste_pixels(flow: Flow, other: Flow, column: Column, mask: Column, is_pasted: Symbol) -> None:
    if not columns.have_one_size(flow, column, mask):
        columns.refuse_size(flow, column, mask)
        return
    own, pasted = (columns.stored_pixels(each, column) for each in (flow, other))
    columns.replace_pixels(flow, column, pasted.where(is_pasted, own))


def _part_counts(pasted: Array, draws: Array) -> Array:
    """For each capture, 2 if anything is pasted into it, and else 1."""
    return 1 + (np.bincount(owners_and_ids(pasted)[0], minlength=len(draws)) > 0)


def _added(objects: Objects, pasted: Array, parts: Array, kind: kinds.Kind) -> Objects:
    """Those of a partner's objects that are pasted, under their new ids."""
    objects = objects.take(is_among(objects.keys, pasted))
    objects = Objects(objects.items, objects.offsets, objects.is_null & (parts > 1))
    objects = columns.renumbered(objects, parts, 1, kind)
    return columns.without_positions(objects) if kind == kinds.KEYPOINTS else objects
