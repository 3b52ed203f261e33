"""From the labelers that a scan found to columns: which share one, what it is called, and which mask it goes with."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any, NamedTuple

from gtpipe.perception.codecs.colors import BACKGROUND
from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.labels.classes import with_absent
from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import CAMERA, EXTRAS, FILES, HIERARCHY, METRICS
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column, LabelTable, Schema
from gtpipe.perception.readers.solo import custom_images
from gtpipe.perception.readers.solo.definitions import APPROXIMATE_KEY, METADATA
from gtpipe.perception.readers.solo.frames import LabelerKey
from gtpipe.perception.readers.solo.hierarchy import is_tight
from gtpipe.perception.readers.solo.label_tables import LabelTables, Table
from gtpipe.perception.readers.solo.scan import Color, Labeler, Scan

_KIND_ORDER = (
    *(kinds.RGB, kinds.ALPHA, kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.NORMAL, kinds.POSITION),
    *(kinds.MAP, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.INSTANCES, kinds.OCCLUSION),
)


@dataclass(frozen=True)
class Target:
    """Where a labeler's records go, and what is needed to put them there."""

    image: Column | None
    objects: Column | None
    names: Mapping[int, str]
    """The name of each label id, for records that give only the id."""
    class_ids: Mapping[str, int]
    """The id of each class name, for a semantic mask."""


class _Member(NamedTuple):
    """A labeler, with its label table settled."""

    key: LabelerKey
    seen: Labeler
    table: Table
    template: Any

    @property
    def id(self) -> str:
        return self.key[1]


def plan_columns(scan: Scan, tables: LabelTables) -> tuple[Schema, dict[LabelerKey, Target]]:
    """Return a run's schema, and where each labeler's records go."""
    by_kind = defaultdict(list)
    for key, seen in sorted(scan.summary.labelers.items()):
        kind, record_id = key
        template = scan.definitions.templates.get(record_id)
        by_kind[kind].append(_Member(key, seen, tables.of_labeler(record_id, seen), template))
    targets = _custom_targets(by_kind.pop(kinds.MAP.name, []), scan)
    for members in by_kind.values():
        groups = _groups(members, scan)
        for group in groups:
            image, objects = _columns(group, f"_{group[0].id}" if len(groups) > 1 else "", scan, tables)
            class_ids = {name: id_ for id_, name in sorted(image.labels.items(), reverse=True)} if image else {}
            targets |= {member.key: Target(image, objects, member.table.labels, class_ids) for member in group}

    columns = _linked_to_masks(targets, scan)
    if scan.summary.image_sizes:
        size = _common_size(scan.summary.image_sizes)
        columns += [Column.of_kind(kind.name, kind, *size) for kind in (kinds.RGB, kinds.ALPHA)]
    columns.sort(key=lambda column: (_KIND_ORDER.index(column.kind), column.name))
    if scan.summary.has_children:
        masks = [column.name for column in columns if column.kind == kinds.INSTANCE]
        columns.append(Column.of_kind(HIERARCHY, kinds.HIERARCHY, mask=masks[0] if len(masks) > 1 else None))
    columns += [Column.of_kind(CAMERA, kinds.CAMERA), Column(METRICS, kinds.JSON), Column(EXTRAS, kinds.JSON)]
    if scan.summary.has_custom_files:
        details = {kinds.FRAME_IMAGES: sorted(scan.summary.images_in_files)}
        columns.append(Column(FILES, kinds.FILES, ElementType.BYTE, (None,), details=details))
    return Schema(columns), targets


def _custom_targets(members: Sequence[_Member], scan: Scan) -> dict[LabelerKey, Target]:
    """Give custom labelers' images their columns. A second camera's labeler, `<id>_0`, shares that of `<id>`."""
    groups: dict[str, list[_Member]] = {}
    for member in members:
        stem, _, number = member.id.rpartition("_")
        is_repeat = number.isdigit() and stem in groups
        is_repeat = is_repeat and not any(scan.summary.occur_together(member.key, other.key) for other in groups[stem])
        groups.setdefault(stem if is_repeat else member.id, []).append(member)
    targets: dict[LabelerKey, Target] = {}
    for record_id, group in groups.items():
        column = custom_images.image_column(record_id, *_common_size(_as_one(group).sizes))
        targets |= {member.key: Target(column, None, {}, {}) for member in group}
    return targets


