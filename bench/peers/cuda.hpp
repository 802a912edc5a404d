#pragma once

#include "harness/library.hpp"
#include "peers/driver.hpp"

// Device pointers are held as void *, which on 64-bit Linux is passed just as CUdeviceptr is.
struct CudaApi {
  using Handle = void *;

  struct CopySide {
    size_t x, y;
    unsigned memory_type;
    void *host, *device, *array;
    size_t pitch;
  };
  struct Copy2D {
    CopySide source, destination;
    size_t width, height;
  };
  struct CopyAttributes {
    unsigned source_access_order;
    int location_hints[4];
    unsigned flags;
  };

  Library library{"libcuda.so.1"};
  Call<unsigned> init{library, "cuInit"};
  Call<int *, int> get_device{library, "cuDeviceGet"};
  Call<Handle *, int> retain_primary{library, "cuDevicePrimaryCtxRetain"};
  Call<Handle> set_current{library, "cuCtxSetCurrent"};
  Call<Handle *, unsigned> create_stream{library, "cuStreamCreate"}, create_event{library, "cuEventCreate"};
  Call<Handle> destroy_stream{library, "cuStreamDestroy_v2"}, destroy_event{library, "cuEventDestroy_v2"};
  Call<Handle> synchronize{library, "cuStreamSynchronize"};
  Call<> synchronize_context{library, "cuCtxSynchronize"};
  Call<Handle, int> begin_capture{library, "cuStreamBeginCapture_v2"};
  Call<Handle, Handle *> end_capture{library, "cuStreamEndCapture"};
  Call<Handle *, Handle, unsigned long long> instantiate{library, "cuGraphInstantiateWithFlags"};
  Call<Handle, Handle> launch_graph{library, "cuGraphLaunch"};
  Call<Handle> destroy_graph{library, "cuGraphDestroy"}, destroy_executable{library, "cuGraphExecDestroy"};
  Call<Handle, Handle> record{library, "cuEventRecord"};
  Call<Handle, Handle, unsigned> wait{library, "cuStreamWaitEvent"};
  Call<void **, size_t> allocate{library, "cuMemAlloc_v2"};
  Call<void **, size_t, unsigned> allocate_host{library, "cuMemHostAlloc"};
  Call<void *> free{library, "cuMemFree_v2"}, free_host{library, "cuMemFreeHost"};
  Call<void **, size_t, Handle> allocate_async{library, "cuMemAllocAsync"};
  Call<void *, Handle> free_async{library, "cuMemFreeAsync"};
  Call<Handle *, int> default_pool{library, "cuDeviceGetDefaultMemPool"};
  Call<Handle, int, void *> set_pool_attribute{library, "cuMemPoolSetAttribute"};
  Call<Handle, size_t> trim_pool{library, "cuMemPoolTrimTo"};
  Call<size_t *, size_t *> memory_info{library, "cuMemGetInfo_v2"};
  Call<void *, void *, size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"},
      download{library, "cuMemcpyDtoHAsync_v2"}, copy{library, "cuMemcpyDtoDAsync_v2"};
  Call<const Copy2D *, Handle> copy_2d{library, "cuMemcpy2DAsync_v2"};
  Call<void **, void **, size_t *, size_t, CopyAttributes *, size_t *, size_t, Handle> copy_batch{
      library, "cuMemcpyBatchAsync_v2"};
  Call<void *, unsigned char, size_t, Handle> fill_bytes{library, "cuMemsetD8Async"};
  Call<void *, unsigned, size_t, Handle> fill_words{library, "cuMemsetD32Async"};
  Call<Handle *, const void *> load_module{library, "cuModuleLoadData"};
  Call<Handle *, Handle, const char *> get_function{library, "cuModuleGetFunction"};
  Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void **, void **>
      launch{library, "cuLaunchKernel"};
};

// The primary context of the one device that a process measures. It lasts as long as the process.
struct CudaContext : CudaApi {
  explicit CudaContext(int ordinal);
  Handle function(Operation operation);
  // cuMemAllocAsync's pool. By default it gives its memory back at every wait, which this turns off.
  Handle retentive_pool();
  size_t free_bytes();

  int device = 0;
  Handle handle = nullptr, module = nullptr, functions[2] = {};
};

class CudaDriver final : public Driver {
public:
  using Event = std::shared_ptr<void>;
  using Graph = std::shared_ptr<void>;

  explicit CudaDriver(int ordinal);
  CudaDriver(const CudaDriver &) = delete;
  ~CudaDriver() override;

  CallNames names() const override;
  void attach_thread() override { cu.set_current(cu.handle); }
  Buffer allocate(size_t size) override;
  Buffer pin(size_t size) override;
  void queue_transfer(Direction direction, const Piece &piece) override;
  void queue_batch(Direction direction, std::span<const Piece> pieces) override;
  void queue_rows(const Pitched &destination, const Pitched &source, size_t width, size_t count) override;
  void queue_copy(void *destination, void *source, size_t size) override;
  void queue_fill(void *destination, size_t size, uint32_t word) override;
  void queue_launch(Operation operation, size_t items, std::span<void *> buffers) override;
  void finish() override { cu.synchronize(stream); }

  Event new_event();
  void record(const Event &event) { cu.record(event.get(), stream); }
  void wait_for(const Event &event) { cu.wait(stream, event.get(), 0); }

  // An executable graph of what `queue` puts on the stream.
  Graph capture(const std::function<void()> &queue);
  void replay(const Graph &graph) { cu.launch_graph(graph.get(), stream); }

  CudaContext &cu;
  CudaApi::Handle stream = nullptr;

private:
  std::vector<void *> batch_devices_, batch_hosts_;
  std::vector<size_t> batch_sizes_;
};
