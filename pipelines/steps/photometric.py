"""Photometric augmentation: steps that make rendered pixels more like those of a real camera or depth sensor."""

import dataclasses
import functools
import math
import operator
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, Span, between, log_between, setting, span
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.steps.values import image_for, require_rgb, white_of
from gtpipe.pipelines.trace import (
    Flow,
    Host,
    Size,
    Symbol,
    fed,
    maximum,
    minimum,
    per_channel,
    read_pixels,
    stack,
    write_pixels,
)
from gtpipe.pipelines.trace.expressions import neighbours, normal, uniform
from gtpipe.pipelines.transforms.lineage import derived, outdate
from gtpipe.sentis.enums import DataType, PadMode

# Contrast needs only the rough mean of the image, so it looks at every fourth pixel of every fourth row.
_MEAN_STRIDE = 4


class ImageStep(RandomStep):
    """A step that changes an image's colours. Bytes are rounded once, at the end of the step."""

    input: str | None = setting("The image. By default, the only RGB column.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    passes_over_itself: ClassVar[bool] = True

    @abstractmethod
    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        """Compute the new image from the old, both Float (3, H, W) from 0 to 255, apart from rounding."""

    def apply(self, flow: Flow) -> None:
        column = image_for(flow, self.input)
        size, white = flow.size_of(column), self._white(column)
        assert size and column.element_type
        name = flow.output_name(self.output, column.name)
        if self.probability == 0 and name == column.name:
            return
        image = read_pixels(flow, column)
        changed = self.change(flow, image if white == BYTE_SCALE else image * (BYTE_SCALE / white), size)
        if column.element_type is not ElementType.BYTE or white != BYTE_SCALE:  # it may have been out of range before
            changed = changed.clip(0, 255)
        if column.element_type.dtype.kind != "f":
            changed = (changed + 0.5).floor()
        if white != BYTE_SCALE:
            changed = changed * (white / BYTE_SCALE)
        if is_chosen := flow.chosen():
            changed = changed.where(fed(is_chosen, (), DataType.INT), image)
        write_pixels(flow, changed, derived(dataclasses.replace(column, name=name), column), size, column.element_type)
        if name == column.name:
            outdate(flow, [column])
        if self.input is None and self.output is None:
            flow.state.default_images[flow.step_number] = name

    def _white(self, column: Column) -> float:
        require_rgb(column)
        return white_of(column, "in the op or function that makes it, or in an 'ops.copy' step before this one")


def drawn(flow: Flow, bounds: Span) -> Symbol:
    """A number for each capture, drawn evenly from a setting's range."""
    return fed(Host(lambda draws: between(span(bounds), draws[:, 0]), flow.draws(1)), ())


def luma(image: Symbol) -> Symbol:
    """The grey level of each pixel."""
    return image[0] * 0.299 + image[1] * 0.587 + image[2] * 0.114


def _blend(image: Symbol, grey: Symbol, factor: Symbol) -> Symbol:
    return (image * factor + grey * (1 - factor)).clip(0, 255)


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

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        factors = (span(each, 1) for each in (self.brightness, self.contrast, self.saturation))
        spans = [*((max(low, 0), high) for low, high in factors), span(self.hue, 0)]
        drawn = Host(lambda draws: np.stack(list(map(between, spans, draws.T)), axis=1), flow.draws(4))
        amounts = fed(drawn, [4])
        if self.brightness:
            image = (image * amounts[0]).clip(0, 255)
        if self.contrast:
            image = _blend(image, _mean(luma(image), size), amounts[1])
        if self.saturation:
            image = _blend(image, luma(image), amounts[2])
        return _hue_shifted(image, amounts[3]) if self.hue else image


def _mean(grey: Symbol, size: Size) -> Symbol:
    """The mean grey level. It is summed as integers, so that no backend's order of adding changes it."""
    samples = grey[::_MEAN_STRIDE, ::_MEAN_STRIDE]
    total = (samples + 0.5).astype(int).sum()
    count = Host(lambda sizes: None if sizes is None else np.ceil(sizes / _MEAN_STRIDE).prod(axis=1), size.values)
    return total / fed(count, ())


def _hue_shifted(image: Symbol, share: Symbol) -> Symbol:
    """Turn the hue. It is counted in sixths of the wheel and multiplied by the chroma, which saves a division."""
    red, green, blue = image
    most, least = maximum(red, green, blue), minimum(red, green, blue)
    chroma = most - least
    twice, wheel = chroma * 2, chroma * 6
    others = (blue - red + twice).where(most == green, red - green + twice * 2)
    # The hue runs from 1 to 7 and the turn from -1 to 5, so that their sum wraps once at most.
    turn = share * 6
    hue = (green - blue + wheel).where(most == red, others) + chroma * (turn + 6).where(turn < -1, turn)
    hue = hue.where(hue < wheel, hue - wheel)
    top = most + chroma
    channels = least - chroma + abs(hue - chroma * 3), top - abs(hue - twice), top - abs(hue - twice * 2)
    return stack([minimum(maximum(channel, least), most) for channel in channels])


class Grayscale(ImageStep, name="grayscale"):
    """Augmentation: turn the image grey. All three channels become 0.299 R + 0.587 G + 0.114 B."""

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        return luma(image) + per_channel(0, 0, 0)


class Gamma(ImageStep, name="gamma"):
    """Augmentation: raise each value, as a share of white, to a power. Above 1 darkens, and below 1 brightens."""

    gamma: Span = setting(
        "The power: one number, or [lowest, highest], which is drawn evenly on a logarithmic scale.",
        default=(0.8, 1.25),
        least=0.01,
        most=100,
    )

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        powers = Host(lambda draws: log_between(span(self.gamma), draws), flow.draws(1))
        column = image_for(flow, self.input)
        if column.element_type is ElementType.BYTE and self._white(column) == BYTE_SCALE:  # a table is faster
            table = fed(Host(lambda each: np.linspace(0, 1, 256) ** each * 255, powers), [256])
            return table.apply("gather", read_pixels(flow, column, DataType.INT), 0)
        return ((maximum(image, 0) * (1 / 255)).log() * fed(powers, [1])).exp() * 255


class GaussianBlur(ImageStep, name="gaussian_blur"):
    """Augmentation: blur the image.

    The kernel reaches three times the highest `sigma`, and the border is mirrored.
    """

    sigma: Span = setting("The standard deviation in pixels: one number, or [lowest, highest].", least=0.01, most=16)

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        sigmas = span(self.sigma)
        reach = math.ceil(3 * sigmas[1])

        def weights(draws: Array) -> Array:
            bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / between(sigmas, draws)) ** 2)
            return np.asarray(bell / bell.sum(axis=1, keepdims=True))

        shares = fed(Host(weights, flow.draws(1)), [2 * reach + 1])
        for axis in (1, 2):
            taps = neighbours(image, axis, reach, PadMode.REFLECT)
            image = functools.reduce(operator.add, (tap * shares[at] for at, tap in enumerate(taps)))
        return image


