"""`random_erasing`: rectangles that hide a part of the image."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.declaration import Span, between, checked_color, log_between, setting, span
from gtpipe.pipelines.steps.geometric import rounded
from gtpipe.pipelines.steps.photometric import ImageStep
from gtpipe.pipelines.steps.values import image_for
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Size, Symbol, per_channel
from gtpipe.pipelines.trace.expressions import uniform
from gtpipe.pipelines.transforms.rectangle_occluder import Rectangles

_DRAWS_FOR_EACH = 4


class RandomErasing(ImageStep, name="random_erasing"):
    """Augmentation: hide random rectangles of the image, as an unlabelled object in front of the scene would.

    Masks, 2D boxes, visibility and the states of keypoints then say what is still seen, and an object that is wholly
    hidden is removed. Depth, normals, flow and poses still describe the scene behind. With `output`, no label changes.
    """

    area: Span = setting(
        "A rectangle's share of the image, as [lowest, highest].", default=(0.02, 0.33), least=1e-6, most=1
    )
    ratio: Span = setting("Its width over its height, as [lowest, highest].", default=(0.3, 3.3), least=0.01, most=100)
    count: int = setting("How many rectangles.", default=1, least=1, most=16)
    fill: int | Sequence[int] | Literal["noise"] = setting(
        "Their colour, 0 to 255: a grey level, [r, g, b], or a random one for each pixel.", default=0, least=0, most=255
    )
    labels: Literal["update", "keep"] = setting(
        "With `keep`, only the image changes, as in torchvision, and a model must guess what is hidden.",
        default="update",
    )
    mask_fill: int = setting(
        "An id that a loss ignores, such as 255, for hidden pixels of semantic masks. Instance masks then get -1. "
        "With 0, they are background.",
        default=0,
        least=-(2**31),
        most=2**31 - 1,
    )

    def __post_init__(self) -> None:
        if not isinstance(self.fill, str):
            checked_color("fill", self.fill)

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        column = image_for(flow, self.input)
        if flow.lacks(column.name):
            return image
        draws = flow.draws(_DRAWS_FOR_EACH * self.count)
        corners = Host(self._corners, draws, size.values, flow.pixel_size(column), flow.chosen() or NOTHING)
        rectangles = Rectangles(flow, corners, self.count)
        is_hidden = rectangles.pixels(column)
        if self.labels == "update" and flow.output_name(self.output, column.name) == column.name:
            rectangles.update_labels(column, self.mask_fill)
        if isinstance(self.fill, str):
            return (uniform(flow, image) * 256).floor().where(is_hidden, image)
        return image.like(per_channel(*checked_color("fill", self.fill))).where(is_hidden, image)

    def _corners(self, draws: Array, sizes: Array, pixel_size: Array, chosen: Array | None) -> Array:
        """(N, count, 4), on whole pixels of the image. A side that would not fit is cut to the image's."""
        draws, sizes = draws.reshape(len(draws), self.count, _DRAWS_FOR_EACH), sizes[:, None]
        areas = between(span(self.area), draws[..., 0]) * sizes.prod(axis=2)
        ratios = log_between(span(self.ratio), draws[..., 1])
        sides = np.minimum(rounded(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2))), sizes)
        starts = np.floor(draws[..., 2:] * (sizes - sides + 1))
        corners = np.concatenate([starts * pixel_size, (starts + sides) * pixel_size], axis=2)
        return corners if chosen is None else np.where(chosen[:, None, None], corners, 0.0)
