"""What one capture adds to the scan of its run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.json_fields import INTEGER, TEXT
from gtpipe.perception.model.kinds import MAP, Kind
from gtpipe.perception.readers.solo import custom_images, record_types
from gtpipe.perception.readers.solo.frames import Camera, Frame, LabelerKey, Record
from gtpipe.perception.readers.solo.hierarchy import Hierarchy, Tightness
from gtpipe.perception.readers.solo.record_types import CLASS_COLOR, LABEL_ID, LABEL_NAME, NAME_OR_NULL, UNMATCHED

Color = tuple[int, ...]


@dataclass
class Labeler:
    """All that the frames show of one annotation or metric id."""

    kinds: tuple[Kind, ...]
    sizes: set[Size | None] = field(default_factory=set)
    labels: set[tuple[int, str]] = field(default_factory=set)
    unnamed_ids: set[int] = field(default_factory=set)
    classes: set[tuple[str, Color]] = field(default_factory=set)
    unmatched: int = 0
    """How many of its objects have no label."""
    tightness: Tightness = Tightness.OBJECT_INFO

    def absorb(self, other: "Labeler") -> None:
        """Both are of one id, or of ids that share a column."""
        self.kinds = max(self.kinds, other.kinds, key=len)
        self.sizes |= other.sizes
        self.labels |= other.labels
        self.unnamed_ids |= other.unnamed_ids
        self.classes |= other.classes
        self.unmatched += other.unmatched
        self.tightness = min(self.tightness, other.tightness)


class Sighting(NamedTuple):
    sensor: str
    picture: tuple[str, Size | None] | None
    labelers: dict[LabelerKey, Labeler]
    counted_labels: dict[str, list[tuple[int, str]]]
    """By the id of the object count."""
    has_children: bool
    given_ids: int
    custom_images: list[str | None]
    """The paths of those that fill columns."""
    images_in_files: set[str]
    troubles: list[str]


def sight(frame: Frame, camera: Camera) -> Sighting:
    """Raises Damage."""
    picture, hierarchy = frame.side_file(camera.node), Hierarchy(camera)
    labelers = {key: _labeler(frame, camera, record) for key, record in camera.labelers.items()}
    troubles = []
    if any(map(_has_twin_colors, camera.of_type(record_types.INSTANCE_MASK))):
        troubles.append("objects share a mask colour, and the lowest id gets the pixels")
    if any(
        seen.sizes and frame.image_size(camera.labelers[key].node) not in seen.sizes for key, seen in labelers.items()
    ):
        troubles.append("masks have their camera's size and not the one stated for them, and the file wins")
    for boxes in camera.of_type(record_types.BOXES2D):
        labelers[boxes.key].tightness = hierarchy.tightness(boxes)
        if "origin" in frame.node.fields:  # a merged export, whose version is only that of its first run
            labelers[boxes.key].tightness = Tightness.NOTHING
    images = custom_images.images_with_columns(frame, camera)
    labelers |= {(MAP.name, id_): Labeler((MAP,), {frame.image_size(camera.node)}) for id_ in images}
    return Sighting(
        sensor=camera.sensor,
        picture=(picture, frame.image_size(camera.node)) if picture else None,
        labelers=labelers,
        counted_labels={record.id: _counted_labels(record) for record in camera.of_type(record_types.OBJECT_COUNT)},
        has_children=bool(hierarchy.children),
        given_ids=camera.given_ids,
        custom_images=list(map(frame.side_file, images.values())),
        images_in_files=custom_images.images_left_in_files(frame, camera, images),
        troubles=troubles,
    )


def _labeler(frame: Frame, camera: Camera, record: Record) -> Labeler:
    labeler, objects = Labeler(record.type.kinds), record.objects
    if record.type.image and record.node.fields.get("filename"):
        labeler.sizes.add(frame.annotation_size(camera, record.node))
    if record.type is record_types.SEMANTIC_MASK:
        labeler.classes.update(zip(LABEL_NAME.values(objects), map(tuple, CLASS_COLOR.values(objects)), strict=True))
        return labeler
    if record.type is record_types.INSTANCE_MASK:
        ids, names = objects.optional(LABEL_ID.key, INTEGER), objects.optional(LABEL_NAME.key, TEXT)
        labels = set(zip(ids, names, strict=True))
    elif NAME_OR_NULL in record.type.fields:
        each = list(zip(LABEL_ID.values(objects), NAME_OR_NULL.values(objects), strict=True))
        labeler.unmatched, labels = each.count(UNMATCHED), set(each) - {UNMATCHED}
    else:
        labels = {(id_, None) for id_ in set(LABEL_ID.values(objects))} if LABEL_ID in record.type.fields else set()
    labeler.labels.update(label for label in labels if None not in label)
    labeler.unnamed_ids.update(id_ for id_, name in labels if name is None and id_ is not None)
    return labeler


def _counted_labels(count: Record) -> list[tuple[int, str]]:
    labels = zip(LABEL_ID.values(count.objects), NAME_OR_NULL.values(count.objects), strict=True)
    return [label for label in labels if None not in label]


def _has_twin_colors(mask: Record) -> bool:
    colors = record_types.INSTANCE_COLOR.values(mask.objects)
    return len(set(map(tuple, colors))) < len(colors)
