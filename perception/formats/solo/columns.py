"""From the labelers that a scan found to columns: which share one, what it is called, and its labels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from gtpipe.perception import kinds
from gtpipe.perception.element_type import ElementType
from gtpipe.perception.formats.colors import BACKGROUND
from gtpipe.perception.formats.decoders import Size
from gtpipe.perception.formats.solo.frames import LabelerKey
from gtpipe.perception.formats.solo.scan import Color, Labeler, Scan
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column, Schema

_KIND_ORDER = (
    *(kinds.RGB, kinds.ALPHA, kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE),
    *(kinds.NORMAL, kinds.POSITION, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.INSTANCES),
    kinds.OCCLUSION,
)
FILES = kinds.FILES.name
RGB, ALPHA, CAMERA, METRICS, EXTRAS = kinds.RGB.name, kinds.ALPHA.name, kinds.CAMERA.name, "metrics", "extras"


@dataclass(frozen=True)
class Target:
    """Where a labeler's records go, and what is needed to put them there."""

    image: Column | None
    objects: Column | None
    names: Mapping[int, str]
    """For records that give only a label id."""
    class_ids: Mapping[str, int]


class _Member(NamedTuple):
    """A labeler, with its label table settled."""

    key: LabelerKey
    seen: Labeler
    labels: dict[int, str]
    template: Any


def plan_columns(scan: Scan) -> tuple[Schema, dict[LabelerKey, Target]]:
    columns = []
    if scan.picture_sizes:
        size = _common_size(scan.picture_sizes)
        columns += [Column.of_kind(kind.name, kind, *size) for kind in (kinds.RGB, kinds.ALPHA)]
    by_kind = defaultdict(list)
    for member in _members(scan):
        by_kind[member.key[0]].append(member)

    targets: dict[LabelerKey, Target] = {}
    for members in by_kind.values():
        groups = _groups(members, scan)
        for group in groups:
            image, objects = _columns(group, suffix=f"_{group[0].key[1]}" if len(groups) > 1 else "")
            columns += [column for column in (image, objects) if column]
            class_ids = {name: id_ for id_, name in image.labels.items()} if image else {}
            targets |= {member.key: Target(image, objects, member.labels, class_ids) for member in group}
    columns.sort(key=lambda column: (_KIND_ORDER.index(column.kind), column.name))
    columns += [Column.of_kind(CAMERA, kinds.CAMERA), Column(METRICS, kinds.JSON), Column(EXTRAS, kinds.JSON)]
    if scan.has_custom_files:
        columns.append(Column(FILES, kinds.FILES, ElementType.BYTE, (None,)))
    return Schema(columns), targets


def _members(scan: Scan) -> list[_Member]:
    defined = scan.definitions.labels
    names = defaultdict(set)
    for table in (scan.counted_labels, *defined.values(), *(seen.labels for seen in scan.labelers.values())):
        for label_id, name in table:
            names[label_id].add(name)

    members = []
    for key, seen in sorted(scan.labelers.items()):
        record_id = key[1]
        labels: dict[int, str] = {}
        for label_id, name in (*defined.get(record_id, ()), *sorted(seen.labels)):
            if labels.setdefault(label_id, name) != name:
                scan.troubles.add(
                    "label ids have several names, and the label table gives the first",
                    f"{label_id} of '{record_id}' is '{labels[label_id]}' and '{name}'",
                )
        borrowed = {id_: min(names[id_]) for id_ in seen.unnamed_ids if len(names[id_]) == 1}
        _note_shared_colors(seen.classes, scan)
        members.append(_Member(key, seen, borrowed | labels, scan.definitions.templates.get(record_id)))
    return members


def _note_shared_colors(classes: set[tuple[str, Color]], scan: Scan) -> None:
    owners: dict[Color, str] = {BACKGROUND: "the background"}
    for name, color in sorted(classes):
        if color in owners:
            scan.troubles.add(
                "semantic labels share a colour, and the first gets the pixels",
                f"{owners[color]} and '{name}'",
            )
        owners.setdefault(color, f"'{name}'")


def _groups(members: list[_Member], scan: Scan) -> list[list[_Member]]:
    """The labelers of one kind, by the column that they fill."""

    def can_share(a: _Member, b: _Member) -> bool:
        return (
            frozenset((a.key, b.key)) not in scan.met
            and a.template == b.template
            and all(b.labels.get(label_id, name) == name for label_id, name in a.labels.items())
        )

    if all(can_share(a, b) for a, b in combinations(members, 2)):
        return [members]
    # With several columns to choose from, tables that merely do not clash are no sign of the same labeler.
    groups: list[list[_Member]] = []
    for member in members:
        for group in groups:
            if all(can_share(member, other) and member.labels == other.labels for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def _columns(group: list[_Member], suffix: str) -> tuple[Column | None, Column | None]:
    """The group's column of images and its column of objects."""
    seen = Labeler(())
    for member in group:
        seen.absorb(member.seen)
    labels = dict(sorted(label for member in group for label in member.labels.items()))
    details: dict[str, Any] = {}
    if kinds.KEYPOINTS in seen.kinds and group[0].template:
        details["template"] = group[0].template
    if kinds.SEMANTIC in seen.kinds:
        palette: dict[str, list[int]] = {}
        for name, color in sorted(seen.classes):
            palette.setdefault(name, list(color))
        labels, details["palette"] = dict(enumerate(palette, 1)), palette

    def column(kind: Kind, **fields: Any) -> Column:
        size = _common_size(seen.sizes)
        return Column.of_kind(kind.name + suffix, kind, *size, labels=labels, details=details, **fields)

    objects = next((column(kind) for kind in seen.kinds if kind.arrow_type), None)
    listed_in = objects.name if objects else None
    return next((column(kind, objects=listed_in) for kind in seen.kinds if kind.element_type), None), objects


def _common_size(sizes: Iterable[Size | None]) -> tuple[int | None, int | None]:
    heights, widths = ({size[axis] for size in sizes if size} for axis in (0, 1))
    return heights.pop() if len(heights) == 1 else None, widths.pop() if len(widths) == 1 else None
