// Coaster for C++17: owners that free their handle, exceptions for statuses, and typed transfers.
// Every owner converts to its C handle, so the rest of coaster.h is one check(co_...(...)) away.
// Offsets and sizes are in bytes, as in C.
#ifndef COASTER_HPP
#define COASTER_HPP

#include "coaster.h"

#include <array>
#include <complex>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace coaster {

class Error : public std::runtime_error {
public:
  Error(co_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
  co_status status() const noexcept { return status_; }

private:
  co_status status_;
};

namespace detail {

// Kept out of line so that a successful call costs one comparison.
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_last_error(co_status status) {
  throw Error(status, co_last_error());
}

} // namespace detail

// Throws Error, with this thread's message, unless status is CO_OK.
inline void check(co_status status) {
  if (status != CO_OK) detail::throw_last_error(status);
}

namespace detail {

// Calls a C function whose last parameter receives its result.
template <class Result, class Function, class... Args> Result result_of(Function function, Args... args) {
  Result result{};
  check(function(args..., &result));
  return result;
}

template <class Function, class Subject> std::vector<co_device> list_devices(Function list, Subject subject) {
  std::vector<co_device> devices(result_of<size_t>(list, subject, nullptr, size_t{0}));
  result_of<size_t>(list, subject, devices.data(), devices.size());
  return devices;
}

template <class Range> size_t size_in_bytes(const Range &range) {
  using Element = std::remove_pointer_t<decltype(std::data(range))>;
  static_assert(std::is_trivially_copyable_v<Element>, "only trivially copyable elements can be transferred");
  return std::size(range) * sizeof(Element);
}

template <class T> constexpr co_dtype dtype_of() {
  if constexpr (std::is_same_v<T, bool>)
    return CO_BOOL;
  else if constexpr (std::is_same_v<T, float>)
    return CO_F32;
  else if constexpr (std::is_same_v<T, double>)
    return CO_F64;
  else if constexpr (std::is_same_v<T, std::complex<float>>)
    return CO_C64;
  else if constexpr (std::is_same_v<T, std::complex<double>>)
    return CO_C128;
  else if constexpr (!std::is_integral_v<T>)
    return 0;
  else if constexpr (sizeof(T) == 1)
    return std::is_signed_v<T> ? CO_I8 : CO_U8;
  else if constexpr (sizeof(T) == 2)
    return std::is_signed_v<T> ? CO_I16 : CO_U16;
  else if constexpr (sizeof(T) == 4)
    return std::is_signed_v<T> ? CO_I32 : CO_U32;
  else if constexpr (sizeof(T) == 8)
    return std::is_signed_v<T> ? CO_I64 : CO_U64;
  else
    return 0;
}

} // namespace detail

// The tensor type that holds T, or 0 where there is none.
template <class T> inline constexpr co_dtype dtype_of = detail::dtype_of<std::remove_cv_t<T>>();

inline constexpr co_stream blocking{0};

// The most threads that share a job, and the CPUs of the library's threads. 0 and {} are the defaults.
inline void set_threads(size_t count, const std::vector<uint32_t> &cpus = {}) {
  check(co_set_threads(count, cpus.data(), cpus.size()));
}

// Holds one handle, or none, and frees it at the end of its scope.
template <class Handle, co_status (*Free)(Handle)> class Owner {
public:
  Owner() noexcept = default;
  explicit Owner(Handle adopted) noexcept : handle_(adopted) {}
  Owner(Owner &&other) noexcept : handle_(other.release()) {}
  Owner &operator=(Owner &&other) noexcept {
    replace(other.release());
    return *this;
  }
  ~Owner() { replace({}); }

  Handle get() const noexcept { return handle_; }
  operator Handle() const noexcept { return handle_; }
  explicit operator bool() const noexcept { return handle_.id != 0; }

  // The caller now has to free the handle.
  [[nodiscard]] Handle release() noexcept { return std::exchange(handle_, Handle{}); }
  // Frees the handle now. Unlike the destructor, it throws if a write-back to imported memory fails.
  void reset(Handle adopted = {}) {
    const co_status status = replace(adopted);
    const bool was_gone =
        status == CO_ERR_STALE_HANDLE || status == CO_ERR_INVALID_HANDLE || status == CO_ERR_FORKED;
    if (!was_gone) check(status);
  }

private:
  co_status replace(Handle adopted) noexcept {
    const Handle old = std::exchange(handle_, adopted);
    return old.id != 0 ? Free(old) : co_status{CO_OK};
  }

  Handle handle_{};
};

inline std::vector<co_device> devices(co_framework framework = CO_AUTO) {
  return detail::list_devices(co_devices, framework);
}

inline co_device_info device_info(co_device device) {
  return detail::result_of<co_device_info>(co_device_get_info, device);
}

// Unlike the other owners, a Backend is not empty by default: Backend() opens the best device.
class Backend : public Owner<co_backend, co_backend_free> {
public:
  explicit Backend(co_backend adopted) noexcept : Owner(adopted) {}
  explicit Backend(const co_backend_config &config)
      : Owner(detail::result_of<co_backend>(co_backend_new, &config)) {}
  explicit Backend(co_framework framework) : Backend(config_for(framework, nullptr)) {}
  explicit Backend(co_device device) : Backend(config_for(CO_AUTO, &device)) {}
  Backend() : Backend(co_backend_config{}) {}

