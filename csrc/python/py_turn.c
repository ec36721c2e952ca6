/* The handle of a turn. Its deltas are in py_delta.c. */
#include "py_span.h"

PyTypeObject *turn_type;

static void set_outcome(Turn *self, struct outcome outcome) {
    struct outcome old = self->outcome;
    self->outcome = (struct outcome){Py_NewRef(outcome.error), Py_NewRef(outcome.stop_reason)};
    Py_XDECREF(old.error);
    Py_XDECREF(old.stop_reason);
}

static PyObject *emit_turn_end(Span *span, struct outcome outcome, bool Py_UNUSED(is_with_parent)) {
    Turn *self = (Turn *)span;
    if (outcome.error != Py_None || outcome.stop_reason != Py_None)
        set_outcome(self, outcome);
    if (!run_wants(self->run, handle_shapes.turn_end))
        Py_RETURN_NONE;
    PyObject *duration = span_elapsed_ms(span);
    PyObject *result = duration ? EMIT(self->run, turn_end, self->index, is_success(self->outcome),
                                       self->outcome.error, self->outcome.stop_reason, duration)
                                : NULL;
    Py_XDECREF(duration);
    return result;
}

PyObject *start_turn(Run *run, PyObject *query) {
    if (run->turn_count > INT32_MAX)
        return PyErr_Format(PyExc_ValueError, "turn must be from 0 to %d", INT32_MAX);
    Turn *self = (Turn *)turn_class->tp_alloc(turn_class, 0);
    if (!self)
        return NULL;
    long index = run->turn_count++;
    self->host = (Dispatcher *)Py_NewRef(run->host);
    self->run_id = Py_NewRef(run->id);
    self->run = (Run *)Py_NewRef(run);
    set_outcome(self, (struct outcome){Py_None, Py_None});
    delta_header_init(&self->header, run->id, (int32_t)index);
    if (!(self->index = PyLong_FromLong(index)) ||
        span_open(&self->span, &run->span, emit_turn_end) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    return span_started(&self->span, EMIT(run, turn_start, self->index, query));
}

static PyObject *turn_tool(Turn *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Turn.tool", 2, 2, {"name", "input", "call_id"}};
    PyObject *values[] = {NULL, NULL, Py_None};
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    return start_call(self, values[0], values[1], values[2]);
}

static PyObject *turn_usage(Turn *self, FASTCALL_PARAMETERS) {
    /* In the order of the fields of UsageContext. */
    static const struct signature signature = {"Turn.usage",
                                               0,
                                               2,
                                               {"input_tokens", "output_tokens",
                                                "cached_input_tokens", "cache_write_tokens",
                                                "reasoning_tokens", "model", "cost", "provider"}};
    PyObject *values[] = {Py_None, Py_None,    Py_None, Py_None,
                          Py_None, empty_text, Py_None, Py_None};
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    return run_emit_new(self->run, handle_shapes.usage, self->index, values,
                        sizeof values / sizeof *values);
}

static PyObject *turn_emit(Turn *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Turn.emit", 1, 1, {"ctx"}};
    PyObject *context = NULL;
    if (bind_arguments(&signature, args, count, keywords, &context) < 0)
        return NULL;
    if (Py_IS_TYPE(context, handle_shapes.attempt_reset->type))
        set_outcome(self, (struct outcome){Py_None, Py_None});
    return run_emit(self->run, context);
}

static PyObject *turn_set_default_outcome(Turn *self, PyObject *args) {
    struct outcome outcome;
    if (!PyArg_ParseTuple(args, "OO", &outcome.error, &outcome.stop_reason))
        return NULL;
    set_outcome(self, outcome);
    Py_RETURN_NONE;
}

PyMethodDef turn_methods[] = {
    {"text", METHOD(turn_text), METH_O,
     "text($self, delta, /)\n--\n\nReport a piece of the reply."},
    {"thinking", METHOD(turn_thinking), METH_O,
     "thinking($self, delta, /)\n--\n\nReport a piece of the model's reasoning."},
    {"tool", METHOD(turn_tool), FASTCALL_FLAGS,
     "tool($self, /, name, input, *, call_id=None)\n--\n\n"
     "Start a tool call. Without a `call_id` it gets a fresh one."},
    {"usage", METHOD(turn_usage), FASTCALL_FLAGS,
     "usage($self, /, input_tokens=None, output_tokens=None, *, cached_input_tokens=None, "
     "cache_write_tokens=None, reasoning_tokens=None, model='', cost=None, provider=None)\n--\n\n"
     "Report the tokens of one model call. A count that is not known is None, never 0.\n\n"
     "`cost` is what the provider says that it charged, in US dollars. `provider` is its id\n"
     "in genai-prices, such as `openai`."},
    {"emit", METHOD(turn_emit), FASTCALL_FLAGS,
     "emit($self, /, ctx)\n--\n\nEmit a context, under this turn's run unless it names another."},
    {"_set_default_outcome", METHOD(turn_set_default_outcome), METH_VARARGS, NULL},
    {0},
};

static PyObject *get_outcome(Turn *self, void *Py_UNUSED(closure)) {
    return Py_BuildValue("NN", Py_NewRef(self->outcome.error),
                         Py_NewRef(self->outcome.stop_reason));
}

static PyObject *get_run(Turn *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->run);
}

static int set_run(Turn *self, PyObject *run, void *Py_UNUSED(closure)) {
    return replace_field(&self->run, run, run_type);
}

static int turn_traverse(Turn *self, visitproc visit, void *arg) {
    Py_VISIT(self->host);
    Py_VISIT(self->run);
    Py_VISIT(self->outcome.error);
    Py_VISIT(self->outcome.stop_reason);
    return span_traverse(&self->span, visit, arg);
}

static void turn_dealloc(Turn *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->host);
    Py_XDECREF(self->run_id);
    Py_XDECREF(self->index);
    Py_XDECREF(self->run);
    Py_XDECREF(self->outcome.error);
    Py_XDECREF(self->outcome.stop_reason);
    span_release(&self->span);
}

int add_turn(PyObject *module) {
    static PyMemberDef members[] = {
        {"index", T_OBJECT_EX, offsetof(Turn, index), READONLY, "Its place in its run, from 0."},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"run", (getter)get_run, (setter)set_run, NULL, NULL},
        {"outcome", (getter)get_outcome, NULL,
         "Its error and stop reason. While it is open, those of a tapped stream that broke off.",
         NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, turn_dealloc},
        {Py_tp_traverse, turn_traverse},
        {Py_tp_members, members},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    turn_type = add_span_type(module, "pyobserver._core.TurnCore", sizeof(Turn), slots);
    return turn_type ? 0 : -1;
}
