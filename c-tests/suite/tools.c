/* Labels, reports, COASTER_TRACE and COASTER_LEAKS. */
#include "json.h"
#include "suite.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char awkward_label[] = "\"quoted\", back\\slash\n\t\x01 {%s} caf\xc3\xa9 \xf0\x9f\x8e\xa2";

static const json *report_of(const target *t) {
  size_t length, again;
  OK(co_backend_report(t->backend, NULL, 0, &length));
  char *text = new_bytes(length + 1, '?');
  OK(co_backend_report(t->backend, text, length + 1, &again));
  CHECK(again == length && strnlen(text, length + 1) == length);
  return parse_json(text);
}

static const json *allocations_of(const target *t) {
  return member(report_of(t), "allocations", JSON_ARRAY)->first_child;
}

static void check_listed(const target *t, size_t size, const char *kind, const char *label) {
  const json *entry = allocations_of(t);
  while (entry && member(entry, "size", JSON_NUMBER)->number != size) entry = entry->next;
  if (!entry) FAIL("the report has no allocation of %zu bytes", size);
  CHECK_CONTAINS(member(entry, "kind", JSON_STRING)->text, kind);
  const char *expected = label ? label : "null";
  CHECK(strcmp(member(entry, "label", label ? JSON_STRING : JSON_LITERAL)->text, expected) == 0);
}

TEST(report_lists_every_live_allocation) {
  CHECK(!allocations_of(t));
  co_mem labelled = new_mem_holding(t->backend, noise(101, 1), 101);
  OK(co_mem_set_label(labelled, awkward_label));
  new_view(labelled, 0, 5);
  new_mem_with(t->backend, 102, CO_MEM_PINNED);
  new_placed(t, ADOPTED, noise(103, 1), 103);
  new_tensor_holding(t->backend, noise(104, 1), 104);
  OK(co_free(new_mem(t->backend, 105)));
  new_mem(limited(t, 0)->backend, 106);
  check_listed(t, 101, "memory", awkward_label);
  check_listed(t, 102, "pinned", NULL);
  check_listed(t, 103, "adopted", NULL);
  check_listed(t, 104, "tensor", NULL);
  size_t count = 0;
  for (const json *entry = allocations_of(t); entry; entry = entry->next) count++;
  CHECK_EQ(count, 4);
}

TEST(report_has_the_device_and_its_stats) {
  OK(co_free(new_mem(t->backend, 5000)));
  CHECK_MEM(new_mem_holding(t->backend, noise(300, 1), 300), 0, noise(300, 1), 20);
  co_stats stats = settled_stats(t);
  const json *report = report_of(t), *reported = member(report, "stats", JSON_OBJECT);
  CHECK(strcmp(member(report, "device", JSON_STRING)->text, t->info.name) == 0);
  CHECK(strcmp(member(report, "framework", JSON_STRING)->text, framework_name(t->info.framework)) == 0);
#define CHECK_STAT(field) CHECK_EQ(member(reported, #field, JSON_NUMBER)->number, stats.field)
  CHECK_STAT(live_count);
  CHECK_STAT(live_bytes);
  CHECK_STAT(peak_live_bytes);
  CHECK_STAT(reserved_bytes);
  CHECK_STAT(driver_allocations);
  CHECK_STAT(bytes_in);
  CHECK_STAT(bytes_out);
  CHECK_STAT(evicted_bytes);
}

TEST_ONCE(report_is_cut_like_snprintf) {
  size_t whole, length;
  OK(co_backend_report(t->backend, NULL, 0, &whole));
  foreach (size_t, capacity, 1, 10, whole) {
    char *text = new_bytes(whole + 1, '?');
    OK(co_backend_report(t->backend, text, capacity, &length));
    CHECK(length == whole && strlen(text) == capacity - 1 && text[capacity] == '?');
  }
}

TEST_ONCE(labels_are_copied_bounded_and_cleared) {
  co_mem mem = new_mem(t->backend, 10);
  char *longest = new_text("%0255d", 7), *given = new_text("%s", longest);
  OK(co_mem_set_label(mem, given));
  given[0] = '?';
  FAILS(CO_ERR_INVALID_ARGUMENT, co_mem_set_label(mem, new_text("%0256d", 7)));
  SAYS_NUMBER(255);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_mem_set_label(mem, "\xff\xfe"));
  SAYS("UTF-8");
  check_listed(t, 10, "memory", longest);
  OK(co_mem_set_label(mem, NULL));
  check_listed(t, 10, "memory", NULL);
  OK(co_mem_set_label(mem, "not inherited"));
  OK(co_free(mem));
  new_mem(t->backend, 10);
  check_listed(t, 10, "memory", NULL);
}

