#include "harness/library.hpp"
#include "peers/driver.hpp"

namespace {

using Handle = void *;
using Sizes = const size_t *;

constexpr uint64_t mem_read_write = 1, mem_alloc_host_ptr = 16, map_read_and_write = 3;

// An enqueue call ends with a wait list and an event, which no benchmark uses.
template <class... Parameters> struct Enqueue : Call<Handle, Parameters..., unsigned, Handle, Handle> {
  using Base = Call<Handle, Parameters..., unsigned, Handle, Handle>;
  using Base::Base;
  void operator()(Handle queue, Parameters... arguments) const {
    Base::operator()(queue, arguments..., 0, nullptr, nullptr);
  }
};

// A function that returns an object, and its error code through the last parameter.
template <class... Parameters> struct Create {
  Create(const Library &library, const char *name)
      : name(name), function(library.require<Handle(Parameters..., int *)>(name)) {}
  Handle operator()(Parameters... arguments) const {
    int code = 0;
    Handle made = function(arguments..., &code);
    check_code(name, code);
    return made;
  }

  const char *name;
  Handle (*function)(Parameters..., int *);
};

struct OpenClApi {
  using Transfer = Enqueue<Handle, unsigned, size_t, size_t, void *>;
  using TransferRect = Enqueue<Handle, unsigned, Sizes, Sizes, Sizes, size_t, size_t, size_t, size_t, void *>;

  Library library{"libOpenCL.so.1"};
  Create<void *, unsigned, Handle *, void *, void *> create_context{library, "clCreateContext"};
  Create<Handle, Handle, uint64_t> create_queue{library, "clCreateCommandQueue"};
  Create<Handle, uint64_t, size_t, void *> create_buffer{library, "clCreateBuffer"};
  Create<Handle, unsigned, const char **, Sizes> create_program{library, "clCreateProgramWithSource"};
  Create<Handle, const char *> create_kernel{library, "clCreateKernel"};
  Create<Handle, Handle, unsigned, uint64_t, size_t, size_t, unsigned, Handle, Handle> map{
      library, "clEnqueueMapBuffer"};
  Call<Handle, unsigned, Handle *, const char *, void *, void *> build{library, "clBuildProgram"};
  Call<Handle, unsigned, size_t, const void *> set_argument{library, "clSetKernelArg"};
  Call<Handle> flush{library, "clFlush"}, finish{library, "clFinish"};
  Call<Handle> release_queue{library, "clReleaseCommandQueue"}, release_buffer{library, "clReleaseMemObject"};
  Transfer write{library, "clEnqueueWriteBuffer"}, read{library, "clEnqueueReadBuffer"};
  TransferRect write_rect{library, "clEnqueueWriteBufferRect"}, read_rect{library, "clEnqueueReadBufferRect"};
  Enqueue<Handle, Handle, size_t, size_t, size_t> copy{library, "clEnqueueCopyBuffer"};
  Enqueue<Handle, Handle, Sizes, Sizes, Sizes, size_t, size_t, size_t, size_t> copy_rect{
      library, "clEnqueueCopyBufferRect"};
  Enqueue<Handle, const void *, size_t, size_t, size_t> fill{library, "clEnqueueFillBuffer"};
  Enqueue<Handle, unsigned, Sizes, Sizes, Sizes> launch{library, "clEnqueueNDRangeKernel"};
  Enqueue<Handle, void *> unmap{library, "clEnqueueUnmapMemObject"};
};

// The peer's own context on the one device that a process measures. It lasts as long as the process.
struct Context : OpenClApi {
  explicit Context(Handle device)
      : device(device), handle(create_context(nullptr, 1, &device, nullptr, nullptr)),
        mapping_queue(create_queue(handle, device, 0)) {}

