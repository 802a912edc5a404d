/* Statuses, device lists and the rules by which a backend picks its devices. */
#include "suite.h"

#include <stdio.h>

typedef struct device_list {
  co_device devices[MAX_TARGETS];
  size_t count;
} device_list;

static co_device_info device_info(co_device device) {
  co_device_info info;
  OK(co_device_get_info(device, &info));
  return info;
}

static device_list devices_in(co_framework framework) {
  device_list list = {0};
  co_status status = co_devices(framework, list.devices, MAX_TARGETS, &list.count);
  if (status != CO_ERR_UNAVAILABLE) OK(status);
  CHECK_LE(list.count, MAX_TARGETS);
  return list;
}

static device_list devices_of(co_backend backend) {
  device_list list = {0};
  OK(co_backend_devices(backend, list.devices, MAX_TARGETS, &list.count));
  return list;
}

static void check_same_devices(device_list actual, device_list expected) {
  CHECK_EQ(actual.count, expected.count);
  CHECK_BYTES(actual.devices, expected.devices, expected.count * sizeof(co_device));
}

static bool satisfies(co_device device, const co_backend_config *config) {
  co_device_info info = device_info(device);
  return (!config->device_type || info.type == config->device_type) &&
         (!config->platforms || info.platform == config->platforms[0]);
}

/* The matching devices of the first platform with a matching GPU, else of the first with any match. */
static device_list expected_choice(const co_backend_config *config) {
  device_list all = devices_in(config->framework), choice = {0};
  const co_device *leader = NULL;
  foreach (bool, needs_gpu, true, false)
    for (size_t i = 0; i < all.count && !leader; i++)
      if (satisfies(all.devices[i], config) &&
          (!needs_gpu || device_info(all.devices[i]).type == CO_DEVICE_GPU))
        leader = &all.devices[i];
  for (size_t i = 0; leader && i < all.count; i++)
    if (satisfies(all.devices[i], config) &&
        device_info(all.devices[i]).platform == device_info(*leader).platform)
      choice.devices[choice.count++] = all.devices[i];
  return choice;
}

static void check_choice(co_backend_config config) {
  device_list expected = expected_choice(&config);
  co_backend backend;
  if (expected.count == 0)
    FAILS(CO_ERR_UNAVAILABLE, co_backend_new(&config, &backend));
  else
    check_same_devices(devices_of(new_backend(config)), expected);
}

static co_framework best_framework(void) {
  if (devices_in(CO_CUDA).count > 0) return CO_CUDA;
  co_backend_config opencl_gpu = {.framework = CO_OPENCL, .device_type = CO_DEVICE_GPU};
  return expected_choice(&opencl_gpu).count > 0 ? CO_OPENCL : CO_NATIVE;
}

TEST_ONCE(statuses_have_distinct_names) {
  for (co_status a = CO_OK; a <= CO_ERR_INTERNAL + 1; a++)
    for (co_status b = CO_OK; b < a; b++) CHECK(strcmp(co_status_name(a), co_status_name(b)) != 0);
  CHECK_CONTAINS(co_status_name(CO_ERR_STALE_HANDLE), "STALE_HANDLE");
  foreach (co_status, unknown, -1, INT32_MIN, INT32_MAX) CHECK(co_status_name(unknown)[0]);
}

TEST_ONCE(version_has_three_numbers) {
  unsigned major, minor, patch;
  CHECK_EQ(sscanf(co_version(), "%u.%u.%u", &major, &minor, &patch), 3);
}

static void fail_with_own_number(size_t index, void *backend) {
  CHECK_EQ(strlen(co_last_error()), 0);
  co_mem mem = new_mem(*(co_backend *)backend, 8), view;
  for (int round = 0; round < 100; round++) {
    FAILS(CO_ERR_OUT_OF_RANGE, co_mem_view(mem, 7000 + index, 1, &view));
    CHECK_EQ(info_of(mem).size, 8);
    SAYS_NUMBER(7000 + index);
  }
}

TEST_ONCE(last_error_belongs_to_its_thread_and_survives_success) {
  run_threads(4, fail_with_own_number, (void *)&t->backend);
}

