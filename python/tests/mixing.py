"""One kernel for every device: y = 3 * y + x + k, in int32. Its result depends on the order of launches."""

import ctypes

import numpy as np

import coaster
from support import NativeFunction, fake_cuda

_OPENCL_C = """
kernel void mix_into(global uint *y, global const uint *x, uint k) {
  size_t i = get_global_id(0);
  y[i] = 3 * y[i] + x[i] + k;
}"""

_PTX = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry mix_into(.param .u64 y, .param .u64 x, .param .u32 k)
{
  .reg .u32 %r<8>;
  .reg .u64 %rd<4>;
  mov.u32 %r1, %ctaid.x;
  mov.u32 %r2, %ntid.x;
  mov.u32 %r3, %tid.x;
  mad.lo.u32 %r4, %r1, %r2, %r3;
  mul.wide.u32 %rd1, %r4, 4;
  ld.param.u64 %rd2, [y];
  ld.param.u64 %rd3, [x];
  ld.param.u32 %r5, [k];
  add.u64 %rd2, %rd2, %rd1;
  add.u64 %rd3, %rd3, %rd1;
  ld.u32 %r6, [%rd2];
  ld.u32 %r7, [%rd3];
  mad.lo.u32 %r6, %r6, 3, %r7;
  add.u32 %r6, %r6, %r5;
  st.u32 [%rd2], %r6;
  ret;
}
"""


def mix(y, x, k):
    """The same for two different arrays of NumPy, PyTorch or CuPy. It allocates nothing."""
    y *= 3
    y += x
    y += k


@NativeFunction
def _host_body(begin, end, args):
    y, x = (np.ctypeslib.as_array((ctypes.c_int32 * end[0]).from_address(args[index])) for index in (0, 1))
    mix(y[begin[0] :], x[begin[0] :], ctypes.c_int32.from_address(args[2]).value)


def mixer(backend):
    """A function like `mix`, for tensors, that launches on the backend."""
    is_cuda = backend.framework is coaster.Framework.CUDA
    if is_cuda and (controls := fake_cuda()):
        controls.define_kernel(b"mix_into", _host_body, (ctypes.c_size_t * 3)(0, 0, 4), 3)
    if backend.framework is coaster.Framework.NATIVE:
        kernel = coaster.Kernel.from_function(_host_body, backend)
    else:
        kernel = coaster.Program(_PTX if is_cuda else _OPENCL_C, backend).kernel("mix_into")

    def launch(y, x, k, stream=None):
        kernel.launch(len(y), y, coaster.Read(x), np.int32(k), stream=stream)

    return launch
