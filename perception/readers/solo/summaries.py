"""What the scan of a run keeps of its captures: enough to settle the columns and their label tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.json_fields import INTEGER, TEXT
from gtpipe.perception.model.kinds import MAP, Kind
from gtpipe.perception.readers.solo import custom_images, record_types
from gtpipe.perception.readers.solo.frames import CameraCapture, Frame, LabelerKey, Record
from gtpipe.perception.readers.solo.hierarchy import Hierarchy, Tightness
from gtpipe.perception.readers.solo.record_types import CLASS_COLOR, LABEL_ID, LABEL_NAME, NAME_OR_NULL, UNMATCHED
from gtpipe.perception.readers.solo.runs import ORIGIN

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
        """Add what other frames show of the same id, or of an id that shares its column."""
        self.kinds = max(self.kinds, other.kinds, key=len)
        self.sizes |= other.sizes
        self.labels |= other.labels
        self.unnamed_ids |= other.unnamed_ids
        self.classes |= other.classes
        self.unmatched += other.unmatched
        self.tightness = min(self.tightness, other.tightness)


@dataclass
class Summary:
    """What some captures show. Its size does not grow with their number."""

    labelers: dict[LabelerKey, Labeler] = field(default_factory=dict)
    labeler_sets: set[frozenset[LabelerKey]] = field(default_factory=set)
    """Each set of labelers that some capture has."""
    counted_labels: dict[str, set[tuple[int, str]]] = field(default_factory=dict)
    """The labels that each object count lists, by its id."""
    image_sizes: set[Size | None] = field(default_factory=set)
    images_in_files: set[str] = field(default_factory=set)
    """The ids of custom records whose images of the frame cannot be columns."""
    given_ids: int = 0
    """How many objects had no instance id."""
    has_children: bool = False
    has_custom_files: bool = False
    is_renumbered: bool = False
    """Whether gtpipe wrote the frames, and numbered their sequences in a row."""

    def absorb(self, other: "Summary") -> None:
        """Add what other captures show."""
        for key, labeler in other.labelers.items():
            if key not in self.labelers:
                self.labelers[key] = Labeler(labeler.kinds)
            self.labelers[key].absorb(labeler)
        for record_id, labels in other.counted_labels.items():
            self.counted_labels.setdefault(record_id, set()).update(labels)
        self.labeler_sets |= other.labeler_sets
        self.image_sizes |= other.image_sizes
        self.images_in_files |= other.images_in_files
        self.given_ids += other.given_ids
        self.has_children |= other.has_children
        self.has_custom_files |= other.has_custom_files
        self.is_renumbered |= other.is_renumbered

    def occur_together(self, a: LabelerKey, b: LabelerKey) -> bool:
        """Whether some capture has both labelers."""
        return any(a in labelers and b in labelers for labelers in self.labeler_sets)


def summarise(frame: Frame, camera: CameraCapture) -> Summary:
    """Return what one capture shows. Raises Damage."""
    has_image, hierarchy = frame.side_file(camera.node), Hierarchy(camera)
    is_renumbered = ORIGIN in frame.node.fields
    labelers = {key: _labeler(frame, camera, record) for key, record in camera.labelers.items()}
    for boxes in camera.of_type(record_types.BOXES2D):
        tightness = hierarchy.tightness(boxes)
        # A merged export states only the version of its first run.
        labelers[boxes.key].tightness = Tightness.NOTHING if is_renumbered else tightness
    images = custom_images.images_with_columns(frame, camera)
    labelers |= {(MAP.name, id_): Labeler((MAP,), {frame.image_size(camera.node)}) for id_ in images}
    return Summary(
        labelers=labelers,
        labeler_sets={frozenset(labelers)},
        counted_labels={record.id: _counted_labels(record) for record in camera.of_type(record_types.OBJECT_COUNT)},
        image_sizes={frame.image_size(camera.node)} if has_image else set(),
        images_in_files=custom_images.images_left_in_files(frame, camera, images),
        given_ids=camera.given_ids,
        has_children=bool(hierarchy.children),
        is_renumbered=is_renumbered,
    )


def _labeler(frame: Frame, camera: CameraCapture, record: Record) -> Labeler:
    labeler, objects = Labeler(record.type.kinds), record.objects
    if record.type.image and record.node.fields.get("filename"):
        labeler.sizes.add(frame.annotation_size(camera, record.node))
    labels = set()
    if record.type is record_types.SEMANTIC_MASK:
        labeler.classes.update(zip(LABEL_NAME.values(objects), map(tuple, CLASS_COLOR.values(objects)), strict=True))
    elif record.type is record_types.INSTANCE_MASK:
        labels = set(zip(objects.optional(LABEL_ID.key, INTEGER), objects.optional(LABEL_NAME.key, TEXT), strict=True))
    elif NAME_OR_NULL in record.type.fields:
        listed = _labels(record)
        labeler.unmatched, labels = listed.count(UNMATCHED), set(listed) - {UNMATCHED}
    elif LABEL_ID in record.type.fields:
        labeler.unnamed_ids.update(LABEL_ID.values(objects))
    labeler.labels.update(label for label in labels if None not in label)
    labeler.unnamed_ids.update(id_ for id_, name in labels if name is None and id_ is not None)
    return labeler


def _labels(record: Record) -> list[tuple[Any, Any]]:
    """Return each object's label id and name. The name may be None."""
    return list(zip(LABEL_ID.values(record.objects), NAME_OR_NULL.values(record.objects), strict=True))


def _counted_labels(count: Record) -> set[tuple[int, str]]:
    return {label for label in _labels(count) if None not in label}


def capture_warnings(frame: Frame, camera: CameraCapture) -> Iterator[str]:
    """Yield what reading the capture has to work around. Raises Damage."""
    for mask in camera.of_type(record_types.INSTANCE_MASK):
        colors = record_types.INSTANCE_COLOR.values(mask.objects)
        if len(set(map(tuple, colors))) < len(colors):
            yield "objects share a mask colour, and the lowest id gets the pixels"
            break
    images = (each.node for each in camera.labelers.values() if each.type.image and each.node.fields.get("filename"))
    if any(frame.annotation_size(camera, node) != frame.image_size(node) for node in images):
        yield "masks have their camera's size and not the one stated for them, and the file wins"
