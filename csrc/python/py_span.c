/* What runs, turns and calls share: beginning, and ending exactly once. */
#include "py_span.h"

PyTypeObject *span_type, *run_class, *turn_class, *call_class;
struct handle_shapes handle_shapes;
PyObject *reason_cancelled, *reason_interrupted, *reason_unfinished, *end_name, *emit_name;

static PyObject *children_of(PyObject *parent) {
    if (likely(PyObject_TypeCheck(parent, span_type)))
        return Py_XNewRef(lazy_dict(&((Span *)parent)->children));
    /* A proxy of a span gives that span's dict. A mock gives something else, and will not end its
     * children. */
    return PyObject_GetAttrString(parent, "_children");
}

int span_open(Span *self, PyObject *parent, struct span_kind *kind) {
    if (self->generation) {
        PyErr_SetString(PyExc_TypeError, "a run, turn or call begins only once");
        return -1;
    }
    if (parent != Py_None) {
        PyObject *siblings = children_of(parent);
        if (siblings && !PyDict_Check(siblings)) {
            Py_DECREF(siblings);
        } else if (siblings && PyDict_SetItem(siblings, (PyObject *)self, Py_None) == 0) {
            Py_XSETREF(self->siblings, siblings);
        } else {
            Py_XDECREF(siblings);
            return -1;
        }
    }
    self->kind = kind;
    self->began_ns = clock_monotonic_ns();
    self->generation = fork_generation;
    self->is_open = true;
    return 0;
}

int span_started(Span *self, PyObject *emitted) {
    if (likely(emitted)) {
        Py_DECREF(emitted);
        return 0;
    }
    PyObject *to_raise = take_exception(), *error = Py_NewRef(to_raise);
    span_end(self, error, NULL, &to_raise);
    Py_DECREF(error);
    restore_exception(to_raise);
    return -1;
}

bool span_claim_end(Span *self) {
    if (!self->is_open)
        return false;
    self->is_open = false;
    if (self->siblings && PyDict_DelItem(self->siblings, (PyObject *)self) < 0)
        PyErr_Clear();
    Py_CLEAR(self->siblings);
    return true;
}

PyObject *span_elapsed_ms(Span *self) {
    int64_t microseconds = (clock_monotonic_ns() - self->began_ns + 500) / 1000;
    return PyFloat_FromDouble((double)microseconds / 1000);
}

/* Has Python describe an exception. A first failure is taken for an interruption, and is raised
 * later. A second means that the exception cannot be described. */
static NOINLINE struct outcome outcome_of_exception(Span *self, PyObject *error,
                                                    PyObject *stop_reason, PyObject **to_raise) {
    PyObject *interruption = NULL;
    for (int attempt = 0; attempt < 2; attempt++) {
        struct outcome outcome;
        PyObject *pair =
            PyObject_CallMethod((PyObject *)self, "_outcome", "OO", error, stop_reason);
        if (pair && PyArg_ParseTuple(pair, "OO", &outcome.error, &outcome.stop_reason)) {
            Py_INCREF(outcome.error);
            Py_INCREF(outcome.stop_reason);
            Py_DECREF(pair);
            if (interruption)
                keep_error(none_or_raise(interruption), to_raise);
            return outcome;
        }
        Py_XDECREF(pair);
        keep_error(NULL, &interruption);
    }
    if (PyErr_GivenExceptionMatches(interruption, PyExc_KeyboardInterrupt))
        keep_error(none_or_raise(interruption), to_raise);
    else
        Py_DECREF(interruption);
    PyObject *name =
        PyUnicode_FromFormat("%s: <it could not be described>", Py_TYPE(error)->tp_name);
    if (!name)
        keep_error(NULL, to_raise);
    return (struct outcome){name ? name : Py_NewRef(empty_text), Py_NewRef(stop_reason)};
}

static bool is_native(PyObject *object) {
    return PyObject_TypeCheck(object, span_type) && ((Span *)object)->kind;
}

/* A child that is written in Python removes itself from `children`. If an exception interrupts it
 * before that, it is called again. */
static void end_python_child(Span *self, PyObject *child, struct outcome outcome,
                             PyObject **to_raise) {
    for (int attempt = 0; attempt < 2 && PyDict_Contains(self->children, child) > 0; attempt++)
        if (keep_error(PyObject_CallMethod(child, "_end_with_parent", "OO", outcome.error,
                                           outcome.stop_reason),
                       to_raise))
            return;
}

