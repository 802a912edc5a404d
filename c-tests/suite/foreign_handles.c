/* Handles that another copy of the library, or another process, has issued. Each side makes the same calls
 * from the same start, so that nothing but the issuer tells their handles apart. */
#include "suite.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 256 };

typedef struct handles {
  co_backend backend;
  co_mem mem, view, loan, freed;
  co_stream stream;
  co_event event;
  co_tensor tensor;
  co_program program; /* zero on native */
  co_kernel kernel;
} handles;

/* Calls a function of one copy of the library. RTLD_DEFAULT is the copy that this program links to. */
#define IN(library, name, ...) ((__typeof__(&name))dlsym(library, #name))(__VA_ARGS__)

static void do_nothing(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end, (void)args;
}

static handles issue_handles(void *library, const char *device, uint64_t seed) {
  target t = find_target(device);
  own_backend(t.backend);
  new_kernels(&t); /* teaches them to the fake CUDA driver */
  handles made = {0};
  /* A device's handle is the same in every copy, once that copy has listed it. */
  OK(IN(library, co_devices, t.info.framework, NULL, 0, &(size_t){0}));
  OK(IN(library, co_backend_new, &(co_backend_config){.devices = &t.device, .device_count = 1},
        &made.backend));
  OK(IN(library, co_alloc, made.backend, SIZE, &made.mem));
  OK(IN(library, co_sync_in, made.mem, 0, noise(SIZE, seed), SIZE));
  OK(IN(library, co_mem_view, made.mem, 0, SIZE, &made.view));
  OK(IN(library, co_tensor_new, CO_U8, &(size_t){SIZE}, 1, &made.tensor));
  OK(IN(library, co_tensor_acquire, made.tensor, made.backend, CO_DISCARD, &made.loan));
  OK(IN(library, co_copy, made.loan, 0, made.mem, 0, SIZE, CO_BLOCKING));
  OK(IN(library, co_alloc, made.backend, SIZE, &made.freed));
  OK(IN(library, co_free, made.freed));
  OK(IN(library, co_stream_new, made.backend, &made.stream));
  OK(IN(library, co_event_record, made.stream, &made.event));
  if (t.info.framework == CO_NATIVE) {
    OK(IN(library, co_kernel_from_function, made.backend, do_nothing, &made.kernel));
    return made;
  }
  const char *source = source_of(&t);
  OK(IN(library, co_program_new, made.backend, language_of(&t), source, strlen(source), NULL, &made.program));
  OK(IN(library, co_kernel_new, made.program, "ramp", &made.kernel));
  return made;
}

#define REFUSES(name, ...) CHECK_EQ(IN(library, name, __VA_ARGS__), CO_ERR_INVALID_HANDLE)

static void check_memory_is_refused(void *library, const handles *own, co_mem foreign) {
  uint8_t bytes[SIZE] = {0};
  REFUSES(co_mem_get_info, foreign, &(co_mem_info){0});
  REFUSES(co_sync_out, foreign, 0, bytes, SIZE);
  REFUSES(co_sync_out_batch, &(co_segment){foreign, 0, bytes, SIZE}, 1);
  CHECK_FILLED(bytes, 0, SIZE);
  REFUSES(co_sync_in, foreign, 0, bytes, SIZE);
  REFUSES(co_fill, foreign, 0, SIZE, "x", 1, CO_BLOCKING);
  REFUSES(co_copy, own->mem, 0, foreign, 0, SIZE, CO_BLOCKING);
  REFUSES(co_mem_view, foreign, 0, 1, &(co_mem){0});
  REFUSES(co_mem_as_native, foreign, CO_READ, &(void *){NULL});
  REFUSES(co_mem_into_raw, foreign, &(co_raw){0});
  REFUSES(co_free, foreign);
}

static void check_refused(void *library, const handles *own, const handles *foreign) {
  foreach (co_mem, mem, foreign->mem, foreign->view, foreign->loan, foreign->freed)
    check_memory_is_refused(library, own, mem);
  REFUSES(co_alloc, foreign->backend, SIZE, &(co_mem){0});
  REFUSES(co_tensor_evict, own->tensor, foreign->backend);
  REFUSES(co_backend_free, foreign->backend);
  REFUSES(co_fill, own->mem, 0, SIZE, "x", 1, foreign->stream);
  REFUSES(co_stream_synchronize, foreign->stream);
  REFUSES(co_stream_free, foreign->stream);
  REFUSES(co_event_synchronize, foreign->event);
  REFUSES(co_event_free, foreign->event);
  REFUSES(co_tensor_acquire, foreign->tensor, own->backend, CO_DISCARD, &(co_mem){0});
  REFUSES(co_tensor_free, foreign->tensor);
  co_arg args[] = {MEM(own->mem, CO_DISCARD), VALUE(uint32_t, 1)};
  REFUSES(co_launch, foreign->kernel, ITEMS(SIZE), args, COUNT(args), CO_BLOCKING);
  foreach (co_arg, operand, MEM(foreign->mem, CO_DISCARD), TENSOR(foreign->tensor, CO_DISCARD)) {
    args[0] = operand;
    REFUSES(co_launch, own->kernel, ITEMS(SIZE), args, COUNT(args), CO_BLOCKING);
  }
  REFUSES(co_kernel_free, foreign->kernel);
  if (!foreign->program.id) return;
  REFUSES(co_kernel_new, foreign->program, "ramp", &(co_kernel){0});
  REFUSES(co_program_free, foreign->program);
}

