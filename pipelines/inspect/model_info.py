"""`info` for an ONNX model: what it takes and gives, and what would keep it from running here or in Unity."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.perception.io.locations import as_location, local_path
from gtpipe.sentis.models import unity
from gtpipe.sentis.models.loader import read_onnx
from gtpipe.sentis.models.model import Model, TensorInfo

FORMAT = "onnx"


def model_path(src: object) -> Path | None:
    """Return the path, if it is that of a model."""
    if not (isinstance(src, str | os.PathLike) and os.fspath(src).casefold().endswith(f".{FORMAT}")):
        return None
    if (path := local_path(as_location(src, "src"))) is None:
        raise ArgumentError(f"{src} is in a bucket, but a model must be on this machine. Download it.")
    return None if path.is_dir() else path


def model_info(path: Path) -> dict[str, Any]:
    """Describe a model, also one that cannot run."""
    file = read_onnx(path)
    model, is_promised = file.model, file.model.default_opset_version in unity.OPSETS
    return {
        "path": path.name if path.is_absolute() else str(path),
        "format": FORMAT,
        "opset": model.default_opset_version,
        "producer": model.producer_name,
        "weights": sum(each.weights.size for each in model.constants),
        "inputs": [_described(each, model) for each in model.inputs],
        "outputs": [_described(each, model) for each in model.outputs],
        "operators": dict(Counter(layer.operator for layer in model.layers).most_common()),
        "unsupported": dict(file.unsupported),
        "unity": {
            "knows_opset": is_promised,
            "dropped": dict(unity.dropped(model)),
            "different": dict(unity.differences(model)),
        },
        "warnings": model.warnings,
    }


def _described(tensor: TensorInfo, model: Model) -> dict[str, Any]:
    dims = [dim.value if dim.is_value else model.param_names.get(str(dim)) for dim in tensor.shape]
    return {"name": tensor.name, "type": str(tensor.data_type), "shape": dims if tensor.shape.has_rank else None}
