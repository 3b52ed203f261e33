import gc
import json
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gtpipe
from gtpipe.errors import BackendError
from gtpipe.sentis import CPUOps, GPUPixelOps
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.gpu.backend import GPUDevice

ROOT = Path(__file__).resolve().parents[1]
# Nearly all of their tests start processes, or compile kernels that no other test needs.
SLOW_FILES = {
    "test_cuda_sources",
    "test_docs",
    "test_faults",
    "test_fuzzing",
    "test_installation",
    "test_kernel_cache",
    "test_large_tensors",
    "test_onnx_conformance",
    "test_processes",
    "test_torch",
    "test_torch_resume",
    "test_workers",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Compiling kernels makes so many objects that, at the default pace, collecting them takes a fifth of the time.
gc.set_threshold(50_000, 20, 50)


def pytest_configure():
    # A background job ignores Ctrl-C, and so would the commands and Ray's workers that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in SLOW_FILES:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def sample():
    """The generated SOLO 1.0 folder."""
    return ROOT / "sample_data" / "solo"


@pytest.fixture(scope="session")
def real_data():
    """The folder of datasets that Unity wrote. They are not part of the project."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("Unity's datasets are not beside the checkout")
    return folder


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def backend(request):
    """Each backend's name. The GPU is skipped where there is none."""
    if request.param == "gpu":
        try:
            GPUDevice()
        except BackendError as error:
            pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="session")
def device(backend):
    return GPUDevice() if backend == "gpu" else CPUDevice(threads=2)


@pytest.fixture(scope="session")
def ops(backend):
    return GPUPixelOps() if backend == "gpu" else CPUOps()


@pytest.fixture(scope="session")
def stored(sample, tmp_path_factory):
    """The sample as a packed dataset. Tests must not change it."""
    return gtpipe.convert(sample, tmp_path_factory.mktemp("stored") / "data").destination


@pytest.fixture(scope="session")
def feed():
    """The training feed's pipeline file."""
    return ROOT / "examples" / "feed.toml"


class EditableRun:
    """A copy of the sample's first sequence, whose first frame a test changes."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "sequence.0"
        self.path = self.folder / "step0.frame_data.json"
        self.frame = json.loads(self.path.read_bytes())
        self.capture = next(capture for capture in self.frame["captures"] if capture["id"] == "camera")

    def record(self, type_name):
        """The first camera's annotation or metric of that type."""
        records = [*self.capture["annotations"], *self.frame["metrics"]]
        return next(r for r in records if r["@type"].endswith(type_name) and r["sensorId"] == "camera")

    def file(self, type_name=None):
        return self.folder / (self.record(type_name) if type_name else self.capture)["filename"]

    def save(self):
        self.path.write_text(json.dumps(self.frame), encoding="utf-8")
        return self.root


@pytest.fixture
def solo_run(sample, tmp_path):
    root = shutil.copytree(sample, tmp_path / "run", ignore=shutil.ignore_patterns("sequence.[1-9]*"))
    metadata = json.loads((root / "metadata.json").read_bytes())
    del metadata["totalFrames"], metadata["totalSequences"]
    (root / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")
    return EditableRun(root)
