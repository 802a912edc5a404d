// Patterns of slices, loans and evictions over one tensor. A step's real work is constant, so its cost must
// not grow with the number of rows. The peer is the same pattern on a tenth as many.
#include "groups/compute.hpp"
#include "groups/exchange.hpp"
#include "groups/groups.hpp"

#include <deque>

namespace {

constexpr size_t row_words = 64, row_size = 4 * row_words;
// What the smaller run may take, and the larger at most.
constexpr double short_allowance = 2, long_allowance = 25;
// A quadratic pattern gets 0.1. The larger table also misses the caches, which may cost it half.
const Target linear = times_peer(0.5);

struct OutOfTime {};

// A tensor that starts on `home`. `here` is the device that is measured, and `there` another native backend.
class Table {
public:
  Table(co_framework framework, size_t rows, size_t limit, double allowance)
      : rows(rows), home(CO_NATIVE), here(open_backend(framework, limit)), there(CO_NATIVE),
        whole(tensor_of(home, random_bytes(rows * row_size), rows * row_size)), expected_(rows * row_words),
        allowance_(allowance) {
    copy_bytes(expected_.data(), random_bytes(rows * row_size), rows * row_size);
    imported = expected_;
    expected_imported_ = expected_;
    start_ = now();
  }

  coaster::Tensor slice(size_t first, size_t count = 1) const {
    return whole.slice(first * row_words, (first + count) * row_words);
  }

  // Counts steps, and ends a pattern that has taken too long.
  void count_steps(size_t count) {
    steps_ += count;
    if (seconds() > allowance_) throw OutOfTime{};
  }
  template <class Step> void for_each_row(Step step) {
    for (size_t row = 0; row < rows; row++) step(row), count_steps(1);
  }
  size_t steps() const { return steps_; }
  double seconds() const { return now() - start_; }

  void hold_each_row(co_access access) {
    for_each_row([&](size_t row) { loans.push_back(slice(row).acquire(here, access)); });
  }

  // Changes the row's first word, through a loan that starts at that row.
  void write(co_mem loan, size_t row) { increment(loan, expected_[row * row_words]); }
  void update(size_t row, co_backend backend) { write(slice(row).acquire(backend), row); }
  void queue_update(size_t row, co_stream stream) {
    check(co_fill(slice(row).acquire(here), 0, 4, &++expected_[row * row_words], 4, stream));
  }
  void update_import(size_t row) {
    increment(imports[row].acquire(here), expected_imported_[row * row_words]);
  }

  void expect_row(co_mem loan, size_t offset, size_t row) const {
    uint32_t word;
    check(co_sync_out(loan, offset, &word, sizeof word));
    if (word != expected_[row * row_words]) throw std::runtime_error("row " + count_text(row) + " is wrong");
  }
  void expect_everything() {
    loans.clear();
    exports.clear();
    imports.clear();
    expect_same(whole.borrow<const uint32_t>(home).data(), expected_.data(), {rows * row_size});
    expect_same(imported.data(), expected_imported_.data(), {rows * row_size});
  }

  const size_t rows;
  const coaster::Backend home, here, there;
  const coaster::Tensor whole;
  std::vector<uint32_t> imported;
  std::deque<coaster::Tensor> imports;
  std::deque<coaster::Memory> loans;
  std::deque<Export> exports;

private:
  static void increment(co_mem loan, uint32_t &word) { check(co_sync_in(loan, 0, &++word, sizeof word)); }

