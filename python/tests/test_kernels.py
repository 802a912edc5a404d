import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import NativeFunction, fails, noise, skipped_if_unavailable

SOURCES = {
    coaster.Framework.OPENCL: """
        kernel void scale(global float *y, global const float *x, float a) {
          y[get_global_id(0)] = a * x[get_global_id(0)];
        }
        kernel void reverse(global float *x, local float *group) {
          group[get_local_id(0)] = x[get_global_id(0)];
          barrier(CLK_LOCAL_MEM_FENCE);
          x[get_global_id(0)] = group[GROUP - 1 - get_local_id(0)];
        }""",
    coaster.Framework.CUDA: """
        extern "C" __global__ void scale(float *y, const float *x, float a) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          y[i] = a * x[i];
        }
        extern "C" __global__ void reverse(float *x) {
          extern __shared__ float group[];
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          group[threadIdx.x] = x[i];
          __syncthreads();
          x[i] = group[GROUP - 1 - threadIdx.x];
        }""",
}


@NativeFunction
def native_scale(begin, end, args):
    y, x, a = (ctypes.cast(args[index], ctypes.POINTER(ctypes.c_float)) for index in range(3))
    for index in range(begin[0], end[0]):
        y[index] = a[0] * x[index]


def build(backend):
    with skipped_if_unavailable():
        return coaster.Program(SOURCES[backend.framework], backend, options="-DGROUP=8")


@pytest.fixture
def scale(backend):
    if backend.framework is coaster.Framework.NATIVE:
        return coaster.Kernel.from_function(native_scale, backend)
    return build(backend).kernel("scale")


def test_tensors_follow_the_kernel(scale):
    values = noise(64, np.float32)
    values.flags.writeable = False
    x, y = coaster.from_dlpack(values), coaster.Tensor(64)
    scale.launch(64, coaster.Discard(y), x, np.float32(2), stream=coaster.Stream(scale.backend))
    assert_array_equal(y.numpy(), 2 * values)
    with y.acquire(scale.backend) as loan:
        scale.launch((64, 0), loan, coaster.Read(x), ctypes.c_float(5))
        scale.launch(32, loan, coaster.Read(x), ctypes.c_float(3))
    assert_array_equal(y.numpy(), values * np.repeat([3, 2], 32))


def test_bad_arguments(scale):
    tensor = coaster.Tensor(4)
    with pytest.raises(TypeError, match="no size in C"):
        scale.launch(4, tensor, tensor, 2.0)
    with pytest.raises(TypeError, match="from_dlpack"):
        scale.launch(4, tensor, np.zeros(4), np.float32(2))
    with fails("READ_ONLY"):
        scale.launch(4, coaster.Discard(tensor.on("native", readonly=True)), tensor, np.float32(2))
    with fails("INVALID_ARGUMENT", "3 axes"):
        scale.launch((1, 1, 1, 1), tensor, tensor, np.float32(2))


def test_local_memory(device):
    tensor = coaster.upload(noise((4, 8), np.float32), device)
    build(device).kernel("reverse").launch(32, tensor, coaster.Local(8 * 4), local=8)
    assert_array_equal(tensor.numpy(), noise((4, 8))[:, ::-1])


def test_build_errors_carry_the_log(device):
    with fails("INVALID_ARGUMENT", "absent"):
        build(device).kernel("absent")
    with fails("BUILD", "GROUP"):
        coaster.Program(SOURCES[device.framework], device)
