#include "machine.h"

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
  run_input(input, size);
  return 0;
}
