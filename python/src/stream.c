/* Streams and events. */
#include "core.h"

static PyObject *stream_new(PyObject *module, PyObject *handle) {
  co_backend backend;
  co_stream stream;
  if (!to_id(handle, &backend) || !CALL(co_stream_new(backend, &stream))) return NULL;
  return new_handle(STREAM, stream.id);
}

static PyObject *stream_from_raw(PyObject *module, PyObject *args) {
  co_backend backend;
  void *raw;
  PyObject *lender;
  co_stream stream;
  if (!PyArg_ParseTuple(args, "O&O&O", to_id, &backend, to_pointer, &raw, &lender) ||
      !CALL(co_stream_from_raw(backend, raw, &stream)))
    return NULL;
  PyObject *handle = new_handle(STREAM, stream.id);
  if (handle) ((handle_object *)handle)->lender = Py_NewRef(lender);
  return handle;
}

static PyObject *stream_raw(PyObject *module, PyObject *handle) {
  co_stream stream;
  void *raw;
  return to_id(handle, &stream) && CALL(co_stream_as_raw(stream, &raw)) ? PyLong_FromVoidPtr(raw) : NULL;
}

static PyObject *stream_synchronize(PyObject *module, PyObject *handle) {
  co_stream stream;
  return none_if(to_id(handle, &stream) && CALL(co_stream_synchronize(stream)));
}

static PyObject *event_record(PyObject *module, PyObject *handle) {
  co_stream stream;
  co_event event;
  return to_id(handle, &stream) && CALL(co_event_record(stream, &event)) ? new_handle(EVENT, event.id) : NULL;
}

static PyObject *event_is_done(PyObject *module, PyObject *handle) {
  co_event event;
  bool done;
  return to_id(handle, &event) && CALL(co_event_is_done(event, &done)) ? PyBool_FromLong(done) : NULL;
}

static PyObject *event_synchronize(PyObject *module, PyObject *handle) {
  co_event event;
  return none_if(to_id(handle, &event) && CALL(co_event_synchronize(event)));
}

static PyObject *event_elapsed(PyObject *module, PyObject *args) {
  co_event start, end;
  double seconds;
  if (!PyArg_ParseTuple(args, "O&O&", to_id, &start, to_id, &end)) return NULL;
  return CALL(co_event_elapsed(start, end, &seconds)) ? PyFloat_FromDouble(seconds) : NULL;
}

PyMethodDef stream_functions[] = {{"stream_new", stream_new, METH_O, NULL},
                                  {"stream_from_raw", stream_from_raw, METH_VARARGS, NULL},
                                  {"stream_raw", stream_raw, METH_O, NULL},
                                  {"stream_synchronize", stream_synchronize, METH_O, NULL},
                                  {"event_record", event_record, METH_O, NULL},
                                  {"event_is_done", event_is_done, METH_O, NULL},
                                  {"event_synchronize", event_synchronize, METH_O, NULL},
                                  {"event_elapsed", event_elapsed, METH_VARARGS, NULL},
                                  {0}};
