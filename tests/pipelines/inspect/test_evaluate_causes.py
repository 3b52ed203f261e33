"""A planted cause comes first, and misses that have none get none."""

import json

import numpy as np
import pytest
from predicting import boxed_rows, exact_results

import gtpipe

pytest.importorskip("hotcoco")

WEATHERS = "clear", "rain", "it's fog", "snow", "dusk"


def randomizers(rng):
    noise = {f"noise {at}": rng.random() for at in range(25)} | {
        f"choice {at}": int(rng.integers(4)) for at in range(25)
    }
    values = {"weather": str(rng.choice(WEATHERS)), "lamps": int(rng.integers(5)), "angle": rng.uniform(0, 360)}
    return noise | values | {"lamp_watts": 60 * values["lamps"], "tint": rng.random(3).tolist()}


def written(folder, **shape):
    rows = boxed_rows(np.random.default_rng(0), metrics=randomizers, **shape)
    return gtpipe.open(gtpipe.write(folder / "data", rows).destination)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(tmp_path_factory.mktemp("scenes"), scenes=60, steps=3, objects=6)


def causes(data, is_missed):
    return gtpipe.evaluate(data, exact_results(data, lambda row, box: not is_missed(row, box))).causes


def value(row, name):
    return json.loads(row["metrics"])[name]


def test_hidden_objects_are_the_only_cause(data):
    (cause,) = causes(data, lambda _, box: box["percent_visible"] < 0.3)
    assert (cause.condition, cause.inside, cause.outside) == ("percent_visible < 0.3", 0, 1)
    hidden = [[each["percent_visible"] < 0.3 for each in row["occlusion"]] for row in data]
    assert cause.count == np.sum(hidden) and cause.rows == np.flatnonzero(np.any(hidden, axis=1)).tolist()


@pytest.mark.parametrize(
    ("field", "is_missed"),
    [
        ("weather", lambda row: value(row, "weather") == "it's fog"),
        ("weather", lambda row: value(row, "weather") in ("rain", "snow")),
        ("angle", lambda row: 100 < value(row, "angle") < 200),
        ("tint[2]", lambda row: value(row, "tint")[1] > 0.7),
    ],
)
def test_a_randomizers_value_is_the_only_cause_and_selects_its_frames(field, is_missed, data):
    (cause,) = causes(data, lambda row, _: is_missed(row))
    expected = [at for at, row in enumerate(data.table().to_pylist()) if is_missed(row)]
    assert (cause.field, cause.rows) == (field, expected)
    assert data.where(cause.condition).table() == data[expected].table()


def test_a_field_that_cannot_be_told_from_the_cause_is_named_with_it(data):
    (cause,) = causes(data, lambda row, _: value(row, "lamps") == 2)
    assert {cause.condition, *cause.alike} == {"lamps = 2", "lamp_watts = 120"}


def test_two_causes_are_ranked_among_random_misses(data):
    rng = np.random.default_rng(1)
    found = causes(
        data, lambda row, box: box["label"] == "cone" or value(row, "weather") == "rain" or rng.random() < 0.1
    )
    assert [each.condition for each in found] == ["class = 'cone'", "weather = 'rain'"]


CHANCES = {
    "objects": lambda row, box: (row["sequence"], row["step"], box["instance_id"]),
    "frames": lambda row, box: (row["sequence"], row["step"]),
    "scenes": lambda row, box: row["sequence"],
    "tracks": lambda row, box: (row["sequence"], box["instance_id"]),
    "a class in a scene": lambda row, box: (row["sequence"], box["label"]),
}


def at_random(unit, seed, share):
    rng, drawn = np.random.default_rng(seed), {}
    return lambda row, box: drawn.setdefault(unit(row, box), rng.random() < share)


@pytest.mark.parametrize("unit", CHANCES)
def test_random_misses_have_no_cause(unit, data):
    for seed, share in enumerate([0.05, 0.3, 0.6]):
        assert causes(data, at_random(CHANCES[unit], seed, share)) == []


def test_random_stretches_of_one_video_have_no_cause(tmp_path):
    video = written(tmp_path, scenes=1, steps=240, objects=4)
    for seed in range(3):
        assert causes(video, at_random(lambda row, _: (row["step"] + 7) // 20, seed, 0.4)) == []


def test_an_interval_counts_scenes_where_their_objects_are_missed_together(data):
    widths = {}
    for unit in "objects", "scenes":
        is_missed = at_random(CHANCES[unit], 0, 0.5)
        found = gtpipe.evaluate(data, exact_results(data, lambda row, box, f=is_missed: not f(row, box)))
        (bucket,) = found.by("run").to_pylist()
        widths[unit] = bucket["recall_high"] - bucket["recall_low"]
    # For n independent trials at one half, the width is 1.96 / sqrt(n).
    assert widths == pytest.approx({"objects": 1.96 / np.sqrt(1080), "scenes": 1.96 / np.sqrt(60)}, rel=0.2)


def test_hidden_groceries_are_found_in_two_real_frames(real_data):
    groceries = gtpipe.open(real_data / "solo-groceries")
    assert causes(groceries, lambda _, box: box["percent_visible"] < 0.3)[0].condition == "percent_visible < 0.3"
    assert causes(groceries, at_random(CHANCES["objects"], 0, 0.3)) == []
