"""A report's comparison of two sources, and its charts of the randomizers' values."""

import math

import numpy as np
import pyarrow as pa
import pytest
from photo_sets import photo, voc_xml, write
from reports import content_of
from scenes import capture, written
from small_runs import write_solo
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import DestinationExistsError
from gtpipe.pipelines.inspect.report.randomizers import randomizer_charts


def squares(folder, labels, count, side, corner, color):
    """Frames of one colour with an object of each label, whose side is a quarter of the frame's."""
    mask = np.zeros((side, side), np.int32)
    for place in range(len(labels)):
        mask[corner : corner + side // 4, place * side // 4 : (place + 1) * side // 4] = place + 1
    image = np.full((side, side, 3), color, np.uint8)
    return written(folder, [capture(mask, dict(enumerate(labels, 1)), labels, rgb=image)] * count, labels)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    synthetic = squares(folder / "synthetic", {1: "crate", 2: "cone"}, 5, 32, 0, (255, 0, 0))
    return synthetic, squares(folder / "real", {1: "cone"}, 2, 128, 96, (51, 51, 102))


def series_of(chart):
    """The bars that are not empty, by the name of their series."""
    pairs = {each["name"]: zip(chart["labels"], each["values"], strict=True) for each in chart["series"]}
    return {name: {label: value for label, value in bars if value} for name, bars in pairs.items()}


def test_two_sources_stand_side_by_side(pair, tmp_path):
    out = tmp_path / "report.html"
    assert CliRunner().invoke(app, ["report", str(pair[0]), str(out), "--against", str(pair[1])]).exit_code == 0
    content = content_of(out)
    charts = {each["title"]: series_of(each) for each in (*content["histograms"], *content["against"]["colors"])}
    assert [(each["name"], each["captures"]) for each in content["totals"]] == [("synthetic", 5), ("real", 2)]
    assert series_of(content["classes"]) == {"synthetic": {"crate": 5, "cone": 5}, "real": {"cone": 2}}
    assert charts["Object size"] == {"synthetic": {"8 to 16": 10}, "real": {"32 to 64": 2}}
    assert charts["Size in the frame"] == {"synthetic": {"20 to 30": 10}, "real": {"20 to 30": 2}}
    assert [np.argwhere(each["rows"]).tolist() for each in content["positions"]] == [[[1, 2], [1, 6]], [[10, 2]]]
    fullest = {title: [list(each) for each in charts[title].values()] for title in ("Brightness", "Saturation", "Hue")}
    assert fullest == {
        "Brightness": [["20 to 30"], ["20 to 30"]],
        "Saturation": [["90 to 100"], ["40 to 50"]],
        "Hue": [["red"], ["blue"]],
    }
    assert charts["Channels"]["real"] == {"red mean": 0.2, "green mean": 0.2, "blue mean": 0.4}
    assert [len(each["views"]) for each in content["against"]["samples"]] == [4, 2]


def test_photos_of_several_sizes_are_measured_in_their_own_frames(tmp_path):
    for name, side in {"small": 40, "large": 80}.items():
        photo(tmp_path / "photos" / f"{name}.jpg", (side, side))
        write(tmp_path / "photos" / f"{name}.xml", voc_xml([("cat", 1, 1, 24, 24)], f"{name}.jpg", (side, side)))
    merged = [tmp_path / "photos", write_solo(tmp_path / "run", ["boxes"], sequences=1)]
    content = content_of(gtpipe.report(merged, tmp_path / "report.html", against=tmp_path / "photos"))
    assert series_of(content["histograms"][0])["photos"] == {"30 to 50": 1, "50 to 70": 1}
    assert np.argwhere(content["positions"][1]["rows"]).tolist() == [[1, 2], [3, 4]]
    assert np.sum(content["positions"][0]["rows"]) == 4


def test_the_pipeline_applies_to_the_source_alone(pair, tmp_path):
    steps = [{"use": "filter_objects", "exclude": "cone"}]
    content = content_of(gtpipe.report(pair[0], tmp_path / "report.html", steps, against=pair[1]))
    assert series_of(content["classes"]) == {
        "before": {"crate": 5, "cone": 5},
        "after": {"crate": 5},
        "real": {"cone": 2},
    }


def test_a_source_is_compared_with_its_own_part_and_with_one_without_images(pair, tmp_path):
    data = gtpipe.open(pair[0])
    totals = content_of(gtpipe.report(data[:3], tmp_path / "report.html", against=data[3:]))["totals"]
    assert [(each["name"], each["captures"]) for each in totals] == [("source", 3), ("against", 2)]
    other = gtpipe.write(tmp_path / "other", [{"x": 1}]).destination
    content = content_of(gtpipe.report(data, tmp_path / "report.html", against=other))
    assert content["totals"][1]["objects"] is None and list(series_of(content["against"]["colors"][0])) == ["synthetic"]
    (other / "mine.html").write_text("mine")
    with pytest.raises(DestinationExistsError, match="no file of the data"):
        gtpipe.report(data, other / "mine.html", against=other, overwrite=True)


def test_the_randomizers_values_are_charted(tmp_path):
    numbers = iter(range(20))

    def edit(frame):
        number, head = next(numbers), {"@type": "type.unity.com/unity.solo.GenericMetric", "sensorId": ""}
        values = {"Light": number / 20, "Sky": "<b>" if number < 5 else "noon", "Tint": [number % 2, 7], "Fog": 0.5}
        values |= {"count": [{"labelName": "crate", "count": number}], "CountOfLamps": number % 2}
        frame.metrics.extend(head | {"id": name, "value": value} for name, value in values.items())

    run = write_solo(tmp_path / "run", ["boxes"], sequences=20, edit=edit)
    found = content_of(gtpipe.report(run, tmp_path / "report.html"))["randomizers"]
    assert {each["title"]: series_of(each)["values"] for each in found["charts"]} == {
        "light": {f"{tenth / 10:g} to {(tenth + 1) / 10:g}": 2 for tenth in range(10)},
        "sky": {"noon": 15, "<b>": 5},
        "count_of_lamps": {"0": 10, "1": 10},
        "tint[0]": {"0": 10, "1": 10},
    }
    assert sorted(found["constant"]) == [["fog", "0.5"], ["tint[1]", "7"]]


@pytest.mark.parametrize(
    "values",
    [
        [*range(-40, 41), None],
        [2**62 + at for at in range(20)],
        [1 + at * 2e-16 for at in range(40)],
        [*(at * 1.7e307 for at in range(-10, 11)), math.nan, math.inf],
        [at * 5e-324 for at in range(20)],
        [f"name {at}" for at in range(40)],
        [True, False, True],
        [[], [1.5], [2.5] * 9, [None]],
    ],
)
def test_every_value_is_in_one_of_a_few_bars(values):
    [chart] = randomizer_charts({"value": pa.chunked_array([values])})["charts"]
    items = [item for each in values for item in (each if isinstance(each, list) else [each]) if item is not None]
    assert sum(chart["series"][0]["values"]) == len(items) and len(set(chart["labels"])) == len(chart["labels"]) <= 14
