/* Dispatch: fills in the run, calls each observer in order, and keeps their errors from the loop.
 */
#include "py_dispatcher.h"

#include "py_finaliser.h"

/* Stops observers that answer each other's events for ever. */
#define MAX_ECHOES 100000

static PyObject *greenlet_name;

/* The `waiting` and `held` lists of all hosts, oldest first, each in a pair with its owner. They
 * hold events, and functions to call after them. What has been taken from one is None there. */
static PyObject *lines;

/* The owner of a `waiting` list is its thread. This owns those that are `held` in this process. */
#define FINALISERS (~fork_generation)

static NOINLINE int track_run(Dispatcher *self, PyObject *context) {
    PyObject *run_id = context_slot(context, RUN_ID_SLOT);
    if (!PyUnicode_GET_LENGTH(run_id))
        return 0;
    if (!self->open_runs && !(self->open_runs = PyDict_New()))
        return -1;
    int status;
    if (shape_of(context)->role == RUN_START)
        status = PyDict_SetItem(self->open_runs, run_id, Py_None);
    else if ((status = PyDict_Contains(self->open_runs, run_id)) > 0)
        status = PyDict_DelItem(self->open_runs, run_id);
    PyObject *only_run = NULL;
    Py_ssize_t position = 0;
    if (PyDict_GET_SIZE(self->open_runs) == 1)
        PyDict_Next(self->open_runs, &position, &only_run, NULL);
    Py_XSETREF(self->only_run, Py_XNewRef(only_run));
    return status;
}

/* Take the exception of a callback. The first that the loop must see is kept in `to_raise`. */
static NOINLINE void absorb_error(Dispatcher *self, PyObject *callback, PyObject *context,
                                  PyObject **to_raise) {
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
        PyErr_Clear(); /* a broken log handler must not harm the run either */
}

static NOINLINE void make_fan_out(Dispatcher *self, struct route *route, PyObject *callbacks,
                                  PyObject **to_raise) {
    PyObject *function = PyObject_CallMethod((PyObject *)self, "_fan_out", "(O)", callbacks);
    if (function && PyFunction_Check(function) && route->callbacks == callbacks)
        Py_XSETREF(route->fan_out, Py_NewRef(function));
    if (!function && PyErr_ExceptionMatches(PyExc_RecursionError))
        PyErr_Clear();
    else
        keep_error(function, to_raise);
}