/* Each free succeeds only if the handle was still live. */
static void check_untouched_and_free(void *library, const handles *own, uint64_t seed) {
  foreach (co_mem, mem, own->mem, own->view, own->loan) {
    uint8_t bytes[SIZE];
    OK(IN(library, co_sync_out, mem, 0, bytes, SIZE));
    CHECK_BYTES(bytes, noise(SIZE, seed), SIZE);
    OK(IN(library, co_free, mem));
  }
  CHECK_EQ(IN(library, co_free, own->freed), CO_ERR_STALE_HANDLE);
  OK(IN(library, co_kernel_free, own->kernel));
  OK(IN(library, co_program_free, own->program));
  OK(IN(library, co_tensor_free, own->tensor));
  OK(IN(library, co_event_free, own->event));
  OK(IN(library, co_stream_free, own->stream));
  OK(IN(library, co_backend_free, own->backend));
}

static const char *library_path(void) {
  Dl_info found;
  void *function = dlsym(RTLD_DEFAULT, "co_version");
  if (!function || !dladdr(function, &found)) SKIP("the library is linked statically");
  return found.dli_fname;
}

/* The loader knows a library by its file, so a copy of the file is a second library. */
static void *load_copy_of_library(void) {
  int original = own_fd(open(library_path(), O_RDONLY | O_CLOEXEC));
  temp_file copy = new_temp_file_ending(".so");
  while (sendfile(copy.fd, original, NULL, GIB) > 0) continue;
  void *library = dlopen(copy.path, RTLD_NOW | RTLD_LOCAL);
  if (!library) FAIL("%s", dlerror());
  CHECK(dlsym(library, "co_version") != dlsym(RTLD_DEFAULT, "co_version"));
  return library;
}

static void swap_between_copies(void *device) {
  void *libraries[] = {load_copy_of_library(), load_copy_of_library(), RTLD_DEFAULT};
  handles issued[COUNT(libraries)];
  for (size_t i = 0; i < COUNT(libraries); i++) issued[i] = issue_handles(libraries[i], device, i);
  for (size_t i = 0; i < COUNT(libraries); i++)
    for (size_t j = 0; j < COUNT(libraries); j++)
      if (i != j) check_refused(libraries[i], &issued[i], &issued[j]);
  for (size_t i = 0; i < COUNT(libraries); i++) check_untouched_and_free(libraries[i], &issued[i], i);
}

/* Processes leave their handles in this file, each in place of the last one's. */
static const char *mailbox(void) { return getenv("COASTER_TEST_MAILBOX"); }

static void post_handles(void *device) {
  handles own = issue_handles(RTLD_DEFAULT, device, 1);
  CHECK_EQ(write(own_fd(open(mailbox(), O_WRONLY | O_CLOEXEC)), &own, sizeof own), sizeof own);
  check_untouched_and_free(RTLD_DEFAULT, &own, 1);
}

static void refuse_posted_handles(void *device) {
  handles own = issue_handles(RTLD_DEFAULT, device, 2), foreign;
  CHECK_EQ(read(own_fd(open(mailbox(), O_RDONLY | O_CLOEXEC)), &foreign, sizeof foreign), sizeof foreign);
  check_refused(RTLD_DEFAULT, &own, &foreign);
  check_untouched_and_free(RTLD_DEFAULT, &own, 2);
}

static void run_forked(void (*body)(void *), void *device) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) _exit(run_guarded(body, device) != PASSED);
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(exit_status(status), 0);
}

/* The library is in use before the forks. Drivers are not, so that the children may start them. */
static void swap_across_forks(void *device) {
  new_mem(new_host()->backend, SIZE);
  run_forked(post_handles, device);
  note("a child's handles in its sibling");
  run_forked(refuse_posted_handles, device);
  note("a child's handles in its parent");
  refuse_posted_handles(device);
}

#define CHILD_RUNNING(body)                                                                                  \
  CHILD(child_to_##body) { return run_guarded(body, (void *)device) != PASSED; }

CHILD_RUNNING(swap_between_copies)
CHILD_RUNNING(post_handles)
CHILD_RUNNING(refuse_posted_handles)
CHILD_RUNNING(swap_across_forks)

static void run_with_mailbox(const char *name, const target *t, temp_file box) {
  library_path();
  const char *environment[] = {new_text("COASTER_TEST_MAILBOX=%s", box.path), NULL};
  child_result child = run_child(name, t, environment);
  if (child.status != 0) FAIL("status %d:\n%s%s", child.status, child.out, child.err);
}

TEST(handles_of_another_copy_of_the_library_are_invalid) {
  run_with_mailbox("child_to_swap_between_copies", t, new_temp_file());
}

TEST(handles_of_another_process_are_invalid) {
  temp_file box = new_temp_file();
  run_with_mailbox("child_to_post_handles", t, box);
  run_with_mailbox("child_to_refuse_posted_handles", t, box);
}

TEST(handles_of_a_forked_child_are_invalid) {
  run_with_mailbox("child_to_swap_across_forks", t, new_temp_file());
}
