// Tests what coaster.hpp adds to the C API: ownership, exceptions, element types and argument packing.
#include <coaster.hpp>

#include <iostream>
#include <numeric>

using namespace coaster;

#define EXPECT(...) expect((__VA_ARGS__), __LINE__, #__VA_ARGS__)
#define EXPECT_THROWS(wanted, ...)                                                                           \
  expect(status_thrown([&] { __VA_ARGS__; }) == (wanted), __LINE__, #__VA_ARGS__)

namespace {

template <class... Owners>
constexpr bool move_only = ((!std::is_copy_constructible_v<Owners> && !std::is_copy_assignable_v<Owners> &&
                             std::is_nothrow_move_constructible_v<Owners> &&
                             std::is_nothrow_move_assignable_v<Owners>)&&...);
template <class... Owners> constexpr bool as_small_as_handles = ((sizeof(Owners) == sizeof(uint64_t)) && ...);

static_assert(move_only<Backend, Memory, Stream, Event, Tensor, Program, Kernel, Loan<float>>);
static_assert(as_small_as_handles<Backend, Memory, Stream, Event, Tensor, Program, Kernel>);
static_assert(!std::is_convertible_v<co_mem, Memory>, "taking ownership is explicit");
static_assert(!std::is_convertible_v<Memory, co_tensor>);
static_assert(dtype_of<const float> == CO_F32 && dtype_of<double> == CO_F64 && dtype_of<bool> == CO_BOOL);
static_assert(dtype_of<int8_t> == CO_I8 && dtype_of<int16_t> == CO_I16 && dtype_of<int32_t> == CO_I32);
static_assert(dtype_of<uint8_t> == CO_U8 && dtype_of<uint16_t> == CO_U16 && dtype_of<uint32_t> == CO_U32);
static_assert(dtype_of<long> == CO_I64 && dtype_of<long long> == CO_I64 && dtype_of<uint64_t> == CO_U64);
static_assert(dtype_of<std::complex<float>> == CO_C64 && dtype_of<std::complex<double>> == CO_C128);

constexpr auto native_pointer =
    [](auto &&memory) -> decltype(std::forward<decltype(memory)>(memory).template as_native<int>()) {
  return {};
};
static_assert(std::is_invocable_v<decltype(native_pointer), Memory &>);
static_assert(!std::is_invocable_v<decltype(native_pointer), Memory>, "a temporary's pointer would dangle");

using Numbers = std::vector<int32_t>;

void expect(bool holds, int line, const char *claim) {
  if (!holds) throw std::logic_error("line " + std::to_string(line) + ": " + claim);
}

template <class Action> co_status status_thrown(Action action) {
  try {
    action();
    return CO_OK;
  } catch (const Error &error) {
    return error.status();
  }
}

bool is_freed(co_mem memory) {
  co_mem_info info;
  return co_mem_get_info(memory, &info) == CO_ERR_STALE_HANDLE;
}

void owners_free_once(const Backend &backend) {
  Memory first(backend, 16), second(backend, 32);
  const co_mem kept = first, replaced = second;
  second = std::move(first);
  EXPECT(!first && second.size() == 16 && is_freed(replaced));
  EXPECT_THROWS(CO_ERR_INVALID_HANDLE, first.size());

  Memory &same = second;
  second = std::move(same);
  EXPECT(second.get().id == kept.id && !is_freed(kept));

  const co_mem released = second.release();
  second.reset();
  EXPECT(!is_freed(released));
  { const Memory adopted(released); }
  EXPECT(is_freed(released));
}

co_status free_and_fail(co_mem memory) {
  co_free(memory);
  return CO_ERR_DEVICE;
}

void only_reset_reports_a_failed_free(const Backend &backend) {
  using Failing = Owner<co_mem, free_and_fail>;
  static_assert(std::is_nothrow_destructible_v<Failing>);
  Failing owner(Memory(backend, 16).release());
  owner = Failing(Memory(backend, 16).release());
  const co_mem second = owner;
  EXPECT_THROWS(CO_ERR_DEVICE, owner.reset(Memory(backend, 16).release()));
  EXPECT(is_freed(second) && !is_freed(owner));

  Memory freed_in_c(backend, 16);
  check(co_free(freed_in_c));
  EXPECT_THROWS(CO_OK, freed_in_c.reset());
}

void errors_carry_status_and_message(const Backend &backend) {
  try {
    Memory(backend, 8).sync_in(Numbers{1, 2}, 12345);
    expect(false, __LINE__, "a transfer past the end throws");
  } catch (const Error &error) {
    EXPECT(error.status() == CO_ERR_OUT_OF_RANGE);
    EXPECT(std::string(error.what()).find("12345") != std::string::npos);
  }
  EXPECT_THROWS(CO_ERR_OUT_OF_MEMORY, Memory(backend, SIZE_MAX));
  EXPECT_THROWS(CO_ERR_INVALID_ARGUMENT, Memory(backend, 7).to_vector<int32_t>());
}

void transfers_take_any_contiguous_range(const Backend &backend) {
  const Memory memory = Memory::from(backend, Numbers{1, 2, 3, 4, 5, 6});
  const int32_t plain[] = {20, 30};
  memory.sync_in(plain, 4);
  memory.sync_in(std::array<int32_t, 1>{60}, 20);
  memory.sync_in(Numbers{});
  EXPECT(memory.to_vector<int32_t>() == Numbers{1, 20, 30, 4, 5, 60});

  int32_t middle[2];
  memory.sync_out(middle, 8);
  EXPECT(middle[0] == 30 && middle[1] == 4);
  EXPECT(memory.view(16, 8).to_vector<int32_t>() == Numbers{5, 60});

  std::string text(5, ' ');
  Memory::from(backend, std::string_view("hello")).sync_out(text);
  EXPECT(text == "hello");
  EXPECT(Memory::from(backend, Numbers{}).to_vector<int32_t>().empty());
}

void streams_queue_work(const Backend &backend) {
  const Stream stream(backend);
  const Memory memory(backend, 16), pinned(backend, 20, CO_MEM_PINNED);
  const Event start = stream.record();
  memory.fill(int32_t{7}, stream);
  memory.sync_in_async(Numbers{8}, stream, 4);
  pinned.copy_from(memory, stream, 4);
  const Event end = stream.record();
  end.synchronize();
  EXPECT(end.is_done() && end.seconds_since(start) >= 0);
  const int32_t *numbers = pinned.as_native<const int32_t>();
  EXPECT(Numbers(numbers, numbers + 5) == Numbers{0, 7, 8, 7, 7});
  stream.synchronize();
}

void raw_objects_belong_to_their_framework(const Backend &backend) {
  const co_framework framework = backend.info().framework;
  const auto status_on = [&](co_framework own) { return framework == own ? CO_OK : CO_ERR_WRONG_BACKEND; };
  const Stream stream(backend);
  const Memory memory(backend, 16);
  EXPECT_THROWS(status_on(CO_NATIVE), EXPECT(memory.as_native<float>() != nullptr));
  EXPECT_THROWS(status_on(CO_OPENCL), EXPECT(memory.as_opencl(stream) != nullptr));
  EXPECT_THROWS(status_on(CO_CUDA), EXPECT(memory.as_cuda<float>(stream) != nullptr));
  if (framework == CO_NATIVE) return;
  const Stream borrowed = Stream::from_raw(backend, stream.as_raw());
  EXPECT(borrowed.as_raw() == stream.as_raw());
}

void backends_describe_themselves(const Backend &backend) {
  const Memory memory(backend, 100);
  memory.set_label("the weights");
  const std::string report = backend.report();
  EXPECT(report.front() == '{' && report.find('\0') == std::string::npos);
  EXPECT(report.find("\"the weights\"") != std::string::npos && report.rfind('}') > report.rfind(']'));
  EXPECT(backend.stats().live_bytes == 100);
  EXPECT(backend.select(0).devices().at(0).id == memory.info().device.id);
  EXPECT_THROWS(CO_ERR_OUT_OF_RANGE, backend.select(1));
}

void loans_end_with_their_scope(const Backend &backend) {
  const Backend host(CO_NATIVE);
  const Tensor tensor = Tensor::zeros<int32_t>({3, 2});
  {
    Loan<int32_t> first = tensor.borrow<int32_t>(host);
    const Loan<int32_t> loan = std::move(first);
    EXPECT(first.size() == 0 && loan.size() == 6);
    std::iota(loan.begin(), loan.end(), 1);
    if (backend.info().framework != CO_NATIVE) EXPECT_THROWS(CO_ERR_BUSY, tensor.acquire(backend));
  }
  tensor.prefetch(backend);
  tensor.slice(1, 2).acquire(backend).fill(int32_t{9});
  tensor.evict(backend);

  Loan<int32_t> ended = tensor.borrow<int32_t>(host);
  ended.reset();
  EXPECT(ended.size() == 0 && tensor.acquire(backend).size() == 24);
  tensor.advise(CO_ADVICE_EXCLUSIVE);
  tensor.advise(CO_ADVICE_KEEP);
  EXPECT_THROWS(CO_ERR_INVALID_HANDLE, Tensor().advise(CO_ADVICE_EXCLUSIVE));

  const auto numbers = tensor.reshape({6}).borrow<const int32_t>(host);
  EXPECT(Numbers(numbers.begin(), numbers.end()) == Numbers{1, 2, 9, 9, 5, 6} && numbers[4] == 5);
  EXPECT(tensor.acquire(backend, CO_READ).size() == 24);
  EXPECT(tensor.shape() == std::vector<size_t>{3, 2} && Tensor(CO_F16, {}).shape().empty());
  EXPECT_THROWS(CO_ERR_INVALID_ARGUMENT, tensor.borrow<const float>(host));
}

// out[i] = scale * in[i] + bias[0] over a grid that is four items wide, by way of local memory.
Kernel affine_kernel(const Backend &backend) {
  switch (backend.info().framework) {
  case CO_OPENCL:
    return {Program(backend, CO_OPENCL_C, R"(
      kernel void affine(global int *out, global const int *in, global int *bias, int scale, local int *scratch) {
        size_t i = get_global_id(1) * WIDTH + get_global_id(0);
        scratch[get_local_id(0)] = scale * in[i];
        out[i] = scratch[get_local_id(0)] + bias[0];
      })",
                    "-DWIDTH=4"),
            "affine"};
  case CO_CUDA:
    return {Program(backend, CO_CUDA_C, R"(
      extern "C" __global__ void affine(int *out, const int *in, int *bias, int scale) {
        extern __shared__ int scratch[];
        int i = (blockIdx.y * blockDim.y + threadIdx.y) * WIDTH + blockIdx.x * blockDim.x + threadIdx.x;
        scratch[threadIdx.x] = scale * in[i];
        out[i] = scratch[threadIdx.x] + bias[0];
      })",
                    "-DWIDTH=4"),
            "affine"};
  default:
    return {backend, [](const size_t begin[3], const size_t end[3], void *const *args) {
              const auto numbers = [&](int k) { return static_cast<int32_t *>(args[k]); };
              for (size_t y = begin[1]; y < end[1]; y++) {
                for (size_t i = 4 * y + begin[0]; i < 4 * y + end[0]; i++) {
                  *numbers(4) = *numbers(3) * numbers(1)[i];
                  numbers(0)[i] = *numbers(4) + *numbers(2);
                }
              }
            }};
  }
}

