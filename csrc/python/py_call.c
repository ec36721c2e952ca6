/* The handle of a tool call. However it ends, it emits one `tool.result`. */
#include "py_span.h"

typedef struct {
    Span span;
    Turn *turn;
    PyObject *id;
    PyObject *name;
} Call;

PyTypeObject *call_type;
static PyObject *unfinished, *interrupted, *cancelled_output;

static PyObject *emit_result(Call *self, PyObject *output, PyObject *is_error,
                             PyObject *stop_reason) {
    PyObject *duration = span_elapsed_ms(&self->span);
    PyObject *result = duration ? EMIT(self->turn->run, tool_result, self->turn->index, self->id,
                                       self->name, output, is_error, duration, stop_reason)
                                : NULL;
    Py_XDECREF(duration);
    return result;
}

/* The `stop_reason` of a call whose turn ended so. Ctrl-C is an error, and so no pause. */
static PyObject *why_cut_short(struct outcome outcome) {
    return outcome.error == Py_None && is_text(outcome.stop_reason, "interrupted") ? interrupted
                                                                                   : unfinished;
}

static bool says_something(PyObject *text) {
    return text != Py_None && !is_text(text, "");
}

/* Nobody saw it finish, so it must not read as a success. */
static PyObject *emit_unfinished(Call *self, struct outcome outcome) {
    PyObject *reason = outcome.stop_reason;
    PyObject *text =
        says_something(outcome.error)
            ? Py_NewRef(outcome.error)
            : PyUnicode_FromFormat(
                  "Unfinished: its turn ended first (%V)",
                  PyUnicode_Check(reason) && says_something(reason) ? reason : NULL, "no result");
    PyObject *result = text ? emit_result(self, text, Py_True, why_cut_short(outcome)) : NULL;
    Py_XDECREF(text);
    return result;
}

static PyObject *emit_call_end(Span *span, struct outcome outcome, bool is_with_parent) {
    Call *self = (Call *)span;
    if (is_with_parent)
        return emit_unfinished(self, outcome);
    if (outcome.error == Py_None && is_text(outcome.stop_reason, "cancelled"))
        return emit_result(self, cancelled_output, Py_True, unfinished);
    return emit_result(self, outcome.error, outcome.error == Py_None ? Py_False : Py_True, Py_None);
}

PyObject *start_call(Turn *turn, PyObject *name, PyObject *input, PyObject *call_id) {
    Call *self = (Call *)call_class->tp_alloc(call_class, 0);
    if (!self)
        return NULL;
    self->turn = (Turn *)Py_NewRef(turn);
    self->name = Py_NewRef(name);
    self->id = call_id == Py_None ? new_id("call_") : Py_NewRef(call_id);
    if (!self->id || span_open(&self->span, &turn->span, emit_call_end) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    return span_started(&self->span,
                        EMIT(turn->run, tool_call, turn->index, self->id, name, input));
}

static PyObject *call_result(Call *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Call.result", 1, 2, {"output", "is_error"}};
    PyObject *values[] = {NULL, Py_False};
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    if (!span_claim_end(&self->span))
        Py_RETURN_NONE;
    return emit_result(self, values[0], values[1], Py_None);
}

PyMethodDef call_methods[] = {
    {"result", METHOD(call_result), FASTCALL_FLAGS,
     "result($self, /, output, is_error=False)\n--\n\n"
     "End the call with its output. Only the first end counts."},
    {0},
};

static PyObject *py_why_cut_short(PyObject *Py_UNUSED(module), PyObject *args) {
    struct outcome outcome;
    if (!PyArg_ParseTuple(args, "OO", &outcome.error, &outcome.stop_reason))
        return NULL;
    return Py_NewRef(why_cut_short(outcome));
}

static PyObject **field_at(Call *self, void *offset) {
    return (PyObject **)((char *)self + (size_t)offset);
}

static PyObject *get_field(Call *self, void *offset) {
    return Py_NewRef(*field_at(self, offset));
}

static int set_field(Call *self, PyObject *value, void *offset) {
    bool is_turn = (size_t)offset == offsetof(Call, turn);
    return replace_field(field_at(self, offset), value, is_turn ? turn_type : &PyBaseObject_Type);
}

static int call_traverse(Call *self, visitproc visit, void *arg) {
    Py_VISIT(self->turn);
    Py_VISIT(self->id);
    Py_VISIT(self->name);
    return span_traverse(&self->span, visit, arg);
}

static void call_dealloc(Call *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->turn);
    Py_XDECREF(self->id);
    Py_XDECREF(self->name);
    span_release(&self->span);
}

int add_call(PyObject *module) {
    static PyGetSetDef getset[] = {
        {"turn", (getter)get_field, (setter)set_field, NULL, (void *)offsetof(Call, turn)},
        {"id", (getter)get_field, (setter)set_field, NULL, (void *)offsetof(Call, id)},
        {"name", (getter)get_field, (setter)set_field, NULL, (void *)offsetof(Call, name)},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, call_dealloc},
        {Py_tp_traverse, call_traverse},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyMethodDef functions[] = {{"why_cut_short", py_why_cut_short, METH_VARARGS, NULL}, {0}};
    if (!(unfinished = PyUnicode_InternFromString("unfinished")) ||
        !(interrupted = PyUnicode_InternFromString("interrupted")) ||
        !(cancelled_output = PyUnicode_FromString("Cancelled: the call was cancelled")) ||
        !(call_type = add_span_type(module, "pyobserver._core.CallCore", sizeof(Call), slots)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
