// What the task benchmark asks of the StarPU plugin, about one array of words.
#pragma once

#include <cstddef>
#include <cstdint>

class TaskRuntime {
public:
  virtual ~TaskRuntime() = default;
  // Its workers spin while they are awake, so they sleep during Coaster's turn.
  virtual void wake() = 0;
  virtual void sleep() = 0;

  virtual void acquire_and_release() = 0;
  virtual void queue_increment() = 0;
  virtual void finish() = 0;
};

using MakeTaskRuntime = TaskRuntime *(uint32_t *words, size_t count);
