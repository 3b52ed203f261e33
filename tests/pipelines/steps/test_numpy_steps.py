"""Plain functions of arrays and records as steps."""

import json
import os
import pickle
import threading
import time
from multiprocessing.reduction import ForkingPickler

import cv2
import numpy as np
import pytest
from law_sources import written
from small_runs import HEIGHT, WIDTH
from stepping import run, step

import gtpipe
from gtpipe.errors import DataError, PipelineError
from gtpipe.pipelines.runtime import processes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return written(tmp_path_factory.mktemp("numpy") / "data", sequences=6)


def plain(function, input, output=None, **settings):
    return step(function, numpy=True, input=input, **settings, **({} if output is None else {"output": output}))


def test_opencv_runs_between_traced_steps(scenes, backend):
    def median(rgb, size):
        assert rgb.dtype == np.uint8
        rgb[:] = cv2.medianBlur(rgb, size)
        return rgb

    before = [step("flip"), step("ops.copy", input="rgb", output="untouched")]
    after = [plain(median, "rgb", aligned=True, size=3), step(lambda ops, rgb: 255 - rgb, input="rgb")]
    rows = run(scenes, *before, *after, columns=["rgb", "untouched", "boxes2d"], backend=backend)
    for old, new in zip(run(scenes), rows, strict=True):
        mirrored = np.ascontiguousarray(old["rgb"][:, ::-1])
        np.testing.assert_array_equal(new["rgb"], 255 - cv2.medianBlur(mirrored, 3))
        np.testing.assert_array_equal(new["untouched"], mirrored)
        assert new["boxes2d"][0]["x"] == WIDTH - old["boxes2d"][0]["x"] - old["boxes2d"][0]["width"]


@pytest.mark.slow
def test_a_pytorch_model_is_a_step(scenes):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 5)
    embed = plain(
        lambda rgb: model(torch.from_numpy(rgb).float().mean((0, 1))), "rgb", "code", kind="tensor", shape=[5]
    )
    weights, bias = (each.detach().numpy() for each in model.parameters())
    for row in run(scenes, embed):
        np.testing.assert_allclose(row["code"], weights @ row["rgb"].mean((0, 1)) + bias, atol=1e-3)


def test_records_come_and_go_as_dicts_and_later_steps_use_them(scenes):
    def first_as_cone(boxes, camera, sequence):
        box = {key: value for key, value in boxes[0].items() if key != "label_id"}
        return [box | {"label": "cone", "x": np.float32(1)}], camera["fx"] + sequence, {"count": np.int64(len(boxes))}

    outputs = ["boxes2d", {"name": "sum", "kind": "number"}, {"name": "facts", "kind": "json"}]
    steps = plain(first_as_cone, ["boxes2d", "camera", "sequence"], outputs), step("flip")
    labels = gtpipe.open(scenes).schema["boxes2d"].labels
    for number, row in enumerate(run(scenes, *steps, columns=["boxes2d", "camera", "sum", "facts"])):
        (box,) = row["boxes2d"]
        assert labels[box["label_id"]] == box["label"] == "cone" and box["x"] + box["width"] == WIDTH - 1
        assert row["sum"] == row["camera"]["fx"] + number and row["facts"] == {"count": 3}


def ids(objects):
    return [each["instance_id"] for each in objects]


WITHOUT_FIRST = plain(lambda boxes: boxes[1:], "boxes2d")


def test_a_dropped_object_leaves_the_other_lists_and_the_masks(scenes, tmp_path):
    for old, new in zip(run(scenes), run(scenes, WITHOUT_FIRST), strict=True):
        first, *others = ids(old["boxes2d"])
        assert ids(new["boxes2d"]) == ids(new["instances"]) == others
        for mask in ("instance", "semantic"):
            np.testing.assert_array_equal(new[mask], np.where(old["instance"] == first, 0, old[mask]))
    gtpipe.process(scenes, tmp_path / "out", [WITHOUT_FIRST], to="coco", backend="cpu")
    (file,) = (tmp_path / "out").glob("annotations/instances_*.json")
    assert len(json.loads(file.read_text())["annotations"]) == 2 * 6