  std::vector<co_device> devices() const { return detail::list_devices(co_backend_devices, get()); }
  // Describes the device that work goes to.
  co_device_info info() const { return device_info(devices().front()); }
  Backend select(size_t index) const {
    return Backend(detail::result_of<co_backend>(co_backend_select, get(), index));
  }
  void synchronize() const { check(co_backend_synchronize(get())); }
  void trim() const { check(co_backend_trim(get())); }
  co_stats stats() const { return detail::result_of<co_stats>(co_backend_get_stats, get()); }

  // Calls release(bytes_needed) before the backend evicts or fails. It is kept by reference, and must not
  // throw.
  template <class Release> void on_shortage(Release &release) const {
    const auto call = [](size_t needed, void *user) noexcept {
      (*reinterpret_cast<Release *>(user))(needed);
    };
    const void *user = reinterpret_cast<const void *>(std::addressof(release));
    check(co_backend_on_shortage(get(), call, const_cast<void *>(user)));
  }
  void on_shortage(std::nullptr_t) const { check(co_backend_on_shortage(get(), nullptr, nullptr)); }

  std::string report() const {
    std::string json;
    // Another thread may make the report longer between two calls.
    for (;;) {
      const size_t capacity = json.size();
      json.resize(detail::result_of<size_t>(co_backend_report, get(), json.data(), capacity + 1));
      if (json.size() <= capacity) return json;
    }
  }

private:
  static co_backend_config config_for(co_framework framework, const co_device *device) {
    co_backend_config config{};
    config.framework = framework;
    config.devices = device;
    config.device_count = device ? 1 : 0;
    return config;
  }
};

class Event : public Owner<co_event, co_event_free> {
public:
  using Owner::Owner;

  bool is_done() const { return detail::result_of<bool>(co_event_is_done, get()); }
  void synchronize() const { check(co_event_synchronize(get())); }
  double seconds_since(co_event start) const {
    return detail::result_of<double>(co_event_elapsed, start, get());
  }
};

class Stream : public Owner<co_stream, co_stream_free> {
public:
  using Owner::Owner;
  explicit Stream(co_backend backend) : Owner(detail::result_of<co_stream>(co_stream_new, backend)) {}

  // Borrows a CUstream or a cl_command_queue, which must outlive the result.
  static Stream from_raw(co_backend backend, void *raw) {
    return Stream(detail::result_of<co_stream>(co_stream_from_raw, backend, raw));
  }
  void *as_raw() const & { return detail::result_of<void *>(co_stream_as_raw, get()); }
  void *as_raw() const && = delete;
  Event record() const { return Event(detail::result_of<co_event>(co_event_record, get())); }
  void synchronize() const { check(co_stream_synchronize(get())); }
};

class Memory : public Owner<co_mem, co_free> {
public:
  using Owner::Owner;
  Memory(co_backend backend, size_t size, uint32_t flags = 0)
      : Owner(detail::result_of<co_mem>(co_alloc_with, backend, size, flags)) {}

  // New memory that holds a copy of a contiguous range.
  template <class Range> static Memory from(co_backend backend, const Range &source) {
    Memory memory(backend, detail::size_in_bytes(source));
    memory.sync_in(source);
    return memory;
  }

  co_mem_info info() const { return detail::result_of<co_mem_info>(co_mem_get_info, get()); }
  size_t size() const { return info().size; }
  void set_label(const std::string &label) const { check(co_mem_set_label(get(), label.c_str())); }
  Memory view(size_t offset, size_t bytes) const {
    return Memory(detail::result_of<co_mem>(co_mem_view, get(), offset, bytes));
  }

