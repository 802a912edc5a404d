#include "scene.h"

#include "kernels.h"

void after_call(stage *on, const char *call, co_status status) {
  on->latest_call = call;
  on->latest_status = status;
  if (on->after_each_call) on->after_each_call(on);
  if (status != CO_OK) longjmp(on->stop, 1);
}

void add_witness(stage *on, witness settled) {
  CHECK(on->witness_count < COUNT(on->witnesses));
  on->witnesses[on->witness_count++] = settled;
}

static bool check_witness(const witness *each, co_backend host) {
  co_mem mem = each->mem;
  if (each->tensor.id) {
    if (co_tensor_acquire(each->tensor, host, CO_READ, &mem) != CO_OK) return false;
    own_mem(mem);
  }
  void *found = new_bytes(each->size, 0xee);
  if (co_sync_out(mem, 0, found, each->size) != CO_OK) return false;
  CHECK_BYTES(found, each->bytes, each->size);
  return true;
}

size_t check_witnesses(stage *on) {
  size_t unreadable = 0;
  for (size_t i = 0; i < on->witness_count; i++) unreadable += !check_witness(&on->witnesses[i], on->host);
  return unreadable;
}

static co_backend new_neighbour(const target *t) {
  co_device devices[MAX_TARGETS], other = t->device;
  size_t count;
  OK(co_devices(t->info.framework, devices, MAX_TARGETS, &count));
  for (size_t i = 0; i < MIN(count, MAX_TARGETS); i++)
    if (devices[i].id != t->device.id) other = devices[i];
  return new_backend(
      (co_backend_config){.framework = t->info.framework, .devices = &other, .device_count = 1});
}

co_status play(const scene *chosen, const target *t, stage *on) {
  on->device = limited(t, chosen->memory_limit);
  on->host = new_backend((co_backend_config){.framework = CO_NATIVE});
  on->neighbour = new_neighbour(t);
  /* This gives the kernels their bodies in the fake driver. */
  if (chosen->has_kernels && t->info.framework == CO_CUDA) new_kernels(on->device);
  if (on->before_first_call) on->before_first_call(on);
  if (setjmp(on->stop) == 0) chosen->play(on);
  return on->latest_status;
}

typedef struct rehearsal {
  const scene *chosen;
  const target *t;
  stage on;
} rehearsal;

static void play_to_the_end(void *argument) {
  rehearsal *self = argument;
  co_status status = play(self->chosen, self->t, &self->on);
  if (status != CO_OK)
    FAIL("in %s, %s gave %s", self->chosen->name, self->on.latest_call, co_status_name(status));
  CHECK_EQ(check_witnesses(&self->on), 0);
}

void play_all(const target *t, const stage *hooks) {
  for (size_t i = 0; i < scene_count; i++)
    run_scoped(play_to_the_end, &(rehearsal){&scenes[i], t, hooks ? *hooks : (stage){0}});
}
