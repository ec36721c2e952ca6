/* Calls each observer of an event in order, and keeps their errors away from the agent's loop. The
 * first exception that the loop must see is kept in `to_raise`. */
#ifndef PYOBSERVER_PY_DISPATCH_CALLS_H
#define PYOBSERVER_PY_DISPATCH_CALLS_H

#include "py_dispatcher.h"
#include "py_redaction.h"

/* Take the exception of a callback. */
void absorb_error(Dispatcher *self, PyObject *callback, PyObject *context, PyObject **to_raise);

/* Take the exception of a fan-out. Returns how many callbacks it has dealt with. */
Py_ssize_t absorb_fan_out_error(Dispatcher *self, PyObject *callbacks, PyObject *context,
                                PyObject **to_raise);

void make_fan_out(Dispatcher *self, struct route *route, PyObject *callbacks, PyObject **to_raise);

static inline Py_ssize_t fan_out(Dispatcher *self, PyObject *function, PyObject *callbacks,
                                 PyObject *context, PyObject **to_raise) {
    /* A trace function could raise between two calls, and an observer would get the blame. */
    if (PyThreadState_Get()->c_tracefunc)
        return 0;
    Py_INCREF(function);
    PyObject *result = PyObject_CallOneArg(function, context);
    Py_DECREF(function);
    if (unlikely(!result))
        return absorb_fan_out_error(self, callbacks, context, to_raise);
    Py_DECREF(result);
    return PyTuple_GET_SIZE(callbacks);
}

static inline __attribute__((always_inline)) void
call_observer(Dispatcher *self, PyObject *callback, PyObject *context, PyObject **to_raise) {
    PyObject *result;
    if (PyMethod_Check(callback) && PyFunction_Check(PyMethod_GET_FUNCTION(callback))) {
        PyObject *function = PyMethod_GET_FUNCTION(callback);
        PyObject *args[] = {PyMethod_GET_SELF(callback), context};
        result = ((PyFunctionObject *)function)->vectorcall(function, args, 2, NULL);
    } else if (is_publisher(callback)) {
        result = publish_context((Publisher *)callback, context, NULL);
        /* A hub keeps its own errors to itself, so this one belongs to the application. */
        if (unlikely(!result) && !*to_raise) {
            *to_raise = take_exception();
            return;
        }
    } else if (callback == self->stage) {
        notify_redacted(self, context, to_raise);
        return;
    } else {
        result = PyObject_CallOneArg(callback, context);
    }
    if (likely(result))
        Py_DECREF(result);
    else
        absorb_error(self, callback, context, to_raise);
}

static inline __attribute__((always_inline)) void
notify_along(Dispatcher *self, struct route *route, PyObject *context, PyObject **to_raise) {
    PyObject *callbacks = route->callbacks;
    if (!callbacks)
        return;
    Py_INCREF(callbacks); /* a callback may register or unregister */
    Py_ssize_t called = 0;
    if (route->fan_out)
        called = fan_out(self, route->fan_out, callbacks, context, to_raise);
    else if (unlikely(route->events_until_fan_out) && !--route->events_until_fan_out)
        make_fan_out(self, route, callbacks, to_raise);
    for (Py_ssize_t i = called; i < PyTuple_GET_SIZE(callbacks); i++)
        call_observer(self, PyTuple_GET_ITEM(callbacks, i), context, to_raise);
    Py_DECREF(callbacks);
}

static inline void notify(Dispatcher *self, PyObject *context, PyObject **to_raise) {
    notify_along(self, &self->routes[shape_of(context)->index], context, to_raise);
}

#endif
