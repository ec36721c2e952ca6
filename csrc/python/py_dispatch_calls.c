/* The rare parts of calling observers: handling their errors, and making a fan-out function. */
#include "py_dispatch_calls.h"

void absorb_error(Dispatcher *self, PyObject *callback, PyObject *context, PyObject **to_raise) {
    bool ordinary = PyErr_ExceptionMatches(PyExc_Exception);
    PyObject *error = take_exception();
    self->errors += ordinary;
    if (!*to_raise && (self->raise_errors || !ordinary)) {
        *to_raise = error;
        return;
    }
    PyObject *result =
        PyObject_CallMethod((PyObject *)self, "_report", "OOO", callback, context, error);
    /* True says that a signal handler raised it, and so it is no fault of the observer. */
    if (result == Py_True && !*to_raise) {
        self->errors -= ordinary;
        *to_raise = Py_NewRef(error);
    }
    Py_DECREF(error);
    if (result)
        Py_DECREF(result);
    else if (!*to_raise && !PyErr_ExceptionMatches(PyExc_Exception))
        *to_raise = take_exception();
    else
        PyErr_Clear(); /* A broken log handler must not harm the run either. */
}

void make_fan_out(Dispatcher *self, struct route *route, PyObject *callbacks, PyObject **to_raise) {
    PyObject *function = PyObject_CallMethod((PyObject *)self, "_fan_out", "(O)", callbacks);
    if (function && PyFunction_Check(function) && route->callbacks == callbacks)
        Py_XSETREF(route->fan_out, Py_NewRef(function));
    if (!function && PyErr_ExceptionMatches(PyExc_RecursionError))
        PyErr_Clear();
    else
        keep_error(function, to_raise);
}

/* A fan-out has one call on each line from line 2 on, so the line number tells which one raised. */
Py_ssize_t absorb_fan_out_error(Dispatcher *self, PyObject *callbacks, PyObject *context,
                                PyObject **to_raise) {
    PyObject *error = take_exception(), *traceback = PyException_GetTraceback(error);
    PyObject *line = traceback ? PyObject_GetAttrString(traceback, "tb_lineno") : NULL;
    Py_ssize_t called = line && PyLong_Check(line) ? PyLong_AsSsize_t(line) - 1 : 0;
    Py_XDECREF(line);
    Py_XDECREF(traceback);
    restore_exception(error);
    if (called < 1 || called > PyTuple_GET_SIZE(callbacks)) {
        keep_exception(to_raise);
        return 0;
    }
    absorb_error(self, PyTuple_GET_ITEM(callbacks, called - 1), context, to_raise);
    return called;
}
