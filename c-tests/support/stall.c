#include "stall.h"

#include "check.h"
#include "foreign.h"
#include "owned.h"

#include <fake_cuda.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

enum { DELAY_MILLISECONDS = 10, FOREIGN_DELAY_MILLISECONDS = 3, STALL_LIMIT_MILLISECONDS = 4000 };

struct stall {
  sem_t end_requested, gate;
  long milliseconds;
  atomic_bool expired;
  pthread_t timer;
  cl_event opencl_gate;
  void *fake_stream;
  co_event passed;
  const target *t;
  void *cuda_passed;
};

static void wait_at_gate(void *argument) {
  while (sem_wait(&((stall *)argument)->gate) != 0) continue;
}

static void gate_kernel(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  wait_at_gate(*(stall **)args[0]);
}

static void *open_gate_in_time(void *argument) {
  stall *self = argument;
  struct timespec deadline;
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  deadline.tv_nsec += self->milliseconds * 1000000;
  deadline.tv_sec += deadline.tv_nsec / 1000000000;
  deadline.tv_nsec %= 1000000000;
  self->expired = sem_clockwait(&self->end_requested, CLOCK_MONOTONIC, &deadline) != 0;
  if (self->opencl_gate) CL(clSetUserEventStatus)(self->opencl_gate, CL_COMPLETE);
  if (self->fake_stream) fake_cuda_find()->release(self->fake_stream);
  sem_post(&self->gate);
  return NULL;
}

static void finish_stall(void *argument) {
  stall *self = argument;
  end_stall(self);
  pthread_join(self->timer, NULL);
  if (self->passed.id) OK(co_event_synchronize(self->passed));
  OK(co_event_free(self->passed));
  if (self->opencl_gate) CL(clReleaseEvent)(self->opencl_gate);
  if (!self->cuda_passed) return;
  CUDA_OK(self->t, CU(cuEventSynchronize)(self->cuda_passed));
  CUDA_OK(self->t, CU(cuEventDestroy_v2)(self->cuda_passed));
}

static void close_opencl_gate(stall *self, void *queue) {
  self->opencl_gate = CL(clCreateUserEvent)(raw_context(self->t), NULL);
  CHECK_EQ(CL(clEnqueueBarrierWithWaitList)(queue, 1, &self->opencl_gate, NULL), CL_SUCCESS);
}

static void close_gate(stall *self, const target *t, co_stream stream) {
  if (t->info.framework == CO_NATIVE) {
    co_kernel kernel;
    OK(co_kernel_from_function(t->backend, gate_kernel, &kernel));
    OK(co_launch(own_kernel(kernel), &(co_grid){.global = {1}},
                 &(co_arg){.value = &self, .size = sizeof self}, 1, stream));
    OK(co_kernel_free(kernel));
  } else if (t->info.framework == CO_OPENCL) {
    close_opencl_gate(self, raw_stream(stream));
  } else if (fake_cuda_find()) {
    self->fake_stream = raw_stream(stream);
    fake_cuda_find()->stall(self->fake_stream);
  } else {
    CUDA_OK(t, CU(cuLaunchHostFunc)(raw_stream(stream), wait_at_gate, self));
  }
}

static stall *new_stall(const target *t, long milliseconds) {
  stall *self = new_bytes(sizeof *self, 0);
  self->t = t;
  self->milliseconds = milliseconds;
  sem_init(&self->end_requested, 0, 0);
  sem_init(&self->gate, 0, 0);
  return self;
}

static void start_timer(stall *self) {
  CHECK_EQ(pthread_create(&self->timer, NULL, open_gate_in_time, self), 0);
  defer(finish_stall, self);
}

static stall *stall_for(const target *t, co_stream stream, long milliseconds) {
  stall *self = new_stall(t, milliseconds);
  /* On a driver the gate is on another stream, and this one waits for it by writing the same word. The word
   * has a backend of its own, to stay out of the test's statistics and limit. */
  bool direct = t->info.framework == CO_NATIVE;
  const target *private = limited(t, 0);
  co_stream gated = direct ? stream : new_stream(private->backend);
  co_mem word = new_mem_holding(private->backend, "word", 4);
  close_gate(self, private, gated);
  start_timer(self);
  OK(co_event_record(gated, &self->passed));
  if (!direct) {
    OK(co_fill(word, 0, 4, "1", 1, gated));
    OK(co_fill(word, 0, 4, "2", 1, stream));
  }
  return self;
}

stall *begin_stall(const target *t, co_stream stream) {
  if (is_oclgrind(t)) SKIP("Oclgrind cannot hold a queue back");
  return stall_for(t, stream, STALL_LIMIT_MILLISECONDS);
}

bool end_stall(stall *held) {
  bool in_time = !held->expired;
  sem_post(&held->end_requested);
  return in_time;
}

void delay_stream(const target *t, co_stream stream) {
  if (!is_oclgrind(t)) stall_for(t, stream, DELAY_MILLISECONDS);
}

co_stream new_delayed_stream(const target *t) {
  co_stream stream = new_stream(t->backend);
  delay_stream(t, stream);
  return stream;
}

static stall *stall_foreign_for(const target *t, void *stream, long milliseconds) {
  stall *self = new_stall(t, milliseconds);
  if (t->info.framework == CO_OPENCL) {
    close_opencl_gate(self, stream);
  } else {
    CUDA_OK(t, CU(cuEventCreate)(&self->cuda_passed, 0));
    CUDA_OK(t, CU(cuLaunchHostFunc)(stream, wait_at_gate, self));
    CUDA_OK(t, CU(cuEventRecord)(self->cuda_passed, stream));
  }
  start_timer(self);
  return self;
}

stall *begin_foreign_stall(const target *t, void *stream) {
  if (is_oclgrind(t)) SKIP("Oclgrind cannot hold a queue back");
  return stall_foreign_for(t, stream, STALL_LIMIT_MILLISECONDS);
}

void delay_foreign_stream(const target *t, void *stream) {
  if (!is_oclgrind(t)) stall_foreign_for(t, stream, FOREIGN_DELAY_MILLISECONDS);
}
