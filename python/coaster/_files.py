"""Transfers between memory and Python's file objects."""

import io
import tempfile
from contextlib import suppress
from typing import Any, BinaryIO, TypeAlias

from . import _core
from ._errors import Error, Status, wrong_type

File: TypeAlias = BinaryIO | io.BufferedIOBase | io.RawIOBase | int

_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_CHUNK_BYTES = 16 << 20
_EXPECTED = "an open file in binary mode, or a descriptor"


def _descriptor(file: Any) -> int | None:
    """The descriptor whose bytes are the file's. A wrapper or a subclass may have one with other bytes."""
    if isinstance(file, int):
        return file
    if type(file) is tempfile._TemporaryFileWrapper:
        file = file.file
    raw = file.raw if type(file) in _BUFFERED else file
    if type(raw) is not io.FileIO:
        return None
    # This writes what is pending, and drops the read-ahead of a file that can be written.
    file.flush()
    return raw.fileno()


def _check_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not all(hasattr(file, name) for name in (method, "seek", "tell")):
        raise wrong_type(_EXPECTED, file)


def load(memory: _core.Handle | None, size: int, file: Any, file_offset: int) -> None:
    if (descriptor := _descriptor(file)) is not None:
        _core.transfer_file(True, memory, 0, descriptor, file_offset, size)
        return
    _check_binary(file, "read")
    position, done = file.tell(), 0
    try:
        _move_to(file, file_offset)
        while done < size:
            chunk = file.read(min(size - done, _CHUNK_BYTES))
            if isinstance(chunk, str):
                raise wrong_type(_EXPECTED, file)
            if not chunk:
                raise Error(Status.IO, f"the file has only {done} of {size} bytes at offset {file_offset}")
            _core.mem_write(memory, done, chunk, _core.BLOCKING)
            done += len(chunk)
    finally:
        file.seek(position)


def save(memory: _core.Handle | None, size: int, file: Any, file_offset: int) -> None:
    if (descriptor := _descriptor(file)) is not None:
        _core.transfer_file(False, memory, 0, descriptor, file_offset, size)
        return
    _check_binary(file, "write")
    if "a" in str(getattr(file, "mode", "")):
        raise Error(Status.IO, "a file in append mode cannot be written at an offset")
    position, done = file.tell(), 0
    try:
        _move_to(file, file_offset)
        while done < size:
            chunk = bytearray(min(size - done, _CHUNK_BYTES))
            _core.mem_read(memory, done, chunk)
            written = file.write(chunk)
            if not written:
                raise Error(Status.IO, f"the file took only {done} of {size} bytes at offset {file_offset}")
            done += written
    finally:
        # A compressed file that is being written cannot go back.
        with suppress(OSError):
            file.seek(position)


def _move_to(file: Any, offset: int) -> None:
    if offset < 0:
        raise Error(Status.INVALID_ARGUMENT, f"file offset {offset} is negative")
    if file.tell() != offset:
        file.seek(offset)
