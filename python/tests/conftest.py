import gc
import os

import pytest

import coaster
from support import fake_cuda, skip_without_cuda, skipped_if_unavailable

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def collect_only_between_tests():
    """Freeing an earlier test's garbage calls the driver, which must not happen in a capture or a kernel."""
    gc.disable()
    yield
    gc.enable()


def new_backend(framework):
    with skipped_if_unavailable():
        return coaster.Backend(framework)


@pytest.fixture(params=["native", "opencl", "cuda"])
def backend(request):
    """A new backend of each framework, so that its statistics start at zero."""
    return new_backend(request.param)


@pytest.fixture(params=["opencl", "cuda"])
def device(request):
    return new_backend(request.param)


@pytest.fixture
def native():
    return new_backend("native")


@pytest.fixture
def cuda():
    return new_backend("cuda")


@pytest.fixture
def opencl():
    return new_backend("opencl")


@pytest.fixture
def gpu(cuda):
    """A CUDA backend on the real driver, which other libraries need."""
    if fake_cuda():
        pytest.skip("the CUDA driver is the fake one")
    return cuda


@pytest.fixture
def torch(request):
    torch = pytest.importorskip("torch")
    if "gpu" in request.fixturenames:
        skip_without_cuda(torch)
    return torch


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")
