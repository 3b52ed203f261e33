"""Models and workers. Expected values come from onnxruntime or NumPy."""

import io

import numpy as np
import onnxruntime
import pytest
from nvrtc_device import NvrtcDevice
from tiny_models import floats, parsed

from gtpipe.errors import ArgumentError, DataError
from gtpipe.sentis import (
    DataType,
    DeviceType,
    Layer,
    ModelLoader,
    SymbolicTensorShape,
    TensorInt,
    Worker,
    WorkerFactory,
)
from gtpipe.sentis.eager import EagerOps

# It computes a shape in the graph, as exporters do.
FLATTENING = """(float[batch, 2, height, 3] x) => (float[batch, length] y)
    <int64[1] zero = {0}, int64[1] rest = {-1}, float two = {2}> {
    shape = Shape(x)
    batch = Gather(shape, zero)
    target = Concat<axis = 0>(batch, rest)
    doubled = Mul(x, two)
    positive = Relu(doubled)
    y = Reshape(positive, target)
}"""


def loaded(graph, **options):
    return ModelLoader.load(io.BytesIO(parsed(graph, **options).SerializeToString()))


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def test_a_model_has_symbolic_shapes_and_its_layers():
    model = loaded(FLATTENING, metadata={"author": "me"})
    x, y = *model.inputs, *model.outputs
    assert (x.name, x.data_type, x.shape) == ("x", DataType.FLOAT, SymbolicTensorShape("B", 2, "H", 3))
    assert (y.name, y.shape, model.param_names["L"]) == ("y", SymbolicTensorShape("B", "L"), "length")
    assert [layer.name for layer in model.layers] == ["shape", "batch", "target", "doubled", "positive", "y"]
    assert {each.name: each.data_type for each in model.constants}["rest"] is DataType.INT
    assert (model.default_opset_version, model.metadata) == (15, {"author": "me"})


def test_shapes_are_folded_and_a_chain_is_one_kernel(backend):
    worker = WorkerFactory.create_worker(backend, loaded(FLATTENING))
    for shape in (1, 2, 5, 3), (3, 2, 4, 3):
        x = floats(*shape)
        np.testing.assert_array_equal(worker.execute(x).peek_output().numpy(), (2 * x).clip(0).reshape(len(x), -1))
    assert worker.summary().endswith("as 1 kernels: 1 fused")


def test_an_output_is_borrowed_until_the_next_run(backend):
    worker = WorkerFactory.create_worker(backend, loaded("(float[2] x) => (float[2] y) { y = Add(x, x) }"))
    first = worker.execute([1, 2]).peek_output()
    array = first.numpy()
    second = worker.execute(first).peek_output("y")
    second.take_ownership()
    with pytest.raises(ArgumentError, match="disposed"):
        first.numpy()
    assert worker.execute({"x": second}).finish_execution_and_download_output()[1] == 16
    worker.dispose()
    assert (array.tolist(), second.numpy().tolist()) == ([2, 4], [4, 8])
    with pytest.raises(ArgumentError, match="disposed"):
        worker.execute([1, 2])


def test_a_model_can_be_edited(backend):
    original = loaded(FLATTENING)
    model, x = original.shallow_copy(), floats(1, 2, 5, 3)
    model.add_layer(Layer("Neg", ["doubled"], ["negative"]))
    model.add_output("negative")
    worker = WorkerFactory.create_worker(model, DeviceType(backend))
    worker.prepare_for_input({"x": x.shape})
    progress = [worker.schedule_progress for _ in worker.start_manual_schedule(x)]
    assert progress == [0.5, 1]
    np.testing.assert_array_equal(worker.peek_output("negative").numpy(), -2 * x)
    assert (len(original.layers), len(original.outputs)) == (6, 1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda worker: worker.execute(floats(1, 3, 5, 3)), r"takes 'x' Float\(B, 2, H, 3\), but TensorFloat\(1, 3"),
        (lambda worker: worker.execute(TensorInt.zeros([1, 2, 5, 3])), "but TensorInt"),
        (lambda worker: worker.execute({"X": floats(1, 2, 5, 3)}), "no input 'X'. Did you mean 'x'"),
        (lambda worker: worker.execute(), "has not been given"),
        (lambda worker: worker.peek_output(), "Call execute"),
        (lambda worker: worker.peek_output("doubled"), "needs Model.add_output"),
    ],
)
def test_a_wrong_call_is_an_error(misuse, message):
    with pytest.raises(ArgumentError, match=message):
        misuse(WorkerFactory.create_worker("cpu", loaded(FLATTENING)))


def test_an_error_names_the_layer():
    worker = WorkerFactory.create_worker("cpu", loaded("(float[N] x) => (float[N] y) { y = Add(x, w) }", w=floats(3)))
    with pytest.raises(ArgumentError, match=r"layer 'y' \(Add\) does not fit its inputs.*do not broadcast"):
        worker.execute(floats(4))


def test_shapes_may_depend_on_the_data(backend):
    graph = """(float[6] x) => (float[K] y, float[6] z) <float zero = {0}, int64[1] flat = {-1}> {
        z = Neg(x)
        is_positive = Greater(x, zero)
        found = NonZero(is_positive)
        places = Reshape(found, flat)
        y = Gather(z, places)
    }"""
    worker = WorkerFactory.create_worker(backend, loaded(graph))
    for x in np.float32([[1, -2, 3, -4, 5, -6], [-1] * 6, [-1, 2, -3, 4, -5, 6]]):
        worker.execute(x)
        assert [worker.peek_output(name).numpy().tolist() for name in "yz"] == [list(-x[x > 0]), list(-x)]