/* Returns a list of the children, or NULL if there are none. */
static PyObject *list_children(Span *self, PyObject **to_raise) {
    if (likely(!self->children || !PyDict_GET_SIZE(self->children)))
        return NULL;
    PyObject *children = PyDict_Keys(self->children);
    if (!children)
        keep_error(NULL, to_raise);
    return children;
}

static void end_claimed(Span *self, struct outcome outcome, PyObject **to_raise) {
    PyObject *children = list_children(self, to_raise);
    for (Py_ssize_t i = children ? PyList_GET_SIZE(children) : 0; i-- > 0;) {
        PyObject *child = PyList_GET_ITEM(children, i);
        if (is_native(child))
            ((Span *)child)->kind->end_with_parent((Span *)child, outcome, to_raise);
        else
            end_python_child(self, child, outcome, to_raise);
    }
    Py_XDECREF(children);
    keep_error(self->kind->emit_end(self, outcome), to_raise);
}

static void end_as(Span *self, struct outcome outcome, PyObject **to_raise) {
    /* No Python runs between these two lines. So a cancellation either shows here, or comes later
     * and finds the span ended. */
    PyObject *cause = cause_of_span(self);
    if (!span_claim_end(self))
        return;
    if (likely(!cause)) {
        end_claimed(self, outcome, to_raise);
        return;
    }
    PyObject *error = describe_cancelled(cause, outcome.error);
    if (!error)
        keep_exception(to_raise);
    end_claimed(self, (struct outcome){error ? error : outcome.error, reason_cancelled}, to_raise);
    Py_XDECREF(error);
}

static void end_natively(Span *self, PyObject *error, PyObject *stop_reason, PyObject **to_raise) {
    if (!self->is_open || !self->kind)
        return;
    if (likely(!PyExceptionInstance_Check(error))) {
        end_as(self, (struct outcome){error, stop_reason}, to_raise);
        return;
    }
    struct outcome outcome = outcome_of_exception(self, error, stop_reason, to_raise);
    end_as(self, outcome, to_raise);
    Py_DECREF(outcome.error);
    Py_DECREF(outcome.stop_reason);
}

void span_end(Span *self, PyObject *error, PyObject *stop_reason, PyObject **to_raise) {
    bool is_ours = self->kind && can_take(&self->kind->end, (PyObject *)self);
    /* A user's `end` that raises may not have reached ours, and the start still needs its end. */
    if (likely(is_ours) || !keep_error(PyObject_CallMethodObjArgs((PyObject *)self, end_name, error,
                                                                  stop_reason, NULL),
                                       to_raise))
        end_natively(self, error, stop_reason ? stop_reason : Py_None, to_raise);
}

void span_leave(Span *self, PyObject *error, PyObject **to_raise) {
    if (likely(self->generation == fork_generation)) {
        span_end(self, error, NULL, to_raise);
        return;
    }
    /* The child of a fork unwinds its parent's `with` blocks, but ends only what it began. */
    PyObject *children = list_children(self, to_raise);
    for (Py_ssize_t i = children ? PyList_GET_SIZE(children) : 0; i-- > 0;)
        if (PyObject_TypeCheck(PyList_GET_ITEM(children, i), span_type))
            span_leave((Span *)PyList_GET_ITEM(children, i), error, to_raise);
    Py_XDECREF(children);
}

static PyObject *span_end_method(Span *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"end", 0, 2, {"error", "stop_reason"}};
    PyObject *values[] = {Py_None, Py_None}, *to_raise = NULL;
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    end_natively(self, values[0], values[1], &to_raise);
    return none_or_raise(to_raise);
}

static PyObject *span_enter(PyObject *self, PyObject *Py_UNUSED(unused)) {
    if (is_run((Span *)self) && scope_enter((Run *)self) < 0)
        return NULL;
    return Py_NewRef(self);
}

PyMethodDef span_methods[] = {
    {"end", METHOD(span_end_method), FASTCALL_FLAGS,
     "end($self, /, error=None, stop_reason=None)\n--\n\n"
     "End it, and first what is open under it. Only the first call counts."},
    {"__enter__", span_enter, METH_NOARGS, "__enter__($self, /)\n--\n\n"},
    {"__exit__", METHOD(span_exit), FASTCALL_FLAGS,
     "__exit__($self, /, kind, error, traceback)\n--\n\n"},
    {0},
};

/* A Python subclass calls this to open the span and call `report_start`, with no chance of an
 * exception between the two. */
static PyObject *span_begin(Span *self, PyObject *args) {
    PyObject *parent, *report_start;
    if (!PyArg_ParseTuple(args, "OO", &parent, &report_start) || span_open(self, parent, NULL) < 0)
        return NULL;
    return PyObject_CallNoArgs(report_start);
}

