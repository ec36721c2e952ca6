/* The `__exit__` of a handle, which does its work even if the interpreter never calls it.
 *
 * A signal's exception can come just after `__enter__` has returned (3.14) or just before
 * `__exit__` is called (3.10), where no `with` covers it. The interpreter then drops the bound
 * `__exit__` while that exception is being raised, and that is how we learn of it. */
#include "py_span.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *target; /* a span; or, for the one that stands in a class, the plain method */
    bool is_due;
} Exit;

static PyTypeObject *exit_type;

static void leave(Span *span, PyObject *error, PyObject **to_raise) {
    span_leave(span, error, to_raise);
    if (Py_IS_TYPE(span, run_class))
        scope_leave((Run *)span);
}

static PyObject *span_exit(Span *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"__exit__", 3, 3, {"kind", "error", "traceback"}};
    PyObject *values[3] = {0}, *to_raise = NULL;
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    leave(self, values[1], &to_raise);
    return none_or_raise(to_raise);
}

static PyMethodDef definition = {"__exit__", METHOD(span_exit), FASTCALL_FLAGS,
                                 "__exit__($self, /, kind, error, traceback)\n--\n\n"};

void span_leave_by_raised_exception(Span *span) {
    PyObject *type, *error, *traceback, *to_raise = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    leave(span, error, &to_raise);
    Py_XDECREF(to_raise);
    PyErr_Restore(type, error, traceback);
}

static PyObject *call_exit(PyObject *object, PyObject *const *args, size_t count,
                           PyObject *keywords) {
    Exit *self = (Exit *)object;
    self->is_due = false;
    if (!PyObject_TypeCheck(self->target, span_type))
        return PyObject_Vectorcall(self->target, args, count, keywords);
    return span_exit((Span *)self->target, args, PyVectorcall_NARGS(count), keywords);
}

static PyObject *new_exit(PyObject *target, bool is_due) {
    Exit *self = PyObject_GC_New(Exit, exit_type);
    if (!self)
        return NULL;
    self->call = call_exit;
    self->target = Py_NewRef(target);
    self->is_due = is_due;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static PyObject *bind_exit(Exit *self, PyObject *span, PyObject *Py_UNUSED(type)) {
    if (!Py_IS_TYPE(self->target, &PyMethodDescr_Type))
        return Py_NewRef(self);
    return span && PyObject_TypeCheck(span, span_type) ? new_exit(span, true)
                                                       : Py_NewRef(self->target);
}

/* `inspect.signature` looks here. */
static PyObject *get_wrapped(Exit *self, void *Py_UNUSED(closure)) {
    return PyObject_TypeCheck(self->target, span_type) ? PyCFunction_New(&definition, self->target)
                                                       : Py_NewRef(self->target);
}

static int exit_traverse(Exit *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->target);
    return 0;
}

static void exit_dealloc(Exit *self) {
    PyObject_GC_UnTrack(self);
    if (unlikely(self->is_due) && PyErr_Occurred())
        span_leave_by_raised_exception((Span *)self->target);
    Py_DECREF(self->target);
    PyObject_GC_Del(self);
    Py_DECREF(exit_type);
}

int install_exit(PyObject *type) {
    PyObject *method = PyDescr_NewMethod((PyTypeObject *)type, &definition);
    PyObject *descriptor = method ? new_exit(method, false) : NULL;
    int status = descriptor ? PyObject_SetAttrString(type, "__exit__", descriptor) : -1;
    Py_XDECREF(method);
    Py_XDECREF(descriptor);
    return status;
}

int add_exit(PyObject *module) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Exit, call), READONLY, NULL},
        {"__self__", T_OBJECT_EX, offsetof(Exit, target), READONLY, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {{"__wrapped__", (getter)get_wrapped, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, exit_dealloc},
        {Py_tp_traverse, exit_traverse},
        {Py_tp_call, PyVectorcall_Call},
        {Py_tp_descr_get, bind_exit},
        {Py_tp_members, members},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Exit", sizeof(Exit), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                                   Py_TPFLAGS_IMMUTABLETYPE,
                               slots};
    return (exit_type = add_type(module, &spec)) ? 0 : -1;
}
