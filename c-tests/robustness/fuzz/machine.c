#include "machine.h"

#include <fake_cuda.h>
#include <stdio.h>
#include <stdlib.h>

static const fake_cuda *fake;

uint8_t take_byte(machine *m) { return m->input < m->input_end ? *m->input++ : 0; }

static bool is_verbose(void) {
  static int verbose = -1;
  if (verbose < 0) verbose = getenv("COASTER_FUZZ_VERBOSE") != NULL;
  return verbose;
}

static size_t shown(const char *what, size_t value) {
  if (is_verbose()) printf("%s=%zu ", what, value);
  return value;
}

size_t take_index(machine *m, const char *array, size_t count) { return shown(array, take_byte(m) % count); }

static size_t choose_size(machine *m, size_t usual) {
  static const size_t absurd[] = {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX / 2 + 1, (size_t)1 << 48};
  uint8_t choice = take_byte(m);
  if (choice < 64) return MIN(choice, usual);
  if (choice < 96) return usual;
  if (choice < 128) return MIN((size_t)1 << (choice - 96) % 22, usual);
  if (choice < 248) return (usual * take_byte(m) / 255) >> (choice % 12);
  return choice < 252 ? usual + (choice - 247) : absurd[choice - 252];
}

size_t take_size(machine *m, size_t usual) { return shown("size", choose_size(m, usual)); }

co_access take_access(machine *m) {
  static const co_access modes[] = {CO_READ_WRITE, CO_READ, CO_DISCARD};
  uint8_t choice = take_byte(m);
  return shown("access", choice == 255 ? choice : modes[choice % COUNT(modes)]);
}

co_backend take_backend(machine *m) { return TAKE_SLOT(m->backends)->backend; }
co_stream take_stream(machine *m) { return *TAKE_SLOT(m->streams); }

bool succeeded(machine *m, const char *call, co_status status, bool writes) {
  if (is_verbose()) printf("%s: %s\n", call, status == CO_OK ? "ok" : co_last_error());
  note("%s", call);
  if (status == CO_OK) return true;
  CHECK(status != CO_ERR_INTERNAL && co_last_error()[0]);
  bool injected = fake->faults.failed_call() != NULL;
  CHECK(status != CO_ERR_DEVICE || injected);
  m->write_failed |= writes && injected && (status == CO_ERR_DEVICE || status == CO_ERR_OUT_OF_MEMORY);
  return false;
}

static void check_freed(co_status status) {
  bool is_fault = status == CO_ERR_DEVICE || status == CO_ERR_OUT_OF_MEMORY;
  if (status != CO_ERR_STALE_HANDLE && !(is_fault && fake->faults.failed_call())) OK(status);
}

static void free_loan(void *id) { check_freed(co_free((co_mem){(uintptr_t)id})); }
static void free_tensor(void *id) { check_freed(co_tensor_free((co_tensor){(uintptr_t)id})); }

uint64_t keep_mem(co_mem loan) {
  defer(free_loan, (void *)(uintptr_t)loan.id);
  return loan.id;
}

uint64_t keep_tensor(co_tensor tensor) {
  defer(free_tensor, (void *)(uintptr_t)tensor.id);
  return tensor.id;
}

uint8_t *shadow_of(const shadowed *object, size_t offset, size_t size) {
  CHECK(object->id && offset <= object->size && size <= object->size - offset);
  return object->bytes + offset;
}

void compare(machine *m, const void *actual, const void *expected, size_t size) {
  if (m->write_failed) return;
  CHECK_BYTES(actual, expected, size);
  m->bytes_compared += size;
}

void compare_whole(machine *m, const shadowed *mem) {
  static uint8_t found[LARGEST];
  if (CALL(co_sync_out(AS_MEM(mem), 0, found, mem->size))) compare(m, found, mem->bytes, mem->size);
}

static operation *take_operation(machine *m) {
  static operation *const *const tables[] = {object_operations, transfer_operations, object_operations,
                                             transfer_operations, owner_operations};
  uint8_t choice = take_byte(m);
  operation *const *table = tables[choice % COUNT(tables)];
  size_t count = 1;
  while (table[count]) count++;
  return table[choice / COUNT(tables) % count];
}

static void open_backends(machine *m) {
  static const char *const devices[BACKENDS] = {"native", "cuda0", "cuda0", "cuda1"};
  for (size_t i = 0; i < BACKENDS; i++) {
    target unlimited = find_target(devices[i]);
    uint8_t choice = take_byte(m);
    m->backends[i] = *limited(&unlimited, shown("limit", choice & 1 ? (8 * KIB) << (choice / 2 % 11) : 0));
    OK(co_backend_free(unlimited.backend));
    m->kernels[i] = new_kernels(&m->backends[i]);
  }
}

