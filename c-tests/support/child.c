#include "harness.h"
#include "process.h"
#include "runner.h"

#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static child_program *programs;

void register_child(child_program *entry) {
  entry->next = programs;
  programs = entry;
}

int run_child_program(const char *name, const char *device) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const child_program *each = programs; each; each = each->next)
    if (strcmp(each->name, name) == 0) return each->main(device);
  FAIL("no child program is named %s", name);
}

static size_t length_of(const char *const *list) {
  size_t length = 0;
  while (list && list[length]) length++;
  return length;
}

static bool names_variable(const char *const *changes, const char *variable) {
  size_t length = strcspn(variable, "=");
  for (; changes && *changes; changes++)
    if (strcspn(*changes, "=") == length && strncmp(*changes, variable, length) == 0) return true;
  return false;
}

static char **changed_environment(const char *const *changes) {
  size_t room = length_of((const char *const *)environ) + length_of(changes) + 1, count = 0;
  char **result = new_bytes(room * sizeof *result, 0);
  for (char **variable = environ; *variable; variable++)
    if (!names_variable(changes, *variable)) result[count++] = *variable;
  for (; changes && *changes; changes++)
    if (strchr(*changes, '=')) result[count++] = (char *)*changes;
  return result;
}

child_result run_child(const char *name, const target *t, const char *const *environment) {
  char program[PATH_MAX] = "";
  CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
  const char *arguments[] = {
      program, "--child", name, "--devices", t ? t->name : "native", options.light ? "--light" : NULL, NULL};
  temp_file out = new_temp_file(), err = new_temp_file();
  posix_spawn_file_actions_t redirects;
  posix_spawn_file_actions_init(&redirects);
  posix_spawn_file_actions_adddup2(&redirects, out.fd, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&redirects, err.fd, STDERR_FILENO);
  pid_t child;
  int error =
      posix_spawn(&child, program, &redirects, NULL, (char **)arguments, changed_environment(environment));
  posix_spawn_file_actions_destroy(&redirects);
  CHECK_EQ(error, 0);
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  return (child_result){exit_status(status), read_text(out.path), read_text(err.path)};
}
