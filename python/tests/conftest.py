import os

import pytest

import coaster
from support import skipped_if_unavailable

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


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
