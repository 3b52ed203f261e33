"""Statistics as the page's charts. A chart has a label for each bar, and series with a value for each label."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.pipelines.inspect.report.statistics import (
    DEPTH_EDGES,
    SIZE_EDGES,
    VISIBILITY_EDGES,
    ObjectCounts,
    Statistics,
)

Json = dict[str, Any]

_MOST_CLASSES = 500
_MOST_SERIES = 8
_MOST_BARS = 16
_LONGEST_TEXT = 120


def short(text: str, most: int = _LONGEST_TEXT) -> str:
    """Shorten a text to `most` characters. Its end is kept, since names tend to differ there."""
    return text if len(text) <= most else f"{text[: most - 21]}…{text[-20:]}"


def charts(sides: Mapping[str, Statistics]) -> Json:
    """Make all charts. `sides` has "before" and "after" or, without a pipeline, one side with an empty name."""
    series = [
        (_title(side, each.column.name, len(statistics.objects)), each)
        for side, statistics in sides.items()
        for each in statistics.objects[: _MOST_SERIES // 2]
    ]
    return {
        "classes": _classes(series, *list(sides.items())[-1]),
        "histograms": [
            _histogram(
                "Object size",
                "Objects by the square root of their box's area, or else their mask's, in pixels.",
                _ranges(SIZE_EDGES),
                [(name, each.sizes) for name, each in series],
            ),
            _histogram(
                "Visibility",
                "Objects by the share of them that is in view, in percent.",
                [f"{edge * 100:g} to {edge * 100 + 10:g}" for edge in VISIBILITY_EDGES],
                [(name, each.visibility) for name, each in series],
                trims=False,
            ),
            _per_capture(series),
            *_depth(sides),
        ],
        "positions": [{"name": name, "rows": each.positions.tolist()} for name, each in series if each.positions.any()],
    }


def _title(side: str, column: str, columns: int) -> str:
    """Name a series. The column is left out where the side alone tells it."""
    return short(", ".join(filter(None, [side, column if columns > 1 or not side else ""])))


def _classes(series: Sequence[tuple[str, ObjectCounts]], side: str, last: Statistics) -> Json:
    """The chart of class balance: the commonest and the rarest classes, also by split for the `last` side."""
    every = {name: sum(each.classes[name] for _, each in series) for _, own in series for name in own.classes}
    names = sorted(
        (name for name, count in every.items() if count),
        key=lambda name: (-series[0][1].classes[name], -every[name], name),
    )
    half = _MOST_CLASSES // 2
    shown = names if len(names) <= _MOST_CLASSES else [*names[:half], *names[-half:]]
    columns = [{"name": title, "values": [each.classes[name] for name in shown]} for title, each in series]
    splits = [
        {"name": _title(side, split, 2), "values": [each.by_split[name, split] for name in shown]}
        for each in last.objects[:1]
        for split, _ in last.splits.most_common(_MOST_SERIES)
    ]
    unused = [name for name, count in every.items() if not count]
    return {
        "labels": list(map(short, shown)),
        "series": columns,
        "splits": splits,
        "count": len(names),
        "unused": list(map(short, unused[:half])),
        "unusedCount": len(unused),
    }


def _histogram(
    title: str, about: str, labels: Sequence[str], series: Sequence[tuple[str, Any]], trims: bool = True
) -> Json:
    """Make a chart of the series that are not all zero. With `trims`, empty bars at both ends are left out."""
    series = [(name, np.asarray(values)) for name, values in series if np.any(values)]
    used = np.flatnonzero(sum(values for _, values in series))
    kept = slice(used[0], used[-1] + 1) if trims and series else slice(None)
    listed = [{"name": name, "values": values[kept].tolist()} for name, values in series]
    return {"title": title, "about": about, "labels": labels[kept], "series": listed}


def _ranges(edges: Sequence[float]) -> list[str]:
    return [*(f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges)), f"{edges[-1]:g} or more"]


def _per_capture(series: Sequence[tuple[str, ObjectCounts]]) -> Json:
    """The histogram of objects per capture, in which empty captures have a bar of their own."""
    most = max((count for _, each in series for count in each.per_capture), default=0)
    width = max(ceil_div(most, _MOST_BARS), 1)
    firsts = range(1, most + 1, width)
    labels = ["0", *(f"{first} to {first + width - 1}" if width > 1 else str(first) for first in firsts)]

    def bars(each: ObjectCounts) -> Any:
        places = np.array([ceil_div(count, width) for count in each.per_capture], int)
        return np.bincount(places, list(each.per_capture.values()), len(labels)).astype(int)

    about = "Captures by their number of objects."
    return _histogram("Objects per capture", about, labels, [(name, bars(each)) for name, each in series])


def _depth(sides: Mapping[str, Statistics]) -> Iterator[Json]:
    names = list(dict.fromkeys(name for statistics in sides.values() for name in statistics.depth))
    for name in names[:_MOST_SERIES] or ["depth"]:
        found = {side: statistics.depth[name] for side, statistics in sides.items() if name in statistics.depth}
        spans = (
            f"{each.near:.3g} to {each.far:.3g} m in {each.captures:,} sampled captures {side}".rstrip()
            for side, each in found.items()
        )
        series = [(side or "pixels", each.counts) for side, each in found.items()]
        about = f"Pixels by their distance in metres: {'; '.join(spans)}."
        yield _histogram("Depth" if name == "depth" else f"Depth: {short(name)}", about, _ranges(DEPTH_EDGES), series)
