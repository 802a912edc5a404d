"""A round trip to the best device through cffi, for programs that want the bare C API.

Usage: python3 python_cffi.py PREFIX/include/coaster_ffi.h PREFIX/lib/libcoaster.so
"""

import sys
from array import array
from pathlib import Path

from cffi import FFI

ffi = FFI()
ffi.cdef(Path(sys.argv[1]).read_text(encoding="utf-8"))
co = ffi.dlopen(sys.argv[2])


def check(status: int) -> None:
    if status != co.CO_OK:
        raise RuntimeError(ffi.string(co.co_last_error()).decode())


sent = array("d", range(1000)).tobytes()
received = bytearray(len(sent))

backend, memory = ffi.new("co_backend *"), ffi.new("co_mem *")
check(co.co_backend_new(ffi.NULL, backend))
check(co.co_alloc(backend[0], len(sent), memory))
check(co.co_sync_in(memory[0], 0, ffi.from_buffer(sent), len(sent)))
check(co.co_sync_out(memory[0], 0, ffi.from_buffer(received), len(received)))
check(co.co_free(memory[0]))
check(co.co_backend_free(backend[0]))

if received != sent:
    sys.exit("The bytes came back changed.")
print(f"Moved {len(sent)} bytes there and back.")