static void work_of_every_category(void *argument) {
  const target *t = argument;
  co_stream stream = new_stream(t->backend);
  co_mem mem = new_mem(t->backend, 4 * KIB);
  co_tensor tensor = new_tensor(4 * KIB);
  OK(co_mem_set_label(mem, awkward_label));
  OK(co_sync_in(mem, 0, noise(4 * KIB, 1), 4 * KIB));
  co_kernel axpy = new_kernels(t).axpy;
  delay_stream(t, stream);
  OK(LAUNCH(axpy, ITEMS(4 * KIB), stream, TENSOR(tensor, CO_READ_WRITE), MEM(mem, CO_READ),
            VALUE(uint32_t, 1)));
  OK(co_stream_synchronize(stream));
  OK(co_tensor_evict(tensor, t->backend));
  CHECK_TENSOR(tensor, t->backend, noise(4 * KIB, 1));
}

CHILD(work_then_leak) {
  target t = find_target(device);
  if (run_guarded(work_of_every_category, &t) != PASSED) return 1;
  co_mem forgotten;
  co_tensor tensor;
  OK(co_alloc(t.backend, 12345, &forgotten));
  OK(co_mem_set_label(forgotten, "forgotten weights"));
  OK(co_tensor_new(CO_F32, NULL, 0, &tensor));
  OK(co_backend_free(t.backend));
  return 0;
}

CHILD(work_then_free_everything) {
  target t = find_target(device);
  return run_guarded(work_of_every_category, &t) != PASSED || co_backend_free(t.backend) != CO_OK;
}

static const char *errors_of_successful(child_result child) {
  if (child.status != 0) FAIL("status %d: %s%s", child.status, child.out, child.err);
  return child.err;
}

static bool has_category(const json *events, const char *category) {
  bool found = false;
  for (const json *event = events->first_child; event; event = event->next) {
    if (strcmp(member(event, "ph", JSON_STRING)->text, "X") != 0) continue;
    CHECK(member(event, "name", JSON_STRING)->text[0]);
    foreach (const char *, key, "ts", "dur", "pid", "tid")
      CHECK(member(event, key, JSON_NUMBER)->number >= 0);
    found |= strcmp(member(event, "cat", JSON_STRING)->text, category) == 0;
  }
  return found;
}

TEST(trace_and_leak_list_are_written_at_exit) {
  temp_file trace = new_temp_file_ending(" trace.json");
  const char *environment[] = {new_text("COASTER_TRACE=%s", trace.path), "COASTER_LEAKS=1", NULL};
  const char *errors = errors_of_successful(run_child("work_then_leak", t, environment));
  foreach (const char *, part, "coaster: leaked ", "12345", "forgotten weights", "tensor")
    CHECK_CONTAINS(errors, part);
  CHECK(!strstr(errors, "quoted"));
  const json *events = parse_json(read_text(trace.path));
  CHECK_EQ(events->type, JSON_ARRAY);
  foreach (const char *, category, "transfer", "launch", "wait", "evict") {
    note("category %s", category);
    /* Host memory has nowhere to be evicted to. */
    if (t->info.framework != CO_NATIVE || strcmp(category, "evict") != 0)
      CHECK(has_category(events, category));
  }
}

/* Gives `count` events, which their number of bytes tells from those of other processes. */
static void trace_transfers(size_t bytes, size_t count) {
  target t = find_target("native");
  co_mem mem;
  OK(co_alloc(t.backend, bytes, &mem));
  for (size_t i = 0; i < count; i++) OK(co_sync_in(mem, 0, noise(bytes, 1), bytes));
  OK(co_free(mem));
  OK(co_backend_free(t.backend));
}

typedef struct transfers {
  size_t count;
  double first, last;
} transfers;

static transfers traced(const json *events, size_t bytes) {
  transfers found = {0};
  for (const json *event = events->first_child; event; event = event->next) {
    const json *size = find_member(member(event, "args", JSON_OBJECT), "bytes");
    if (!size || size->number != bytes) continue;
    found.last = member(event, "ts", JSON_NUMBER)->number;
    if (found.count++ == 0) found.first = found.last;
  }
  return found;
}

enum { SIBLINGS = 4, EVENTS = 1500, PARENTS_BYTES = 100 };

/* Half of the children end without running exit handlers. */
static void trace_in_children(size_t first_bytes) {
  for (size_t i = 0; i < SIBLINGS; i++) {
    if (fork() != 0) continue;
    trace_transfers(first_bytes + i, EVENTS);
    (i % 2 ? _exit : exit)(0);
  }
  for (int status; wait(&status) > 0;) CHECK_EQ(exit_status(status), 0);
}

