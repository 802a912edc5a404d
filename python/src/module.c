/* The module itself, its errors and the conversion of numbers. */
#include "core.h"

static PyObject *error_type;
PyObject *check_plain, *ndarray_type;

static bool raise_error(co_status status, PyObject *message) {
  if (!message) return false;
  PyObject *error = PyObject_CallFunction(error_type, "iN", status, message);
  if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_XDECREF(error);
  return false;
}

bool fail(co_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  PyObject *message = PyUnicode_FromFormatV(format, arguments);
  va_end(arguments);
  return raise_error(status, message);
}

bool check(co_status status) { return status == CO_OK || fail(status, "%s", co_last_error()); }

int to_size(PyObject *number, void *size) {
  PyObject *integer = PyNumber_Index(number);
  if (!integer) return false;
  size_t value = PyLong_AsSize_t(integer);
  Py_DECREF(integer);
  if (value == SIZE_MAX && PyErr_Occurred()) {
    PyErr_Clear();
    return fail(CO_ERR_INVALID_ARGUMENT, "%S is negative or too large for a size, offset or index", number);
  }
  *(size_t *)size = value;
  return true;
}

int to_pointer(PyObject *number, void *pointer) {
  *(void **)pointer = PyLong_AsVoidPtr(number);
  return !PyErr_Occurred();
}

static bool import_from(const char *module_name, const char *name, PyObject **out) {
  PyObject *module = PyImport_ImportModule(module_name);
  if (!module) return false;
  *out = PyObject_GetAttrString(module, name);
  Py_DECREF(module);
  return *out != NULL;
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
  *type = (PyTypeObject *)PyType_FromSpec(spec);
  return *type && PyModule_AddType(module, *type) == 0;
}

static bool fill_module(PyObject *module) {
  PyMethodDef *tables[] = {backend_functions,     dlpack_functions,  handle_functions, host_functions,
                           interpreter_functions, kernel_functions,  memory_functions, stream_functions,
                           tensor_functions,      transfer_functions};
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
    if (PyModule_AddFunctions(module, tables[i]) < 0) return false;
  if (!import_from("coaster._errors", "Error", &error_type) ||
      !import_from("coaster._buffers", "check_plain", &check_plain) ||
      !import_from("numpy", "ndarray", &ndarray_type) || !add_type(module, &handle_spec, &handle_type) ||
      !add_type(module, &host_buffer_spec, &host_buffer_type))
    return false;
  return PyModule_AddObject(module, "BLOCKING", new_handle(STREAM, CO_BLOCKING.id)) == 0 &&
         PyModule_AddStringConstant(module, "VERSION", co_version()) == 0;
}

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "coaster._core", .m_size = -1};
  PyObject *module = PyModule_Create(&definition);
  if (module && !fill_module(module)) Py_CLEAR(module);
  return module;
}