  std::vector<uint32_t> expected_, expected_imported_;
  size_t steps_ = 0;
  double allowance_, start_;
};

template <class Held> void release_oldest_first(Table &table, std::deque<Held> &held) {
  for (; !held.empty(); table.count_steps(1)) held.pop_front();
}

void rows_within_whole(Table &table) {
  table.loans.push_back(table.whole.acquire(table.here));
  table.hold_each_row(CO_READ_WRITE);
  table.write(table.loans.back(), table.rows - 1);
  table.expect_row(table.loans.front(), (table.rows - 1) * row_size, table.rows - 1);
}

void update_row_and_use_whole(Table &table, co_backend updater) {
  table.for_each_row([&](size_t row) {
    table.update(row, updater);
    table.expect_row(table.whole.acquire(table.here, CO_READ), row * row_size, row);
  });
}

void identical_loans(Table &table) {
  const coaster::Tensor row = table.slice(1);
  table.for_each_row([&](size_t) { table.loans.push_back(row.acquire(table.here)); });
  table.write(table.loans.front(), 1);
  table.expect_row(table.loans.back(), 0, 1);
}

void nested_loans(Table &table) {
  table.for_each_row(
      [&](size_t row) { table.loans.push_back(table.slice(row, table.rows - row).acquire(table.here)); });
  table.write(table.loans.back(), table.rows - 1);
}

void whole_over_held_rows(Table &table, co_access access, co_backend backend) {
  table.hold_each_row(access);
  table.for_each_row([&](size_t) { table.whole.acquire(backend, access); });
  table.expect_row(table.loans.back(), 0, table.rows - 1);
}

void whole_refused_over_held_rows(Table &table) {
  table.hold_each_row(CO_READ);
  table.for_each_row([&](size_t) {
    co_mem loan;
    if (co_tensor_acquire(table.whole, table.there, CO_READ_WRITE, &loan) != CO_ERR_BUSY)
      throw std::runtime_error("a write elsewhere was not refused");
  });
}

// Leaves the even rows valid on one backend alone, and the odd rows on the other.
void alternate_rows(Table &table) {
  table.whole.acquire(table.here);
  table.whole.acquire(table.there);
  table.for_each_row([&](size_t row) { table.update(row, row % 2 ? table.here : table.there); });
  table.for_each_row([&](size_t) { table.whole.acquire(table.here, CO_READ); });
}

void sliding_windows(Table &table) {
  constexpr size_t width = 8, open = 4;
  table.for_each_row([&](size_t row) {
    table.loans.push_back(table.slice(row, std::min(width, table.rows - row)).acquire(table.here));
    table.write(table.loans.back(), row);
    if (table.loans.size() > open) table.loans.pop_front();
  });
}

void leave_stale_rows_there(Table &table) {
  table.for_each_row([&](size_t row) { table.slice(row).acquire(table.there, CO_READ); });
  table.write(table.whole.acquire(table.home), 0);
}

void evict_whole_with_one_row_resident(Table &table) {
  leave_stale_rows_there(table);
  table.for_each_row([&](size_t row) {
    table.expect_row(table.slice(row).acquire(table.here, CO_READ), 0, row);
    table.whole.evict(table.here);
  });
}

// A round moves every row, so it counts as a step for each.
void evict_and_refetch_whole(Table &table) {
  leave_stale_rows_there(table);
  for (size_t round = 0; round < 8; round++) {
    table.write(table.whole.acquire(table.here), 0);
    table.whole.evict(table.here);
    table.count_steps(table.rows);
  }
}

void evict_rows_of_whole(Table &table) {
  table.write(table.whole.acquire(table.here), 0);
  table.for_each_row(
      [&](size_t row) { table.slice(row % 2 ? row / 2 : table.rows - 1 - row / 2).evict(table.here); });
}

void prefetch_rows(Table &table) {
  table.for_each_row([&](size_t row) { table.slice(row).prefetch(table.here); });
  table.for_each_row(
      [&](size_t row) { table.expect_row(table.slice(row).acquire(table.here, CO_READ), 0, row); });
}

void update_each_row(Table &table) {
  table.for_each_row([&](size_t row) { table.update(row, table.here); });
}

void queue_rows_on_two_streams(Table &table) {
  const coaster::Stream streams[] = {coaster::Stream(table.here), coaster::Stream(table.here)};
  table.whole.acquire(table.here);
  table.for_each_row([&](size_t row) { table.queue_update(row, streams[row % 2]); });
}

void export_rows(Table &table) {
  table.whole.acquire(table.here);
  table.for_each_row([&](size_t row) {
    table.exports.push_back(export_of(table.slice(row), table.here, CO_READ_WRITE, CO_BLOCKING));
  });
  update_each_row(table);
}

void import_rows(Table &table) {
  table.for_each_row([&](size_t row) {
    table.imports.push_back(import_words(table.home, &table.imported[row * row_words], row_size));
  });
  table.for_each_row([&](size_t row) { table.update_import(row); });
}

struct Pattern {
  const char *name;
  void (*run)(Table &table);
  // The device then has room for a quarter of the rows.
  bool is_cramped = false;
};

const Pattern patterns[] = {
    {"hold the whole, then each row", rows_within_whole},
    {"update a row, use the whole", [](Table &table) { update_row_and_use_whole(table, table.here); }},
    {"update a row elsewhere, use the whole",
     [](Table &table) { update_row_and_use_whole(table, table.there); }},
    {"hold identical loans", identical_loans},
    {"hold nested loans", nested_loans},
    {"read the whole over held rows", [](Table &table) { whole_over_held_rows(table, CO_READ, table.here); }},
    {"write the whole over held rows",
     [](Table &table) { whole_over_held_rows(table, CO_READ_WRITE, table.here); }},
    {"read the whole elsewhere over held rows",
     [](Table &table) { whole_over_held_rows(table, CO_READ, table.there); }},
    {"be refused the whole over held rows", whole_refused_over_held_rows},
    {"write alternate rows on two backends", alternate_rows},
    {"slide overlapping windows", sliding_windows},
    {"fetch a row, evict the whole, beside stale rows", evict_whole_with_one_row_resident},
    {"evict and refetch the whole beside stale rows", evict_and_refetch_whole},
    {"evict the whole row by row", evict_rows_of_whole},
    {"update rows under a limit", update_each_row, true},
    {"prefetch each row, then read it", prefetch_rows},
    {"queue a fill of each row on two streams", queue_rows_on_two_streams},
    {"hold an export of each row", export_rows},
    {"hold an import of each row of an array", import_rows},
};

struct Run {
  double seconds, seconds_per_step;
  bool finished;
};

// The clock covers the release of what the pattern holds, and the work that it has queued.
Run run_pattern(const Bench &bench, const Pattern &pattern, size_t rows, double allowance) {
  restart_watchdog(bench.settings);
  Table table(bench.framework, rows, pattern.is_cramped ? rows / 4 * row_size : 0, allowance);
  bool finished = true;
  try {
    pattern.run(table);
    release_oldest_first(table, table.loans);
    release_oldest_first(table, table.exports);
    release_oldest_first(table, table.imports);
    table.here.synchronize();
  } catch (const OutOfTime &) {
    finished = false;
  }
  const Run run{table.seconds(), table.seconds() / table.steps(), finished};
  restart_watchdog(bench.settings);
  table.expect_everything();
  return run;
}

Result measure_pattern(const Bench &bench, const Pattern &pattern, size_t rows) {
  // This pays for the threads and buffers that the library starts on first use.
  run_pattern(bench, pattern, std::max<size_t>(rows / 100, 16), short_allowance);
  const Run few = run_pattern(bench, pattern, rows / 10, short_allowance);
  // At 25 times as long for ten times the rows, the target is missed in any case.
  const double allowance =
      few.finished ? std::clamp(25 * few.seconds, short_allowance, long_allowance) : short_allowance;
  const Run many = run_pattern(bench, pattern, rows, allowance);
  Result result =
      as_cost({many.seconds_per_step, few.seconds_per_step}, count_text(rows / 10) + " rows", {linear});
  result.gave_up = !few.finished || !many.finished;
  return result;
}

} // namespace

void bench_patterns(Bench &bench) {
  const size_t rows = bench.settings.quick ? 320 : 100'000;
  for (const Pattern &pattern : patterns)
    bench.row(pattern.name + (", " + count_text(rows) + " rows"),
              [&] { return measure_pattern(bench, pattern, rows); });
}
