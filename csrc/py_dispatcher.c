/* Dispatch: fills in the run, calls each observer in order, and keeps their errors from the loop.
 */
#include "py_dispatcher.h"

/* Stops observers that answer each other's events for ever. */
#define MAX_ECHOES 100000

PyTypeObject *dispatcher_type;
static PyObject *greenlet_name;

/* Holds the innermost `with host.run()`: a list, laid out as in host/scope.py. */
static PyObject *current_scope;
enum { SCOPE_HOST, SCOPE_RUN_ID, SCOPE_OUTER, SCOPE_RUN, SCOPE_SIZE };

/* Borrowed. NULL when there is none, or several. */
static PyObject *implied_run(Dispatcher *self) {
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
    PyObject *copy = shape_of(context)->role <= THINKING_DELTA
                         ? Py_NewRef(context)
                         : PyObject_CallMethod((PyObject *)self, "_snapshot", "O", context);
    int status = copy && check_context(copy) == 0 ? enqueue(self, copy) : -1;
    Py_XDECREF(copy);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static NOINLINE struct activity *notify_postponed(Dispatcher *self, struct emitter emitter,
                                                  PyObject **to_raise) {
    struct activity *activity = own_activity(self, emitter);
    PyObject *waiting = activity->waiting;
    activity->echoes = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(waiting); i++)
        notify(self, PyList_GET_ITEM(waiting, i), to_raise);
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

static inline bool opens_or_ends_a_run(const struct shape *shape) {
    return shape->role == RUN_START || shape->role == RUN_END;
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

static NOINLINE PyObject *wrong_context(const struct shape *shape, PyObject *given) {
    const char *name = Py_TYPE(given)->tp_name;
    return PyErr_Format(PyExc_TypeError, "%U() takes a %s, not %s%s", shape->callback,
                        strrchr(shape->type->tp_name, '.') + 1,
                        is_context(given) ? strrchr(name, '.') + 1 : name,
                        is_context(given) ? "; emit() takes any context" : "");
}

static inline PyObject *on_kind(Dispatcher *self, PyObject *context, int index) {
    const struct shape *shape = &shapes[index];
    if (unlikely(Py_TYPE(context) != shape->type))
        return wrong_context(shape, context);
    if (!self->routes[index].callbacks && !opens_or_ends_a_run(shape))
        Py_RETURN_NONE;
    return dispatch(self, context);
}

static PyObject *dispatcher_emit(Dispatcher *self, PyObject *context) {
    if (unlikely(!is_context(context)) && check_context(context) < 0)
        return NULL;
    return on_kind(self, context, shape_of(context)->index);
}

/* A METH_O function is told nothing but its argument, so each kind needs one of its own. */
/* clang-format off */
#define TEN(X, tens) X(tens##0) X(tens##1) X(tens##2) X(tens##3) X(tens##4) \
                     X(tens##5) X(tens##6) X(tens##7) X(tens##8) X(tens##9)
#define EACH_KIND(X) TEN(X, ) TEN(X, 1) TEN(X, 2) TEN(X, 3)
#define DEFINE(index) static PyObject *on_kind_##index(PyObject *self, PyObject *context) { \
                          return on_kind((Dispatcher *)self, context, index); }
#define LIST(index) on_kind_##index,
EACH_KIND(DEFINE)
static const PyCFunction on_kinds[] = {EACH_KIND(LIST)};
/* clang-format on */
_Static_assert(sizeof on_kinds / sizeof *on_kinds == MAX_KINDS, "one for each kind");

static PyObject *dispatcher_set_route(Dispatcher *self, PyObject *args) {
    PyTypeObject *type;
    PyObject *callbacks;
    if (!PyArg_ParseTuple(args, "O!O!", &PyType_Type, &type, &PyTuple_Type, &callbacks))
        return NULL;
    int index = 0;
    while (index < shape_count && shapes[index].type != type)
        index++;
    if (index == shape_count)
        return PyErr_Format(PyExc_TypeError, "%s is not a context type", type->tp_name);
    Py_ssize_t count = PyTuple_GET_SIZE(callbacks);
    struct route *route = &self->routes[index];
    route->only_hubs = count > 0;
    for (Py_ssize_t i = 0; i < count; i++)
        route->only_hubs &= is_publisher(PyTuple_GET_ITEM(callbacks, i));
    route->only_hub =
        route->only_hubs && count == 1 ? (Publisher *)PyTuple_GET_ITEM(callbacks, 0) : NULL;
    Py_XSETREF(route->callbacks, count ? Py_NewRef(callbacks) : NULL);
    Py_RETURN_NONE;
}

static PyObject *dispatcher_is_dispatching(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_dispatching(self));
}

static PyObject *dispatcher_implied_run(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    PyObject *run_id = implied_run(self);
    return run_id ? Py_NewRef(run_id) : PyUnicode_New(0, 0);
}

static PyMethodDef hot_methods[] = {
    {"emit", METHOD(dispatcher_emit), METH_O,
     "emit($self, ctx, /)\n--\n\nNotify the observers of any context, by the callback of its "
     "kind."},
    {"text_batch", METHOD(dispatcher_text_batch), METH_VARARGS | METH_KEYWORDS,
     "text_batch($self, /, turns, deltas)\n--\n\n"
     "Report one text delta for each turn, with one clock read and one wake-up of a hub."},
    {0},
};

static PyObject *install_callbacks(PyObject *Py_UNUSED(module), PyObject *type) {
    static PyMethodDef callbacks[MAX_KINDS + 1];
    for (int i = 0; i < shape_count; i++)
        callbacks[i] = (PyMethodDef){PyUnicode_AsUTF8(shapes[i].callback), on_kinds[i], METH_O,
                                     "Notify the observers of a context of this kind."};
    if (install_methods(type, dispatcher_type, callbacks) < 0 ||
        install_methods(type, dispatcher_type, hot_methods) < 0)
        return NULL;
    return Py_NewRef(type);
}

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    for (int i = 0; i < shape_count; i++)
        Py_VISIT(self->routes[i].callbacks);
    return 0;
}

