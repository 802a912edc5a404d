// The state of the fake CUDA driver. One lock guards all of it.
#pragma once
#include "../fake_cuda.h"
#include "../fault_plan.hpp"
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

using Handle = uint64_t; // never reused, so a destroyed object is always recognised
using Address = uint64_t;

enum Result : int {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  DEINITIALIZED = 4,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  PEER_ACCESS_UNSUPPORTED = 217,
  INVALID_PTX = 218,
  JIT_COMPILATION_DISABLED = 223,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  PEER_ACCESS_ALREADY_ENABLED = 704,
  CONTEXT_IS_DESTROYED = 709,
  HOST_MEMORY_ALREADY_REGISTERED = 712,
  HOST_MEMORY_NOT_REGISTERED = 713,
  STREAM_CAPTURE_UNSUPPORTED = 900,
  STREAM_CAPTURE_INVALIDATED = 901,
  STREAM_CAPTURE_MERGE = 902,
  STREAM_CAPTURE_UNMATCHED = 903,
  STREAM_CAPTURE_UNJOINED = 904,
  STREAM_CAPTURE_ISOLATION = 905,
  STREAM_CAPTURE_IMPLICIT = 906,
  CAPTURED_EVENT = 907,
  STREAM_CAPTURE_WRONG_THREAD = 908,
  UNKNOWN = 999
};

enum CaptureMode { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };

constexpr Handle LEGACY_STREAM = 1, PER_THREAD_STREAM = 2;
constexpr int DEVICE_COUNT = 2;
constexpr unsigned MAX_BLOCK_THREADS = 1024;
constexpr unsigned MAX_BLOCK[3] = {1024, 1024, 64};
constexpr unsigned MAX_GRID[3] = {2147483647, 65535, 65535};
constexpr int DEFAULT_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 227 << 10;
constexpr int MULTIPROCESSORS = 8, THREADS_PER_MULTIPROCESSOR = 2048;
constexpr size_t MAX_PITCH = 2147483647;

struct Stream;
struct Context {
  Handle handle = 0;
  uint64_t id = 0; // 0 from a reset until the next retain
  int device = 0;
  Result error = SUCCESS; // lasting
  std::set<Handle> peers;
  std::vector<std::shared_ptr<Stream>> streams; // destroyed ones stay until their work has run
  std::shared_ptr<Stream> legacy_stream;
  std::map<std::thread::id, std::shared_ptr<Stream>> per_thread_streams;
};

// What work needs until it has run: memory, or a module's code.
struct Resource {
  bool released = false;
};
using Resources = std::vector<std::shared_ptr<Resource>>; // null stands for pageable memory

// A device allocation or a pinned host range.
struct Block : Resource {
  Address address;
  size_t size;
  std::shared_ptr<Context> context;
  char *bytes;
  bool on_device, owns_bytes;
  ~Block();
};

// Bytes as the host reaches them.
struct Span {
  char *bytes = nullptr;
  std::shared_ptr<Block> block; // null for pageable memory
};

// The moment when a stream has run its first `position` operations.
struct Point {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
};

struct Operation {
  std::vector<Point> after;
  std::function<bool()> try_run; // false: it cannot finish yet
  Resources uses{};
  const void *caller = nullptr; // the code that queued it
};

struct Work {
  std::function<void()> run;
  Resources uses{};
};

struct UserObject;
using UserReferences = std::vector<std::shared_ptr<UserObject>>;

// Also an executable. A replay runs the nodes in the order of their capture.
struct Graph {
  std::vector<Operation> nodes;
  UserReferences user_objects;
};

struct Capture {
  int mode;
  std::thread::id thread;
  Handle graph;
  std::vector<std::shared_ptr<Stream>> streams; // the first began it; none once it has ended
  bool invalidated = false;
};

struct Stream : std::enable_shared_from_this<Stream> {
  std::shared_ptr<Context> context;
  bool joins_legacy = false, destroyed = false;
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes_behind; // of the graph that it captures
  std::deque<Operation> queue;
  uint64_t finished = 0, releases = 0;
  int polls = 0;
  Point end() { return {shared_from_this(), finished + queue.size()}; }
};

struct Event {
  std::shared_ptr<Context> context;
  bool timed;
  Point point{};
  std::shared_ptr<std::chrono::steady_clock::time_point> time{};
  int polls = 0;
  std::shared_ptr<Capture> capture{}; // in which it was last recorded
  std::set<size_t> nodes_behind{};
};

struct KernelDefinition {
  std::vector<size_t> parameter_sizes;
  fake_cuda_body body;
};

