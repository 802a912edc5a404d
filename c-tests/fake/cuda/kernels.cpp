// Modules and launches. No PTX is run: each entry stands for a C function.
#include "driver.hpp"
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

namespace {
constexpr int JIT_ERROR_LOG_BUFFER = 5, JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6;
constexpr int FUNCTION_MAX_THREADS = 0, FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8;

const char *syntax_error(const std::string &text) {
  if (text.find(".version") == text.npos) return "Missing .version directive at start of file";
  if (text.find(".target") == text.npos) return "Missing .target directive at start of file";
  if (std::ranges::count(text, '{') != std::ranges::count(text, '}')) return "Parsing error: unmatched brace";
  return nullptr;
}

void write_error_log(const char *error, unsigned count, const int *options, void **values) {
  auto value_of = [&](int option) { return std::find(options, options + count, option) - options; };
  size_t buffer = value_of(JIT_ERROR_LOG_BUFFER), capacity = value_of(JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
  if (buffer == count || capacity == count) return;
  auto *log = static_cast<char *>(values[buffer]);
  auto size = unsigned(reinterpret_cast<uintptr_t>(values[capacity]));
  std::snprintf(log, size, "ptxas application ptx input, line 1; error   : %s", error);
  values[capacity] = reinterpret_cast<void *>(strnlen(log, size));
}

bool has_entry(std::string text, const std::string &name) {
  std::ranges::replace(text, '(', ' ');
  std::istringstream words(text);
  for (std::string word; words >> word;)
    if (word == ".entry" && words >> word && word == name) return true;
  return false;
}

KernelDefinition definition_of(const std::string &name) {
  if (size_t count = builtin_parameter_count(name)) return {std::vector(count, sizeof(uint64_t)), nullptr};
  auto found = driver().definitions.find(name);
  demand(found != driver().definitions.end(), NOT_FOUND,
         "the test has not called define_kernel for the entry");
  return found->second;
}

size_t local_array_bytes(const std::string &text) {
  size_t bracket = text.find('[', text.find(".local .align"));
  return bracket == text.npos ? 0 : std::strtoull(&text[bracket + 1], nullptr, 10);
}

size_t parameter_size(size_t declared) { return declared == FAKE_CUDA_POINTER ? sizeof(Address) : declared; }

// Parameters are copied at the launch, as the caller may reuse them at once.
class Launch {
public:
  Launch(const KernelDefinition &kernel, const Context &context, std::array<size_t, 3> items,
         size_t shared_bytes, void **parameters)
      : body_(kernel.body), items_(items) {
    for (size_t size : kernel.parameter_sizes) {
      char *value = static_cast<char *>(*parameters++);
      if (size == FAKE_CUDA_POINTER)
        add_pointer(context, value);
      else
        add_value({value, value + size});
    }
    add_value(std::vector<char>(shared_bytes, 0x5b));
  }

  void run() const {
    const size_t origin[3] = {};
    body_(origin, items_.data(), arguments_.data());
  }

  Resources blocks() const {
    Resources blocks;
    for (const Span &span : spans_) blocks.push_back(span.block);
    return blocks;
  }

private:
  void add_value(std::vector<char> bytes) {
    arguments_.push_back(values_.emplace_back(std::move(bytes)).data());
  }
  void add_pointer(const Context &context, const char *value) {
    Address address;
    std::memcpy(&address, value, sizeof address);
    arguments_.push_back(spans_.emplace_back(address ? reachable_span(context, address, 0) : Span{}).bytes);
  }

  fake_cuda_body body_;
  std::array<size_t, 3> items_;
  std::deque<std::vector<char>> values_;
  std::vector<Span> spans_;
  std::vector<void *> arguments_;
};

using Extent = std::array<unsigned, 3>;

std::array<size_t, 3> count_items(Extent grid, Extent block) {
  std::array<size_t, 3> items;
  for (int axis = 0; axis < 3; axis++) {
    require(grid[axis] > 0 && grid[axis] <= MAX_GRID[axis], INVALID_VALUE);
    require(block[axis] > 0 && block[axis] <= MAX_BLOCK[axis], INVALID_VALUE);
    items[axis] = size_t(grid[axis]) * block[axis];
  }
  require(block[0] * block[1] * block[2] <= MAX_BLOCK_THREADS, INVALID_VALUE);
  return items;
}

void launch(Function &function, Extent grid, Extent block, unsigned shared_bytes, Stream &stream,
            void **parameters) {
  auto context = healthy_context();
  Module &module = lookup(driver().modules, function.module);
  demand(module.context == context && stream.context == context, INVALID_HANDLE,
         "the function or the stream is not of the current context");
  demand(parameters || function.definition.parameter_sizes.empty(), INVALID_VALUE, "the parameters are null");
  require(shared_bytes <= unsigned(function.max_shared_bytes), INVALID_VALUE);
  auto items = count_items(grid, block);
  if (!function.has_launched)
    require_working_memory(*context,
                           local_array_bytes(module.text) * MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR);
  function.has_launched = true;
  Work work;
  if (std::exchange(driver().fault_next_launch, false)) {
    work = {[] { throw ILLEGAL_ADDRESS; }};
  } else if (function.definition.body) {
    auto queued = std::make_shared<Launch>(function.definition, *context, items, shared_bytes, parameters);
    work = {[queued] { queued->run(); }, queued->blocks()};
  } else {
    work = builtin_work(function.name, context, grid[0], parameters);
  }
  work.uses.push_back(module.code);
  enqueue_work(stream, work);
  driver().counts.launches++;
}
} // namespace

extern "C" {
Result cuModuleLoadDataEx(Handle *module, const char *image, unsigned count, const int *options,
                          void **values) {
  DRIVER_CALL(Create, {
    auto context = healthy_context();
    refuse_unsafe_call();
    std::string text = image;
    require(!text.starts_with("\177ELF") && !text.starts_with("\x50\xed\x55\xba"), NO_BINARY_FOR_GPU);
    const char *no_jit = std::getenv("CUDA_DISABLE_PTX_JIT");
    require(!no_jit || std::strcmp(no_jit, "1") != 0, JIT_COMPILATION_DISABLED);
    const char *error = syntax_error(text);
    if (error) write_error_log(error, count, options, values);
    require(!error, INVALID_PTX);
    require_working_memory(*context);
    wait_for_device(*context);
    driver().modules.emplace(*module = driver().new_handle(), Module{context, text});
  });
}

Result cuModuleLoadData(Handle *module, const char *image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

Result cuModuleUnload(Handle handle) {
  DRIVER_CALL(Release, {
    refuse_unsafe_call();
    wait_for_device(*current_context());
    Module &module = lookup(driver().modules, handle);
    demand(module.context == current_context(), INVALID_CONTEXT, "the module is not of the current context");
    for (auto &entry : module.functions) driver().functions.erase(entry.second);
    module.code->released = true;
    driver().modules.erase(handle);
    healthy_context();
  });
}

Result cuModuleGetFunction(Handle *function, Handle module_handle, const char *name) {
  DRIVER_CALL(Create, {
    healthy_context();
    Module &module = lookup(driver().modules, module_handle);
    if (!module.functions.contains(name)) {
      require(has_entry(module.text, name), NOT_FOUND);
      Handle created = driver().new_handle();
      driver().functions.emplace(created, Function{module_handle, name, definition_of(name)});
      module.functions[name] = created;
    }
    *function = module.functions[name];
  });
}

Result cuFuncGetAttribute(int *value, int attribute, Handle handle) {
  DRIVER_CALL(Query, {
    current_context();
    Function &function = lookup(driver().functions, handle);
    *value = attribute == FUNCTION_MAX_THREADS                ? int(MAX_BLOCK_THREADS)
             : attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES ? function.max_shared_bytes
                                                              : 0;
  });
}

Result cuFuncSetAttribute(Handle function, int attribute, int value) {
  DRIVER_CALL(Query, {
    current_context();
    require(attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES && value >= 0 && value <= MAX_SHARED_BYTES,
            INVALID_VALUE);
    lookup(driver().functions, function).max_shared_bytes = value;
  });
}

Result cuFuncGetParamInfo(Handle function, size_t index, size_t *offset, size_t *size) {
  DRIVER_CALL(Query, {
    auto &declared = lookup(driver().functions, function).definition.parameter_sizes;
    require(index < declared.size(), INVALID_VALUE);
    size_t end = 0;
    for (size_t i = 0; i <= index; i++) {
      size_t bytes = parameter_size(declared[i]);
      size_t alignment = std::min<size_t>(bytes & -bytes, 8);
      *offset = (end + alignment - 1) / alignment * alignment;
      end = *offset + bytes;
    }
    if (size) *size = parameter_size(declared[index]);
  });
}

Result cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream,
                      void **parameters, void **extra) {
  DRIVER_CALL(Queue, {
    demand(!extra, INVALID_VALUE, "the fake driver takes parameters only as an array");
    launch(lookup(driver().functions, function), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
           shared_bytes, *find_stream(stream), parameters);
  });
}
}