CHILD(trace_between_two_sets_of_children) {
  trace_in_children(1);
  trace_transfers(PARENTS_BYTES, EVENTS);
  trace_in_children(1 + SIBLINGS);
  return 0;
}

TEST_ONCE(forked_children_share_one_trace_and_one_clock) {
  temp_file trace = new_temp_file();
  const char *environment[] = {new_text("COASTER_TRACE=%s", trace.path), NULL};
  errors_of_successful(run_child("trace_between_two_sets_of_children", t, environment));
  const json *events = parse_json(read_text(trace.path));
  transfers parents = traced(events, PARENTS_BYTES);
  CHECK_EQ(parents.count, EVENTS);
  for (size_t i = 0; i < SIBLINGS; i++) {
    transfers earlier = traced(events, 1 + i), later = traced(events, 1 + SIBLINGS + i);
    CHECK(earlier.count == EVENTS && later.count == EVENTS);
    CHECK(earlier.last < parents.first && parents.last < later.first);
  }
}

CHILD(trace_one_transfer) {
  trace_transfers(1, 1);
  return 0;
}

static size_t events_after_a_run(temp_file trace, const char *job) {
  const char *environment[] = {new_text("COASTER_TRACE=%s", trace.path), job, "SLURM_STEP_ID", NULL};
  errors_of_successful(run_child("trace_one_transfer", NULL, environment));
  return traced(parse_json(read_text(trace.path)), 1).count;
}

TEST_ONCE(trace_keeps_the_ranks_of_one_job_and_drops_earlier_runs) {
  temp_file trace = new_temp_file();
  CHECK_EQ(write(trace.fd, noise(5000, 1), 5000), 5000);
  CHECK_EQ(events_after_a_run(trace, "PMIX_NAMESPACE"), 1);
  CHECK_EQ(events_after_a_run(trace, "PMIX_NAMESPACE"), 1);
  CHECK_EQ(events_after_a_run(trace, "PMIX_NAMESPACE=first"), 1);
  CHECK_EQ(events_after_a_run(trace, "PMIX_NAMESPACE=first"), 2);
  CHECK_EQ(events_after_a_run(trace, "PMIX_NAMESPACE=second"), 1);
}

static void start_another_program(void *unused) {
  (void)unused;
  errors_of_successful(run_child("trace_one_transfer", NULL, NULL));
}

CHILD(trace_around_another_program) {
  trace_transfers(PARENTS_BYTES, EVENTS);
  return run_guarded(start_another_program, NULL) != PASSED;
}

TEST_ONCE(program_that_starts_later_joins_a_trace_in_use) {
  temp_file trace = new_temp_file();
  const char *environment[] = {new_text("COASTER_TRACE=%s", trace.path), "PMIX_NAMESPACE", NULL};
  errors_of_successful(run_child("trace_around_another_program", t, environment));
  const json *events = parse_json(read_text(trace.path));
  CHECK(traced(events, PARENTS_BYTES).count == EVENTS && traced(events, 1).count == 1);
  CHECK(traced(events, PARENTS_BYTES).last < traced(events, 1).first);
}

TEST_ONCE(trace_can_go_to_a_pipe) {
  int ends[2];
  CHECK_EQ(pipe2(ends, O_NONBLOCK), 0);
  own_fd(ends[0]);
  const char *environment[] = {new_text("COASTER_TRACE=/dev/fd/%d", own_fd(ends[1])), NULL};
  errors_of_successful(run_child("trace_one_transfer", t, environment));
  char *text = new_bytes(4 * KIB, 0);
  CHECK(read(ends[0], text, 4 * KIB - 1) > 0);
  CHECK_EQ(traced(parse_json(text), 1).count, 1);
}

TEST_ONCE(leak_list_is_silent_when_off_or_empty) {
  foreach (const char *, setting, "COASTER_LEAKS", "COASTER_LEAKS=0", "COASTER_LEAKS=") {
    note("%s", setting);
    CHECK(!strstr(errors_of_successful(run_child("work_then_leak", t, (const char *[]){setting, NULL})),
                  "coaster:"));
  }
  const char *on[] = {"COASTER_LEAKS=1", NULL};
  CHECK(!strstr(errors_of_successful(run_child("work_then_free_everything", t, on)), "coaster:"));
}

CHILD(refuse_backend_and_name_the_trace) {
  co_backend backend;
  FAILS(CO_ERR_IO, co_backend_new(&(co_backend_config){.framework = CO_NATIVE}, &backend));
  SAYS(getenv("COASTER_TRACE"));
  return 0;
}

TEST_ONCE(unwritable_trace_is_refused_before_any_work) {
  const char *environment[] = {"COASTER_TRACE=/dev/null/trace.json", NULL};
  errors_of_successful(run_child("refuse_backend_and_name_the_trace", t, environment));
}
