from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
