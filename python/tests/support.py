"""What several test files share."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import coaster

REPOSITORY = Path(__file__).parents[2]

# For torch.cuda._sleep: about 30 ms.
STALL_CYCLES = 60_000_000

_SIZES = ctypes.POINTER(ctypes.c_size_t)
NativeFunction = ctypes.CFUNCTYPE(None, _SIZES, _SIZES, ctypes.POINTER(ctypes.c_void_p))


class _FakeCuda(ctypes.Structure):
    """The first members of fake_cuda, in c-tests/fake/fake_cuda.h."""

    _fields_ = (
        ("fail", ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_bool)),
        ("failed_call", ctypes.c_void_p),
        ("clear", ctypes.CFUNCTYPE(None)),
        ("counters", ctypes.c_void_p * 3),
        ("define_kernel", ctypes.CFUNCTYPE(None, ctypes.c_char_p, NativeFunction, _SIZES, ctypes.c_size_t)),
    )


@cache
def cuda_driver():
    return ctypes.CDLL("libcuda.so.1")


def fake_cuda():
    """The fake driver's controls, or None if the driver is real."""
    driver = cuda_driver()
    return _FakeCuda.in_dll(driver, "fake_cuda_controls") if hasattr(driver, "fake_cuda_controls") else None


def call_driver(backend, name, *arguments):
    """Calls the CUDA driver in the backend's context. Integers are passed in 64 bits."""
    driver = cuda_driver()
    arguments = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
    assert driver.cuCtxPushCurrent_v2(ctypes.c_void_p(backend.raw)) == 0
    result = getattr(driver, name)(*arguments)
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())) == 0
    assert result == 0, f"{name} gave {result}"


def new_driver_stream(backend):
    """A non-blocking CUstream that the library does not know."""
    stream = ctypes.c_void_p()
    call_driver(backend, "cuStreamCreate", ctypes.byref(stream), 1)
    return stream.value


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


def skip_without_cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")


@contextmanager
def torch_capture(torch):
    """Gives the graph that PyTorch captures from the block."""
    graph = torch.cuda.CUDAGraph()
    # If a capture fails, PyTorch leaves its stream current; the outer block puts that right.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        yield graph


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
