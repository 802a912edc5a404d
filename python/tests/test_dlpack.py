"""The protocol itself, against NumPy and against Coaster posing as another library."""

import ctypes
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import Foreign, Unversioned, address_of, call_driver, fails, new_driver_stream, noise

READ_ONLY, IS_COPIED = 1, 2


def tensor_in(capsule):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return get_pointer(capsule, b"dltensor_versioned")


def flags_of(capsule):
    return ctypes.c_uint64.from_address(tensor_in(capsule) + 24).value


def test_every_device_has_the_number_in_its_capsules():
    for device in coaster.devices():
        tensor = coaster.Tensor(1, backend=device)
        capsule = tensor.__dlpack__(max_version=(1, 0))
        assert tuple((ctypes.c_int32 * 2).from_address(tensor_in(capsule) + 40)) == tensor.__dlpack_device__()
        assert coaster.from_dlpack(Foreign(tensor)).backend.device == device


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3)])
def test_numpy_shares_memory_in_both_directions(wrap, shape):
    source = noise(shape, np.float64)
    tensor = coaster.from_dlpack(wrap(source), copy=False)
    result = np.from_dlpack(wrap(tensor))
    assert (result.ctypes.data, result.shape, result.dtype) == (source.ctypes.data, shape, source.dtype)


def test_empty_arrays_cross():
    assert np.from_dlpack(coaster.from_dlpack(np.zeros((0, 3)))).shape == (0, 3)


def test_the_capsule_follows_max_version():
    tensor = coaster.Tensor(1)
    names = {None: "dltensor", (0, 8): "dltensor", (1, 0): "dltensor_versioned", (2, 0): "dltensor_versioned"}
    for version, name in names.items():
        assert f'"{name}"' in repr(tensor.__dlpack__(max_version=version))


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_an_unused_capsule_ends_its_loan(backend, version):
    tensor = coaster.Tensor(4, backend=backend)
    capsule = tensor.__dlpack__(max_version=version)
    with fails("BUSY"):
        tensor.acquire("native")
    del capsule
    assert tensor.acquire("native").size == 16


def test_the_read_only_flag_survives():
    source = noise(4)
    source.flags.writeable = False
    tensor = coaster.from_dlpack(source)
    assert tensor.readonly
    assert not np.from_dlpack(tensor).flags.writeable
    assert flags_of(tensor.__dlpack__(max_version=(1, 0))) == READ_ONLY
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), copy=True)) == IS_COPIED
    assert_array_equal(np.from_dlpack(Foreign(tensor, max_version=None, copy=True)), source)


def test_an_export_to_the_cpu_copies(device):
    tensor = coaster.upload(noise(4), device)
    np.from_dlpack(tensor, device="cpu")[:] = 0
    assert_array_equal(np.from_dlpack(tensor, device="cpu"), noise(4))
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0))) == IS_COPIED
    own_device = tensor.__dlpack_device__()
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), dl_device=own_device, copy=False)) == 0
    for options in {"dl_device": (1, 0), "copy": False}, {"dl_device": (10, 0)}, {"dl_device": (3, 0)}:
        with pytest.raises(BufferError):
            tensor.__dlpack__(**options)


def test_an_import_copies_when_asked_or_moved(device):
    source = noise(4)
    copies = coaster.from_dlpack(source, copy=True), coaster.from_dlpack(source, device=device)
    source[:] = 0
    assert copies[1].backend is device
    for copy in copies:
        assert_array_equal(copy.numpy(), noise(4))
    with pytest.raises(BufferError, match="needs a copy"):
        coaster.from_dlpack(source, device=device, copy=False)


def test_a_host_array_with_gaps_is_copied_unless_forbidden():
    source = noise((4, 4)).T
    assert_array_equal(coaster.from_dlpack(source).numpy(), source)
    with pytest.raises(BufferError):
        coaster.from_dlpack(source, copy=False)


def test_what_is_not_dlpack_is_refused():
    with pytest.raises(TypeError, match="list has no __dlpack__"):
        coaster.from_dlpack([1])
    used = Foreign(noise(4))
    capsule = used.__dlpack__()
    used.__dlpack__ = lambda **options: capsule
    assert coaster.from_dlpack(used).shape == (4,)
    with pytest.raises(BufferError, match="unused"):
        coaster.from_dlpack(used)


def test_the_producer_gets_device_writes_and_is_released(device):
    source = np.zeros(8, np.int32)
    view = source[2:6]
    watch = weakref.ref(view)
    with coaster.from_dlpack(view) as tensor:
        del view
        with tensor.acquire(device) as loan:
            loan.fill(np.int32(9))
        assert watch() is not None
    assert watch() is None
    assert source.tolist() == [0, 0, 9, 9, 9, 9, 0, 0]


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
def test_device_memory_crosses_in_place(backend, wrap):
    tensor = coaster.upload(noise((3, 4)), backend)
    imported = coaster.from_dlpack(wrap(tensor), device=backend, copy=False)
    assert address_of(imported) == address_of(tensor)
    assert_array_equal(imported.numpy(), noise((3, 4)))


