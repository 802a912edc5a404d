"""Streams and events."""

from typing import Protocol, Self

from . import _core
from ._backend import BackendLike, get_backend
from ._closable import Closable, Unique
from ._constants import Framework
from ._errors import Error, Status, wrong_type


class CudaStream(Protocol):
    """A stream of PyTorch, CuPy or cuda.core."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class Event(Unique):
    """The point that a stream's queue has reached when the event is made."""

    def __init__(self, stream: "Stream") -> None:
        self._handle = _core.event_record(stream_handle(stream))

    @property
    def done(self) -> bool:
        return _core.event_is_done(self._handle)

    def synchronize(self) -> None:
        _core.event_synchronize(self._handle)

    def seconds_since(self, start: "Event") -> float:
        """Waits for both events."""
        if not isinstance(start, Event):
            raise wrong_type("a coaster.Event", start)
        return _core.event_elapsed(start._handle, self._handle)


class Stream(Closable):
    """A queue of background work. The library inserts every wait that the data needs."""

    def __init__(self, backend: BackendLike = Framework.AUTO) -> None:
        self.backend = get_backend(backend)
        self._handle = _core.stream_new(self.backend._handle)

    @classmethod
    def from_raw(cls, raw: CudaStream | int, backend: BackendLike = Framework.CUDA) -> Self:
        """Borrows a stream. An object is kept alive; a bare CUstream or cl_command_queue must stay valid."""
        stream = object.__new__(cls)
        stream.backend = get_backend(backend)
        address = raw if isinstance(raw, int) else raw.__cuda_stream__()[1]
        stream._handle = _core.stream_from_raw(stream.backend._handle, address, raw)
        return stream

    @property
    def raw(self) -> int:
        """The CUstream or cl_command_queue, valid while this stream is open."""
        return _core.stream_raw(self._handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.backend.framework is not Framework.CUDA:
            raise Error(Status.WRONG_BACKEND, f"the stream is {self.backend.framework}, not cuda")
        return (0, self.raw)

    def record(self) -> Event:
        return Event(self)

    def synchronize(self) -> None:
        _core.stream_synchronize(self._handle)


def stream_handle(stream: Stream | None) -> _core.Handle | None:
    if stream is None:
        return _core.BLOCKING
    if not isinstance(stream, Stream):
        raise wrong_type("a coaster.Stream (Stream.from_raw borrows another library's)", stream)
    return stream._handle


def finish_for_arrays(stream: Stream | None, *operands: object) -> None:
    """Waits for work that was just queued, if the program can see or change its bytes through an array."""
    if stream is None or not any(map(_core.has_arrays, operands)):
        return
    try:
        stream.synchronize()
    except Error as error:
        # A stream that captures a graph cannot be waited for, and has run nothing.
        if error.status is not Status.UNSUPPORTED:
            raise
