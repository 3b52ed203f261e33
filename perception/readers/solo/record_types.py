"""Unity's built-in annotations and metrics that fill columns. Each is declared here once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import pyarrow as pa

from gtpipe.perception.io.json_fields import (
    COLOR,
    INTEGER,
    NATURAL,
    NUMBER,
    QUATERNION,
    TEXT,
    VECTOR2,
    VECTOR3,
    Node,
    Objects,
    ValueType,
    choice,
    or_null,
)
from gtpipe.perception.model import kinds
from gtpipe.perception.model.kinds import Kind

NAMESPACE = "type.unity.com/unity.solo."
CAMERA_TYPE, GENERIC_METRIC_TYPE = NAMESPACE + "RGBCamera", NAMESPACE + "GenericMetric"

FieldValues = dict[str, list[Any]]
"""For each field of a column's records, its value for each object."""


@dataclass(frozen=True, eq=False)
class Field:
    """A key of an object in SOLO, and the field it fills: or several, one for each element of a vector."""

    key: str
    into: str | tuple[str, ...]
    holds: "ValueType | tuple[Field, ...]"
    """A value, or a list of objects with these fields. The first of them tells the objects apart."""
    is_optional: bool = False

    def values(self, objects: Objects) -> list[Any]:
        """Return its checked value for each object."""
        if not isinstance(self.holds, ValueType):
            return [read_fields(node.objects(self.key), self.holds) for node in objects.nodes()]
        return (objects.optional if self.is_optional else objects.required)(self.key, self.holds)


@dataclass(frozen=True, eq=False)
class RecordType:
    """A built-in annotation or metric: the kinds of the columns that it fills, and the fields of its objects."""

    name: str
    """The `@type`, after the namespace."""
    image: Kind | None = None
    objects: Kind | None = None
    list_key: str = "values"
    fields: tuple[Field, ...] = ()
    usually_constant: tuple[str, ...] = ()
    """Keys of each object that no column holds, and that Unity's own labeler never varies."""
    implied: Mapping[str, str] = field(default_factory=dict)
    """Values that follow from the column's kind."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of the columns that a record fills. Records with the same first kind can share them."""
        return tuple(kind for kind in (self.objects, self.image) if kind)


INSTANCE_ID = Field("instanceId", "instance_id", NATURAL)
LABEL_ID = Field("labelId", "label_id", INTEGER)
LABEL_NAME = Field("labelName", "label", TEXT)
OPTIONAL_ID, OPTIONAL_NAME = (replace(each, is_optional=True) for each in (LABEL_ID, LABEL_NAME))
INSTANCE_COLOR = Field("color", "color", COLOR)
CLASS_COLOR = Field("pixelValue", "color", COLOR)
VISIBLE_PIXELS = Field("visiblePixels", "visible_pixels", NATURAL)
NAME_OR_NULL = Field(LABEL_NAME.key, LABEL_NAME.into, or_null(TEXT))
UNMATCHED = 0, None
"""The label id and name that builds of 2020 give an object outside their table. A column has nulls for both."""
_LABELLED = (INSTANCE_ID, LABEL_ID, NAME_OR_NULL)
STRATEGY = "measurementStrategy"

BOXES2D = RecordType(
    "BoundingBox2DAnnotation",
    objects=kinds.BOXES2D,
    fields=(
        *_LABELLED,
        Field("origin", ("x", "y"), VECTOR2),
        Field("dimension", ("width", "height"), VECTOR2),
    ),
)
BOXES3D = RecordType(
    "BoundingBox3DAnnotation",
    objects=kinds.BOXES3D,
    fields=(
        *_LABELLED,
        Field("translation", "translation", VECTOR3),
        Field("size", "size", VECTOR3),
        Field("rotation", "rotation", QUATERNION),
    ),
    usually_constant=("velocity", "acceleration"),
)
_POINT = (
    Field("index", "index", INTEGER),
    Field("location", ("x", "y"), VECTOR2),
    Field("state", "state", INTEGER),
    Field("cameraCartesianLocation", "position", VECTOR3, is_optional=True),
)
KEYPOINTS = RecordType(
    "KeypointAnnotation",
    objects=kinds.KEYPOINTS,
    fields=(
        INSTANCE_ID,
        LABEL_ID,
        Field("pose", "pose", TEXT, is_optional=True),
        Field("keypoints", "points", _POINT),
    ),
)
INSTANCE_MASK = RecordType(
    "InstanceSegmentationAnnotation",
    image=kinds.INSTANCE,
    objects=kinds.INSTANCES,
    list_key="instances",
    # The legacy format lists no labels here.
    fields=(INSTANCE_ID, OPTIONAL_ID, OPTIONAL_NAME, INSTANCE_COLOR),
)
SEMANTIC_MASK = RecordType(
    "SemanticSegmentationAnnotation",
    image=kinds.SEMANTIC,
    list_key="instances",
    fields=(LABEL_NAME, CLASS_COLOR),
)
DEPTH = RecordType("DepthAnnotation", image=kinds.DEPTH, implied={STRATEGY: "Depth"})
RANGE = RecordType(DEPTH.name, image=kinds.RANGE, implied={STRATEGY: "Range"})
NORMAL = RecordType("NormalAnnotation", image=kinds.NORMAL)
POSITION = RecordType("PixelPositionAnnotation", image=kinds.POSITION)

