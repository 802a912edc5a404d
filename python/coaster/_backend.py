"""Devices, backends, and the backends that the whole process shares."""

import itertools
import json
import os
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias
from weakref import WeakValueDictionary

from . import _core
from ._closable import Unique
from ._constants import DeviceType, Framework
from ._errors import wrong_type


@dataclass(frozen=True)
class Device:
    _id: int = field(repr=False)
    framework: Framework
    type: DeviceType
    name: str
    platform_name: str
    platform: int
    ordinal: int
    compute_units: int
    memory_bytes: int
    max_alloc_bytes: int

    def __hash__(self) -> int:
        return self._id


def _device(fields: "_core._Device") -> Device:
    return Device(fields[0], Framework(fields[1]), DeviceType(fields[2]), *fields[3:])


def _id_of(device: Device) -> int:
    if not isinstance(device, Device):
        raise wrong_type("a Device from coaster.devices()", device)
    return device._id


def devices(framework: Framework | str = Framework.AUTO) -> list[Device]:
    """The devices of all frameworks, or of one; if that one is unavailable, the error says why."""
    return [_device(fields) for fields in _core.devices(Framework.of(framework))]


class Stats(NamedTuple):
    live_count: int
    live_bytes: int
    peak_live_bytes: int
    reserved_bytes: int
    driver_allocations: int
    bytes_in: int
    bytes_out: int
    evicted_bytes: int


@dataclass
class _ShortageCallback:
    release: Callable[[int], object]


# By the number that the library holds. Each lives as long as its Backend, even if it refers to that Backend.
_shortage_callbacks: WeakValueDictionary[int, _ShortageCallback] = WeakValueDictionary()
_callback_numbers = itertools.count(1)


def _announce_shortage(number: int, needed: int) -> None:
    if callback := _shortage_callbacks.get(number):
        callback.release(needed)


class Backend(Unique):
    """Devices of one platform, with their own pools. Work goes to the first, `device`."""

    def __init__(
        self,
        framework: Framework | str = Framework.AUTO,
        *,
        device_type: DeviceType | str = DeviceType.ANY,
        platforms: Iterable[int] = (),
        devices: Iterable[Device] = (),
        memory_limit: int = 0,
    ) -> None:
        self._handle = _core.backend_new(
            Framework.of(framework),
            DeviceType.of(device_type),
            array("I", platforms).tobytes(),
            array("Q", map(_id_of, devices)).tobytes(),
            memory_limit,
        )

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        return tuple(map(_device, _core.backend_devices(self._handle)))

    @cached_property
    def device(self) -> Device:
        return self.devices[0]

    @cached_property
    def framework(self) -> Framework:
        return self.device.framework

    @property
    def raw(self) -> int:
        """The CUcontext or cl_context."""
        return _core.backend_raw(self._handle)

    @cached_property
    def _legacy_stream(self) -> _core.Handle:
        return _core.stream_from_raw(self._handle, 0, None)

    def select(self, index: int) -> Self:
        """A backend for `devices[index]`, which shares that device's pool and limit with this one."""
        selected = object.__new__(type(self))
        selected._handle = _core.backend_select(self._handle, index)
        return selected

    def synchronize(self) -> None:
        _core.backend_synchronize(self._handle)

    def trim(self) -> None:
        """Returns idle memory to the driver."""
        _core.backend_trim(self._handle)

    def on_shortage(self, release: Callable[[int], object] | None) -> None:
        """Calls `release(bytes_needed)` before the backend evicts or fails, for as long as this object lives.

        None removes it. An exception from it goes to `sys.unraisablehook`, and the request goes on.
        """
        number, callback = 0, None
        if release is not None:
            if not callable(release):
                raise wrong_type("a callable or None", release)
            number = next(_callback_numbers)
            callback = _shortage_callbacks[number] = _ShortageCallback(release)
        _core.backend_on_shortage(self._handle, _announce_shortage, number)
        self._shortage_callback = callback

    def stats(self) -> Stats:
        return Stats(*_core.backend_stats(self._handle))

    def report(self) -> dict[str, Any]:
        """The statistics, and every live allocation with its label."""
        report: dict[str, Any] = json.loads(_core.backend_report(self._handle))
        return report

    def __repr__(self) -> str:
        return f"<coaster.Backend {self.framework} {self.device.name!r}>"


BackendLike: TypeAlias = Backend | Device | Framework | str

_shared: dict[Device | Framework | str, Backend] = {}
os.register_at_fork(after_in_child=_shared.clear)


def get_backend(which: BackendLike = Framework.AUTO) -> Backend:
    """The shared backend of a device, or of a framework's best device. Its pools last between calls."""
    if isinstance(which, Backend):
        return which
    if backend := _shared.get(which):
        return backend
    backend = Backend(devices=[which]) if isinstance(which, Device) else get_backend(Backend(which).device)
    return _shared.setdefault(which, backend)
