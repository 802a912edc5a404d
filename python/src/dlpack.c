/* DLPack capsules. Each tensor that crosses, in either direction, is wrapped: that converts to and from the
 * unversioned layout, keeps its stream alive, and makes its deleter safe on any thread and at exit. */
#include "core.h"
#include "dlpack_abi.h"

#include <stdlib.h>

#define VERSIONED "dltensor_versioned"
#define UNVERSIONED "dltensor"

/* ---- Exports ---- */

typedef struct {
  DLManagedTensorVersioned versioned;
  DLManagedTensor unversioned;
  DLManagedTensorVersioned *loan; /* null once it has ended */
  PyObject *stream;               /* null, or the consumer's stream, which the export holds */
  PyObject *serial;
} export_record;

/* The serial numbers of the records that exist. A consumer that refuses a tensor may call its deleter and
 * leave the capsule's name, so each capsule carries a number that tells whether its pointer is still good. */
static PyObject *live_exports;

static void end_export(export_record *self) {
  DLManagedTensorVersioned *loan = self->loan;
  self->loan = NULL;
  if (!loan) return;
  PyGILState_STATE state;
  if (!enter_python(&state)) {
    loan->deleter(loan);
    return;
  }
  PyThreadState *thread_state = PyEval_SaveThread();
  loan->deleter(loan);
  PyEval_RestoreThread(thread_state);
  if (self->stream) drop_hold(self->stream);
  PySet_Discard(live_exports, self->serial);
  Py_DECREF(self->serial);
  free(self);
  leave_python(state);
}

static void end_versioned_export(DLManagedTensorVersioned *managed) { end_export(managed->manager_ctx); }
static void end_unversioned_export(DLManagedTensor *managed) { end_export(managed->manager_ctx); }

static bool is_live_export(PyObject *capsule) {
  PyObject *serial = PyLong_FromVoidPtr(PyCapsule_GetContext(capsule));
  bool is_live = serial && PySet_Contains(live_exports, serial) == 1;
  Py_XDECREF(serial);
  return is_live;
}

/* A consumer renames the capsule when it takes the tensor over. */
static void destroy_capsule(PyObject *capsule) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (PyCapsule_IsValid(capsule, VERSIONED) && is_live_export(capsule))
    end_versioned_export(PyCapsule_GetPointer(capsule, VERSIONED));
  if (PyCapsule_IsValid(capsule, UNVERSIONED) && is_live_export(capsule))
    end_unversioned_export(PyCapsule_GetPointer(capsule, UNVERSIONED));
  PyErr_Restore(type, value, traceback);
}

static export_record *new_export_record(void) {
  static size_t count;
  if (!live_exports && !(live_exports = PySet_New(NULL))) return NULL;
  export_record *self = calloc(1, sizeof *self);
  if (!self) return (void *)PyErr_NoMemory();
  self->serial = PyLong_FromSize_t(++count);
  if (self->serial) return self;
  free(self);
  return NULL;
}

static PyObject *tensor_export(PyObject *module, PyObject *args) {
  co_tensor tensor;
  co_backend backend;
  co_access access;
  PyObject *stream_handle;
  co_stream stream;
  int holds_stream, versioned, copied;
  if (!PyArg_ParseTuple(args, "O&O&IOppp", to_id, &tensor, to_id, &backend, &access, &stream_handle,
                        &holds_stream, &versioned, &copied) ||
      !to_id(stream_handle, &stream))
    return NULL;
  export_record *self = new_export_record();
  if (!self) return NULL;
  if (!CALL(co_tensor_to_dlpack(tensor, backend, access, stream, &self->loan))) {
    Py_DECREF(self->serial);
    free(self);
    return NULL;
  }
  self->stream = holds_stream ? hold(stream_handle) : NULL;
  self->versioned = *self->loan;
  self->versioned.manager_ctx = self;
  self->versioned.deleter = end_versioned_export;
  if (copied) self->versioned.flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
  self->unversioned = (DLManagedTensor){self->loan->dl_tensor, self, end_unversioned_export};
  PyObject *capsule = NULL;
  if (PySet_Add(live_exports, self->serial) == 0)
    capsule = versioned ? PyCapsule_New(&self->versioned, VERSIONED, destroy_capsule)
                        : PyCapsule_New(&self->unversioned, UNVERSIONED, destroy_capsule);
  if (capsule)
    PyCapsule_SetContext(capsule, PyLong_AsVoidPtr(self->serial));
  else
    end_export(self);
  return capsule;
}

