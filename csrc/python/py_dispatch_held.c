/* Holds the events that finalisers emit. A finaliser may have interrupted the holder of any lock,
 * so it must not call observers.
 *
 * The host's next event delivers them, or else the thread of pyobserver/_later.py does. They stay
 * on the host until all are delivered, so that no later event overtakes them. A thread that needs
 * them delivered waits for the one that is delivering, and takes over if one observer blocks that
 * thread for too long. */
#include "py_dispatch.h"

#include "py_dispatch_calls.h"
#include "py_retry.h"

#include <time.h>

/* A thread waits no longer than this for one call, since the observer may need a lock that it
 * holds. */
#define PATIENCE_NS 250000000
#define POLL_NS 200000

static PyObject *holding; /* a list of the hosts that hold events */
static PyObject *release_soon_name;

static void stop_holding(Dispatcher *self) {
    struct held old = self->held;
    self->held = (struct held){.shift = old.shift + 1};
    self->is_holding = false;
    for (Py_ssize_t i = PyList_GET_SIZE(holding); i-- > 0;)
        if (PyList_GET_ITEM(holding, i) == (PyObject *)self && PySequence_DelItem(holding, i) < 0)
            PyErr_Clear();
    Py_XDECREF(old.items);
    Py_XDECREF(old.callbacks);
}

/* The child of a fork drops the events that it inherited, since its parent delivers them. */
static bool holds_events(Dispatcher *self) {
    if (self->is_holding && self->held.generation != fork_generation)
        stop_holding(self);
    return self->is_holding;
}

/* The collector is off here, because a finaliser could try to hold an event too. */
static int start_holding(Dispatcher *self) {
    int was_enabled = PyGC_Disable();
    PyObject *items = PyList_New(0);
    if (was_enabled)
        PyGC_Enable();
    if (!items || PyList_Append(holding, (PyObject *)self) < 0) {
        Py_XDECREF(items);
        return -1;
    }
    self->held.items = items;
    self->held.generation = fork_generation;
    self->is_holding = true;
    return 0;
}

PyObject *hold(Dispatcher *self, PyObject *context) {
    PyObject *to_raise = NULL, *copy = snapshot_of(context, &to_raise), *host = (PyObject *)self;
    bool is_first = !holds_events(self);
    if ((is_first && start_holding(self) < 0) || PyList_Append(self->held.items, copy) < 0)
        keep_exception(&to_raise);
    if (is_first)
        Py_XDECREF(try_method_twice(release_soon_name, &host, 1, &to_raise));
    Py_DECREF(copy);
    return none_or_raise(to_raise);
}

static bool is_on_duty(Dispatcher *self, uint64_t shift) {
    return holds_events(self) && self->held.shift == shift;
}

static void make_call(Dispatcher *self, PyObject *call, PyObject *context, PyObject **to_raise) {
    if (PyTuple_CheckExact(call)) /* from `plan_redacted` */
        call_observer(self, PyTuple_GET_ITEM(call, 0), PyTuple_GET_ITEM(call, 1), to_raise);
    else
        call_observer(self, call, context, to_raise);
}

/* An event must be redacted only once. So a thread that takes over during the redaction finds an
 * empty list of calls, and this thread then makes the calls itself. */
static void redact_held(Dispatcher *self, PyObject *context, PyObject **to_raise) {
    uint64_t shift = self->held.shift;
    self->held.callbacks = PyTuple_New(0);
    PyObject *plan = plan_redacted(self, context, to_raise);
    if (plan && is_on_duty(self, shift)) {
        Py_XSETREF(self->held.callbacks, plan);
        return;
    }
    for (Py_ssize_t i = 0; plan && i < PyTuple_GET_SIZE(plan); i++)
        make_call(self, PyTuple_GET_ITEM(plan, i), context, to_raise);
    Py_XDECREF(plan);
}

