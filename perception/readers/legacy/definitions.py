"""A legacy run's definitions, and the same in SOLO's shape."""

from collections.abc import Callable, Mapping
from typing import Any

from gtpipe.perception.io.json_fields import INTEGER, NUMBER, TEXT, JsonObject, Node, vector
from gtpipe.perception.io.source_files import Damage, check_depth, read_json
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.legacy import record_types
from gtpipe.perception.readers.legacy.record_types import ID, LegacyType
from gtpipe.perception.readers.solo import definitions as solo
from gtpipe.perception.readers.solo.record_types import CAMERA_TYPE, GENERIC_METRIC_TYPE, NAMESPACE

ANNOTATIONS, METRICS, SENSORS, EGOS = "annotation_definitions", "metric_definitions", "sensors", "egos"

_CUSTOM_ANNOTATION_TYPE = NAMESPACE + "Annotation"
_FRACTIONS = record_types.named("rgba", vector(4, NUMBER))


class LegacyDefinitions:
    """The definitions by id. A type comes from its definition's name, or else from the fields of its records."""

    def __init__(self) -> None:
        self.types: dict[str, dict[str, LegacyType]] = {ANNOTATIONS: {}, METRICS: {}}
        self.entries: dict[str, dict[str, JsonObject]] = {name: {} for name in (ANNOTATIONS, METRICS, SENSORS, EGOS)}
        self.palettes: dict[str, list[JsonObject]] = {}
        self.templates: dict[str, JsonObject] = {}
        self.labels: dict[str, dict[str, dict[int, str]]] = {ANNOTATIONS: {}, METRICS: {}}

    def load(self, path: Location) -> None:
        """Take in one file; or raise Damage, and take in none of it."""
        name, top = path.stem.casefold(), Node(read_json(path))
        check_depth(top.fields)
        if type(entries := top.fields.get(name)) is list:
            top.fields[name] = [entry for entry in entries if entry is not None]  # a custom annotation in 0.10
        nodes = {entry.required("id", ID): entry for entry in top.objects(name).nodes()}
        labels = _found(_labels, nodes) if name in self.labels else {}
        if name == ANNOTATIONS:
            self.palettes, self.templates = _found(_palette, nodes), _found(_template, nodes)
        if name in self.labels:
            self.labels[name] = labels
        self.entries[name] = {id_: entry.fields for id_, entry in nodes.items()}

    def learn(self, file: str, definition_id: str, record: JsonObject) -> None:
        """Settle the type of an id, if its name or this record shows it."""
        if definition_id not in self.types[file]:
            choices = record_types.ANNOTATIONS if file == ANNOTATIONS else record_types.METRICS
            name = self.entries[file].get(definition_id, {}).get("name")
            known = record_types.named_type(choices, definition_id, name) or record_types.shown_type(choices, record)
            if file == ANNOTATIONS and definition_id in self.palettes:
                known = record_types.SEMANTIC_MASK
            if known:
                self.types[file][definition_id] = known

    def solo_type(self, file: str, definition_id: str) -> str:
        """Return the `@type` that SOLO gives the records of an id."""
        if known := self.types[file].get(definition_id):
            return NAMESPACE + known.solo.name
        stated = self.entries[file].get(definition_id, {}).get("@type")
        custom = _CUSTOM_ANNOTATION_TYPE if file == ANNOTATIONS else GENERIC_METRIC_TYPE
        return stated if type(stated) is str else custom

    def as_solo(self) -> dict[str, JsonObject]:
        """Return the definitions as SOLO's top files, by name."""
        for file in self.types:
            for id_ in self.entries[file]:
                self.learn(file, id_, {})
        annotations, metrics = (
            [{**entry, "@type": self.solo_type(file, id_), "id": id_} for id_, entry in self.entries[file].items()]
            for file in (ANNOTATIONS, METRICS)
        )
        for entry in annotations:
            if entry["id"] in self.templates:
                entry["template"] = self.templates[entry["id"]]
        sensors = [{**entry, "@type": CAMERA_TYPE, "id": id_} for id_, entry in self.entries[SENSORS].items()]
        lists = {solo.SENSORS: sensors, solo.ANNOTATIONS: annotations, solo.METRICS: metrics}
        files: dict[str, JsonObject] = {name: {solo.list_key(name): each} for name, each in lists.items() if each}
        return files | ({solo.METADATA: {EGOS: list(self.entries[EGOS].values())}} if self.entries[EGOS] else {})


def _found(read: Callable[[Node], Any], entries: Mapping[str, Node]) -> dict[str, Any]:
    """Return what `read` finds in each entry, where it finds anything."""
    return {id_: found for id_, entry in entries.items() if (found := read(entry))}


def _labels(entry: Node) -> Any:
    named = [each for each in solo.spec_with(entry, "label_id") if each.fields.get("label_name") is not None]
    return {each.required("label_id", INTEGER): each.required("label_name", TEXT) for each in named}


def _palette(entry: Node) -> Any:
    return [
        {"labelName": each.required("label_name", TEXT), "pixelValue": _color(each, "pixel_value")}
        for each in solo.spec_with(entry, "pixel_value")
    ]


def _template(entry: Node) -> Any:
    def colored(template: Node, key: str) -> list[JsonObject]:
        nodes = template.objects(key).nodes()
        return [each.fields | ({"color": _color(each, "color")} if "color" in each.fields else {}) for each in nodes]

    for template in solo.spec_with(entry, "key_points"):
        return {
            "templateId": template.fields.get("template_id"),
            "templateName": template.fields.get("template_name"),
            "keypoints": colored(template, "key_points"),
            "skeleton": colored(template, "skeleton"),
        }
    return None


def _color(node: Node, key: str) -> list[int]:
    """Return a colour as bytes. Definitions give fractions, and in later builds sometimes bytes."""
    channels = node.required(key, _FRACTIONS)
    if not all(0 <= channel <= 255 for channel in channels):
        raise Damage(f"{node.place_of(key)} is not a colour")
    scale = 255 if max(channels) <= 1 else 1
    return [round(scale * channel) for channel in channels]
