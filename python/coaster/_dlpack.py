"""DLPack's rules for devices and streams, on handles. Tensor and from_dlpack build on them."""

from enum import IntEnum
from functools import cache
from typing import Any, Protocol, TypeAlias

from . import _core, _producers
from ._backend import Backend, Device, devices, get_backend
from ._constants import Access, Framework
from ._producers import Kind
from ._stream import Stream, stream_handle

_VERSION = (1, 3)

# The values that the array API gives a meaning when they are passed as a CUDA stream.
_NO_SYNCHRONIZATION = -1
_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class DLDeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    OPENCL = 4


_DEVICE_TYPES = {
    Framework.NATIVE: DLDeviceType.CPU,
    Framework.CUDA: DLDeviceType.CUDA,
    Framework.OPENCL: DLDeviceType.OPENCL,
}
_FRAMEWORKS: dict[int, Framework] = {
    device_type: framework for framework, device_type in _DEVICE_TYPES.items()
}
_FRAMEWORKS[DLDeviceType.CUDA_HOST] = Framework.NATIVE


@cache
def _numbered_devices(framework: Framework) -> dict[int, Device]:
    """OpenCL's ordinals repeat on each platform, so its devices go by their place in the whole list."""
    listed = devices(framework)
    if framework is Framework.OPENCL:
        return dict(enumerate(listed))
    return {device.ordinal: device for device in listed}


@cache
def name_of(device: Device) -> tuple[DLDeviceType, int]:
    numbered = _numbered_devices(device.framework).items()
    return _DEVICE_TYPES[device.framework], next(n for n, listed in numbered if listed._id == device._id)


@cache
def _device_named(device_type: int, number: int) -> Device:
    framework = _FRAMEWORKS.get(device_type)
    if framework is None:
        raise BufferError(f"DLPack device type {int(device_type)} is not the CPU, CUDA or OpenCL")
    device = _numbered_devices(framework).get(0 if framework is Framework.NATIVE else number)
    if device is None:
        raise BufferError(f"there is no {framework} device {number}")
    return device


def backend_for(dl_device: tuple[int, int], preferred: Backend | None) -> Backend:
    """The backend that holds a DLPack device's memory: `preferred` if it can, else the shared one."""
    device = _device_named(*dl_device)
    return preferred if preferred and preferred.device == device else get_backend(device)


# The stream on which an array changes hands, and whether the array holds it. If so, the library stays ordered
# with that stream. If not, it is freed after the hand-over, and the library is ordered with the whole device.
_HandOver: TypeAlias = tuple[_core.Handle | None, bool]


def _to_consumer(backend: Backend, stream: Stream | int | None) -> _HandOver:
    if isinstance(stream, Stream):
        return stream._handle, True
    if stream is not None and not isinstance(stream, int):
        raise TypeError(f"stream must be an int, a coaster.Stream or None, not {type(stream).__name__}")
    if backend.framework is not Framework.CUDA:
        if stream not in (None, _NO_SYNCHRONIZATION):
            raise ValueError(f"a tensor on {backend.framework} takes no stream number, but got {stream}")
        return _core.BLOCKING, True
    if stream is None or stream == _LEGACY_STREAM:
        return backend._legacy_stream, True
    if stream in (_NO_SYNCHRONIZATION, _PER_THREAD_STREAM):
        return _core.stream_new(backend._handle), False
    if stream <= 0:
        raise ValueError(f"{stream} is not a CUDA stream; the legacy default stream is 1")
    # The consumer may leave this stream, or destroy it, before it drops the array.
    return _core.stream_from_raw(backend._handle, stream, None), False


def _from_cuda_producer(kind: Kind, backend: Backend, is_brief: bool) -> tuple[_HandOver, int]:
    """Also gives the stream number to tell the producer."""
    current = _producers.current_stream(kind, backend.device.ordinal)
    # On the producer's own stream, the hand-over needs no wait.
    if current in (0, _LEGACY_STREAM):
        return (backend._legacy_stream, True), _NO_SYNCHRONIZATION
    if current is not None and current != _PER_THREAD_STREAM:
        return (_core.stream_from_raw(backend._handle, current, None), is_brief), _NO_SYNCHRONIZATION
    if is_brief or kind is Kind.IMMUTABLE:
        return (backend._legacy_stream, True), _LEGACY_STREAM
    return (_core.stream_new(backend._handle), False), _LEGACY_STREAM


def export_capsule(
    tensor: _core.Handle | None,
    backend: Backend,
    access: Access,
    stream: Stream | int | None,
    max_version: tuple[int, int] | None,
    copied: bool,
) -> object:
    versioned = max_version is not None and max_version[0] >= 1
    if access is Access.READ and not versioned:
        raise BufferError("a read-only tensor needs DLPack 1.0 or later, which the consumer did not ask for")
    queue, is_held = _to_consumer(backend, stream)
    capsule = _core.tensor_export(tensor, backend._handle, access, queue, is_held, versioned, copied)
    if stream == _PER_THREAD_STREAM:
        # The library cannot name that stream, so the host waits in its place.
        _core.stream_synchronize(queue)
    return capsule


def import_tensor(
    producer: Any, backend: Backend, stream: Stream | None, is_brief: bool
) -> tuple[_core.Handle, bool]:
    """Takes the producer's memory, which is on `backend`, in place. Also says whether it is read-only.

    A brief import ends before the producer can queue more work.
    """
    kind = _producers.kind_of(producer.__class__)
    _producers.check_bytes_are_values(producer, kind)
    queue, is_held, options = stream_handle(stream), True, {}
    if backend.framework is Framework.NATIVE:
        queue = _core.BLOCKING
    elif backend.framework is Framework.CUDA and stream is None:
        (queue, is_held), options["stream"] = _from_cuda_producer(kind, backend, is_brief)
    elif backend.framework is Framework.CUDA and stream is not None:
        options["stream"] = stream.__cuda_stream__()[1] or _LEGACY_STREAM
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **options)
    except TypeError:
        capsule = producer.__dlpack__(**options)
    return _core.tensor_import(capsule, backend._handle, queue, is_held, kind is Kind.IMMUTABLE)
