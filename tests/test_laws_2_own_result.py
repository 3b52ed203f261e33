"""Law 2: a row's result is its own, whatever other rows and columns there are."""

import shutil

import pytest
from law_backend import on_references  # noqa: F401
from law_exports import FORMATS, formats_for, read_export
from law_sources import LABELERS, SOURCES, fresh, processed, scene, seeded, solo
from law_steps import ALONE, GEOMETRIC, busy, dealt, usable
from rows import rows_in, rows_of
from small_runs import LABELS, Rectangle

import gtpipe

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")


def signs(number):
    return [Rectangle(200, "sign", (5, 5, 20, 20)), Rectangle(201, "crate", (30, 20, 20, 20), depth=3.0)]


def neighbour(folder, labelers):
    """A run that sorts before the others, and has a class of its own with the lowest id."""
    return solo(fresh(folder).with_name("a"), labelers, sequences=1, scene=signs, labels={"sign": 1, "crate": 2})


def assert_rows_stay(alone, among_others, why):
    """The rows of the run called "run", in the columns that they have alone."""
    found = [{name: row[name] for name in alone[0]} for row in among_others if row["run"] == "run" and alone]
    assert len(alone) == sum(row["run"] == "run" for row in among_others), why
    for expected, row in zip(alone, found, strict=True):
        for name in expected.keys() - {"file"}:  # exports of different runs have different file names
            assert row[name] == expected[name], f"{name} differs {why}"


@pytest.mark.parametrize("kind", SOURCES)
def test_other_rows_and_columns_change_no_row(tmp_path, kind):
    rng, source = seeded(kind), SOURCES[kind](tmp_path / "run")
    fewer = SOURCES[kind](fresh(tmp_path).with_name("run"), sequences=2)
    others = [neighbour(tmp_path, labelers) for labelers in (LABELERS, ["boxes3d"], ["keypoints"])]
    for number, chain in enumerate(dealt(seeded(2), ALONE, 4)):
        steps = busy(seeded(number), usable(chain, gtpipe.open(source).columns))
        alone = rows_of(processed(source, tmp_path, steps))
        assert alone
        merged = rows_of(processed([source, rng.choice(others)], tmp_path, steps))
        assert_rows_stay(alone, merged, f"in a merge, after {steps}")
        first_two = [row for row in alone if row["sequence"] < 2]
        assert_rows_stay(first_two, rows_of(processed(fewer, tmp_path, steps)), f"in a subset, after {steps}")


@pytest.mark.parametrize("kind", SOURCES)
def test_the_columns_that_are_opened_change_no_box(tmp_path, kind):
    source = SOURCES[kind](tmp_path / "run")
    for number, chain in enumerate(dealt(seeded(3), GEOMETRIC, 4)):
        steps = busy(seeded(number), chain)
        whole, some = (
            rows_in(gtpipe.batches(gtpipe.open(source, columns=columns), steps, 1, columns=["boxes2d"], epoch=0))
            for columns in (None, ["rgb", "boxes2d"])
        )
        assert whole and some == whole, steps


@pytest.mark.parametrize("labeler", ["boxes", "boxes3d", "keypoints", "instance", "semantic"])
def test_a_run_with_one_labeler_gives_the_same_rows_in_a_merge(tmp_path, labeler):
    source, other = solo(tmp_path / "run", [labeler]), neighbour(tmp_path, LABELERS)
    rng = seeded(labeler)
    names = usable(rng.sample(list(ALONE), 12), gtpipe.open(source).columns)
    # The shift takes some objects out of the frame.
    steps = [{"use": "affine", "x": 30}, *busy(rng, dealt(rng, names, 1)[0])]
    alone = rows_of(processed(source, tmp_path, steps))
    assert_rows_stay(alone, rows_of(processed([source, other], tmp_path, steps)), "in a merge")


@pytest.mark.parametrize("format", ["solo", "npz"])
def test_the_columns_that_are_left_out_change_no_other_in_a_round_trip(tmp_path, format):
    source = solo(tmp_path / "run", sequences=1)
    [whole] = rows_of(source)
    for left_out in (["extras", "metrics"], ["extras"], ["metrics"], ["boxes2d", "depth"], ["instance", "instances"]):
        columns = [name for name in whole if name not in left_out]
        some = gtpipe.write(fresh(tmp_path), gtpipe.open(source, columns=columns)).destination
        [row] = rows_of(gtpipe.convert(some, fresh(tmp_path).with_name("run"), to=format).destination)
        for name in (each for each in columns if each not in ("extras", "metrics")):
            assert row[name] == whole[name], f"{name} differs without {left_out}"


def without_the_barrel(folder):
    source = solo(folder / "run")
    shutil.rmtree(source / "sequence.0")
    return source


def without_definitions(folder):
    return solo(
        folder / "run",
        [each for each in LABELERS if each != "keypoints"],
        first_sequence=1,
        sequences=2,
        top_files=False,
    )


def with_a_new_class(folder):
    return [solo(folder / "run", labels={name: 2 * id_ for name, id_ in LABELS.items()}), neighbour(folder, LABELERS)]


@pytest.mark.parametrize(
    "make",
    [*SOURCES.values(), without_the_barrel, without_definitions, with_a_new_class],
    ids=lambda make: make.__name__,
)
def test_a_class_has_its_declared_number_in_every_export(tmp_path, make):
    source = make(tmp_path / "run") if make in SOURCES.values() else make(tmp_path)
    for format in (each for each in formats_for(gtpipe.open(source).columns) if FORMATS[each].has_classes):
        frames = read_export(format, gtpipe.convert(source, fresh(tmp_path), to=format, split="train=1").destination)
        own = [frame for frame in frames if frame.key[0] == "run"]
        assert own or FORMATS[format].is_lossless
        for frame in own:
            names = [each.label for each in scene(frame.key[1])]
            numbers = [list(LABELS).index(name) for name in names]
            assert sorted(frame.classes) in (sorted(numbers), sorted(names)), f"{format} numbers {names} otherwise"
