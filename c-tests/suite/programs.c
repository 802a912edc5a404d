/* Building programs from every language. */
#include "launches.h"

#include <fake_cuda.h>
#include <stdio.h>
#include <sys/stat.h>

/* As an editor on Windows would save it. */
static const char *with_bom_and_crlf(const char *source) {
  char *saved = new_bytes(2 * strlen(source) + 4, 0), *end = stpcpy(saved, "\xef\xbb\xbf");
  for (; *source; source++) {
    if (*source == '\n') *end++ = '\r';
    *end++ = *source;
  }
  return saved;
}

static void check_source(const target *t, co_language language, const char *source, size_t size) {
  char *unterminated = new_copy(source, size);
  co_program program = new_program(t, language, unterminated, size, NULL);
  memset(unterminated, '?', size);
  check_kernels(t, kernels_of(program));
}

static void check_build_log(const target *t, co_language language, const char *source, const char *cause) {
  co_program program = {7};
  FAILS(CO_ERR_BUILD, co_program_new(t->backend, language, source, strlen(source), NULL, &program));
  SAYS(cause);
  CHECK_EQ(program.id, 7);
}

static void check_option_reaches_compiler(const target *t, co_language language, const char *source) {
  co_kernel store =
      new_kernel(new_program(t, language, source, strlen(source), "-DTENS=40  -DONES=2"), "store");
  co_mem out = new_mem(t->backend, 4);
  OK(LAUNCH(store, ITEMS(1), CO_BLOCKING, MEM(out, CO_DISCARD)));
  CHECK_MEM(out, 0, &(int32_t){42}, 4);
  co_program refused;
  FAILS(CO_ERR_BUILD,
        co_program_new(t->backend, language, source, strlen(source), "--no-such-option", &refused));
}

TEST_ON(ON_DRIVERS, source_may_have_a_bom_crlf_or_a_terminator) {
  const char *saved = with_bom_and_crlf(source_of(t));
  check_source(t, language_of(t), saved, strlen(saved));
  check_source(t, language_of(t), source_of(t), strlen(source_of(t)) + 1);
}

TEST_ON(ON_OPENCL, opencl_c_takes_options_and_gives_its_log) {
  check_option_reaches_compiler(t, CO_OPENCL_C, "kernel void store(global int *out) { *out = TENS + ONES; }");
  check_build_log(t, CO_OPENCL_C, "kernel void broken(global int *out) { *out = never_declared; }",
                  "never_declared");
}

TEST_ON(ON_CUDA, bad_ptx_gives_the_drivers_log) {
  check_build_log(t, CO_CUDA_BINARY,
                  ".version 6.3\n.target sm_50\n.address_size 64\n.visible .entry broken() {\n", "ptxas");
  co_program program;
  FAILS(CO_ERR_BUILD, co_program_new(t->backend, CO_CUDA_BINARY, "not a program", 13, NULL, &program));
}

TEST_ON(ON_CUDA, cuda_c_compiles_through_nvrtc) {
  co_program program;
  const char *saved = with_bom_and_crlf(cuda_source);
  if (fake_cuda_find()) SKIP("the fake driver runs no machine code");
  co_status status = co_program_new(t->backend, CO_CUDA_C, saved, strlen(saved), NULL, &program);
  if (status == CO_ERR_UNAVAILABLE) {
    CHECK(strcasestr(co_last_error(), "nvrtc"));
    SKIP("NVRTC is absent, as the library says");
  }
  OK(status);
  check_kernels(t, kernels_of(own_program(program)));
  check_option_reaches_compiler(t, CO_CUDA_C,
                                "extern \"C\" __global__ void store(int *out) { *out = TENS + ONES; }");
  check_build_log(t, CO_CUDA_C, "__global__ void broken(int *out) { *out = never_declared; }",
                  "never_declared");
}

TEST_ON(ON_CUDA, cuda_c_without_nvrtc_says_so) {
  co_program program;
  co_status status = co_program_new(t->backend, CO_CUDA_C, "?", 1, NULL, &program);
  if (status == CO_ERR_BUILD) SKIP("NVRTC is present");
  FAILS(CO_ERR_UNAVAILABLE, status);
  CHECK(strcasestr(co_last_error(), "nvrtc"));
}

/* Assembles the suite's PTX, which is far quicker than compiling CUDA C. */
static void check_nvcc_output(const target *t, const char *format) {
  enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
  if (fake_cuda_find()) SKIP("the fake driver runs no machine code");
  if (system("command -v nvcc >/dev/null") != 0) SKIP("nvcc is not on the PATH");
  int device, major, minor;
  CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
  CHECK_EQ(CU(cuDeviceGetAttribute)(&major, COMPUTE_CAPABILITY_MAJOR, device), 0);
  CHECK_EQ(CU(cuDeviceGetAttribute)(&minor, COMPUTE_CAPABILITY_MINOR, device), 0);
  temp_file ptx = new_temp_file_ending(".ptx"), output = new_temp_file();
  CHECK(dprintf(ptx.fd, "%s", ptx_source) > 0);
  CHECK(setenv("SUITE_PTX", ptx.path, 1) == 0 && setenv("SUITE_IMAGE", output.path, 1) == 0);
  CHECK_EQ(
      system(new_text("nvcc --%s -arch=sm_%d%d \"$SUITE_PTX\" -o \"$SUITE_IMAGE\"", format, major, minor)),
      0);
  struct stat image;
  CHECK_EQ(stat(output.path, &image), 0);
  check_source(t, CO_CUDA_BINARY, read_text(output.path), image.st_size);
  co_program program;
  FAILS(CO_ERR_BUILD, co_program_new(t->backend, CO_CUDA_BINARY, new_copy(read_text(output.path), 200), 200,
                                     NULL, &program));
}

TEST_ON(ON_CUDA, cubin_loads_unless_cut_short) { check_nvcc_output(t, "cubin"); }
TEST_ON(ON_CUDA, fatbin_loads_unless_cut_short) { check_nvcc_output(t, "fatbin"); }

TEST_ON(ON_DRIVERS, unknown_kernel_name_is_named) {
  co_program program = new_program(t, language_of(t), source_of(t), strlen(source_of(t)), "");
  co_kernel kernel = {7};
  foreach (const char *, name, "", "AXPY", "no_such_kernel") {
    FAILS(CO_ERR_INVALID_ARGUMENT, co_kernel_new(program, name, &kernel));
    SAYS(name);
  }
  CHECK_EQ(kernel.id, 7);
}

static void do_nothing(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end, (void)args;
}

TEST(language_must_suit_the_backend) {
  co_program program;
  co_kernel kernel;
  foreach (co_language, language, CO_OPENCL_C, CO_CUDA_C, CO_CUDA_BINARY)
    if (t->info.framework != (language == CO_OPENCL_C ? CO_OPENCL : CO_CUDA))
      FAILS(CO_ERR_WRONG_BACKEND, co_program_new(t->backend, language, "x", 1, NULL, &program));
  if (t->info.framework != CO_NATIVE)
    FAILS(CO_ERR_WRONG_BACKEND, co_kernel_from_function(t->backend, do_nothing, &kernel));
}