def _groups(members: list[_Member], scan: Scan) -> list[list[_Member]]:
    """Group the labelers of one kind by the column that they fill."""

    def can_share(a: _Member, b: _Member) -> bool:
        return (
            not scan.summary.occur_together(a.key, b.key)
            and a.template == b.template
            and all(b.table.labels.get(label_id, name) == name for label_id, name in a.table.labels.items())
        )

    if all(can_share(a, b) for a, b in combinations(members, 2)):
        return [members]
    # With several columns to choose from, tables that merely do not clash are no sign of the same labeler.
    groups: list[list[_Member]] = []
    for member in members:
        for group in groups:
            if all(can_share(member, other) and member.table.labels == other.table.labels for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def _as_one(group: Sequence[_Member]) -> Labeler:
    seen = Labeler(())
    for member in group:
        seen.absorb(member.seen)
    return seen


def _columns(group: list[_Member], suffix: str, scan: Scan, tables: LabelTables) -> tuple[Column | None, Column | None]:
    """Return a group's column of images and its column of objects. It may lack either."""
    seen = _as_one(group)
    sources = {member.table.source for member in group if member.table.labels} or {group[0].table.source}
    labels = dict(sorted(label for member in group for label in member.table.labels.items()))
    table = Table(labels, sources.pop() if len(sources) == 1 else LabelTable.SEEN)
    details: dict[str, Any] = {}
    if kinds.KEYPOINTS in seen.kinds and group[0].template:
        details["template"] = group[0].template
    if kinds.BOXES3D in seen.kinds and any(scan.definitions.may_be_mirrored(member.id) for member in group):
        details["mirrored"] = True
    if any(scan.definitions.has_flag(member.id, APPROXIMATE_KEY) for member in group):
        details[kinds.APPROXIMATE] = True
    if kinds.SEMANTIC in seen.kinds:
        palette = details["palette"] = {}
        for name, color in sorted(seen.classes):
            palette.setdefault(name, list(color))
        table = tables.of_classes(table, [member.id for member in group], palette)
        _note_shared_colors(seen.classes, table.labels, scan)
    absent = (scan.definitions.absent_classes.get(member.id, set()) for member in group)
    details = with_absent(details, set.intersection(*absent))
    metadata = scan.definitions.files.get(METADATA, {})
    tight = kinds.BOXES2D in seen.kinds and not scan.summary.has_children and is_tight(seen.tightness, metadata)
    height, width = _common_size(seen.sizes)

    def column(kind: Kind, **fields: Any) -> Column:
        fields |= {"labels": table.labels, "label_table": table.source, "details": details, "tight": tight}
        return Column.of_kind(kind.name + suffix, kind, height, width, **fields)

    objects = next((column(kind) for kind in seen.kinds if kind.arrow_type), None)
    listed_in = objects.name if objects else None
    return next((column(kind, objects=listed_in) for kind in seen.kinds if kind.element_type), None), objects


def _note_shared_colors(classes: set[tuple[str, Color]], labels: Mapping[int, str], scan: Scan) -> None:
    """Warn of semantic classes that a mask cannot tell apart."""
    ids = {name: id_ for id_, name in labels.items()}
    owners: dict[Color, str] = {BACKGROUND: "the background"}
    for name, color in sorted(classes, key=lambda each: (ids[each[0]], each[1])):
        if color in owners:
            problem = "semantic labels share a colour, and the first gets the pixels"
            scan.warnings.add(problem, f"{owners[color]} and '{name}'")
        owners.setdefault(color, f"'{name}'")


def _linked_to_masks(targets: Mapping[LabelerKey, Target], scan: Scan) -> list[Column]:
    """Return the targets' columns. Of several instance masks, a list gets its camera's with most of its classes."""
    columns: dict[str, Column] = {}
    fillers = defaultdict(list)
    for key, target in targets.items():
        for column in filter(None, (target.image, target.objects)):
            columns[column.name] = column
            fillers[column.name].append(key)
    masks = [column for column in columns.values() if column.kind == kinds.INSTANCE]

    def linked(column: Column) -> Column:
        def fit(mask: Column) -> tuple[bool, bool, int, int]:
            pairs = product(fillers[column.name], fillers[mask.name])
            occur_together = any(scan.summary.occur_together(*pair) for pair in pairs)
            shared = set(mask.labels.values()).intersection(column.labels.values())
            return mask.objects == column.name, occur_together, len(shared), len(mask.labels)

        return replace(column, mask=max(masks, key=fit).name)

    return [linked(each) if len(masks) > 1 and not each.is_tensor else each for each in columns.values()]


def _common_size(sizes: Iterable[Size | None]) -> tuple[int | None, int | None]:
    """Return the height and the width that all have, with None for one that varies."""
    heights, widths = ({size[axis] for size in sizes if size} for axis in (0, 1))
    return heights.pop() if len(heights) == 1 else None, widths.pop() if len(widths) == 1 else None
