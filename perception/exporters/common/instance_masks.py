"""Which pixels are each object's."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gtpipe.perception.exporters.common.columns import Columns, classes_of
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.outlines import Ring, trace
from gtpipe.perception.exporters.common.run_lengths import Region, measure
from gtpipe.perception.labels.hierarchy import descendants
from gtpipe.perception.labels.id_maps import laid_over, relabelled
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


class Pixels:
    """A capture's id map, decoded when it is first needed. A parent's pixels take in those of its descendants."""

    def __init__(self, read: Callable[[], Array], descendants: Mapping[int, Sequence[int]]) -> None:
        self._read, self._descendants = read, descendants

    @functools.cached_property
    def ids(self) -> Array:
        return self._read()

    def regions(self, wanted: Iterable[int]) -> dict[int, Region]:
        """Only of the objects that have a pixel."""
        found = (measure(ids, own).items() for ids, own in self.layers(wanted))
        return {id_: region for layer in found for id_, region in layer if region.area}

    def outlines(self, wanted: Iterable[int], *, through_pixels: bool) -> dict[int, list[Ring]]:
        found = (trace(ids, own, through_pixels=through_pixels).items() for ids, own in self.layers(wanted))
        return {id_: rings for layer in found for id_, rings in layer}

    def layers(self, wanted: Iterable[int]) -> Iterator[tuple[Array, list[int]]]:
        """Id maps, each with the wanted ids that it shows whole. A parent cannot share one with its children."""
        childless = []
        tables: list[dict[int, int]] = []
        for id_ in wanted:
            if not self._descendants.get(id_):
                childless.append(id_)
                continue
            family = dict.fromkeys({id_, *self._descendants[id_]} - {0}, id_)
            if (table := next((each for each in tables if each.keys().isdisjoint(family)), None)) is None:
                tables.append(table := {})
            table.update(family)
        if childless:
            yield self.ids, childless
        for table in tables:
            yield relabelled(self.ids, table, 0), list(set(table.values()))


class InstanceMasks:
    """The masks that paint some lists of objects. An id is the same object in all, so they make one id map."""

    def __init__(self, columns: Columns, lists: Sequence[Column], *, are_written: bool) -> None:
        """Unless they `are_written`, a doubt about which mask it is leaves the mask out and stops nothing."""
        if lists and all(each.mask for each in lists):
            linked = [links.mask_of(each, columns.candidates(kinds.INSTANCE)) for each in lists]
            masks = [mask for mask in columns.candidates(kinds.INSTANCE) if mask in linked]
        else:
            masks = columns.together(kinds.INSTANCE) if are_written else columns.beside_image(kinds.INSTANCE)
        self.columns = columns.use_all(masks)
        self.listings = list(filter(None, map(columns.objects_of, masks)))
        self._hierarchies = columns.use_all(columns.beside_image(kinds.HIERARCHY) if masks else [])
        self._lacking = columns.lacking

    def of(self, frame: Frame) -> Pixels | None:
        if not (masks := list(filter(frame.has, self.columns))):
            return None
        families = descendants(frame.records(self._hierarchies))
        return Pixels(lambda: functools.reduce(laid_over, map(frame.ids, masks)), families)

    def of_run(self, frame: Frame) -> list[Column]:
        """The masks that the capture's run has."""
        return [mask for mask in self.columns if mask.name not in self._lacking.get(frame.key["run"], ())]

    def paints(self, frame: Frame, label: str) -> bool:
        """Whether the capture's run has a mask for that class. One without a table of classes may paint any."""
        return any(not classes or label in classes for classes in map(self._classes, self.of_run(frame)))

    def _classes(self, mask: Column) -> set[str]:
        return classes_of(*(each for each in self.listings if each.name == mask.objects))
