"""Where a capture's 2D boxes and its instance mask say that objects are in the picture."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.perception.formats.exporter import IncompleteLabels
from gtpipe.perception.formats.exporting.boxes import Box, box_of, clipped
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.instance_masks import Pixels
from gtpipe.perception.schema import Column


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

    The mask gives the box of an object that has none. Raises where it would have to and cannot.
    """
    assert frame.size
    found: list[Sighting] = []
    unknown: set[int] = set()
    for column in boxes:
        # Two labelers may report one object. Under two labels, it is an object of each class.
        earlier = {(each.instance_id, each.label) for each in found}
        for record in frame[column] or ():
            id_, label, box = record["instance_id"], label_of(record, column), box_of(record)
            if (id_, label) not in earlier:
                found.append(Sighting(id_, label, clipped(box, frame.size)))
                unknown.update([id_] if box is None else [])
    boxed = {each.instance_id for each in found if each.label is not None}
    for column in listings:
        for record in frame[column] or ():
            id_, label = record["instance_id"], label_of(record, column)
            if id_ not in boxed and label in classes:
                boxed.add(id_)
                found.append(Sighting(id_, label, None))
                unknown.update([id_] if record.get("visible_pixels") != 0 else [])

    boxless = [each for each in found if each.box is None and each.label in classes]
    if pixels and boxless:
        regions = pixels.regions(each.instance_id for each in boxless)
        measured = {id_: region.box for id_, region in regions.items()}
        return [each._replace(box=each.box or measured.get(each.instance_id)) for each in found]
    for each in boxless:
        if each.instance_id in unknown:
            raise IncompleteLabels.of(each.instance_id, each.label, "has no box, and there is no mask to take one from")
    return found
