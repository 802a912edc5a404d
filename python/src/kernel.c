/* Programs, kernels and launches. */
#include "core.h"

static PyObject *program_new(PyObject *module, PyObject *args) {
  co_backend backend;
  co_language language;
  const char *code, *options;
  Py_ssize_t size;
  co_program program;
  if (!PyArg_ParseTuple(args, "O&Is#s", to_id, &backend, &language, &code, &size, &options) ||
      !CALL(co_program_new(backend, language, code, size, options, &program)))
    return NULL;
  return new_handle(PROGRAM, program.id);
}

static PyObject *kernel_new(PyObject *module, PyObject *args) {
  co_program program;
  const char *name;
  co_kernel kernel;
  if (!PyArg_ParseTuple(args, "O&s", to_id, &program, &name)) return NULL;
  return CALL(co_kernel_new(program, name, &kernel)) ? new_handle(KERNEL, kernel.id) : NULL;
}

static PyObject *kernel_from_function(PyObject *module, PyObject *args) {
  co_backend backend;
  void *function;
  co_kernel kernel;
  if (!PyArg_ParseTuple(args, "O&O&", to_id, &backend, to_pointer, &function) ||
      !CALL(co_kernel_from_function(backend, (co_native_fn)function, &kernel)))
    return NULL;
  return new_handle(KERNEL, kernel.id);
}

/* The triple's first item is a handle, the bytes of a value, or the size of local memory. */
static bool parse_argument(PyObject *triple, co_arg *argument, co_dtype *dtype) {
  PyObject *item;
  if (!PyArg_ParseTuple(triple, "OII", &item, &argument->access, dtype)) return false;
  if (PyLong_Check(item)) return to_size(item, &argument->size);
  if (PyBytes_Check(item)) {
    argument->value = PyBytes_AsString(item);
    argument->size = PyBytes_Size(item);
    return true;
  }
  bool is_tensor = Py_IS_TYPE(item, handle_type) && ((handle_object *)item)->kind == TENSOR;
  return to_id(item, is_tensor ? &argument->tensor.id : &argument->mem.id);
}

static PyObject *launch(PyObject *module, PyObject *args) {
  co_kernel kernel;
  co_grid grid = {0};
  PyObject *triples;
  co_stream stream;
  if (!PyArg_ParseTuple(args, "O&(O&O&O&)(O&O&O&)O!O&", to_id, &kernel, to_size, &grid.global[0], to_size,
                        &grid.global[1], to_size, &grid.global[2], to_size, &grid.local[0], to_size,
                        &grid.local[1], to_size, &grid.local[2], &PyList_Type, &triples, to_id, &stream))
    return NULL;
  Py_ssize_t count = PyList_Size(triples);
  co_arg *arguments = PyMem_Calloc(count, sizeof *arguments);
  co_dtype *dtypes = PyMem_Calloc(count, sizeof *dtypes);
  bool succeeded = arguments && dtypes;
  if (!succeeded) PyErr_NoMemory();
  for (Py_ssize_t i = 0; succeeded && i < count; i++)
    succeeded = parse_argument(PyList_GetItem(triples, i), &arguments[i], &dtypes[i]);
  succeeded = succeeded && CALL(co_launch_typed(kernel, &grid, arguments, dtypes, count, stream));
  PyMem_Free(arguments);
  PyMem_Free(dtypes);
  return none_if(succeeded);
}

PyMethodDef kernel_functions[] = {{"program_new", program_new, METH_VARARGS, NULL},
                                  {"kernel_new", kernel_new, METH_VARARGS, NULL},
                                  {"kernel_from_function", kernel_from_function, METH_VARARGS, NULL},
                                  {"launch", launch, METH_VARARGS, NULL},
                                  {0}};
