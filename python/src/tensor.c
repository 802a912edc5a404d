/* Tensors and their loans. */
#include "core.h"

typedef struct {
  size_t extents[CO_MAX_RANK], rank;
} tensor_shape;

static int to_shape(PyObject *tuple, void *out) {
  tensor_shape *shape = out;
  Py_ssize_t rank = PyTuple_Size(tuple);
  if (rank < 0) return false;
  if (rank > CO_MAX_RANK)
    return fail(CO_ERR_INVALID_ARGUMENT, "rank %zd is above the limit of %d", rank, CO_MAX_RANK);
  for (Py_ssize_t axis = 0; axis < rank; axis++)
    if (!to_size(PyTuple_GetItem(tuple, axis), &shape->extents[axis])) return false;
  shape->rank = rank;
  return true;
}

static PyObject *tensor_new(PyObject *module, PyObject *args) {
  co_dtype dtype;
  tensor_shape shape;
  co_tensor tensor;
  if (!PyArg_ParseTuple(args, "IO&", &dtype, to_shape, &shape)) return NULL;
  return CALL(co_tensor_new(dtype, shape.extents, shape.rank, &tensor)) ? new_handle(TENSOR, tensor.id)
                                                                        : NULL;
}

static PyObject *tensor_info(PyObject *module, PyObject *handle) {
  co_tensor tensor;
  co_tensor_info info;
  if (!to_id(handle, &tensor) || !CALL(co_tensor_get_info(tensor, &info))) return NULL;
  PyObject *shape = PyTuple_New(info.rank);
  for (uint32_t axis = 0; shape && axis < info.rank; axis++) {
    PyObject *extent = PyLong_FromSize_t(info.shape[axis]);
    if (!extent || PyTuple_SetItem(shape, axis, extent) < 0) Py_CLEAR(shape);
  }
  return Py_BuildValue("INK", info.dtype, shape, (unsigned long long)info.size);
}

static PyObject *tensor_slice(PyObject *module, PyObject *args) {
  co_tensor tensor, slice;
  size_t begin, end;
  if (!PyArg_ParseTuple(args, "O&O&O&", to_id, &tensor, to_size, &begin, to_size, &end)) return NULL;
  return CALL(co_tensor_slice(tensor, begin, end, &slice))
             ? new_part(PyTuple_GetItem(args, 0), TENSOR, slice.id)
             : NULL;
}

static PyObject *tensor_reshape(PyObject *module, PyObject *args) {
  co_tensor tensor, reshaped;
  tensor_shape shape;
  if (!PyArg_ParseTuple(args, "O&O&", to_id, &tensor, to_shape, &shape) ||
      !CALL(co_tensor_reshape(tensor, shape.extents, shape.rank, &reshaped)))
    return NULL;
  return new_part(PyTuple_GetItem(args, 0), TENSOR, reshaped.id);
}

static PyObject *tensor_acquire(PyObject *module, PyObject *args) {
  co_tensor tensor;
  co_backend backend;
  co_access access;
  co_mem loan;
  if (!PyArg_ParseTuple(args, "O&O&I", to_id, &tensor, to_id, &backend, &access)) return NULL;
  return CALL(co_tensor_acquire(tensor, backend, access, &loan))
             ? new_part(PyTuple_GetItem(args, 0), MEMORY, loan.id)
             : NULL;
}

static PyObject *start_move(PyObject *args, co_status (*move)(co_tensor, co_backend)) {
  co_tensor tensor;
  co_backend backend;
  return none_if(PyArg_ParseTuple(args, "O&O&", to_id, &tensor, to_id, &backend) &&
                 CALL(move(tensor, backend)));
}

static PyObject *tensor_prefetch(PyObject *module, PyObject *args) {
  return start_move(args, co_tensor_prefetch);
}

static PyObject *tensor_evict(PyObject *module, PyObject *args) { return start_move(args, co_tensor_evict); }

static PyObject *tensor_advise(PyObject *module, PyObject *args) {
  co_tensor tensor;
  uint32_t advice;
  return none_if(PyArg_ParseTuple(args, "O&I", to_id, &tensor, &advice) &&
                 CALL(co_tensor_advise(tensor, advice)));
}

PyMethodDef tensor_functions[] = {{"tensor_new", tensor_new, METH_VARARGS, NULL},
                                  {"tensor_info", tensor_info, METH_O, NULL},
                                  {"tensor_slice", tensor_slice, METH_VARARGS, NULL},
                                  {"tensor_reshape", tensor_reshape, METH_VARARGS, NULL},
                                  {"tensor_acquire", tensor_acquire, METH_VARARGS, NULL},
                                  {"tensor_prefetch", tensor_prefetch, METH_VARARGS, NULL},
                                  {"tensor_evict", tensor_evict, METH_VARARGS, NULL},
                                  {"tensor_advise", tensor_advise, METH_VARARGS, NULL},
                                  {0}};
