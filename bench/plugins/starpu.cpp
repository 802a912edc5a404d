// Plugin: StarPU on the CPU.
#include "peers/kernels.hpp"
#include "peers/task_runtime.hpp"

#define CL_TARGET_OPENCL_VERSION 120
#include <starpu.h>
#include <stdexcept>
#include <string>

namespace {

void check(const char *function, int code) {
  if (code != 0) throw std::runtime_error(function + (" returned " + std::to_string(code)));
}

void increment_task(void *buffers[], void *) {
  void *data = reinterpret_cast<void *>(STARPU_VECTOR_GET_PTR(buffers[0]));
  const size_t begin[3] = {}, end[3] = {STARPU_VECTOR_GET_NX(buffers[0]), 1, 1};
  increment_range(begin, end, &data);
}

class StarPu final : public TaskRuntime {
public:
  StarPu(uint32_t *words, size_t count) {
    starpu_conf settings;
    starpu_conf_init(&settings);
    settings.ncuda = settings.nopencl = 0;
    check("starpu_init", starpu_init(&settings));
    starpu_vector_data_register(&data_, STARPU_MAIN_RAM, reinterpret_cast<uintptr_t>(words), count,
                                sizeof *words);
    starpu_codelet_init(&codelet_);
    codelet_.cpu_funcs[0] = increment_task;
    codelet_.nbuffers = 1;
    codelet_.modes[0] = STARPU_RW;
    sleep();
  }
  ~StarPu() override {
    wake();
    starpu_data_unregister(data_);
    starpu_shutdown();
  }

  void wake() override { starpu_resume(); }
  void sleep() override { starpu_pause(); }
  void acquire_and_release() override {
    check("starpu_data_acquire", starpu_data_acquire(data_, STARPU_RW));
    starpu_data_release(data_);
  }
  void queue_increment() override {
    check("starpu_task_insert", starpu_task_insert(&codelet_, STARPU_RW, data_, 0));
  }
  void finish() override { check("starpu_task_wait_for_all", starpu_task_wait_for_all()); }

private:
  starpu_data_handle_t data_;
  starpu_codelet codelet_;
};

} // namespace

extern "C" TaskRuntime *make_starpu(uint32_t *words, size_t count) { return new StarPu(words, count); }