  Handle kernel(Operation operation) {
    Handle &kernel = kernels[static_cast<size_t>(operation)];
    if (!program) {
      const char *source = opencl_kernels.data();
      program = create_program(handle, 1, &source, nullptr);
      build(program, 1, &device, "", nullptr, nullptr);
    }
    if (!kernel) kernel = create_kernel(program, kernel_name(operation));
    return kernel;
  }

  Handle device, handle, mapping_queue, program = nullptr, kernels[2] = {};
};

class OpenClDriver final : public Driver {
public:
  explicit OpenClDriver(Context &context)
      : cl_(context), queue_(cl_.create_queue(cl_.handle, cl_.device, 0)) {}
  ~OpenClDriver() override { cl_.release_queue.unchecked(queue_); }

  CallNames names() const override {
    return {"clCreateBuffer",      "CL_MEM_ALLOC_HOST_PTR", "clEnqueueWrite/ReadBuffer",
            "clEnqueue loop",      "clEnqueue*BufferRect",  "clEnqueueCopyBuffer",
            "clEnqueueFillBuffer", "clEnqueueNDRangeKernel"};
  }

  Buffer allocate(size_t size) override {
    return Buffer(cl_.create_buffer(cl_.handle, mem_read_write, size, nullptr), cl_.release_buffer.unchecked);
  }
  Buffer pin(size_t size) override {
    const Buffer owner(cl_.create_buffer(cl_.handle, mem_alloc_host_ptr, size, nullptr),
                       cl_.release_buffer.unchecked);
    void *host =
        cl_.map(cl_.mapping_queue, owner.get(), true, map_read_and_write, 0, size, 0, nullptr, nullptr);
    return Buffer(host, [&cl = cl_, owner](void *mapped) {
      cl.unmap.unchecked(cl.mapping_queue, owner.get(), mapped, 0, nullptr, nullptr);
      cl.finish.unchecked(cl.mapping_queue);
    });
  }

  void queue_transfer(Direction direction, const Piece &piece) override { enqueue(direction, piece, false); }
  void transfer(Direction direction, const Piece &piece) override {
    enqueue(direction, piece, true);
    // A blocking write promises only that its source may be reused.
    if (direction == Direction::Up) finish();
  }
  void queue_rows(const Pitched &to, const Pitched &from, size_t width, size_t count) override {
    const size_t origin[3] = {}, region[3] = {width, count, 1};
    if (from.is_host)
      cl_.write_rect(queue_, to.data, true, origin, origin, region, to.pitch, 0, from.pitch, 0, from.data);
    else if (to.is_host)
      cl_.read_rect(queue_, from.data, true, origin, origin, region, from.pitch, 0, to.pitch, 0, to.data);
    else
      cl_.copy_rect(queue_, from.data, to.data, origin, origin, region, from.pitch, 0, to.pitch, 0);
  }
  void queue_copy(void *destination, void *source, size_t size) override {
    cl_.copy(queue_, source, destination, 0, 0, size);
  }
  void queue_fill(void *destination, size_t size, uint32_t word) override {
    cl_.fill(queue_, destination, &word, sizeof word, 0, size);
  }
  void queue_launch(Operation operation, size_t items, std::span<void *> buffers) override {
    Handle kernel = cl_.kernel(operation);
    for (unsigned index = 0; index < buffers.size(); index++)
      cl_.set_argument(kernel, index, sizeof(Handle), &buffers[index]);
    cl_.launch(queue_, kernel, 1, nullptr, &items, &items_per_block);
  }
  void flush() override { cl_.flush(queue_); }
  void finish() override { cl_.finish(queue_); }

private:
  void enqueue(Direction direction, const Piece &piece, bool blocking) {
    (direction == Direction::Up ? cl_.write : cl_.read)(queue_, piece.buffer, blocking, piece.offset,
                                                        piece.size, piece.host);
  }

  Context &cl_;
  Handle queue_;
};

} // namespace

std::unique_ptr<Driver> open_opencl_driver(void *device_id) {
  static Context context(device_id);
  return std::make_unique<OpenClDriver>(context);
}