void launch_packs_every_kind_of_argument(const Backend &backend) {
  const Kernel kernel = affine_kernel(backend);
  const Grid grid = Grid(4, 2).with_local(2, 1);
  const Tensor tensor = Tensor::zeros<int32_t>({2, 4});
  const Memory memory = Memory::from(backend, Numbers{1, 2, 3, 4, 5, 6, 7, 8});
  const Memory bias = Memory::from(backend, Numbers{100});

  launch(kernel, grid, overwrites(tensor), reads(memory), bias, 2, local_memory(8));
  EXPECT(tensor.acquire(backend, CO_READ).to_vector<int32_t>() ==
         Numbers{102, 104, 106, 108, 110, 112, 114, 116});

  const Stream stream(backend);
  launch(stream, kernel, grid, memory.get(), tensor, reads(bias.get()), -1, local_memory(8));
  for (const Grid &empty : {Grid(0), Grid(4, 0), Grid(4, 2, 0)})
    launch(kernel, empty, memory, tensor, bias, 1, local_memory(8));
  EXPECT(memory.to_vector<int32_t>() == Numbers{-2, -4, -6, -8, -10, -12, -14, -16});
  EXPECT_THROWS(CO_ERR_INVALID_ARGUMENT,
                launch(kernel, Grid(4).with_local(3), memory, tensor, bias, 1, local_memory(12)));
}

