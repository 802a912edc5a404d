// Batches and strided copies.
#include "groups/both_ways.hpp"
#include "groups/groups.hpp"

#include <numeric>
#include <random>

namespace {

Targets on_cuda(const Bench &bench, double ratio) {
  return {bench.framework == CO_CUDA ? times_peer(ratio) : not_behind};
}

// Pieces lie a gap apart on the host. On the device they are shuffled, in one allocation or one each.
void measure_batch(Bench &bench, Bus &bus, const Rows &rows, bool one_allocation, const std::string &name) {
  const auto driver = bench.new_driver();
  std::vector<coaster::Memory> memories;
  std::vector<Buffer> buffers;
  for (size_t made = 0; made < (one_allocation ? 1 : rows.count); made++) {
    const size_t size = one_allocation ? rows.extent() : rows.width;
    memories.emplace_back(bench.backend, size);
    buffers.push_back(driver->allocate(size));
  }
  std::vector<size_t> places(rows.count);
  std::iota(places.begin(), places.end(), 0);
  std::shuffle(places.begin(), places.end(), std::mt19937(1));
  std::vector<co_segment> segments;
  std::vector<Piece> pieces;
  for (size_t place : places) {
    const size_t allocation = one_allocation ? 0 : place, offset = one_allocation ? place * rows.pitch : 0;
    segments.push_back({memories[allocation], offset, nullptr, rows.width});
    pieces.push_back({buffers[allocation].get(), offset, nullptr, rows.width});
  }
  const auto point_at = [&](auto &list, byte *host) {
    for (size_t index = 0; index < list.size(); index++) list[index].host = host + index * rows.pitch;
  };
  const Route coaster = [&](Direction direction, byte *host) {
    point_at(segments, host);
    check((direction == Direction::Up ? co_sync_in_batch : co_sync_out_batch)(segments.data(), rows.count));
  };
  const Route peer = [&](Direction direction, byte *host) {
    point_at(pieces, host);
    driver->queue_batch(direction, pieces);
    driver->finish();
  };
  const Targets targets = on_cuda(bench, rows.width <= 256 ? 10 : 4);
  measure_both_ways(bench, bus, {name, rows, coaster, peer, driver->names().batch, targets, targets});
}

// Shuffled rows whose last one goes where the first did, beside the same rows all apart.
Result measure_repeated_destination(Bench &bench, const Rows &rows) {
  const coaster::Memory memory(bench.backend, rows.extent());
  byte *host = const_cast<byte *>(random_bytes(rows.extent()));
  std::vector<size_t> places(rows.count);
  std::iota(places.begin(), places.end(), 0);
  std::shuffle(places.begin(), places.end(), std::mt19937(1));
  std::vector<co_segment> apart;
  for (size_t row = 0; row < rows.count; row++)
    apart.push_back({memory, places[row] * rows.pitch, host + row * rows.pitch, rows.width});
  std::vector<co_segment> repeated = apart;
  repeated.back().offset = repeated.front().offset;
  const auto send = [](const std::vector<co_segment> &list) {
    check(co_sync_in_batch(list.data(), list.size()));
  };
  const Timings seconds = bench.compare({timed(4, [&] { send(repeated); }), timed(4, [&] { send(apart); })});
  send(apart);
  send(repeated);
  std::vector<size_t> row_at(rows.count);
  for (size_t row = 0; row < rows.count; row++) row_at[places[row]] = row;
  row_at[places.front()] = rows.count - 1;
  const size_t words_per_row = rows.width / 4;
  expect_words(read_back(memory, rows.extent()), rows.extent(), [&](size_t word) {
    return reinterpret_cast<const uint32_t *>(host + row_at[word / words_per_row] *
                                                         rows.pitch)[word % words_per_row];
  });
  return as_rate(rows.payload(), seconds, "no repeat", {aim(times_peer(0.95))});
}

co_region region_of(const Rows &destination, const Rows &source) {
  return {{source.width, source.count, 1}, 0, {destination.pitch, 0}, 0, {source.pitch, 0}};
}

void measure_strided(Bench &bench, Bus &bus, const Rows &on_host, const Rows &on_device,
                     const std::string &name) {
  const auto driver = bench.new_driver();
  const coaster::Memory memory(bench.backend, on_device.extent());
  // NVIDIA's OpenCL wants room for the last row's gap too.
  const Buffer buffer = driver->allocate_touched(on_device.count * on_device.pitch);
  const co_region up = region_of(on_device, on_host), down = region_of(on_host, on_device);
  const Route coaster = [&](Direction direction, byte *host) {
    check(direction == Direction::Up ? co_sync_in_strided(memory, host, &up)
                                     : co_sync_out_strided(memory, host, &down));
  };
  const Route peer = [&](Direction direction, byte *host) {
    Pitched destination{buffer.get(), on_device.pitch, false}, source{host, on_host.pitch, true};
    if (direction == Direction::Down) std::swap(destination, source);
    driver->queue_rows(destination, source, on_host.width, on_host.count);
    driver->finish();
  };
  const Targets targets = on_cuda(bench, 4);
  measure_both_ways(bench, bus, {name, on_host, coaster, peer, driver->names().rows, targets, targets});
}

Result measure_gather(Bench &bench, const Rows &spaced, const Rows &dense) {
  const size_t size = spaced.count * spaced.pitch;
  const auto driver = bench.new_driver();
  const coaster::Memory source = random_memory(bench.backend, size),
                        destination(bench.backend, dense.extent());
  const Buffer peer_source = driver->allocate(size),
               peer_destination = driver->allocate_touched(dense.extent());
  const byte *original = random_bytes(size);
  driver->upload(peer_source, original, size);
  const co_region region = region_of(dense, spaced);
  const size_t calls = bench.on_gpu() ? 4 : 1;
  const Timings seconds = bench.compare({
      timed(calls, [&] { check(co_copy_strided(destination, source, &region, CO_BLOCKING)); }),
      timed(calls,
            [&] {
              driver->queue_rows({peer_destination.get(), dense.pitch, false},
                                 {peer_source.get(), spaced.pitch, false}, dense.width, dense.count);
              driver->finish();
            }),
  });
  const size_t words_per_row = dense.width / 4;
  expect_words(read_back(destination, dense.extent()), dense.extent(), [&](size_t word) {
    return reinterpret_cast<const uint32_t *>(original +
                                              word / words_per_row * spaced.pitch)[word % words_per_row];
  });
  return as_rate(dense.payload(), seconds, driver->names().rows, on_cuda(bench, dense.width <= 16 ? 3 : 1));
}

} // namespace

