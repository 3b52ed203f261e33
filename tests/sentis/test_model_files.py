"""What the loader refuses, and weights in other files."""

import random
import sys

import numpy as np
import onnx
import pytest
from tiny_models import floats, parsed, saved

from gtpipe.errors import DataError, GtpipeError, MissingPathError, UsageError
from gtpipe.sentis import ModelLoader, WorkerFactory
from gtpipe.sentis.models.graph import ModelGraph

ADDING = "(float[3] x) => (float[3] y) { y = Add(x, w) }"


def refusal(model):
    with pytest.raises(DataError) as raised:
        ModelLoader.load(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return str(raised.value)


def test_all_that_is_missing_is_listed():
    graph = """(float[1, 1, 4, 4] x, uint8[2] n, string[1] text) => (float[] a, int64[] places, uint8[] sum) {
        one = Det(x)
        two = Det(x)
        own = com.example.Relu(x)
        a = Relu<sharpness = 2>(own)
        pooled, places = MaxPool<kernel_shape = [2, 2]>(x)
        sampled = GridSample<mode = "cubic">(x, x)
        trained = BatchNormalization<training_mode = 1>(x, x, x, x, x)
        sum = Add(n, n)
        product = MatMul(places, places)
    }"""
    assert refusal(parsed(graph, 20)).split(": ")[1].split(". ")[0].split("; ") == [
        "Add on uint8",
        "BatchNormalization with training_mode = 1",
        "Det (2 times)",
        "GridSample with mode = cubic",
        "MatMul on int64",
        "MaxPool with output 2",
        "Relu with sharpness = 2",
        "com.example.Relu",
        "inputs or outputs of string",
    ]


def test_an_integer_of_more_than_32_bits_may_only_be_a_limit():
    graph = """(float[3] x) => (float[] y)
        <int64 most = {9223372036854775807}, int64[1] zero = {0}, int64[1] one = {1}> {
        end = Unsqueeze(most, zero)
        %s
    }"""
    model = ModelLoader.load(parsed(graph % "y = Slice(x, one, end)").SerializeToString())
    assert WorkerFactory.create_worker("cpu", model).execute([1, 2, 3]).peek_output().numpy().tolist() == [2, 3]
    assert "Cast on integers of more than 32 bits" in refusal(parsed(graph % "y = Cast<to = 1>(end)"))
    filled = "big = ConstantOfShape<value = int64[1] {4294967296}>(one) y = Div(big, one)"
    assert "Div on integers of more than 32 bits" in refusal(parsed(graph % filled))
    assert "outputs of integers of more than 32 bits" in refusal(parsed(graph % "y = Identity(end)"))


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_out_of_range_is_refused(opset):
    assert f"opset {opset} (" in refusal(parsed(ADDING, opset, w=floats(3)))


def test_a_file_that_is_cut_off_anywhere_is_refused():
    content = parsed(ADDING, w=floats(3)).SerializeToString()
    assert all("cut off" in refusal(content[:length]) for length in range(len(content)))


def test_changed_bytes_give_a_model_or_a_clear_error():
    graph = "(float[1, 1, N, 4] x) => (float[] y) { c = Conv<strides = [1, 2]>(x, w) y = Cast<to = 1>(c) }"
    content, rng, refused = parsed(graph, w=floats(1, 1, 1, 2)).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        changed = bytearray(content)
        changed[rng.randrange(len(changed))] = rng.choice([0, 1, 9, 255, rng.randrange(256)])
        try:
            ModelGraph(ModelLoader.load(bytes(changed)))
        except GtpipeError:
            refused += 1
    assert 750 < refused < 1500


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "has a cycle"),
        ("y = Add(x, y)", "has a cycle"),
        ("y = Add(x, nothing)", "uses 'nothing', which no input"),
        ("y = Relu(x) y = Neg(x)", "two of its tensors are called 'y'"),
        ("y = Add(x)", "lacks an input"),
    ],
)
def test_a_broken_graph_is_refused(nodes, message):
    assert message in refusal(parsed(f"(float[3] x) => (float[3] y) {{ {nodes} }}"))


def test_nodes_may_be_in_any_order():
    model = ModelLoader.load(parsed("(float[3] x) => (float[3] y) { y = Neg(a) a = Relu(x) }").SerializeToString())
    assert [layer.operator for layer in model.layers] == ["Relu", "Neg"]


def test_an_oversized_model_is_refused_unread(tmp_path):
    model = parsed(ADDING, w=floats(3))
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    assert "1,099,511,627,776 numbers, and the limit is" in refusal(model)
    assert "larger than the limit" in refusal(parsed("(float[9999999, 9999999] x) => (float[] y) { y = Relu(x) }"))
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(3 << 30)
    assert "huge.onnx: it is larger than the 2 GiB" in refusal(tmp_path / "huge.onnx")


def test_a_huge_constant_is_never_made():
    graph = """(float[1] x) => (float[1] y) <int64[2] shape = {1000000, 1000000}, int64[1, 2] at = {5, 7}> {
        huge = ConstantOfShape<value = float[1] {2}>(shape)
        one = GatherND(huge, at)
        y = Add(x, one)
    }"""
    worker = WorkerFactory.create_worker("cpu", ModelLoader.load(parsed(graph).SerializeToString()))
    assert worker.execute([1]).peek_output().numpy().tolist() == [3]


def with_weights_in(folder, location):
    model = parsed(ADDING, w=np.float32([1, 2, 3]))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=4, length=12)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_weights_must_lie_in_the_folder(tmp_path):
    folder, values = tmp_path / "modèle un", np.float32([9, 1, 2, 3]).tobytes()
    (folder / "data").mkdir(parents=True)
    for file in folder / "data" / "w.bin", tmp_path / "outside.bin":
        file.write_bytes(values)
    for location in "data/w.bin", "data\\w.bin":
        assert ModelLoader.load(with_weights_in(folder, location)).constants[0].weights.tolist() == [1, 2, 3]
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    for location in "../outside.bin", str(tmp_path / "outside.bin"), "link.bin", "C:\\outside.bin":
        assert "outside its folder" in refusal(with_weights_in(folder, location))
    (folder / "loop.bin").symlink_to("loop.bin")
    for location in "lost.bin", "loop.bin":
        assert "Copy that file there too" in refusal(with_weights_in(folder, location))
    assert "Load it by its path" in refusal(with_weights_in(folder, "data/w.bin").read_bytes())
    (folder / "data" / "w.bin").write_bytes(values[:-1])
    assert "w.bin are cut off" in refusal(folder / "m.onnx")


def test_a_hubs_cache_of_links_is_a_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    (blobs / "abc").write_bytes(np.float32([9, 1, 2, 3]).tobytes())
    (snapshot / "w.bin").symlink_to(blobs / "abc")
    (snapshot / "model.onnx").symlink_to(with_weights_in(blobs, "w.bin"))
    assert ModelLoader.load(snapshot / "model.onnx").constants[0].weights.tolist() == [1, 2, 3]


def test_other_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(MissingPathError, match="does not exist"):
        ModelLoader.load(tmp_path / "m.onnx")
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\n")
    monkeypatch.setitem(sys.modules, "gtpipe.sentis.models.onnx_file", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[onnx\]'"):
        ModelLoader.load(saved(tmp_path / "m.onnx", ADDING, w=floats(3)))
