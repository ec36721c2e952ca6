/* The C base of ObserverHost: its methods, and the routes that Python sets. */
#include "py_dispatcher.h"

PyTypeObject *dispatcher_type;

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
    if (!(dispatcher_type = add_type(module, &spec)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