TEST_TOGETHER(device_lists_agree_and_keep_their_handles) {
  device_list all = devices_in(CO_AUTO);
  size_t total = 0;
  foreach (co_framework, framework, CO_NATIVE, CO_OPENCL, CO_CUDA) {
    device_list part = devices_in(framework);
    for (size_t i = 0; i < part.count; i++) {
      CHECK_EQ(device_info(part.devices[i]).framework, framework);
      CHECK(memmem(all.devices, sizeof all.devices, &part.devices[i], sizeof(co_device)));
    }
    total += part.count;
  }
  CHECK_EQ(total, all.count);
  check_same_devices(devices_in(CO_AUTO), all);
}

TEST_ONCE(lists_report_the_whole_count_and_respect_capacity) {
  co_device two[2] = {{7}, {7}};
  size_t count = 0;
  OK(co_devices(CO_AUTO, NULL, 0, &count));
  CHECK_EQ(count, devices_in(CO_AUTO).count);
  OK(co_devices(CO_AUTO, two, 1, &count));
  CHECK_EQ(count, devices_in(CO_AUTO).count);
  CHECK(two[0].id != 7 && two[1].id == 7);
  OK(co_backend_devices(t->backend, NULL, 0, &count));
  CHECK_EQ(count, 1);
}

TEST(device_info_is_complete) {
  co_device_info info;
  memset(&info, 0xff, sizeof info);
  OK(co_device_get_info(t->device, &info));
  CHECK(info.name[0] && memchr(info.name, 0, sizeof info.name));
  CHECK(memchr(info.platform_name, 0, sizeof info.platform_name));
  CHECK(info.type >= CO_DEVICE_CPU && info.type <= CO_DEVICE_OTHER);
  CHECK(info.compute_units > 0 && info.max_alloc_bytes > 0);
  CHECK_LE(info.max_alloc_bytes, info.memory_bytes);
  CHECK_EQ(info.raw != NULL, info.framework == CO_OPENCL);
  CHECK_FILLED(info.reserved, 0, sizeof info.reserved);
  if (info.framework != CO_OPENCL) {
    CHECK_EQ(info.platform, 0);
    CHECK_EQ(info.type, info.framework == CO_CUDA ? CO_DEVICE_GPU : CO_DEVICE_CPU);
    return;
  }
  cl_uint units;
  CHECK_EQ(CL(clGetDeviceInfo)(info.raw, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL),
           CL_SUCCESS);
  CHECK_EQ(info.compute_units, units);
}

TEST_TOGETHER(default_backend_takes_the_best_framework) {
  if (getenv("COASTER_FRAMEWORK")) SKIP("COASTER_FRAMEWORK is set");
  co_backend from_null;
  OK(co_backend_new(NULL, &from_null));
  device_list chosen = devices_of(own_backend(from_null));
  CHECK_EQ(device_info(chosen.devices[0]).framework, best_framework());
  check_same_devices(devices_of(new_backend((co_backend_config){0})), chosen);
}

TEST_TOGETHER(selection_by_framework_and_device_type) {
  foreach (co_framework, framework, CO_NATIVE, CO_OPENCL, CO_CUDA)
    foreach (co_device_type, type, CO_DEVICE_ANY, CO_DEVICE_CPU, CO_DEVICE_GPU, CO_DEVICE_ACCELERATOR,
             CO_DEVICE_OTHER) {
      note("%s, type 0x%x", framework_name(framework), type);
      check_choice((co_backend_config){.framework = framework, .device_type = type});
    }
  co_backend cpu = new_backend((co_backend_config){.device_type = CO_DEVICE_CPU});
  CHECK_EQ(device_info(devices_of(cpu).devices[0]).type, CO_DEVICE_CPU);
}

TEST_ON(ON_OPENCL, selection_by_platform) {
  foreach (uint32_t, platform, t->info.platform, 9999)
    foreach (co_device_type, type, CO_DEVICE_ANY, CO_DEVICE_CPU, CO_DEVICE_GPU)
      check_choice((co_backend_config){
          .framework = CO_OPENCL, .device_type = type, .platforms = &platform, .platform_count = 1});
}

