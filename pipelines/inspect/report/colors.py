"""The charts that compare the colours of sources, from a sample of their images."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE
from gtpipe.pipelines.inspect.report.charts import Json, binned, histogram, ranges

# Each image gives this many pixels, so that a large one counts no more than a small one.
_SAMPLE = 96, 96
_TENTHS = range(0, 100, 10)
_HUES = "red", "orange", "yellow", "lime", "green", "mint", "cyan", "azure", "blue", "violet", "magenta", "rose"
# The hue of a pixel that is nearly grey or black is mostly noise.
_LEAST_CHROMA = 0.1 * BYTE_SCALE
_CHANNELS = "red", "green", "blue"


class ColorCounts(NamedTuple):
    """The histograms of one image's sampled pixels, and the mean of each channel and of its square."""

    brightness: Array
    saturation: Array
    hue: Array
    moments: Array


def color_counts(pixels: Array) -> ColorCounts:
    """Sum up an image of (H, W, 3) bytes."""
    image = Image.fromarray(pixels).resize(_SAMPLE, Image.Resampling.NEAREST)
    values = np.asarray(image, float).reshape(-1, 3).T
    hue, saturation, _ = np.asarray(image.convert("HSV"), float).reshape(-1, 3).T
    sectors = np.round(hue[np.ptp(values, axis=0) >= _LEAST_CHROMA] * len(_HUES) / BYTE_SCALE).astype(int)
    return ColorCounts(
        binned(np.asarray(image.convert("L")).ravel() / BYTE_SCALE * 100, _TENTHS),
        binned(saturation / BYTE_SCALE * 100, _TENTHS),
        np.bincount(sectors % len(_HUES), minlength=len(_HUES)),
        np.mean([values / BYTE_SCALE, (values / BYTE_SCALE) ** 2], axis=2),
    )


def color_charts(sides: Mapping[str, Sequence[ColorCounts]]) -> list[Json]:
    """Make the charts from the counts of each side's sampled images."""
    sampled = {name: counts for name, counts in sides.items() if counts}
    sums = {
        name: ColorCounts(*(np.sum(each, axis=0) for each in zip(*counts, strict=True)))
        for name, counts in sampled.items()
    }
    sample = ", ".join(f"{len(counts):,} ({name})" for name, counts in sampled.items())

    def chart(field: str, about: str, labels: Sequence[str]) -> Json:
        series = [(name, getattr(each, field)) for name, each in sums.items()]
        return histogram(field.capitalize(), f"{about}. Sampled images: {sample}.", labels, series, trims=False)

    def mean_and_std(name: str) -> Array:
        mean, squares = sums[name].moments / len(sampled[name])
        return np.concatenate([mean, np.sqrt(np.maximum(squares - mean**2, 0))]).round(3)

    labels = [f"{channel} {what}" for what in ("mean", "std") for channel in _CHANNELS]
    about = f"The mean and the standard deviation, as shares of white. Sampled images: {sample}."
    series = [{"name": name, "values": mean_and_std(name).tolist()} for name in sums]
    return [
        chart("brightness", "Pixels by their luma in percent", ranges([*_TENTHS, 100])[:-1]),
        chart("saturation", "Pixels by their saturation in percent", ranges([*_TENTHS, 100])[:-1]),
        chart("hue", "Pixels that have a colour, by their hue", _HUES),
        {"title": "Channels", "about": about, "labels": labels, "series": series},
    ]
