"""Steps that turn one kind of mask into another."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import ArrayCell, Cell
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace.expressions import Expression, per_channel
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.records import Lists, first_places, object_keys
from gtpipe.pipelines.transforms.lookup import look_up
from gtpipe.pipelines.transforms.mask_statistics import required_listing
from gtpipe.pipelines.transforms.objects import boxes_of, link_to
from gtpipe.pipelines.transforms.outlines import descendants, has_hierarchy, hierarchy_of
from gtpipe.sentis.enums import DataType

MOST_PLANES = 4096
_UNKNOWN = -1
_NO_ID = -(2**31)
_MASK_HELP = "The instance mask. By default, the only one."


class SemanticFromInstance(BuiltInStep, name="semantic_from_instance"):
    """Make a semantic mask from the instance mask and its objects' labels.

    A pixel gets its object's label id. As 0 is the background, all ids go up by one if a label has id 0. A pixel
    of an object that is not listed gets -1.
    """

    input: str | None = setting(_MASK_HELP, default=None)
    output: str = setting("The column to write.", default="semantic")

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        listed = flow.column(required_listing(flow, mask))
        if not listed.labels:
            raise PipelineError(f"The objects of '{mask.name}' have no labels. A legacy run gets them from its boxes.")
        shift = max(0, 1 - min(listed.labels))

        def pairs(lists: pa.ListArray) -> tuple[Array, Array]:
            objects = Lists.of(lists)
            return objects.keys, np.nan_to_num(objects["label_id"] + shift, nan=_UNKNOWN)

        ids = Expression.of(flow, mask, DataType.INT)
        classes = look_up(ids, Host(pairs, flow.roster(listed.name)), ids.where(ids <= 0, _UNKNOWN))
        labels = {number + shift: name for number, name in listed.labels.items()}
        column = Column.of_kind(
            flow.output_name(self.output, ""),
            kinds.SEMANTIC,
            labels=labels,
            label_table=listed.label_table,
            camera=mask.camera,
            mask=link_to(flow, mask),
        )
        classes.put(column, flow.entry(mask.name).size)


class OneHot(BuiltInStep, name="one_hot"):
    """Make Byte (C, H, W) from a semantic mask: plane c is 1 where the class id is c, and plane 0 is the background.

    A pixel with any other id, such as an ignore value, is 0 in every plane.
    """

    input: str | None = setting("The semantic mask. By default, the only one.", default=None)
    output: str = setting("The column to write.", default="one_hot")
    count: int | None = setting("Planes. By default, the highest id plus 1.", default=None, least=1, most=MOST_PLANES)

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.SEMANTIC)
        needed = 1 + max(mask.labels, default=0)
        if needed > (self.count or MOST_PLANES):
            raise PipelineError(
                f"'{mask.name}' has the id {needed - 1}, past {self.count or MOST_PLANES} planes. "
                "Renumber its classes with 'remap_labels'."
            )
        if not (mask.labels or self.count):
            raise PipelineError(f"'{mask.name}' has no table of labels, so set 'count'.")
        planes = Expression.of(flow, mask, DataType.INT).equals(per_channel(*range(self.count or needed)))
        column = Column(
            flow.output_name(self.output, ""),
            kinds.MAP,
            dims=kinds.CHANNELS_FIRST,
            labels=mask.labels,
            label_table=mask.label_table,
            camera=mask.camera,
            derived_from=mask.name,
        )
        planes.put(column, flow.entry(mask.name).size, ElementType.BYTE)


class InstanceMasks(BuiltInStep, name="instance_masks"):
    """Make Byte (K, H, W): a plane of 0 and 1 for each object, in the order of a list.

    A parent's plane takes in its children.

    With `count`, every capture has that many planes, the last ones empty, so that `batches` can stack them. The
    result cannot follow a geometric step or a filter, so make it after them.
    """

    input: str | None = setting(_MASK_HELP, default=None)
    objects: str | None = setting("The list. By default the 2D boxes, or else the mask's own.", default=None)
    output: str = setting("The column to write.", default="masks")
    count: int | None = setting("Planes. By default, one for each object.", default=None, least=1, most=MOST_PLANES)

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        if self.objects is not None:
            listed = flow.pick(self.objects, *kinds.OBJECT_LISTS, key="objects").name
        elif boxes := boxes_of(flow, mask, "objects"):
            listed = boxes.name
        else:
            listed = required_listing(flow, mask)
        objects = Host(Lists.of, flow.records(listed))
        ids = Host(lambda: None) if flow.lacks(listed) else Host(self._ids, objects)
        pixels = Expression.of(flow, mask, DataType.INT)
        if has_hierarchy(flow, mask):
            planes = self._planes_with_children(pixels, ids, hierarchy_of(flow, mask))
        else:
            planes = pixels.equals(Expression.fed(flow, ids, [self.count], DataType.INT).op("unsqueeze", [1, 2]))
        name = flow.output_name(self.output, "")
        column = Column(
            name, kinds.TENSOR, dims=kinds.CHANNELS_FIRST, objects=listed, camera=mask.camera, derived_from=mask.name
        )
        planes.put(column, None, ElementType.BYTE)
        if self.count is None:
            entry = flow.entry(name)
            flow.put(dataclasses.replace(entry, value=Host(_trimmed, entry.value, objects)))

    def _planes_with_children(self, pixels: Expression, ids: Host, hierarchy: Host) -> Expression:
        """Number each capture's painted ids from 1, and look each pixel's number up in a table for each plane."""
        members = Host(_members, ids, Host(descendants, hierarchy))
        numbers = look_up(pixels, Host(lambda found: found[0], members), pixels.like(0))
        tables = Expression.fed(pixels.flow, Host(lambda found: found[1], members), [self.count, None], DataType.INT)
        return tables.op("gather", numbers, 1)

    def _ids(self, objects: Lists) -> Array:
        most = int(np.diff(objects.offsets).max())
        if most > (self.count or MOST_PLANES):
            raise DataError(
                f"It has {most} objects, past the {self.count or MOST_PLANES} planes of '{self.output}'. "
                "Raise 'count', or add a 'filter_objects' step."
            )
        ids = np.full((len(objects.is_null), self.count or max(most, 1)), _NO_ID)
        ids[objects.places] = objects["instance_id"]
        return ids


def _members(ids: Array | None, relatives: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array | None]:
    """The keys of the planes' objects and descendants with a number each, and (N, planes, numbers) of 0 and 1."""
    if ids is None:
        return (np.empty(0, np.int64), np.empty(0, np.int64)), None
    rows, planes = np.nonzero(ids != _NO_ID)
    own, (parents, children) = object_keys(rows, ids[rows, planes]), relatives
    at = first_places(own, parents)
    places = np.concatenate([np.arange(len(own)), at[at >= 0]])
    keys, members = np.unique(np.concatenate([own, children[at >= 0]]), return_inverse=True)
    numbers = Lists.of_keys(keys, len(ids)).places[1] + 1
    tables = np.zeros((*ids.shape, 1 << int(numbers.max(initial=0)).bit_length()), np.int32)
    tables[rows[places], planes[places], numbers[members]] = 1
    return (keys, numbers), tables


def _trimmed(planes: Array | None, objects: Lists) -> Sequence[Cell | None]:
    counts = enumerate(np.diff(objects.offsets))
    return [None if planes is None else ArrayCell(planes[row, :n].astype(np.uint8, copy=False)) for row, n in counts]
