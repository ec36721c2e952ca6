/* Keeps the order of events: what a callback emits waits until the current one has reached
 * everyone. */
#include "py_dispatch.h"

#include "py_dispatch_calls.h"
#include "py_finaliser.h"

/* This limit stops observers that answer each other's events for ever. */
#define MAX_ECHOES 100000

static PyObject *greenlet_name;

/* A line holds the events that callbacks have emitted, and functions to call after those. This
 * lists the lines of all hosts, oldest first, each as a tuple (waiting, thread, host). An item that
 * has been taken from a line is replaced by None. */
static PyObject *lines;

static inline struct emitter this_emitter(void) {
    PyThreadState *state = PyThreadState_Get();
    return (struct emitter){state->id, state->context};
}

/* Any Python code may let another thread move the array, so call this again after each callback. */
static inline struct activity *own_activity(Dispatcher *self, struct emitter emitter) {
    struct activity *activity = self->activities;
    while (activity->emitter.thread != emitter.thread ||
           activity->emitter.context != emitter.context)
        activity++;
    return activity;
}

/* Returns the activity whose callback the caller is inside of, or NULL. A callback may enter
 * another contextvars context, so the same thread is normally enough. But if greenlet is loaded,
 * another context more likely means that the callback has yielded to another run. */
static NOINLINE struct activity *enclosing_activity(Dispatcher *self) {
    struct emitter emitter = this_emitter();
    for (int i = 0; i < self->activity_count; i++) {
        struct emitter other = self->activities[i].emitter;
        if (other.thread == emitter.thread &&
            (other.context == emitter.context || !other.context ||
             !PyDict_GetItemWithError(PyImport_GetModuleDict(), greenlet_name)))
            return &self->activities[i];
    }
    return NULL;
}

bool is_dispatching(Dispatcher *self) {
    return self->activity_count && enclosing_activity(self);
}

static NOINLINE int grow_activities(Dispatcher *self) {
    int capacity = self->activity_capacity * 2 + 2;
    void *grown = PyMem_Realloc(self->activities, (size_t)capacity * sizeof *self->activities);
    if (!grown) {
        PyErr_NoMemory();
        return -1;
    }
    self->activities = grown;
    self->activity_capacity = capacity;
    return 0;
}

static PyObject *notify_in_order(Dispatcher *self, PyObject *context);

/* The collector is off here, because any Python code could move the caller's activity. */
static PyObject *open_line(Dispatcher *self, unsigned long long thread) {
    int was_enabled = PyGC_Disable();
    PyObject *waiting = PyList_New(0);
    PyObject *line = waiting ? Py_BuildValue("OKO", waiting, thread, self) : NULL;
    if (!line || PyList_Append(lines, line) < 0)
        Py_CLEAR(waiting);
    Py_XDECREF(line);
    if (was_enabled)
        PyGC_Enable();
    return waiting;
}

static PyObject *take_from_line(PyObject *waiting, Py_ssize_t place) {
    PyObject *item = PyList_GET_ITEM(waiting, place);
    PyList_SET_ITEM(waiting, place, Py_NewRef(Py_None));
    return item;
}

static void close_line(PyObject *waiting) {
    for (Py_ssize_t i = PyList_GET_SIZE(lines); i-- > 0;)
        if (PyTuple_GET_ITEM(PyList_GET_ITEM(lines, i), 0) == waiting) {
            if (PySequence_DelItem(lines, i) < 0)
                PyErr_Clear();
            return;
        }
}

static int enqueue(Dispatcher *self, PyObject *context) {
    struct activity *activity = enclosing_activity(self);
    if (!activity) { /* Making the copy imported greenlet, which changed the answer. */
        PyObject *result = notify_in_order(self, context);
        Py_XDECREF(result);
        return result ? 0 : -1;
    }
    if (!activity->waiting && !(activity->waiting = open_line(self, activity->emitter.thread)))
        return -1;
    if (activity->echoes < 0 || ++activity->echoes <= MAX_ECHOES)
        return PyList_Append(activity->waiting, context);
    PyErr_Format(PyExc_RuntimeError,
                 "observers emitted %d events in answer to their own; this one is "
                 "refused, since they seem to be in a loop",
                 MAX_ECHOES);
    return -1;
}

/* Puts a copy of the event in line, since the callback may go on to change what it has emitted. */
static NOINLINE PyObject *postpone(Dispatcher *self, PyObject *context) {
    PyObject *to_raise = NULL, *copy = snapshot_of(context, &to_raise);
    if (enqueue(self, copy) < 0)
        keep_exception(&to_raise);
    Py_DECREF(copy);
    return none_or_raise(to_raise);
}

