/* Dispatch: fills in the run, calls each observer in order, and keeps their errors from the loop.
 */
#include "py_dispatcher.h"

/* Stops observers that answer each other's events for ever. */
#define MAX_ECHOES 100000

static PyObject *greenlet_name;

/* How many events of this thread wait their turn in any host, and what is to be done after them. */
static _Thread_local Py_ssize_t waiting_events;
static _Thread_local PyObject *work_after_them;

/* Holds the innermost `with host.run()`: a list, laid out as in host/scope.py. */
static PyObject *current_scope;
enum { SCOPE_HOST, SCOPE_RUN_ID, SCOPE_OUTER, SCOPE_RUN, SCOPE_SIZE };

PyObject *implied_run(Dispatcher *self) {
    PyObject *innermost = NULL;
    if (!self->has_scopes || PyContextVar_Get(current_scope, NULL, &innermost) < 0 || !innermost)
        return self->only_run;
    Py_DECREF(innermost); /* the context keeps it */
    for (PyObject *scope = innermost; PyList_CheckExact(scope) && Py_SIZE(scope) == SCOPE_SIZE;
         scope = PyList_GET_ITEM(scope, SCOPE_OUTER))
        if (PyList_GET_ITEM(scope, SCOPE_HOST) == (PyObject *)self)
            return PyList_GET_ITEM(scope, SCOPE_RUN_ID);
    return self->only_run;
}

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

static inline void notify(Dispatcher *self, PyObject *context, PyObject **to_raise) {
    PyObject *callbacks = self->routes[shape_of(context)->index].callbacks;
    if (!callbacks)
        return;
    Py_INCREF(callbacks); /* a callback may register or unregister */
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(callbacks); i++) {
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

static int enqueue(Dispatcher *self, PyObject *context) {
    PyObject *spare = PyList_New(0);
    if (!spare)
        return -1;
    struct activity *activity = enclosing_activity(self);
    if (!activity) { /* making the copy was the first use of greenlets */
        Py_DECREF(spare);
        PyObject *result = dispatch(self, context);
        Py_XDECREF(result);
        return result ? 0 : -1;
    }
    if (activity->waiting)
        Py_DECREF(spare);
    else
        activity->waiting = spare;
    if (activity->echoes < 0 || ++activity->echoes <= MAX_ECHOES) {
        int status = PyList_Append(activity->waiting, context);
        waiting_events += status == 0;
        return status;
    }
    PyErr_Format(PyExc_RuntimeError,
                 "observers emitted %d events in answer to their own; this one is "
                 "refused, since they seem to be in a loop",
                 MAX_ECHOES);
    return -1;
}

/* The callback may go on to change what it has emitted, so a copy waits. */
static NOINLINE PyObject *postpone(Dispatcher *self, PyObject *context) {
    PyObject *copy = shape_of(context)->role <= THINKING_DELTA
                         ? Py_NewRef(context)
                         : PyObject_CallMethod((PyObject *)self, "_snapshot", "O", context);
    int status = copy && check_context(copy) == 0 ? enqueue(self, copy) : -1;
    Py_XDECREF(copy);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static void do_work_after_events(PyObject **to_raise) {
    PyObject *works = work_after_them;
    work_after_them = NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(works); i++) {
        PyObject *result = PyObject_CallNoArgs(PyList_GET_ITEM(works, i));
        if (!result && !*to_raise)
            *to_raise = take_exception();
        PyErr_Clear();
        Py_XDECREF(result);
    }
    Py_DECREF(works);
}

static NOINLINE struct activity *notify_postponed(Dispatcher *self, struct emitter emitter,
                                                  PyObject **to_raise) {
    struct activity *activity = own_activity(self, emitter);
    PyObject *waiting = activity->waiting;
    activity->echoes = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(waiting); i++) {
        waiting_events--;
        notify(self, PyList_GET_ITEM(waiting, i), to_raise);
        if (!waiting_events && work_after_them)
            do_work_after_events(to_raise);
    }
    return own_activity(self, emitter);
}

static inline PyObject *notify_in_order(Dispatcher *self, PyObject *context) {
    if (unlikely(is_dispatching(self)))
        return postpone(self, context);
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
    if (likely(!to_raise))
        Py_RETURN_NONE;
    restore_exception(to_raise);
    return NULL;
}

PyObject *dispatch(Dispatcher *self, PyObject *context) {
    PyObject *filled = NULL, *run_id, *result = NULL;
    if (!PyUnicode_GET_LENGTH(context_slot(context, RUN_ID_SLOT)) && (run_id = implied_run(self)) &&
        !(context = filled = context_with_run(context, run_id)))
        return NULL;
    if (likely(!opens_or_ends_a_run(shape_of(context))) || track_run(self, context) >= 0)
        result = notify_in_order(self, context);
    Py_XDECREF(filled);
    return result;
}

static PyObject *events_are_waiting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(waiting_events);
}

static PyObject *after_waiting_events(PyObject *Py_UNUSED(module), PyObject *work) {
    if (!waiting_events)
        Py_RETURN_FALSE;
    if ((!work_after_them && !(work_after_them = PyList_New(0))) ||
        PyList_Append(work_after_them, work) < 0)
        return NULL;
    Py_RETURN_TRUE;
}

int add_dispatch(PyObject *module) {
    static PyMethodDef functions[] = {
        {"events_are_waiting", events_are_waiting, METH_NOARGS, NULL},
        {"after_waiting_events", after_waiting_events, METH_O, NULL},
        {0},
    };
    if (PyModule_AddFunctions(module, functions) < 0)
        return -1;
    if (!(greenlet_name = PyUnicode_InternFromString("greenlet")) ||
        !(current_scope = PyContextVar_New("pyobserver.scope", NULL)))
        return -1;
    return PyModule_AddObjectRef(module, "current_scope", current_scope);
}
