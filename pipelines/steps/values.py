"""Steps that change the values or the type of one tensor column, or turn it into an image to look at."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model import image_values, kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, COLORIZED, NORMALIZED, full_scale
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, setting
from gtpipe.pipelines.trace import (
    PLANE,
    Entry,
    Flow,
    Host,
    Symbol,
    bridge,
    maximum,
    per_channel,
    read_pixels,
    stack,
    write_pixels,
)
from gtpipe.pipelines.trace.expressions import to_bytes
from gtpipe.pipelines.transforms.geometry.pixel_rules import has_colors
from gtpipe.pipelines.transforms.lineage import derived, outdate
from gtpipe.pipelines.transforms.rays import decoded, length_of
from gtpipe.sentis.enums import DataType

# No image's standard deviation is above half of white. This leaves room for a value that is only a divisor.
_MOST_STD = 4
# From near to far. It darkens steadily, so that it reads in grey too.
_RAMP = [(252, 240, 150), (245, 140, 50), (200, 60, 100), (100, 30, 140), (20, 20, 80)]
_ID_COLORS = 251
_GREY = 128


def image_for(flow: Flow, name: str | None) -> Column:
    """The column that a step's `input` names, or else the rgb column, whatever an earlier step has made of it."""
    if name is None and not flow.of_kind(kinds.RGB) and kinds.RGB.name in flow.entries:
        name = kinds.RGB.name
    return flow.column(name) if name else flow.pick(None, kinds.RGB)


def require_rgb(column: Column) -> None:
    """Raise unless a column is a colour image with a scale from black to white."""
    if column.encoding == NORMALIZED:
        raise PipelineError(f"It takes an RGB image, but '{column.name}' is normalized. Put it before 'normalize'.")
    if not (has_colors(column) and column.kind in kinds.IMAGES):
        found = "does not have three channels" if column.kind in kinds.IMAGES else f"is of kind {column.kind}"
        raise PipelineError(f"It takes an RGB image, but '{column.name}' {found}. Set 'input' to one.")


def white_of(column: Column, how: str) -> float:
    """An image's value of white. If nothing says, the error tells `how` to set it."""
    if (white := full_scale(column)) is None:
        raise PipelineError(
            f"Nothing says what white is in '{column.name}', which is {column.element_type}. "
            f"Set 'full_scale' to 1 or 255, {how}."
        )
    return white


