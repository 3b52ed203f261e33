"""Each pixel's class: from a semantic mask, or else from an instance mask and its objects' labels."""

from gtpipe.perception.codecs.colors import IGNORED
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.labels.classes import JoinedClasses
from gtpipe.perception.labels.column_choice import ColumnChooser, RunLabelers
from gtpipe.perception.labels.id_maps import relabelled
from gtpipe.perception.labels.masks import InstanceMaskColumns, class_map
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


class ClassMasks:
    """Gives maps of class numbers, which count from 1. The background is 0, and no known class is IGNORED."""

    def __init__(self, chooser: ColumnChooser) -> None:
        wanted = chooser.preferred(kinds.SEMANTIC, kinds.INSTANCE)
        semantic = chooser.together(kinds.SEMANTIC) if kinds.SEMANTIC in wanted else []
        names = {mask.name for mask in semantic}
        some_run_has_none = not names or any(names <= lacks for lacks in chooser.lacking.values())
        self._masks, lists = None, list[Column]()
        if kinds.INSTANCE in wanted and some_run_has_none:
            self._masks = InstanceMaskColumns(chooser, (), are_written=True)
            lists = self._masks.labelling(chooser)
        self._labelers = RunLabelers(chooser, [semantic, lists])
        if not self._labelers.columns:
            chooser.refuse_stale(*wanted)
        self.classes = JoinedClasses(self._labelers.columns, 1, background=True) if self._labelers.columns else None

    def of(self, frame: Frame) -> Array | None:
        """The map of a capture. None unless it has all the columns that its run's classes come from."""
        own = self._labelers.of(frame.key["run"])
        if not (self.classes and own and frame.has_all(own)):
            return None
        numbers = self.classes.numbers
        if own[0].kind == kinds.SEMANTIC:
            return class_map(frame, 0, own, numbers, IGNORED)
        assert self._masks
        mask = self._masks.of(frame.records, frame, 0)
        if not (mask and frame.has_all(self._masks.of_run(frame.key["run"]))):
            return None
        if not mask.ids.any() and any(each.get("visible_pixels") != 0 for column in own for each in frame[column]):
            raise Unusable("its instance mask is blank, though it lists objects")
        table = {id_: numbers[label] for id_, label in frame.labels(own).items() if id_ and label in numbers}
        return relabelled(mask.ids, table, IGNORED)
