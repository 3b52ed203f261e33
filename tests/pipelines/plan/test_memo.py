"""Host values that are kept from group to group."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stepping import run, step

import gtpipe
from gtpipe.pipelines.plan.graph import Memo
from gtpipe.pipelines.trace.host import GROUP, Host
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Input


class Chain:
    """The group, a copy of it, and `function` of that."""

    def __init__(self, function=lambda values: values * 2):
        self.calls, self.kept = 0, Memo()

        def counted(values):
            self.calls += 1
            return function(values)

        self.first = Host(np.copy, GROUP)
        self.second = Host(counted, self.first)

    def __call__(self, group):
        memoized = set()
        return self.kept.of(self.second, [self.kept.of(self.first, [group], memoized)], memoized)


def test_a_value_is_kept_while_its_operands_stay_equal():
    chain = Chain()
    values = [chain(np.array([1, 2])) for _ in range(10)]
    assert all(value.tolist() == [2, 4] for value in values)
    assert chain.calls == 2 and not values[-1].flags.writeable


@pytest.mark.parametrize("other", [np.array([0.0, -0.0]), np.zeros((2, 1)), np.zeros(2, np.int64), np.zeros(3)])
def test_any_change_in_an_operand_is_followed(other):
    chain = Chain(lambda values: values + values)
    for group in [np.zeros(2)] * 3 + [other] * 3 + [np.zeros(2), other] * 2:
        value = chain(group)
        assert (value.shape, value.dtype, value.tobytes()) == (group.shape, group.dtype, group.tobytes())


def test_a_value_that_cannot_be_made_read_only_is_not_kept():
    chain = Chain(np.ndarray.tolist)
    for _ in range(4):
        assert chain(np.array([1, 2])).pop() == 2


def test_a_value_that_depends_on_pixels_is_not_kept():
    kept, host, pixels = Memo(), Host(np.copy, Input(DataType.INT, [1])), np.zeros(1)
    for pixels[0] in 1, 1, 1, 2:
        assert kept.of(host, [pixels], memoized := set()) == pixels and not memoized


def test_a_thread_that_was_overtaken_gets_its_own_value():
    chain, ones, memoized = Chain(), np.ones(1), set()
    chain(ones)
    own = chain.kept.of(chain.first, [ones], memoized)
    assert memoized == {chain.first}
    assert [chain(np.full(1, 5.0)) for _ in range(3)] == [10] * 3
    assert chain.kept.of(chain.second, [own], memoized) == 2
    assert chain(np.full(1, 5.0)) == 10


def test_threads_with_different_groups_share_it():
    chain, groups = Chain(), np.arange(3000) // 7 % 3
    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(chain, groups[:, None]))
    assert np.concatenate(values).tolist() == (groups * 2).tolist()


@pytest.mark.parametrize(("size", "workers"), [(1, 1), (3, 1), (2, 4)])
def test_tables_follow_the_size_of_the_frames(backend, tmp_path, size, workers):
    random, shapes = np.random.default_rng(0), [(8, 12), (12, 8), (8, 12), (16, 16), None, (16, 16)]
    masks = [shape and random.integers(1, 99, shape, np.int32) for shape in shapes for _ in range(29)]
    rows = [{"frame": np.zeros(getattr(mask, "shape", (16, 16)), np.int32), "mask": mask} for mask in masks]
    gtpipe.write(tmp_path / "data", rows, kinds={"mask": "map", "frame": "map"})
    steps = step("resize", width=4, height=4), step("flip")
    results = run(tmp_path / "data", *steps, size=size, workers=workers, backend=backend)
    for mask, row in zip(masks, results, strict=True):
        if mask is None:
            assert row["mask"] is None
        else:
            down, across = (length // 4 for length in mask.shape)
            assert row["mask"].tolist() == mask[down // 2 :: down, ::-1][:, (across - 1) // 2 :: across].tolist()


def test_a_user_who_overwrites_a_batch_changes_no_other(stored):
    steps = [step("resize", width=16, height=12), step("ops.constant_of_shape", x=[2], value=3, output="threes")]
    feed, expected = gtpipe.batches(stored, steps, 1, workers=1), run(stored, *steps)
    for batch, row in zip(itertools.chain(*[feed] * 4), expected * 4, strict=True):
        for name in "rgb", "instance", "threes":
            values = batch[name].numpy()
            assert values[0].tolist() == row[name].tolist()
            values[...] = 0
