/* Runs the fuzzer's inputs without the fuzzer: the files named, or else a few made from fixed seeds. */
#include "machine.h"

#include <stdio.h>

enum { SEEDS = 200, INPUT_SIZE = 1024 };

static size_t replay_file(const char *path) {
  static uint8_t input[64 * KIB];
  FILE *file = fopen(path, "rb");
  if (!file) FAIL("cannot open %s", path);
  size_t size = fread(input, 1, sizeof input, file);
  fclose(file);
  return run_input(input, size);
}

static size_t replay_seed(uint64_t seed) {
  uint8_t input[INPUT_SIZE];
  rng source = {seed};
  for (size_t i = 0; i < sizeof input; i++) input[i] = (uint8_t)random_bits(&source);
  return run_input(input, sizeof input);
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  size_t compared = 0;
  for (int i = 1; i < argc; i++) compared += replay_file(argv[i]);
  for (uint64_t seed = 1; argc == 1 && seed <= SEEDS; seed++) compared += replay_seed(seed);
  CHECK(argc > 1 || compared > 0);
  printf("ok %zu bytes compared\n", compared);
}
