// co_sync_in_file against read and then the driver's copy.
#include "groups/groups.hpp"
#include "harness/bus.hpp"

#include <filesystem>
#include <system_error>
#include <unistd.h>

namespace {

template <class Function, class Byte> void move_all(Function move, int file, Byte *data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t moved = move(file, data + done, size - done, done);
    if (moved <= 0)
      throw std::system_error(moved < 0 ? errno : EIO, std::generic_category(), "temporary file");
    done += moved;
  }
}

// The file has no name, so it goes away with the process.
int write_random_file(size_t size) {
  const auto folder = std::filesystem::temp_directory_path();
  if (std::filesystem::space(folder).available < 2 * size)
    throw Skipped("too little room in " + folder.string());
  std::string path = folder / "coaster-bench-XXXXXX";
  const int file = mkstemp(path.data());
  if (file < 0) throw std::system_error(errno, std::generic_category(), path);
  unlink(path.c_str());
  move_all(pwrite, file, random_bytes(size), size);
  return file;
}

Result measure_file(Bench &bench, size_t size) {
  if (size > bench.device.max_alloc_bytes) throw Skipped("the device's largest buffer is smaller");
  static const int file = write_random_file(size);
  Bus bus(bench);
  const auto driver = bench.new_driver();
  const coaster::Memory memory(bench.backend, size);
  const Buffer buffer = driver->allocate_touched(size);
  byte *host = scratch_bytes(size);
  const Timings seconds = bench.compare({
      timed(1, [&] { check(co_sync_in_file(memory, 0, file, 0, size)); }),
      timed(1,
            [&] {
              move_all(pread, file, host, size);
              driver->upload(buffer, host, size);
            }),
      timed(1, [&] { bus.transfer(Direction::Up, size); }),
  });
  expect_same(read_back(memory, size), random_bytes(size), {size});
  return as_rate(size, seconds, "read + " + driver->names().transfer,
                 {bench.framework == CO_CUDA ? times_peer(4) : not_behind});
}

} // namespace

void bench_file(Bench &bench) {
  const size_t size = bench.bounded(2 * GiB);
  bench.row("up " + size_text(size) + " from a file", [&] { return measure_file(bench, size); });
}