static NOINLINE struct activity *notify_postponed(Dispatcher *self, struct emitter emitter,
                                                  PyObject **to_raise) {
    struct activity *activity = own_activity(self, emitter);
    PyObject *waiting = activity->waiting;
    activity->echoes = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(waiting); i++) {
        PyObject *item = take_from_line(waiting, i);
        if (is_context(item))
            notify(self, item, to_raise);
        else
            keep_error(PyObject_CallNoArgs(item), to_raise);
        Py_DECREF(item);
    }
    close_line(waiting);
    return own_activity(self, emitter);
}

static inline __attribute__((always_inline)) PyObject *
notify_now(Dispatcher *self, Notifier *notifier, PyObject *context) {
    struct emitter emitter = this_emitter();
    if (unlikely(self->activity_count == self->activity_capacity) && grow_activities(self) < 0)
        return NULL;
    self->activities[self->activity_count++] = (struct activity){emitter, NULL, -1};

    PyObject *to_raise = NULL;
    notifier(self, context, &to_raise);
    struct activity *activity = own_activity(self, emitter);
    PyObject *waiting = activity->waiting;
    if (unlikely(waiting))
        activity = notify_postponed(self, emitter, &to_raise);
    if (unlikely(activity != &self->activities[--self->activity_count]))
        *activity = self->activities[self->activity_count];
    Py_XDECREF(waiting);
    return none_or_raise(to_raise);
}

PyObject *notify_by(Dispatcher *self, Notifier *notifier, PyObject *context) {
    return notify_now(self, notifier, context);
}

static PyObject *notify_in_order(Dispatcher *self, PyObject *context) {
    return is_dispatching(self) ? postpone(self, context) : notify_now(self, notify, context);
}

static NOINLINE PyObject *notify_with_care(Dispatcher *self, PyObject *context) {
    if (is_dispatching(self))
        return postpone(self, context);
    if (is_in_finaliser())
        return hold(self, context);
    PyObject *to_raise = NULL;
    keep_error(finish_held(self, NULL), &to_raise);
    keep_error(notify_in_order(self, context), &to_raise);
    return none_or_raise(to_raise);
}

PyObject *dispatch(Dispatcher *self, PyObject *context) {
    PyObject *filled = NULL, *run_id, *result = NULL;
    if (!PyUnicode_GET_LENGTH(context_slot(context, RUN_ID_SLOT)) && (run_id = implied_run(self)) &&
        !(context = filled = context_with_run(context, run_id)))
        return NULL;
    if (likely(!opens_or_ends_a_run(shape_of(context))) || track_run(self, context) >= 0)
        result = unlikely(self->is_busy || running_finalisers) ? notify_with_care(self, context)
                                                               : notify_now(self, notify, context);
    Py_XDECREF(filled);
    return result;
}

static bool has_event(PyObject *waiting) {
    for (Py_ssize_t i = PyList_GET_SIZE(waiting);
         i-- > 0 && PyList_GET_ITEM(waiting, i) != Py_None;)
        if (is_context(PyList_GET_ITEM(waiting, i)))
            return true;
    return false;
}

static bool has_own_event(PyObject *line) {
    return PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(line, 1)) == this_emitter().thread &&
           has_event(PyTuple_GET_ITEM(line, 0));
}

static PyObject *waiting_hosts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *hosts = PyList_New(0);
    for (Py_ssize_t i = 0; hosts && i < PyList_GET_SIZE(lines); i++) {
        PyObject *line = PyList_GET_ITEM(lines, i);
        if (has_own_event(line) && PyList_Append(hosts, PyTuple_GET_ITEM(line, 2)) < 0)
            Py_CLEAR(hosts);
    }
    return hosts;
}

/* The oldest line is the outermost, and so the last to be delivered. */
static PyObject *after_waiting_events(PyObject *Py_UNUSED(module), PyObject *work) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(lines); i++) {
        PyObject *line = PyList_GET_ITEM(lines, i);
        if (has_own_event(line))
            return PyList_Append(PyTuple_GET_ITEM(line, 0), work) < 0 ? NULL : Py_NewRef(Py_True);
    }
    Py_RETURN_FALSE;
}

int add_dispatch(PyObject *module) {
    static PyMethodDef functions[] = {
        {"waiting_hosts", waiting_hosts, METH_NOARGS, NULL},
        {"after_waiting_events", after_waiting_events, METH_O, NULL},
        {0},
    };
    if (!(greenlet_name = PyUnicode_InternFromString("greenlet")) || !(lines = PyList_New(0)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
