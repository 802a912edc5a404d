/* Calls every export with each argument spoiled in turn. */
#include "exports.h"

#include <dlfcn.h>
#include <elf.h>
#include <inttypes.h>
#include <link.h>

/* Every parameter in the API is an integer, a pointer or a struct of one integer. The 64-bit ABIs pass the
 * first six of those in the same registers, so one type can call them all. */
typedef co_status any_export(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

enum { OUTPUT_WORDS = 128, UNTOUCHED = 0xa7 };

typedef struct attempt {
  const export_row *row;
  uint64_t outputs[MOST_PARAMETERS][OUTPUT_WORDS];
} attempt;

static void *library(void) {
  void *handle = dlopen("libcoaster.so.0", RTLD_NOW | RTLD_NOLOAD);
  CHECK(handle);
  return handle;
}

/* `changed` may be past the last parameter. */
static co_status call_with(attempt *self, size_t changed, uint64_t value) {
  uint64_t args[MOST_PARAMETERS];
  memset(self->outputs, UNTOUCHED, sizeof self->outputs);
  for (size_t i = 0; i < MOST_PARAMETERS; i++) {
    const parameter *each = &self->row->parameters[i];
    args[i] = i == changed ? value : each->role == OUTPUT ? (uintptr_t)self->outputs[i] : each->value;
  }
  any_export *function = (any_export *)dlsym(library(), self->row->name);
  CHECK(function);
  return function(args[0], args[1], args[2], args[3], args[4], args[5]);
}

static void check_refusal(attempt *self, size_t index, uint64_t value, co_status expected) {
  note("%s with 0x%" PRIx64 " as argument %zu", self->row->name, value, index + 1);
  const char *earlier = new_text("%s", (co_devices(0x5eed, NULL, 0, &(size_t){0}), co_last_error()));
  FAILS(expected, call_with(self, index, value));
  CHECK(strcmp(co_last_error(), earlier) != 0);
  CHECK_FILLED(self->outputs, UNTOUCHED, sizeof self->outputs);
}

static void spoil_handle(attempt *self, size_t index, const handle_set *others, const handle_set *stale) {
  const parameter *each = &self->row->parameters[index];
  if (each->role == HANDLE) check_refusal(self, index, 0, CO_ERR_INVALID_HANDLE);
  foreach (uint64_t, never_issued, 1, 0xdeadbeef, UINT64_MAX)
    check_refusal(self, index, never_issued, CO_ERR_INVALID_HANDLE);
  for (int kind = 0; kind < HANDLE_KINDS; kind++)
    if (kind != each->detail && others->ids[kind])
      check_refusal(self, index, others->ids[kind], CO_ERR_INVALID_HANDLE);
  if (each->detail != DEVICE) check_refusal(self, index, stale->ids[each->detail], CO_ERR_STALE_HANDLE);
}

static void spoil(attempt *self, size_t index, const handle_set *others, const handle_set *stale) {
  const parameter *each = &self->row->parameters[index];
  switch (each->role) {
  case HANDLE:
  case HANDLE_OR_ZERO:
    spoil_handle(self, index, others, stale);
    break;
  case POINTER:
  case OUTPUT:
    check_refusal(self, index, 0, CO_ERR_INVALID_ARGUMENT);
    break;
  case AMOUNT:
    foreach (uint64_t, absurd, SIZE_MAX, SIZE_MAX - 7, SIZE_MAX / 2 + 1)
      check_refusal(self, index, absurd, each->detail);
    break;
  case CONSTANT:
    foreach (uint64_t, unknown, 0x7777, UINT32_MAX)
      check_refusal(self, index, unknown, CO_ERR_INVALID_ARGUMENT);
    break;
  case DESCRIPTOR:
    foreach (uint64_t, closed, -1, INT32_MAX) check_refusal(self, index, closed, CO_ERR_IO);
    break;
  case ANYTHING:
  case END:
    break;
  }
}

typedef struct row_check {
  attempt attempt;
  handle_set others, stale;
} row_check;

static void check_row(void *argument) {
  row_check *check = argument;
  attempt *self = &check->attempt;
  const parameter *parameters = self->row->parameters;
  for (size_t i = 0; i < MOST_PARAMETERS; i++) spoil(self, i, &check->others, &check->stale);
  note("%s with good arguments", self->row->name);
  if (parameters[0].role == HANDLE_OR_ZERO) OK(call_with(self, 0, 0));
  OK(call_with(self, MOST_PARAMETERS, 0));
  for (size_t i = 0; i < MOST_PARAMETERS; i++)
    if (parameters[i].role == OUTPUT && parameters[i].value)
      ((disposer *)parameters[i].value)(self->outputs[i]);
}

typedef struct handle_maker {
  const target *t;
  handle_set made;
} handle_maker;

static void make_handles(void *argument) {
  handle_maker *self = argument;
  self->made = new_handle_set(self->t);
}

TEST(every_export_refuses_every_bad_argument) {
  handle_maker short_lived = {.t = t};
  run_scoped(make_handles, &short_lived);
  row_check check = {.others = new_handle_set(t), .stale = short_lived.made};
  size_t failed_rows = 0;
  for (const export_row *row = new_export_table(t, new_handle_set(t)); row->name; row++) {
    check.attempt.row = row;
    if (row->frameworks >> t->info.framework & 1) failed_rows += run_guarded(check_row, &check) != PASSED;
  }
  note("%s", "the end of the table");
  CHECK_EQ(failed_rows, 0);
}

static void check_symbols_have_rows(const char *image, const Elf64_Shdr *sections, const Elf64_Shdr *table,
                                    const export_row *rows) {
  const Elf64_Sym *symbols = (const Elf64_Sym *)(image + table->sh_offset);
  size_t exported = 0, row_count = 0;
  for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++) {
    if (symbols[i].st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbols[i].st_info) != STT_FUNC) continue;
    const char *name = image + sections[table->sh_link].sh_offset + symbols[i].st_name;
    const export_row *row = rows;
    while (row->name && strcmp(row->name, name) != 0) row++;
    if (!row->name) FAIL("%s is exported but has no row in export_table.c", name);
    exported++;
  }
  while (rows[row_count].name) row_count++;
  CHECK_EQ(exported, row_count);
}

TEST_ONCE(every_export_is_in_the_table) {
  struct link_map *loaded;
  CHECK_EQ(dlinfo(library(), RTLD_DI_LINKMAP, &loaded), 0);
  const char *image = read_text(loaded->l_name);
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff), *table = sections;
  while (table < sections + header->e_shnum && table->sh_type != SHT_DYNSYM) table++;
  CHECK(table < sections + header->e_shnum);
  check_symbols_have_rows(image, sections, table, new_export_table(t, new_handle_set(t)));
}

TEST(backend_config_refuses_bad_devices) {
  co_backend backend;
  foreach (uint64_t, id, 0, UINT64_MAX, t->backend.id) {
    co_device devices[] = {t->device, {id}};
    FAILS(CO_ERR_INVALID_HANDLE,
          co_backend_new(&(co_backend_config){.devices = devices, .device_count = 2}, &backend));
  }
  FAILS(CO_ERR_INVALID_ARGUMENT,
        co_backend_new(&(co_backend_config){.devices = &t->device, .device_count = SIZE_MAX}, &backend));
}
