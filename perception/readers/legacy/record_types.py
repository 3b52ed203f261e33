"""The legacy spelling of each built-in annotation and metric, and how to tell them apart."""

from dataclasses import dataclass, replace
from typing import Any

from gtpipe.perception.io import json_fields
from gtpipe.perception.io.json_fields import NATURAL, NUMBER, TEXT, JsonObject, Objects, ValueType
from gtpipe.perception.readers.solo import record_types as solo


def named(parts: str, vector: ValueType) -> ValueType:
    """Return the type of a vector that early builds wrote as a list, and later ones as an object with these parts."""

    def convert(values: list[Any]) -> list[Any]:
        return vector.convert([[each.get(part) for part in parts] if type(each) is dict else each for each in values])

    return ValueType(f"{vector.expected}, or an object with {', '.join(parts)}", convert)


XYZ, XYZW = named("xyz", json_fields.VECTOR3), named("xyzw", json_fields.QUATERNION)
_VECTORS = {json_fields.VECTOR3: XYZ, json_fields.QUATERNION: XYZW, json_fields.COLOR: named("rgba", json_fields.COLOR)}
# Ids are GUIDs or names, but numbers in datasets that people made themselves.
ID = ValueType(TEXT.expected, lambda ids: TEXT.convert([str(each) if type(each) is int else each for each in ids]))


@dataclass(frozen=True)
class Key:
    """A key of a SOLO object, and the legacy key that fills it: or several, one for each element of a vector."""

    solo: str
    legacy: tuple[str, ...]
    holds: "ValueType | tuple[Key, ...]"
    is_optional: bool = False

    def values(self, objects: Objects) -> list[Any]:
        """Return its checked value for each object."""
        if not isinstance(self.holds, ValueType):
            return [translated(node.objects(self.legacy[0]), self.holds) for node in objects.nodes()]
        read = objects.optional if self.is_optional else objects.required
        parts = [read(key, self.holds) for key in self.legacy]
        if len(parts) == 1:
            return parts[0]
        return [None if None in vector else list(vector) for vector in zip(*parts, strict=True)]


def translated(objects: Objects, keys: tuple[Key, ...]) -> list[JsonObject]:
    """Return the objects in SOLO's spelling. Other fields stay as they are."""
    known = {name for key in keys for name in key.legacy}
    results = [{name: value for name, value in item.items() if name not in known} for item in objects.items]
    for key in keys:
        for result, value in zip(results, key.values(objects), strict=True):
            if value is not None or not key.is_optional:
                result[key.solo] = value
    return results


@dataclass(frozen=True, eq=False)
class LegacyType:
    """A built-in annotation or metric, as the legacy format spells it."""

    solo: solo.RecordType
    name: str
    """The name of its definition, in lower case."""
    default_id: str
    """The id of its definition up to 0.9, by which a run without definitions is still read."""
    keys: tuple[Key, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Types are compared by identity, so a pickled one must come back as the same object.
        return _declared, (self.name,)

    def fits(self, values: Any) -> bool:
        """Whether a record's `values` have the fields of this type."""
        required = {name for key in self.keys if not key.is_optional for name in key.legacy}
        first = values[0] if type(values) is list and values else None
        # A colour alone is too little to go by.
        if required == {"color"}:
            required.add("instance_id")
        return bool(required) and type(first) is dict and first.keys() >= required


def _keys(fields: tuple[solo.Field, ...], **renamed: str) -> tuple[Key, ...]:
    """Return the legacy keys of SOLO's fields. They are named as the columns' fields are, unless `renamed`."""
    keys = []
    for field in fields:
        names = (_RENAMED | renamed).get(field.key, field.into)
        if isinstance(names, tuple):
            key = Key(field.key, names, NUMBER)
        elif isinstance(field.holds, ValueType):
            key = Key(field.key, (names,), _VECTORS.get(field.holds, field.holds))
        else:
            key = Key(field.key, (names,), _keys(field.holds))
        keys.append(replace(key, is_optional=field.is_optional or field is solo.INSTANCE_ID))
    return tuple(keys)


_RENAMED: dict[str, str | tuple[str, ...]] = {
    "labelName": "label_name",
    "keypoints": "keypoints",
    "cameraCartesianLocation": ("camera_x", "camera_y", "camera_z"),
}
_MOTION = tuple(Key(name, (name,), XYZ, is_optional=True) for name in solo.BOXES3D.usually_constant)
_BOX_2D, _BOX_3D = _keys(solo.BOXES2D.fields), (*_keys(solo.BOXES3D.fields), *_MOTION)
_LISTED, _INFO = _keys(solo.INSTANCE_MASK.fields), _keys(solo.OBJECT_INFO.fields, color="instance_color")
_COUNT = *_keys(solo.OBJECT_COUNT.fields), Key("count", ("count",), NATURAL)

BOXES2D = LegacyType(solo.BOXES2D, "bounding box", "f9f22e05-443f-4602-a422-ebe4ea9b55cb", _BOX_2D)
BOXES3D = LegacyType(solo.BOXES3D, "bounding box 3d", "0bfbe00d-00fa-4555-88d1-471b58449f5c", _BOX_3D)
KEYPOINTS = LegacyType(
    solo.KEYPOINTS, "keypoints", "8b3ef246-daa7-4dd5-a0e8-a943f6e7f8c2", _keys(solo.KEYPOINTS.fields)
)
INSTANCE_MASK = LegacyType(solo.INSTANCE_MASK, "instance segmentation", "1ccebeb4-5886-41ff-8fe0-f911fa8cbcdf", _LISTED)
SEMANTIC_MASK = LegacyType(solo.SEMANTIC_MASK, "semantic segmentation", "12f94d8d-5425-4deb-9b21-5e53ad957d66")
OBJECT_COUNT = LegacyType(solo.OBJECT_COUNT, "object count", "51da3c27-369d-4929-aea6-d01614635ce2", _COUNT)
OBJECT_INFO = LegacyType(solo.OBJECT_INFO, "rendered object info", "5ba92024-b3b7-41a7-9d3f-c03a6a8ddd01", _INFO)
# It came with SOLO, and is spelled as there.
_FRACTIONS = _keys(tuple(replace(field, into=field.key) for field in solo.OCCLUSION.fields))
OCCLUSION = LegacyType(solo.OCCLUSION, "occlusion", "Occlusion", _FRACTIONS)

ANNOTATIONS = BOXES2D, BOXES3D, KEYPOINTS, INSTANCE_MASK, SEMANTIC_MASK
METRICS = OBJECT_COUNT, OBJECT_INFO, OCCLUSION


def _declared(name: str) -> LegacyType | None:
    return named_type((*ANNOTATIONS, *METRICS), name)


def named_type(choices: tuple[LegacyType, ...], definition_id: str, name: Any = None) -> LegacyType | None:
    """Return the type that a definition's id or name stands for."""
    names = {definition_id.casefold(), str(name).casefold()}
    return next((each for each in choices if names & {each.name, each.default_id.casefold()}), None)


def shown_type(choices: tuple[LegacyType, ...], record: JsonObject) -> LegacyType | None:
    """Return the type whose fields a record has."""
    filename, values = record.get("filename"), record.get("values")
    # A semantic mask has no fields of its own, but Unity always puts it in a folder of this name.
    if not values and type(filename) is str and filename.casefold().startswith("semanticsegmentation"):
        return SEMANTIC_MASK if SEMANTIC_MASK in choices else None
    return next((each for each in choices if each.fits(values) and (filename or not each.solo.image)), None)
