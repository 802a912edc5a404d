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


@pytest.mark.parametrize("dtype", ["float64", "int32", "float16"])
def test_a_tensor_or_loan_of_another_type_is_refused(device, dtype):
    scale, y, x = build(device).kernel("scale"), coaster.Tensor(4), coaster.Tensor(8, dtype)
    with fails("INVALID_ARGUMENT", f"argument 1 is a tensor of type {dtype}, but the parameter is float"):
        scale.launch(4, y, x, np.float32(2))
    with x.acquire(device) as loan:
        with fails("INVALID_ARGUMENT", f"argument 1 is memory of type {dtype}, but the parameter is float"):
            scale.launch(4, y, coaster.Read(loan), np.float32(2))
        loan.write(np.float32([1, 2, 3, 4]))
        scale.launch(4, y, loan.view(), np.float32(2))
    assert_array_equal(y.numpy(), [2, 4, 6, 8])


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (np.int32(3), "int32"),
        (np.float64(3), "float64"),
        (np.array(3, np.uint32), "uint32"),
        (ctypes.c_int(3), "int32"),
        ((ctypes.c_int16 * 2)(3, 0), "int16"),
    ],
)
def test_a_value_of_another_type_is_refused(device, value, name):
    tensor = coaster.Tensor(4)
    with fails("INVALID_ARGUMENT", f"argument 2 is a value of type {name}, but the parameter is float"):
        build(device).kernel("scale").launch(4, tensor, tensor, value)


def test_a_value_in_the_other_byte_order_is_refused(scale):
    tensor = coaster.Tensor(4)
    with fails("INVALID_ARGUMENT", "byte order"):
        scale.launch(4, tensor, tensor, np.array(3, np.dtype(np.float32).newbyteorder()))


class Factor(ctypes.Structure):
    _fields_ = (("value", ctypes.c_float),)


def test_bytes_and_structs_are_passed_as_they_are(scale):
    x, three = coaster.from_dlpack(np.float32([1, 2]).view(np.uint8)), np.float32(3).tobytes()
    record = np.array((3,), [("value", np.float32)])
    for value in (three, Factor(3), (Factor * 1)((3,)), ctypes.create_string_buffer(three, 4), record):
        y = coaster.Tensor(2)
        scale.launch(2, y, x, value)
        assert_array_equal(y.numpy(), [3, 6])


def test_local_memory(device):
    tensor = coaster.upload(noise((4, 8), np.float32), device)
    build(device).kernel("reverse").launch(32, tensor, coaster.Local(8 * 4), local=8)
    assert_array_equal(tensor.numpy(), noise((4, 8))[:, ::-1])


def test_build_errors_carry_the_log(device):
    with fails("INVALID_ARGUMENT", "absent"):
        build(device).kernel("absent")
    with fails("BUILD", "GROUP"):
        coaster.Program(SOURCES[device.framework], device)
