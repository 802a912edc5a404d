-- A round trip to the best device through LuaJIT's FFI.
-- Usage: luajit luajit.lua PREFIX/include/coaster_ffi.h PREFIX/lib/libcoaster.so
local ffi = require("ffi")

local path = assert(arg[1], "expected the path of coaster_ffi.h")
local declarations = assert(io.open(path))
ffi.cdef(declarations:read("*a"))
declarations:close()
local co = ffi.load(arg[2] or "coaster")

local function check(status)
  if status ~= co.CO_OK then error(ffi.string(co.co_last_error()), 2) end
end

local count = 1000
local sent, received = ffi.new("double[?]", count), ffi.new("double[?]", count)
for i = 0, count - 1 do sent[i] = i / 4 end

-- A struct stands for a pointer to itself where a function wants one.
local backend, memory = ffi.new("co_backend"), ffi.new("co_mem")
check(co.co_backend_new(nil, backend))
check(co.co_alloc(backend, ffi.sizeof(sent), memory))
check(co.co_sync_in(memory, 0, sent, ffi.sizeof(sent)))
check(co.co_sync_out(memory, 0, received, ffi.sizeof(received)))
for i = 0, count - 1 do assert(received[i] == i / 4, "a number came back changed") end

check(co.co_free(memory))
assert(co.co_free(memory) == co.CO_ERR_STALE_HANDLE, "a second free went unnoticed")
check(co.co_backend_free(backend))
print(("Coaster %s moved %d numbers there and back."):format(ffi.string(co.co_version()), count))
