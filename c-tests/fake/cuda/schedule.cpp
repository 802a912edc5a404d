// Runs queued work as late as CUDA's rules allow.
#include "driver.hpp"

namespace {
constexpr size_t QUEUE_DEPTH = 4096; // beyond it the oldest work runs, as a real queue is finite too

// The legacy stream and the streams made without CU_STREAM_NON_BLOCKING wait for each other.
void add_legacy_order(Stream &stream, Operation &operation) {
  Context &context = *stream.context;
  if (stream.joins_legacy && !context.legacy_stream->queue.empty())
    operation.after.push_back(context.legacy_stream->end());
  if (&stream != context.legacy_stream.get()) return;
  for (auto &other : context.streams)
    if (other->joins_legacy && !other->queue.empty()) operation.after.push_back(other->end());
}

bool has_its_resources(const Operation &operation) {
  for (auto &resource : operation.uses) {
    if (!resource || !resource->released) continue;
    note_violation("work runs after its memory was freed or its module unloaded");
    return false;
  }
  return true;
}
} // namespace

std::shared_ptr<Stream> new_stream(const std::shared_ptr<Context> &context, bool joins_legacy) {
  std::erase_if(context->streams, [](auto &old) { return old->destroyed && old->queue.empty(); });
  auto stream = std::make_shared<Stream>();
  stream->context = context;
  stream->joins_legacy = joins_legacy;
  context->streams.push_back(stream);
  return stream;
}

void enqueue(Stream &stream, Operation operation) {
  require_healthy(*stream.context);
  if (stream.capture) return capture_operation(stream, std::move(operation));
  refuse_under_capture(stream);
  operation.caller = current_caller();
  add_legacy_order(stream, operation);
  stream.queue.push_back(std::move(operation));
  if (stream.queue.size() > QUEUE_DEPTH) try_reach({stream.shared_from_this(), stream.finished + 1});
}

void enqueue_work(Stream &stream, Work work) {
  enqueue(stream, {{}, [run = std::move(work.run)] { return run(), true; }, std::move(work.uses)});
}

bool is_reached(const Point &point) { return !point.stream || point.stream->finished >= point.position; }

bool try_reach(const Point &point) {
  while (!is_reached(point)) {
    Stream &stream = *point.stream;
    Operation &next = stream.queue.front();
    for (const Point &earlier : next.after)
      if (!try_reach(earlier)) return false;
    try {
      if (stream.context->error == SUCCESS && has_its_resources(next) && !next.try_run()) return false;
    } catch (Result) {
      stream.context->error = ILLEGAL_ADDRESS;
      driver().unblocked.notify_all();
    }
    stream.queue.pop_front();
    stream.finished++;
  }
  return true;
}

void wait_for(const Point &point) {
  Point target = point; // the event that holds the original may go while the lock is released
  driver().unblocked.wait(driver().mutex, [&] { return try_reach(target); });
}

void run_unblocked_work() {
  for (auto &[handle, context] : driver().contexts)
    for (auto &stream : context->streams) try_reach(stream->end());
}
