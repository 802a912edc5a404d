/* Lets deleters into the interpreter, until it shuts down. A thread that asks for the GIL after that point is
 * killed or hangs, so an exit hook closes the door and waits for those that are already inside. */
#include "core.h"

#include <stdatomic.h>
#include <time.h>

static atomic_bool closed;
static atomic_int visitors;

bool enter_python(PyGILState_STATE *state) {
  visitors++;
  if (closed) {
    visitors--;
    return false;
  }
  *state = PyGILState_Ensure();
  return true;
}

void leave_python(PyGILState_STATE state) {
  PyGILState_Release(state);
  visitors--;
}

static PyObject *before_exit(PyObject *module, PyObject *unused) {
  closed = true;
  PyThreadState *thread_state = PyEval_SaveThread();
  while (visitors > 0) nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
  PyEval_RestoreThread(thread_state);
  return none_if(true);
}

/* The threads that were inside do not exist in the child. */
static PyObject *after_fork(PyObject *module, PyObject *unused) {
  visitors = 0;
  return none_if(true);
}

PyMethodDef interpreter_functions[] = {
    {"before_exit", before_exit, METH_NOARGS, NULL}, {"after_fork", after_fork, METH_NOARGS, NULL}, {0}};
