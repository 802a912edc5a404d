/* Devices and backends. A device is a plain integer, since its handle is never freed. */
#include "core.h"

static PyObject *describe_device(co_device device) {
  co_device_info info;
  if (!CALL(co_device_get_info(device, &info))) return NULL;
  return Py_BuildValue("KIIssIIKKK", device.id, info.framework, info.type, info.name, info.platform_name,
                       info.platform, info.ordinal, info.compute_units, info.memory_bytes,
                       info.max_alloc_bytes);
}

/* The devices of backend, or those of framework if backend is zero. */
static bool list_devices(co_backend backend, co_framework framework, co_device *out, size_t *count) {
  return CALL(backend.id ? co_backend_devices(backend, out, *count, count)
                         : co_devices(framework, out, *count, count));
}

static PyObject *describe_devices(co_backend backend, co_framework framework) {
  size_t count = 0;
  if (!list_devices(backend, framework, NULL, &count)) return NULL;
  co_device devices[count + 1];
  if (!list_devices(backend, framework, devices, &count)) return NULL;
  PyObject *list = PyList_New(count);
  for (size_t i = 0; list && i < count; i++) {
    PyObject *description = describe_device(devices[i]);
    if (!description || PyList_SetItem(list, i, description) < 0) Py_CLEAR(list);
  }
  return list;
}

static PyObject *devices(PyObject *module, PyObject *args) {
  co_framework framework;
  if (!PyArg_ParseTuple(args, "I", &framework)) return NULL;
  return describe_devices((co_backend){0}, framework);
}

static PyObject *backend_devices(PyObject *module, PyObject *handle) {
  co_backend backend;
  return to_id(handle, &backend) ? describe_devices(backend, CO_AUTO) : NULL;
}

static PyObject *backend_new(PyObject *module, PyObject *args) {
  co_backend_config config = {0};
  Py_ssize_t platform_bytes, device_bytes;
  if (!PyArg_ParseTuple(args, "IIy#y#O&", &config.framework, &config.device_type, &config.platforms,
                        &platform_bytes, &config.devices, &device_bytes, to_size, &config.memory_limit))
    return NULL;
  config.platform_count = platform_bytes / sizeof *config.platforms;
  config.device_count = device_bytes / sizeof *config.devices;
  if (!config.platform_count) config.platforms = NULL;
  if (!config.device_count) config.devices = NULL;
  co_backend backend;
  return CALL(co_backend_new(&config, &backend)) ? new_handle(BACKEND, backend.id) : NULL;
}

static PyObject *backend_select(PyObject *module, PyObject *args) {
  co_backend backend, selected;
  size_t index;
  if (!PyArg_ParseTuple(args, "O&O&", to_id, &backend, to_size, &index)) return NULL;
  return CALL(co_backend_select(backend, index, &selected)) ? new_handle(BACKEND, selected.id) : NULL;
}

static PyObject *backend_synchronize(PyObject *module, PyObject *handle) {
  co_backend backend;
  return none_if(to_id(handle, &backend) && CALL(co_backend_synchronize(backend)));
}

static PyObject *backend_trim(PyObject *module, PyObject *handle) {
  co_backend backend;
  return none_if(to_id(handle, &backend) && CALL(co_backend_trim(backend)));
}

/* Takes a number and the bytes needed. The library holds only the number, so a callback that is replaced or
 * collected while another thread runs short leaves no pointer behind. */
static PyObject *announce_shortage;

static void on_shortage(size_t needed, void *number) {
  PyGILState_STATE state;
  if (!enter_python(&state)) return;
  PyObject *result = PyObject_CallFunction(announce_shortage, "KK", (unsigned long long)(uintptr_t)number,
                                           (unsigned long long)needed);
  if (!result) PyErr_WriteUnraisable(announce_shortage);
  Py_XDECREF(result);
  leave_python(state);
}

static PyObject *backend_on_shortage(PyObject *module, PyObject *args) {
  co_backend backend;
  PyObject *announce;
  size_t number;
  if (!PyArg_ParseTuple(args, "O&OO&", to_id, &backend, &announce, to_size, &number)) return NULL;
  if (!announce_shortage) announce_shortage = Py_NewRef(announce);
  return none_if(CALL(co_backend_on_shortage(backend, number ? on_shortage : NULL, (void *)number)));
}

static PyObject *backend_stats(PyObject *module, PyObject *handle) {
  co_backend backend;
  co_stats stats;
  if (!to_id(handle, &backend) || !CALL(co_backend_get_stats(backend, &stats))) return NULL;
  return Py_BuildValue("KKKKKKKK", stats.live_count, stats.live_bytes, stats.peak_live_bytes,
                       stats.reserved_bytes, stats.driver_allocations, stats.bytes_in, stats.bytes_out,
                       stats.evicted_bytes);
}

static PyObject *backend_report(PyObject *module, PyObject *handle) {
  co_backend backend;
  if (!to_id(handle, &backend)) return NULL;
  /* Other threads may lengthen the report between two calls. */
  for (size_t capacity = 4096, length;; capacity = 2 * length) {
    char *text = PyMem_Malloc(capacity);
    if (!text) return PyErr_NoMemory();
    bool succeeded = CALL(co_backend_report(backend, text, capacity, &length));
    PyObject *report = succeeded && length < capacity ? PyUnicode_FromStringAndSize(text, length) : NULL;
    PyMem_Free(text);
    if (report || PyErr_Occurred()) return report;
  }
}

static PyObject *backend_raw(PyObject *module, PyObject *handle) {
  co_backend backend;
  void *raw;
  return to_id(handle, &backend) && CALL(co_backend_as_raw(backend, &raw)) ? PyLong_FromVoidPtr(raw) : NULL;
}

static PyObject *set_threads(PyObject *module, PyObject *args) {
  size_t count;
  const uint32_t *cpus;
  Py_ssize_t cpu_bytes;
  if (!PyArg_ParseTuple(args, "O&y#", to_size, &count, &cpus, &cpu_bytes)) return NULL;
  return none_if(CALL(co_set_threads(count, cpus, cpu_bytes / sizeof *cpus)));
}

PyMethodDef backend_functions[] = {{"devices", devices, METH_VARARGS, NULL},
                                   {"set_threads", set_threads, METH_VARARGS, NULL},
                                   {"backend_devices", backend_devices, METH_O, NULL},
                                   {"backend_new", backend_new, METH_VARARGS, NULL},
                                   {"backend_select", backend_select, METH_VARARGS, NULL},
                                   {"backend_synchronize", backend_synchronize, METH_O, NULL},
                                   {"backend_trim", backend_trim, METH_O, NULL},
                                   {"backend_on_shortage", backend_on_shortage, METH_VARARGS, NULL},
                                   {"backend_stats", backend_stats, METH_O, NULL},
                                   {"backend_report", backend_report, METH_O, NULL},
                                   {"backend_raw", backend_raw, METH_O, NULL},
                                   {0}};
