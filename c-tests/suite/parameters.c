/* What a kernel's code demands of a launch: the types of its parameters, and its group. */
#include "suite.h"

#include <fake_cuda.h>

typedef struct type_case {
  const char *type; /* the parameter, in OpenCL C and CUDA C alike */
  size_t size;      /* of a value; 0 for a pointer */
  co_dtype passes[6];
} type_case;

static const struct {
  co_dtype code;
  const char *name;
} dtypes[] = {{CO_U16, "uint16"},
              {CO_I16, "int16"},
              {CO_U32, "uint32"},
              {CO_I32, "int32"},
              {CO_U64, "uint64"},
              {CO_I64, "int64"},
              {CO_F16, "float16"},
              {CO_BF16, "bfloat16"},
              {CO_F32, "float32"},
              {CO_F64, "float64"},
              {CO_C64, "complex64"},
              {CO_C128, "complex128"},
              {CO_BOOL, "bool"},
              {CO_F8_E4M3, "float8_e4m3fn"},
              {CO_F8_E5M2, "float8_e5m2"},
              {CO_U8, "uint8"},
              {CO_I8, "int8"}};
enum { EVERY_DTYPE = 1 };

static bool passes(const type_case *c, co_dtype dtype) {
  for (size_t i = 0; i < COUNT(c->passes); i++)
    if (c->passes[i] == dtype || c->passes[i] == EVERY_DTYPE) return true;
  return dtype == CO_U8 || dtype == CO_I8;
}

static void do_nothing(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end, (void)args;
}

/* A kernel with one parameter and an empty body. */
static co_kernel empty_kernel(const target *t, co_program program, const char *name, size_t size) {
  const fake_cuda *fake = t->info.framework == CO_CUDA ? fake_cuda_find() : NULL;
  if (fake) fake->define_kernel(name, do_nothing, &size, 1);
  return new_kernel(program, name);
}

static co_tensor new_typed_tensor(co_dtype dtype) {
  co_tensor tensor;
  OK(co_tensor_new(dtype, (size_t[]){16}, 1, &tensor));
  return own_tensor(tensor);
}

static co_status launch_as(co_kernel kernel, co_arg arg, co_dtype dtype) {
  return co_launch_typed(kernel, ITEMS(1), &arg, &dtype, 1, CO_BLOCKING);
}

static void check_verdict(const type_case *c, size_t dtype, co_status status) {
  if (passes(c, dtypes[dtype].code)) {
    OK(status);
    return;
  }
  FAILS(CO_ERR_INVALID_ARGUMENT, status);
  SAYS("argument 0");
  SAYS(new_text("type %s,", dtypes[dtype].name));
  SAYS(new_text("%.*s", (int)strcspn(c->type, " *"), c->type));
}

/* Tries every dtype as a value, or as a tensor and as memory. What has no stated type always passes. */
static void check_case(const target *t, co_kernel kernel, const type_case *c) {
  co_arg plain = MEM(new_mem(t->backend, 256), CO_READ);
  if (c->size) plain = (co_arg){.value = new_bytes(c->size, 0), .size = c->size};
  for (size_t i = 0; i < COUNT(dtypes); i++) {
    note("%s for %s", dtypes[i].name, c->type);
    check_verdict(c, i, launch_as(kernel, plain, dtypes[i].code));
    if (c->size) continue;
    co_tensor tensor = new_typed_tensor(dtypes[i].code);
    check_verdict(c, i, LAUNCH(kernel, ITEMS(1), CO_BLOCKING, TENSOR(tensor, CO_READ)));
    OK(launch_as(kernel, TENSOR(tensor, CO_READ), CO_U8));
    OK(LAUNCH(kernel, ITEMS(1), CO_BLOCKING, MEM(new_loan(tensor, t->backend, CO_READ), CO_READ)));
  }
  OK(launch_as(kernel, plain, 0));
}

/* The fake driver runs no machine code, so it gets PTX. Nor has it the driver's cache, which NVRTC would use.
 */
static co_program new_cuda_c_program(const target *t, const char *source) {
  co_program program;
  const char *flags = fake_cuda_find() ? "-arch=compute_75 --no-cache" : NULL;
  co_status status = co_program_new(t->backend, CO_CUDA_C, source, strlen(source), flags, &program);
  if (status == CO_ERR_UNAVAILABLE) SKIP("NVRTC is absent");
  if (status == CO_ERR_BUILD && strstr(co_last_error(), "--no-cache")) SKIP("this NVRTC has no --no-cache");
  OK(status);
  return own_program(program);
}

