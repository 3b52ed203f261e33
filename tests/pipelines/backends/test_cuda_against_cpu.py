"""Steps and samples give the CPU's results on the GPU, by each way in which tensors reach its kernels.

test_every_step.py compares every step on one dataset. Here frames have several tiles, and sources differ.
"""

import itertools

import numpy as np
import pytest
from law_steps import PHOTOS
from rows import rows_in, rows_of
from scenes import capture
from stepping import step
from tiny_models import floats, saved

import gtpipe
from gtpipe.perception import Column
from gtpipe.perception.model.kinds import KINDS
from gtpipe.pipelines.backends.cuda import backend as cuda_backend

PAIR = ["left", "right"]
SIZE = {"width": 72, "height": 60}
CROP, FOG = step("random_crop", **SIZE), step("fog", visibility=9, without_depth="skip")


def shaken(rgb, rng):
    return rgb ^ rng.integers(0, 4, rgb.shape, np.uint8)


CHAINS = {
    "mosaic": [step("drop", input="camera"), step("mosaic", **SIZE, probability=0.8, mask_fill=-1)],
    "pasting": [CROP, step("background", **PHOTOS, probability=0.7), step("copy_paste", probability=0.7)],
    "choices": [
        step("random_affine", **SIZE, angle=20, shift=0.4, mask_fill=-1),
        step("one_of", steps=[step("gamma"), FOG, step("random_erasing")], probability=0.8),
    ],
    "numpy": [
        CROP,
        step("one_of", steps=[step(shaken, numpy=True, input="rgb", aligned=True)], probability=0.7),
        step("random_flip"),
    ],
    "flow": [step("optical_flow"), CROP],
}


def rig(folder, run, labels, width=300, has_holes=False):
    """Two stereo videos of three steps, whose frames have two by three tiles."""
    random, captures = np.random.default_rng(list(run.encode())), []
    for sequence, at, sensor in itertools.product(range(2), range(3), PAIR):
        mask = random.integers(0, 3, (7, width // 20)).repeat(10, axis=0).repeat(20, axis=1)
        own = capture(mask, {1: 1, 2: 2}, labels, run=run, sequence=sequence, step=at, sensor=sensor)
        own["camera"]["position"] = [0.2 * (sensor == "right"), 0, 0.1 * at]
        own |= {"rgb": random.integers(0, 256, (*mask.shape, 3), np.uint8), "semantic": mask.astype(np.int32)}
        depth = (4 - mask + random.random(mask.shape)).astype(np.float32)
        captures.append(own | {"depth": None if has_holes and at == 1 else depth})
    columns = {name: Column.of_kind(name, KINDS[name], labels=labels) for name in ("instances", "boxes2d", "semantic")}
    columns["instance"] = Column.of_kind("instance", KINDS["instance"], objects="instances")
    columns |= {name: name for name in ("rgb", "depth", "camera")}
    return gtpipe.write(folder / run, captures, kinds=columns).destination


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("rigs"), {1: "crate", 2: "cone"}
    tiled = rig(folder, "a", labels)
    compact = gtpipe.convert(rig(folder, "d", labels), folder / "compact", layout="compact").destination
    return {
        "tiled": tiled,
        "other classes and nulls": [tiled, rig(folder, "b", {1: "ball", 2: "crate"}, has_holes=True)],
        "two sizes": [tiled, rig(folder, "c", labels, width=120)],
        "two layouts": [tiled, compact],
    }


def assert_same(rows, expected):
    assert len(rows) == len(expected) > 0
    for row, wanted in zip(rows, expected, strict=True):
        for name, value in wanted.items():
            if isinstance(value, tuple) and value[0] == "float32":
                assert row[name][:2] == value[:2], name
                ours, theirs = (np.frombuffer(each[2], np.float32) for each in (row[name], value))
                np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, err_msg=name)
            else:
                is_equal = row[name] == value  # pytest would take minutes to show how pixels differ
                assert is_equal, name


def compare_batches(source, steps, size, **options):
    """Over two passes, since labels are computed ahead of the pixels only after a quick read."""
    options = {"shuffle": True, "epoch": 1, "missing": "zeros", "split": "all", "workers": 3, **options}
    expected = rows_in(gtpipe.batches(source, steps, size, **options))
    loader = gtpipe.batches(source, steps, size, backend="gpu", **options)
    for _ in range(2):
        assert_same(rows_in(loader), expected)


@pytest.fixture
def in_pieces(monkeypatch):
    """Makes a group one batch, and an upload about two captures."""
    monkeypatch.setattr(cuda_backend, "_MOST_ROWS", 5)
    monkeypatch.setattr(cuda_backend, "_MOST_UPLOAD_BYTES", 400_000)


@pytest.mark.parametrize("source", ["tiled", "other classes and nulls", "two sizes", "two layouts"])
@pytest.mark.parametrize("chain", CHAINS)
def test_batches_and_process(gpu, sources, source, chain, in_pieces, tmp_path):
    compare_batches(sources[source], CHAINS[chain], 5)
    for backend in ("cpu", gpu):
        gtpipe.process(sources[source], tmp_path / backend, CHAINS[chain], backend=backend)
    assert_same(rows_of(tmp_path / gpu), rows_of(tmp_path / "cpu"))


def test_a_mosaics_cells_are_decoded_a_few_captures_at_a_time(gpu, sources, monkeypatch):
    monkeypatch.setattr(cuda_backend, "even_parts", lambda count, *_: [slice(at, at + 1) for at in range(count)])
    compare_batches(sources["other classes and nulls"], CHAINS["mosaic"], 5)


@pytest.mark.parametrize(
    "options",
    [
        {"views": PAIR},
        {"clip": 2, "stride": 2},
        {"clip": 2, "views": PAIR},
        {"shares": [0.2, 0.8]},
        {"weights": "class"},
        {"weights": np.arange(24.0) ** 2, "shares": [0.5, 0.5], "clip": 2},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("chain", [None, "pasting", "numpy"])
def test_samples_and_mixtures(gpu, sources, chain, options, in_pieces):
    compare_batches(sources["other classes and nulls"], CHAINS.get(chain, []), 2, **options)


def test_a_model_with_weights(gpu, sources, in_pieces, tmp_path):
    graph = """(float[N, 3, H, W] image) => (float[N, 4] scores) {
        wide = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, filters)
        active = Relu(wide)
        pooled = GlobalAveragePool(active)
        flat = Flatten(pooled)
        logits = MatMul(flat, weights)
        scores = Softmax(logits)
    }"""
    path = saved(tmp_path / "model.onnx", graph, filters=floats(8, 3, 3, 3) / 4, weights=floats(8, 4))
    steps = [CROP, step("normalize", output="image"), step("model", path=path, input="image")]
    compare_batches(sources["tiled"], steps, 5, columns=["scores"])
