"""Augmentation by what happens to light on its way to the sensor: fog, a lens's focus, and a moving camera."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.provenance import applied_steps
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import STEPS, OptionalSpan, Span, between, checked_color, setting, span
from gtpipe.pipelines.steps.geometric import Padding
from gtpipe.pipelines.steps.photometric import ImageStep, drawn
from gtpipe.pipelines.steps.values import image_for
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Size, Symbol, fed, maximum, minimum, per_channel, read_pixels
from gtpipe.pipelines.transforms.geometry.padding import inside_frame
from gtpipe.pipelines.transforms.rays import Rays
from gtpipe.sentis.enums import DataType, PadMode
from gtpipe.sentis.graph.expr import FLOAT_MAX
from gtpipe.sentis.graph.tracing import ancestors
from gtpipe.sentis.ops.blurs import disc_taps, weighted_taps
from gtpipe.sentis.ops.grids import stored, stretched

# The work for a pixel grows with the square of this.
_MOST_RADIUS = 16
# The meteorological visibility is the distance at which this share of the contrast is left.
_VISIBLE_CONTRAST = 0.05
# These leave a depth of 0, which no later step can tell from the sky's.
_CLEARING_DEPTH = {"background", "mosaic"}


def _bordered(x: Symbol, reach: int) -> Symbol:
    """(H, W) or (C, H, W) with a mirrored border."""
    return x.apply("pad", [*[0] * (x.rank - 2), reach, reach] * 2, PadMode.REFLECT).apply(stored)


def _tap_counts(flow: Flow, needed: Host) -> Symbol:
    """How many taps each capture reads: an even number, and hardly any if it is passed over."""

    def counts(each: Array, chosen: Array | None) -> Array:
        return np.where(True if chosen is None else chosen, each + each % 2, 2)

    return fed(Host(counts, needed, flow.chosen() or NOTHING), (), DataType.INT)


class MotionBlur(ImageStep, name="motion_blur"):
    """Augmentation: smear the image along a line, as a camera that moves during the exposure does.

    The line is centred on each pixel, so the labels are those of the middle of the exposure. The border is mirrored.
    """

    length: Span = setting(
        "The line's length in pixels: one number, or [lowest, highest]. 1 changes nothing.",
        default=(3, 9),
        least=1,
        most=128,
    )
    angle: Span = setting("Degrees, counter-clockwise from level: one number, or [lowest, highest].", default=(-90, 90))

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        lengths, angles = span(self.length), span(self.angle)
        longest = math.ceil((lengths[1] - 1) / 2)
        reach, most = longest + 1, 2 * (2 * longest + 1)

        def taps(draws: Array) -> tuple[Array, Array]:
            return _line(between(lengths, draws[:, :1]), between(angles, draws[:, 1:]), longest)

        lines = Host(taps, flow.draws(2))
        offsets = fed(Host(lambda line: line[0] + reach, lines), [most, 2], DataType.INT)
        weights = Host(lambda line: line[1], lines)
        counts = _tap_counts(flow, Host(lambda each: np.count_nonzero(each, axis=1), weights))
        return _bordered(image, reach).apply(weighted_taps, offsets, fed(weights, [most]), counts, reach)


def _line(lengths: Array, degrees: Array, longest: int) -> tuple[Array, Array]:
    """The rows and columns, (N, taps, 2), and the weights of antialiased lines, with the weights of 0 last.

    Each pixel along the axis that a line is nearer to gives two taps, on either side of the line.
    """
    x, y = np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))
    is_level = np.abs(x) >= np.abs(y)
    major, minor = np.where(is_level, x, y), np.where(is_level, y, x)
    along = np.arange(-longest, longest + 1)
    shares = np.clip(np.maximum(lengths * np.abs(major), 1) / 2 + 0.5 - np.abs(along), 0, 1)
    before, past = np.divmod(np.round(along * minor / major, 9), 1)
    weights = np.stack([shares * (1 - past), shares * past], axis=2).reshape(len(lengths), -1)
    across = np.stack([before, before + 1], axis=2).reshape(weights.shape)
    places = np.stack([across, np.broadcast_to(along.repeat(2), across.shape)], axis=2)
    places = np.where(is_level[..., None], places, places[..., ::-1])
    order = np.arange(len(weights))[:, None], np.argsort(weights == 0, axis=1, kind="stable")
    return places[order], weights[order] / weights.sum(axis=1, keepdims=True)


class DepthEffect(ImageStep):
    """A step that changes each pixel of an image according to its distance."""

    depth: str | None = setting("A depth or range column. By default, that of the image's camera.", default=None)
    without_depth: Literal["error", "skip"] = setting(
        "For a capture that has no depth, such as a photo among renders: stop, or leave it unchanged.", default="error"
    )
    no_surface: Literal["sky", "keep"] | None = setting(
        "What a depth of 0 is: infinitely far, or unknown, so that the pixel stays as it is. By default it is sky, "
        "and an earlier step that may have made such pixels is an error.",
        default=None,
    )
    measure: ClassVar[kinds.Kind]
    """Which distance the effect follows: depth or range."""

    @abstractmethod
    def by_distance(self, flow: Flow, image: Symbol, metres: Symbol, is_known: Symbol | None) -> Symbol:
        """As `change`, with a distance for each pixel. The result counts only where `is_known`, if that is given."""

    def change(self, flow: Flow, image: Symbol, size: Size) -> Symbol:
        seen = image_for(flow, self.input)
        column = flow.pick(self.depth or _surface_of(flow, seen), kinds.RANGE, kinds.DEPTH, setting="depth")
        if not share_a_camera(seen, column):
            raise PipelineError(f"'{column.name}' and '{seen.name}' are of different cameras. Set 'depth' to its own.")
        if self.no_surface is None and (name := _step_that_cleared(flow, column)):
            raise PipelineError(
                f"It cannot tell the sky from the pixels that '{name}' has left without depth. Put it before that "
                "step, or set no_surface = 'sky' to take all such pixels for far away, or 'keep' to leave them alone."
            )
        if not flow.lacks(column.name):
            metres = _metres(flow, column, self.measure, image)
            is_known = metres > 0 if self.no_surface == "keep" else _is_not_padding(flow, column, metres, image)
            changed = self.by_distance(flow, image, metres, is_known)
            return changed if is_known is None else changed.where(is_known, image)
        if self.without_depth == "error" and not flow.lacks(seen.name):
            raise PipelineError(
                "The capture has no depth. To leave such captures as they are, set without_depth = 'skip'."
            )
        return image


def _step_that_cleared(flow: Flow, depth: Column) -> str | None:
    """A step, of this job or an earlier one, that may have put zeros in the depth at places that are not known."""
    if not flow.state.with_holes.isdisjoint(ancestors([flow.tensor(depth.name)])):
        return "depth_noise"
    padding = {name for name, step in STEPS.items() if issubclass(step, Padding)}
    for step in applied_steps(flow.state.provenance):
        is_holed = step.get("use") == "depth_noise" and step.get("output") in (None, depth.name, depth.derived_from)
        if (name := str(step.get("use"))) in _CLEARING_DEPTH | padding or is_holed:
            return name
    size = flow.size_of(depth)
    suspects = _CLEARING_DEPTH | padding if size is None or size.warps is None else _CLEARING_DEPTH
    earlier = (part for step in flow.state.steps[: flow.step_number - 1] for part in step.parts())
    return next((step.name for step in earlier if step.name in suspects and getattr(step, "probability", 1) > 0), None)


def _is_not_padding(flow: Flow, depth: Column, metres: Symbol, image: Symbol) -> Symbol | None:
    """None if no step has padded the depth. An object that was pasted over the padding is no part of it."""
    size = flow.size_of(depth)
    inside = inside_frame(flow, size.warps) if size and size.warps else None
    return None if inside is None else (inside.apply(stretched, image) > 0) | (metres > 0)


def _surface_of(flow: Flow, image: Column) -> str | None:
    """Among several cameras' depth and range, the image's own."""
    own = [each for each in flow.of_kind(kinds.RANGE, kinds.DEPTH) if image.camera and each.camera == image.camera]
    own = [each for each in own if not flow.is_stale(each)]
    return next((each.name for each in own if not flow.lacks(each.name)), own[0].name if own else None)


def _metres(flow: Flow, column: Column, kind: kinds.Kind, image: Symbol) -> Symbol:
    """The depth or the range at each of the image's pixels. Without a camera, either stands for the other."""
    metres = read_pixels(flow, column)
    camera = None if column.kind == kind else flow.camera_of(column)
    if camera and flow.is_usable(camera.name) and not flow.lacks(camera.name):
        rays = Rays(flow, column, any_lens=True)
        metres = rays.depth() if kind == kinds.DEPTH else rays.range()
    return metres.apply(stretched, image)