void bench_batch(Bench &bench) {
  Bus bus(bench);
  for (size_t size : {size_t{256}, 4 * KiB, 64 * KiB}) {
    // Only CUDA's driver has a batch call to compare with at every size.
    if (size > 4 * KiB && bench.framework != CO_CUDA) continue;
    for (bool one_allocation : {true, false}) {
      const Rows rows{size, bench.bounded_count(4096), 2 * size};
      const std::string name = count_text(rows.count) + " pieces of " + size_text(size) +
                               (one_allocation ? ", one allocation" : ", an allocation each");
      bench.attempt(name, [&] { measure_batch(bench, bus, rows, one_allocation, name); });
    }
  }
  const Rows rows{256, bench.bounded_count(20000), 256};
  bench.row("up " + count_text(rows.count) + " pieces of 256 B, one destination repeated",
            [&] { return measure_repeated_destination(bench, rows); });
}

void bench_strided(Bench &bench) {
  Bus bus(bench);
  for (size_t width : {16, 256, 4096}) {
    // Some OpenCL drivers take microseconds for each row.
    const size_t most_rows = bench.framework == CO_OPENCL ? 64 * KiB : 2 * MiB;
    const size_t count = bench.bounded_count(std::min(32 * MiB / width, most_rows));
    const Rows spaced{width, count, 4 * width}, dense{width, count, width};
    const std::string rows = count_text(count) + " rows of " + size_text(width);
    const std::string host_gaps = rows + ", gaps on the host", device_gaps = rows + ", gaps on the device";
    bench.attempt(host_gaps, [&] { measure_strided(bench, bus, spaced, dense, host_gaps); });
    if (bench.framework != CO_NATIVE)
      bench.attempt(device_gaps, [&] { measure_strided(bench, bus, dense, spaced, device_gaps); });
    bench.row(rows + " within the device", [&] { return measure_gather(bench, spaced, dense); });
  }
}