struct Function {
  Handle module;
  std::string name;
  KernelDefinition definition;
  int max_shared_bytes = DEFAULT_SHARED_BYTES;
  bool has_launched = false;
};

struct Module {
  std::shared_ptr<Context> context;
  std::string text;
  std::map<std::string, Handle> functions{};
  std::shared_ptr<Resource> code = std::make_shared<Resource>();
};

uint64_t initial_memory_bytes();

struct Driver {
  std::mutex mutex;
  std::condition_variable_any unblocked;
  bool initialized = false, deinitialized = false;
  bool peers_possible = true, fault_next_launch = false;
  uint64_t memory_bytes = initial_memory_bytes(), used_bytes[DEVICE_COUNT] = {};
  Handle last_handle = 0x1000, primary_contexts[DEVICE_COUNT] = {};
  std::map<Handle, std::shared_ptr<Context>> contexts;
  std::map<Handle, std::shared_ptr<Stream>> streams;
  std::map<Handle, Event> events;
  std::map<Handle, Module> modules;
  std::map<Handle, Function> functions;
  std::map<Handle, Graph> graphs, executables;
  std::map<Handle, UserReferences> user_objects; // the references that no graph has
  std::vector<std::shared_ptr<Capture>> captures;
  uint64_t due_destructors = 0, primary_retains[DEVICE_COUNT] = {};
  std::map<Address, std::shared_ptr<Block>> blocks;
  std::map<std::string, KernelDefinition> definitions;
  FaultPlan faults;
  fake_cuda_counts counts{}; // only the running totals; controls.cpp derives the rest
  uint64_t violations = 0;
  Handle new_handle() { return last_handle += 16; }
};
Driver &driver();

// calls.cpp. A body reports an error by throwing a Result.
Result call(const char *name, CallKind kind, const void *caller, const std::function<void()> &body);
#define DRIVER_CALL(kind, ...)                                                                               \
  return call(__func__, CallKind::kind, __builtin_return_address(0), [&] __VA_ARGS__)
const void *current_caller();
void forbid_calls_on_this_thread();
bool call_is_doomed(); // an injected failure will be this wait's result
void note_violation(const std::string &what);
// For refusals that a correct caller may meet.
inline void require(bool condition, Result otherwise) {
  if (!condition) throw otherwise;
}
// For rules that only a faulty caller breaks.
inline void demand(bool condition, Result otherwise, const char *violation) {
  if (!condition) note_violation(violation);
  require(condition, otherwise);
}
template <class Object> Object &lookup(std::map<Handle, Object> &objects, Handle handle) {
  auto found = objects.find(handle);
  demand(found != objects.end(), INVALID_HANDLE, "the object is destroyed, or never existed");
  return found->second;
}

// contexts.cpp
std::shared_ptr<Context> current_context();
std::shared_ptr<Context> healthy_context(); // the current one, unless it has a lasting error
void require_healthy(const Context &context);
void require_device(int device);
void wait_for_device(const Context &context); // for all of its work that is queued by now
uint64_t device_waits_of_this_thread();

// capture.cpp. Each refusal invalidates the captures that the call conflicts with.
void refuse_unsafe_call(); // by the thread's mode
void refuse_under_capture(const Stream &stream);
void refuse_under_capture(const Context &context);
void refuse_captured(const Event &event);
void capture_operation(Stream &stream, Operation operation);
void capture_wait(const std::shared_ptr<Stream> &stream, const Event &event); // either is in a capture
void abandon_capture(Stream &stream);

// memory.cpp
Span device_span(Address address, size_t size); // pinned memory serves too
Span host_span(const void *pointer, size_t size);
Span reachable_span(const Context &context, Address address, size_t size); // for kernels and memsets
void release_blocks_of(const Context &context);
void require_working_memory(const Context &context, size_t extra_bytes = 0); // for the driver's own use

// schedule.cpp
std::shared_ptr<Stream> new_stream(const std::shared_ptr<Context> &context, bool joins_legacy);
void enqueue(Stream &stream, Operation operation);
void enqueue_work(Stream &stream, Work work);
bool is_reached(const Point &point);
bool try_reach(const Point &point);
void wait_for(const Point &point);
void run_unblocked_work();

// streams.cpp
std::shared_ptr<Stream> find_stream(Handle handle);

// builtin_kernels.cpp. The count is 0 unless the name is one of the library's own entries.
Work builtin_work(const std::string &name, const std::shared_ptr<Context> &context, unsigned blocks,
                  void **parameters);
size_t builtin_parameter_count(const std::string &name);
