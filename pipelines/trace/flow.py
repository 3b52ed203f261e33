"""`Flow`, the interface that steps are written against: one capture's columns, before any data is read.

A step's `apply(flow)` runs once, when the plan is made. It computes nothing, but adds nodes to a graph: Sentis symbols
for pixels, and `Host` values for labels. This step writes the inverse of the depth:

    column = flow.pick(self.input, kinds.DEPTH)
    inverse = 1 / read_pixels(flow, column)
    write_pixels(flow, inverse, Column("inverse", kinds.MAP, dims=PLANE), flow.size_of(column))

| To | Call |
|---|---|
| Find columns | `pick`, `column`, `of_kind`, `required`, `usable`, `camera`, `lacks`, `as_read` |
| Read them | `tensor` (or `read_pixels`), `records`, `objects`, `size_of`, `frame_size`, `pixel_size` |
| Compute | `ops`, `constant`, `fed`, `draws`, `chosen`, `once`, `refuse`, `checked` |
| Write columns | `output_name`, `write_pixels`, `put`, `change_records`, `redeclare`, `rename`, `drop`, `invalidate` |
| Read other rows | `partner`, or `Group.whole` in a host value |
| Change or count rows | `select_rows`, `count` |
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError, suggest
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column, Schema, match_name, only
from gtpipe.pipelines.trace import bridge
from gtpipe.pipelines.trace.entries import Entry, Size, source_entry, symbolic_shape
from gtpipe.pipelines.trace.gaps import Gap, NoFrameSize, Origins, Presence, camera_sizes, where_all_null
from gtpipe.pipelines.trace.host import GROUP, OBJECT, Fed, Host, SourceColumn
from gtpipe.pipelines.trace.partners import Partner
from gtpipe.pipelines.trace.rng import Rng, Sharing, row_hashes
from gtpipe.pipelines.trace.seeded_ops import SeededOps
from gtpipe.pipelines.trace.stacks import StackedSources
from gtpipe.pipelines.trace.state import Count, TraceState
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Constant, Symbol, TracingOps
from gtpipe.sentis.tensor import TENSOR_CLASSES

LABELS = [kind for kind in kinds.KINDS.values() if kind.is_label and kind.arrow_type]
"""The records that are right only for the frame that they were made for."""
SAME_SCALE = Host(lambda: np.ones(2))
MAX_PARTNERS = 64
_Node = TypeVar("_Node")
_LINKS = "objects", "camera", "mask", "derived_from", "superseded_by"
_SUPPLIERS = {
    kinds.RGB: "a Perception camera that saves its RGB images",
    kinds.INSTANCE: "Unity's InstanceSegmentationLabeler",
    kinds.SEMANTIC: "Unity's SemanticSegmentationLabeler, or the step 'semantic_from_instance'",
    kinds.DEPTH: "Unity's DepthLabeler, or the step 'planar_depth'",
    kinds.RANGE: "Unity's DepthLabeler, or the step 'range'",
    kinds.NORMAL: "Unity's NormalLabeler, or the step 'normals_from_depth'",
    kinds.FLOW: "the flow of BlenderProc or Kubric, or the step 'optical_flow'",
    kinds.BOXES2D: "Unity's BoundingBox2DLabeler, or the step 'boxes_from_mask'",
    kinds.BOXES3D: "Unity's BoundingBox3DLabeler",
    kinds.KEYPOINTS: "Unity's KeypointLabeler",
    kinds.OCCLUSION: "Unity's OcclusionLabeler",
    kinds.CAMERA: "a Perception camera",
}


class Flow:
    """The columns as they stand between two steps. Iterating gives their declarations."""

    def __init__(
        self, schema: Schema, gaps: frozenset[Gap], unselected: Collection[str] = (), suffix: str = ""
    ) -> None:
        self.source, self.suffix = schema, suffix
        """The source's columns, and what follows their names in a group if this flow is a partner's."""
        self.ops: TracingOps = SeededOps(self.new_seed)
        self.rng = Rng()
        self.step_number, self.step_name = 0, ""
        self.entries = {name: source_entry(column, self.source_column(name)) for name, column in schema.items()}
        self.state = TraceState(Presence(schema, gaps), schema.provisional, set(unselected))
        self._unselected = unselected
        self._nodes: dict[Hashable, Any] = {}
        self._source_entries = dict(self.entries)

    def __iter__(self) -> Iterator[Column]:
        return iter([entry.column for entry in self.entries.values()])

    def source_column(self, name: str) -> Host:
        """A column as the source has it, whatever steps have done since."""
        return SourceColumn(name + self.suffix)

    def partner(self, needs: Sequence[str]) -> "Flow":
        """The flow of a random other row of the same split, after the steps before this one.

        That row has those of the source's columns in `needs` that the capture has.
        """
        state = self.state
        if OBJECT in self.entries and OBJECT not in self.source:
            raise PipelineError("It cannot draw other crops of 'crop_objects'. Put it before that, or in a second job.")
        if len(state.partners) == MAX_PARTNERS:
            raise PipelineError(f"With the steps before it, it would combine over {MAX_PARTNERS} captures. Use fewer.")
        number = 1 + sum((each.owner, each.step) == (self.suffix, self.step_number) for each in state.partners)
        suffix = f" of partner {self.step_number}.{number}{self.suffix}"
        same_for = self.rng.sharing.same_for
        state.partners.append(Partner(suffix, self.suffix, self.step_number, self.draws(1), needs, same_for))
        other = Flow(self.source, state.presence.gaps, self._unselected, suffix)
        other.state.presence = state.presence.of_partner(self.source, suffix)
        other.state.partners, other.state.checks, other.state.replay = state.partners, state.checks, state.replay
        state.replay(other, self.step_number - 1)
        other.step_number, other.step_name = self.step_number, self.step_name
        return other

    def as_read(self) -> "Flow":
        """A flow of the source's columns, as they were before any step. It is only for reading them."""
        source, presence = copy.copy(self), copy.copy(self.state.presence)
        source.entries, source.state = self._source_entries, dataclasses.replace(self.state, presence=presence)
        values = ((name, entry.value) for name, entry in source.entries.items())
        presence.of_hosts = {name: ((value.name,),) for name, value in values if isinstance(value, SourceColumn)}
        return source

    def entry(self, name: str) -> Entry:
        """The entry of the column that a typed name means. Raises if there is none, or a step has left it wrong."""
        found = match_name(name, list(self.entries))
        if found is None:
            shown = (known for known in self.entries if known not in self.state.provisional)
            kind = kinds.KINDS.get(name.strip().casefold())
            supplier = f" It comes from {_SUPPLIERS[kind]}." if kind in _SUPPLIERS and not self.of_kind(kind) else ""
            raise PipelineError(f"There is no column '{name}'.{supplier} {suggest(name, shown)}")
        if fault := self.entries[found].fault:
            raise PipelineError(fault)
        return self.entries[found]

    def column(self, name: str) -> Column:
        """The declaration of the column that a typed name means. Raises as `entry` does."""
        return self.entry(name).column

    def of_kind(self, *wanted: Kind) -> list[Column]:
        """The columns of any of these kinds, those that a step has left wrong included."""
        return [column for column in self if column.kind in wanted]

    def required(self, *wanted: Kind) -> list[Column]:
        """The columns of these kinds, in that order. Raises, saying where one comes from, if there is none."""
        columns = [self.column(column.name) for kind in wanted for column in self.of_kind(kind)]
        if not columns:
            supplier = _SUPPLIERS[wanted[0]]
            raise PipelineError(f"It needs a column of {_either(wanted)}, and there is none. It comes from {supplier}.")
        return columns

    def pick(self, name: str | None, *wanted: Kind, setting: str = "input") -> Column:
        """The column that a setting names, or else the only up-to-date one of the first kind that the capture has."""
        if name is not None:
            column = self.column(name)
            if column.kind not in wanted:
                raise PipelineError(
                    f"'{setting}' must name a column of {_either(wanted)}, but '{name}' is {column.kind}."
                )
            return column
        known = self.required(*wanted)
        if not (candidates := self.preferred(column for column in known if not self.is_stale(column))):
            raise PipelineError(
                f"'{known[0].name}' is out of date, since '{known[0].superseded_by}' was changed after it. "
                f"Make it again from that; or, to use it as it is, set {setting} = '{known[0].name}'."
            )
        cameras = {column.camera for column in candidates if column.camera}
        if len({column.kind for column in candidates}) < len(candidates) or len(cameras) > 1:
            only(candidates, f"Set '{setting}' to one of them.")
        # At most one of each kind is left, and the kinds are in order of preference.
        return next((column for column in candidates[:-1] if not self.lacks(column.name)), candidates[-1])

    def is_stale(self, column: Column) -> bool:
        """Whether another column has superseded it. In a capture that lacks the other, nothing was changed."""
        if column.superseded_by is None:
            return False
        later = links.successors(column, self)
        return not (later and all(self.lacks(each.name) for each in later))

    def preferred(self, columns: Iterable[Column]) -> list[Column]:
        """The columns, less those that the user passed over by selecting another of their kind."""
        columns = list(columns)
        settled = {column.kind for column in columns if column.name not in self.state.unselected}
        return [column for column in columns if column.name not in self.state.unselected or column.kind not in settled]

    def is_usable(self, name: str | None) -> bool:
        """Whether there is such a column, and no step has left it wrong."""
        return name in self.entries and not self.entries[name].fault

    def usable(self, columns: Iterable[Column]) -> list[Column]:
        """Those of the columns that no step has left wrong."""
        return [column for column in columns if self.is_usable(column.name)]

    def lacks(self, name: str) -> bool:
        """Whether a column is null in the captures that this flow is for. Asking makes the plan read it."""
        return self.state.presence.is_null(self._origins(name))

    def _origins(self, name: str) -> Origins:
        return self.state.presence.origins(name, self.entries[name].value)

    def camera(self, of: Column) -> Column:
        """The camera that a column belongs to. Raises if there is none, or if it could be any of several."""
        if (camera := self.camera_of(of)) is None:
            self.required(kinds.CAMERA)
            raise PipelineError(f"It needs '{of.camera}', the camera of '{of.name}', and there is no such column.")
        return self.column(camera.name)

    def camera_of(self, column: Column) -> Column | None:
        """As `links.camera_of`, but the user's selection of columns settles a doubt."""
        return links.camera_of(column, self if column.camera else self.preferred(self))

    def mask_of(self, column: Column) -> Column | None:
        """As `links.mask_of`, but the user's selection of columns settles a doubt."""
        is_linked = column.mask or any(mask.objects == column.name for mask in self.of_kind(kinds.INSTANCE))
        return links.mask_of(column, self if is_linked else self.preferred(self))

    def select_rows(self, selection: Host) -> None:
        """Drop or multiply rows. The host value is a `Selection`."""
        self.state.selections.append(selection)

    def count(self, note: str, value: Host) -> None:
        """Add a number for the group, or one for each capture, to the run's note "<note>: <total>."."""
        self.state.counts.append(Count(note, value, self.step_number, len(self.state.selections)))

    def tensor(self, name: str, data_type: DataType | None = None) -> Symbol:
        """A tensor column for `Ops`: as `data_type`, or as whichever of Float and Int holds its values."""
        return self.symbol(self.entry(name), data_type)

    def symbol(self, entry: Entry, data_type: DataType | None = None) -> Symbol:
        """As `tensor`, for an entry."""
        if entry.column.element_type is None:
            raise PipelineError(f"'{entry.column.name}' holds {entry.column.kind} records, not tensors.")
        value = entry.value
        symbol = value if isinstance(value, Symbol) else self.once(value, lambda: self._load(entry.column, value))
        data_type = data_type or bridge.data_type_of(entry.column.element_type)
        if symbol.data_type is data_type:
            return symbol
        converted: Symbol = self.ops.cast(symbol, data_type)
        if entry.column.element_type is not ElementType.DOUBLE:
            return converted
        changed = self.ops.not_(self.ops.equal(self.ops.cast(converted, symbol.data_type), symbol))
        return self.refuse(converted, changed, f"'{entry.column.name}' has a value that float32 would change.")

    def _load(self, column: Column, tensors: Host) -> Symbol:
        assert column.element_type is not None
        data_type, shape = bridge.data_type_of(column.element_type), symbolic_shape(column)
        if column.element_type in bridge.WIDE_TYPES:
            fed = Fed(Host(lambda wide: bridge.narrowed(wide, column.name, data_type), tensors), data_type, shape)
        else:
            fed = Fed(tensors, data_type, shape, column.element_type.dtype)
        self.state.presence.load(fed, column.name, tensors)
        return fed

    def stacked(self, column: Column, stored: Sequence[SourceColumn]) -> Symbol:
        """Several captures' stored tensors of a column, (H, W, ...), along a new first axis."""
        assert column.element_type is not None
        data_type, dtype = bridge.data_type_of(column.element_type), column.element_type.dtype
        tensors = StackedSources(stored, dtype, sizes_vary=None in column.shape)
        fed = Fed(tensors, data_type, [len(stored), None, None, *column.shape[2:]], dtype)
        self.state.presence.load_all(fed, stored)
        return fed

    def records(self, name: str) -> Host:
        """A column of records, as an Arrow array."""
        value = self.entry(name).value
        assert isinstance(value, Host)
        return value

    def objects(self, name: str) -> Host:
        """A column of lists, as `Objects`."""
        return self.records(name).as_objects

    def size_of(self, column: Column) -> Size | None:
        """The size of a column that lies over the frame."""
        return self.entry(column.name).size

    def once(self, key: Hashable, make: Callable[[], _Node]) -> _Node:
        """Make a node, or return the one that was made for this key, so that it is computed once for all steps."""
        if key not in self._nodes:
            self._nodes[key] = make()
        node: _Node = self._nodes[key]
        return node

    def _bits(self, count: int, sharing: Sharing) -> Host:
        keys = tuple(self.records(key.name) for key in self.of_kind(*kinds.KEYS))
        sharing = sharing if sharing.same_for else Sharing()  # so that the usual steps have one hash between them
        hashes = self.once((keys, sharing), lambda: Host(row_hashes, GROUP, *keys, sharing=sharing))
        return self.rng.bits(self.step_number, hashes, count)

    def draws(self, count: int) -> Host:
        """(N, count) random numbers in [0, 1). They depend on the seed, the epoch, the row and the step.

        The captures of a loader's sample get the same, as do those that the step's `same_for` names.
        """
        return Host(lambda bits: (bits >> 11) / 2**53, self._bits(count, self.rng.sharing))

    def chosen(self) -> Host | None:
        """For each capture, whether `probability` and `one_of` let the step change it. None if all are chosen."""
        return self.state.chosen()

    def new_seed(self, is_noise: bool) -> Symbol:
        """The seed of the step's next random op."""
        # The same noise in two images would be a texture that a model learns to match.
        drawn = self._bits(1, Sharing("capture") if is_noise else self.rng.sharing)
        return Fed(Host(lambda bits: bits[:, 0].astype(np.uint32).view(np.int32), drawn), DataType.INT, ())

    def constant(self, values: npt.ArrayLike, data_type: DataType = DataType.FLOAT) -> Symbol:
        """A tensor that is the same for every capture."""
        return Constant(TENSOR_CLASSES[data_type].from_numpy(values))

    def refuse(self, value: Symbol, is_bad: Symbol, message: str) -> Symbol:
        """A copy of `value` that raises DataError for a capture in which any of `is_bad` is not 0."""

        def check(found: Array | None) -> None:
            if found is not None and found.any():
                raise DataError(message)

        return self.checked(value, Host(check, self.ops.reduce_max(is_bad, None, False) if is_bad.rank else is_bad))

    def checked(self, value: Symbol, check: Host) -> Symbol:
        """A copy of `value` that is never computed without `check`, which may raise DataError."""
        checked: Symbol = self.ops.copy(value)
        self.state.checks[checked] = check
        return checked

    def amend(self, name: str, **changes: Any) -> None:
        """Change fields of a column's `Entry`."""
        self.entries[name] = dataclasses.replace(self.entries[name], **changes)

    def change_records(self, name: str, function: Callable[..., Any], *operands: Host, **constants: Any) -> None:
        """Replace a column of records by `function(records, *operands, **constants)`."""
        self.amend(name, value=Host(function, self.entries[name].value, *operands, **constants))

    def redeclare(self, known_as: str, **changes: Any) -> None:
        """Change fields of a column's declaration, and not its values."""
        self.amend(known_as, column=dataclasses.replace(self.entries[known_as].column, **changes))

    def invalidate(self, name: str, fault: str) -> None:
        """Record that this step left a column wrong. That is an error only if something needs the column.

        `fault` goes on from the step's number and name, as in "Step 2 (crop) cannot move ...".
        """
        self.amend(name, fault=self.entries[name].fault or f"Step {self.step_number} ({self.step_name}) {fault}")

    def put(self, entry: Entry, made_from: Sequence[str] = ()) -> None:
        """Write a column. Records are null where the columns that they are `made_from` all are.

        By default that is the column which they replace, or else the one that they are derived from.
        """
        name = entry.column.name
        if not name.strip() or any(key.name == name for key in self.of_kind(*kinds.KEYS)):
            raise PipelineError(f"A step cannot write to '{name}'. Choose another name.")
        for shown in (
            each.name for each in self.of_kind(kinds.TENSOR) if name in self.entries and each.objects == name
        ):
            self.invalidate(shown, f"rewrites '{name}', which '{shown}' shows. Make it after this step.")
        if isinstance(entry.value, Host):
            self.state.presence.of_hosts[name] = self._origins_of_host(entry.column, entry.value, made_from)
        self.entries[name] = entry
        self.state.provisional -= {name}

    def _origins_of_host(self, column: Column, value: Host, made_from: Sequence[str]) -> Origins:
        if column.is_tensor and not made_from and value.operands and isinstance(value.operands[0], Symbol):
            return self.state.presence.origins(column.name, value.operands[0])
        known = [each for each in (column.name, column.derived_from) if each and each in self.entries]
        return where_all_null([self._origins(name) for name in made_from or known[:1]])

    def rename(self, old: str, new: str) -> None:
        """Give a column a name that no other has. Links to it follow."""
        self.state.presence.of_hosts[new] = self._origins(old)
        self.redeclare(old, name=new)
        self.entries[new] = self.entries.pop(old)
        self.state.provisional = frozenset(new if name == old else name for name in self.state.provisional)
        self.state.unselected = {new if name == old else name for name in self.state.unselected}
        renamed = {old: new}
        self.state.validity = {renamed.get(a, a): renamed.get(b, b) for a, b in self.state.validity.items()}
        for column in self:
            self.redeclare(column.name, **{link: new for link in _LINKS if getattr(column, link) == old})

    def drop(self, name: str) -> None:
        """Remove a column. Links to it stay, so that no other camera or mask is taken for it."""
        dropped = self.entries.pop(name).column
        self.state.unselected.discard(name)
        for column in self:
            if column.derived_from == name:
                source = dropped.derived_from
                self.redeclare(column.name, derived_from=None if source == column.name else source)

    def output_name(self, output: str | None, default: str = "") -> str:
        """The name to write to: that of an existing column if `output` means one, which is then selected."""
        name = default if output is None else match_name(output, list(self.entries)) or output.strip()
        self.state.unselected.discard(name)
        return name

    def frame_size(self, of: Column | None = None) -> Size:
        """The size that boxes, keypoints and the camera refer to: the camera's, or else the image's.

        With several cameras it is that of the camera of `of`. Without `of`, they must agree.
        """
        if self.state.size:
            return self.state.size
        sound = [entry for entry in self.entries.values() if not entry.fault]
        pixels = sorted((entry for entry in sound if entry.size), key=lambda entry: entry.column.kind != kinds.RGB)
        cameras = self.preferred(entry.column for entry in sound if entry.column.kind == kinds.CAMERA)
        if not pixels and not cameras:
            wrong = (each for each in self.entries.values() if each.size or each.column.kind == kinds.CAMERA)
            why = next((each.fault for each in wrong), "There is neither an image nor a camera.")
            raise PipelineError(f"It needs the size of the frame. {why}")
        self.state.needs_size = True
        if of and (own := self.camera_of(of)):
            cameras, pixels = [own], [entry for entry in pixels if entry.column.camera in (None, own.name)]
        if sized := [camera.name for camera in cameras if self.state.presence.states_size(camera.name)]:
            known = {(entry.size.width, entry.size.height) for entry in pixels if entry.size}
            width, height = known.pop() if len(known) == 1 else (None, None)
            return Size(width, height, Host(_common_size, *map(self.records, sized)))
        if any(not self.lacks(camera.name) for camera in cameras):
            # A legacy camera gets its size and its intrinsics from the image, and a mask cannot stand in for that.
            pixels = [entry for entry in pixels if entry.column.kind in kinds.IMAGES]
        for entry in pixels:
            if entry.size and not self.lacks(entry.column.name):
                return entry.size
        raise NoFrameSize("it has no image, so the size of its frame is unknown")

    def pixel_size(self, column: Column) -> Host:
        """The width and the height of one of a column's pixels in its frame, which may have another resolution."""
        own = self.size_of(column)
        if own is None or len(self.sizes()) < 2:
            return SAME_SCALE
        frame = self.frame_size(column)
        return Host(lambda whole, part: np.ones(2) if part is None else whole[0] / part[0], frame.values, own.values)

    def sizes(self) -> set[tuple[int | None, int | None]]:
        """The widths and heights of the usable columns that lie over a frame."""
        return {(each.size.width, each.size.height) for each in self.entries.values() if each.size and not each.fault}


def _either(wanted: Sequence[Kind]) -> str:
    return f"kind {' or '.join(map(str, wanted))}"


def _common_size(*cameras: pa.StructArray) -> Array:
    first, *others = map(camera_sizes, cameras)
    if any((sizes != first).any() for sizes in others):
        raise DataError("Its cameras differ in size, so it has no one frame. Write each camera as a row of its own.")
    return first