def test_the_cpu_takes_no_stream():
    with pytest.raises(ValueError, match="no stream"):
        coaster.Tensor(1).__dlpack__(stream=1)


def test_a_cuda_producer_is_told_the_stream(cuda):
    producer, stream = Foreign(coaster.upload(noise(4), cuda)), coaster.Stream(cuda)
    assert_array_equal(coaster.download(producer), noise(4))
    assert producer.asked["stream"] == 1
    assert_array_equal(coaster.from_dlpack(producer, stream=stream).numpy(), noise(4))
    assert producer.asked["stream"] == stream.raw


def test_every_kind_of_cuda_stream_is_taken(cuda):
    stream = coaster.Stream(cuda)
    for value in None, -1, 1, 2, stream, stream.raw:
        producer = Foreign(coaster.upload(noise(4), cuda), stream=value)
        assert_array_equal(coaster.download(producer), noise(4))
    assert cuda.stats().live_count == 1
    for value in 0, -2:
        with pytest.raises(ValueError, match="not a CUDA stream"):
            producer.producer.__dlpack__(stream=value)


def test_a_cuda_consumer_may_destroy_its_stream_first(cuda):
    tensor, stream = coaster.upload(noise(64), cuda), new_driver_stream(cuda)
    capsule = tensor.__dlpack__(stream=stream)
    call_driver(cuda, "cuStreamDestroy_v2", stream)
    assert_array_equal(tensor.numpy(), noise(64))
    del capsule
    assert_array_equal(tensor.on("native").numpy(), noise(64))


def assert_writes_on_any_stream_are_seen(cuda, tensor, address, first_stream):
    streams = first_stream, new_driver_stream(cuda), 1
    for value, stream in enumerate(streams, 1):
        call_driver(cuda, "cuMemsetD8Async", address, value, tensor.nbytes, stream)
        assert tensor.numpy().tolist() == [value] * tensor.nbytes
    for stream in streams[:2]:
        call_driver(cuda, "cuStreamDestroy_v2", stream)


@pytest.mark.parametrize("named", ["side", "borrowed", -1, 2])
def test_a_cuda_consumer_off_the_default_stream_may_use_any(cuda, named):
    tensor, stream = coaster.upload(noise(64), cuda), new_driver_stream(cuda)
    address = address_of(tensor)
    with coaster.Stream.from_raw(stream, cuda) if named == "borrowed" else nullcontext():
        _capsule = tensor.__dlpack__(stream=named if isinstance(named, int) else stream)
    assert_writes_on_any_stream_are_seen(cuda, tensor, address, stream)


@pytest.mark.parametrize("package", ["cupy", "unknown"])
def test_a_cuda_producer_off_the_default_stream_may_use_any(cuda, monkeypatch, package):
    source, stream = coaster.upload(noise(64), cuda), new_driver_stream(cuda)
    address = address_of(source)
    api = SimpleNamespace(Device=nullcontext, get_current_stream=lambda: SimpleNamespace(ptr=stream))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=api))
    producer = type("Array", (Foreign,), {"__module__": package})(source, stream=1)
    tensor = coaster.from_dlpack(producer, device=cuda)
    assert producer.asked["stream"] == (-1 if package == "cupy" else 1)
    assert_writes_on_any_stream_are_seen(cuda, tensor, address, stream)


def call_deleter(capsule):
    """As a consumer does that refuses the tensor, and leaves the capsule's name."""
    managed = tensor_in(capsule)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ctypes.c_void_p.from_address(managed + 16).value)(managed)


def test_a_deleter_may_run_before_its_unused_capsule_dies(backend):
    tensor = coaster.Tensor(4, backend=backend)
    refused = tensor.__dlpack__(max_version=(1, 0))
    call_deleter(refused)
    assert tensor.acquire("native").size == 16
    # This export is likely to get the address of the one before it.
    later = tensor.__dlpack__(max_version=(1, 0))
    producer = Foreign(tensor)
    producer.__dlpack__ = lambda capsule=refused, **options: capsule
    with pytest.raises(BufferError, match="unused"):
        coaster.from_dlpack(producer)
    del refused, producer.__dlpack__
    with fails("BUSY"):
        tensor.acquire("native")
    del later
    assert tensor.acquire("native").size == 16


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
def test_torch_refuses_an_opencl_tensor_with_its_own_error(torch, opencl, wrap):
    tensor = coaster.upload(noise(4), opencl)
    with pytest.raises((BufferError, RuntimeError), match=r"(?i)device|opencl"):
        torch.from_dlpack(wrap(tensor))
    assert_array_equal(tensor.acquire("native").array(), noise(4))
