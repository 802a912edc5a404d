import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import fails, noise


@pytest.mark.parametrize("dtype", coaster.DType, ids=str)
def test_every_type_makes_the_round_trip(backend, dtype):
    if str(dtype).startswith(("bfloat", "float8")):
        pytest.importorskip("ml_dtypes")
    data = noise((3, 5), str(dtype))
    tensor = coaster.upload(data, backend)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (dtype, (3, 5), data.nbytes)
    for result in tensor.numpy(), tensor.numpy(pinned=True), coaster.download(tensor), np.asarray(tensor):
        assert (result.dtype, result.shape, result.tobytes()) == (data.dtype, data.shape, data.tobytes())


@pytest.mark.parametrize(
    "data",
    [
        np.float32(3),
        noise((0, 4)),
        noise((6, 8))[::2, 1:],
        noise((3, 4)).T,
        noise(5, ">i4"),
        noise((600, 400), "f4"),
    ],
    ids=["scalar", "empty", "gaps", "transposed", "big-endian", "pooled"],
)
def test_upload_keeps_shape_and_values(backend, data):
    result = coaster.upload(data, backend, coaster.Stream(backend)).numpy()
    assert result.shape == data.shape
    assert result.flags.writeable
    assert_array_equal(result, data)


def test_upload_takes_plain_buffers():
    assert coaster.upload(b"\1\2", "native").numpy().tolist() == [1, 2]


def test_bad_types_and_shapes():
    with fails("INVALID_ARGUMENT", "datetime64"):
        coaster.Tensor(1, "datetime64[s]")
    with fails("INVALID_ARGUMENT", "byte order"):
        coaster.Tensor(1, ">f4")
    with fails("INVALID_ARGUMENT", "rank 17"):
        coaster.Tensor((1,) * 17)
    with fails("INVALID_ARGUMENT"):
        coaster.Tensor((1 << 40, 1 << 40))
    with fails("INVALID_ARGUMENT"):
        coaster.Tensor(6).reshape((4, -1))
    with fails("UNSUPPORTED", "step"):
        coaster.Tensor(6)[::2]
    with pytest.raises(IndexError):
        coaster.Tensor(6)[6]


def test_slices_and_reshapes_share_the_tensor(backend):
    expected = noise((4, 6), np.int32)
    tensor = coaster.upload(expected, "native")
    with tensor[1:3].acquire(backend, "DISCARD") as loan:
        loan.fill(np.int32(-1))
    with tensor.reshape((-1, 3))[-1].acquire() as loan:
        loan.array()[:] = 7
    expected[1:3], expected[3, 3:] = -1, 7
    assert_array_equal(tensor.numpy(), expected)
    assert [row.shape for row in tensor] == [(6,)] * 4
    assert tensor[3:1].shape == (0, 6)


def test_a_write_loan_excludes_other_backends(device):
    tensor = coaster.Tensor(4)
    with tensor.acquire(device), fails("BUSY"):
        tensor.numpy()
    assert tensor.numpy().tolist() == [0] * 4


def test_read_only_tensors_and_loans(native):
    tensor = coaster.Tensor(4, backend=native)
    assert not tensor.acquire(access="read").array().flags.writeable
    guarded = tensor.on(native, readonly=True)[1:]
    assert guarded.acquire().readonly
    with fails("READ_ONLY"):
        guarded.acquire(access="discard")
    assert not guarded.copy().readonly


def test_prefetch_and_evict(device):
    tensor = coaster.upload(noise(1000), "native")
    tensor.prefetch(device)
    device.synchronize()
    assert device.stats().bytes_in == 1000
    tensor.evict(device)
    device.synchronize()
    assert device.stats().live_bytes == 0
    assert_array_equal(tensor.numpy(), noise(1000))


def test_downloads_reuse_the_pool(backend):
    tensor, pool = coaster.upload(noise(4 << 20), backend), coaster.get_backend("native")
    before = pool.stats().live_bytes
    result = coaster.download(tensor)
    assert pool.stats().live_bytes == before + result.nbytes
    del result
    settled = pool.stats()
    assert settled.live_bytes == before
    for _ in range(5):
        coaster.download(tensor)
    assert pool.stats().driver_allocations == settled.driver_allocations
