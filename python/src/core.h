/* coaster._core: the C API as Python functions, one source file per kind of object. The classes that users
 * see are in ../coaster, and _core.pyi there gives each function's signature. */
#ifndef COASTER_PYTHON_CORE_H
#define COASTER_PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <coaster.h>

/* ---- Errors. Both return false with coaster.Error raised, unless check's status is CO_OK. ---- */
bool check(co_status status);
bool fail(co_status status, const char *format, ...);

/* Runs and checks a library call without the GIL. Even a free may wait for work that needs the GIL: another
 * library's deleter, or a native kernel that calls Python. */
#define CALL(call)                                                                                           \
  ({                                                                                                         \
    PyThreadState *thread_state = PyEval_SaveThread();                                                       \
    co_status call_status = (call);                                                                          \
    PyEval_RestoreThread(thread_state);                                                                      \
    check(call_status);                                                                                      \
  })

static inline PyObject *none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : NULL; }

/* ---- Handles. One is freed when its last hold or its last reference goes. Its owner has the first hold. A
 * call needs none, since the library refuses a handle that has been freed. ---- */
typedef enum { BACKEND, MEMORY, STREAM, EVENT, TENSOR, PROGRAM, KERNEL } handle_kind;

/* What a memory or a tensor shares with its views, slices and loans. */
typedef struct {
  size_t handles, arrays;
} handle_family;

typedef struct {
  PyObject ob_base;
  handle_kind kind;
  uint64_t id;
  size_t holds;
  PyObject *lender;      /* null, or the owner of what the handle borrows */
  handle_family *family; /* null until family_of is called */
} handle_object;

extern PyType_Spec handle_spec, host_buffer_spec;
extern PyTypeObject *handle_type, *host_buffer_type;

/* Takes id over, also on failure. */
PyObject *new_handle(handle_kind kind, uint64_t id);
PyObject *new_part(PyObject *whole, handle_kind kind, uint64_t id);
/* Null, with an exception, if there is no memory. */
handle_family *family_of(PyObject *handle);

/* A reference that also keeps the handle valid after its owner is closed. */
PyObject *hold(PyObject *handle);
void drop_hold(PyObject *handle);

/* ---- Converters for "O&". None stands for the handle of a closed object. ---- */
int to_id(PyObject *handle, void *id);
int to_size(PyObject *number, void *size);
int to_pointer(PyObject *number, void *pointer);

/* PyObject_GetBuffer, except that it refuses what coaster._buffers.check_plain does. */
bool get_bytes(PyObject *object, Py_buffer *view, int flags);
extern PyObject *check_plain, *ndarray_type;

/* ---- For deleters, which run on any thread at any time. Once Python is shutting down, enter_python
 * returns false and the deleter must leave Python's objects alone. ---- */
bool enter_python(PyGILState_STATE *state);
void leave_python(PyGILState_STATE state);

extern PyMethodDef backend_functions[], dlpack_functions[], handle_functions[], host_functions[],
    interpreter_functions[], kernel_functions[], memory_functions[], stream_functions[], tensor_functions[],
    transfer_functions[];

#endif
