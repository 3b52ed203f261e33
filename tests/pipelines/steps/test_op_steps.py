"""`ops.<name>` and users' functions as steps."""

import pickle

import numpy as np
import pytest
from op_examples import assert_matches, examples, reference, with_arrays_as

import gtpipe
from gtpipe.errors import PipelineError
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps.declaration import plain
from gtpipe.sentis.ops import OPS


def run(source, steps, *names, backend="cpu", batch_size=3, **more):
    """Each named column, as a list of arrays."""
    batches = list(gtpipe.batches(source, steps, backend=backend, columns=names, batch_size=batch_size, **more))
    return [[np.asarray(cell.numpy()) for batch in batches for cell in batch[name]] for name in names]


@pytest.fixture(scope="module")
def frames(stored):
    """The captures of one camera."""
    return gtpipe.open(stored)[::2]


def op(name, **settings):
    return {"use": f"ops.{name}", **settings}


def _without_batch_axis(name, arguments):
    """A step works on one capture, so an op that wants (N, C, ...) gets (C, ...). Gives the op's arguments too."""
    if not OPS[name].channels_first:
        return arguments, arguments
    batched = range(2 if name == "grid_sample" else 1)
    whole = [value[:1] if at in batched else value for at, value in enumerate(arguments)]
    return [value[0] if at in batched else value for at, value in enumerate(whole)], whole


@pytest.mark.parametrize("name", OPS)
def test_every_op_is_a_step(frames, backend, name):
    arguments, whole = _without_batch_axis(name, examples(name, ["small"])[0])
    steps = []

    def as_column(array):
        steps.append(op("copy", x=array, output=f"operand{len(steps)}"))
        return steps[-1]["output"]

    settings = dict(zip(OPS[name].signature.parameters, map(plain, with_arrays_as(as_column, arguments)), strict=False))
    expected = reference(name, whole)
    outputs = [f"out{at}" for at in range(len(expected))]
    results = run(frames[:2], [*steps, op(name, output=outputs, **settings)], *outputs, backend=backend)
    for cells, wanted in zip(results, expected, strict=True):
        assert len(cells) == 2
        for cell in cells:
            assert_matches(cell, wanted[0] if OPS[name].channels_first and name != "roi_align" else wanted)


def test_operands_are_columns_numbers_or_rows_of_numbers(frames, backend):
    steps = [
        op("div", input="rgb", b=255, output="unit"),
        op("mul", input="unit", b=[0.3, 0.6, 0.1]),
        op("reduce_sum", input="unit", axes=[-1], keepdim=False, output="grey"),
        op("equal", input="semantic", b=0, output="sky"),
        op("where", c="sky", a=-1, b="grey", output="shown"),
        op("max", input=["shown", "depth"], output="larger"),
    ]
    rgb, semantic, depth, larger = map(
        np.stack, run(frames, steps, "rgb", "semantic", "depth", "larger", backend=backend)
    )
    assert_matches(larger, np.maximum(np.where(semantic == 0, -1, rgb / 255 @ [0.3, 0.6, 0.1]), depth, dtype="f4"))


