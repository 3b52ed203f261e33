"""What a step works on: one capture's columns, as symbols and host values, before any data is read."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError, suggest
from gtpipe.perception import kinds
from gtpipe.perception.captures import Cell, first_shape
from gtpipe.perception.element_type import Array, ElementType
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column, Schema
from gtpipe.pipelines import bridge, chance
from gtpipe.pipelines.host import GROUP, Fed, Host, SourceColumn
from gtpipe.pipelines.records import numbers
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Constant, Symbol, TracingOps, ancestors
from gtpipe.sentis.ops.declaration import Op
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape
from gtpipe.sentis.tensor import TENSOR_CLASSES

NORMALIZED = "normalized"
"""The encoding of a picture whose details give its `mean` and `std`."""
_PARAMS = {kinds.HEIGHT: "H", kinds.WIDTH: "W"}
_SUPPLIERS = {
    kinds.RGB: "a Perception camera that saves its RGB images",
    kinds.INSTANCE: "Unity's InstanceSegmentationLabeler",
    kinds.SEMANTIC: "Unity's SemanticSegmentationLabeler, or the step 'semantic_from_instance'",
    kinds.DEPTH: "Unity's DepthLabeler, or the step 'planar_depth'",
    kinds.RANGE: "Unity's DepthLabeler, or the step 'range'",
    kinds.NORMAL: "Unity's NormalLabeler, or the step 'normals_from_depth'",
    kinds.BOXES2D: "Unity's BoundingBox2DLabeler, or the step 'boxes_from_mask'",
    kinds.BOXES3D: "Unity's BoundingBox3DLabeler",
    kinds.KEYPOINTS: "Unity's KeypointLabeler",
    kinds.OCCLUSION: "Unity's OcclusionLabeler",
    kinds.CAMERA: "a Perception camera",
}


@dataclass(frozen=True)
class Size:
    """The size of a frame: as far as the plan knows it, and as (width, height) for each capture."""

    width: int | None
    height: int | None
    values: Host


@dataclass(frozen=True)
class Entry:
    """A column and how to get it. A tensor column that no step has computed is a host value: its cells."""

    column: Column
    value: Host | Symbol
    size: Size | None = None
    """For pixels."""
    fault: str | None = None
    """Why the column can no longer be right. It is an error only if something needs the column."""
    members: Host | None = None
    """For objects: the lists before they were measured on the mask, which are cheaper to get."""
    warps: tuple[Any, ...] = ()
    """The geometric steps since anything else wrote the column."""
    unwarped: "Entry | None" = None
    """For pixels: the column before those steps, so that they resample it once between them."""

    @classmethod
    def of_tensor(
        cls, column: Column, value: Symbol, size: Size | None, element_type: ElementType | None = None
    ) -> "Entry":
        """A column with the symbol's shape. Its values must fit the element type, which by default is their own."""
        shape = tuple(dim.value if dim.is_value else None for dim in value.shape)
        element_type = element_type or bridge.ELEMENT_TYPES[value.data_type]
        return cls(dataclasses.replace(column, element_type=element_type, shape=shape), value, size)


def symbolic_shape(column: Column) -> SymbolicTensorShape:
    names = column.dims or [""] * len(column.shape)
    return SymbolicTensorShape(
        [_PARAMS.get(name) if size is None else size for size, name in zip(column.shape, names, strict=True)]
    )


def match_name(name: str, known: Sequence[str]) -> str | None:
    """The known name that a typed one means, whatever its case and the spaces around it."""
    alike = [candidate for candidate in known if candidate.casefold() == name.strip().casefold()]
    return name if name in known else alike[0] if len(alike) == 1 else None


class _SeededOps(TracingOps):
    """Gives a random op that has no seed a different one for each capture."""

    def __init__(self, new_seed: Callable[[], Symbol]) -> None:
        self._new_seed = new_seed

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = op.bind(args, kwargs)
        if arguments.get("seed", ...) is None:
            arguments["seed"] = self._new_seed()
        return super()._apply(op, (), arguments)


