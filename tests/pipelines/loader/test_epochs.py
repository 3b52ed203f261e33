"""Which rows and which draws each pass of `batches` gets."""

import subprocess
import sys

import numpy as np
import pytest
from rows import rows_in
from small_runs import write_legacy, write_solo
from stepping import step

import gtpipe
from gtpipe.errors import UsageError

FLIP = [step("random_flip")]
CROPS = [step("crop_objects", width=16, height=16)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """24 frames, each with a crate at x = 4 to 13 and a cone, in a frame of 64x48."""
    folder = tmp_path_factory.mktemp("scenes")
    return gtpipe.convert(write_solo(folder / "run", ["boxes"], sequences=24), folder / "data").destination


def flipping(source, seed, **options):
    """Each test has a seed of its own, and so its own count of passes."""
    return gtpipe.batches(source, FLIP, 4, columns="boxes2d", shuffle=True, seed=seed, **options)


def drawn(batches):
    """Each row's sequence, and whether it was flipped."""
    return [(row["sequence"], row["boxes2d"][0]["x"] > 20) for row in rows_in(batches)]


def test_each_pass_is_the_next_epoch_unless_one_is_given(scenes):
    pinned = [drawn(flipping(scenes, 1, epoch=epoch)) for epoch in range(4)]
    assert len({tuple(sorted(each)) for each in pinned}) == len({tuple(dict(each)) for each in pinned}) == 4
    reused = flipping(scenes, 1)
    assert [drawn(reused), drawn(reused), drawn(flipping(scenes, 1)), drawn(reused)] == pinned
    reused.set_epoch(2)
    assert drawn(reused) == drawn(reused) == pinned[2]


def test_a_loop_that_is_left_early_counts_as_a_pass(scenes):
    firsts = [drawn([next(flipping(gtpipe.open(scenes), 2))]) for _ in range(2)]
    assert firsts == [drawn(flipping(scenes, 2, epoch=epoch))[:4] for epoch in range(2)]


def test_a_program_draws_the_same_when_it_is_run_again(scenes):
    script = "import sys, gtpipe\nfor _ in 0, 1: print(next(gtpipe.batches(sys.argv[1], shuffle=True))['sequence'])"
    passes = subprocess.check_output([sys.executable, "-c", script, scenes], text=True).splitlines()
    assert passes == [str(next(gtpipe.batches(scenes, shuffle=True, epoch=epoch))["sequence"]) for epoch in (0, 1)]


def test_ranks_stay_in_step_though_one_peeks_and_validates(scenes):
    for epoch in range(3):
        next(flipping(scenes, 3, rank=0, world_size=2))
        drawn(flipping(scenes, 3))
        shares = [drawn(flipping(scenes, 3, rank=rank, world_size=2)) for rank in range(2)]
        whole = drawn(flipping(scenes, 3, epoch=epoch))
        assert dict(shares[0]).keys() == dict(whole[::2]).keys() and shares[1] == whole[1::2]


@pytest.mark.parametrize("steps", [FLIP, [*FLIP, *CROPS]])
def test_passes_of_one_batch_draw_afresh_on_several_ranks(steps, scenes):
    def first_batch(rank):
        loader = gtpipe.batches(scenes, steps, 24, columns="camera", shuffle=True, seed=5, rank=rank, world_size=2)
        return rows_in([next(loader)])

    passes = [[first_batch(rank) for rank in range(2)] for _ in range(3)]
    assert len({tuple(row["sequence"] for row in own) for own, _ in passes}) == 3
    assert len({str(sorted(map(str, own))) for own, _ in passes}) == 3  # the flips differ, not only the order
    for own, other in passes:
        assert len({(row["sequence"], row.get("object")) for row in own + other}) == 24 * len(steps)


def test_start_holds_only_for_its_own_epoch(scenes):
    resumed = flipping(scenes, 4, epoch=5, start=4)
    assert len(resumed) == 2 and drawn(resumed) == drawn(flipping(scenes, 4, epoch=5))[16:]
    resumed.set_epoch(6)
    assert len(resumed) == 6 and drawn(resumed) == drawn(flipping(scenes, 4, epoch=6))


def test_a_flip_in_process_is_not_undone_by_a_flip_in_batches(scenes, tmp_path):
    gtpipe.process(scenes, tmp_path / "flipped", {"keep": ["boxes2d", "camera"], "step": FLIP})
    assert 4 < sum(is_flipped for _, is_flipped in drawn(flipping(tmp_path / "flipped", 0, epoch=0))) < 20


@pytest.mark.parametrize(
    ("steps", "world_size"), [([step("filter_frames", sensors="camera")], 2), (CROPS, 4), (CROPS, 13)]
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_are_dealt_after_steps_drop_or_multiply_them(steps, world_size, shuffle, stored):
    source = list(gtpipe.open(stored))
    total = sum(len(row["boxes2d"]) for row in source) if steps is CROPS else 4
    options = {"columns": [], "shuffle": shuffle, "epoch": 1, "world_size": world_size}
    loaders = [gtpipe.batches(stored, steps, 3, rank=rank, **options) for rank in range(world_size)]
    shares = [[tuple(row.values()) for row in rows_in(each)] for each in loaders]
    each = total // world_size
    assert {len(share) for share in shares} == {each} and {len(one) for one in loaders} == {-(-each // 3)}
    assert len({row for share in shares for row in share}) == each * world_size > 0


def test_the_length_follows_the_epoch_where_draws_decide_which_rows_are_left(scenes):
    steps = [step("random_crop", width=12, height=12), step("filter_frames", min_objects=1)]
    batches, lengths = gtpipe.batches(scenes, steps, 1, columns="boxes2d"), set()
    for _ in range(4):
        lengths.add(length := len(batches))
        assert [len(batches) for _ in batches] == [length] * length
    assert len(lengths) > 1


def test_rows_with_no_image_are_left_out_before_dealing(tmp_path):
    run = write_legacy(tmp_path / "run", ["boxes"], sequences=5)
    sorted(run.rglob("rgb_*.png"))[1].unlink()
    with pytest.warns(gtpipe.GtpipeWarning):
        shares = [rows_in(gtpipe.batches(run, FLIP, columns="boxes2d", rank=rank, world_size=2)) for rank in range(2)]
    assert [[row["sequence"] for row in share] for share in shares] == [[0, 3], [2, 4]]


def test_a_split_dataset_asks_which_split(scenes, tmp_path):
    data = gtpipe.convert(scenes, tmp_path / "data", split="train=0.75,val=0.25").destination
    with pytest.raises(UsageError, match='split="all"'):
        gtpipe.batches(gtpipe.open(data, columns=["rgb"]))
    assert len(gtpipe.batches(data, None, 1, split="all")) == 24
    assert set(next(gtpipe.batches(gtpipe.open(data, split="val")))["split"]) == {"val"}


def test_a_list_of_sources_is_merged(scenes, tmp_path):
    other = write_solo(tmp_path / "other", ["boxes"], sequences=2)
    assert sorted(next(gtpipe.batches([scenes, other], columns=[]))["run"]) == ["other"] * 2 + ["run"] * 24


def test_columns_that_were_not_opened_still_serve_the_steps(stored):
    steps = [step("random_affine", angle=40)]
    whole = next(gtpipe.batches(stored, steps, columns="boxes2d", epoch=0))
    narrow = next(gtpipe.batches(gtpipe.open(stored, columns=["boxes2d"]), steps, epoch=0))
    assert list(narrow) == list(whole) and narrow["boxes2d"] == whole["boxes2d"]
    assert all(np.mod(box["width"], 1) == 0 for boxes in narrow["boxes2d"] for box in boxes)  # measured on the mask
