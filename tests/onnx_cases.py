"""ONNX's own node test cases, as model files with their inputs and expected outputs."""

import functools
import pickle
import re
import warnings
from collections import namedtuple
from importlib import metadata
from pathlib import Path

import numpy as np
from filelock import FileLock

from gtpipe.sentis import ModelLoader, WorkerFactory
from gtpipe.sentis.models.loader import read_onnx

Case = namedtuple("Case", "name model inputs outputs rtol atol")

CACHE = Path(__file__).resolve().parents[1] / ".pytest_cache" / f"onnx-{metadata.version('onnx')}-models.pickle"

CANCELLING = re.compile(r"test_(logsoftmax_small_log_probability_.*|geglu_tanh)_expanded.*")
"""These spell out a formula that subtracts nearly equal numbers, and expect more digits than float32 has left."""
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""It counts what `ceil_mode` adds as padding. PyTorch and onnxruntime do not, so it is held to onnxruntime's result."""


def _collect():
    import onnx
    from onnx.backend.test.case.node import collect_testcases

    def plain(value):
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    for case in everything:
        inputs, outputs = (list(map(plain, values)) for values in case.data_sets[0])
        yield case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol


@functools.cache
def all_cases():
    """Collecting takes seconds, so one process does it for all."""
    CACHE.parent.mkdir(exist_ok=True)
    with FileLock(CACHE.with_suffix(".lock")):
        if not CACHE.exists():
            CACHE.with_suffix(".tmp").write_bytes(pickle.dumps(list(_collect())))
            CACHE.with_suffix(".tmp").replace(CACHE)
    return [Case(*fields) for fields in pickle.loads(CACHE.read_bytes())]


@functools.cache
def refusals():
    """What the loader refuses in each case, by the case's name. Nothing here depends on a result."""
    return {case.name: sorted(read_onnx(case.model).unsupported) for case in all_cases()}


def supported_cases():
    return [case for case in all_cases() if not refusals()[case.name]]


def check(backend, case):
    """Run a case, and compare its shapes and values with ONNX's, at ONNX's tolerances."""
    model = ModelLoader.load(case.model)
    worker = WorkerFactory.create_worker(backend, model)
    worker.execute({each.name: _narrowed(array) for each, array in zip(model.inputs, case.inputs, strict=True)})
    for output, wanted in zip(model.outputs, map(np.asarray, case.outputs), strict=True):
        result = worker.peek_output(output).numpy()
        if wanted.dtype.kind == "f":
            with np.errstate(over="ignore"):
                np.testing.assert_allclose(result.astype(wanted.dtype), wanted, case.rtol, case.atol, strict=True)
        else:
            np.testing.assert_array_equal(result, _narrowed(wanted).astype(np.int32), strict=True)


def _narrowed(array):
    array = np.asarray(array)
    return np.asarray(array.clip(-(2**31), 2**31 - 1)) if array.dtype == np.int64 else array
