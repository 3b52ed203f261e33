"""What writing SOLO needs to know besides the rows: which columns it can carry, and where each run came from."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export
from gtpipe.perception.exporters.common.numbering import Numbering
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.column_names import CAMERA, EXTRAS, METRICS, RGB
from gtpipe.perception.model.provenance import Provenance, pipelines, was_processed
from gtpipe.perception.model.schema import KEYS, Column, Schema, only
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.custom_images import is_custom_image
from gtpipe.perception.readers.solo.definitions import TOP_FILES, Definitions


@dataclass
class Origin:
    """What is known of one source run."""

    definitions: Definitions = field(default_factory=Definitions)
    is_solo: bool = False
    other_format: str | None = None
    """The run's format, if that is not one of Unity's."""
    renamed: Sequence[str] = ()
    """Columns that a merge made because this run's labeler clashed with another's."""


class Origins:
    """The columns that a SOLO export carries, and the runs that its rows come from."""

    def __init__(self, export: Export) -> None:
        self.roles = _roles(export.schema)
        """The column for each of rgb, alpha, camera, files, hierarchy, metrics and extras that there is."""
        fitting = filter(_is_as_read, export.schema.of_kind(*record_types.WRITTEN_AS))
        cameras = None, links.UNKNOWN, self.roles[CAMERA]
        self.labelers = {each.name: each for each in fitting if each.camera in cameras}
        """The columns that become annotations and metrics. Those of another camera have no place."""
        self.custom_images = {
            name for name, each in export.schema.items() if is_custom_image(each) and EXTRAS in self.roles
        }
        """They are written where `extras` has their annotations."""
        carried = {*self.labelers, *self.roles.values(), *self.custom_images}
        self.schema = export.schema.select(name for name in export.schema if name in carried)
        self.successors = {
            name: [each.name for each in links.successors(column, export.schema.values())]
            for name, column in self.labelers.items()
            if column.superseded_by
        }
        """For each labeler's column that is out of date, the columns that supersede it."""
        self.runs: Mapping[str, Origin] = _origins(export.provenance)
        self.was_processed, self.pipelines = was_processed(export.provenance), pipelines(export.provenance)

        sequences = Numbering(export.keys(), KEYS[:2])
        self.run_names = sequences.runs
        self.is_renumbered = len(self.run_names) > 1 or export.is_part
        self._numbers = sequences if self.is_renumbered else None
        is_whole = not self.pipelines and self._numbers is None and self.roles.keys() >= {EXTRAS, METRICS}
        self.is_verbatim = is_whole and all(self.runs[run].is_solo for run in self.run_names)
        """Whether the source's JSON is given back as it was. Otherwise it is made consistent and complete."""

    def value_of(self, row: Row, role: str) -> Any:
        """A row's value in the column that has a role, or None."""
        return row[self.roles[role]] if role in self.roles else None

    def sequence_number(self, run: str, sequence: int) -> int | None:
        """A sequence's number in the export. Merged runs and splits are renumbered, and one with no row has none."""
        return sequence if self._numbers is None else self._numbers.get((run, sequence))


def _roles(schema: Schema) -> dict[str, str]:
    roles = {name: name for name in (METRICS, EXTRAS) if name in schema and schema[name].kind == kinds.JSON}
    for kind in (kinds.RGB, kinds.ALPHA, kinds.CAMERA, kinds.FILES, kinds.HIERARCHY):
        fitting = list(filter(_is_as_read, links.up_to_date(schema.of_kind(kind))))
        named = [column for column in fitting if column.name == kind.name]
        if column := only(named or fitting, "SOLO has a place for one, so leave the others out with 'keep'."):
            roles[kind.name] = column.name
    images = [each for each in schema.of_kind(kinds.RGB, kinds.IMAGE) if each.kind == kinds.RGB or each.name == RGB]
    if images and RGB not in roles:
        raise ArgumentError(
            f"SOLO needs an up-to-date image of bytes, (H, W, 3), and '{images[0].name}' is "
            f"{images[0].element_type} {images[0].shape}. Export it as it is before 'normalize' or after a 'cast' to "
            "Byte, or leave it out with 'keep'."
        )
    if len(keys := schema.of_kind(*kinds.KEYS)) > len(KEYS):
        raise ArgumentError(
            f"SOLO has one image for a camera and step, but '{keys[-1].name}' tells several apart. Use `to='npz'`."
        )
    if CAMERA not in roles:
        raise ArgumentError("SOLO needs each capture's camera, and there is no such column. Name it in 'keep'.")
    return roles


def _is_as_read(column: Column) -> bool:
    """Whether a column has the form that readers give its kind. Raises if it has other units or axes."""
    usual = Column.of_kind(column.name, column.kind)
    for name in ("units", "axes"):
        if getattr(column, name) != getattr(usual, name):
            raise ArgumentError(
                f"SOLO cannot say that '{column.name}' has the {name} {getattr(column, name)}: its readers assume "
                f"{getattr(usual, name)}. Remove the step that changes them, or leave the column out with 'keep'."
            )
    if column.kind == kinds.FILES:
        return True
    has_form = all(getattr(column, name) == getattr(usual, name) for name in ("element_type", "dims", "encoding"))
    return has_form and column.shape[2:] in (usual.shape[2:], (None,))


def _origins(provenance: Provenance) -> Mapping[str, Origin]:
    origins: dict[str, Origin] = defaultdict(Origin)
    for record in provenance:
        if type(files := record.get("files")) is dict:
            origin = origins[str(record.get("run"))]
            origin.is_solo = record.get("format") == "solo"
            for name in files.keys() & TOP_FILES:
                with contextlib.suppress(Damage):
                    origin.definitions.take(name, files[name])
        elif "run" in record and "format" in record:
            origins[str(record["run"])].other_format = record["format"]
        for run, fit in record.get("merged", {}).items():
            origins[run].renamed = [*origins[run].renamed, *fit["renamed"].values()]
    return origins
