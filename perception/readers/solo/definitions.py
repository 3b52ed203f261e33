"""The four files at the top of a run, which Unity writes only when the run ends cleanly."""

from itertools import chain
from typing import Any

from gtpipe.perception.io.json_fields import INTEGER, TEXT, JsonObject, Node
from gtpipe.perception.io.source_files import check_depth, printable
from gtpipe.perception.labels.classes import read_stated_absent, read_stated_table
from gtpipe.perception.model.provenance import pipelines
from gtpipe.perception.model.schema import LabelTable
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.views.scenes import SCENES_KEY

METADATA = "metadata.json"
SENSORS, ANNOTATIONS, METRICS = (f"{what}_definitions.json" for what in ("sensor", "annotation", "metric"))
TOP_FILES = (METADATA, SENSORS, ANNOTATIONS, METRICS)
MIRRORED_KEY = "gtpipeMirrored"
"""In the definition of 3D boxes that gtpipe wrote after a flip."""
APPROXIMATE_KEY = "gtpipeApproximate"
"""In the definition of an instance mask that gtpipe wrote, and that may lie a pixel off the image."""

_OBJECT_INFO = record_types.NAMESPACE + record_types.OBJECT_INFO.name
_FLIPS = "flip", "random_flip"
_BOILERPLATE = ("@type", "description")


def list_key(file_name: str) -> str:
    """Return the field under which a definitions file has its entries."""
    return file_name.replace("_definitions.json", "Definitions")


class Definitions:
    """What the top files say. Records are joined to their definitions by id: early builds' types differ."""

    def __init__(self) -> None:
        self.files: dict[str, JsonObject] = {}
        """The content of each top file, by name. The other tables are by definition id."""
        self.labels: dict[str, list[tuple[int, str]]] = {}
        self.stated_tables: dict[str, tuple[LabelTable, dict[int, str]]] = {}
        """The label tables of a run that gtpipe wrote, where Unity's fields cannot say how the classes are numbered."""
        self.absent_classes: dict[str, set[str]] = {}
        """The classes of each stated table that only a user's list of classes put there."""
        self.class_names: dict[str, set[str]] = {}
        """The classes of each semantic mask whose definition has a palette, as in the legacy format."""
        self.templates: dict[str, JsonObject] = {}
        self._boilerplate: dict[str, dict[str, JsonObject]] = {}

    @property
    def states_scenes(self) -> bool:
        """Whether gtpipe wrote the run, and stated its scenes, its split and its mirroring. Older exports do not."""
        return SCENES_KEY in self.files.get(METADATA, {})

    def take(self, name: str, content: Any) -> None:
        """Take in one top file; or raise Damage, and take in none of it."""
        top = Node(content)
        check_depth(top.fields)
        if name != METADATA:
            by_id = {entry.required("id", TEXT): entry for entry in top.objects(list_key(name)).nodes()}
            stated = {id_: table for id_, entry in by_id.items() if (table := read_stated_table(entry.fields))}
            if name == ANNOTATIONS:
                self.labels |= {id_: labels for id_, entry in by_id.items() if (labels := _label_table(entry))}
                templates = ((id_, entry.fields.get("template")) for id_, entry in by_id.items())
                self.templates = {id_: template for id_, template in templates if type(template) is dict}
                self.class_names = {id_: names for id_, entry in by_id.items() if (names := _palette_names(entry))}
            elif name == METRICS:
                infos = {id_: each for id_, each in by_id.items() if each.fields.get("@type") == _OBJECT_INFO}
                self.labels = {id_: _label_table(entry) for id_, entry in infos.items()} | self.labels
            self.stated_tables |= stated
            self.absent_classes |= {id_: set(read_stated_absent(by_id[id_].fields)) for id_ in stated}
            self._boilerplate[name] = {
                id_: {key: entry.fields[key] for key in _BOILERPLATE if key in entry.fields}
                for id_, entry in by_id.items()
            }
        self.files[name] = top.fields

    def has_flag(self, record_id: str, key: str) -> bool:
        """Whether an annotation's definition has this field set to true."""
        entries = self.files.get(ANNOTATIONS, {}).get(list_key(ANNOTATIONS)) or ()
        return any(entry["id"] == record_id and entry.get(key) is True for entry in entries)

    def may_be_mirrored(self, record_id: str) -> bool:
        """Whether gtpipe wrote these 3D boxes after a flip, so that they may be no poses of their models."""
        if self.states_scenes:
            return self.has_flag(record_id, MIRRORED_KEY)
        # An older export only lists the steps that were applied.
        steps = (each["step"] for each in pipelines([{"files": self.files}]) if type(each.get("step")) is list)
        return any(type(step) is dict and step.get("use") in _FLIPS for step in chain.from_iterable(steps))

    def boilerplate(self, file: str, record_id: Any) -> JsonObject:
        """Return the fields that a record repeats from its definition in `file`."""
        return self._boilerplate.get(file, {}).get(record_id, {}) if type(record_id) is str else {}


def spec_with(entry: Node, field: str) -> list[Node]:
    """Return the entries of a definition's `spec`, if all have that field. A custom annotation's may be anything."""
    spec = entry.fields.get("spec")
    is_wanted = type(spec) is list and all(type(each) is dict and field in each for each in spec)
    return entry.objects("spec").nodes() if is_wanted else []


def _label_table(entry: Node) -> list[tuple[int, str]]:
    """Return the ids and names that a definition lists. Those of a built-in type have to be valid."""
    is_built_in = entry.fields.get("@type") in record_types.DEFINED_WITH_LABELS
    labels = entry.objects("spec").nodes() if is_built_in else spec_with(entry, "label_name")
    if not (is_built_in or all(type(label.fields.get("label_id")) is int for label in labels)):
        return []
    return [(label.required("label_id", INTEGER), label.required("label_name", TEXT)) for label in labels]


def _palette_names(entry: Node) -> set[str]:
    spec = entry.fields.get("spec")
    colored = [each for each in spec if type(each) is dict and "pixel_value" in each] if type(spec) is list else []
    return {name for each in colored if type(name := each.get("label_name")) is str and name == printable(name)}