/* So that an input's first calls already have something to work on. */
static void fill_slots(machine *m) {
  for (size_t i = 0; i < SLOTS; i++) {
    co_backend backend = m->backends[i % BACKENDS].backend;
    size_t size = 300 * (i + 1);
    m->mems[i] = (shadowed){new_mem(backend, size).id, new_bytes(size, 0), size};
    m->tensors[i] = (shadowed){new_tensor(4 * size).id, new_bytes(4 * size, 0), 4 * size};
    if (i > 0) m->streams[i] = new_stream(backend);
  }
}

static void compare_everything(machine *m) {
  co_backend host = new_backend((co_backend_config){.framework = CO_NATIVE});
  for (size_t i = 0; i < SLOTS; i++) compare_whole(m, &m->mems[i]);
  for (size_t i = 0; i < SLOTS; i++) {
    co_mem loan;
    if (!CALL(co_tensor_acquire(AS_TENSOR(&m->tensors[i]), host, CO_READ, &loan))) continue;
    compare_whole(m, &(shadowed){keep_mem(loan), m->tensors[i].bytes, m->tensors[i].size});
  }
}

/* Each failure is reported once, and a run has fewer failures than operations. */
static void collect_failures(co_backend backend) {
  for (int reports = 0; co_backend_synchronize(backend) == CO_ERR_DEVICE; reports++)
    CHECK_LE(reports, MOST_OPERATIONS);
}

/* Once the driver works again, so do all streams, and all memory that is written anew. */
static void check_recovery(machine *m) {
  note("the recovery from %s", fake->faults.failed_call());
  for (size_t i = 0; i < BACKENDS; i++) collect_failures(m->backends[i].backend);
  for (size_t i = 1; i < SLOTS; i++) {
    co_stream_synchronize(m->streams[i]); /* its backend's handle may be gone, and the report not yet made */
    CHECK(co_stream_synchronize(m->streams[i]) != CO_ERR_DEVICE);
  }
  for (const shadowed *mem = m->mems; mem < m->mems + SLOTS; mem++) {
    co_status status = co_sync_in(AS_MEM(mem), 0, mem->bytes, mem->size);
    if (status == CO_ERR_STALE_HANDLE || status == CO_ERR_READ_ONLY) continue;
    OK(status);
    CHECK_MEM(AS_MEM(mem), 0, mem->bytes, mem->size);
  }
}

static void end_export(void *holder) {
  DLManagedTensorVersioned *managed = *(DLManagedTensorVersioned **)holder;
  if (managed) managed->deleter(managed);
}

static void run_operations(void *argument) {
  machine *m = argument;
  open_backends(m);
  fill_slots(m);
  m->exported = new_bytes(sizeof *m->exported, 0);
  defer(end_export, m->exported);
  for (int i = 0; i < MOST_OPERATIONS && m->input < m->input_end; i++) take_operation(m)(m);
  compare_everything(m);
  if (fake->faults.failed_call() && !m->fault_lasts) check_recovery(m);
}

static void run_and_audit(void *argument) {
  fake = fake_cuda_find();
  if (!fake) FAIL("put the fake CUDA driver's folder in LD_LIBRARY_PATH");
  fake->faults.clear();
  uint64_t earlier_violations = fake->faults.violations();
  run_scoped(run_operations, argument);
  machine *m = argument;
  for (const lent_memory *each = m->lent; each < m->lent + m->lent_count; each++) {
    CHECK_EQ(each->releases, 1);
    /* The deleter of an export cannot report that writing back has failed. */
    if (!fake->faults.failed_call()) compare(m, each->bytes, each->shadow, sizeof each->bytes);
  }
  if (fake->faults.live_objects()) fake->faults.print_live_objects();
  CHECK_EQ(fake->faults.live_objects(), 0);
  /* If every wait fails, memory must go back to the driver without one. */
  if (!(m->fault_lasts && fake->faults.failed_call()))
    CHECK_EQ(fake->faults.violations(), earlier_violations);
}

size_t run_input(const uint8_t *input, size_t size) {
  machine m = {.input = input, .input_end = input + size};
  if (run_guarded(run_and_audit, &m) != PASSED) abort();
  return m.bytes_compared;
}
