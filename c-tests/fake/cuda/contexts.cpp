// Contexts, and each thread's stack of them.
#include "driver.hpp"

namespace {
// Plain data, so that it outlives the thread's destructors.
thread_local struct {
  Handle entries[32];
  size_t depth;
} stack;

Handle top() { return stack.depth ? stack.entries[stack.depth - 1] : 0; }

std::shared_ptr<Context> find_context(Handle handle) {
  auto found = driver().contexts.find(handle);
  demand(found != driver().contexts.end(), INVALID_CONTEXT,
         handle ? "no such context" : "no current context");
  return found->second;
}

void push(Handle context) {
  find_context(context);
  demand(stack.depth < std::size(stack.entries), INVALID_VALUE, "contexts are pushed and never popped");
  stack.entries[stack.depth++] = context;
}

Handle new_context(int device) {
  auto context = std::make_shared<Context>();
  context->handle = driver().new_handle();
  context->device = device;
  context->legacy_stream = new_stream(context, false);
  driver().contexts[context->handle] = context;
  return context->handle;
}

void synchronize(const Context &context) {
  for (auto streams = context.streams; auto &stream : streams) wait_for(stream->end());
}
} // namespace

std::shared_ptr<Context> current_context() { return find_context(top()); }

void require_healthy(const Context &context) { require(context.error == SUCCESS, context.error); }

std::shared_ptr<Context> healthy_context() {
  auto context = current_context();
  require_healthy(*context);
  return context;
}

extern "C" {
Result cuDevicePrimaryCtxRetain(Handle *context, int device) {
  DRIVER_CALL(Create, {
    require_device(device);
    Handle &primary = driver().primary_contexts[device];
    if (!primary) primary = new_context(device);
    *context = primary;
  });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  DRIVER_CALL(Release, {
    require_device(device);
    demand(driver().primary_contexts[device], INVALID_CONTEXT, "the context was never retained");
  });
}

Result cuCtxCreate_v2(Handle *context, unsigned, int device) {
  DRIVER_CALL(Create, {
    require_device(device);
    *context = new_context(device);
    push(*context);
  });
}

Result cuCtxDestroy_v2(Handle handle) {
  DRIVER_CALL(Release, {
    auto context = find_context(handle);
    demand(handle != driver().primary_contexts[context->device], INVALID_CONTEXT, "the context is primary");
    synchronize(*context);
    context->error = INVALID_CONTEXT; // for whatever was left in it
    context->streams.clear();
    context->per_thread_streams.clear();
    context->legacy_stream.reset();
    driver().contexts.erase(handle);
    if (top() == handle) stack.depth--;
  });
}

Result cuCtxGetCurrent(Handle *context) {
  DRIVER_CALL(Query, { *context = top(); });
}
Result cuCtxPushCurrent_v2(Handle context) {
  DRIVER_CALL(Query, { push(context); });
}
Result cuCtxGetDevice(int *device) {
  DRIVER_CALL(Query, { *device = current_context()->device; });
}
Result cuCtxSynchronize() {
  DRIVER_CALL(Wait, {
    synchronize(*current_context());
    healthy_context();
  });
}

Result cuCtxPopCurrent_v2(Handle *context) {
  DRIVER_CALL(Query, {
    demand(stack.depth > 0, INVALID_CONTEXT, "no current context");
    if (context) *context = top();
    stack.depth--;
  });
}

Result cuCtxSetCurrent(Handle context) {
  DRIVER_CALL(Query, {
    if (stack.depth) stack.depth--;
    if (context) push(context);
  });
}

Result cuCtxEnablePeerAccess(Handle peer, unsigned flags) {
  DRIVER_CALL(Create, {
    auto context = healthy_context();
    demand(flags == 0, INVALID_VALUE, "flags must be 0");
    require(driver().peers_possible && find_context(peer)->device != context->device,
            PEER_ACCESS_UNSUPPORTED);
    require(context->peers.insert(peer).second, PEER_ACCESS_ALREADY_ENABLED);
  });
}
}
