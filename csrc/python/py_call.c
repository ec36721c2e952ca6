/* The handle of a tool call. However it ends, it emits one `tool.result`. */
#include "py_span.h"

typedef struct {
    Span span;
    PyObject *turn;
    PyObject *id;
    PyObject *name;
    /* Its stop reason while its turn is ending it, and otherwise NULL. It is borrowed. */
    PyObject *why_cut_short;
} Call;

PyTypeObject *call_type;
static PyObject *cancelled_output;

static PyObject *index_of_turn(PyObject *turn) {
    PyObject *given = FIELD(turn, turn_class, Turn, index);
    if (likely(Py_IS_TYPE(turn, turn_class)) || !given)
        return given;
    PyObject *index = checked_turn(given);
    Py_DECREF(given);
    return index;
}

static PyObject *emit_result(Call *self, PyObject *output, PyObject *is_error,
                             PyObject *stop_reason) {
    PyObject *turn = FIELD(self, call_class, Call, turn);
    PyObject *index = turn ? index_of_turn(turn) : NULL;
    PyObject *id = index ? FIELD(self, call_class, Call, id) : NULL;
    PyObject *name = id ? FIELD(self, call_class, Call, name) : NULL;
    PyObject *duration = name ? span_elapsed_ms(&self->span) : NULL;
    PyObject *result = duration ? EMIT(emit_by_turn, turn, tool_result, index, id, name, output,
                                       is_error, duration, stop_reason)
                                : NULL;
    Py_XDECREF(turn);
    Py_XDECREF(index);
    Py_XDECREF(id);
    Py_XDECREF(name);
    Py_XDECREF(duration);
    return result;
}

/* Returns the `stop_reason` for a call whose turn ended with this outcome. The call counts as
 * paused only if the turn was interrupted without an error, so Ctrl-C is not a pause. */
static PyObject *why_cut_short(struct outcome outcome) {
    bool is_pause = outcome.error == Py_None && is_reason(outcome.stop_reason, reason_interrupted);
    return is_pause ? reason_interrupted : reason_unfinished;
}

static bool says_something(PyObject *text) {
    return text != Py_None && !(PyUnicode_Check(text) && !PyUnicode_GET_LENGTH(text));
}

static PyObject *describe_unfinished(struct outcome outcome, PyObject **to_raise) {
    if (says_something(outcome.error))
        return Py_NewRef(outcome.error);
    PyObject *reason = outcome.stop_reason, *named = NULL;
    if (says_something(reason) &&
        !(named = PyUnicode_Check(reason) ? Py_NewRef(reason) : PyObject_Str(reason))) {
        if (PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        else
            keep_exception(to_raise);
    }
    PyObject *text =
        PyUnicode_FromFormat("Unfinished: its turn ended first (%V)", named, "no result");
    Py_XDECREF(named);
    return text;
}

/* Ends a call that is still open when its turn ends. It gets an error, since nobody saw it
 * succeed, unless the turn only paused. */
static void end_with_turn(Span *span, struct outcome outcome, PyObject **to_raise) {
    Call *self = (Call *)span;
    PyObject *text = describe_unfinished(outcome, to_raise);
    if (!text) {
        keep_exception(to_raise);
        return;
    }
    self->why_cut_short = why_cut_short(outcome);
    span_end(span, text, NULL, to_raise);
    self->why_cut_short = NULL;
    Py_DECREF(text);
}

/* Returns the `stop_reason` for a call that has an error. A call that stopped because its run was
 * cancelled is unfinished, not failed. */
static PyObject *why_failed(Call *self, PyObject *error) {
    if (self->why_cut_short)
        return self->why_cut_short;
    bool has_turn =
        self->turn && PyObject_TypeCheck(self->turn, turn_type) && ((Span *)self->turn)->kind;
    bool gave_way = has_turn && cause_of_span((Span *)self->turn) && tells_of_cancellation(error);
    return gave_way ? reason_unfinished : Py_None;
}

static PyObject *emit_call_end(Span *span, struct outcome outcome) {
    Call *self = (Call *)span;
    if (outcome.error != Py_None) {
        PyObject *why = why_failed(self, outcome.error);
        return emit_result(self, outcome.error, why == reason_interrupted ? Py_False : Py_True,
                           why);
    }
    if (is_reason(outcome.stop_reason, reason_cancelled))
        return emit_result(self, cancelled_output, Py_True, reason_unfinished);
    return emit_result(self, Py_None, Py_False, Py_None);
}

static struct span_kind call_kind = {{&call_class, &end_name, 0}, emit_call_end, end_with_turn};

static int begin_call(Call *self, PyObject *turn, PyObject *name, PyObject *input, PyObject *id) {
    PyObject *index = index_of_turn(turn);
    PyObject *run = index ? FIELD(turn, turn_class, Turn, run) : NULL;
    int status = run ? span_open(&self->span, turn, &call_kind) : -1;
    if (status == 0) {
        Py_XSETREF(self->turn, Py_NewRef(turn));
        Py_XSETREF(self->name, Py_NewRef(name));
        Py_XSETREF(self->id, Py_NewRef(id));
        status =
            span_started(&self->span, EMIT(emit_start, run, tool_call, index, id, name, input));
    }
    Py_XDECREF(index);
    Py_XDECREF(run);
    return status;
}

static int call_init(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"turn", "name", "input", "call_id", NULL};
    PyObject *turn, *name, *input, *id;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOO:Call", names, &turn, &name, &input, &id))
        return -1;
    return begin_call((Call *)self, turn, name, input, id);
}

PyObject *start_call(Turn *turn, PyObject *name, PyObject *input, PyObject *call_id) {
    PyObject *id = call_id == Py_None ? new_id("call_") : Py_NewRef(call_id), *self;
    if (!id)
        return NULL;
    if (unlikely(call_class->tp_init != call_init))
        self = PyObject_CallFunctionObjArgs((PyObject *)call_class, turn, name, input, id, NULL);
    else if ((self = call_class->tp_alloc(call_class, 0)) &&
             begin_call((Call *)self, (PyObject *)turn, name, input, id) < 0)
        Py_CLEAR(self);
    Py_DECREF(id);
    return self;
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

static int call_traverse(Call *self, visitproc visit, void *arg) {
    Py_VISIT(self->turn);
    Py_VISIT(self->id);
    Py_VISIT(self->name);
    return span_traverse(&self->span, visit, arg);
}

static int call_clear(Call *self) {
    Py_CLEAR(self->turn);
    Py_CLEAR(self->id);
    Py_CLEAR(self->name);
    return 0;
}

static void call_dealloc(Call *self) {
    PyObject_GC_UnTrack(self);
    call_clear(self);
    span_release(&self->span);
}

int add_call(PyObject *module) {
    static PyMemberDef members[] = {
        {"turn", T_OBJECT_EX, offsetof(Call, turn), 0, NULL},
        {"id", T_OBJECT_EX, offsetof(Call, id), 0, NULL},
        {"name", T_OBJECT_EX, offsetof(Call, name), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "CallCore(turn, name, input, call_id)\n--\n\n"},
        {Py_tp_init, call_init},
        {Py_tp_clear, call_clear},
        {Py_tp_dealloc, call_dealloc},
        {Py_tp_traverse, call_traverse},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyMethodDef functions[] = {{"why_cut_short", py_why_cut_short, METH_VARARGS, NULL}, {0}};
    if (!(cancelled_output = PyUnicode_FromString("Cancelled: the call was cancelled")) ||
        !(call_type = add_span_type(module, "pyobserver._core.CallCore", sizeof(Call), slots)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
