#include "harness/row.hpp"

#include <algorithm>
#include <cstdio>

namespace {

std::string number_text(double value) {
  char text[64];
  std::snprintf(text, sizeof text, value >= 100 ? "%.0f" : "%.3g", value);
  return text;
}

std::string figure_text(std::optional<double> value, const std::string &unit) {
  return value ? number_text(*value) + " " + unit : "-";
}

double advantage(const Result &result, double other) {
  return result.unit == "GB/s" ? result.coaster / other : other / result.coaster;
}

struct Judgement {
  std::string text;
  bool met;
};

Judgement judge(const Result &result, const Target &target) {
  const double value = target.value;
  switch (target.kind) {
  case Target::TimesPeer:
    return {number_text(value) + "x", advantage(result, result.peer.value()) >= value};
  case Target::PercentOfLimit:
    return {number_text(value) + "% of limit", 100 * advantage(result, result.limit.value()) >= value};
  case Target::OverPeer:
    return {std::string("+").append(figure_text(value, result.unit)),
            result.coaster <= result.peer.value() + value};
  case Target::AtMost:
    return {"at most " + figure_text(value, result.unit), result.coaster <= value};
  default:
    return {"at least " + figure_text(value, result.unit), result.coaster >= value};
  }
}

void print_fields(const std::vector<std::string> &fields) {
  std::string line;
  for (const std::string &field : fields) line += field + '\t';
  line.back() = '\n';
  std::fputs(line.c_str(), stdout);
  std::fflush(stdout);
}

Result result_from(const std::string &unit, const std::vector<double> &figures, const std::string &peer_name,
                   const Targets &targets) {
  Result result{unit, figures.at(0), peer_name, figures.at(1), {}, targets};
  if (figures.size() > 2) result.limit = figures[2];
  return result;
}

} // namespace

Result as_rate(size_t bytes, const Timings &seconds, const std::string &peer_name, const Targets &targets) {
  std::vector<double> rates;
  for (double taken : seconds) rates.push_back(bytes / taken / 1e9);
  return result_from("GB/s", rates, peer_name, targets);
}

Result as_cost(const Timings &seconds, const std::string &peer_name, const Targets &targets) {
  std::vector<double> costs;
  for (double taken : seconds) costs.push_back(taken * 1e9);
  return result_from("ns", costs, peer_name, targets);
}

void print_result(const std::string &group, const std::string &name, const Result &result) {
  std::string terms, verdict = result.targets.empty() ? "-" : "met";
  for (const Target &target : result.targets) {
    const Judgement judgement = judge(result, target);
    terms += std::string(terms.empty() ? "" : ", ") + (target.is_aim ? "aim " : "") + judgement.text;
    if (!judgement.met && verdict != "MISS") verdict = target.is_aim ? "MISS aim" : "MISS";
  }
  if (result.gave_up) verdict = "MISS: gave up";
  print_fields({group, name, figure_text(result.coaster, result.unit), result.peer_name,
                figure_text(result.peer, result.unit), figure_text(result.limit, result.unit),
                result.peer && !result.gave_up ? number_text(advantage(result, *result.peer)) : "-",
                terms.empty() ? "-" : terms, verdict});
}

void print_unmeasured(const std::string &group, const std::string &name, std::string verdict) {
  std::replace_if(
      verdict.begin(), verdict.end(), [](char c) { return c == '\t' || c == '\n'; }, ' ');
  print_fields({group, name, "-", "-", "-", "-", "-", "-", verdict});
}

std::string size_text(size_t bytes) {
  for (auto [unit, name] : {std::pair{GiB, " GiB"}, {MiB, " MiB"}, {KiB, " KiB"}})
    if (bytes >= unit && bytes % unit == 0) return std::to_string(bytes / unit) + name;
  return count_text(bytes) + " B";
}

std::string count_text(size_t count) {
  if (count < 1000) return std::to_string(count);
  return count_text(count / 1000) + "," + std::to_string(1000 + count % 1000).substr(1);
}