def test_an_object_stays_if_a_returned_list_has_it_or_the_function_is_not_called(scenes):
    passed_through = plain(lambda boxes, listed: (boxes[1:], listed), *[["boxes2d", "instances"]] * 2)
    for old, new in zip(run(scenes), run(scenes, passed_through), strict=True):
        np.testing.assert_array_equal(new["instance"], old["instance"])
    rows = run(scenes, step("one_of", steps=[WITHOUT_FIRST], probability=0.5))
    assert {len(row["boxes2d"]) for row in rows} == {2, 3}
    assert all(ids(row["boxes2d"]) == ids(row["instances"]) == np.unique(row["instance"])[1:].tolist() for row in rows)


def test_masks_that_cannot_follow_the_lists_are_refused(scenes, tmp_path):
    renumbered = plain(lambda boxes: [box | {"instance_id": 99 + at} for at, box in enumerate(boxes)], "boxes2d")
    assert ids(run(scenes, renumbered, columns="boxes2d")[0]["boxes2d"]) == [99, 100, 101]
    with pytest.raises(DataError, match=r"step 1 .* took objects out of 'boxes2d' and added others"):
        run(scenes, renumbered, columns="instance")
    source = written(tmp_path / "data", ["boxes", "semantic"])
    assert run(source, plain(lambda boxes: boxes[::-1], "boxes2d"))[0]["semantic"].any()
    with pytest.raises(DataError, match="cannot be found in 'semantic' without an instance mask"):
        run(source, WITHOUT_FIRST)


DRAW = plain(lambda rng, sequence: rng.random(), "sequence", "draw", kind="number")


def test_the_rng_follows_the_seed_the_epoch_and_the_row_alone(scenes):
    def draws(source=scenes, **options):
        return [row["draw"] for row in run(source, DRAW, columns="draw", **options)]

    assert draws() == draws(size=1, workers=1) and draws(gtpipe.open(scenes)[2:4]) == draws()[2:4]
    assert len({*draws(), *draws(seed=1), *draws(epoch=1)}) == 18


