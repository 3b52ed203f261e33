"""The steps `model` and `detections`, on models whose results are known, and `info` on a model."""

import json
import pickle
import shutil

import cv2
import numpy as np
import onnx
import pytest
from law_backend import ReferenceProgram, _compute
from stepping import run, step
from tiny_models import BOX_FINDER, GREEN, floats, parsed, saved
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import PipelineError
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.runtime import compiled_graph

BOXES = [(8, 4, 20, 12), (30, 10, 6, 16)]
NAMES = {"names": "{0: 'crate', 1: 'leaf'}"}
WITH_IMAGES = step("filter_frames", has="rgb")
FIELDS = "x", "y", "width", "height"


@pytest.fixture
def _on_references(monkeypatch):
    """For the tests of variants, whose kernels would each take a second to compile."""
    monkeypatch.setattr(compiled_graph, "Program", ReferenceProgram)
    monkeypatch.setattr(CPUBackend, "compute", _compute)


def painted(box, size=(32, 48)):
    x, y, width, height = box
    image = np.zeros((*size, 3), np.uint8)
    image[y : y + height, x : x + width, 1] = 255
    return {
        "rgb": image,
        "boxes2d": [{"instance_id": 1, "label_id": 1, "label": "leaf", **dict(zip(FIELDS, box, strict=True))}],
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two green rectangles, and a capture without an image."""
    rows = [*map(painted, BOXES), {"rgb": None, "boxes2d": []}]
    return gtpipe.write(tmp_path_factory.mktemp("source") / "data", rows).destination


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("models") / "finder.onnx", BOX_FINDER, metadata=NAMES)


def detecting(path, **settings):
    return step("normalize"), step("model", path=path), step("detections", **{"format": "yolo"} | settings)


def boxes_of(rows, name="detections"):
    return [[tuple(round(box[field], 3) for field in FIELDS) for box in row[name]] for row in rows[:2]]


def test_boxes_come_back_in_the_sources_pixels(backend, source, finder, tmp_path):
    steps = [step("letterbox", width=96, height=96), step("random_flip"), *detecting(finder)]
    result = gtpipe.process(source, tmp_path / "out", {"keep": ["detections"], "step": steps}, backend=backend)
    found = gtpipe.open(result.destination)
    assert boxes_of([found[0], found[1]]) == [[box] for box in BOXES]
    [box] = found[1]["detections"]
    assert (box["instance_id"], box["label_id"], box["label"], box["score"]) == (1, 1, "leaf", pytest.approx(0.9))
    assert found.schema["detections"].labels == {0: "crate", 1: "leaf"}


@pytest.mark.usefixtures("_on_references")
class TestDetections:
    def test_a_capture_without_an_image_has_null(self, source, finder):
        rows = run(source, *detecting(finder, min_score=0.95))
        assert [row["detections"] for row in rows] == [[], [], None]

    def test_the_alternative_that_a_capture_took_is_undone(self, source, finder):
        pads = [step("pad", left=9, width=90, height=90), step("pad", top=7, width=90, height=90)]
        steps = {"keep": ["detections"], "step": [step("one_of", steps=pads), *detecting(finder)]}
        for seed in range(3):
            [batch] = gtpipe.batches(gtpipe.open(source)[:2], steps, 2, seed=seed)
            assert boxes_of([{"detections": each} for each in batch["detections"]]) == [[box] for box in BOXES]

    def test_a_crop_and_a_quarter_turn_are_undone(self, source, finder):
        moves = WITH_IMAGES, step("crop", x=10, y=2, width=30, height=28), step("rotate90")
        assert boxes_of(run(source, *moves, *detecting(finder), columns=["detections"])) == [
            [(10, 4, 18, 12)],
            [BOXES[1]],
        ]

    @pytest.mark.parametrize(
        "move",
        [
            step("mosaic", width=48, height=32),
            step("ops.transpose", input="rgb", permutations=[1, 0, 2], kind="rgb"),
        ],
        ids=lambda move: move["use"],
    )
    def test_what_cannot_be_undone_is_refused(self, source, finder, move):
        with pytest.raises(PipelineError, match="cannot be taken back"):
            run(source, move, *detecting(finder), columns=["detections"])

    @pytest.mark.parametrize("output", ["found", "same"])
    def test_a_step_may_change_the_models_result_first(self, source, finder, output):
        normalize, model, detections = detecting(finder, input=output)
        steps = (
            step("pad", left=9, width=90, height=90),
            normalize,
            model,
            step("ops.abs", input="found", output=output),
        )
        assert boxes_of(run(source, WITH_IMAGES, *steps, detections, columns=["detections"])) == [
            [box] for box in BOXES
        ]

    @pytest.mark.parametrize(
        ("format", "shape", "message"),
        [
            ("yolo_end2end", (8, 21), r"not \(8, 21\)"),
            ("yolo", (7, 21), "rotated"),
            ("yolo_end2end", (21, 7), "rotated"),
        ],
    )
    def test_an_output_of_another_meaning_is_refused(self, source, tmp_path, format, shape, message):
        path = saved(tmp_path / "m.onnx", SCALING.replace("H, W, 3", "3, H, W"), w=floats(1, *shape), metadata=NAMES)
        with pytest.raises(PipelineError, match=message):
            run(source, *detecting(path, format=format))

    def test_the_prototypes_of_masks_are_passed_over(self, source, tmp_path):
        graph = BOX_FINDER.replace(" found)", " found, float[] prototypes)").replace(
            "green =", "prototypes = Relu(image) green ="
        )
        path = saved(tmp_path / "m.onnx", graph, metadata=NAMES)
        assert boxes_of(run(source, *detecting(path), columns=["detections"])) == [[box] for box in BOXES]

    def test_classes_that_have_only_numbers_are_named_when_they_are_scored(self, source, tmp_path):
        pytest.importorskip("hotcoco")
        steps = {"keep": ["detections"], "step": detecting(saved(tmp_path / "m.onnx", BOX_FINDER))}
        found = gtpipe.process(source, tmp_path / "out", steps, backend="cpu").destination
        with pytest.raises(gtpipe.DataError, match="Name them with `classes=`"):
            gtpipe.evaluate(source, found)
        assert gtpipe.evaluate(source, found, classes=["crate", "leaf"]).summary["classes"] == pytest.approx(
            {"leaf": 1}
        )

    def test_the_frame_may_not_move_after_the_model(self, source, finder):
        *model, detections = detecting(finder)
        crop = step("crop", x=3, y=3, width=20, height=20, leave="found")
        with pytest.raises(PipelineError, match="Put 'detections' before 'crop'"):
            run(source, *model, crop, detections, columns=["detections"])

    def test_moved_labels_cannot_be_kept_beside_them(self, source, finder):
        with pytest.raises(PipelineError, match=r"source's pixels.*keep = \['detections'\]"):
            run(source, step("flip"), *detecting(finder), columns=["detections", "boxes2d"])

    def test_in_the_current_frame_they_follow_later_steps(self, source, finder):
        later = step("drop", input="found"), step("crop", x=30, y=0, width=18, height=32)
        rows = run(source, WITH_IMAGES, step("flip"), *detecting(finder, frame="current"), *later)
        assert boxes_of(rows) == boxes_of(rows, "boxes2d") == [[(0, 4, 10, 12)], []]

    def test_images_may_differ_in_size(self, finder, tmp_path):
        mixed = gtpipe.write(tmp_path / "data", [painted(BOXES[0]), painted(BOXES[1], (40, 36))]).destination
        assert boxes_of(run(mixed, *detecting(finder), columns=["detections"])) == [[box] for box in BOXES]

    @pytest.mark.parametrize(
        ("settings", "labels"),
        [
            ({"iou": 1.0}, ["leaf", "leaf"]),
            ({"iou": 1.0, "max_count": 1, "classes": ["a", "b"]}, ["b"]),
            ({"classes": {"plant": 1}}, ["plant"]),
            ({"classes": {"crate": 0}}, []),
        ],
    )
    def test_the_settings_choose_boxes(self, source, finder, settings, labels):
        assert [box["label"] for box in run(source, *detecting(finder, **settings))[0]["detections"]] == labels

    # Each gives the box (12, 8, 24, 8) of a 48 x 32 frame twice: as class 1 at 0.75, and as class 0 at 0.5.
    @pytest.mark.parametrize(
        ("format", "outputs"),
        [
            ("yolo", [np.transpose([[24, 12, 24, 8, 0.5, 0], [24, 12, 24, 8, 0, 0.75], *[[0] * 6] * 5])]),
            ("yolov5", [[[24, 12, 24, 8, 0.5, 1, 0], [24, 12, 24, 8, 0.75, 0, 1], *[[0] * 7] * 6]]),
            ("yolo_end2end", [[[12, 8, 36, 16, 0.5, 0], [12, 8, 36, 16, 0.75, 1]]]),
            ("detr", [np.log([[4, 1, 3], [1, 6, 1], [1, 1, 999]]), [[0.5, 0.375, 0.5, 0.25]] * 3]),
            ("rt_detr", [[[0.5, 0.375, 0.5, 0.25]] * 2, np.log([[1, 0.1], [0.1, 3]])]),
        ],
    )
    def test_each_format_is_decoded(self, source, tmp_path, format, outputs):
        names = "ab"[: len(outputs)]
        nodes = " ".join(f"{name} = Add(w{name}, zero)" for name in names)
        graph = f"""(float[1, 3, H, W] x) => ({", ".join(f"float[] {name}" for name in names)})
            {{ zero = ReduceMin<keepdims = 0>(x) {nodes} }}"""
        weights = {f"w{name}": np.float32([each]) for name, each in zip(names, outputs, strict=True)}
        path = saved(tmp_path / "m.onnx", graph, **weights)
        rows = run(source, *detecting(path, format=format, classes=["a", "b"]))
        assert boxes_of(rows)[0] == [(12, 8, 24, 8)] * 2
        assert [(box["label"], round(box["score"], 5)) for box in rows[0]["detections"]] == [("b", 0.75), ("a", 0.5)]


SCALING = "(float[1, H, W, 3] x) => (float[] y) { top = ReduceMax<keepdims = 0>(x) y = Mul(top, w) }"
HALVING = """(float[N, 3, H, W] x) => (float[N, 3, A, B] y) {
    y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)
}"""


def test_a_mask_is_stretched_to_the_frame_and_moved(backend, tmp_path):
    colors = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    source = gtpipe.write(tmp_path / "data", [{"rgb": colors}]).destination
    model = step("model", path=saved(tmp_path / "m.onnx", HALVING), kind="semantic", output="mask", classes=list("rgb"))
    [row] = run(source, step("normalize"), model, step("flip"), backend=backend)
    scores = cv2.resize(cv2.resize(np.float32(colors), (12, 8), interpolation=cv2.INTER_AREA), (24, 16))
    is_clear = np.diff(np.sort(scores), axis=2)[..., -1] > 0.01
    assert is_clear.mean() > 0.9
    np.testing.assert_array_equal(row["mask"][:, ::-1][is_clear], scores.argmax(axis=2)[is_clear] + 1)


@pytest.mark.usefixtures("_on_references")
class TestModel:
    def test_depth_follows_the_frame(self, source, tmp_path):
        model = step("model", path=saved(tmp_path / "m.onnx", GREEN), kind="depth")
        rows = run(source, WITH_IMAGES, model, step("rotate90"))
        np.testing.assert_array_equal(rows[0]["green"], rows[0]["rgb"][..., 1])

    @pytest.mark.parametrize("node", ["Identity(x)", "Transpose<perm = [0, 3, 1, 2]>(x)"])
    @pytest.mark.parametrize("sizes", [[(6, 8)], [(6, 8), (9, 5)]], ids=["one size", "two sizes"])
    def test_a_model_of_images_with_the_channels_last_may_give_either_order(self, node, sizes, tmp_path):
        images = [np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
        source = gtpipe.write(tmp_path / "data", [{"rgb": each} for each in images]).destination
        path = saved(tmp_path / "m.onnx", f"(float[N, H, W, 3] x) => (float[] mask) {{ mask = {node} }}")
        batches = gtpipe.batches(source, [step("model", path=path, kind="semantic")], 1, backend="cpu")
        for batch, image in zip(batches, images, strict=True):
            np.testing.assert_array_equal(batch["mask"].numpy()[0], image.argmax(axis=2))

    def test_one_channel_becomes_a_mask(self, source, tmp_path):
        path = saved(tmp_path / "m.onnx", GREEN)
        steps = [step("model", path=path, kind="semantic", threshold=100, classes=["Background", "leaf"])]
        found = gtpipe.open(gtpipe.process(source, tmp_path / "out", steps).destination)
        np.testing.assert_array_equal(found[0]["green"].numpy(), found[0]["rgb"].numpy()[..., 1] > 100)
        assert found.schema["green"].labels == {1: "leaf"}

    def test_an_inner_layer_and_a_filled_input(self, source, tmp_path):
        graph = """(float[N, H, W, 3] x, float[N, H, W, 1] gain) => (int64[] places) {
            total = ReduceSum<keepdims = 0>(gain)
            places = NonZero(x)
        }"""
        model = step("model", path=saved(tmp_path / "m.onnx", graph), fill={"gain": 2})
        assert run(source, model | {"output": {"sum": "total"}})[0]["sum"] == 2 * 32 * 48
        with pytest.raises(PipelineError, match=r"'places' \(NonZero\) depends on the data"):
            run(source, model)

    def test_a_model_that_is_saved_again_is_loaded_again(self, source, tmp_path):
        model = gtpipe.steps.Model(path=tmp_path / "m.onnx")
        for weight in 1, 2:
            saved(model.path, SCALING, w=np.float32(weight))
            assert run(source, model)[0]["y"] == 255 * weight

    def test_so_is_one_whose_external_weights_alone_have_changed(self, source, tmp_path):
        path, model = tmp_path / "m.onnx", parsed(SCALING, w=np.float32(1))
        onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
        assert run(source, step("model", path=path))[0]["y"] == 255
        np.float32([2]).tofile(tmp_path / "w.bin")
        assert run(source, step("model", path=path))[0]["y"] == 510

    def test_a_running_job_never_takes_another_model(self, tmp_path):
        model = gtpipe.steps.Model(path=saved(tmp_path / "m.onnx", SCALING, w=np.float32(1)))
        began_with, sent = model.settings(), pickle.dumps(model)
        saved(model.path, SCALING, w=np.float32(2))
        assert model.settings() == began_with
        with pytest.raises(PipelineError, match="not the model that the job began with"):
            pickle.loads(sent).settings()

    @pytest.mark.parametrize(("weight", "name"), [(1, "a"), (2, "a"), (1, "b")])
    def test_a_job_resumes_only_with_the_same_model_and_classes(self, tmp_path, weight, name):
        def interrupt(doing, done, total):
            if doing == "Writing" and done == total:
                raise KeyboardInterrupt

        def process(weight, name, **options):
            graph = SCALING.replace("keepdims = 0", "keepdims = 0, axes = [3]")
            path, classes = saved(tmp_path / "m.onnx", graph, w=np.float32(weight)), tmp_path / "names.txt"
            classes.write_text(f"background\n{name}\n")
            model = step("model", path=path, kind="semantic", threshold=1.5, classes=str(classes))
            return gtpipe.process(source, tmp_path / "out", [model], workers=1, **options)

        source = gtpipe.write(tmp_path / "data", [{"rgb": np.ones((2, 2, 3), np.uint8)}] * 70).destination
        with pytest.raises(KeyboardInterrupt):
            process(1, "a", progress=interrupt)
        result = process(weight, name)
        assert bool(result.resumed) == ((weight, name) == (1, "a"))
        assert {row["y"].numpy().max() for row in gtpipe.open(result.destination)} == {weight - 1}

    def test_files_are_found_beside_the_pipeline(self, source, finder, tmp_path):
        shutil.copy(finder, tmp_path / "mon modèle.onnx")
        (tmp_path / "names.txt").write_text("\ufeffcaisse\r\nfeuille\r\n", "utf-8")
        (tmp_path / "p.toml").write_text(
            """step = [{ use = "normalize" }, { use = "model", path = '.\\mon modèle.onnx' },
                { use = "detections", format = "YOLO", classes = "names.txt" }]""",
            "utf-8",
        )
        result = gtpipe.process(source, tmp_path / "out", tmp_path / "p.toml").destination
        assert gtpipe.open(result)[0]["detections"][0]["label"] == "feuille"
        for name in "feuille", "leaf":
            (tmp_path / "names.txt").write_text(f"caisse\n{name}\n", "utf-8")
            batch = next(iter(gtpipe.batches(source, tmp_path / "p.toml", 1)))
            assert batch["detections"][0][0]["label"] == name


@pytest.mark.parametrize(
    ("model", "detections", "message"),
    [
        ({"output": ["a", "b"]}, {}, "gives found, so 'output' must name 1"),
        ({"output": {"a": "fond"}}, {}, "no output or layer 'fond'. Did you mean 'found'"),
        ({"input": "rgb"}, {}, "Put 'normalize' first"),
        ({"input": ["image", "rgb"]}, {}, "Give each a column"),
        ({"classes": ["a"]}, {}, "need kind = 'semantic'"),
        ({"kind": "semantic"}, {}, "needs 'threshold'"),
        ({}, {"format": "detr"}, r"takes logits \(queries"),
        ({}, {"classes": ["a", "b", "c"]}, "has 2 classes, but 3 are named"),
        ({}, {"classes": {"a": 2}}, "from 0 to 1"),
    ],
)
def test_a_mistake_is_found_before_any_work(source, finder, model, detections, message):
    steps = [
        step("normalize", output="image"),
        step("model", path=finder) | model,
        step("detections", format="yolo") | detections,
    ]
    with pytest.raises(PipelineError, match=message):
        gtpipe.batches(source, steps, 1)


def test_info_says_what_unity_and_gtpipe_would_do(tmp_path):
    graph = """(float[batch, 3, 8, ?] x) => (float[] y) {
        pooled = MaxPool<kernel_shape = [2, 2], ceil_mode = 1, dilations = [1, 1]>(x)
        resized = Resize<mode = "cubic">(pooled, , s)
        smooth = Mish(resized)
        y = Det(smooth)
    }"""
    path = str(saved(tmp_path / "M.ONNX", graph, opset=18, s=floats(4)))
    assert CliRunner().invoke(app, ["info", path]).output.splitlines() == [
        "M.ONNX: ONNX opset 18, 4 weights",
        "input x: Float (batch, 3, 8, ?)",
        "output y: Float (...)",
        "operators: MaxPool (1), Resize (1), Mish (1), Det (1)",
        "",
        "gtpipe refuses it, for: Det (1).",
        "Unity's Sentis 1.2 would drop: Mish (1), Det (1).",
        "Unity's Sentis 1.2 would compute differently: MaxPool: ceil_mode = 1 is ignored (1); "
        "Resize: cubic runs as nearest (1).",
        "Unity promises only opsets 7 to 15.",
    ]
    assert json.loads(CliRunner().invoke(app, ["info", path, "--json"]).output)["unsupported"] == {"Det": 1}
