"""The step that turns a column into an image to look at."""

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.image_values import COLORIZED
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace.expressions import CHANNELS_LAST, PLANE, Expression, per_channel, stacked
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.pipelines.transforms.rays import decoded, length_of
from gtpipe.sentis.enums import DataType

# From near to far. It darkens steadily, so that it reads in grey too.
_RAMP = [(252, 240, 150), (245, 140, 50), (200, 60, 100), (100, 30, 140), (20, 20, 80)]
_ID_COLORS = 251
_GREY = 128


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
            colors = ((stacked(vector) / length + 1) * 127.5).where(length > 0, 0)
        elif column.kind in kinds.IDS:
            colors = _of_ids(Expression.of(flow, column, DataType.INT), column)
        elif column.dims == PLANE:
            colors = self._of_values(Expression.of(flow, column))
        else:
            raise PipelineError(f"It takes depth, normals, a mask or one plane, but '{column.name}' is {column.kind}.")
        size = flow.size_of(column)
        name = flow.output_name(self.output, f"{column.name}_color")
        result = Column(name, kinds.IMAGE if size else kinds.TENSOR, dims=CHANNELS_LAST, details={COLORIZED: True})
        colors.to_bytes().put(derived(result, column), size, ElementType.BYTE)

    def _of_values(self, values: Expression) -> Expression:
        shown = (values > 0) & (values < np.inf)
        near = values.where(shown, 3e38).op("reduce_min", [0, 1], False) if self.near is None else self.near
        far = values.where(shown, 0).op("reduce_max", [0, 1], False) if self.far is None else self.far
        place = (values - near) / (values.like(far) - near).max(1e-30) * (len(_RAMP) - 1)
        colors = values.like(per_channel(*_RAMP[0]))
        for at, change in enumerate(np.diff(_RAMP, axis=0)):
            colors += (place - at).op("clip", 0.0, 1.0) * per_channel(*change)
        return colors.where(shown, 0)


def _of_ids(ids: Expression, column: Column) -> Expression:
    palette = column.details.get("palette", {})
    own = {number: palette[name][:3] for number, name in column.labels.items() if name in palette and number < 1 << 16}
    places = np.arange(max(_ID_COLORS, 1 + max(own, default=0)))
    angles = 2 * np.pi * (places * 0.618034 + np.arange(3)[:, None] / 3)
    table = (155 + 100 * np.cos(angles)) * (1 - places % 3 * 0.2)
    for number, color in own.items():
        table[:, number] = color
    colors = Expression(ids.flow, ids.flow.constant(table)).op("gather", ids % table.shape[1], 1)
    return colors.where(ids > 0, colors.like(_GREY).where(ids < 0, 0))