static void check_cases(const target *t, const char *source, const type_case *cases, size_t count) {
  bool is_cuda = t->info.framework == CO_CUDA;
  for (size_t i = 0; i < count; i++)
    source =
        new_text("%s\n%s void typed_%zu(%s%s x) {}", source, is_cuda ? "extern \"C\" __global__" : "kernel",
                 i, is_cuda || cases[i].size ? "" : "global ", cases[i].type);
  co_program program =
      is_cuda ? new_cuda_c_program(t, source) : new_program(t, CO_OPENCL_C, source, strlen(source), NULL);
  for (size_t i = 0; i < count; i++)
    check_case(t, empty_kernel(t, program, new_text("typed_%zu", i), cases[i].size), &cases[i]);
}

TEST_ON(ON_DRIVERS, what_the_kernel_would_misread_is_refused) {
  const type_case cases[] = {
      {"float *", 0, {CO_F32, CO_C64}},
      {"float const volatile *__restrict", 0, {CO_F32, CO_C64}},
      {"float2 *", 0, {CO_F32, CO_C64}},
      {"double2 *", 0, {CO_F64, CO_C128}},
      {"int *", 0, {CO_I32, CO_U32}},
      {"uint4 *", 0, {CO_I32, CO_U32}},
      {"long *", 0, {CO_I64, CO_U64}},
      {"short *", 0, {CO_I16, CO_U16}},
      {"ushort2 *", 0, {CO_I16, CO_U16, CO_F16, CO_BF16}},
      {"void *", 0, {EVERY_DTYPE}},
      {"char *", 0, {EVERY_DTYPE}},
      {"uchar4 *", 0, {EVERY_DTYPE}},
      {"struct pair *", 0, {EVERY_DTYPE}},
      {"float", 4, {CO_F32, CO_C64}},
      {"float2", 8, {CO_F32, CO_C64}},
      {"double", 8, {CO_F64, CO_C128}},
      {"int", 4, {CO_I32, CO_U32}},
      {"long", 8, {CO_I64, CO_U64}},
      {"struct pair", 8, {EVERY_DTYPE}},
  };
  check_cases(t, "struct pair { int first; float second; };", cases, COUNT(cases));
}

TEST_ON(ON_OPENCL, opencl_half_is_not_misread) {
  check_cases(t, "", &(type_case){"half *", 0, {CO_F16, CO_U16}}, 1);
}

TEST_ON(ON_CUDA, cuda_c_types_are_not_misread) {
  const type_case cases[] = {
      {"__half *", 0, {CO_F16, CO_U16}},    {"__nv_bfloat162 *", 0, {CO_BF16, CO_U16}},
      {"__nv_fp8_e4m3 *", 0, {CO_F8_E4M3}}, {"bool *", 0, {CO_BOOL}},
      {"float **", 0, {CO_I64, CO_U64}},    {"float16 *", 0, {EVERY_DTYPE}},
  };
  check_cases(t, "struct __half; struct __nv_bfloat162; struct __nv_fp8_e4m3; class float16;", cases,
              COUNT(cases));
}

TEST_ON(ON_CUDA, typedefs_templates_and_addresses_are_not_misread) {
  co_program program = new_cuda_c_program(t, "typedef float real;\n"
                                             "extern \"C\" __global__ void aliased(real *x) {}\n"
                                             "template <class T> __global__ void generic(T *x) {}\n"
                                             "template __global__ void generic(int *); // no newline");
  co_kernel aliased = empty_kernel(t, program, "aliased", 0);
  check_case(t, aliased, &(type_case){"float *", 0, {CO_F32, CO_C64}});
  check_case(t, aliased, &(type_case){"float *", 8, {CO_I64, CO_U64}});
  check_case(t, empty_kernel(t, program, "_Z7genericIiEvPT_", 0), &(type_case){"int *", 0, {CO_I32, CO_U32}});
}

TEST_ON(ON_CUDA, values_for_a_kernel_in_a_namespace_are_not_misread) {
  co_program program =
      new_cuda_c_program(t, "namespace n { extern \"C\" __global__ void inner(float x) {} }");
  co_kernel inner = empty_kernel(t, program, "inner", 4);
  OK(launch_as(inner, VALUE(float, 3), CO_F32));
  FAILS(CO_ERR_INVALID_ARGUMENT, launch_as(inner, VALUE(int32_t, 3), CO_I32));
}

static co_program new_ptx_program(const target *t, const char *entry) {
  const char *source = new_text(".version 6.3\n.target sm_50\n.address_size 64\n.visible .entry %s\n", entry);
  return new_program(t, CO_CUDA_BINARY, source, strlen(source), NULL);
}

