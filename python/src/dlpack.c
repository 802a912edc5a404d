/* DLPack capsules. Each tensor that crosses, in either direction, is wrapped: that converts to and from the
 * unversioned layout, keeps its stream alive, and makes its deleter safe on any thread and at exit. */
#include "core.h"
#include "dlpack_abi.h"

#include <dlfcn.h>
#include <stdlib.h>

#define VERSIONED "dltensor_versioned"
#define UNVERSIONED "dltensor"

/* ---- Exports ---- */

typedef struct {
  dl_versioned versioned;
  dl_unversioned unversioned;
  dl_versioned *loan;
  PyObject *stream;       /* null, or the handle through which the library sees the consumer's work */
  void *context_to_drain; /* null, or the CUDA context in which it cannot see that work */
} export_record;

/* The C API waits only for streams that it holds, so this asks the driver that it has already loaded. */
static void drain_cuda_context(void *context) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) return;
  int (*push)(void *) = dlsym(driver, "cuCtxPushCurrent_v2");
  int (*synchronize)(void) = dlsym(driver, "cuCtxSynchronize");
  int (*pop)(void **) = dlsym(driver, "cuCtxPopCurrent_v2");
  if (push && synchronize && pop && push(context) == 0) {
    synchronize();
    pop(&context);
  }
  dlclose(driver);
}

static void end_export(export_record *self) {
  PyGILState_STATE state;
  bool in_python = enter_python(&state);
  PyThreadState *thread_state = in_python ? PyEval_SaveThread() : NULL;
  if (self->context_to_drain) drain_cuda_context(self->context_to_drain);
  self->loan->deleter(self->loan);
  if (in_python) {
    PyEval_RestoreThread(thread_state);
    Py_XDECREF(self->stream);
    leave_python(state);
  }
  free(self);
}

static void end_versioned_export(dl_versioned *managed) { end_export(managed->manager_ctx); }
static void end_unversioned_export(dl_unversioned *managed) { end_export(managed->manager_ctx); }

/* A consumer renames the capsule when it takes the tensor over. */
static void destroy_capsule(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, VERSIONED)) end_versioned_export(PyCapsule_GetPointer(capsule, VERSIONED));
  if (PyCapsule_IsValid(capsule, UNVERSIONED))
    end_unversioned_export(PyCapsule_GetPointer(capsule, UNVERSIONED));
}

static PyObject *tensor_export(PyObject *module, PyObject *args) {
  co_tensor tensor;
  co_backend backend;
  co_access access;
  PyObject *stream_handle;
  co_stream stream;
  void *context_to_drain;
  int versioned, copied;
  if (!PyArg_ParseTuple(args, "O&O&IOO&pp", to_id, &tensor, to_id, &backend, &access, &stream_handle,
                        to_pointer, &context_to_drain, &versioned, &copied) ||
      !to_id(stream_handle, &stream))
    return NULL;
  export_record *self = malloc(sizeof *self);
  if (!self) return PyErr_NoMemory();
  if (!CALL(co_tensor_to_dlpack(tensor, backend, access, stream, &self->loan))) {
    free(self);
    return NULL;
  }
  self->stream = context_to_drain ? NULL : Py_NewRef(stream_handle);
  self->context_to_drain = context_to_drain;
  self->versioned = *self->loan;
  self->versioned.manager_ctx = self;
  self->versioned.deleter = end_versioned_export;
  if (copied) self->versioned.flags |= DL_IS_COPIED;
  self->unversioned = (dl_unversioned){self->loan->tensor, self, end_unversioned_export};
  PyObject *capsule = versioned ? PyCapsule_New(&self->versioned, VERSIONED, destroy_capsule)
                                : PyCapsule_New(&self->unversioned, UNVERSIONED, destroy_capsule);
  if (!capsule) end_export(self);
  return capsule;
}

/* ---- Imports ---- */

typedef struct {
  dl_versioned wrapper;
  dl_versioned *versioned; /* the producer's tensor is one of these two */
  dl_unversioned *unversioned;
  PyObject *stream;
} import_record;

/* Producers' deleters take the GIL, so at exit their memory is left to the operating system. */
static void end_import(dl_versioned *wrapper) {
  import_record *self = wrapper->manager_ctx;
  PyGILState_STATE state;
  if (enter_python(&state)) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (self->versioned && self->versioned->deleter) self->versioned->deleter(self->versioned);
    if (self->unversioned && self->unversioned->deleter) self->unversioned->deleter(self->unversioned);
    Py_DECREF(self->stream);
    PyErr_Restore(type, value, traceback);
    leave_python(state);
  }
  free(self);
}

static bool open_capsule(PyObject *capsule, import_record *self) {
  if (PyCapsule_IsValid(capsule, UNVERSIONED)) {
    self->unversioned = PyCapsule_GetPointer(capsule, UNVERSIONED);
    self->wrapper = (dl_versioned){.major = 1, .tensor = self->unversioned->tensor};
    return true;
  }
  if (!PyCapsule_IsValid(capsule, VERSIONED)) {
    PyErr_Format(PyExc_BufferError, "__dlpack__ gave %R, which is not an unused DLPack capsule", capsule);
    return false;
  }
  self->versioned = PyCapsule_GetPointer(capsule, VERSIONED);
  if (self->versioned->major != 1)
    return fail(CO_ERR_UNSUPPORTED, "DLPack's major version is %u, not 1", self->versioned->major);
  self->wrapper = *self->versioned;
  return true;
}

static PyObject *tensor_import(PyObject *module, PyObject *args) {
  PyObject *capsule, *stream_handle;
  co_backend backend;
  co_stream stream;
  if (!PyArg_ParseTuple(args, "OO&O", &capsule, to_id, &backend, &stream_handle) ||
      !to_id(stream_handle, &stream))
    return NULL;
  import_record *self = calloc(1, sizeof *self);
  if (!self) return PyErr_NoMemory();
  co_tensor tensor;
  bool opened = open_capsule(capsule, self);
  self->wrapper.manager_ctx = self;
  self->wrapper.deleter = end_import;
  self->stream = Py_NewRef(stream_handle);
  /* The library may be done with an empty tensor, and so free self, before the call returns. */
  const char *used_name = self->versioned ? "used_" VERSIONED : "used_" UNVERSIONED;
  bool readonly = self->wrapper.flags & DL_READ_ONLY;
  if (!opened || !CALL(co_tensor_from_dlpack(&self->wrapper, backend, stream, &tensor))) {
    Py_DECREF(stream_handle);
    free(self);
    return NULL;
  }
  PyCapsule_SetName(capsule, used_name);
  return Py_BuildValue("NN", new_handle(TENSOR, tensor.id), PyBool_FromLong(readonly));
}

PyMethodDef dlpack_functions[] = {{"tensor_export", tensor_export, METH_VARARGS, NULL},
                                  {"tensor_import", tensor_import, METH_VARARGS, NULL},
                                  {0}};
