"""Each pixel's class: from a semantic mask, or else from an instance mask and its objects' labels."""

import functools
from collections.abc import Mapping, Sequence

from gtpipe.perception.codecs.colors import IGNORED
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.instance_masks import InstanceMasks
from gtpipe.perception.exporters.common.labelers import JoinedClasses, Labelers
from gtpipe.perception.exporters.common.sightings import label_of
from gtpipe.perception.labels.id_maps import laid_over, relabelled
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


def class_map(frame: Frame, masks: Sequence[Column], numbers: Mapping[str, int]) -> Array:
    """Semantic masks as one map of these numbers. The background is 0, and a pixel of no known class is IGNORED."""

    def numbered(mask: Column) -> Array:
        table = {id_: numbers[name] for id_, name in mask.labels.items() if id_ > 0 and name in numbers}
        return relabelled(frame.ids(mask), table, IGNORED)

    return functools.reduce(laid_over, map(numbered, masks))


class ClassMasks:
    """Classes count from 1. The background is 0, and a pixel of no known class is IGNORED."""

    def __init__(self, columns: Columns) -> None:
        wanted = columns.preferred(kinds.SEMANTIC, kinds.INSTANCE)
        semantic = columns.together(kinds.SEMANTIC) if kinds.SEMANTIC in wanted else []
        each_run_has_one = semantic and not any(
            lacks.issuperset(mask.name for mask in semantic) for lacks in columns.lacking.values()
        )
        self._masks, lists = None, list[Column]()
        if kinds.INSTANCE in wanted and not each_run_has_one:
            self._masks = InstanceMasks(columns, (), are_written=True)
            lists += self._masks.listings or (columns.together(kinds.BOXES2D) if self._masks.columns else ())
        self._labelers = Labelers(columns, [semantic, lists])
        if not self._labelers.columns:
            columns.refuse_stale(*wanted)
        self.classes = JoinedClasses(self._labelers.columns, 1, background=True) if self._labelers.columns else None

    def of(self, frame: Frame) -> Array | None:
        """None unless the capture has all the masks that its run's classes come from."""
        own = self._labelers.of(frame)
        if not (self.classes and own and all(map(frame.has, own))):
            return None
        numbers = self.classes.numbers
        if own[0].kind == kinds.SEMANTIC:
            return class_map(frame, own, numbers)
        assert self._masks
        if not (all(map(frame.has, self._masks.of_run(frame))) and (pixels := self._masks.of(frame))):
            return None
        if not pixels.ids.any() and any(each.get("visible_pixels") != 0 for each in frame.records(own)):
            raise Unusable("its instance mask is blank, though it lists objects")
        labels = {each["instance_id"]: label_of(each, column) for column in own for each in frame[column]}
        table = {id_: numbers[label] for id_, label in labels.items() if id_ and label and label in numbers}
        return relabelled(pixels.ids, table, IGNORED)