def scales(*values):
    return {"s": np.float32([1, 1, *values])}


# What ONNX's cases, which are of the newest opsets, leave out: an opset, the node, and its weights.
NODES = [
    (7, "Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(x)", {}),
    (9, 'Upsample<mode = "linear">(x, s)', scales(2, 1.5)),
    (10, "Resize(x, s)", scales(0.6, 1.7)),
    (
        11,
        'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, r, s)',
        scales(0.6, 1.7) | {"r": floats(0)},
    ),
    (13, 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)', scales(1 / 3, 2.2)),
    (
        19,
        'Resize<coordinate_transformation_mode = "half_pixel_symmetric", nearest_mode = "floor">(x, , s)',
        scales(1, 2.5),
    ),
    (13, "Squeeze(x, none)", {"none": np.int64([])}),
    (11, "Softmax(x)", {}),
    (7, "Clip<min = -0.5>(x)", {}),
    (7, 'Pad<pads = [0, 0, 1, -1, 0, 0, 2, 1], mode = "edge">(x)', {}),
    (7, "Slice<starts = [1], ends = [-1], axes = [3]>(x)", {}),
    (11, "ReduceSum<axes = [1]>(x)", {}),
    (7, "BatchNormalization(x, w, w, w, w)", {"w": abs(floats(4))}),
    (18, "GroupNormalization<num_groups = 2>(x, w, w)", {"w": floats(2)}),
    (15, 'Conv<auto_pad = "SAME_LOWER", strides = [2, 2], group = 2>(x, w)', {"w": floats(4, 2, 2, 3)}),
    (
        15,
        "ConvTranspose<group = 2, strides = [2, 3], dilations = [2, 1], pads = [1, 0, 3, 1]>(x, w)",
        {"w": floats(4, 3, 2, 3)},
    ),
    (15, "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)", {}),
    (
        19,
        "AveragePool<kernel_shape = [3, 2], strides = [3, 2], pads = [1, 0, 1, 0], "
        "ceil_mode = 1, count_include_pad = 1>(x)",
        {},
    ),
    (15, 'Einsum<equation = "bchw,kc,w->bkh">(x, w, v)', {"w": floats(3, 4), "v": floats(7)}),
    (15, "Cast<to = 3>(big)", {"big": np.int32([1, 200, -300])}),
]


@pytest.mark.parametrize(("opset", "node", "weights"), NODES, ids=[node.split("(")[0][:24] for _, node, _ in NODES])
def test_a_node_agrees_with_onnxruntime(backend, opset, node, weights):
    result = "int8" if node.startswith("Cast") else "float"
    model = parsed(f"(float[1, 4, 6, 7] x) => ({result}[] y) {{ y = {node} }}", opset, **weights).SerializeToString()
    x = floats(1, 4, 6, 7, seed=1)
    [wanted] = by_onnxruntime(model, {"x": x})
    found = WorkerFactory.create_worker(backend, ModelLoader.load(model)).execute(x).peek_output().numpy()
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_an_empty_list_of_integers_stays_one():
    model = parsed("(float[2] x) => (int64[] y) { y = Constant<value_ints = [1]>() }")
    del model.graph.node[0].attribute[0].ints[:]
    [constant] = ModelLoader.load(model.SerializeToString()).constants
    assert (constant.data_type, constant.weights.shape) == (DataType.INT, (0,))


def test_the_maximum_of_a_region_is_refused_since_unitys_is_never_negative():
    graph = '(float[1, 1, 4, 4] x) => (float[] y) { y = RoiAlign<mode = "max">(x, rois, at) }'
    with pytest.raises(DataError, match="RoiAlign with mode = max"):
        loaded(graph, rois=np.float32([[0, 0, 2, 2]]), at=np.int64([0]))


def test_a_model_compiles_for_the_gpu():
    graph = """(float[1, 2, 6, 7] x) => (float[] y) {
        convolved = Conv<pads = [1, 1, 1, 1]>(x, w)
        resized = Resize<mode = "cubic">(convolved, , s)
        y = Softmax(resized)
    }"""
    model, device, x = parsed(graph, w=floats(3, 2, 3, 3), **scales(1, 2)), NvrtcDevice(), floats(1, 2, 6, 7)
    found = Worker(ModelLoader.load(model.SerializeToString()), EagerOps(device)).execute(x).peek_output().numpy()
    np.testing.assert_allclose(found, by_onnxruntime(model.SerializeToString(), {"x": x})[0], atol=1e-5)
    assert len(device.sources) == 4


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    for package in ("torch", "safetensors", "huggingface_hub"):
        pytest.importorskip(package)
    import checkpoints

    try:
        checkpoints.resnet18_weights()
    except Exception as error:  # a proxy's refusal or a broken download is no OSError
        pytest.skip(f"ResNet-18's weights cannot be downloaded: {error}")
    return checkpoints.exported("resnet18", tmp_path_factory.mktemp("models"))


@pytest.mark.slow
def test_resnet18_agrees_with_onnxruntime(backend, resnet18):
    worker = WorkerFactory.create_worker(backend, ModelLoader.load(resnet18))
    for batch in 1, 2:
        images = floats(batch, 3, 224, 224, seed=batch)
        [wanted] = by_onnxruntime(resnet18, {"image": images})
        assert wanted.std() > 0.5
        np.testing.assert_allclose(worker.execute(images).peek_output().numpy(), wanted, rtol=0, atol=1e-3)