static int dispatcher_clear(PyObject *object) {
    Dispatcher *self = (Dispatcher *)object;
    for (int i = 0; i < shape_count; i++) {
        PyObject *callbacks = self->routes[i].callbacks;
        self->routes[i] = (struct route){0};
        Py_XDECREF(callbacks);
    }
    Py_CLEAR(self->open_runs);
    Py_CLEAR(self->only_run);
    return 0;
}

static void dispatcher_dealloc(PyObject *self) {
    PyMem_Free(((Dispatcher *)self)->activities);
    dealloc_by_clearing(self, dispatcher_clear);
}

int add_dispatcher(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_set_route", METHOD(dispatcher_set_route), METH_VARARGS, NULL},
        {"_implied_run_id", METHOD(dispatcher_implied_run), METH_NOARGS, NULL},
        {"_is_dispatching", METHOD(dispatcher_is_dispatching), METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"errors", T_PYSSIZET, offsetof(Dispatcher, errors), 0,
         "How many times an observer has raised an Exception."},
        {"_raise_errors", T_BOOL, offsetof(Dispatcher, raise_errors), 0, NULL},
        {"_has_scopes", T_BOOL, offsetof(Dispatcher, has_scopes), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, dispatcher_dealloc},
        {Py_tp_traverse, dispatcher_traverse},
        {Py_tp_clear, dispatcher_clear},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Dispatcher", sizeof(Dispatcher), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    static PyMethodDef functions[] = {{"install_callbacks", install_callbacks, METH_O, NULL}, {0}};
    if (!(dispatcher_type = add_type(module, &spec)) ||
        !(greenlet_name = PyUnicode_InternFromString("greenlet")) ||
        !(current_scope = PyContextVar_New("pyobserver.scope", NULL)) ||
        PyModule_AddObjectRef(module, "current_scope", current_scope) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
