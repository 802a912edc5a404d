/* Scenes are short programs that check their own results and stop at the first call that fails. Between them
 * they make every call that can reach a driver, so tests replay them under hostile conditions. */
#ifndef ROBUSTNESS_SCENE_H
#define ROBUSTNESS_SCENE_H
#include "harness.h"

#include <setjmp.h>

/* Settled bytes that no later call writes: a failure may hide them, but must never change them. */
typedef struct witness {
  co_mem mem;
  co_tensor tensor;
  const void *bytes;
  size_t size;
} witness;

typedef struct stage {
  void (*before_first_call)(struct stage *self); /* optional */
  void (*after_each_call)(struct stage *self);   /* optional */
  void *hook_data;

  const target *device;
  co_backend host;
  co_backend neighbour; /* on another device of the framework, if there is one */
  witness witnesses[8];
  size_t witness_count;
  const char *latest_call;
  co_status latest_status;
  jmp_buf stop;
} stage;

typedef struct scene {
  const char *name;
  void (*play)(stage *on);
  uint64_t memory_limit;
  bool has_kernels;
} scene;

extern const scene scenes[];
extern const size_t scene_count;

/* Plays on new backends, which last until the guarded scope ends. Returns the status that stopped it. */
co_status play(const scene *chosen, const target *t, stage *on);
/* Every scene must run to its end. `hooks` may be null. */
void play_all(const target *t, const stage *hooks);
/* Each witness is either right or unreadable. Returns how many are unreadable. */
size_t check_witnesses(stage *on);

/* For scenes, where the stage is `on`. */
#define TRY(...) after_call(on, #__VA_ARGS__, __VA_ARGS__)
void after_call(stage *on, const char *call, co_status status);
void add_witness(stage *on, witness settled);
#endif
