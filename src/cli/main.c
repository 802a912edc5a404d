/* The coaster command: reads the arguments and runs one subcommand. */
#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: coaster [devices] [FRAMEWORK]\n"
    "       coaster rates [FRAMEWORK] [--size SIZE]\n"
    "\n"
    "  devices      list the devices, and say why a framework is unavailable\n"
    "  rates        measure transfers between the host and each device\n"
    "  FRAMEWORK    native, opencl or cuda; all three by default\n"
    "  --size SIZE  measure one size in bytes, with an optional K, M or G (powers of 1024)\n"
    "  --version    print the library's version\n"
    "  --help       print this text\n";

static int refuse(const char *problem, const char *argument) {
  fprintf(stderr, "coaster: %s '%s'\n\n%s", problem, argument, usage);
  return EXIT_USAGE;
}

static bool parse_framework(const char *text, co_framework *out) {
  for (co_framework framework = CO_AUTO; framework <= CO_CUDA; framework++) {
    if (strcasecmp(text, framework_name(framework)) == 0) {
      *out = framework;
      return true;
    }
  }
  return false;
}

static bool parse_size(const char *text, size_t *out) {
  static const struct {
    const char *suffix;
    unsigned shift;
  } units[] = {{"", 0}, {"B", 0}, {"K", 10}, {"KiB", 10}, {"M", 20}, {"MiB", 20}, {"G", 30}, {"GiB", 30}};

  if (!isdigit((unsigned char)text[0])) return false;
  char *suffix;
  errno = 0;
  const unsigned long long number = strtoull(text, &suffix, 10);
  if (errno != 0 || number == 0) return false;
  for (size_t i = 0; i < sizeof units / sizeof *units; i++) {
    if (strcasecmp(suffix, units[i].suffix) == 0 && number <= SIZE_MAX >> units[i].shift) {
      *out = (size_t)number << units[i].shift;
      return true;
    }
  }
  return false;
}

static int run(int argc, char **argv) {
  const bool rates = argc > 1 && strcasecmp(argv[1], "rates") == 0;
  const bool named = rates || (argc > 1 && strcasecmp(argv[1], "devices") == 0);
  bool framework_given = false;
  co_framework framework = CO_AUTO;
  size_t size = 0;

  for (int i = named ? 2 : 1; i < argc; i++) {
    const char *argument = argv[i];
    if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    } else if (strcmp(argument, "--version") == 0) {
      printf("coaster %s\n", co_version());
      return EXIT_SUCCESS;
    } else if (rates && strcmp(argument, "--size") == 0) {
      if (++i == argc) return refuse("expected a size after", argument);
      if (!parse_size(argv[i], &size)) return refuse("expected a size such as 4096 or 256M, not", argv[i]);
    } else if (!framework_given && parse_framework(argument, &framework)) {
      framework_given = true;
    } else {
      return refuse("unexpected argument", argument);
    }
  }
  return (rates ? measure_rates(framework, size) : list_devices(framework)) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
  const int exit_code = run(argc, argv);
  if (fflush(stdout) == 0 && !ferror(stdout)) return exit_code;
  fputs("coaster: could not write to standard output\n", stderr);
  return EXIT_FAILURE;
}
