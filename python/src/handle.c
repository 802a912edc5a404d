/* The Python object that owns one handle of the library. */
#include "core.h"

PyTypeObject *handle_type;

static co_status free_id(handle_kind kind, uint64_t id) {
  switch (kind) {
  case BACKEND:
    return co_backend_free((co_backend){id});
  case MEMORY:
    return co_free((co_mem){id});
  case STREAM:
    return co_stream_free((co_stream){id});
  case EVENT:
    return co_event_free((co_event){id});
  case TENSOR:
    return co_tensor_free((co_tensor){id});
  case PROGRAM:
    return co_program_free((co_program){id});
  case KERNEL:
    return co_kernel_free((co_kernel){id});
  }
  return CO_ERR_INTERNAL;
}

/* The handle is gone whatever the status is. A forked child's inherited handles are its parent's to free. */
static co_status free_without_gil(handle_kind kind, uint64_t id) {
  PyThreadState *thread_state = PyEval_SaveThread();
  co_status status = free_id(kind, id);
  PyEval_RestoreThread(thread_state);
  return status == CO_ERR_FORKED ? CO_OK : status;
}

static bool free_handle(handle_object *handle) {
  handle->holds = 0;
  bool succeeded = !handle->id || check(free_without_gil(handle->kind, handle->id));
  Py_CLEAR(handle->lender);
  return succeeded;
}

/* A failed write-back loses data, so with no caller to raise it in, it goes to sys.unraisablehook. */
static void free_in_destructor(handle_object *handle) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (!free_handle(handle)) PyErr_WriteUnraisable((PyObject *)handle_type);
  PyErr_Restore(type, value, traceback);
}

PyObject *new_handle(handle_kind kind, uint64_t id) {
  handle_object *handle = PyObject_New(handle_object, handle_type);
  if (!handle) {
    free_without_gil(kind, id);
    return NULL;
  }
  *handle = (handle_object){.ob_base = handle->ob_base, .kind = kind, .id = id, .holds = 1};
  return (PyObject *)handle;
}

handle_family *family_of(PyObject *object) {
  handle_object *handle = (handle_object *)object;
  if (handle->family) return handle->family;
  handle->family = PyMem_Malloc(sizeof *handle->family);
  if (!handle->family) return (void *)PyErr_NoMemory();
  *handle->family = (handle_family){.handles = 1};
  return handle->family;
}

PyObject *new_part(PyObject *whole, handle_kind kind, uint64_t id) {
  PyObject *part = new_handle(kind, id);
  handle_family *family = part ? family_of(whole) : NULL;
  if (!family) {
    Py_XDECREF(part);
    return NULL;
  }
  family->handles++;
  ((handle_object *)part)->family = family;
  return part;
}

PyObject *hold(PyObject *object) {
  handle_object *handle = (handle_object *)object;
  if (handle->holds > 0) handle->holds++;
  return Py_NewRef(object);
}

/* Whether the hold was the last. */
static bool end_hold(handle_object *handle) { return handle->holds > 0 && --handle->holds == 0; }

void drop_hold(PyObject *object) {
  if (end_hold((handle_object *)object)) free_in_destructor((handle_object *)object);
  Py_DECREF(object);
}

int to_id(PyObject *handle, void *id) {
  if (handle == Py_None) return fail(CO_ERR_STALE_HANDLE, "the memory, tensor or stream is closed");
  if (!Py_IS_TYPE(handle, handle_type)) {
    PyErr_Format(PyExc_TypeError, "expected a handle, not %R", Py_TYPE(handle));
    return false;
  }
  *(uint64_t *)id = ((handle_object *)handle)->id;
  return true;
}

static void handle_dealloc(PyObject *self) {
  handle_object *handle = (handle_object *)self;
  if (handle->holds > 0) free_in_destructor(handle);
  if (handle->family && --handle->family->handles == 0) PyMem_Free(handle->family);
  PyObject_Free(self);
  Py_DECREF(handle_type);
}

static PyObject *handle_reduce(PyObject *self, PyObject *unused) {
  return PyErr_Format(PyExc_TypeError, "an object of Coaster cannot be pickled, or copied this way");
}

static PyMethodDef handle_methods[] = {{"__reduce__", handle_reduce, METH_NOARGS, NULL}, {0}};

static PyType_Slot handle_slots[] = {
    {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, handle_methods}, {0, NULL}};

PyType_Spec handle_spec = {.name = "coaster._core.Handle",
                           .basicsize = sizeof(handle_object),
                           .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           .slots = handle_slots};

/* Ends the owner's hold. */
static PyObject *close_handle(PyObject *module, PyObject *object) {
  uint64_t id;
  if (!to_id(object, &id)) return NULL;
  handle_object *handle = (handle_object *)object;
  return none_if(!end_hold(handle) || free_handle(handle));
}

/* Frees a handle now. Those that hold it get the successor, which must keep the same bytes in place. */
static PyObject *replace(PyObject *module, PyObject *args) {
  handle_object *handle, *successor;
  if (!PyArg_ParseTuple(args, "O!O!", handle_type, &handle, handle_type, &successor)) return NULL;
  uint64_t id = handle->id;
  handle->id = successor->id;
  successor->id = id;
  return none_if(free_handle(successor));
}

static PyObject *has_arrays(PyObject *module, PyObject *handle) {
  handle_family *family = Py_IS_TYPE(handle, handle_type) ? ((handle_object *)handle)->family : NULL;
  return PyBool_FromLong(family && family->arrays > 0);
}

PyMethodDef handle_functions[] = {{"close", close_handle, METH_O, NULL},
                                  {"replace", replace, METH_VARARGS, NULL},
                                  {"has_arrays", has_arrays, METH_O, NULL},
                                  {0}};
