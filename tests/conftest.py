import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gtpipe
from gtpipe.errors import BackendError
from gtpipe.sentis import CPUOps, GPUPixelOps
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.gpu.backend import GPUDevice

ROOT = Path(__file__).resolve().parents[1]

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
