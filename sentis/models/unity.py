"""What Unity's own Sentis 1.2 would make of a model, going by its manual and its source.

It leaves out an operator that it lacks, and ignores an attribute that it lacks, with no more than a line in its log.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gtpipe.sentis.models.model import Layer, Model

OPSETS = range(7, 16)
_NAMES = """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli Cast
    CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div
    Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual Hardmax HardSigmoid HardSwish Identity ImageScaler InstanceNormalization IsInf
    IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN LSTM MatMul Max MaxPool Mean Min Mod Mul
    Multinomial Neg NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign Round Scatter ScatterElements ScatterND Selu Shape
    Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan
    Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor"""
OPERATORS = frozenset(_NAMES.split())

# The attributes that it ignores, each with the value that it acts on instead. None stands for no attribute at all.
_POOLING = {"ceil_mode": 0, "dilations": 1, "storage_order": 0, "count_include_pad": 0}
_IGNORED: Mapping[str, Mapping[str, Any]] = {
    "AveragePool": _POOLING,
    "MaxPool": _POOLING,
    "BatchNormalization": {"spatial": 1, "training_mode": 0},
    "ConvTranspose": {"dilations": 1, "group": 1, "output_shape": None},
    "Gemm": {"alpha": 1, "beta": 1},
    "Resize": {"exclude_outside": 0, "antialias": 0, "axes": None, "keep_aspect_ratio_policy": "stretch"},
    "RoiAlign": {"coordinate_transformation_mode": "output_half_pixel"},
}


def dropped(model: Model) -> Counter[str]:
    """Count the layers of each operator that Unity would leave out."""
    return Counter(layer.operator for layer in model.layers if layer.operator not in OPERATORS)


def differences(model: Model) -> Counter[str]:
    """Count the layers that Unity would compute differently, by what it would do."""
    return Counter(f"{layer.operator}: {what}" for layer in model.layers for what in _differences(layer))


def _differences(layer: Layer) -> Iterator[str]:
    given = dict(layer.attributes)
    if not np.any(given.get("pads", 0)) and not str(given.get("auto_pad")).startswith("SAME"):
        given.pop("count_include_pad", None)
    for name, assumed in _IGNORED.get(layer.operator, {}).items():
        if name in given and any(value != assumed for value in np.ravel(given[name]).tolist()):
            yield f"{name} = {given[name]} is ignored"
    if layer.operator == "Pad" and any(layer.inputs[3:]):
        yield "axes are ignored"
    if layer.operator == "Resize" and given.get("mode") == "cubic":
        yield "cubic runs as nearest"
    if layer.operator == "Resize" and given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        yield "roi and extrapolation_value are ignored"
