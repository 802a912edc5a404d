/* Host memory shared with Python, in both directions, through the buffer protocol. */
#include "core.h"

/* NumPy exports such arrays as their pointers, and overwriting those would crash the interpreter. */
static bool holds_objects(PyObject *object) {
  static PyObject *dtype_name, *hasobject_name;
  if (!dtype_name) dtype_name = PyUnicode_InternFromString("dtype");
  if (!hasobject_name) hasobject_name = PyUnicode_InternFromString("hasobject");
  PyObject *dtype = dtype_name ? PyObject_GetAttr(object, dtype_name) : NULL;
  PyObject *answer = dtype && hasobject_name ? PyObject_GetAttr(dtype, hasobject_name) : NULL;
  if (!answer) PyErr_Clear();
  bool found = answer == Py_True;
  Py_XDECREF(answer);
  Py_XDECREF(dtype);
  return found;
}

/* The usual arguments, which are spared a call into Python. */
static bool is_known_plain(PyObject *object, const Py_buffer *view) {
  if ((PyObject *)Py_TYPE(object) == ndarray_type)
    return view->itemsize < (Py_ssize_t)sizeof(PyObject *) || !holds_objects(object);
  if (PyMemoryView_Check(object)) return view->itemsize < (Py_ssize_t)sizeof(PyObject *);
  return PyBytes_CheckExact(object) || PyByteArray_CheckExact(object);
}

bool get_bytes(PyObject *object, Py_buffer *view, int flags) {
  if (PyObject_GetBuffer(object, view, flags) < 0) return false;
  if (is_known_plain(object, view)) return true;
  PyObject *result = PyObject_CallFunctionObjArgs(check_plain, object, NULL);
  if (!result) PyBuffer_Release(view);
  Py_XDECREF(result);
  return result != NULL;
}

/* ---- The library's memory as a Python buffer ---- */

typedef struct {
  PyObject ob_base;
  PyObject *handle;
  void *data;
  size_t size;
  bool readonly;
} host_buffer;

PyTypeObject *host_buffer_type;

static int host_buffer_get(PyObject *self, Py_buffer *view, int flags) {
  static char empty;
  host_buffer *buffer = (host_buffer *)self;
  return PyBuffer_FillInfo(view, self, buffer->size ? buffer->data : &empty, buffer->size, buffer->readonly,
                           flags);
}

static void host_buffer_dealloc(PyObject *self) {
  PyObject *handle = ((host_buffer *)self)->handle;
  family_of(handle)->arrays--;
  drop_hold(handle);
  PyObject_Free(self);
  Py_DECREF(host_buffer_type);
}

static PyType_Slot host_buffer_slots[] = {
    {Py_bf_getbuffer, host_buffer_get}, {Py_tp_dealloc, host_buffer_dealloc}, {0, NULL}};

PyType_Spec host_buffer_spec = {.name = "coaster._core.HostBuffer",
                                .basicsize = sizeof(host_buffer),
                                .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                .slots = host_buffer_slots};

static bool find_bytes(co_mem mem, host_buffer *buffer) {
  co_mem_info info;
  if (!CALL(co_mem_get_info(mem, &info))) return false;
  buffer->size = info.size;
  buffer->readonly = info.flags & CO_MEM_READ_ONLY;
  return CALL(co_mem_as_native(mem, buffer->readonly ? CO_READ : CO_READ_WRITE, &buffer->data));
}

static PyObject *mem_buffer(PyObject *module, PyObject *handle) {
  co_mem mem;
  if (!to_id(handle, &mem) || !family_of(handle)) return NULL;
  host_buffer *buffer = PyObject_New(host_buffer, host_buffer_type);
  if (!buffer) return NULL;
  /* The hold comes first, since another thread may close the memory while this one waits. */
  buffer->handle = hold(handle);
  family_of(handle)->arrays++;
  PyObject *view = find_bytes(mem, buffer) ? PyMemoryView_FromObject((PyObject *)buffer) : NULL;
  Py_DECREF(buffer);
  return view;
}

/* ---- A Python buffer as the library's memory ---- */

static void release_view(void *view) {
  PyGILState_STATE state;
  if (!enter_python(&state)) return;
  PyBuffer_Release(view);
  PyMem_Free(view);
  leave_python(state);
}

static PyObject *mem_adopt(PyObject *module, PyObject *args) {
  co_backend backend;
  PyObject *object;
  if (!PyArg_ParseTuple(args, "O&O", to_id, &backend, &object)) return NULL;
  Py_buffer *view = PyMem_Malloc(sizeof *view);
  if (!view) return PyErr_NoMemory();
  if (get_bytes(object, view, PyBUF_C_CONTIGUOUS)) {
    co_raw raw = {.framework = CO_NATIVE,
                  .flags = view->readonly ? CO_MEM_READ_ONLY : 0,
                  .data = view->buf,
                  .size = view->len,
                  .release = release_view,
                  .owner = view};
    co_mem mem;
    if (CALL(co_mem_from_raw(backend, &raw, CO_BLOCKING, &mem))) return new_handle(MEMORY, mem.id);
    PyBuffer_Release(view);
  }
  PyMem_Free(view);
  return NULL;
}

PyMethodDef host_functions[] = {
    {"mem_buffer", mem_buffer, METH_O, NULL}, {"mem_adopt", mem_adopt, METH_VARARGS, NULL}, {0}};
