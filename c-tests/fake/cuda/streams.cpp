// Streams and events.
#include "driver.hpp"

namespace {
constexpr Handle LEGACY_STREAM = 1, PER_THREAD_STREAM = 2, EMPTY_GRAPH = 0x6;
constexpr unsigned STREAM_NON_BLOCKING = 1, EVENT_DISABLE_TIMING = 2, EVENT_FLAGS = 7;
constexpr int POLLS_BEFORE_PROGRESS = 2;

void poll(const Point &point, int &polls, const Context &context) {
  if (!is_reached(point) && (++polls > POLLS_BEFORE_PROGRESS || call_is_doomed()) && try_reach(point))
    polls = 0;
  require_healthy(context);
  require(is_reached(point), NOT_READY);
}

// Waiting for the legacy stream also waits for the streams that it is ordered with.
Point completion(Stream &stream) {
  demand(!stream.capturing, STREAM_CAPTURE_UNSUPPORTED, "the stream is under capture");
  bool joins_work = false;
  if (&stream == stream.context->legacy_stream.get())
    for (auto &other : stream.context->streams) joins_work |= other->joins_legacy && !other->queue.empty();
  if (joins_work) enqueue_work(stream, [] {});
  return stream.end();
}

// Runs on a thread of its own, because it may block.
struct HostCall : std::enable_shared_from_this<HostCall> {
  std::function<void()> function;
  bool started = false, finished = false;

  bool try_run() {
    if (!std::exchange(started, true)) std::thread(&HostCall::run, shared_from_this()).detach();
    return finished;
  }
  void run() {
    function();
    std::lock_guard lock(driver().mutex);
    finished = true;
    driver().unblocked.notify_all();
  }
};
} // namespace

std::shared_ptr<Stream> find_stream(Handle handle) {
  auto context = current_context();
  if (handle == 0 || handle == LEGACY_STREAM) return context->legacy_stream;
  if (handle != PER_THREAD_STREAM) return lookup(driver().streams, handle);
  auto &stream = context->per_thread_streams[std::this_thread::get_id()];
  if (!stream) stream = new_stream(context, true);
  return stream;
}

extern "C" {
Result cuStreamCreate(Handle *stream, unsigned flags) {
  DRIVER_CALL(Create, {
    demand(flags <= STREAM_NON_BLOCKING, INVALID_VALUE, "unknown flags");
    auto created = new_stream(healthy_context(), flags != STREAM_NON_BLOCKING);
    driver().streams[ *stream = driver().new_handle()] = created;
  });
}

Result cuStreamDestroy_v2(Handle stream) {
  DRIVER_CALL(Release, {
    current_context();
    lookup(driver().streams, stream)->destroyed = true;
    driver().streams.erase(stream);
    healthy_context();
  });
}

Result cuStreamSynchronize(Handle handle) {
  DRIVER_CALL(Wait, {
    auto stream = find_stream(handle);
    wait_for(completion(*stream));
    require_healthy(*stream->context);
  });
}

Result cuStreamQuery(Handle handle) {
  DRIVER_CALL(Wait, {
    auto stream = find_stream(handle);
    poll(completion(*stream), stream->polls, *stream->context);
  });
}

Result cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  DRIVER_CALL(Queue, {
    demand(flags == 0, INVALID_VALUE, "flags must be 0 outside a capture");
    enqueue(*find_stream(stream), {{lookup(driver().events, event).point}, [] { return true; }});
  });
}

Result cuStreamGetCtx(Handle stream, Handle *context) {
  DRIVER_CALL(Query, {
    *context = (stream > PER_THREAD_STREAM ? lookup(driver().streams, stream) : find_stream(stream))
                   ->context->handle;
  });
}

Result cuStreamIsCapturing(Handle stream, int *status) {
  DRIVER_CALL(Query, { *status = find_stream(stream)->capturing; });
}

Result cuStreamBeginCapture_v2(Handle stream, int) {
  DRIVER_CALL(Query, {
    require(stream > LEGACY_STREAM, STREAM_CAPTURE_UNSUPPORTED);
    require(!std::exchange(find_stream(stream)->capturing, true), ILLEGAL_STATE);
  });
}

Result cuStreamEndCapture(Handle stream, Handle *graph) {
  DRIVER_CALL(Query, {
    require(std::exchange(find_stream(stream)->capturing, false), ILLEGAL_STATE);
    *graph = EMPTY_GRAPH;
  });
}

Result cuGraphDestroy(Handle graph) {
  DRIVER_CALL(Query, { require(graph == EMPTY_GRAPH, INVALID_VALUE); });
}

Result cuLaunchHostFunc(Handle stream, void (*function)(void *), void *data) {
  DRIVER_CALL(Queue, {
    auto host_call = std::make_shared<HostCall>();
    host_call->function = [=] { function(data); };
    enqueue(*find_stream(stream), {{}, [host_call] { return host_call->try_run(); }});
  });
}

Result cuEventCreate(Handle *event, unsigned flags) {
  DRIVER_CALL(Create, {
    demand(flags <= EVENT_FLAGS, INVALID_VALUE, "unknown flags");
    Event created({healthy_context(), !(flags & EVENT_DISABLE_TIMING)});
    driver().events.emplace(*event = driver().new_handle(), created);
  });
}

Result cuEventDestroy_v2(Handle event) {
  DRIVER_CALL(Release, {
    current_context();
    lookup(driver().events, event);
    driver().events.erase(event);
    healthy_context();
  });
}

Result cuEventRecord(Handle handle, Handle stream_handle) {
  DRIVER_CALL(Queue, {
    Event &event = lookup(driver().events, handle);
    auto stream = find_stream(stream_handle);
    demand(event.context == stream->context, INVALID_HANDLE, "the event and the stream are of two contexts");
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    enqueue_work(*stream, [time] { *time = std::chrono::steady_clock::now(); });
    event.point = stream->end();
    event.time = time;
    event.polls = 0;
  });
}

Result cuEventQuery(Handle handle) {
  DRIVER_CALL(Wait, {
    Event &event = lookup(driver().events, handle);
    poll(event.point, event.polls, *event.context);
  });
}

Result cuEventSynchronize(Handle handle) {
  DRIVER_CALL(Wait, {
    current_context();
    Event event = lookup(driver().events, handle);
    wait_for(event.point);
    require_healthy(*event.context);
  });
}

Result cuEventElapsedTime(float *milliseconds, Handle start_handle, Handle end_handle) {
  DRIVER_CALL(Query, {
    healthy_context();
    Event &start = lookup(driver().events, start_handle);
    Event &end = lookup(driver().events, end_handle);
    demand(start.timed && end.timed && start.time && end.time, INVALID_HANDLE, "an event has no time");
    require(start.context == end.context, INVALID_HANDLE);
    require(is_reached(start.point) && is_reached(end.point), NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  });
}
}
