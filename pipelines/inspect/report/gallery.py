"""Choosing the captures that a report shows, and turning each into layers for the page."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from gtpipe.perception.display.drawing import data_address
from gtpipe.perception.display.view import View, color_of
from gtpipe.pipelines.inspect.report.charts import Json, Statistics, short
from gtpipe.pipelines.inspect.validation import Finding

SIDE = 640
_GOLDEN_RATIO = 0.618034
_MOST_OF_A_CHECK = 6
_MOST_SEARCHED = 2000
MOST_OBJECTS = 200
MOST_JOINTS = 2000


def spread(count: int, most: int) -> list[int]:
    """Up to `most` rows, of which any first few lie far apart."""
    rows = (int(number * _GOLDEN_RATIO % 1 * count) for number in range(3 * most))
    return list(dict.fromkeys(rows))[:most] if count else []


def chosen_rows(count: int, most: int, findings: Sequence[Finding], statistics: Statistics) -> list[int]:
    """Choose up to `most` rows, in turn: one with a finding, one of the rarest class not yet shown, a sound one."""
    by_check: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
    for finding in findings:
        if finding.row is not None and len(rows := by_check[finding.severity, finding.check]) < _MOST_OF_A_CHECK:
            rows[finding.row] = None
    faulty = _in_turn(*(rows for _, rows in sorted(by_check.items())))
    rare = (
        each.examples[name]
        for each in statistics.objects
        for name in sorted(each.examples, key=each.classes.__getitem__)
    )
    wrong = {finding.row for finding in findings if finding.severity == "error"}
    ordinary = sorted(spread(count, _MOST_SEARCHED), key=wrong.__contains__)
    return _in_turn(faulty, dict.fromkeys(rare), ordinary)[:most]


def _in_turn(*queues: Iterable[int]) -> list[int]:
    """Interleave the queues, without repeats."""
    return list(dict.fromkeys(row for turn in itertools.zip_longest(*queues) for row in turn if row is not None))


def layers(view: View) -> Json:
    """A capture's images and shapes, which the page draws over each other."""
    images = {"image": view.image, "depth": view.depth(), "normals": view.normals()}
    images |= {"flow": view.flow(), "masks": view.masks()}
    skeletons = list(itertools.islice(view.skeletons(), MOST_OBJECTS))
    return {
        "size": view.size,
        "classes": list(map(short, sorted(view.classes())[:MOST_OBJECTS])),
        "images": {
            name: data_address(Image.fromarray(pixels), SIDE, is_flat=name == "masks")
            for name, pixels in images.items()
            if pixels is not None
        },
        "boxes": [
            [_color(box.instance_id), short(box.name), *_rounded(box[2:])] for box in view.boxes()[:MOST_OBJECTS]
        ],
        "edges": [[_color(id_), _path(lines)] for id_, lines in itertools.islice(view.edges(), MOST_OBJECTS)],
        "bones": _path([line for lines, _ in skeletons for line in lines][:MOST_JOINTS]),
        "joints": [_rounded(joint) for _, joints in skeletons for joint in joints][:MOST_JOINTS],
    }


def _color(instance_id: int) -> str:
    return f"#{bytes(color_of(instance_id)).hex()}"


def _rounded(numbers: Sequence[float]) -> Any:
    return np.round(np.array(numbers, float), 1).tolist()


def _path(lines: Iterable[Sequence[float]]) -> str:
    return "".join("M{:.1f} {:.1f} {:.1f} {:.1f}".format(*line) for line in lines)