  template <class Range> void sync_in(const Range &source, size_t offset = 0) const {
    check(co_sync_in(get(), offset, std::data(source), detail::size_in_bytes(source)));
  }
  template <class Range> void sync_in_async(const Range &source, co_stream stream, size_t offset = 0) const {
    check(co_sync_in_async(get(), offset, std::data(source), detail::size_in_bytes(source), stream));
  }
  template <class Range> void sync_out(Range &&destination, size_t offset = 0) const {
    check(co_sync_out(get(), offset, std::data(destination), detail::size_in_bytes(destination)));
  }
  template <class T> std::vector<T> to_vector() const {
    const size_t bytes = size();
    if (bytes % sizeof(T) != 0)
      throw Error(CO_ERR_INVALID_ARGUMENT, std::to_string(bytes) + " bytes are no whole number of " +
                                               std::to_string(sizeof(T)) + "-byte elements");
    std::vector<T> elements(bytes / sizeof(T));
    sync_out(elements);
    return elements;
  }

  // Copies all of source to this memory, from offset on.
  void copy_from(const Memory &source, co_stream stream = blocking, size_t offset = 0) const {
    check(co_copy(get(), offset, source, 0, source.size(), stream));
  }
  template <class T> void fill(const T &value, co_stream stream = blocking) const {
    static_assert(std::is_trivially_copyable_v<T>, "a fill pattern must be trivially copyable");
    check(co_fill(get(), 0, size(), &value, sizeof value, stream));
  }

  // Declared before its uses, or nvcc 13.0 does not take it for a template.
  template <class T> static constexpr co_access access_for = std::is_const_v<T> ? CO_READ : CO_READ_WRITE;

  // A const T asks for CO_READ, any other T for CO_READ_WRITE.
  template <class T> T *as_native(co_access access = access_for<T>) const & {
    return static_cast<T *>(detail::result_of<void *>(co_mem_as_native, get(), access));
  }
  template <class T> T *as_cuda(co_stream stream = blocking, co_access access = access_for<T>) const & {
    return static_cast<T *>(detail::result_of<void *>(co_mem_as_cuda, get(), access, stream));
  }
  void *as_opencl(co_stream stream = blocking, co_access access = CO_READ_WRITE) const & {
    return detail::result_of<void *>(co_mem_as_opencl, get(), access, stream);
  }
  // A pointer, and the ordering of its use, end with the handle: give a view or a loan a name first.
  template <class T> T *as_native(co_access = {}) const && = delete;
  template <class T> T *as_cuda(co_stream = {}, co_access = {}) const && = delete;
  void *as_opencl(co_stream = {}, co_access = {}) const && = delete;
};

// A tensor's elements on the host, as a contiguous range. The loan ends with the object.
template <class T> class Loan {
public:
  Loan(Memory lent, co_access access)
      : memory_(std::move(lent)), data_(memory_.as_native<T>(access)), size_(memory_.size() / sizeof(T)) {}

  T *data() const noexcept { return memory_ ? data_ : nullptr; }
  size_t size() const noexcept { return memory_ ? size_ : 0; }
  T *begin() const noexcept { return data(); }
  T *end() const noexcept { return data() + size(); }
  T &operator[](size_t index) const noexcept { return data_[index]; }
  // Ends the loan now, and throws if the write-back to imported memory fails.
  void reset() { memory_.reset(); }

private:
  Memory memory_;
  T *data_;
  size_t size_;
};

class Tensor : public Owner<co_tensor, co_tensor_free> {
public:
  using Owner::Owner;
  Tensor(co_dtype dtype, const std::vector<size_t> &extents)
      : Owner(detail::result_of<co_tensor>(co_tensor_new, dtype, extents.data(), extents.size())) {}

  template <class T> static Tensor zeros(const std::vector<size_t> &extents) {
    static_assert(dtype_of<T> != 0, "no tensor type holds this element");
    return Tensor(dtype_of<T>, extents);
  }

  co_tensor_info info() const { return detail::result_of<co_tensor_info>(co_tensor_get_info, get()); }
  std::vector<size_t> shape() const {
    const co_tensor_info described = info();
    return std::vector<size_t>(described.shape, described.shape + described.rank);
  }
  Tensor slice(size_t begin, size_t end) const {
    return Tensor(detail::result_of<co_tensor>(co_tensor_slice, get(), begin, end));
  }
  Tensor reshape(const std::vector<size_t> &extents) const {
    return Tensor(detail::result_of<co_tensor>(co_tensor_reshape, get(), extents.data(), extents.size()));
  }

