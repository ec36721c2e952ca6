/* The C base of ObserverHost: its methods, and the routes that Python sets. */
#include "py_dispatcher.h"

#include "py_dispatch.h"
#include "py_finaliser.h"
#include "py_redaction.h"

PyTypeObject *dispatcher_type, *host_class;

/* With this many Python callbacks or more, it is faster to call them from a Python function. That
 * function is compiled only after the route has had this many events. */
#define MIN_FAN_OUT (PY_VERSION_HEX >= 0x030C0000 ? 8 : 16)
#define EVENTS_BEFORE_FAN_OUT 1000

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

/* A METH_O function cannot tell which name it was called by, so each kind needs its own. */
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

static struct route route_of(PyObject *callbacks) {
    Py_ssize_t count = PyTuple_GET_SIZE(callbacks);
    if (!count)
        return (struct route){0};
    struct route route = {.callbacks = Py_NewRef(callbacks), .only_hubs = true};
    for (Py_ssize_t i = 0; i < count; i++)
        route.only_hubs &= is_publisher(PyTuple_GET_ITEM(callbacks, i));
    if (route.only_hubs && count == 1)
        route.only_hub = (Publisher *)PyTuple_GET_ITEM(callbacks, 0);
    /* Before 3.11, a call from Python is no cheaper than one from C. */
    if (count >= MIN_FAN_OUT && PY_VERSION_HEX >= 0x030B0000)
        route.events_until_fan_out = EVENTS_BEFORE_FAN_OUT;
    return route;
}

/* Replaces the entries and their routes in one step. Returns False if the entries are no longer the
 * expected ones. */
static PyObject *dispatcher_swap(Dispatcher *self, PyObject *args) {
    PyObject *expected, *entries, *routes;
    if (!PyArg_ParseTuple(args, "OOO!", &expected, &entries, &PyDict_Type, &routes))
        return NULL;
    if (self->entries != expected)
        Py_RETURN_FALSE;
    struct route old[MAX_KINDS] = {0}, *current = observers_routes(self);
    for (int i = 0; i < shape_count; i++) {
        PyObject *callbacks = PyDict_GetItem(routes, (PyObject *)shapes[i].type);
        if (callbacks && PyTuple_Check(callbacks)) {
            old[i] = current[i];
            current[i] = route_of(callbacks);
        }
    }
    Py_SETREF(self->entries, Py_NewRef(entries));
    for (int i = 0; i < shape_count; i++) {
        Py_XDECREF(old[i].callbacks);
        Py_XDECREF(old[i].fan_out);
    }
    Py_RETURN_TRUE;
}

static PyObject *dispatcher_postpones(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_dispatching(self) || is_in_finaliser());
}

static PyObject *dispatcher_implied_run(Dispatcher *self, PyObject *Py_UNUSED(unused)) {
    PyObject *run_id = implied_run(self);
    return run_id ? Py_NewRef(run_id) : PyUnicode_New(0, 0);
}

static PyMethodDef hot_methods[] = {
    {"emit", METHOD(dispatcher_emit), METH_O,
     "emit($self, ctx, /)\n--\n\nNotify the observers of any context, by the callback of its "
     "kind."},
    {"text_batch", METHOD(dispatcher_text_batch), FASTCALL_FLAGS,
     "text_batch($self, /, turns, deltas, *, token_ids=None, logprobs=None, counts=None)\n--\n\n"
     "Report one text delta for each turn, with one clock read and one wake-up of a hub.\n\n"
     "`token_ids` and `logprobs` are sequences or arrays with the tokens of all deltas, end to "
     "end.\n"
     "`counts` says how many each delta has: one by default."},
    {"run", METHOD(dispatcher_run), FASTCALL_FLAGS,
     "run($self, /, *, session_id='', run_id=None, parent=None, metadata=None)\n--\n\n"
     "Start a run. `parent` is the run, or the id of the run, whose sub-agent this is."},
    {0},
};

static PyObject *install_callbacks(PyObject *Py_UNUSED(module), PyObject *type) {
    static PyMethodDef callbacks[MAX_KINDS + 1];
    static char docs[MAX_KINDS][128];
    for (int i = 0; i < shape_count; i++) {
        const char *name = PyUnicode_AsUTF8(shapes[i].callback);
        if (!name)
            return NULL;
        snprintf(docs[i], sizeof docs[i], "%s($self, ctx, /)\n--\n\nNotify the observers.", name);
        callbacks[i] = (PyMethodDef){name, on_kinds[i], METH_O, docs[i]};
    }
    if (install_methods(type, dispatcher_type, callbacks) < 0 ||
        install_methods(type, dispatcher_type, hot_methods) < 0)
        return NULL;
    host_class = (PyTypeObject *)Py_NewRef(type);
    return Py_NewRef(type);
}

int visit_routes(struct route *routes, visitproc visit, void *arg) {
    for (int i = 0; i < shape_count; i++) {
        Py_VISIT(routes[i].callbacks);
        Py_VISIT(routes[i].fan_out);
    }
    return 0;
}

void clear_routes(struct route *routes) {
    for (int i = 0; i < shape_count; i++) {
        struct route old = routes[i];
        routes[i] = (struct route){0};
        Py_XDECREF(old.callbacks);
        Py_XDECREF(old.fan_out);
    }
}

/* A host that holds events is kept alive by py_dispatch_held.c, so `held` needs no visit. */
static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->entries);
    Py_VISIT(self->stage);
    return visit_routes(self->routes, visit, arg);
}

static int dispatcher_clear(PyObject *object) {
    Dispatcher *self = (Dispatcher *)object;
    clear_routes(self->routes);
    Py_CLEAR(self->stage);
    Py_CLEAR(self->entries);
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
        {"_swap", METHOD(dispatcher_swap), METH_VARARGS, NULL},
        {"_redact_with", METHOD(dispatcher_redact_with), METH_VARARGS, NULL},
        {"_open_run", METHOD(dispatcher_open_run), METH_O, NULL},
        {"_claim_run", METHOD(dispatcher_claim_run), METH_VARARGS, NULL},
        {"_release_held", METHOD(release_held), METH_NOARGS, NULL},
        {"_finish_held", METHOD(finish_held), METH_NOARGS, NULL},
        {"_after_held", METHOD(after_held), METH_O, NULL},
        {"_implied_run_id", METHOD(dispatcher_implied_run), METH_NOARGS, NULL},
        {"_postpones", METHOD(dispatcher_postpones), METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"errors", T_PYSSIZET, offsetof(Dispatcher, errors), 0,
         "How many times an observer has raised an Exception."},
        {"_raise_errors", T_BOOL, offsetof(Dispatcher, raise_errors), 0, NULL},
        {"_entries", T_OBJECT_EX, offsetof(Dispatcher, entries), 0, NULL},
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
    if (!(dispatcher_type = add_type(module, &spec)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
