#include "harness/jobs.hpp"
#include "harness/member.hpp"

#include <charconv>
#include <cstdio>
#include <cstring>
#include <set>

namespace {

constexpr co_framework all_frameworks[] = {CO_CUDA, CO_OPENCL, CO_NATIVE};

struct Request {
  Settings settings;
  std::set<std::string> groups, left_out;
  std::set<co_framework> frameworks;
};

void print_usage() {
  std::puts("usage: coaster-bench [--quick] [--effort=N] [cuda|opencl|native]... [GROUP|no-GROUP]...\n"
            "  --quick     small sizes and one sample: checks the benchmarks, and judges nothing\n"
            "  --effort=N  N times the samples, for steadier figures\n"
            "Groups:");
  for (const Group &group : all_groups()) std::printf("  %-12s %s\n", group.name, group.summary);
}

size_t parse_effort(std::string_view text) {
  size_t effort = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), effort);
  if (parsed.ptr != text.data() + text.size() || effort < 1 || effort > 1000)
    throw std::invalid_argument("--effort takes a number from 1 to 1000, not '" + std::string(text) + "'");
  return effort;
}

void add_argument(Request &request, std::string argument) {
  for (char &letter : argument) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (argument == "--quick") return void(request.settings.quick = true);
  if (argument.starts_with("--effort="))
    return void(request.settings.effort = parse_effort(argument.substr(argument.find('=') + 1)));
  for (co_framework framework : all_frameworks)
    if (argument == framework_name(framework)) return void(request.frameworks.insert(framework));
  for (const Group &group : all_groups()) {
    if (argument == group.name) return void(request.groups.insert(group.name));
    if (argument == std::string("no-") + group.name) return void(request.left_out.insert(group.name));
  }
  throw std::invalid_argument("'" + argument + "' is no option, framework or group; see --help");
}

template <class Item> bool is_chosen(const std::set<Item> &chosen, const Item &item) {
  return chosen.empty() || chosen.contains(item);
}

std::vector<Job> jobs_for(const Request &request) {
  std::vector<Job> jobs;
  for (const Group &group : all_groups()) {
    if (!is_chosen<std::string>(request.groups, group.name) || request.left_out.contains(group.name))
      continue;
    for (co_framework framework : group.frameworks)
      if (is_chosen(request.frameworks, framework)) jobs.push_back({&group, framework});
  }
  if (jobs.empty()) throw std::invalid_argument("none of these groups runs on these frameworks");
  return jobs;
}

} // namespace

int main(int count, char **arguments) try {
  if (count == 2 && std::strcmp(arguments[1], member_option) == 0) return serve_as_member();
  Request request;
  for (int index = 1; index < count; index++) {
    if (std::strcmp(arguments[index], "--help") == 0) return print_usage(), 0;
    add_argument(request, arguments[index]);
  }
  const std::vector<Job> jobs = jobs_for(request);
  std::printf("# Coaster %s on %zu cores\n", co_version(), usable_cores());
  return run_jobs(jobs, request.settings) ? 0 : 1;
} catch (const std::exception &error) {
  std::fprintf(stderr, "coaster-bench: %s\n", error.what());
  return 2;
}