/* A fan-out has raised. Line 2 calls the first callback. Returns how many it has dealt with. */
static NOINLINE Py_ssize_t absorb_fan_out_error(Dispatcher *self, PyObject *callbacks,
                                                PyObject *context, PyObject **to_raise) {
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

static Py_ssize_t fan_out(Dispatcher *self, PyObject *function, PyObject *callbacks,
                          PyObject *context, PyObject **to_raise) {
    /* A trace function could raise between two calls, which would look like one of them. */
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

static inline void notify(Dispatcher *self, PyObject *context, PyObject **to_raise) {
    struct route *route = &self->routes[shape_of(context)->index];
    PyObject *callbacks = route->callbacks;
    if (!callbacks)
        return;
    Py_INCREF(callbacks); /* a callback may register or unregister */
    Py_ssize_t called = 0;
    if (route->fan_out)
        called = fan_out(self, route->fan_out, callbacks, context, to_raise);
    else if (unlikely(route->events_until_fan_out) && !--route->events_until_fan_out)
        make_fan_out(self, route, callbacks, to_raise);
    for (Py_ssize_t i = called; i < PyTuple_GET_SIZE(callbacks); i++) {
        PyObject *callback = PyTuple_GET_ITEM(callbacks, i), *result;
        if (PyMethod_Check(callback) && PyFunction_Check(PyMethod_GET_FUNCTION(callback))) {
            PyObject *function = PyMethod_GET_FUNCTION(callback);
            PyObject *args[] = {PyMethod_GET_SELF(callback), context};
            result = ((PyFunctionObject *)function)->vectorcall(function, args, 2, NULL);
        } else if (is_publisher(callback)) {
            result = publish_context((Publisher *)callback, context, NULL);
            /* A hub keeps its own errors to itself, so this one belongs to the application. */
            if (unlikely(!result) && !*to_raise) {
                *to_raise = take_exception();
                continue;
            }
        } else {
            result = PyObject_CallOneArg(callback, context);
        }
        if (likely(result))
            Py_DECREF(result);
        else
            absorb_error(self, callback, context, to_raise);
    }
    Py_DECREF(callbacks);
}

static inline struct emitter this_emitter(void) {
    PyThreadState *state = PyThreadState_Get();
    return (struct emitter){state->id, state->context};
}

/* Any Python code may let other threads move the array, so look again after each call. */
static inline struct activity *own_activity(Dispatcher *self, struct emitter emitter) {
    struct activity *activity = self->activities;
    while (activity->emitter.thread != emitter.thread ||
           activity->emitter.context != emitter.context)
        activity++;
    return activity;
}

/* The activity whose callback the caller is inside of, if any. A callback may enter another
 * context; but where there are greenlets, it has more likely yielded to another run. */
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

/* Runs no Python, which could move an activity. */
static PyObject *open_line(unsigned long long owner) {
    int was_enabled = PyGC_Disable();
    PyObject *waiting = PyList_New(0);
    PyObject *line = waiting ? Py_BuildValue("OK", waiting, owner) : NULL;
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
    if (!activity) { /* making the copy was the first use of greenlets */
        PyObject *result = notify_in_order(self, context);
        Py_XDECREF(result);
        return result ? 0 : -1;
    }
    if (!activity->waiting && !(activity->waiting = open_line(activity->emitter.thread)))
        return -1;
    if (activity->echoes < 0 || ++activity->echoes <= MAX_ECHOES)
        return PyList_Append(activity->waiting, context);
    PyErr_Format(PyExc_RuntimeError,
                 "observers emitted %d events in answer to their own; this one is "
                 "refused, since they seem to be in a loop",
                 MAX_ECHOES);
    return -1;
}

/* The callback may go on to change what it has emitted, so a copy waits. */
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

static inline __attribute__((always_inline)) PyObject *notify_now(Dispatcher *self,
                                                                  PyObject *context) {
    struct emitter emitter = this_emitter();
    if (unlikely(self->activity_count == self->activity_capacity) && grow_activities(self) < 0)
        return NULL;
    self->activities[self->activity_count++] = (struct activity){emitter, NULL, -1};

    PyObject *to_raise = NULL;
    notify(self, context, &to_raise);
    struct activity *activity = own_activity(self, emitter);
    PyObject *waiting = activity->waiting;
    if (unlikely(waiting))
        activity = notify_postponed(self, emitter, &to_raise);
    if (unlikely(activity != &self->activities[--self->activity_count]))
        *activity = self->activities[self->activity_count];
    Py_XDECREF(waiting);
    return none_or_raise(to_raise);
}

static PyObject *notify_in_order(Dispatcher *self, PyObject *context) {
    return is_dispatching(self) ? postpone(self, context) : notify_now(self, context);
}

/* A list, or NULL. What the child of a fork has inherited is its parent's to deliver. */
static PyObject *take_held(Dispatcher *self) {
    PyObject *held = self->held;
    self->held = NULL;
    self->is_holding = false;
    if (held && self->held_generation != fork_generation) {
        close_line(held);
        Py_CLEAR(held);
    }
    return held;
}

/* A finaliser may have interrupted the holder of any lock, so its events wait for the host's next
 * one, or else for the thread of pyobserver/_later.py. */
static PyObject *hold(Dispatcher *self, PyObject *context) {
    PyObject *to_raise = NULL, *copy = snapshot_of(context, &to_raise);
    PyObject *held = take_held(self);
    bool is_first = !held;
    self->held = held ? held : open_line(FINALISERS);
    self->is_holding = self->held != NULL;
    self->held_generation = fork_generation;
    if (!self->held || PyList_Append(self->held, copy) < 0)
        keep_exception(&to_raise);
    for (int attempt = 0; is_first && attempt < 2; attempt++)
        if (keep_error(PyObject_CallMethod((PyObject *)self, "_release_soon", NULL), &to_raise))
            break;
    Py_DECREF(copy);
    return none_or_raise(to_raise);
}

PyObject *release_held(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    PyObject *held = take_held(self), *to_raise = NULL;
    if (!held)
        Py_RETURN_NONE;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(held); i++) {
        PyObject *item = take_from_line(held, i);
        keep_error(is_context(item) ? notify_in_order(self, item) : PyObject_CallNoArgs(item),
                   &to_raise);
        Py_DECREF(item);
    }
    close_line(held);
    Py_DECREF(held);
    return none_or_raise(to_raise);
}

static NOINLINE PyObject *notify_with_care(Dispatcher *self, PyObject *context) {
    if (is_dispatching(self))
        return postpone(self, context);
    if (is_in_finaliser())
        return hold(self, context);
    PyObject *to_raise = NULL;
    keep_error(release_held(self, NULL), &to_raise);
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
                                                               : notify_now(self, context);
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

/* Of the lists in which an event of the caller waits, the one that will be delivered last; or NULL.
 */
static PyObject *own_line(void) {
    PyObject *outermost = NULL, *newest_held = NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(lines); i++) {
        PyObject *line = PyList_GET_ITEM(lines, i), *waiting = PyTuple_GET_ITEM(line, 0);
        uint64_t owner = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(line, 1));
        if (owner == FINALISERS && is_in_finaliser() && has_event(waiting))
            newest_held = waiting;
        else if (!outermost && owner == this_emitter().thread && has_event(waiting))
            outermost = waiting;
    }
    return newest_held ? newest_held : outermost;
}

static PyObject *events_are_waiting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(own_line() != NULL);
}

static PyObject *after_waiting_events(PyObject *Py_UNUSED(module), PyObject *work) {
    PyObject *waiting = own_line();
    return waiting && PyList_Append(waiting, work) < 0 ? NULL : PyBool_FromLong(waiting != NULL);
}

int add_dispatch(PyObject *module) {
    static PyMethodDef functions[] = {
        {"events_are_waiting", events_are_waiting, METH_NOARGS, NULL},
        {"after_waiting_events", after_waiting_events, METH_O, NULL},
        {0},
    };
    if (!(greenlet_name = PyUnicode_InternFromString("greenlet")) || !(lines = PyList_New(0)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