static PyObject *call_all(PyObject *Py_UNUSED(module), PyObject *const *steps, Py_ssize_t count) {
    PyObject *to_raise = NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        keep_error(PyObject_CallNoArgs(steps[i]), &to_raise);
    return none_or_raise(to_raise);
}

/* A Python subclass calls this to end the span and call every step. It does nothing if the span has
 * ended. */
static PyObject *span_finish(Span *self, PyObject *const *steps, Py_ssize_t count) {
    return call_all(NULL, steps, span_claim_end(self) ? count : 0);
}

static PyObject *span_elapsed_method(Span *self, PyObject *Py_UNUSED(unused)) {
    return span_elapsed_ms(self);
}

static PyObject *get_ended(Span *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(!self->is_open);
}

static PyObject *get_children(Span *self, void *Py_UNUSED(closure)) {
    return Py_XNewRef(lazy_dict(&self->children));
}

/* `children` and `siblings` are dicts, which the collector can clear, so a span needs no
 * tp_clear. */
int span_traverse(Span *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->children);
    Py_VISIT(self->siblings);
    return 0;
}

void span_release(Span *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(self->children);
    Py_XDECREF(self->siblings);
    type->tp_free(self);
    Py_DECREF(type);
}

static void span_dealloc(Span *self) {
    PyObject_GC_UnTrack(self);
    span_release(self);
}

#define SPAN_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC)

PyTypeObject *add_span_type(PyObject *module, const char *name, int size, PyType_Slot *slots) {
    PyType_Spec spec = {name, size, 0, SPAN_FLAGS, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, (PyObject *)span_type);
    if (type && PyModule_AddType(module, type) < 0)
        Py_CLEAR(type);
    return type;
}

static PyObject *install_handles(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *run, *turn, *call;
    struct handle_shapes *found = &handle_shapes;
    if (!PyArg_ParseTuple(args, "OOO", &run, &turn, &call) ||
        install_methods(run, run_type, run_methods) < 0 ||
        install_methods(turn, turn_type, turn_methods) < 0 ||
        install_methods(call, call_type, call_methods) < 0 ||
        install_methods(run, span_type, span_methods) < 0 ||
        install_methods(turn, span_type, span_methods) < 0 ||
        install_methods(call, span_type, span_methods) < 0 ||
        !(found->run_start = shape_named("run.start")) ||
        !(found->run_end = shape_named("run.end")) ||
        !(found->turn_start = shape_named("turn.start")) ||
        !(found->turn_end = shape_named("turn.end")) || !(found->usage = shape_named("usage")) ||
        !(found->attempt_reset = shape_named("attempt.reset")) ||
        !(found->tool_call = shape_named("tool.call")) ||
        !(found->tool_result = shape_named("tool.result")))
        return NULL;
    run_class = (PyTypeObject *)Py_NewRef(run);
    turn_class = (PyTypeObject *)Py_NewRef(turn);
    call_class = (PyTypeObject *)Py_NewRef(call);
    Py_RETURN_NONE;
}

static int add_reason(PyObject *module, const char *name, const char *text, PyObject **reason) {
    *reason = PyUnicode_InternFromString(text);
    return PyModule_AddObjectRef(module, name, *reason);
}

int add_span(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_begin", METHOD(span_begin), METH_VARARGS, NULL},
        {"_finish", METHOD(span_finish), METH_FASTCALL, NULL},
        {"_elapsed_ms", METHOD(span_elapsed_method), METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"ended", (getter)get_ended, NULL, NULL, NULL},
        {"_children", (getter)get_children, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},  {Py_tp_dealloc, span_dealloc},
        {Py_tp_traverse, span_traverse}, {Py_tp_methods, methods},
        {Py_tp_getset, getset},          {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Span", sizeof(Span), 0, SPAN_FLAGS, slots};
    static PyMethodDef functions[] = {
        {"install_handles", install_handles, METH_VARARGS, NULL},
        {"call_all", METHOD(call_all), METH_FASTCALL, NULL},
        {0},
    };
    if (!(span_type = add_type(module, &spec)) || add_exit(module) < 0 || add_method(module) < 0 ||
        !(end_name = PyUnicode_InternFromString("end")) ||
        !(emit_name = PyUnicode_InternFromString("emit")) ||
        add_reason(module, "CANCELLED", "cancelled", &reason_cancelled) < 0 ||
        add_reason(module, "INTERRUPTED", "interrupted", &reason_interrupted) < 0 ||
        add_reason(module, "UNFINISHED", "unfinished", &reason_unfinished) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
