"""PyTorch, CuPy and JAX. Each test runs wherever its library and device are present."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import STALL_CYCLES, address_of, noise, skip_without_cuda

DATA = noise((64, 1024), np.float32)


@pytest.fixture(params=["native", "gpu"])
def home(request):
    """A backend whose memory these libraries can use."""
    backend = request.getfixturevalue(request.param)
    if request.param == "gpu" and "torch" in request.fixturenames:
        skip_without_cuda(pytest.importorskip("torch"))
    return backend


def platform_of(backend):
    return "cuda" if backend.framework is coaster.Framework.CUDA else "cpu"


def stall(torch, stream):
    """Delays a stream, so that work which fails to wait for it sees old bytes."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.__cuda_stream__()[1])):
        torch.cuda._sleep(STALL_CYCLES)


def late_tensor(torch, gpu):
    """Sevens, which are still to be written."""
    tensor, stream = coaster.upload(DATA, gpu), coaster.Stream(gpu)
    with tensor.acquire() as loan:
        stall(torch, stream)
        loan.fill(np.float32(7), stream)
    return tensor, stream


def test_torch_uses_a_tensor_in_place(torch, home):
    tensor = coaster.upload(DATA, home)
    theirs = torch.from_dlpack(tensor)
    assert (theirs.device.type, theirs.data_ptr()) == (platform_of(home), address_of(tensor))
    theirs += 1
    assert_array_equal(tensor.numpy(), DATA + 1)
    tensor.close()
    assert_array_equal(theirs.cpu().numpy(), DATA + 1)
    del theirs
    assert home.stats().live_count == 0


def test_a_torch_tensor_is_used_in_place(torch, home):
    theirs = torch.from_numpy(DATA.copy()).to(platform_of(home))[3:]
    tensor = coaster.from_dlpack(theirs, copy=False)
    assert address_of(tensor) == theirs.data_ptr()
    assert_array_equal(coaster.download(theirs), DATA[3:])
    with tensor.acquire() as loan:
        loan.fill(np.float32(5))
    assert (theirs.cpu() == 5).all()


@pytest.mark.parametrize("dtype", coaster.DType, ids=str)
def test_torch_agrees_on_types(torch, home, dtype):
    theirs = torch.from_dlpack(coaster.Tensor((2, 3), dtype, home))
    assert theirs.dtype == getattr(torch, str(dtype))
    assert coaster.from_dlpack(theirs).dtype is dtype


def test_torch_scalars_empties_and_copies(torch, home):
    for data in np.float32(3), DATA[:0]:
        assert_array_equal(coaster.download(torch.from_dlpack(coaster.upload(data, home))), data, strict=True)
    tensor = coaster.upload(DATA, home)
    assert torch.from_dlpack(tensor, copy=True).data_ptr() != address_of(tensor)


def test_torch_tensors_with_gaps(torch, home):
    theirs = torch.from_numpy(DATA).to(platform_of(home)).T
    if platform_of(home) == "cuda":
        with pytest.raises(BufferError):
            coaster.download(theirs)
    else:
        assert_array_equal(coaster.download(theirs), DATA.T)


def test_pinned_memory_crosses_with_torch(gpu, torch):
    theirs = torch.from_numpy(DATA).pin_memory()
    tensor = coaster.from_dlpack(theirs, copy=False)
    assert address_of(tensor) == theirs.data_ptr()
    on_gpu = torch.from_dlpack(tensor.on(gpu, readonly=True))
    ours = torch.from_numpy(coaster.download(on_gpu, pinned=True))
    assert on_gpu.is_cuda
    assert ours.is_pinned()
    assert_array_equal(ours.numpy(), DATA)


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_torch_and_coaster_wait_for_each_other(gpu, torch, side):
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        tensor, _stream = late_tensor(torch, gpu)
        assert (torch.from_dlpack(tensor).cpu() == 7).all()
        theirs = torch.zeros(DATA.shape, device="cuda")
        torch.cuda._sleep(STALL_CYCLES)
        theirs.fill_(8)
        assert (coaster.download(theirs) == 8).all()


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "borrowed stream"])
def test_later_torch_work_on_a_known_stream_is_seen(gpu, torch, side):
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        stream = coaster.Stream.from_raw(torch.cuda.current_stream(), gpu) if side else None
        exported, theirs = coaster.upload(DATA, gpu), torch.zeros(DATA.shape, device="cuda")
        pairs = (exported, torch.from_dlpack(exported)), (coaster.from_dlpack(theirs, stream=stream), theirs)
        for tensor, alias in pairs:
            torch.cuda._sleep(STALL_CYCLES)
            alias.fill_(9)
            assert (tensor.numpy() == 9).all()


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_memory_is_not_reused_while_torch_reads_it(gpu, torch, side):
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        theirs, result = torch.from_dlpack(coaster.upload(DATA, gpu)), torch.empty(DATA.shape, device="cuda")
        torch.cuda._sleep(STALL_CYCLES)
        result.copy_(theirs)
        del theirs
        coaster.upload(np.zeros_like(DATA), gpu)
        assert_array_equal(result.cpu().numpy(), DATA)


def test_cupy_shares_memory_in_both_directions(gpu, cupy):
    tensor = coaster.upload(DATA, gpu)
    theirs = cupy.from_dlpack(tensor)
    assert theirs.data.ptr == address_of(tensor)
    assert_array_equal(theirs.get(), DATA)
    theirs = cupy.asarray(DATA)
    assert address_of(coaster.from_dlpack(theirs, copy=False)) == theirs.data.ptr
    assert_array_equal(coaster.download(theirs), DATA)


def test_cupy_and_coaster_wait_for_each_other(gpu, cupy, torch):
    tensor, _stream = late_tensor(torch, gpu)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert (cupy.from_dlpack(tensor).get() == 7).all()
        theirs = cupy.asarray(DATA)
        stall(torch, stream)
        theirs.data.memset_async(0, theirs.nbytes, stream)
        assert not coaster.download(theirs).any()


def test_jax_shares_memory_in_both_directions(home, jax):
    tensor = coaster.upload(DATA, home)
    theirs = jax.dlpack.from_dlpack(tensor)
    assert theirs.unsafe_buffer_pointer() == address_of(tensor)
    assert_array_equal(np.asarray(theirs), DATA)
    theirs = jax.device_put(DATA, jax.devices(platform_of(home))[0]) + 1
    assert_array_equal(coaster.download(theirs), DATA + 1)
    assert address_of(coaster.from_dlpack(theirs, copy=False)) == theirs.unsafe_buffer_pointer()


def test_jax_waits_for_coaster(gpu, jax, torch):
    tensor, _stream = late_tensor(torch, gpu)
    assert (np.asarray(jax.dlpack.from_dlpack(tensor)) == 7).all()
