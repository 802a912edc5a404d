// Stream capture, and the rules for what invalidates one.
#include "driver.hpp"
#include <algorithm>

namespace {
enum CaptureStatus { NONE, ACTIVE, INVALID };
thread_local int thread_mode = GLOBAL_MODE;

void invalidate_where(Result refusal, const std::function<bool(const Capture &)> &is_harmed) {
  bool harmed_any = false;
  for (auto &capture : driver().captures)
    if (is_harmed(*capture)) harmed_any = capture->invalidated = true;
  require(!harmed_any, refusal);
}

bool bars_legacy_stream(const Capture &capture, const Stream &stream) {
  return &stream == stream.context->legacy_stream.get() &&
         std::ranges::any_of(capture.streams, [&](auto &member) {
           return member->joins_legacy && member->context == stream.context;
         });
}

void join(const std::shared_ptr<Stream> &stream, const std::shared_ptr<Capture> &capture) {
  stream->capture = capture;
  capture->streams.push_back(stream);
}

CaptureStatus status_of(const Stream &stream) {
  for (auto &capture : driver().captures)
    require(!bars_legacy_stream(*capture, stream), STREAM_CAPTURE_IMPLICIT);
  return !stream.capture ? NONE : stream.capture->invalidated ? INVALID : ACTIVE;
}

// A stream of its own needs no current context for these questions.
std::shared_ptr<Stream> asked_stream(Handle handle) {
  return handle > PER_THREAD_STREAM ? lookup(driver().streams, handle) : find_stream(handle);
}

Result verdict_on(const Capture &capture) {
  if (capture.mode != RELAXED_MODE && capture.thread != std::this_thread::get_id())
    return STREAM_CAPTURE_WRONG_THREAD;
  if (capture.invalidated) return STREAM_CAPTURE_INVALIDATED;
  size_t nodes = driver().graphs.at(capture.graph).nodes.size();
  return capture.streams.front()->nodes_behind.size() == nodes ? SUCCESS : STREAM_CAPTURE_UNJOINED;
}

void end(std::shared_ptr<Capture> capture) {
  for (auto &stream : std::exchange(capture->streams, {})) {
    stream->capture.reset();
    stream->nodes_behind.clear();
  }
  std::erase(driver().captures, capture);
}
} // namespace

void refuse_unsafe_call() {
  if (thread_mode == RELAXED_MODE) return;
  invalidate_where(STREAM_CAPTURE_UNSUPPORTED, [](const Capture &capture) {
    if (capture.thread == std::this_thread::get_id()) return capture.mode != RELAXED_MODE;
    return capture.mode == GLOBAL_MODE && thread_mode == GLOBAL_MODE;
  });
}

void refuse_under_capture(const Stream &stream) {
  invalidate_where(STREAM_CAPTURE_UNSUPPORTED,
                   [&](const Capture &capture) { return &capture == stream.capture.get(); });
  invalidate_where(STREAM_CAPTURE_IMPLICIT,
                   [&](const Capture &capture) { return bars_legacy_stream(capture, stream); });
}

void refuse_under_capture(const Context &context) {
  invalidate_where(STREAM_CAPTURE_UNSUPPORTED, [&](const Capture &capture) {
    return capture.streams.front()->context.get() == &context;
  });
}

void refuse_captured(const Event &event) {
  invalidate_where(CAPTURED_EVENT, [&](const Capture &capture) { return &capture == event.capture.get(); });
  require(!event.capture, INVALID_VALUE);
}

void capture_operation(Stream &stream, Operation operation) {
  require(!stream.capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  auto &nodes = driver().graphs.at(stream.capture->graph).nodes;
  stream.nodes_behind.insert(nodes.size());
  nodes.push_back(std::move(operation));
}

void capture_wait(const std::shared_ptr<Stream> &stream, const Event &event) {
  if (!event.capture) {
    stream->capture->invalidated = true;
    throw STREAM_CAPTURE_ISOLATION;
  }
  require(!event.capture->streams.empty(), INVALID_VALUE); // its capture has ended
  require(!event.capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  if (stream == stream->context->legacy_stream) {
    event.capture->invalidated = true;
    throw STREAM_CAPTURE_IMPLICIT;
  }
  if (!stream->capture) join(stream, event.capture);
  if (stream->capture != event.capture) {
    stream->capture->invalidated = event.capture->invalidated = true;
    throw STREAM_CAPTURE_MERGE;
  }
  stream->nodes_behind.insert(event.nodes_behind.begin(), event.nodes_behind.end());
}

void abandon_capture(Stream &stream) {
  if (!stream.capture) return;
  driver().graphs.erase(stream.capture->graph);
  end(stream.capture);
}

extern "C" {
Result cuThreadExchangeStreamCaptureMode(int *mode) {
  DRIVER_CALL(Query, {
    demand(*mode >= GLOBAL_MODE && *mode <= RELAXED_MODE, INVALID_VALUE, "unknown mode");
    std::swap(*mode, thread_mode);
  });
}

Result cuStreamBeginCapture_v2(Handle handle, int mode) {
  DRIVER_CALL(Query, {
    demand(mode >= GLOBAL_MODE && mode <= RELAXED_MODE, INVALID_VALUE, "unknown mode");
    require(handle > LEGACY_STREAM, STREAM_CAPTURE_UNSUPPORTED);
    auto stream = find_stream(handle);
    require(!stream->capture, ILLEGAL_STATE);
    auto capture = std::make_shared<Capture>();
    capture->mode = mode;
    capture->thread = std::this_thread::get_id();
    capture->graph = driver().new_handle();
    driver().graphs.emplace(capture->graph, Graph{});
    driver().captures.push_back(capture);
    join(stream, capture);
  });
}

Result cuStreamEndCapture(Handle handle, Handle *graph) {
  DRIVER_CALL(Query, {
    *graph = 0;
    auto stream = find_stream(handle);
    auto capture = stream->capture;
    require(capture != nullptr, ILLEGAL_STATE);
    if (stream != capture->streams.front()) {
      capture->invalidated = true;
      throw STREAM_CAPTURE_UNMATCHED;
    }
    if (Result verdict = verdict_on(*capture)) {
      abandon_capture(*stream);
      throw verdict;
    }
    *graph = capture->graph;
    end(capture);
  });
}

Result cuStreamIsCapturing(Handle stream, int *status) {
  DRIVER_CALL(Query, { *status = status_of(*asked_stream(stream)); });
}

Result cuStreamGetCaptureInfo_v2(Handle handle, int *status, uint64_t *id, Handle *graph, void *dependencies,
                                 size_t *dependency_count) {
  DRIVER_CALL(Query, {
    demand(!dependencies && !dependency_count, INVALID_VALUE, "the fake driver lists no dependencies");
    auto stream = asked_stream(handle);
    *status = status_of(*stream);
    if (*status != ACTIVE) return;
    if (id) *id = stream->capture->graph;
    if (graph) *graph = stream->capture->graph;
  });
}
}