class Noise(ImageStep, name="noise"):
    """Augmentation: add Gaussian noise to each channel of each pixel.

    Its variance is std² + shot * value, in levels of 0 to 255.
    """

    std: Span = setting("The standard deviation: one number, or [lowest, highest].", default=5.0, least=0, most=255)
    shot: float = setting("Shot noise: variance that grows with brightness.", default=0.0, least=0, most=255)

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        std = drawn(flow, self.std)
        noisy = image + normal(flow, image) * ((std * std + image * self.shot).sqrt() if self.shot else std)
        return noisy.clip(0, 255)


class DepthNoise(RandomStep, name="depth_noise"):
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
    passes_over_itself: ClassVar[bool] = True

    def apply(self, flow: Flow) -> None:
        wanted = kinds.DEPTH, kinds.RANGE
        is_one = bool(self.input or self.output)
        columns = [flow.pick(self.input, *wanted)] if is_one else flow.required(*wanted)
        name = flow.output_name(self.output, columns[0].name) if is_one else None
        is_in_place = name in (None, columns[0].name)
        if is_in_place and not (self.probability and (self.std or self.edge_dropout or self.dropout)):
            return
        is_chosen = flow.chosen()
        for column in columns:
            # Depth and range get the same errors and the same holes.
            with flow.rng.for_camera(flow.step_number, column.camera):
                noisy = self._noisy(flow, read_pixels(flow, column))
            flow.state.with_holes |= {noisy} if self.edge_dropout or self.dropout else set()
            if is_chosen:
                noisy = noisy.where(fed(is_chosen, (), DataType.INT), read_pixels(flow, column))
            result = dataclasses.replace(column, name=name or column.name)
            write_pixels(flow, noisy, derived(result, column), flow.size_of(column))
        if is_in_place:
            outdate(flow, columns if is_one else links.up_to_date(columns))

    def _noisy(self, flow: Flow, depth: Symbol) -> Symbol:
        jumps = [abs(each - depth) for axis in (0, 1) for each in neighbours(depth, axis, 1, PadMode.EDGE)[::2]]
        probability = depth.like(self.edge_dropout).where(maximum(*jumps) > depth * self.edge, self.dropout)
        noisy = depth + normal(flow, depth) * depth**self.power * self.std
        return maximum(noisy, 0).where((depth > 0) & (probability <= uniform(flow, depth)), 0)