class Fog(DepthEffect, name="fog"):
    """Augmentation: fade each pixel into fog, by its true distance from the camera.

    The share of its own colour that is left is 0.05 ^ (distance / visibility), by Koschmieder's law. A pixel with no
    surface, such as the sky, is infinitely far, and padding keeps its colour. Objects keep their labels, however faint
    they become.
    """

    visibility: Span = setting(
        "Metres at which 5 % of the contrast is left: one number, or [lowest, highest].", least=1e-6
    )
    color: int | Sequence[int] = setting(
        "The fog's colour, 0 to 255: a grey level, or [r, g, b].", default=204, least=0, most=255
    )
    measure: ClassVar[kinds.Kind] = kinds.RANGE

    def __post_init__(self) -> None:
        checked_color("color", self.color)

    def by_distance(self, flow: Flow, image: Symbol, metres: Symbol, is_known: Symbol | None) -> Symbol:
        color = per_channel(*checked_color("color", self.color))
        left = (metres * (math.log(_VISIBLE_CONTRAST) / drawn(flow, self.visibility))).exp().where(metres > 0, 0)
        return (image - color) * left + color


class Defocus(DepthEffect, name="defocus"):
    """Augmentation: blur what is out of focus, by its true depth, as a thin lens does.

    A point becomes a disc whose radius is `radius` * |1 - focus / depth|. A pixel with no surface, such as the sky, is
    infinitely far. A blurred object spreads over what is behind it, and a sharp one keeps its outline, as padding does.
    """

    radius: Span = setting(
        "The radius at infinity, in pixels: one number, or [lowest, highest]. "
        "For a real lens, it is fx * the aperture's diameter / (2 * focus).",
        default=(1, 4),
        least=0,
        most=10_000,
    )
    focus: OptionalSpan = setting(
        "The depth that is sharp, in metres: one number, or [lowest, highest]. "
        "By default a random one between the capture's nearest and farthest surface.",
        default=None,
        least=1e-6,
    )
    max_radius: float | None = setting(
        f"No disc is larger. The time taken grows with its square. By default `radius`, up to {_MOST_RADIUS}.",
        default=None,
        least=0,
        most=_MOST_RADIUS,
    )
    measure: ClassVar[kinds.Kind] = kinds.DEPTH

    def by_distance(self, flow: Flow, image: Symbol, metres: Symbol, is_known: Symbol | None) -> Symbol:
        radii = Host(lambda draws: between(span(self.radius), draws[:, 0]), flow.draws(1))
        limits = Host(self._limits, radii)
        limit = fed(limits, ())
        # Negative in front of the plane of focus, so that the lower of two is the nearer.
        signed = fed(radii, ()) * (1 - self._focus_over_depth(flow, metres))
        reach = max(1, math.ceil(self._limits(np.array(span(self.radius)[1]))))
        return _spread(flow, image, minimum(maximum(signed, -limit), limit), limits, reach, is_known)

    def _limits(self, radii: Array) -> Array:
        return (
            np.minimum(radii, _MOST_RADIUS) if self.max_radius is None else np.full_like(radii, self.max_radius, float)
        )

    def _focus_over_depth(self, flow: Flow, depth: Symbol) -> Symbol:
        nearness = (1 / maximum(depth, 1e-9)).where(depth > 0, 0)
        if self.focus is not None:
            return nearness * drawn(flow, self.focus)
        nearest, farthest = nearness.max(), nearness.where(nearness > 0, FLOAT_MAX).min()
        focused = farthest + (nearest - farthest) * drawn(flow, (0, 1))
        return (nearness / focused).where(nearest > 0, 1)


