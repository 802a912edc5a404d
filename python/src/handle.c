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

/* A destructor has nobody to give the status to, and the handle is gone whatever it is. */
static void free_without_gil(handle_kind kind, uint64_t id) {
  PyThreadState *thread_state = PyEval_SaveThread();
  free_id(kind, id);
  PyEval_RestoreThread(thread_state);
}

PyObject *new_handle(handle_kind kind, uint64_t id) {
  handle_object *handle = PyObject_New(handle_object, handle_type);
  if (!handle) {
    free_without_gil(kind, id);
    return NULL;
  }
  handle->kind = kind;
  handle->id = id;
  handle->lender = NULL;
  return (PyObject *)handle;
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
  free_without_gil(handle->kind, handle->id);
  Py_XDECREF(handle->lender);
  PyObject_Free(self);
  Py_DECREF(handle_type);
}

static PyType_Slot handle_slots[] = {{Py_tp_dealloc, handle_dealloc}, {0, NULL}};

PyType_Spec handle_spec = {.name = "coaster._core.Handle",
                           .basicsize = sizeof(handle_object),
                           .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           .slots = handle_slots};
