#include "harness/jobs.hpp"

#include <csignal>
#include <cstdio>
#include <cstring>
#include <sys/mman.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

namespace {

// Shared by the parent and its children.
struct Progress {
  size_t next_job = 0;
  bool has_failed = false;
  bool is_described[CO_CUDA + 1] = {};
};

void report_failure(const Job &job, const std::string &cause, Progress &progress) {
  print_unmeasured(job.group->name, framework_name(job.framework), "FAILED: " + cause);
  progress.has_failed = true;
}

void run_job(const Job &job, const Settings &settings, Progress &progress) {
  const char *group = job.group->name, *framework = framework_name(job.framework);
  const double start = now();
  try {
    Bench bench(settings, group, job.framework);
    if (!std::exchange(progress.is_described[job.framework], true))
      std::printf("# %s device: %s\n", framework, bench.device.name);
    job.group->run(bench);
    progress.has_failed |= bench.has_failed();
  } catch (const Skipped &reason) {
    return print_unmeasured(group, framework, std::string("skipped: ") + reason.what());
  } catch (const std::exception &error) {
    report_failure(job, error.what(), progress);
  }
  std::fprintf(stderr, "# %s on %s took %.1f s\n", group, framework, now() - start);
}

// Starting a driver takes long, so successive jobs share a process if they need the same preparation.
[[noreturn]] void run_child(const std::vector<Job> &jobs, const Settings &settings, Progress &progress) {
  const auto prepare = jobs[progress.next_job].group->prepare_process;
  if (prepare) prepare();
  while (progress.next_job < jobs.size() && jobs[progress.next_job].group->prepare_process == prepare) {
    restart_watchdog(settings);
    run_job(jobs[progress.next_job++], settings, progress);
    std::fflush(stdout);
  }
  std::exit(EXIT_SUCCESS);
}

std::string describe_ending(int status) {
  if (WIFEXITED(status)) return "the process exited with " + std::to_string(WEXITSTATUS(status));
  return WTERMSIG(status) == SIGALRM ? "out of time" : strsignal(WTERMSIG(status));
}

} // namespace

bool run_jobs(const std::vector<Job> &jobs, const Settings &settings) {
  void *shared = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  Progress &progress = *new (shared) Progress;
  while (progress.next_job < jobs.size()) {
    const size_t first_job = progress.next_job;
    std::fflush(stdout);
    const pid_t child = fork();
    if (child == 0) run_child(jobs, settings, progress);
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) < 0)
      throw std::system_error(errno, std::generic_category(), "starting a child process");
    progress.next_job = std::max(progress.next_job, first_job + 1);
    if (status != 0) report_failure(jobs[progress.next_job - 1], describe_ending(status), progress);
  }
  return !progress.has_failed;
}