def test_an_op_over_channels_takes_a_column_as_it_lies(frames, backend):
    window = {"pool": [2, 2], "stride": [2, 2], "pad": [0] * 4}
    steps = [op("max_pool", input=name, output=f"small_{name}", **window) for name in ("rgb", "depth")]
    for name in ("rgb", "depth"):
        whole, small = map(np.stack, run(frames, steps, name, f"small_{name}", backend=backend))
        n, height, width, *channels = whole.shape
        np.testing.assert_array_equal(small, whole.reshape(n, height // 2, 2, width // 2, 2, *channels).max((2, 4)))


def test_no_op_mixes_captures(frames, backend):
    steps = [op("reduce_mean", input="depth", keepdim=False, output="mean"), op("softmax", input="depth", axis=0)]
    together, alone = (run(frames, steps, "mean", "depth", backend=backend, batch_size=size) for size in (4, 1))
    np.testing.assert_equal(together, alone)
    np.testing.assert_allclose(together[0], np.mean(run(frames, [], "depth")[0], (1, 2), float), 1e-5)


def test_an_op_that_only_moves_values_keeps_their_type(frames, backend):
    rgb, planes = run(
        frames, [op("transpose", input="rgb", permutations=[2, 0, 1], output="p")], "rgb", "p", backend=backend
    )
    np.testing.assert_array_equal(np.stack(planes), np.stack(rgb).transpose(0, 3, 1, 2), strict=True)


def test_random_ops_follow_the_seed_and_the_capture(frames, backend):
    steps = [op("random_uniform", s=[5], low=0, high=1, output="noise")]
    first, again, other = (
        np.stack(run(frames, steps, "noise", backend=backend, seed=seed, epoch=0, batch_size=size)[0])
        for seed, size in ((1, 4), (1, 1), (2, 4))
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 2 * first.size


def near(ops, depth, limit=5.0):
    return ops.less(depth, ops.constant_of_shape([], limit))


@pytest.mark.parametrize("step", [op("greater", a=5.0, b="depth"), {"use": near, "input": "depth", "limit": 5.0}])
def test_a_result_that_lies_over_the_pixels_moves_with_them(frames, backend, step):
    steps = [{**step, "output": "near"}, {"use": "resize", "width": 50, "height": 40}]
    depth, marks = map(np.stack, run(frames, steps, "depth", "near", backend=backend))
    assert marks.shape == (4, 40, 50) and 0 < marks.mean() < 1
    np.testing.assert_array_equal(marks, depth < 5)


FILE = """\
def spread(ops, depth, scale=1.0):
    low, high = (reduce(depth, None, False) for reduce in (ops.reduce_min, ops.reduce_max))
    return ops.mul(ops.sub(high, low), scale), ops.non_zero(depth)

def faulty(ops, depth):
    return ops.add(depth, ops.cast(depth, "int"))

def forgetful(ops, depth):
    ops.relu(depth)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my steps").mkdir()
    (tmp_path / "my steps" / "mine.py").write_text(FILE, "utf-8-sig", newline="\r\n")
    return tmp_path


def test_a_function_in_a_file_beside_the_pipeline(frames, backend, folder):
    text = "[[step]]\nuse = 'my steps\\mine.py:spread'\ninput = 'depth'\noutput = ['spread', 'seen']\nscale = 2.0"
    (folder / "pipeline.toml").write_text(text)
    for depth, spread, seen in zip(
        *run(frames, folder / "pipeline.toml", "depth", "spread", "seen", backend=backend, batch_size=1), strict=True
    ):
        assert spread == 2 * np.ptp(depth)
        np.testing.assert_array_equal(seen, np.nonzero(depth))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (op("maxpool", input="depth"), "Did you mean 'ops.max_pool'"),
        (op("clip", input="depth", min=0), "needs the setting 'max'"),
        (op("clip", input="depth", min=0, mx=1), "Did you mean 'max'"),
        (op("relu"), "needs the setting 'input'"),
        (op("relu", input="instance"), "must be Float here.*Add a 'cast' step"),
        (op("relu", input="boxes2d"), "records, not tensors"),
        (op("relu", input=["depth", "rgb"]), "more columns than its operands"),
        (op("add", input="depth", b=[[1], [2, 3]]), "An operand is a column's name"),
        (op("add", input="rgb", b=[1, 2]), "add: .*broadcast"),
        (op("softmax", input="depth", axis=2), "softmax: Axis 2"),
        (op("top_k", input="depth", k=1, axis=0, largest=True, sorted=True), "'output' must name 2"),
        (op("relu", input="depth", kind="normal"), "cannot be of kind normal"),
        ({"use": "mine.py:faulty", "input": "depth"}, r"mine.py, line 6: add: .*one data type"),
        ({"use": "mine.py:forgetful", "input": "depth"}, "must return what `ops` gave it, not None"),
        ({"use": "mine.py:spred", "input": "depth"}, "Did you mean 'spread'"),
        ({"use": "mine.py:spread", "input": "depth", "scal": 2}, "'scal' is neither.*Did you mean 'scale'"),
        ({"use": "yours.py:spread", "input": "depth"}, "yours.py does not exist"),
        ({"use": "no_such_module:spread", "input": "depth"}, "No module named 'no_such_module'"),
    ],
)
def test_a_wrong_step_fails_before_a_frame_is_read(stored, folder, monkeypatch, step, words):
    monkeypatch.chdir(folder / "my steps")
    with pytest.raises(PipelineError, match=f"step 1.*{words}"):
        gtpipe.process(stored, folder / "never", [step], backend="cpu", dry_run=True)


GAIN = [2.0]


def amplified(ops, x):
    return ops.mul(x, GAIN[0])


def test_a_function_is_not_called_again_for_captures_that_lack_a_column(stored):
    """Half of the captures have range and no depth, and their plan is made only when they are read."""
    steps = [{"use": "planar_depth"}, {"use": amplified, "input": "depth", "output": "twice"}]
    GAIN[0] = 2.0
    batches, pickled = gtpipe.batches(stored, steps, 8, columns=["depth", "twice"]), load_pipeline(steps)
    Plan(pickled, gtpipe.open(stored).schema)
    GAIN[0] = 3.0
    batch = next(iter(batches))
    np.testing.assert_array_equal(batch["twice"].numpy(), batch["depth"].numpy() * 2)
    plan = Plan(pickle.loads(pickle.dumps(pickled)), gtpipe.open(stored).schema, ["twice"])
    assert plan.usual.entries[-1].value.arguments["b"] == 2
