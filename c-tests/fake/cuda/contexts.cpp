// Contexts, and each thread's stack of them.
#include "driver.hpp"

namespace {
// Plain data, so that it outlives the thread's destructors.
thread_local struct {
  Handle entries[32];
  size_t depth;
} stack;
thread_local uint64_t device_waits = 0;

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

// It is inactive until it gets an id.
void add_context(Handle handle, int device) {
  auto context = std::make_shared<Context>();
  context->handle = handle;
  context->device = device;
  context->legacy_stream = new_stream(context, false);
  driver().contexts[handle] = context;
}

void activate(Handle handle) {
  auto context = find_context(handle);
  if (!context->id) context->id = driver().new_handle();
}

std::shared_ptr<Context> active_context(Handle handle) {
  auto context = find_context(handle);
  require(context->id != 0, CONTEXT_IS_DESTROYED);
  return context;
}

void destroy(std::shared_ptr<Context> context) {
  wait_for_device(*context);
  context->error = INVALID_CONTEXT; // for whatever was left in it
  for (auto &stream : context->streams) abandon_capture(*stream);
  context->streams.clear();
  context->per_thread_streams.clear();
  context->legacy_stream.reset();
  driver().contexts.erase(context->handle);
}

// Unlike cuCtxDestroy here, a reset takes the context's objects with it, so they count as no leak.
void reset_primary(int device) {
  Handle handle = driver().primary_contexts[device];
  if (!handle) return;
  auto context = find_context(handle);
  destroy(context);
  release_blocks_of(*context);
  std::erase_if(driver().streams, [&](auto &entry) { return entry.second->context == context; });
  std::erase_if(driver().events, [&](auto &entry) { return entry.second.context == context; });
  std::erase_if(driver().modules, [&](auto &entry) { return entry.second.context == context; });
  std::erase_if(driver().functions,
                [](auto &entry) { return !driver().modules.contains(entry.second.module); });
  for (auto &[other_handle, other] : driver().contexts) other->peers.erase(handle);
  add_context(handle, device);
}
} // namespace

void wait_for_device(const Context &context) {
  device_waits++;
  driver().counts.device_waits++;
  std::vector<Point> ends;
  for (auto &stream : context.streams) ends.push_back(stream->end());
  for (const Point &end : ends) wait_for(end);
}

uint64_t device_waits_of_this_thread() { return device_waits; }

std::shared_ptr<Context> current_context() { return active_context(top()); }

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
    if (!primary) add_context(primary = driver().new_handle(), device);
    activate(primary);
    driver().primary_retains[device]++;
    *context = primary;
  });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  DRIVER_CALL(Release, {
    require_device(device);
    demand(driver().primary_retains[device] > 0, INVALID_CONTEXT, "the context is not retained");
    if (--driver().primary_retains[device] == 0) reset_primary(device);
  });
}

Result cuDevicePrimaryCtxReset_v2(int device) {
  DRIVER_CALL(Query, {
    require_device(device);
    reset_primary(device);
  });
}
Result cuDevicePrimaryCtxReset(int device) { return cuDevicePrimaryCtxReset_v2(device); }

Result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  DRIVER_CALL(Query, {
    require_device(device);
    Handle primary = driver().primary_contexts[device];
    *flags = 0;
    *active = primary && find_context(primary)->id != 0;
  });
}

Result cuCtxGetId(Handle context, uint64_t *id) {
  DRIVER_CALL(Query, { *id = active_context(context ? context : top())->id; });
}

Result cuCtxCreate_v2(Handle *context, unsigned, int device) {
  DRIVER_CALL(Create, {
    require_device(device);
    add_context(*context = driver().new_handle(), device);
    activate(*context);
    push(*context);
  });
}

Result cuCtxDestroy_v2(Handle handle) {
  DRIVER_CALL(Release, {
    auto context = find_context(handle);
    demand(handle != driver().primary_contexts[context->device], INVALID_CONTEXT, "the context is primary");
    destroy(context);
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
    auto context = current_context();
    refuse_under_capture(*context);
    wait_for_device(*context);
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
