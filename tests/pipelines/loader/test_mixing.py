"""`shares` and `weights`: which rows an epoch has, how often, and with which draws."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import boxes_by_id, extents, rows_in
from scenes import capture, written
from small_runs import write_solo
from stepping import step

import gtpipe
from gtpipe.errors import UsageError
from gtpipe.perception import Column
from gtpipe.perception.model import kinds
from gtpipe.pipelines.loader.epochs import Epoch, Sampling
from gtpipe.pipelines.loader.mixing import Mixture

LABELS = {1: "crate", 2: "cone", 3: "ball"}
ZOOM = [step("random_affine", scale=[0.8, 1.2])]
CROPS = [step("crop_objects", width=8, height=8)]
# About half of the draws leave a capture without an object.
FRAGILE = [step("random_crop", width=12, height=24), step("filter_frames", min_objects=1)]


def showing(*label_ids):
    mask = np.zeros((24, 32), np.int32)
    for place in range(len(label_ids)):
        mask[8:16, 6 + 4 * place : 9 + 4 * place] = place + 1
    return capture(mask, dict(enumerate(label_ids, 1)), LABELS)


def stored(folder, name, captures):
    return written(folder / name, [each | {"run": name, "sequence": at} for at, each in enumerate(captures)], LABELS)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """37 synthetic captures with 1 to 3 objects, and 3 real ones with 2. A merge puts the real ones first."""
    folder = tmp_path_factory.mktemp("both")
    synthetic = stored(folder, "synthetic", [showing(*[1] * (1 + at % 3)) for at in range(37)])
    return [synthetic, stored(folder, "real", [showing(1, 2)] * 3)]


def epoch(src, steps=None, **options):
    """Each row's run, sequence, object and camera, which shows how steps have moved it."""
    loader = gtpipe.batches(src, steps, 5, **{"columns": "camera", "epoch": 0, "shuffle": True} | options)
    length, batches = len(loader), list(loader)
    assert length == len(batches) and all(each.size == 5 for each in batches[:-1])
    return [(row["run"], row["sequence"], row.get("object"), repr(row.get("camera"))) for row in rows_in(batches)]


def runs(rows):
    return Counter(row[0] for row in rows)


def times(rows, run):
    return Counter(row[1] for row in rows if row[0] == run)


@pytest.mark.parametrize("shuffle", [False, True])
def test_shares_hold_in_the_epoch_and_in_each_batch(both, shuffle):
    rows = epoch(both, shares=[0.8, 0.2], shuffle=shuffle)
    assert [runs(rows[at : at + 5]) for at in range(0, len(rows), 5)] == [{"synthetic": 4, "real": 1}] * 8
    assert sorted(times(rows, "real").values()) == [2, 3, 3] and set(times(rows, "synthetic").values()) == {1}
    synthetic = list(times(rows, "synthetic"))
    assert (synthetic == sorted(synthetic)) != shuffle
    later = [epoch(both, shares=[80, 20], shuffle=shuffle, epoch=number) for number in range(1, 5)]
    assert set().union(*(times(each, "synthetic") for each in later)) == set(range(37))
    assert runs(epoch(both, shares=[0, 1])) == {"real": 40}


def test_each_repeat_has_its_own_draws_whatever_else_is_in_the_epoch(both):
    def real(rows):
        return {row for row in rows if row[0] == "real"}

    once, few, many = (real(epoch(both, ZOOM, shares=each)) for each in (None, [0.7, 0.3], [0.25, 0.75]))
    assert (len(once), len(few), len(many)) == (3, 12, 30) and once < few < many
    assert real(epoch(both[::-1], ZOOM, shares=[0.3, 0.7], workers=1, shuffle=False)) == few
    assert not real(epoch(both, ZOOM, shares=[0.7, 0.3], epoch=1)) & many