OBJECT_INFO = RecordType(
    "RenderedObjectInfoMetric",
    objects=kinds.INSTANCES,
    fields=(INSTANCE_ID, LABEL_ID, Field("color", "color", COLOR, is_optional=True), VISIBLE_PIXELS),
)
OCCLUSION = RecordType(
    "OcclusionMetric",
    objects=kinds.OCCLUSION,
    fields=(
        INSTANCE_ID,
        Field("percentVisible", "percent_visible", NUMBER),
        Field("percentInFrame", "percent_in_frame", NUMBER),
        Field("visibilityInFrame", "visibility_in_frame", NUMBER),
    ),
)
OBJECT_COUNT = RecordType("ObjectCountMetric", fields=(LABEL_ID, NAME_OR_NULL))
"""It fills no column, but lists a whole label table."""

WRITTEN_AS = {
    kinds.BOXES2D: (BOXES2D, "bounding box"),
    kinds.BOXES3D: (BOXES3D, "bounding box 3D"),
    kinds.KEYPOINTS: (KEYPOINTS, "keypoints"),
    kinds.INSTANCE: (INSTANCE_MASK, "instance segmentation"),
    kinds.SEMANTIC: (SEMANTIC_MASK, "semantic segmentation"),
    kinds.DEPTH: (DEPTH, "Depth"),
    kinds.RANGE: (RANGE, "Range"),
    kinds.NORMAL: (NORMAL, "Normal"),
    kinds.POSITION: (POSITION, "PixelPosition"),
    kinds.INSTANCES: (OBJECT_INFO, "RenderedObjectInfo"),
    kinds.OCCLUSION: (OCCLUSION, "Occlusion"),
}
"""The type that a column is written as, and the id that it gets if the source gave it none."""

_ANNOTATIONS = {
    NAMESPACE + known.name: known
    for known in (BOXES2D, BOXES3D, KEYPOINTS, INSTANCE_MASK, SEMANTIC_MASK, DEPTH, NORMAL, POSITION)
}
_METRICS = {NAMESPACE + known.name: known for known in (OBJECT_INFO, OCCLUSION, OBJECT_COUNT)}
DEFINED_WITH_LABELS = tuple(NAMESPACE + known.name for known in (BOXES2D, BOXES3D, INSTANCE_MASK))
_STRATEGIES = choice({known.implied[STRATEGY].casefold(): known for known in (DEPTH, RANGE)})


def annotation_type(annotation: Node) -> RecordType | None:
    """Return an annotation's built-in type, or None for a custom one."""
    known = _ANNOTATIONS.get(annotation.required("@type", TEXT))
    if known is DEPTH:
        # Before 1.0 there was no such field, and depth was measured along the ray.
        return annotation.optional(STRATEGY, _STRATEGIES) or RANGE
    return known


def metric_type(metric: Node) -> RecordType | None:
    """Return a metric's built-in type. None for a custom one, and where SOLO 0.8 wrote an object for the list."""
    known = _METRICS.get(metric.optional("@type", TEXT))
    return None if known is None or type(metric.fields.get(known.list_key)) is dict else known


def read_fields(objects: Objects, fields: tuple[Field, ...]) -> FieldValues:
    """Return the checked values of these fields of a list of objects."""
    return named({declared: declared.values(objects) for declared in fields})


def named(checked: Mapping[Field, list[Any]]) -> FieldValues:
    """Return the values of some fields under the names that they have in a column."""
    found: FieldValues = {}
    for declared, values in checked.items():
        if isinstance(declared.into, str):
            found[declared.into] = values
        else:
            found |= {name: list(map(itemgetter(at), values)) for at, name in enumerate(declared.into)}
    return found


def as_records(values: FieldValues, list_type: pa.ListType) -> list[tuple[Any, ...]]:
    """Return one value of `list_type`, as the tuples that Arrow converts fastest. Fields not given are null."""
    count = len(next(iter(values.values())))
    ordered = []
    for wanted in list_type.value_type:
        column = values.get(wanted.name) or [None] * count
        if column and type(column[0]) is dict:
            column = [as_records(inner, wanted.type) for inner in column]
        ordered.append(column)
    return list(zip(*ordered, strict=True))