class Flow:
    """The columns as they stand between two steps."""

    def __init__(self, schema: Schema, hidden: frozenset[str], absent: frozenset[str]) -> None:
        self.ops: TracingOps = _SeededOps(self._seed_tensor)
        self.hidden = hidden
        """Columns that the source is not sure to have, which messages leave out."""
        self._absent = absent
        self.optional: set[str] = set()
        """The source columns that `lacks` was asked about. Captures without them get a plan of their own."""
        self.selections: list[Host] = []
        """A `Selection` for each step that drops or multiplies rows."""
        self.entries = {name: _source_entry(column) for name, column in schema.items()}
        self.checks: dict[Symbol, Host] = {}
        """Host values that must be evaluated whenever the symbol is used."""
        self.size: Size | None = None
        """Once a step has set it."""
        self.witnesses: set[Host | Symbol] = set()
        """The masks and lists by which the last geometric step judged which objects are in the frame."""
        pictures = (name for name, entry in self.entries.items() if entry.size)
        self.no_size = (
            "It has no image, so the size of its frame is unknown. To leave out such captures, start the pipeline "
            f"with a 'filter_frames' step that has the key has = '{next(pictures, kinds.RGB.name)}'."
        )
        """What to say of a capture whose frame has no size."""
        self.step_number = 0
        self._uses_of_chance = Counter[int]()
        self.unmoved: dict[Host, Host] = {}
        """For records that warps have moved, those before the warps."""
        self.shared: dict[Any, Any] = {}
        """Nodes that several steps may need, by what they are made from, so that they are computed once."""

    def __iter__(self) -> Iterator[Column]:
        return iter([entry.column for entry in self.entries.values()])

    def entry(self, name: str) -> Entry:
        found = match_name(name, list(self.entries))
        if found is None:
            shown = (known for known in self.entries if known not in self.hidden)
            kind = kinds.KINDS.get(name.strip().casefold())
            supplier = f" It comes from {_SUPPLIERS[kind]}." if kind in _SUPPLIERS and not self.of_kind(kind) else ""
            raise PipelineError(f"There is no column '{name}'.{supplier} {suggest(name, shown)}")
        if fault := self.entries[found].fault:
            raise PipelineError(fault)
        return self.entries[found]

    def column(self, name: str) -> Column:
        return self.entry(name).column

    def of_kind(self, *wanted: Kind) -> list[Column]:
        return [column for column in self if column.kind in wanted]

    def required(self, *wanted: Kind) -> list[Column]:
        """The columns of these kinds, in that order. Raises, saying where one comes from, if there is none."""
        columns = [self.column(column.name) for kind in wanted for column in self.of_kind(kind)]
        if not columns:
            raise PipelineError(
                f"It needs a column of kind {' or '.join(map(str, wanted))}, and there is none. "
                f"It comes from {_SUPPLIERS[wanted[0]]}."
            )
        return columns

    def pick(self, name: str | None, *wanted: Kind, key: str = "input") -> Column:
        """The column that a step's `key` names, or else the only one of the first kind that the capture has."""
        if name is not None:
            column = self.column(name)
            if column.kind not in wanted:
                described = " or ".join(map(str, wanted))
                raise PipelineError(f"'{key}' must name a column of kind {described}, but '{name}' is {column.kind}.")
            return column
        candidates = self.required(*wanted)
        if len({column.kind for column in candidates}) < len(candidates):
            raise PipelineError(f"Set '{key}' to one of {', '.join(column.name for column in candidates)}.")
        return next((column for column in candidates[:-1] if not self.lacks(column.name)), candidates[-1])

    def lacks(self, name: str) -> bool:
        """Whether a tensor column is null in the captures that this flow is for."""
        value = self.entry(name).value
        hosts = [value] if isinstance(value, Host) else [getattr(each, "host", None) for each in ancestors([value])]
        sources = {host.name for host in hosts if isinstance(host, SourceColumn)}
        self.optional |= sources
        return not sources.isdisjoint(self._absent)

    def camera(self) -> Column:
        return self.required(kinds.CAMERA)[0]

    def tensor(self, name: str, data_type: DataType | None = None) -> Symbol:
        """A tensor column for `Ops`: as `data_type`, or as whichever of Float and Int holds its values."""
        return self.symbol(self.entry(name), data_type)

    def symbol(self, entry: Entry, data_type: DataType | None = None) -> Symbol:
        if entry.column.element_type is None:
            raise PipelineError(f"'{entry.column.name}' holds {entry.column.kind} records, not tensors.")
        symbol = entry.value if isinstance(entry.value, Symbol) else self._load(entry.column, entry.value)
        data_type = data_type or bridge.data_type_of(entry.column.element_type)
        if symbol.data_type is data_type:
            return symbol
        converted: Symbol = self.ops.cast(symbol, data_type)
        if entry.column.element_type is not ElementType.DOUBLE:
            return converted
        changed = self.ops.not_(self.ops.equal(self.ops.cast(converted, symbol.data_type), symbol))
        return self.refuse(converted, changed, f"'{entry.column.name}' has a value that float32 would change.")

    def _load(self, column: Column, cells: Host) -> Symbol:
        assert column.element_type is not None
        if cells not in self.shared:
            data_type, shape = bridge.data_type_of(column.element_type), symbolic_shape(column)
            if column.element_type in bridge.WIDE_TYPES:
                exact = Host(lambda wide: bridge.exact_cells(wide, column.name, data_type), cells)
                self.shared[cells] = Fed(exact, data_type, shape)
            else:
                self.shared[cells] = Fed(cells, data_type, shape, column.element_type.dtype)
        symbol: Symbol = self.shared[cells]
        return symbol

    def records(self, name: str) -> Host:
        """A column of records, as an Arrow array."""
        value = self.entry(name).value
        assert isinstance(value, Host)
        return value

    def members(self, name: str) -> Host:
        """A column of objects, perhaps as it was before they were measured on the mask."""
        return self.entry(name).members or self.records(name)

    def roster(self, name: str) -> Host:
        """The same objects and labels as `members`, in the same order. Their other fields may be outdated."""
        members = self.members(name)
        return self.unmoved.get(members, members)

    def feed(self, host: Host, data_type: DataType, shape: Sequence[DimLike]) -> Symbol:
        """A host value with a row for each capture, as a tensor of that shape."""
        return Fed(host, data_type, shape)

    def _bits(self, count: int) -> Host:
        """That many 64-bit numbers for each capture that depend on the seed, the epoch, its key and this step alone."""
        self._uses_of_chance[self.step_number] += 1
        use = self.step_number, self._uses_of_chance[self.step_number]
        keys = tuple(self.records(column.name) for column in self.of_kind(*kinds.KEYS))
        hashes = self.shared.setdefault(keys, Host(chance.key_hashes, *keys))
        return Host(lambda own, group: chance.bits(own, (group.seed, group.epoch, *use), count), hashes, GROUP)

    def draws(self, count: int) -> Host:
        """That many numbers in [0, 1) for each capture."""
        return Host(lambda bits: (bits >> 11) / 2**53, self._bits(count))

    def _seed_tensor(self) -> Symbol:
        return self.feed(
            Host(lambda bits: bits[:, 0].astype(np.uint32).view(np.int32), self._bits(1)), DataType.INT, ()
        )

    def constant(self, values: npt.ArrayLike, data_type: DataType = DataType.FLOAT) -> Symbol:
        return Constant(TENSOR_CLASSES[data_type].from_numpy(values))

    def refuse(self, value: Symbol, is_bad: Symbol, message: str) -> Symbol:
        """`value`, which raises DataError for a capture in which any of `is_bad` is not 0."""

        def check(found: Array | None) -> None:
            if found is not None and found.any():
                raise DataError(message)

        checked: Symbol = self.ops.copy(value)
        self.checks[checked] = Host(check, self.ops.reduce_max(is_bad, None, False) if is_bad.rank else is_bad)
        return checked

    def change_records(self, name: str, function: Callable[..., pa.Array], *operands: Host | Symbol) -> None:
        """Replace a column of records by `function(records, *operands)`."""
        entry = self.entries[name]
        self.entries[name] = dataclasses.replace(entry, value=Host(function, entry.value, *operands), members=None)

    def redeclare(self, known_as: str, **changes: Any) -> None:
        """Change what a column says of itself, and not its values."""

        def changed(entry: Entry) -> Entry:
            column = dataclasses.replace(entry.column, **changes)
            return dataclasses.replace(entry, column=column, unwarped=entry.unwarped and changed(entry.unwarped))

        self.entries[known_as] = changed(self.entries[known_as])

    def spoil(self, name: str, fault: str) -> None:
        """Say that this step left a column wrong. It is an error only if something needs the column."""
        if not self.entries[name].fault:
            self.entries[name] = dataclasses.replace(self.entries[name], fault=f"Step {self.step_number} {fault}")

    def put(self, entry: Entry) -> None:
        name = entry.column.name
        if name in (column.name for column in self.of_kind(*kinds.KEYS)) or not name.strip():
            raise PipelineError(f"A step cannot write to '{name}'. Choose another name.")
        for column in self.of_kind(kinds.TENSOR):
            if column.objects == name and name in self.entries:
                self.spoil(column.name, f"rewrites '{name}', which '{column.name}' shows. Make it after this step.")
        self.entries[name] = entry
        self.hidden -= {name}

    def output_name(self, output: str | None, default: str) -> str:
        """The column that a step writes: an existing one if the typed name means it."""
        return default if output is None else match_name(output, list(self.entries)) or output.strip()

    def frame_size(self) -> Size:
        """The size that boxes, keypoints and the camera refer to."""
        if self.size:
            return self.size
        sizes = [entry.size for entry in self.entries.values() if entry.size and not entry.fault]
        cameras = self.of_kind(kinds.CAMERA)
        if not sizes and not cameras:
            raise PipelineError("It needs the size of the frame, but there is neither an image nor a camera.")
        if not cameras:
            return dataclasses.replace(sizes[0], values=Host(self._known_sizes, sizes[0].values))
        known = {(size.width, size.height) for size in sizes}
        width, height = known.pop() if len(known) == 1 else (None, None)
        return Size(width, height, Host(self._camera_sizes, self.records(cameras[0].name)))

    def _camera_sizes(self, cameras: pa.StructArray) -> Array:
        return self._known_sizes(np.stack([numbers(cameras, side) for side in ("width", "height")], 1).astype(float))

    def _known_sizes(self, sizes: Array | None) -> Array:
        if sizes is None or not (sizes > 0).all():
            raise DataError(self.no_size)
        return sizes


def _source_entry(column: Column) -> Entry:
    value = SourceColumn(column.name)
    if not column.dims or column.kind == kinds.TENSOR:
        return Entry(column, value)
    axes = column.dims.index(kinds.WIDTH), column.dims.index(kinds.HEIGHT)

    def sizes(cells: Sequence[Cell | None]) -> Any:
        shape = first_shape(cells)
        return shape and np.full((len(cells), 2), [shape[axis] for axis in axes], np.float64)

    return Entry(column, value, Size(column.shape[axes[0]], column.shape[axes[1]], Host(sizes, value)))
