#include "process.h"

#include "check.h"

#include <dirent.h>
#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void pause_for(double seconds) { usleep((useconds_t)(seconds * 1e6)); }

int exit_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

static size_t count_entries(const char *path) {
  DIR *folder = opendir(path);
  CHECK(folder);
  size_t count = 0;
  for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
  closedir(folder);
  return count;
}

size_t thread_count(void) { return count_entries("/proc/self/task"); }
size_t descriptor_count(void) { return count_entries("/proc/self/fd"); }

static size_t memory_column(size_t column) {
  FILE *file = fopen("/proc/self/statm", "re");
  CHECK(file);
  size_t pages[2];
  int fields = fscanf(file, "%zu %zu", &pages[0], &pages[1]);
  fclose(file);
  CHECK_EQ(fields, 2);
  return pages[column] * sysconf(_SC_PAGESIZE);
}

size_t mapped_bytes(void) { return memory_column(0); }
size_t resident_bytes(void) { return memory_column(1); }

size_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static void add_thread(activity *total, const char *status_path) {
  FILE *file = fopen(status_path, "re");
  if (!file) return; /* it has ended */
  char line[256];
  bool is_ours = fgets(line, sizeof line, file) && strstr(line, "Name:\tcoaster-");
  total->threads += is_ours;
  while (is_ours && fgets(line, sizeof line, file)) {
    size_t switches;
    total->awake += strstr(line, "State:\tR") != NULL;
    if (strstr(line, "ctxt_switches") && sscanf(line, "%*s %zu", &switches) == 1)
      total->context_switches += switches;
  }
  fclose(file);
}

activity library_activity(void) {
  activity total = {0};
  glob_t threads;
  CHECK_EQ(glob("/proc/self/task/*/status", 0, NULL, &threads), 0);
  for (size_t i = 0; i < threads.gl_pathc; i++) add_thread(&total, threads.gl_pathv[i]);
  globfree(&threads);
  return total;
}