@pytest.mark.slow
def test_a_lambda_runs_on_worker_processes_with_the_same_draws(tmp_path, monkeypatch):
    np.save(source := tmp_path / "x.npy", np.arange(70 * 4, dtype="i4").reshape(70, 4))
    outputs = ["x", {"name": "process", "kind": "integer"}]
    steps = [plain(lambda x, rng: (rng.permutation(x), os.getpid()), "x", outputs)]
    here = gtpipe.open(gtpipe.process(source, tmp_path / "a", steps, backend="cpu", workers=1).destination)
    monkeypatch.setattr(processes, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(processes, "_LEAST_WORK", 0)
    there = gtpipe.open(gtpipe.process(source, tmp_path / "b", steps, backend="cpu", workers=2).destination)
    assert {row["process"] for row in there} - {os.getpid()}
    np.testing.assert_equal([row["x"].numpy() for row in there], [row["x"].numpy() for row in here])


@pytest.mark.slow
def test_a_lambda_reaches_a_spawned_worker_of_a_data_loader(scenes):
    pytest.importorskip("torch")
    from gtpipe.torch import Dataset

    data = Dataset(scenes, [DRAW], columns="draw", epoch=0)
    data._epoch = data._epoch.numpy().copy()  # shared memory can be sent only while a process starts
    assert pickle.loads(ForkingPickler.dumps(data))[3]["draw"] == run(scenes, DRAW)[3]["draw"]


def test_calls_take_turns_unless_the_function_is_thread_safe(tmp_path):
    source = gtpipe.write(tmp_path / "data", [{"x": number} for number in range(4)]).destination
    inside, both = [], threading.Barrier(2, timeout=30)

    def alone(x):
        inside.append(x)
        time.sleep(0.01)
        count = len(inside)
        inside.remove(x)
        return count

    assert [row["x"] for row in run(source, plain(alone, "x"), workers=2)] == [1] * 4
    assert {row["x"] for row in run(source, plain(lambda x: both.wait(), "x", thread_safe=True), workers=2)} == {0, 1}


def halved(rgb, instance, camera):
    smaller = {key: camera[key] / 2 for key in ("width", "height", "fx", "fy", "cx", "cy")}
    return rgb[::2, ::2], instance[::2, ::2], camera | smaller


MOVED = ["rgb", "instance", "camera"]
HALF = [{"name": "rgb", "shape": [HEIGHT // 2, WIDTH // 2, 3]}, *MOVED[1:]]


def test_what_the_function_returns_moves_on_and_the_rest_is_refused(scenes):
    steps = [plain(halved, MOVED, HALF), step("flip")]
    for old, new in zip(run(scenes), run(scenes, *steps, columns=MOVED), strict=True):
        np.testing.assert_array_equal(new["instance"], old["instance"][::2, ::2][:, ::-1])
        assert new["camera"]["cx"] == WIDTH / 4
    for name in ("boxes2d", "depth", "semantic"):
        with pytest.raises(PipelineError, match=rf"Step 1 \(halved\) may move .* '{name}' does not follow.*aligned"):
            run(scenes, *steps, columns=name)
    with pytest.raises(PipelineError, match="may move"):
        run(scenes, plain(lambda rgb: rgb[:, ::-1, 0], "rgb", "red", kind="map"))


def test_a_plain_tensor_cannot_smuggle_moved_pixels_back(scenes):
    mirrored = plain(lambda rgb: rgb[:, ::-1], "rgb", "raw", kind="tensor", shape=[HEIGHT, WIDTH, 3])
    with pytest.raises(PipelineError, match="may move"):
        run(scenes, mirrored, step("ops.copy", input="raw", output="rgb", kind="image"))


def test_changing_a_column_puts_what_was_made_from_it_out_of_date(scenes, stored):
    steps = [step("range"), plain(lambda depth: depth / 2, "depth", aligned=True)]
    assert gtpipe.batches(scenes, steps).schema["range"].superseded_by == "depth"
    with pytest.raises(PipelineError, match="rewrites 'boxes3d', which 'projected_boxes' was made from"):
        gtpipe.batches(stored, [step("project_boxes3d"), plain(lambda boxes: boxes[:1], "boxes3d")])


def test_frames_of_several_sizes_and_results_of_any_length(tmp_path):
    rows = [{"rgb": np.full((side, 4, 3), value, np.uint8)} for side, value in [(2, 1), (3, 2), (3, 3)]]
    source = gtpipe.write(tmp_path / "data", rows).destination
    outputs = [{"name": "red", "kind": "map"}, {"name": "ones", "kind": "tensor", "shape": [-1]}]
    steps = [
        plain(lambda rgb: (rgb[..., 0], np.ones(rgb.max())), "rgb", outputs, aligned=True),
        step(lambda ops, ones: ones.sum(), input="ones", output="total"),
    ]
    result = gtpipe.open(gtpipe.process(source, tmp_path / "out", steps, backend="cpu").destination)
    assert [(row["red"].numpy().shape, row["total"].numpy()) for row in result] == [
        ((2, 4), 1),
        ((3, 4), 2),
        ((3, 4), 3),
    ]
    with pytest.raises(DataError, match=r"shape \(2, 4, 3\) for 'rgb', which is declared as \(3, 4, 3\)"):
        run(source, plain(lambda rgb: rgb[:2], "rgb"), size=1)


def test_a_missing_input_is_none_and_never_zeros(tmp_path):
    source = gtpipe.write(
        tmp_path / "data", [{"a": 1, "b": 2}, {"a": 1, "b": None}, {"a": None, "b": None}]
    ).destination
    shown = plain(lambda a, b: f"{a} {b}", ["a", "b"], "shown", kind="text")
    assert [row["shown"] for row in run(source, shown)] == ["1 2", "1 None", None]
    with pytest.raises(DataError, match=r"TypeError.*The capture has no 'b'"):
        run(source, plain(lambda a, b: a + b, ["a", "b"]))
    with pytest.raises(DataError, match="must return None for 'b'"):
        run(source, plain(lambda a, b: (a, a), ["a", "b"], ["a", "b"]))


def test_one_of_calls_it_only_for_the_captures_that_chose_it(scenes):
    calls = []

    def white(rgb):
        calls.append(1)
        return np.full_like(rgb, 255)

    choice = step("one_of", steps=[plain(white, "rgb", aligned=True)], probability=0.5)
    pairs = list(zip(run(scenes), run(scenes, choice), strict=True))
    assert 0 < len(calls) == sum(new["rgb"].min() == 255 for _, new in pairs) < len(pairs)
    assert all(new["rgb"].min() == 255 or np.array_equal(old["rgb"], new["rgb"]) for old, new in pairs)


@pytest.mark.parametrize(
    ("function", "name", "words"),
    [
        (lambda x: x[1:], "rgb", r"the shape \(47, 64, 3\) for 'rgb', which is declared as \(48, 64, 3\)"),
        (lambda x: x / 255, "rgb", "float64 for 'rgb', which is declared as uint8"),
        (lambda x: x.astype(int) + 300, "rgb", "int64 for 'rgb', which is declared as uint8"),
        (lambda x: {"image": x}, "rgb", "must be an array of numbers"),
        (lambda x: None, "rgb", "returned None for 'rgb'"),
        (lambda x: x.nothing, "rgb", r"test_numpy_steps.py, line \d+: AttributeError"),
        (lambda x: cv2.blur(x.astype("f4") * 9, (3, 3)).astype(int), "instance", "stands for nothing"),
        (lambda x: x + 90, "semantic", "Name a new class"),
        (lambda x: [x[0] | {"label": "cat"}], "boxes2d", "the label 'cat'"),
        (lambda x: [x[0] | {"score": 1}], "boxes2d", "has the field 'score'"),
        (lambda x: [x[0] | {"x": "left"}], "boxes2d", "not of kind boxes2d"),
        (lambda x: [x[0] | {"instance_id": None}], "boxes2d", "no 'instance_id'"),
        (lambda x: [{"instance_id": 1, "x": 0}], "boxes2d", "has no 'y'"),
        (lambda x: np.zeros((2, 4)), "boxes2d", "a list of dicts"),
        (lambda x: 3, "camera", "not of kind camera"),
    ],
)
def test_a_result_that_is_not_as_declared_names_the_capture_and_the_step(scenes, function, name, words):
    with pytest.raises(DataError, match=rf"sequence.*step 1 \(<lambda>\): .*{words}"):
        run(scenes, plain(function, name, aligned=True), columns=name)


def test_results_must_fit_each_other(scenes):
    with pytest.raises(DataError, match="a tuple of 3 values"):
        run(scenes, plain(lambda *inputs: inputs[:2], MOVED, MOVED), columns=MOVED)
    with pytest.raises(DataError, match="a frame of 32x24, and 'camera' for one of 64x48"):
        run(scenes, plain(lambda *inputs: (*halved(*inputs)[:2], inputs[2]), MOVED, HALF), columns=MOVED)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"output": "new"}, "give its 'kind'"),
        ({"output": "new", "kind": "tensor"}, "give its 'shape'"),
        ({"output": "new", "kind": "numbr"}, "Did you mean 'number'"),
        ({"output": "new", "kind": "number", "shape": [1]}, "has no 'dtype', 'shape'"),
        ({"output": "step"}, "cannot write to 'step'"),
        ({"output": ["rgb", "RGB"]}, "twice"),
        ({"output": ["rgb", "new"], "kind": "map"}, "describe each"),
        ({"output": [{"name": "new", "knd": "map"}]}, "Did you mean 'kind'"),
        ({"kind": "depth", "shape": [4, 4, 3]}, "cannot be of kind depth"),
        ({"shape": [-1, 4, 3]}, "give -1 for both"),
        ({"shape": [4, 4, 3], "aligned": True}, "'aligned' is set"),
        ({"dtype": "float16"}, "'dtype' must be one of"),
        ({"gain": 2}, "'gain' is neither a setting"),
        ({"dtyp": "uint8"}, "Did you mean 'dtype'"),
        ({"probability": 0.5}, "put the step in a 'one_of'"),
        ({"input": ["rgb", "depth"]}, "too many positional"),
        ({"use": lambda ops, rgb: rgb}, "gets no 'ops'"),
        ({"numpy": "yes"}, "true or false"),
    ],
)
def test_a_wrong_declaration_fails_before_the_function_is_called(scenes, settings, words):
    with pytest.raises(PipelineError, match=f"step 1.*{words}"):
        gtpipe.batches(scenes, [plain(lambda rgb: 1 / 0, "rgb") | settings])


def test_a_pipeline_file_names_a_numpy_function(scenes, tmp_path):
    (tmp_path / "mine.py").write_text("def bright(rgb, level):\n    return rgb[..., 1] > level\n")
    text = "[[step]]\nuse = 'mine.py:bright'\nNumPy = true\nAligned = true\ninput = 'RGB'\nlevel = 100\n"
    (tmp_path / "steps.toml").write_text(text + "Output = [{ name = 'seen', Kind = 'semantic', labels = ['thing'] }]")
    result = gtpipe.open(gtpipe.process(scenes, tmp_path / "out", tmp_path / "steps.toml", backend="cpu").destination)
    assert result.schema["seen"].labels == {1: "thing"}
    np.testing.assert_array_equal(result[0]["seen"].numpy(), result[0]["instance"].numpy() > 0)
