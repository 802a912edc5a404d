/* Allocations, views, and work between them. */
#include "core.h"

static PyObject *alloc(PyObject *module, PyObject *args) {
  co_backend backend;
  size_t size;
  uint32_t flags;
  co_mem mem;
  if (!PyArg_ParseTuple(args, "O&O&I", to_id, &backend, to_size, &size, &flags)) return NULL;
  return CALL(co_alloc_with(backend, size, flags, &mem)) ? new_handle(MEMORY, mem.id) : NULL;
}

static PyObject *mem_view(PyObject *module, PyObject *args) {
  co_mem mem, view;
  size_t offset, size;
  if (!PyArg_ParseTuple(args, "O&O&O&", to_id, &mem, to_size, &offset, to_size, &size)) return NULL;
  return CALL(co_mem_view(mem, offset, size, &view)) ? new_part(PyTuple_GetItem(args, 0), MEMORY, view.id)
                                                     : NULL;
}

static PyObject *mem_info(PyObject *module, PyObject *handle) {
  co_mem mem;
  co_mem_info info;
  if (!to_id(handle, &mem) || !CALL(co_mem_get_info(mem, &info))) return NULL;
  return Py_BuildValue("KI", (unsigned long long)info.size, info.flags);
}

static PyObject *mem_set_label(PyObject *module, PyObject *args) {
  co_mem mem;
  const char *label;
  return none_if(PyArg_ParseTuple(args, "O&z", to_id, &mem, &label) && CALL(co_mem_set_label(mem, label)));
}

static PyObject *mem_raw(PyObject *module, PyObject *args) {
  co_mem mem;
  co_framework framework;
  co_access access;
  co_stream stream;
  void *raw;
  if (!PyArg_ParseTuple(args, "O&IIO&", to_id, &mem, &framework, &access, to_id, &stream)) return NULL;
  bool succeeded = CALL(framework == CO_CUDA     ? co_mem_as_cuda(mem, access, stream, &raw)
                        : framework == CO_OPENCL ? co_mem_as_opencl(mem, access, stream, &raw)
                                                 : co_mem_as_native(mem, access, &raw));
  return succeeded ? PyLong_FromVoidPtr(raw) : NULL;
}

static PyObject *copy(PyObject *module, PyObject *args) {
  co_mem dst, src;
  size_t dst_offset, src_offset, size;
  co_stream stream;
  return none_if(PyArg_ParseTuple(args, "O&O&O&O&O&O&", to_id, &dst, to_size, &dst_offset, to_id, &src,
                                  to_size, &src_offset, to_size, &size, to_id, &stream) &&
                 CALL(co_copy(dst, dst_offset, src, src_offset, size, stream)));
}

static PyObject *copy_strided(PyObject *module, PyObject *args) {
  co_mem dst, src;
  co_region region;
  co_stream stream;
  return none_if(PyArg_ParseTuple(args, "O&O&((O&O&O&)O&(O&O&)O&(O&O&))O&", to_id, &dst, to_id, &src, to_size,
                                  &region.extent[0], to_size, &region.extent[1], to_size, &region.extent[2],
                                  to_size, &region.dst_offset, to_size, &region.dst_pitch[0], to_size,
                                  &region.dst_pitch[1], to_size, &region.src_offset, to_size,
                                  &region.src_pitch[0], to_size, &region.src_pitch[1], to_id, &stream) &&
                 CALL(co_copy_strided(dst, src, &region, stream)));
}

static PyObject *fill(PyObject *module, PyObject *args) {
  co_mem mem;
  size_t offset, size;
  const char *pattern;
  Py_ssize_t pattern_size;
  co_stream stream;
  return none_if(PyArg_ParseTuple(args, "O&O&O&y#O&", to_id, &mem, to_size, &offset, to_size, &size, &pattern,
                                  &pattern_size, to_id, &stream) &&
                 CALL(co_fill(mem, offset, size, pattern, pattern_size, stream)));
}

PyMethodDef memory_functions[] = {{"alloc", alloc, METH_VARARGS, NULL},
                                  {"mem_view", mem_view, METH_VARARGS, NULL},
                                  {"mem_info", mem_info, METH_O, NULL},
                                  {"mem_set_label", mem_set_label, METH_VARARGS, NULL},
                                  {"mem_raw", mem_raw, METH_VARARGS, NULL},
                                  {"copy", copy, METH_VARARGS, NULL},
                                  {"copy_strided", copy_strided, METH_VARARGS, NULL},
                                  {"fill", fill, METH_VARARGS, NULL},
                                  {0}};