void launch_refuses_what_the_kernel_would_misread(const Backend &backend) {
  const Kernel kernel = affine_kernel(backend);
  const Grid grid = Grid(4, 2).with_local(2, 1);
  const Tensor ints = Tensor::zeros<int32_t>({8}), floats = Tensor::zeros<float>({8});
  const Memory bias = Memory::from(backend, Numbers{100});
  // A C function does not tell its types.
  const co_status refused = backend.info().framework == CO_NATIVE ? CO_OK : CO_ERR_INVALID_ARGUMENT;
  EXPECT_THROWS(refused, launch(kernel, grid, ints, ints, bias, 2.0f, local_memory(8)));
  EXPECT_THROWS(refused, launch(kernel, grid, ints, reads(floats), bias, 2, local_memory(8)));
  launch(kernel, grid, ints, reads(floats.acquire(backend)), bias, 2u, local_memory(8));
  EXPECT(ints.acquire(backend, CO_READ).to_vector<int32_t>() == Numbers(8, 100));
}

size_t needed_by_function = 0;
void note_shortage(size_t needed) { needed_by_function = needed; }

void shortages_call_any_callable(const Backend &backend) {
  constexpr size_t limit = 1 << 20;
  const co_device device = backend.devices().front();
  co_backend_config config{};
  config.devices = &device;
  config.device_count = 1;
  config.memory_limit = limit;
  const Backend small(config);
  Memory cache(small, limit);
  const auto drop_cache = [&](size_t) { cache.reset(); };
  small.on_shortage(drop_cache);
  const Memory granted(small, limit);
  EXPECT(!cache);

  small.on_shortage(note_shortage);
  EXPECT_THROWS(CO_ERR_OUT_OF_MEMORY, Memory(small, 4096));
  EXPECT(std::exchange(needed_by_function, 0) == 4096);
  small.on_shortage(nullptr);
  EXPECT_THROWS(CO_ERR_OUT_OF_MEMORY, Memory(small, 4096));
  EXPECT(needed_by_function == 0);
}

