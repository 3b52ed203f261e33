"""`probability` and `one_of`. They run on the ops' references; test_every_step.py has their kernels."""

import random

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import processed, solo
from law_steps import SIZE, USES, busy, usable
from rows import rows_of
from stepping import run, step

import gtpipe
from gtpipe.errors import PipelineError
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import STEPS
from gtpipe.pipelines.steps.randomness import RandomStep

SMALL = {"width": 32, "height": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probability")
    return gtpipe.convert(solo(folder / "run", sequences=12), folder / "data").destination


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    rows = ({"rgb": np.full((2, 2, 3), 100, np.uint8)} for _ in range(600))
    return gtpipe.write(tmp_path_factory.mktemp("greys") / "greys", rows).destination


def one_of(*steps, **settings):
    return step("one_of", steps=list(steps), **settings)


def times(factor, **settings):
    return step("color_jitter", brightness=[factor, factor], **settings)


def test_every_step_that_draws_has_a_probability(source):
    others = [name for name in USES if not issubclass(STEPS[name], RandomStep)]
    for name in usable(others, gtpipe.open(source).columns):
        plan = Plan(load_pipeline(busy(random.Random(0), [name])), gtpipe.open(source).schema)
        assert not plan.is_random, name


@pytest.mark.parametrize(
    "changing",
    [
        step("random_affine", angle=30, shift=0.2),
        step("random_resized_crop", **SIZE, area=[0.3, 0.6]),
        step("random_flip"),
        step("depth_noise", std=0.01),
        step("noise"),
    ],
    ids=lambda each: each["use"],
)
def test_a_row_is_exactly_unchanged_or_exactly_as_with_a_probability_of_1(source, tmp_path, changing):
    never, half, always = (
        rows_of(processed(source, tmp_path, [changing | {"probability": each}])) for each in (0, 0.5, 1)
    )
    assert never == rows_of(source)
    is_changed = [row != old for row, old in zip(half, never, strict=True)]
    assert half == [new if changed else old for changed, new, old in zip(is_changed, always, never, strict=True)]
    assert 0 < sum(is_changed) < len(half)


@pytest.mark.parametrize(
    ("name", "plain"),
    [("random_crop", "center_crop"), ("random_resized_crop", "resize"), ("random_affine", "center_crop")],
)
def test_a_row_that_is_passed_over_still_gets_the_new_size(source, name, plain):
    columns = ["rgb", "instance", "depth", "camera"]
    steps = step(name, **SMALL, probability=0), step(plain, **SMALL)
    np.testing.assert_equal(*(run(source, each, columns=columns) for each in steps))


def test_a_seed_always_chooses_the_same_rows(greys):
    jittered = run(gtpipe.open(greys)[:16], times(2, probability=0.5), seed=7)
    assert "".join(str(int(row["rgb"].max() > 100)) for row in jittered) == "0100001101101111"


def test_one_of_takes_exactly_one_by_the_weights(greys):
    steps = one_of(times(0.5), times(1.5), times(2, probability=0.5), times(0), weights=[1, 2, 2, 0], probability=0.8)
    levels, counts = np.unique([row["rgb"][0, 0, 0] for row in run(greys, steps, size=200)], return_counts=True)
    assert levels.tolist() == [50, 100, 150, 200]
    np.testing.assert_allclose(counts / 600, [0.16, 0.36, 0.32, 0.16], atol=0.05)


def dimmed(ops, image):
    return ops.floor(ops.mul(image, 0.5))


@pytest.mark.parametrize(
    ("first", "alternatives"),
    [
        ([], [step("flip"), step("affine", angle=20, x=9), step("grayscale")]),
        ([step("crop", **SMALL)], [step("rotate90"), step("rotate90", turns=2), step("rotate90", turns=3)]),
        ([], [step("letterbox", **SMALL, fill=114), step("crop", **SMALL), step("resize", **SMALL)]),
        ([], [step("ops.mul", a="depth", b=1.0625), one_of(step("flip"))]),
        ([step("cast", input="rgb", to="float")], [step(dimmed, input="rgb", full_scale=255), step("grayscale")]),
    ],
    ids=["same size", "quarter turns", "new size", "op and nested", "function"],
)
def test_each_row_is_what_one_alternative_alone_gives(source, tmp_path, first, alternatives):
    alone = [rows_of(processed(source, tmp_path, [*first, each])) for each in alternatives]
    rows = rows_of(processed(source, tmp_path, [*first, one_of(*alternatives)]))
    matches = np.array([[row == each[at] for each in alone] for at, row in enumerate(rows)])
    assert (matches.sum(axis=1) == 1).all() and matches.any(axis=0).all()


def test_alternatives_can_write_one_new_column(greys):
    steps = one_of(times(0.5, output="new"), times(2, output="new"), probability=0.7)
    rows = run(gtpipe.open(greys)[:40], steps, size=40)
    assert {(row["rgb"].max(), row["new"].max()) for row in rows} == {(100, 50), (100, 100), (100, 200)}


def test_one_of_in_a_file_finds_functions_beside_it_and_is_recorded(greys, tmp_path):
    (tmp_path / "own.py").write_text("def dark(ops, x):\n    return ops.mul(x, 0.5)\n")
    (tmp_path / "steps.toml").write_text(
        '[[step]]\nuse = "cast"\ninput = "rgb"\nto = "float"\n[[step]]\nUse = "One_Of"\n'
        '[[step.Steps]]\nuse = "own.py:dark"\ninput = "rgb"\nfull_scale = 255\n[[step.Steps]]\nuse = "grayscale"\n'
    )
    result = gtpipe.open(gtpipe.process(gtpipe.open(greys)[:20], tmp_path / "out", tmp_path / "steps.toml").destination)
    assert {round(float(row["rgb"].numpy().max())) for row in result} == {50, 100}
    assert [each["use"] for each in result.schema["run"].provenance[-1]["pipeline"]["step"][1]["steps"]] == [
        "dark",
        "grayscale",
    ]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (one_of(), "must list 1 to 64 steps"),
        (step("one_of", steps=["flip"]), "must be a list of steps"),
        (one_of(step("flip"), weights=[1, 2]), "a number for each of the 1"),
        (one_of(step("flip"), weights=[0]), "not all 0"),
        (one_of(step("flip"), step("noise", sd=1)), r"alternative 2 \(noise\): There is no setting 'sd'"),
        (one_of(step("normalize")), "'normalize' is no augmentation"),
        (one_of(step("crop_objects", **SMALL)), "changes the number of rows"),
        (one_of(step("crop", **SMALL), step("flip")), r"alternative 2 \(flip\).*one size"),
        (one_of(step("crop", **SMALL), probability=0.5), "no capture can be passed over"),
        (one_of(step("ops.mul", a="rgb", b=0.5), step("flip")), "one size, type and meaning"),
        (step("random_crop", **SMALL, probability=1.5), "at most 1"),
    ],
)
def test_what_cannot_work_fails_in_the_plan(source, bad, words):
    with pytest.raises(PipelineError, match=rf"step 1 \({bad['use']}\).*{words}"):
        gtpipe.batches(source, [bad])


def test_a_list_that_contains_itself_is_refused(source):
    endless = one_of()
    endless["steps"].append(endless)
    with pytest.raises(PipelineError, match="too deeply"):
        gtpipe.batches(source, [endless])


def test_the_choice_and_the_amounts_are_shared_by_a_sequence(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    keys = [{"sequence": sequence, "step": at} for sequence in range(12) for at in range(2)]
    source = gtpipe.write(
        tmp_path / "clips", (key | {"rgb": image, "depth": image[..., 0] + np.float32(1)} for key in keys)
    )
    effects = [
        step("fog", visibility=[50, 900]),
        *map(step, ["gamma", "jpeg", "motion_blur", "defocus", "random_erasing"]),
    ]
    rows = run(source.destination, one_of(*effects, same_for="sequence"), size=24)
    images = [row["rgb"].tobytes() for row in rows]
    assert images[::2] == images[1::2] and len(set(images)) > 9
