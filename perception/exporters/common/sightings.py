"""Where a capture's 2D boxes and its instance mask say that objects are in the picture."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.perception.exporters.common.boxes import Box, box_of, clipped
from gtpipe.perception.exporters.common.exporter import IncompleteLabels
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.instance_masks import Pixels
from gtpipe.perception.model.schema import Column


class Sighting(NamedTuple):
    instance_id: int
    label: str | None
    box: Box | None
    """Inside the picture. None if nothing of the object is."""


def label_of(record: Mapping[str, Any], column: Column) -> str | None:
    return column.labels.get(record["label_id"], record["label"])


def sightings(
    frame: Frame, boxes: Sequence[Column], listings: Sequence[Column], pixels: Pixels | None, classes: Container[str]
) -> list[Sighting]:
    """The objects that have a box, and those of `classes` that only the mask lists. Call it once `frame` has a size.

    The mask gives the box of an object that has none. Raises if it cannot, and the object may be in the picture.
    """
    assert frame.size
    found: list[Sighting] = []
    counts: dict[int, int | None] = {}  # the stated visible pixels of the objects whose box is unknown
    for column in boxes:
        # Two labelers may report one object. Under two labels, it is an object of each class.
        earlier = {(each.instance_id, each.label) for each in found}
        for record in frame[column] or ():
            id_, label, box = record["instance_id"], label_of(record, column), box_of(record)
            if (id_, label) not in earlier:
                found.append(Sighting(id_, label, clipped(box, frame.size)))
                if box is None:
                    counts[id_] = None
    boxed = {each.instance_id for each in found if each.label is not None}
    for column in listings:
        for record in frame[column] or ():
            id_, label = record["instance_id"], label_of(record, column)
            if id_ not in boxed and label in classes:
                boxed.add(id_)
                found.append(Sighting(id_, label, None))
                counts[id_] = record["visible_pixels"]

    boxless = {each.instance_id: each.label for each in found if each.box is None and each.label in classes}
    measured = {id_: region.box for id_, region in pixels.regions(boxless).items()} if pixels else {}
    for id_, label in boxless.items():
        if id_ in measured or (count := counts.get(id_, 0)) == 0:
            continue
        # A blank mask does not show that an object is hidden: its labeler may have failed.
        if count or not (pixels and pixels.ids.any()):
            raise IncompleteLabels.of(id_, label, "has no box, and no mask shows where it is")
    return [each if each.box else each._replace(box=measured.get(each.instance_id)) for each in found]
