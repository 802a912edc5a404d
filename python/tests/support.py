"""What several test files share."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import coaster

REPOSITORY = Path(__file__).parents[2]

_SIZES = ctypes.POINTER(ctypes.c_size_t)
NativeFunction = ctypes.CFUNCTYPE(None, _SIZES, _SIZES, ctypes.POINTER(ctypes.c_void_p))


def noise(shape, dtype=np.uint8, seed=1):
    return np.random.default_rng(seed).integers(1, 120, shape, np.uint8).astype(dtype)


def memory_with(data, backend):
    memory = coaster.Memory(data.nbytes, backend)
    memory.write(data)
    return memory


def address_of(tensor):
    with tensor.acquire(access="read") as loan:
        return loan.raw("read")


@contextmanager
def fails(status, says=""):
    with pytest.raises(coaster.Error) as caught:
        yield
    assert caught.value.status is coaster.Status[status], caught.value
    assert caught.value.message
    assert says in caught.value.message, caught.value


@contextmanager
def skipped_if_unavailable():
    try:
        yield
    except coaster.Error as error:
        if error.status is not coaster.Status.UNAVAILABLE:
            raise
        pytest.skip(error.message)


def run_python(code):
    """Runs code in a new process, which must succeed in silence on standard error."""
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, ""), result
    return result.stdout


class Foreign:
    """Hides a producer's type, and passes `options` to it on top of the consumer's."""

    def __init__(self, producer, **options):
        self.producer = producer
        self.options = options

    def __dlpack_device__(self):
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options):
        self.asked = options
        return self.producer.__dlpack__(**options | self.options)


class Unversioned(Foreign):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.producer.__dlpack__(stream=stream)
