/* Transfers between the library's memory and Python buffers or files. */
#include "core.h"

#include <string.h>

/* A buffer's bytes in row-major order, as rows and slices. */
typedef struct {
  size_t extent[3], pitch[2];
  int levels; /* 1 is one dense run */
} layout;

/* False if no region describes the buffer: it has too many gaps, or its axes do not nest in order. */
static bool find_layout(const Py_buffer *view, layout *out) {
  *out = (layout){.extent = {view->len, 1, 1}, .levels = 1};
  if (view->len == 0 || !view->strides) return true;
  out->extent[0] = view->itemsize;
  Py_ssize_t dense_stride = view->itemsize, span = view->itemsize;
  for (int axis = view->ndim - 1; axis >= 0; axis--) {
    Py_ssize_t count = view->shape[axis], stride = view->strides[axis];
    if (count == 1) continue;
    if (stride != dense_stride) {
      if (stride < span || out->levels == 3) return false;
      out->pitch[out->levels++ - 1] = stride;
    }
    out->extent[out->levels - 1] *= count;
    span += (count - 1) * stride;
    dense_stride = count * stride;
  }
  return true;
}

static bool write_layout(co_mem mem, size_t offset, const void *data, const layout *host, co_stream stream) {
  if (stream.id) return CALL(co_sync_in_async(mem, offset, data, host->extent[0], stream));
  if (host->levels == 1) return CALL(co_sync_in(mem, offset, data, host->extent[0]));
  co_region region = {.dst_offset = offset, .src_pitch = {host->pitch[0], host->pitch[1]}};
  memcpy(region.extent, host->extent, sizeof region.extent);
  return CALL(co_sync_in_strided(mem, data, &region));
}

static bool read_layout(co_mem mem, size_t offset, void *data, const layout *host) {
  if (host->levels == 1) return CALL(co_sync_out(mem, offset, data, host->extent[0]));
  co_region region = {.src_offset = offset, .dst_pitch = {host->pitch[0], host->pitch[1]}};
  memcpy(region.extent, host->extent, sizeof region.extent);
  return CALL(co_sync_out_strided(mem, data, &region));
}

static bool has_count(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", expected, count);
  return count == expected;
}

/* These two are the hot path, so they parse their own arguments. Each returns False, having done nothing, if
 * the buffer has to go through a dense copy. */
static PyObject *mem_write(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  co_mem mem;
  size_t offset;
  co_stream stream;
  Py_buffer view;
  if (!has_count(count, 4) || !to_id(args[0], &mem) || !to_size(args[1], &offset) ||
      !to_id(args[3], &stream) || !get_bytes(args[2], &view, PyBUF_STRIDES))
    return NULL;
  layout host;
  bool fits = find_layout(&view, &host) && (host.levels == 1 || !stream.id);
  bool failed = fits && !write_layout(mem, offset, view.buf, &host, stream);
  PyBuffer_Release(&view);
  return failed ? NULL : PyBool_FromLong(fits);
}

static PyObject *mem_read(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  co_mem mem;
  size_t offset;
  Py_buffer view;
  if (!has_count(count, 3) || !to_id(args[0], &mem) || !to_size(args[1], &offset) ||
      !get_bytes(args[2], &view, PyBUF_STRIDED))
    return NULL;
  layout host;
  bool fits = find_layout(&view, &host);
  bool failed = fits && !read_layout(mem, offset, view.buf, &host);
  PyBuffer_Release(&view);
  return failed ? NULL : PyBool_FromLong(fits);
}

static bool hold_segment(PyObject *item, int flags, co_segment *segment, Py_buffer *view) {
  PyObject *object;
  if (!PyArg_ParseTuple(item, "O&O&O", to_id, &segment->mem, to_size, &segment->offset, &object) ||
      !get_bytes(object, view, flags))
    return false;
  segment->host = view->buf;
  segment->size = view->len;
  return true;
}

static PyObject *transfer_batch(PyObject *module, PyObject *args) {
  int inward;
  PyObject *items;
  if (!PyArg_ParseTuple(args, "pO!", &inward, &PyList_Type, &items)) return NULL;
  Py_ssize_t count = PyList_Size(items), held = 0;
  co_segment *segments = PyMem_Calloc(count, sizeof(co_segment) + sizeof(Py_buffer));
  if (!segments) return PyErr_NoMemory();
  Py_buffer *views = (Py_buffer *)(segments + count);
  int flags = PyBUF_C_CONTIGUOUS | (inward ? 0 : PyBUF_WRITABLE);
  while (held < count && hold_segment(PyList_GetItem(items, held), flags, &segments[held], &views[held]))
    held++;
  bool succeeded = held == count && CALL((inward ? co_sync_in_batch : co_sync_out_batch)(segments, count));
  while (held > 0) PyBuffer_Release(&views[--held]);
  PyMem_Free(segments);
  return none_if(succeeded);
}

static PyObject *transfer_file(PyObject *module, PyObject *args) {
  int inward, fd;
  co_mem mem;
  size_t offset, file_offset, size;
  return none_if(PyArg_ParseTuple(args, "pO&O&iO&O&", &inward, to_id, &mem, to_size, &offset, &fd, to_size,
                                  &file_offset, to_size, &size) &&
                 CALL((inward ? co_sync_in_file : co_sync_out_file)(mem, offset, fd, file_offset, size)));
}

PyMethodDef transfer_functions[] = {{"mem_write", (PyCFunction)(void *)mem_write, METH_FASTCALL, NULL},
                                    {"mem_read", (PyCFunction)(void *)mem_read, METH_FASTCALL, NULL},
                                    {"transfer_batch", transfer_batch, METH_VARARGS, NULL},
                                    {"transfer_file", transfer_file, METH_VARARGS, NULL},
                                    {0}};
