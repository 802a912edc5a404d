"""Bytes on one backend, and the transfers to, from and between them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core, _files
from ._backend import Backend, BackendLike, get_backend
from ._buffers import HostData as HostData
from ._buffers import as_array
from ._buffers import value_bytes as value_bytes
from ._closable import Closable
from ._constants import MEM_PINNED, MEM_READ_ONLY, MEM_UNINITIALIZED, Access, Framework
from ._dtypes import DType, to_numpy
from ._errors import wrong_type
from ._stream import Stream, finish_for_arrays, stream_handle

Shape: TypeAlias = int | Sequence[int]


def to_shape(shape: Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def write_dense_copy(
    memory: _core.Handle | None, offset: int, data: HostData, stream: _core.Handle | None
) -> None:
    """For a layout that `_core.mem_write` has declined."""
    _core.mem_write(memory, offset, np.ascontiguousarray(as_array(data)), stream)


class Region(NamedTuple):
    """`extent` is (bytes per row, rows, slices). A pitch is (row, slice) in bytes, with 0 for dense."""

    extent: tuple[int, int, int]
    dst_offset: int = 0
    dst_pitch: tuple[int, int] = (0, 0)
    src_offset: int = 0
    src_pitch: tuple[int, int] = (0, 0)


class Memory(Closable):
    """Bytes on one backend. Offsets and sizes count bytes; a size of None means all that is left."""

    def __init__(
        self, size: int, backend: BackendLike = Framework.AUTO, *, pinned: bool = False, zeroed: bool = True
    ) -> None:
        flags = (MEM_PINNED if pinned else 0) | (0 if zeroed else MEM_UNINITIALIZED)
        self.backend = get_backend(backend)
        self._handle = _core.alloc(self.backend._handle, size, flags)

    @classmethod
    def _own(cls, handle: _core.Handle, backend: Backend) -> Self:
        memory = object.__new__(cls)
        memory.backend = backend
        memory._handle = handle
        return memory

    @staticmethod
    def from_buffer(data: HostData, backend: BackendLike = Framework.NATIVE) -> "Memory":
        """Uses a contiguous buffer in place, and keeps it alive."""
        backend = get_backend(backend)
        return Memory._own(_core.mem_adopt(backend._handle, data), backend)

    @property
    def size(self) -> int:
        return _core.mem_info(self._handle)[0]

    @property
    def pinned(self) -> bool:
        return bool(_core.mem_info(self._handle)[1] & MEM_PINNED)

    @property
    def readonly(self) -> bool:
        return bool(_core.mem_info(self._handle)[1] & MEM_READ_ONLY)

    def _size_from(self, offset: int, size: int | None) -> int:
        return max(self.size - offset, 0) if size is None else size

    def set_label(self, label: str | None) -> None:
        """Names the allocation in reports."""
        _core.mem_set_label(self._handle, label)

    def view(self, offset: int = 0, size: int | None = None) -> "Memory":
        return Memory._own(_core.mem_view(self._handle, offset, self._size_from(offset, size)), self.backend)

    def write(self, data: HostData, offset: int = 0, stream: Stream | None = None) -> None:
        """Copies any buffer or array in, in row-major order. `data` may be reused on return."""
        # A needless call would be a large part of a small transfer.
        queue = _core.BLOCKING if stream is None else stream_handle(stream)
        if not _core.mem_write(self._handle, offset, data, queue):
            write_dense_copy(self._handle, offset, data, queue)
        if stream is not None:
            finish_for_arrays(stream, self._handle)

    def read_into(self, out: HostData, offset: int = 0) -> None:
        """Fills any writable buffer or array, in row-major order."""
        if not _core.mem_read(self._handle, offset, out):
            target = as_array(out)
            dense = np.empty(target.shape, target.dtype)
            _core.mem_read(self._handle, offset, dense)
            target[...] = dense

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        with Memory.view(self, offset, size) as part:
            out = bytearray(part.size)
            part.read_into(out)
        return out

    def copy_from(self, source: "Memory", stream: Stream | None = None) -> None:
        """Copies all of `source`, from any backend, to the start of this memory. Use views for parts."""
        _core.copy(self._handle, 0, _handle_of(source), 0, source.size, stream_handle(stream))
        finish_for_arrays(stream, self._handle, source._handle)

    def copy_region_from(self, source: "Memory", region: Region, stream: Stream | None = None) -> None:
        _core.copy_strided(self._handle, _handle_of(source), region, stream_handle(stream))
        finish_for_arrays(stream, self._handle, source._handle)

    def fill(self, pattern: HostData, stream: Stream | None = None) -> None:
        """Repeats the bytes of `pattern`, such as `np.float32(1)`. Their count must divide the size."""
        _core.fill(self._handle, 0, self.size, value_bytes(pattern), stream_handle(stream))
        finish_for_arrays(stream, self._handle)

    def load(self, file: _files.File, file_offset: int = 0) -> None:
        """Fills this memory from an open file, whose position stays where it is."""
        _files.load(self._handle, self.size, file, file_offset)

    def save(self, file: _files.File, file_offset: int = 0) -> None:
        """Writes this memory to an open file, whose position stays where it is."""
        _files.save(self._handle, self.size, file, file_offset)

    def buffer(self) -> memoryview:
        """Native or pinned bytes in place. While the result lives, no call leaves work queued on them."""
        return _core.mem_buffer(self._handle)

    def array(self, dtype: DType | DTypeLike | None = None, shape: Shape | None = None) -> NDArray[Any]:
        """`buffer()` as a NumPy array: by default flat, and of uint8."""
        if isinstance(dtype, DType):
            dtype = to_numpy(dtype)
        array = np.frombuffer(self.buffer(), np.uint8 if dtype is None else dtype)
        return array if shape is None else array.reshape(shape)

    def raw(self, access: Access | str = Access.READ_WRITE, stream: Stream | None = None) -> int:
        """The host pointer, CUDA pointer or cl_mem, for use on `stream`. It is valid while this is open."""
        return _core.mem_raw(self._handle, self.backend.framework, Access.of(access), stream_handle(stream))

    def __copy__(self) -> "Memory":
        copy = Memory(self.size, self.backend, pinned=self.pinned, zeroed=False)
        copy.copy_from(self)
        return copy

    def __deepcopy__(self, memo: object) -> "Memory":
        return self.__copy__()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.size} bytes"
        return f"<coaster.{type(self).__name__} {state} on {self.backend.framework}>"


def _handle_of(memory: Memory) -> _core.Handle | None:
    if not isinstance(memory, Memory):
        raise wrong_type("a coaster.Memory (Tensor.acquire and Memory.from_buffer give one)", memory)
    return memory._handle


def write_batch(segments: Iterable[tuple[Memory, int, HostData]]) -> None:
    """Copies many (memory, offset, contiguous buffer) in at once. Where they overlap, the later one wins."""
    _core.transfer_batch(True, _with_handles(segments))


def read_batch(segments: Iterable[tuple[Memory, int, HostData]]) -> None:
    """Fills the buffers of many (memory, offset, contiguous buffer) at once."""
    _core.transfer_batch(False, _with_handles(segments))


def _with_handles(
    segments: Iterable[tuple[Memory, int, HostData]],
) -> list[tuple[_core.Handle | None, int, object]]:
    return [(_handle_of(memory), offset, data) for memory, offset, data in segments]