def _spread(flow: Flow, image: Symbol, radii: Symbol, limits: Host, reach: int, is_known: Symbol | None) -> Symbol:
    """Blur each pixel by its signed radius.

    The discs of nearer pixels cover a share of it. The rest shows the mean of the pixels in its own disc that are no
    nearer, which stand in for what the camera did not see. A pixel that is not `is_known` has no weight.
    """
    places = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T
    places, distances = np.vstack([places, [0, 0]]), np.append(np.hypot(*(places - reach).T), 2 * _MOST_RADIUS)  # even
    order = np.argsort(distances, kind="stable")
    counts = _tap_counts(flow, Host(lambda each: np.searchsorted(distances[order], each + 0.5), limits))
    taps = flow.constant(places[order], DataType.INT), flow.constant(distances[order]), counts, reach
    radii = _bordered(radii, reach)
    densities = (1 / (np.pi * (radii * radii + 1 / 12))).apply(stored)  # a disc's soft rim adds to its area

    def total(values: Symbol, nearer: Symbol, others: Symbol) -> Symbol:
        return values.apply(disc_taps, radii, densities, nearer, others, *taps)

    zero, one, weights = flow.constant(0.0), flow.constant(1.0), flow.constant(np.ones((1, 1, 1)))
    if is_known is not None:
        image, weights = image.where(is_known, 0), _bordered(is_known.astype(float)[None], reach)
    covered, rest = total(weights, one, zero).apply(stored), total(weights, zero, one)
    nearer, others = 1 / maximum(covered, 1), maximum(1 - covered, 0) / rest
    return total(_bordered(image, reach), nearer.apply(stored), others.apply(stored))
