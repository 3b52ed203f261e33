import pytest


@pytest.fixture
def gpu(backend):
    if backend != "gpu":
        pytest.skip("needs a GPU")
    return backend