class Normalize(BuiltInStep, name="normalize"):
    """Turn an (H, W, C) image into a model's input, Float (C, H, W): (x / white - mean) / std.

    It does what torchvision's `ToTensor` and `Normalize` do together. White is 255 in an image of bytes, and 1 in one
    that an earlier step has divided by 255. Put it after the augmentation steps.
    """

    input: str | None = setting("The image. By default, the only rgb column.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    mean: float | Sequence[float] = setting("On the scale of 0 to 1: one number, or one for each channel.", default=0.0)
    std: float | Sequence[float] = setting(
        "The standard deviation, in the same form as `mean`.", default=1.0, least=1e-12
    )
    full_scale: float | None = setting("The value of white, for floats that do not say.", default=None, least=1e-12)

    def __post_init__(self) -> None:
        levels = {}
        if np.abs(self.mean).max(initial=0) > 1:
            levels["mean"] = self.mean
        if np.max(self.std, initial=0) > (1 if levels else _MOST_STD):
            levels["std"] = self.std
        if levels:
            advice = (f"{name} = {np.round(np.divide(each, BYTE_SCALE), 6).tolist()}" for name, each in levels.items())
            raise PipelineError(
                "'mean' and 'std' are shares of white, from 0 to 1. If yours are levels of 0 to 255, "
                f"divide them by 255: {' and '.join(advice)}."
            )

    def apply(self, flow: Flow) -> None:
        column = image_for(flow, self.input)
        is_image = column.kind in kinds.IMAGES or column.element_type is ElementType.BYTE
        if not column.dims or not is_image or column.encoding == NORMALIZED:
            raise PipelineError(
                f"It takes an image, but '{column.name}' is {column.encoding or column.kind}. "
                "For other values, use ops.sub and ops.div."
            )
        white = self.full_scale or white_of(column, "as its values go")
        x = read_pixels(flow, column)
        x = x if kinds.CHANNEL in column.dims else x[None]
        mean, std, channels = per_channel(self.mean), per_channel(self.std), x.shape[0]
        for what, values in (("mean", mean), ("std", std)):
            if len(values) != 1 and channels != len(values):
                raise PipelineError(f"'{what}' has {len(values)} numbers, but '{column.name}' has {channels} channels.")
        normalized = x * (1 / (white * std)) + -mean / std
        details: dict[str, object] = {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
        details |= {COLORIZED: True} if image_values.is_colorized(column) else {}
        name, size = flow.output_name(self.output, column.name), flow.size_of(column)
        kind = kinds.IMAGE if size else kinds.TENSOR
        result = Column(name, kind, dims=kinds.CHANNELS_FIRST, encoding=NORMALIZED, details=details)
        flow.put(Entry.of_tensor(derived(result, column), normalized, size))


class Cast(BuiltInStep, name="cast"):
    """Convert a tensor column to another element type.

    Floats become integers by rounding toward zero, and anything but 0 becomes true. A value that the new type cannot
    hold, NaN included, is an error unless `clip` is set, so ids never merge unnoticed.
    """

    input: str = setting("The column.")
    to: ElementType = setting("The new element type.")
    output: str | None = setting(OUTPUT_HELP, default=None)
    clip: bool = setting("Use the nearest value that the type can hold, and 0 for NaN.", default=False)

    def apply(self, flow: Flow) -> None:
        entry = flow.entry(self.input)
        old, name = entry.column, flow.output_name(self.output, entry.column.name)
        if (name, self.to) == (old.name, old.element_type):
            return
        column = dataclasses.replace(old, name=name, element_type=self.to)
        if old.kind in kinds.IMAGES:
            if full_scale(old) == 1 and self.to.dtype.kind in "iu":
                raise PipelineError(f"'{old.name}' runs from 0 to 1, so it would turn black. Multiply it by 255 first.")
            column = image_values.with_full_scale(column, None if self.to is ElementType.BOOL else full_scale(old))
        if isinstance(entry.value, Host) and old.element_type in (*bridge.WIDE_TYPES, self.to):
            # Sentis cannot hold these values, or need not see them.
            is_same = old.element_type is self.to
            tensors = entry.value if is_same else Host(lambda own: own.map(self._convert), entry.value)
            flow.put(Entry(derived(column, old), tensors, entry.size), made_from=[old.name])
        else:
            flow.put(Entry.of_tensor(derived(column, old), self._computed(flow, old), entry.size, self.to))
        is_float = old.element_type is not None and old.element_type.dtype.kind == "f"
        may_change = self.clip or self.to is ElementType.BOOL or (is_float and self.to.dtype.kind != "f")
        if name == old.name and old.kind not in kinds.IMAGES and may_change:
            outdate(flow, [old])

    def _computed(self, flow: Flow, column: Column) -> Symbol:
        x = flow.tensor(column.name)
        assert column.element_type
        if self.to is ElementType.BOOL:
            return x != 0
        if self.to is ElementType.FLOAT:
            return x.astype(float)
        if self.to is ElementType.DOUBLE or np.can_cast(column.element_type.dtype, self.to.dtype):
            return x
        limits, integers = np.iinfo(self.to.dtype), x.astype(int)
        low, high = max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)
        held = integers.clip(low, high)
        if self.clip:
            return held
        fits = integers == held
        if x.data_type is DataType.FLOAT:
            fits &= abs(x) < 2.0**31
        return flow.refuse(held, ~fits, self._overflow(low, high))

    def _overflow(self, low: int, high: int) -> str:
        return (
            f"'{self.input}' has a value outside {low} to {high}, so it cannot be cast to {self.to}. "
            "Choose a wider type, or set clip = true."
        )

    def _convert(self, values: Array) -> Array:
        dtype = self.to.dtype
        with np.errstate(invalid="ignore", over="ignore"):
            if dtype.kind in "fb":
                return values.astype(dtype)
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            integers = np.trunc(values) if values.dtype.kind == "f" else values
            below, above, is_nan = integers < low, integers >= high + 1, integers != integers
            if not self.clip and (below | above | is_nan).any():
                raise DataError(self._overflow(low, high))
            return np.select([below, above, is_nan], np.array([low, high, 0], dtype), integers.astype(dtype))


class Colorize(BuiltInStep, name="colorize"):
    """Turn depth, normals or a mask into a colour image to look at, Byte (H, W, 3).

    Depth runs from yellow to dark blue. A normal's x, y and z become red, green and blue. A class has its colour from
    Unity; other ids get one of 251 colours, and negative ids grey. The background, and pixels with no surface, are
    black.
    """

    input: str = setting("The column: depth, range, normals, a mask, or any other single plane.")
    output: str | None = setting("The column to write. By default, the input's name and '_color'.", default=None)
    near: float | None = setting("The yellow value. By default each capture's lowest above 0.", default=None)
    far: float | None = setting("The blue value. By default each capture's highest.", default=None)

    def __post_init__(self) -> None:
        if self.near is not None and self.far is not None and self.near >= self.far:
            raise PipelineError("'near' must be less than 'far'.")

    def apply(self, flow: Flow) -> None:
        column = flow.column(self.input)
        if column.kind == kinds.NORMAL:
            vector = decoded(flow, column)
            length = length_of(vector)
            colors = ((stack(vector) / length + 1) * 127.5).where(length > 0, 0)
        elif column.kind in kinds.IDS:
            colors = _of_ids(read_pixels(flow, column, DataType.INT), column)
        elif column.dims == PLANE:
            colors = self._of_values(read_pixels(flow, column))
        else:
            raise PipelineError(f"It takes depth, normals, a mask or one plane, but '{column.name}' is {column.kind}.")
        size = flow.size_of(column)
        name = flow.output_name(self.output, f"{column.name}_color")
        result = Column(
            name, kinds.IMAGE if size else kinds.TENSOR, dims=(*PLANE, kinds.CHANNEL), details={COLORIZED: True}
        )
        write_pixels(flow, to_bytes(colors), derived(result, column), size, ElementType.BYTE)

    def _of_values(self, values: Symbol) -> Symbol:
        shown = (values > 0) & (values < np.inf)
        near = values.where(shown, 3e38).apply("reduce_min", [0, 1], False) if self.near is None else self.near
        far = values.where(shown, 0).apply("reduce_max", [0, 1], False) if self.far is None else self.far
        place = (values - near) / maximum(values.like(far) - near, 1e-30) * (len(_RAMP) - 1)
        colors = values.like(per_channel(*_RAMP[0]))
        for at, change in enumerate(np.diff(_RAMP, axis=0)):
            colors += (place - at).clip(0, 1) * per_channel(*change)
        return colors.where(shown, 0)


def _of_ids(ids: Symbol, column: Column) -> Symbol:
    palette = column.details.get("palette", {})
    own = {number: palette[name][:3] for number, name in column.labels.items() if name in palette and number < 1 << 16}
    places = np.arange(max(_ID_COLORS, 1 + max(own, default=0)))
    angles = 2 * np.pi * (places * 0.618034 + np.arange(3)[:, None] / 3)
    table = (155 + 100 * np.cos(angles)) * (1 - places % 3 * 0.2)
    for number, color in own.items():
        table[:, number] = color
    colors = ids.like(table, DataType.FLOAT).apply("gather", ids % table.shape[1], 1)
    return colors.where(ids > 0, colors.like(_GREY).where(ids < 0, 0))