void set_threads_takes_a_list_of_cpus(const Backend &) {
  EXPECT_THROWS(CO_ERR_INVALID_ARGUMENT, set_threads(2, {1u << 20}));
  EXPECT_THROWS(CO_OK, set_threads(0));
}

#define CASE(function) std::make_pair(#function, &function)
const std::array cases = {CASE(owners_free_once),
                          CASE(only_reset_reports_a_failed_free),
                          CASE(errors_carry_status_and_message),
                          CASE(transfers_take_any_contiguous_range),
                          CASE(streams_queue_work),
                          CASE(raw_objects_belong_to_their_framework),
                          CASE(backends_describe_themselves),
                          CASE(shortages_call_any_callable),
                          CASE(set_threads_takes_a_list_of_cpus),
                          CASE(loans_end_with_their_scope),
                          CASE(launch_packs_every_kind_of_argument),
                          CASE(launch_refuses_what_the_kernel_would_misread)};

bool passes(const char *name, void (*run)(const Backend &), co_device device) {
  std::cout << device_info(device).name << ": " << name << ": ";
  try {
    const Backend backend(device);
    run(backend);
    backend.synchronize();
    backend.trim();
    EXPECT(backend.stats().live_count == 0);
    std::cout << "passed" << std::endl;
    return true;
  } catch (const std::exception &error) {
    const auto *from_library = dynamic_cast<const Error *>(&error);
    const bool skipped = from_library && from_library->status() == CO_ERR_UNAVAILABLE;
    std::cout << (skipped ? "skipped: " : "FAILED: ") << error.what() << std::endl;
    return skipped;
  }
}

} // namespace

int main() {
  const std::vector<co_device> all = devices();
  bool all_passed = !all.empty();
  for (const co_device device : all)
    for (const auto &[name, run] : cases) all_passed &= passes(name, run, device);
  return all_passed ? 0 : 1;
}