/* ---- Imports ---- */

typedef struct {
  DLManagedTensorVersioned wrapper;
  DLManagedTensorVersioned *versioned; /* the producer's tensor is one of these two */
  DLManagedTensor *unversioned;
  PyObject *stream; /* null, or the producer's stream, which the import holds */
} import_record;

/* Producers' deleters take the GIL, so at exit their memory is left to the operating system. */
static void end_import(DLManagedTensorVersioned *wrapper) {
  import_record *self = wrapper->manager_ctx;
  PyGILState_STATE state;
  if (enter_python(&state)) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (self->versioned && self->versioned->deleter) self->versioned->deleter(self->versioned);
    if (self->unversioned && self->unversioned->deleter) self->unversioned->deleter(self->unversioned);
    if (self->stream) drop_hold(self->stream);
    PyErr_Restore(type, value, traceback);
    leave_python(state);
  }
  free(self);
}

static bool is_unused(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, VERSIONED) && !PyCapsule_IsValid(capsule, UNVERSIONED)) return false;
  return PyCapsule_GetDestructor(capsule) != destroy_capsule || is_live_export(capsule);
}

static bool open_capsule(PyObject *capsule, import_record *self) {
  if (!is_unused(capsule)) {
    PyErr_Format(PyExc_BufferError, "__dlpack__ gave %R, which is not an unused DLPack capsule", capsule);
    return false;
  }
  if (PyCapsule_IsValid(capsule, UNVERSIONED)) {
    self->unversioned = PyCapsule_GetPointer(capsule, UNVERSIONED);
    self->wrapper = (DLManagedTensorVersioned){.version.major = 1, .dl_tensor = self->unversioned->dl_tensor};
    return true;
  }
  self->versioned = PyCapsule_GetPointer(capsule, VERSIONED);
  if (self->versioned->version.major != 1)
    return fail(CO_ERR_UNSUPPORTED, "DLPack's major version is %u, not 1", self->versioned->version.major);
  self->wrapper = *self->versioned;
  return true;
}

static PyObject *tensor_import(PyObject *module, PyObject *args) {
  PyObject *capsule, *stream_handle;
  co_backend backend;
  co_stream stream;
  int holds_stream, immutable;
  if (!PyArg_ParseTuple(args, "OO&Opp", &capsule, to_id, &backend, &stream_handle, &holds_stream,
                        &immutable) ||
      !to_id(stream_handle, &stream))
    return NULL;
  import_record *self = calloc(1, sizeof *self);
  if (!self) return PyErr_NoMemory();
  co_tensor tensor;
  bool opened = open_capsule(capsule, self);
  self->wrapper.manager_ctx = self;
  self->wrapper.deleter = end_import;
  if (immutable) self->wrapper.flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
  self->stream = holds_stream ? hold(stream_handle) : NULL;
  /* The library may be done with an empty tensor, and so free self, before the call returns. */
  const char *used_name = self->versioned ? "used_" VERSIONED : "used_" UNVERSIONED;
  bool readonly = self->wrapper.flags & DLPACK_FLAG_BITMASK_READ_ONLY;
  if (!opened || !CALL(co_tensor_from_dlpack(&self->wrapper, backend, stream, &tensor))) {
    if (self->stream) drop_hold(self->stream);
    free(self);
    return NULL;
  }
  PyCapsule_SetName(capsule, used_name);
  return Py_BuildValue("NN", new_handle(TENSOR, tensor.id), PyBool_FromLong(readonly));
}

PyMethodDef dlpack_functions[] = {{"tensor_export", tensor_export, METH_VARARGS, NULL},
                                  {"tensor_import", tensor_import, METH_VARARGS, NULL},
                                  {0}};
