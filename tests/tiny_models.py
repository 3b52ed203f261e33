"""Small ONNX models, in ONNX's own text syntax."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

_FOLDER = tempfile.TemporaryDirectory()


def parsed(graph, opset=15, metadata=None, **weights):
    """A model from the text of its graph, such as `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> model {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items()
    )
    onnx.helper.set_model_props(model, metadata or {})
    return model


def saved(path, graph, **options):
    onnx.save(parsed(graph, **options), path)
    return path


def on_disk(graph):
    """The path of a model that lasts as long as this process."""
    return str(saved(Path(_FOLDER.name) / f"{hash(graph):x}.onnx", graph))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


BOX_FINDER = """(float[1, 3, H, W] image) => (float[1, 6, 6] found)
    <int64[1] channel = {1}, float half = {0.5}, int64 one = {1},
     float[1, 2, 6] scores = {0.1, 0.1, 0, 0, 0, 0, 0.9, 0.8, 0, 0, 0, 0}, int64[3] all = {1, 4, 6}> {
    green = Gather<axis = 1>(image, channel)
    is_lit = Greater(green, half)
    lit = Cast<to = 1>(is_lit)
    columns = ReduceMax<axes = [2], keepdims = 0>(lit)
    rows = ReduceMax<axes = [3], keepdims = 0>(lit)
    left = ArgMax<axis = 2>(columns)
    top = ArgMax<axis = 2>(rows)
    right = ArgMax<axis = 2, select_last_index = 1>(columns)
    bottom = ArgMax<axis = 2, select_last_index = 1>(rows)
    first = Concat<axis = 1>(left, top)
    last = Concat<axis = 1>(right, bottom)
    end = Add(last, one)
    low = Cast<to = 1>(first)
    high = Cast<to = 1>(end)
    centre = Mean(low, high)
    size = Sub(high, low)
    box = Concat<axis = 1>(centre, size)
    boxes = Expand(box, all)
    found = Concat<axis = 1>(boxes, scores)
}"""
"""As YOLO does, it gives the box around what is green twice, as class 1 with the scores 0.9 and 0.8."""

GREEN = """(float[N, H, W, 3] image) => (float[N, H, W] green) <int64 channel = {1}> {
    green = Gather<axis = 3>(image, channel)
}"""
