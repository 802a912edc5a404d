// Graphs, their executables, and the user objects that they keep alive.
#include "driver.hpp"

// Each reference is a shared pointer, which is only dropped under the driver's lock.
struct UserObject {
  void (*destroy)(void *);
  void *data;

  UserObject(void (*destroy)(void *), void *data) : destroy(destroy), data(data) {}
  ~UserObject() {
    driver().due_destructors++;
    std::thread([destroy = destroy, data = data] {
      forbid_calls_on_this_thread();
      destroy(data);
      std::lock_guard lock(driver().mutex);
      driver().due_destructors--;
      driver().unblocked.notify_all();
    }).detach();
  }
};

namespace {
constexpr unsigned NO_DESTRUCTOR_SYNC = 1, MOVE_REFERENCES = 1;

void release_references(Handle object, unsigned count) {
  auto &references = lookup(driver().user_objects, object);
  demand(count > 0 && count <= references.size(), INVALID_VALUE, "the caller lacks that many references");
  references.resize(references.size() - count);
  if (references.empty()) driver().user_objects.erase(object);
}

Graph &finished_graph(Handle graph) {
  for (auto &capture : driver().captures)
    demand(capture->graph != graph, ILLEGAL_STATE, "the graph is still being captured");
  return lookup(driver().graphs, graph);
}
} // namespace

extern "C" {
Result cuGraphGetNodes(Handle graph, Handle *nodes, size_t *count) {
  DRIVER_CALL(Query, {
    demand(!nodes, INVALID_VALUE, "the fake driver only counts nodes");
    *count = lookup(driver().graphs, graph).nodes.size();
  });
}

Result cuGraphDestroy(Handle graph) {
  DRIVER_CALL(Query, {
    finished_graph(graph);
    driver().graphs.erase(graph);
  });
}

Result cuGraphInstantiateWithFlags(Handle *executable, Handle graph, unsigned long long) {
  DRIVER_CALL(Query, {
    healthy_context();
    Graph copy = finished_graph(graph);
    *executable = driver().new_handle();
    driver().executables.emplace(*executable, std::move(copy));
  });
}

Result cuGraphExecDestroy(Handle executable) {
  DRIVER_CALL(Query, {
    lookup(driver().executables, executable);
    driver().executables.erase(executable);
  });
}

Result cuGraphLaunch(Handle executable, Handle stream_handle) {
  DRIVER_CALL(Query, {
    Graph &graph = lookup(driver().executables, executable);
    auto stream = find_stream(stream_handle);
    for (const Operation &node : graph.nodes) enqueue(*stream, node);
    enqueue_work(*stream, {[kept_until_now = graph.user_objects] {}});
  });
}

Result cuUserObjectCreate(Handle *object, void *data, void (*destroy)(void *), unsigned count,
                          unsigned flags) {
  DRIVER_CALL(Create, {
    demand(destroy && count > 0 && flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE, "an argument is invalid");
    *object = driver().new_handle();
    driver().user_objects[*object].assign(count, std::make_shared<UserObject>(destroy, data));
  });
}

Result cuUserObjectRelease(Handle object, unsigned count) {
  DRIVER_CALL(Release, { release_references(object, count); });
}

Result cuGraphRetainUserObject(Handle graph, Handle object, unsigned count, unsigned flags) {
  DRIVER_CALL(Create, {
    demand(count > 0 && flags <= MOVE_REFERENCES, INVALID_VALUE, "the count is 0, or a flag is unknown");
    lookup(driver().graphs, graph).user_objects.push_back(lookup(driver().user_objects, object).front());
    if (flags == MOVE_REFERENCES) release_references(object, count);
  });
}
}
