"""Photometric augmentation: steps that make rendered pixels more like those of a real camera or depth sensor."""

import dataclasses
import functools
import math
import operator
from abc import abstractmethod

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, Span, between, setting, span
from gtpipe.pipelines.steps.values import image_for, white_of
from gtpipe.pipelines.trace import Expression, Flow, Host, Size, per_channel
from gtpipe.pipelines.transforms.geometry.pixel_rules import has_colors
from gtpipe.pipelines.transforms.lineage import derived, outdate
from gtpipe.sentis.enums import DataType, PadMode
from gtpipe.sentis.graph.expr import INT_MAX

# Contrast needs only the rough mean of the image, so it looks at every fourth pixel of every fourth row.
_MEAN_STRIDE = 4


class ImageStep(BuiltInStep):
    """A step that changes an image's colours. Bytes are rounded once, at the end of the step."""

    input: str | None = setting("The image. By default, the only RGB column.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    probability: float = setting("The probability that a capture is changed.", default=1.0, least=0, most=1)

    @abstractmethod
    def change(self, flow: Flow, image: Expression, size: Size) -> Expression:
        """Compute the new image from the old, both Float (3, H, W) from 0 to 255."""

    def apply(self, flow: Flow) -> None:
        column = image_for(flow, self.input)
        size, white = flow.size_of(column), self._white(column)
        assert size and column.element_type
        name = flow.output_name(self.output, column.name)
        if self.probability == 0 and name == column.name:
            return
        image = Expression.of(flow, column)
        changed = self.change(flow, image if white == BYTE_SCALE else image * (BYTE_SCALE / white), size)
        changed = changed.op("clip", 0.0, 255.0) if column.element_type.dtype.kind == "f" else changed.to_bytes()
        if white != BYTE_SCALE:
            changed = changed * (white / BYTE_SCALE)
        if self.probability < 1:
            is_chosen = Host(lambda draws: draws[:, 0] < self.probability, flow.draws(1))
            changed = changed.where(Expression.fed(flow, is_chosen, (), DataType.INT), image)
        changed.put(derived(dataclasses.replace(column, name=name), column), size, column.element_type)
        if name == column.name:
            outdate(flow, [column])
        if self.input is None and self.output is None:
            flow.state.default_images[flow.step_number] = name

    def _white(self, column: Column) -> float:
        if not (has_colors(column) and column.kind in kinds.IMAGES) or column.encoding == NORMALIZED:
            found = column.encoding or column.kind
            raise PipelineError(f"It takes an RGB image, but '{column.name}' is {found}. Put it before 'normalize'.")
        return white_of(column, "in the op or function that makes it, or in an 'ops.copy' step before this one")


def _luma(image: Expression) -> Expression:
    return image[0] * 0.299 + image[1] * 0.587 + image[2] * 0.114


def _blend(image: Expression, grey: Expression, factor: Expression) -> Expression:
    return (grey + (image - grey) * factor).op("clip", 0.0, 255.0)


class ColorJitter(ImageStep, name="color_jitter"):
    """Augmentation: change brightness, contrast, saturation and hue at random, in that order.

    Each setting is [lowest, highest], or one number as in torchvision: `brightness = 0.3` means [0.7, 1.3].
    """

    brightness: Span = setting("A factor, around 1.", default=0.0, least=0, most=100)
    contrast: Span = setting("A factor, around 1.", default=0.0, least=0, most=100)
    saturation: Span = setting("A factor, around 1.", default=0.0, least=0, most=100)
    hue: Span = setting("A shift, as a share of the colour wheel.", default=0.0, least=-0.5, most=0.5)

    def __post_init__(self) -> None:
        if not any((self.brightness, self.contrast, self.saturation, self.hue)):
            raise PipelineError("Give 'brightness', 'contrast', 'saturation' or 'hue'.")

    def change(self, flow: Flow, image: Expression, size: Size) -> Expression:
        factors = (span(each, 1) for each in (self.brightness, self.contrast, self.saturation))
        spans = [*((max(low, 0), high) for low, high in factors), span(self.hue, 0)]
        drawn = Host(lambda draws: np.stack(list(map(between, spans, draws.T)), axis=1), flow.draws(4))
        amounts = Expression.fed(flow, drawn, [4])
        if self.brightness:
            image = (image * amounts[0]).op("clip", 0.0, 255.0)
        if self.contrast:
            image = _blend(image, _mean(_luma(image), size), amounts[1])
        if self.saturation:
            image = _blend(image, _luma(image), amounts[2])
        return _hue_shifted(image, amounts[3]) if self.hue else image


def _mean(grey: Expression, size: Size) -> Expression:
    """The mean grey level. It is summed as integers, so that no backend's order of adding changes it."""
    samples = grey.op("slice", [0, 0], [INT_MAX] * 2, [0, 1], [_MEAN_STRIDE] * 2)
    total = (samples + 0.5).op("cast", DataType.INT).op("reduce_sum", [0, 1], False)
    count = Host(lambda sizes: None if sizes is None else np.ceil(sizes / _MEAN_STRIDE).prod(axis=1), size.values)
    return total.op("cast", DataType.FLOAT) / Expression.fed(grey.flow, count, ())


def _hue_shifted(image: Expression, share: Expression) -> Expression:
    red, green, blue = image[0], image[1], image[2]
    value = red.max(green, blue)
    chroma = value - red.min(green, blue)
    others = (blue - red + chroma * 2).where(value.equals(green), red - green + chroma * 4)
    sixths = (green - blue).where(value.equals(red), others) / chroma.max(1e-6) + share * 6
    place = sixths + per_channel(5, 3, 1)
    place = place - (place * (1 / 6)).op("floor") * 6
    return value - chroma * (2 - abs(place - 2)).op("clip", 0.0, 1.0)


class Grayscale(ImageStep, name="grayscale"):
    """Augmentation: turn the image grey. All three channels become 0.299 R + 0.587 G + 0.114 B."""

    def change(self, flow: Flow, image: Expression, size: Size) -> Expression:
        return _luma(image) + per_channel(0, 0, 0)


class GaussianBlur(ImageStep, name="gaussian_blur"):
    """Augmentation: blur the image.

    The kernel reaches three times the highest `sigma`, and the border is mirrored.
    """

    sigma: Span = setting("The standard deviation in pixels: one number, or [lowest, highest].", least=0.01, most=16)

    def change(self, flow: Flow, image: Expression, size: Size) -> Expression:
        sigmas = span(self.sigma)
        reach = math.ceil(3 * sigmas[1])

        def weights(draws: Array) -> Array:
            bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / between(sigmas, draws)) ** 2)
            return np.asarray(bell / bell.sum(axis=1, keepdims=True))

        shares = Expression.fed(flow, Host(weights, flow.draws(1)), [2 * reach + 1])
        for axis in (1, 2):
            taps = image.neighbours(axis, reach, PadMode.REFLECT)
            image = functools.reduce(operator.add, (tap * shares[at] for at, tap in enumerate(taps)))
        return image