  // The loan ends with the result.
  Memory acquire(co_backend backend, co_access access = CO_READ_WRITE) const {
    return Memory(detail::result_of<co_mem>(co_tensor_acquire, get(), backend, access));
  }
  // T must match the tensor's type, unless it is one that no tensor type names, such as a 16-bit float.
  template <class T> Loan<T> borrow(co_backend host, co_access access = Memory::access_for<T>) const {
    if (dtype_of<T> != 0 && dtype_of<T> != info().dtype)
      throw Error(CO_ERR_INVALID_ARGUMENT, "the element type of the loan is not the tensor's");
    return Loan<T>(acquire(host, access), access);
  }
  void prefetch(co_backend backend) const { check(co_tensor_prefetch(get(), backend)); }
  void evict(co_backend backend) const { check(co_tensor_evict(get(), backend)); }
  void advise(co_advice advice) const { check(co_tensor_advise(get(), advice)); }
};

class Program : public Owner<co_program, co_program_free> {
public:
  using Owner::Owner;
  Program(co_backend backend, co_language language, std::string_view code, const std::string &options = {})
      : Owner(detail::result_of<co_program>(co_program_new, backend, language, code.data(), code.size(),
                                            options.c_str())) {}
};

class Kernel : public Owner<co_kernel, co_kernel_free> {
public:
  using Owner::Owner;
  Kernel(co_program program, const std::string &name)
      : Owner(detail::result_of<co_kernel>(co_kernel_new, program, name.c_str())) {}
  Kernel(co_backend backend, co_native_fn function)
      : Owner(detail::result_of<co_kernel>(co_kernel_from_function, backend, function)) {}
};

// Grid(n), Grid(width, height) or Grid(width, height, depth), in work items. Any 0 makes it empty, whereas
// in a co_grid a 0 on a later axis means unused.
struct Grid : co_grid {
  Grid(size_t x) : co_grid{{x, 0, 0}, {}, {}} {}
  Grid(size_t x, size_t y) : co_grid{{y ? x : 0, y, 0}, {}, {}} {}
  Grid(size_t x, size_t y, size_t z) : co_grid{{y && z ? x : 0, y, z}, {}, {}} {}
  Grid with_local(size_t x, size_t y = 0, size_t z = 0) const {
    Grid grid = *this;
    grid.local[0] = x;
    grid.local[1] = y;
    grid.local[2] = z;
    return grid;
  }
};

namespace detail {

inline co_arg buffer_arg(co_mem mem, co_access access) { return co_arg{mem, {}, nullptr, 0, access, 0}; }
inline co_arg buffer_arg(co_tensor tensor, co_access access) {
  return co_arg{{}, tensor, nullptr, 0, access, 0};
}

template <class T> co_arg to_arg(const T &argument) {
  if constexpr (std::is_same_v<T, co_arg>) {
    return argument;
  } else if constexpr (std::is_convertible_v<const T &, co_mem> ||
                       std::is_convertible_v<const T &, co_tensor>) {
    return buffer_arg(argument, CO_READ_WRITE);
  } else {
    static_assert(std::is_trivially_copyable_v<T>, "a kernel takes memory, tensors and plain values");
    return co_arg{{}, {}, &argument, sizeof argument, CO_READ_WRITE, 0};
  }
}

} // namespace detail

// Kernel arguments. Memory and tensors that are passed bare are read and written.
template <class Buffer> co_arg reads(const Buffer &buffer) { return detail::buffer_arg(buffer, CO_READ); }
template <class Buffer> co_arg overwrites(const Buffer &buffer) {
  return detail::buffer_arg(buffer, CO_DISCARD);
}
inline co_arg local_memory(size_t size) { return co_arg{{}, {}, nullptr, size, CO_READ_WRITE, 0}; }

// Queues the kernel on stream. Throws if it would read a tensor or a number as another type.
template <class... Args>
void launch(co_stream stream, co_kernel kernel, const Grid &grid, const Args &...args) {
  const std::array<co_arg, sizeof...(Args)> list{detail::to_arg(args)...};
  static constexpr std::array<co_dtype, sizeof...(Args)> dtypes{dtype_of<Args>...};
  check(co_launch_typed(kernel, &grid, list.data(), dtypes.data(), list.size(), stream));
}

// Returns when the kernel has finished.
template <class... Args> void launch(co_kernel kernel, const Grid &grid, const Args &...args) {
  launch(blocking, kernel, grid, args...);
}

} // namespace coaster

#endif
