// Streams and events.
#include "driver.hpp"

namespace {
constexpr unsigned STREAM_NON_BLOCKING = 1, EVENT_DISABLE_TIMING = 2, EVENT_FLAGS = 7;
constexpr int POLLS_BEFORE_PROGRESS = 2;
constexpr size_t STREAMS_PER_PAGE = 4, EVENTS_PER_PAGE = 256;

void poll(const Point &point, int &polls, const Context &context) {
  if (!is_reached(point) && (++polls > POLLS_BEFORE_PROGRESS || call_is_doomed()) && try_reach(point))
    polls = 0;
  require_healthy(context);
  require(is_reached(point), NOT_READY);
}

// Waiting for the legacy stream also waits for the streams that it is ordered with.
Point completion(Stream &stream) {
  refuse_under_capture(stream);
  refuse_unsafe_call();
  bool joins_work = false;
  if (&stream == stream.context->legacy_stream.get())
    for (auto &other : stream.context->streams) joins_work |= other->joins_legacy && !other->queue.empty();
  if (joins_work) enqueue_work(stream, {[] {}});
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
    if ((driver().streams.size() + 1) % STREAMS_PER_PAGE == 0) require_working_memory(*healthy_context());
    auto created = new_stream(healthy_context(), flags != STREAM_NON_BLOCKING);
    driver().streams[ *stream = driver().new_handle()] = created;
  });
}

Result cuStreamDestroy_v2(Handle stream) {
  DRIVER_CALL(Release, {
    current_context();
    auto destroyed = lookup(driver().streams, stream);
    destroyed->destroyed = true;
    abandon_capture(*destroyed);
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

Result cuStreamWaitEvent(Handle stream_handle, Handle event_handle, unsigned flags) {
  DRIVER_CALL(Queue, {
    demand(flags == 0, INVALID_VALUE, "the fake driver takes no flags");
    auto stream = find_stream(stream_handle);
    Event &event = lookup(driver().events, event_handle);
    if (stream->capture || event.capture) return capture_wait(stream, event);
    enqueue(*stream, {{event.point}, [] { return true; }});
  });
}

Result cuStreamGetCtx(Handle stream, Handle *context) {
  DRIVER_CALL(Query, {
    *context = (stream > PER_THREAD_STREAM ? lookup(driver().streams, stream) : find_stream(stream))
                   ->context->handle;
  });
}

Result cuLaunchHostFunc(Handle stream, void (*function)(void *), void *data) {
  DRIVER_CALL(Queue, {
    // Each replay of a graph copies this, and so makes a call of its own.
    auto try_run = [=, host_call = std::shared_ptr<HostCall>()]() mutable {
      if (!host_call) {
        host_call = std::make_shared<HostCall>();
        host_call->function = [=] { function(data); };
      }
      return host_call->try_run();
    };
    enqueue(*find_stream(stream), {{}, try_run});
  });
}

Result cuEventCreate(Handle *event, unsigned flags) {
  DRIVER_CALL(Create, {
    demand(flags <= EVENT_FLAGS, INVALID_VALUE, "unknown flags");
    if ((driver().events.size() + 1) % EVENTS_PER_PAGE == 0) require_working_memory(*healthy_context());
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
    require(!stream->capture || !stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
    event.capture = stream->capture;
    event.nodes_behind = stream->nodes_behind;
    if (event.capture) return;
    auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    enqueue_work(*stream, {[time] { *time = std::chrono::steady_clock::now(); }});
    event.point = stream->end();
    event.time = time;
    event.polls = 0;
  });
}

Result cuEventQuery(Handle handle) {
  DRIVER_CALL(Wait, {
    Event &event = lookup(driver().events, handle);
    refuse_captured(event);
    refuse_unsafe_call();
    poll(event.point, event.polls, *event.context);
  });
}

Result cuEventSynchronize(Handle handle) {
  DRIVER_CALL(Wait, {
    current_context();
    Event event = lookup(driver().events, handle);
    refuse_captured(event);
    refuse_unsafe_call();
    wait_for(event.point);
    require_healthy(*event.context);
  });
}

Result cuEventElapsedTime(float *milliseconds, Handle start_handle, Handle end_handle) {
  DRIVER_CALL(Query, {
    healthy_context();
    Event &start = lookup(driver().events, start_handle);
    Event &end = lookup(driver().events, end_handle);
    refuse_captured(start);
    refuse_captured(end);
    demand(start.timed && end.timed && start.time && end.time, INVALID_HANDLE, "an event has no time");
    require(start.context == end.context, INVALID_HANDLE);
    require(is_reached(start.point) && is_reached(end.point), NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  });
}
}
