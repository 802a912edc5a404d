#include "peers/cuda.hpp"

namespace {

constexpr unsigned stream_non_blocking = 1, event_disable_timing = 2, source_access_in_stream_order = 1;
constexpr unsigned memory_type_host = 1, memory_type_device = 2;
constexpr int capture_mode_global = 0, pool_release_threshold = 4;

CudaContext &context_of(int ordinal) {
  static CudaContext context(ordinal);
  return context;
}

void *device_address(const Piece &piece) { return static_cast<byte *>(piece.buffer) + piece.offset; }

CudaApi::CopySide copy_side(const Pitched &side) {
  if (side.is_host) return {0, 0, memory_type_host, side.data, nullptr, nullptr, side.pitch};
  return {0, 0, memory_type_device, nullptr, side.data, nullptr, side.pitch};
}

} // namespace

CudaContext::CudaContext(int ordinal) {
  init(0);
  get_device(&device, ordinal);
  retain_primary(&handle, device);
}

CudaApi::Handle CudaContext::function(Operation operation) {
  Handle &found = functions[static_cast<size_t>(operation)];
  if (!module) load_module(&module, ptx_kernels.data());
  if (!found) get_function(&found, module, kernel_name(operation));
  return found;
}

CudaApi::Handle CudaContext::retentive_pool() {
  Handle pool;
  uint64_t everything = UINT64_MAX;
  default_pool(&pool, device);
  set_pool_attribute(pool, pool_release_threshold, &everything);
  return pool;
}

size_t CudaContext::free_bytes() {
  size_t available, total;
  memory_info(&available, &total);
  return available;
}

CudaDriver::CudaDriver(int ordinal) : cu(context_of(ordinal)) {
  attach_thread();
  cu.create_stream(&stream, stream_non_blocking);
}

CudaDriver::~CudaDriver() { cu.destroy_stream.unchecked(stream); }

CallNames CudaDriver::names() const {
  const char *batch = cu.copy_batch.unchecked ? "cuMemcpyBatchAsync" : "cuMemcpy loop";
  return {"cuMemAlloc", "cuMemHostAlloc", "cuMemcpy",    batch,
          "cuMemcpy2D", "cuMemcpyDtoD",   "cuMemsetD32", "cuLaunchKernel"};
}

Buffer CudaDriver::allocate(size_t size) {
  void *data = nullptr;
  cu.allocate(&data, size);
  return Buffer(data, cu.free.unchecked);
}

Buffer CudaDriver::pin(size_t size) {
  void *data = nullptr;
  cu.allocate_host(&data, size, 0);
  return Buffer(data, cu.free_host.unchecked);
}

void CudaDriver::queue_transfer(Direction direction, const Piece &piece) {
  if (direction == Direction::Up)
    cu.upload(device_address(piece), piece.host, piece.size, stream);
  else
    cu.download(piece.host, device_address(piece), piece.size, stream);
}

void CudaDriver::queue_batch(Direction direction, std::span<const Piece> pieces) {
  if (!cu.copy_batch.unchecked) return Driver::queue_batch(direction, pieces);
  batch_devices_.clear();
  batch_hosts_.clear();
  batch_sizes_.clear();
  for (const Piece &piece : pieces) {
    batch_devices_.push_back(device_address(piece));
    batch_hosts_.push_back(piece.host);
    batch_sizes_.push_back(piece.size);
  }
  void **destinations = batch_devices_.data(), **sources = batch_hosts_.data();
  if (direction == Direction::Down) std::swap(destinations, sources);
  CudaApi::CopyAttributes attributes{source_access_in_stream_order, {}, 0};
  size_t first_copy = 0;
  cu.copy_batch(destinations, sources, batch_sizes_.data(), pieces.size(), &attributes, &first_copy, 1,
                stream);
}

void CudaDriver::queue_rows(const Pitched &destination, const Pitched &source, size_t width, size_t count) {
  const CudaApi::Copy2D copy{copy_side(source), copy_side(destination), width, count};
  cu.copy_2d(&copy, stream);
}

void CudaDriver::queue_copy(void *destination, void *source, size_t size) {
  cu.copy(destination, source, size, stream);
}

void CudaDriver::queue_fill(void *destination, size_t size, uint32_t word) {
  cu.fill_words(destination, word, size / 4, stream);
}

void CudaDriver::queue_launch(Operation operation, size_t items, std::span<void *> buffers) {
  void *parameters[3] = {};
  for (size_t index = 0; index < buffers.size(); index++) parameters[index] = &buffers[index];
  cu.launch(cu.function(operation), items / items_per_block, 1, 1, items_per_block, 1, 1, 0, stream,
            parameters, nullptr);
}

CudaDriver::Event CudaDriver::new_event() {
  void *event = nullptr;
  cu.create_event(&event, event_disable_timing);
  return Event(event, cu.destroy_event.unchecked);
}

CudaDriver::Graph CudaDriver::capture(const std::function<void()> &queue) {
  CudaApi::Handle recorded = nullptr, executable = nullptr;
  cu.begin_capture(stream, capture_mode_global);
  try {
    queue();
  } catch (...) {
    // An open capture would fail the rows that follow.
    cu.end_capture.unchecked(stream, &recorded);
    throw;
  }
  cu.end_capture(stream, &recorded);
  const Graph graph(recorded, cu.destroy_graph.unchecked);
  cu.instantiate(&executable, recorded, 0);
  return Graph(executable, cu.destroy_executable.unchecked);
}

std::unique_ptr<Driver> open_cuda_driver(int ordinal) { return std::make_unique<CudaDriver>(ordinal); }