class Noise(ImageStep, name="noise"):
    """Augmentation: add Gaussian noise to each channel of each pixel.

    Its variance is std² + shot * value, in levels of 0 to 255.
    """

    std: Span = setting("The standard deviation: one number, or [lowest, highest].", default=5.0, least=0, most=255)
    shot: float = setting("Shot noise: variance that grows with brightness.", default=0.0, least=0, most=255)

    def change(self, flow: Flow, image: Expression, size: Size) -> Expression:
        std = Expression.fed(flow, Host(lambda draws: between(span(self.std), draws[:, 0]), flow.draws(1)), ())
        return image + image.normal() * ((std * std + image * self.shot).op("sqrt") if self.shot else std)


class DepthNoise(BuiltInStep, name="depth_noise"):
    """Augmentation: add a depth sensor's errors to rendered depth.

    They are Gaussian noise that grows with distance, and holes, most of them at the edges of objects. A hole is 0, as
    is every pixel that had no surface.
    """

    input: str | None = setting("A depth or range column. By default, each of them.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    std: float = setting("The standard deviation at 1 m, in metres.", default=0.002, least=0)
    power: float = setting("It grows as this power of the distance.", default=2.0, least=0, most=4)
    edge: float = setting("An edge is a jump in depth of more than this share.", default=0.05, least=0)
    edge_dropout: float = setting(
        "The probability that a pixel at an edge becomes a hole.", default=0.5, least=0, most=1
    )
    dropout: float = setting("The probability that any other pixel does.", default=0.0, least=0, most=1)

    def apply(self, flow: Flow) -> None:
        wanted = kinds.DEPTH, kinds.RANGE
        is_one = bool(self.input or self.output)
        columns = [flow.pick(self.input, *wanted)] if is_one else flow.required(*wanted)
        name = flow.output_name(self.output, columns[0].name) if is_one else None
        is_in_place = name in (None, columns[0].name)
        if is_in_place and not (self.std or self.edge_dropout or self.dropout):
            return
        for column in columns:
            # Depth and range get the same errors and the same holes.
            with flow.rng.for_camera(flow.step_number, column.camera):
                noisy = self._noisy(Expression.of(flow, column))
            result = dataclasses.replace(column, name=name or column.name)
            noisy.put(derived(result, column), flow.size_of(column))
        if is_in_place:
            outdate(flow, columns if is_one else links.up_to_date(columns))

    def _noisy(self, depth: Expression) -> Expression:
        jumps = [abs(each - depth) for axis in (0, 1) for each in depth.neighbours(axis, 1, PadMode.EDGE)[::2]]
        probability = depth.like(self.edge_dropout).where(Expression.max(*jumps) > depth * self.edge, self.dropout)
        noisy = depth + depth.normal() * depth.op("pow", depth.like(self.power)) * self.std
        return noisy.max(0).where((depth > 0) & (probability <= depth.uniform()), 0)