/* Each call is claimed before it is made, so that whoever takes over makes only the others. */
static void notify_the_rest(Dispatcher *self, PyObject *context, PyObject **to_raise) {
    struct held *held = &self->held;
    uint64_t shift = held->shift;
    if (!held->callbacks && self->stage)
        redact_held(self, context, to_raise);
    else if (!held->callbacks)
        held->callbacks = Py_XNewRef(self->routes[shape_of(context)->index].callbacks);
    PyObject *callbacks = Py_XNewRef(held->callbacks);
    while (callbacks && is_on_duty(self, shift) && held->called < PyTuple_GET_SIZE(callbacks)) {
        held->calls_begun++;
        make_call(self, PyTuple_GET_ITEM(callbacks, held->called++), context, to_raise);
    }
    if (is_on_duty(self, shift)) {
        held->next++;
        held->called = 0;
        Py_CLEAR(held->callbacks);
    }
    Py_XDECREF(callbacks);
}

/* It returns early if another thread takes over. */
static void deliver(Dispatcher *self, PyObject **to_raise) {
    struct held *held = &self->held;
    uint64_t shift = ++held->shift;
    held->thread = PyThreadState_Get()->id;
    while (is_on_duty(self, shift) && held->next < PyList_GET_SIZE(held->items)) {
        Py_ssize_t place = held->next;
        PyObject *item = Py_NewRef(PyList_GET_ITEM(held->items, place));
        if (is_context(item)) {
            keep_error(notify_by(self, notify_the_rest, item), to_raise);
            /* Without memory no observer was called, and trying again might never end. */
            if (is_on_duty(self, shift) && held->next == place)
                held->next++;
        } else {
            held->next++;
            held->calls_begun++;
            keep_error(PyObject_CallNoArgs(item), to_raise);
        }
        Py_DECREF(item);
    }
    if (is_on_duty(self, shift))
        stop_holding(self);
}

/* This runs no signal handler, because a handler's events would overtake the caller's. */
static void wait_for_other_thread(Dispatcher *self) {
    struct held *held = &self->held;
    uint64_t calls_begun = held->calls_begun, own = PyThreadState_Get()->id;
    int64_t since_ns = clock_now_ns();
    while (holds_events(self) && held->thread && held->thread != own) {
        int64_t now_ns = clock_now_ns();
        if (held->calls_begun != calls_begun || now_ns < since_ns) {
            calls_begun = held->calls_begun;
            since_ns = now_ns;
        } else if (now_ns - since_ns > PATIENCE_NS) {
            held->calls_begun++; /* Other waiters see progress, so only this one takes over. */
            return;
        }
        PyThreadState *state = PyEval_SaveThread();
        nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
        PyEval_RestoreThread(state);
    }
}

PyObject *finish_held(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    PyObject *to_raise = NULL;
    while (holds_events(self)) {
        wait_for_other_thread(self);
        if (holds_events(self))
            deliver(self, &to_raise);
    }
    return none_or_raise(to_raise);
}

PyObject *release_held(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    PyObject *to_raise = NULL;
    if (holds_events(self) && !self->held.thread)
        deliver(self, &to_raise);
    return none_or_raise(to_raise);
}

PyObject *after_held(Dispatcher *self, PyObject *work) {
    if (!holds_events(self))
        Py_RETURN_FALSE;
    return PyList_Append(self->held.items, work) < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject *holding_hosts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *hosts = PyList_New(0);
    for (Py_ssize_t i = 0; hosts && i < PyList_GET_SIZE(holding); i++) {
        PyObject *host = PyList_GET_ITEM(holding, i);
        if (((Dispatcher *)host)->held.generation == fork_generation &&
            PyList_Append(hosts, host) < 0)
            Py_CLEAR(hosts);
    }
    return hosts;
}

int add_held(PyObject *module) {
    static PyMethodDef functions[] = {{"holding_hosts", holding_hosts, METH_NOARGS, NULL}, {0}};
    if (!(release_soon_name = PyUnicode_InternFromString("_release_soon")) ||
        !(holding = PyList_New(0)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
