/* A one-line progress bar. */
#include "cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAR_WIDTH = 30 };

static bool on_terminal(void) {
  const char *terminal = getenv("TERM");
  return isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
}

void show_progress(const char *label, double fraction) {
  if (!on_terminal()) return;
  char bar[BAR_WIDTH + 1] = {0};
  for (int i = 0; i < BAR_WIDTH; i++) bar[i] = i < fraction * BAR_WIDTH ? '#' : '-';
  fprintf(stderr, "\r  %10s  [%s] %3.0f%%", label, bar, 100 * fraction);
}

void clear_progress(void) {
  if (on_terminal()) fputs("\r\033[K", stderr);
}