TEST_ON(ON_CUDA, values_for_ptx_are_not_misread) {
  const type_case cases[] = {{".f32", 4, {CO_F32, CO_C64}},
                             {".u32", 4, {CO_I32, CO_U32}},
                             {".b32", 4, {EVERY_DTYPE}},
                             {".u64", 0, {EVERY_DTYPE}},
                             {".f64", 8, {CO_F64, CO_C128}}};
  co_kernel kernel;
  for (size_t i = 0; i < COUNT(cases); i++) {
    co_program program = new_ptx_program(t, new_text("typed(.param %s x) { ret; }", cases[i].type));
    check_case(t, kernel = empty_kernel(t, program, "typed", cases[i].size), &cases[i]);
  }
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(kernel, ITEMS(1), CO_BLOCKING, MEM(new_mem(t->backend, 8), CO_READ)));
  SAYS("is memory, but the parameter is .f64");
}

TEST(unknown_dtype_of_an_argument_is_refused) {
  co_arg args[] = {MEM(new_mem(t->backend, 4), CO_DISCARD), VALUE(uint32_t, 1)};
  FAILS(CO_ERR_INVALID_ARGUMENT,
        co_launch_typed(new_kernels(t).ramp, ITEMS(4), args, (co_dtype[]){0, 7}, 2, CO_BLOCKING));
  SAYS("co_dtype");
}

/* The real driver refuses any other group. A grid that this one does not divide shows which was chosen. */
TEST_ON(ON_CUDA, ptx_runs_in_the_group_that_it_requires) {
  co_program program = new_ptx_program(t, "grouped(.param .u32 x) .reqntid 24, 2 { ret; }");
  co_kernel kernel = empty_kernel(t, program, "grouped", 4);
  co_arg value = VALUE(uint32_t, 0);
  OK(LAUNCH(kernel, ITEMS(96, 4), CO_BLOCKING, value));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(kernel, ITEMS(64, 4), CO_BLOCKING, value));
  SAYS("[24, 2, 1] does not divide");
  co_grid other = {.global = {96, 4}, .local = {48}};
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(kernel, &other, CO_BLOCKING, value));
  SAYS("required [24, 2, 1]");
}

/* NVIDIA promises only 256 items for each kernel. */
TEST_ON(ON_OPENCL, opencl_runs_groups_of_1024) {
  const char *source =
      "kernel void group_size(global uint *out) { out[get_global_id(0)] = get_local_size(0); }";
  co_kernel kernel = new_kernel(new_program(t, CO_OPENCL_C, source, strlen(source), NULL), "group_size");
  co_mem out = new_mem(t->backend, 4 * 1024);
  co_grid grid = {.global = {1024}, .local = {1024}};
  co_status status = LAUNCH(kernel, &grid, CO_BLOCKING, MEM(out, CO_DISCARD));
  if (status != CO_OK && !strstr(t->info.name, "NVIDIA") && strstr(co_last_error(), "local size"))
    SKIP("this device has smaller groups");
  OK(status);
  CHECK_MEM(out, 4 * 1023, &(uint32_t){1024}, 4);
}

/* A group of 1,024 has 64 registers for each item, and this kernel keeps 128 numbers. */
TEST_ON(ON_OPENCL, opencl_names_the_group_that_needs_too_many_registers) {
  if (!strstr(t->info.name, "NVIDIA")) SKIP("only NVIDIA's GPUs are known to run out of registers here");
  const char *source = "kernel void greedy(global volatile float *x) {\n"
                       "  float kept[128];\n"
                       "  #pragma unroll\n"
                       "  for (int i = 0; i < 128; i++) kept[i] = x[get_local_id(0) + i];\n"
                       "  #pragma unroll\n"
                       "  for (int i = 0; i < 128; i++) x[get_local_id(0) + i] = kept[127 - i];\n"
                       "}";
  co_kernel kernel = new_kernel(new_program(t, CO_OPENCL_C, source, strlen(source), NULL), "greedy");
  co_arg x = MEM(new_mem(t->backend, 8 * KIB), CO_READ_WRITE);
  co_grid large = {.global = {1024}, .local = {1024}}, small = {.global = {1024}, .local = {128}};
  co_status status = LAUNCH(kernel, &large, CO_BLOCKING, x);
  if (status == CO_OK) SKIP("the compiler made do with fewer registers");
  FAILS(CO_ERR_INVALID_ARGUMENT, status);
  SAYS("[1024, 1, 1] is too large");
  OK(LAUNCH(kernel, &small, CO_BLOCKING, x));
}
