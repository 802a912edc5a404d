#include "harness.h"
#include "process.h"
#include "runner.h"

#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

settings options = {.seed = 1};

static const char usage[] =
    "Usage: %s [OPTION]... [PATTERN]...\n"
    "Runs the tests whose names match a shell PATTERN; ^PATTERN leaves tests out.\n"
    "  --devices LIST  such as native,cuda,opencl:gpu or opencl1; each item must match a device\n"
    "                  (default: $COASTER_TEST_DEVICES, else all)\n"
    "  --routes        only the tests that use several devices at once\n"
    "  --light         small sizes, for simulators and sanitizers (or set $COASTER_TEST_LIGHT)\n"
    "  --seed N        seed of the randomized tests (default: 1)\n"
    "  --seconds S     run each randomized test this long, not for a fixed number of steps\n"
    "  --timeout S     a test that takes this much longer has hung (default: 120)\n"
    "  --no-fork       run in this process, with no watchdog, for a debugger\n"
    "  --list          print the tests' names\n";

/* Kills the worker if one case outlasts the limit. */
static int wait_for_worker(pid_t worker, progress *shared, double limit, bool *hung) {
  size_t seen = shared->cases_started;
  double deadline = now() + limit;
  int status;
  while (waitpid(worker, &status, WNOHANG) != worker) {
    if (shared->cases_started != seen) {
      seen = shared->cases_started;
      deadline = now() + limit;
    } else if (now() > deadline) {
      *hung = true;
      kill(worker, SIGKILL);
    }
    pause_for(0.02);
  }
  return exit_status(status);
}

/* Returns whether another worker should take over. */
static bool supervise_worker(const plan *chosen, progress *shared, double limit) {
  pid_t worker = fork();
  CHECK(worker >= 0);
  if (worker == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    exit(run_cases(chosen, shared));
  }
  bool hung = false;
  int status = wait_for_worker(worker, shared, limit, &hung);
  bool in_case = shared->running[0] != '\0';
  if (!in_case && status == WORKER_DONE) return false;
  if (!in_case && status == WORKER_WANTS_RESTART) return true;
  const char *place = in_case ? shared->running : "start-up or exit";
  if (hung)
    printf("FAIL %s hung for %.0f s\n", place, limit);
  else
    printf("FAIL %s ended the process with status %d\n", place, status);
  shared->totals[FAILED]++;
  shared->running[0] = '\0';
  return in_case;
}

static double parse_number(const char *text) {
  char *end;
  double value = strtod(text, &end);
  if (end == text || *end || !(value >= 0 && value < 1e15)) FAIL("\"%s\" is not a usable number", text);
  return value;
}

int main(int argc, char **argv) {
  static const struct option known[] = {{"routes", no_argument, NULL, 'r'},
                                        {"devices", required_argument, NULL, 'd'},
                                        {"light", no_argument, NULL, 'l'},
                                        {"seed", required_argument, NULL, 's'},
                                        {"seconds", required_argument, NULL, 'S'},
                                        {"timeout", required_argument, NULL, 't'},
                                        {"no-fork", no_argument, NULL, 'n'},
                                        {"list", no_argument, NULL, 'L'},
                                        {"child", required_argument, NULL, 'c'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};
  plan chosen = {.devices = getenv("COASTER_TEST_DEVICES")};
  const char *child = NULL;
  double timeout = 120;
  bool supervised = true;
  options.light = getenv("COASTER_TEST_LIGHT") != NULL;
  /* CUDA streams that share a hardware queue hold each other up, which would fail the tests of overlap. */
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
    switch (option) {
    case 'd':
      chosen.devices = optarg;
      break;
    case 'r':
      chosen.routes_only = true;
      break;
    case 'l':
      options.light = true;
      break;
    case 's':
      options.seed = (uint64_t)parse_number(optarg);
      break;
    case 'S':
      options.seconds = parse_number(optarg);
      break;
    case 't':
      timeout = parse_number(optarg);
      break;
    case 'n':
      supervised = false;
      break;
    case 'c':
      child = optarg;
      break;
    case 'L':
      list_tests();
      return 0;
    default:
      printf(usage, argv[0]);
      return option == 'h' ? 0 : 2;
    }
  }
  if (child) return run_child_program(child, chosen.devices);
  chosen.patterns = argv + optind;
  chosen.pattern_count = argc - optind;

  progress *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);
  double start = now();
  if (supervised)
    while (supervise_worker(&chosen, shared, timeout + options.seconds)) continue;
  else if (run_cases(&chosen, shared) != WORKER_DONE)
    shared->totals[FAILED]++;
  printf("%zu cases in %.1f s\n", (size_t)shared->cases_started, now() - start);
  printf("%zu passed, %zu failed, %zu skipped\n", shared->totals[PASSED], shared->totals[FAILED],
         shared->totals[SKIPPED]);
  return shared->totals[FAILED] > 0 || shared->cases_started == 0;
}