TEST(selection_by_device_needs_no_framework) {
  co_backend backend = new_backend((co_backend_config){.devices = &t->device, .device_count = 1});
  check_same_devices(devices_of(backend), (device_list){{t->device}, 1});
}

TEST(conflicting_and_unknown_settings_are_refused) {
  co_backend backend = {7};
  const co_backend_config named = {.devices = &t->device, .device_count = 1};
  co_backend_config configs[] = {named, named, named};
  configs[0].device_type = t->info.type;
  configs[1].platforms = &t->info.platform;
  configs[1].platform_count = 1;
  configs[2].framework = t->info.framework == CO_NATIVE ? CO_OPENCL : CO_NATIVE;
  for (size_t i = 0; i < COUNT(configs); i++)
    FAILS(CO_ERR_CONFLICTING_CONFIG, co_backend_new(&configs[i], &backend));

  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.framework = 77}, &backend));
  SAYS_NUMBER(77);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.device_type = CO_CUDA}, &backend));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.reserved[7] = 1}, &backend));
  SAYS("reserved");
  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.device_count = 1}, &backend));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.platform_count = 1}, &backend));
  CHECK_EQ(backend.id, 7);
}

static void check_selected_shares_pool(co_backend both, const target *second) {
  co_backend selected, again;
  FAILS(CO_ERR_OUT_OF_RANGE, co_backend_select(both, devices_of(both).count, &selected));
  size_t index = devices_of(both).count - 1;
  OK(co_backend_select(both, index, &selected));
  own_backend(selected);
  OK(co_backend_select(both, index, &again));
  own_backend(again);
  check_same_devices(devices_of(selected), (device_list){{second->device}, 1});
  co_mem mem = new_mem_holding(selected, noise(KIB, 1), KIB), refused;
  CHECK_EQ(info_of(mem).device.id, second->device.id);
  new_mem(selected, 10 * MIB);
  CHECK_EQ(stats_of(again).live_bytes, 10 * MIB + KIB);
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(again, 10 * MIB, &refused));
  OK(co_backend_free(both));
  CHECK_MEM(mem, 0, noise(KIB, 1), KIB);
}

TEST_PAIR(backend_of_two_devices_needs_one_platform) {
  co_device devices[] = {t->device, u->device};
  bool distinct = t->device.id != u->device.id;
  co_backend_config config = {.devices = devices, .device_count = 1 + distinct, .memory_limit = 16 * MIB};
  co_backend both;
  if (t->info.framework != u->info.framework || t->info.platform != u->info.platform) {
    FAILS(CO_ERR_CONFLICTING_CONFIG, co_backend_new(&config, &both));
    return;
  }
  both = new_backend(config);
  check_same_devices(devices_of(both), (device_list){{t->device, u->device}, 1 + distinct});
  CHECK_EQ(info_of(new_mem(both, distinct ? 10 * MIB : 0)).device.id, t->device.id);
  check_selected_shares_pool(both, u);
}

CHILD(print_default_framework) {
  co_backend backend;
  co_status status = co_backend_new(NULL, &backend);
  if (status != CO_OK)
    fputs(co_last_error(), stdout);
  else
    fputs(framework_name(device_info(devices_of(backend).devices[0]).framework), stdout);
  OK(co_backend_new(&(co_backend_config){.framework = CO_NATIVE}, &backend));
  return status;
}

TEST(environment_chooses_the_framework_in_any_case) {
  const char *setting = (const char *[]){NULL, "Native", "OpenCL", "CUDA"}[t->info.framework];
  const char *environment[] = {new_text("COASTER_FRAMEWORK=%s", setting), NULL};
  child_result child = run_child("print_default_framework", NULL, environment);
  CHECK_CONTAINS(child.out, framework_name(t->info.framework));
  CHECK_EQ(child.status, CO_OK);
}

TEST_ONCE(environment_with_an_unknown_framework_is_refused) {
  child_result child =
      run_child("print_default_framework", NULL, (const char *[]){"COASTER_FRAMEWORK=metal", NULL});
  CHECK_CONTAINS(child.out, "COASTER_FRAMEWORK");
  CHECK_CONTAINS(child.out, "metal");
  CHECK_EQ(child.status, CO_ERR_INVALID_ARGUMENT);
}