def test_a_row_that_the_user_has_chosen_twice_gets_new_draws_too(both):
    chosen = gtpipe.open(both[1])[[2, 0, 2, 2]]
    rows = epoch(chosen, ZOOM, shuffle=False)
    assert [row[1] for row in rows] == [2, 0, 2, 2] and len(set(rows)) == 4
    rows = epoch(chosen, ZOOM, weights=[1, 0, 3, 0])
    assert times(rows, "real") == {2: 4} and len(set(rows)) == 4


def test_pixels_follow_each_repeats_labels(both, backend):
    steps, flips = [step("random_flip")], set()
    for batch in gtpipe.batches(both, steps, 8, shares=[0.25, 0.75], backend=backend, epoch=0):
        for at, boxes in enumerate(batch["boxes2d"]):
            assert boxes_by_id(boxes) == extents(batch["instance"].numpy()[at])
            flips |= {(batch["sequence"][at], boxes[0]["x"])} if batch["run"][at] == "real" else set()
    assert len(flips) == 6


@pytest.mark.parametrize(("steps", "length"), [(ZOOM, 40), (CROPS, 79), (FRAGILE, None)])
def test_ranks_share_out_the_epoch_and_each_can_resume(both, steps, length):
    whole = epoch(both, steps, shares=[0.5, 0.5])
    assert len(whole) == (length or len(epoch(both, steps))) and abs(runs(whole)["real"] - len(whole) / 2) <= 0.5
    assert epoch(both, steps, shares=[0.5, 0.5], start=2) == whole[10:]
    assert epoch(both, steps, shares=[0.5, 0.5], drop_last=True) == whole[: len(whole) // 5 * 5]
    ranks = [epoch(both, steps, shares=[0.5, 0.5], rank=rank, world_size=2) for rank in range(2)]
    assert Counter(ranks[0] + ranks[1]) == Counter(whole[: len(whole) // 2 * 2])
    assert all(abs(runs(each)["real"] - len(each) / 2) <= (2 if steps is CROPS else 1) for each in ranks)
    assert epoch(both, steps, shares=[0.5, 0.5], rank=1, world_size=2, start=1) == ranks[1][5:]


def test_shares_are_of_the_rows_that_a_filter_leaves(both):
    rows = epoch(both, [step("filter_frames", min_objects=2)], shares=[2 / 3, 1 / 3])
    assert runs(rows) == {"synthetic": 18, "real": 9} and all(at % 3 for at in times(rows, "synthetic"))


def test_a_source_that_a_random_step_drops_by_chance_still_gets_its_share(both, tmp_path):
    few = [both[0], gtpipe.open(both[1])[:1]]
    unlucky = next(number for number in range(50) if "real" not in runs(epoch(few, FRAGILE, epoch=number)))
    rows = epoch(few, FRAGILE, shares=[0.5, 0.5], epoch=unlucky)
    assert abs(runs(rows)["real"] - len(rows) / 2) <= 0.5
    with pytest.raises(UsageError, match=r"src\[1\] has a share, but no rows"):
        epoch([both[0], stored(tmp_path, "blank", [showing()])], FRAGILE, shares=[0.5, 0.5])


@pytest.mark.parametrize("steps", [ZOOM, FRAGILE])
def test_a_peek_by_one_rank_changes_no_ranks_rows(both, steps):
    options = {"shares": [0.5, 0.5], "seed": 5, "world_size": 2}
    next(gtpipe.batches(both, steps, 5, columns="camera", shuffle=True, **options))
    for rank in range(2):
        counted, pinned = (epoch(both, steps, rank=rank, epoch=number, **options) for number in (None, 0))
        assert Counter(row[:2] for row in counted) == Counter(row[:2] for row in pinned)


def test_a_folder_of_sources_and_parts_of_one_source_each_take_one_share(both, tmp_path):
    synthetic, real = map(gtpipe.open, both)
    rows = epoch([synthetic[30:], real, synthetic[:10]], shares=[0.5, 0.25, 0.25])
    assert Counter((run, at >= 30) for run, at, *_ in rows) == {
        ("synthetic", True): 10,
        ("real", False): 5,
        ("synthetic", False): 5,
    }
    assert sum(at >= 30 for _, at, *_ in epoch([synthetic[35:], synthetic[:8]], shares=[0.9, 0.1])) == 9
    thirds = [synthetic.where("sequence % 3 = 0"), synthetic.where("sequence % 3 > 0")]
    assert sum(at % 3 == 0 for _, at, *_ in epoch(thirds, shares=[30 / 37, 7 / 37])) == 30
    for name, count in {"runs/a": 2, "runs/z": 2, "real": 3}.items():
        write_solo(tmp_path / name, ["boxes"], sequences=count, seed=ord(name[-1]))
    rows = epoch([tmp_path / "runs", tmp_path / "real"], shares=[4 / 7, 3 / 7], weights=[[0, 0, 0, 1], [1, 0, 0]])
    assert Counter(row[:2] for row in rows) == {("z", 1): 4, ("real", 0): 3}


def test_weights_follow_the_rows_as_they_were_given(both, tmp_path):
    weights = np.zeros(37)
    weights[[0, 5, 36]] = 30, 6, 1
    assert times(epoch(both[0], weights=weights), "synthetic") == {0: 30, 5: 6, 36: 1}
    backwards = gtpipe.open(both[0])[::-1]
    assert times(epoch(backwards, weights=weights), "synthetic") == {36: 30, 31: 6, 0: 1}
    rows = epoch([backwards, both[1]], weights=[weights, [0, 3, 0]])
    assert (times(rows, "synthetic"), times(rows, "real")) == ({36: 30, 31: 6, 0: 1}, {1: 3})
    data = gtpipe.convert(both[0], tmp_path / "data", split="train=0.5,val=0.5").destination
    val = gtpipe.open(data, split="val").table()["sequence"].to_numpy()
    for each in (np.arange(37) == val[3], val == val[3]):
        assert times(epoch(data, split="val", weights=each), "synthetic") == {val[3]: len(val)}


def test_later_passes_and_loaders_draw_anew_from_their_own_weights(both):
    weights = np.arange(37.0)
    pinned = [epoch(both[0], weights=weights, seed=9, epoch=number) for number in range(3)]
    loader = gtpipe.batches(both[0], columns="boxes2d", weights=weights, shuffle=True, seed=9)
    weights[:] = np.arange(37) == 4
    assert [[row["sequence"] for row in rows_in(loader)] for _ in pinned] == [[row[1] for row in e] for e in pinned]
    assert times(epoch(both[0], weights=weights, seed=9), "synthetic") == {4: 37} and pinned[0] != pinned[1]


def test_class_weights_balance_the_classes_that_the_steps_leave(tmp_path):
    data = stored(tmp_path, "data", [showing(1, 1)] * 15 + [showing(2)] * 2 + [showing(3)] + [showing()] * 2)

    def by_class(*steps):
        rows = epoch(data, steps, weights="class", columns="boxes2d")
        return Counter(np.searchsorted([15, 17, 18], [row[1] for row in rows], "right"))

    assert by_class() == {0: 6, 1: 6, 2: 6, 3: 2}
    merged = by_class(step("remap_labels", rename={"ball": "cone"}))
    assert (merged[0], merged[1], merged[2], merged[3]) == (9, 6, 3, 2)
    assert by_class(step("filter_objects", exclude="ball"))[2] == 1


@pytest.mark.parametrize("name", ["label", "semantic"])
def test_class_weights_take_a_label_or_a_semantic_mask(tmp_path, name):
    values = [id_ if name == "label" else np.full((4, 4), id_, np.int32) for id_ in [1] * 7 + [2]]
    column = Column.of_kind(name, kinds.INTEGER if name == "label" else kinds.SEMANTIC, labels=LABELS)
    data = gtpipe.write(tmp_path / "data", [{name: each} for each in values], kinds={name: column}).destination
    [batch] = gtpipe.batches(data, weights="class")
    assert Counter(np.asarray(each).max() for each in batch[name]) == {1: 4, 2: 4}


@given(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 0.1, 1, 2.5, 40])), max_size=30),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_each_capture_comes_as_often_as_its_weight_says_rounded_up_or_down(captures, world_size, seed):
    counts, weights = map(np.array, zip((1, 1.0), *captures, strict=True))
    rows = np.arange(len(counts))
    visits = Mixture(rows, rows * 0, weights, np.ones(1), len(rows), False).draw(counts, None, seed, 0, True)
    expected = weights * (counts > 0) * counts.sum() / (weights @ counts)
    assert (abs(np.bincount(visits.numbers % len(rows), minlength=len(rows)) - expected) < 1).all()
    assert visits.given.sum() == counts.sum() and len(set(visits.numbers)) == len(visits.numbers)
    dealt = []
    for rank in range(world_size):
        numbers, wanted = Sampling(True, seed, rank, world_size, 1, False, 0).share(visits, Epoch.pinned(0), 0)
        made = [(number, part) for number in numbers for part in range(counts[number % len(rows)])]
        dealt += made if wanted is None else [each for each, is_given in zip(made, wanted, strict=True) if is_given]
    whole = [
        (number, part) for number, count in zip(visits.numbers, visits.given, strict=True) for part in range(count)
    ]
    assert sorted(dealt) == sorted(whole[: len(whole) // world_size * world_size])


def test_the_chance_of_a_further_visit_is_the_fraction_of_the_weight():
    weights, rows = np.tile([0.1, 0.4, 1.7, 1.8], 25), np.arange(100)
    mixture = Mixture(rows, rows * 0, weights, np.ones(1), 100, False)
    drawn = [mixture.draw(np.ones(100, np.int8), None, 0, number, True).numbers for number in range(200)]
    assert np.bincount(np.concatenate(drawn) % 4) / 5000 == pytest.approx(weights[:4], abs=0.025)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": [1.0]}, "one number for each source.* has 2, but it has 1"),
        ({"shares": 0.8}, "a list of numbers"),
        ({"shares": [4, 1]}, "add up to 5"),
        ({"shares": [1.2, -0.2]}, "from 0 to 1"),
        ({"shares": [np.nan, 1]}, "from 0 to 1"),
        ({"shares": [0.999, 0.001]}, r"src\[1\], 0.001, is less than one of an epoch's 40 rows"),
        ({"shares": [0.5, 0.5], "pipeline": [step("filter_frames", min_objects=3)]}, r"src\[1\] has a share, but no"),
        ({"shares": [0.5, 0.5], "weights": [np.ones(37), np.zeros(3)]}, r"0 for all the rows of src\[1\]"),
        ({"shares": [0.5, 0.5], "start": 1}, "Give 'epoch' too"),
        ({"weights": "classes"}, "class"),
        ({"weights": np.ones(39)}, "39 numbers.* 40 rows"),
        ({"weights": np.ones(40)}, "could follow the list 'src' or its merge"),
        ({"weights": [np.ones(37), [1, -1, 1]]}, r"'weights\[1\]' has -1 for row 1"),
        ({"weights": [np.full(37, np.inf), [1, 1, 1]]}, "inf for row 0"),
        ({"weights": [np.ones(3), np.ones(37)]}, r"37 rows of src\[0\]"),
        ({"weights": {"cone": 2}}, "must be 'class', a number for each row"),
    ],
)
def test_bad_shares_and_weights_are_refused_before_the_loop(both, options, message):
    with pytest.raises(UsageError, match=message):
        gtpipe.batches(both, **options)


def test_class_weights_need_classes(tmp_path):
    data = gtpipe.write(tmp_path / "data", [{"value": np.zeros(3)}]).destination
    with pytest.raises(UsageError, match="needs boxes"):
        gtpipe.batches(data, weights="class")
