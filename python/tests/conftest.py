import os

import pytest

import coaster

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("support")


def new_backend(framework):
    try:
        return coaster.Backend(framework)
    except coaster.Error as error:
        if error.status is not coaster.Status.UNAVAILABLE:
            raise
        pytest.skip(f"no {framework} device: {error.message}")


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
