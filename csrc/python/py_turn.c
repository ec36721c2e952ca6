/* The handle of a turn. Its deltas are in py_delta.c. */
#include "py_span.h"

PyTypeObject *turn_type;
static struct shortcut turn_emit_shortcut = {&turn_class, &emit_name, 0};

static void set_outcome(Turn *self, struct outcome outcome) {
    struct outcome old = self->outcome;
    self->outcome = (struct outcome){Py_NewRef(outcome.error), Py_NewRef(outcome.stop_reason)};
    Py_XDECREF(old.error);
    Py_XDECREF(old.stop_reason);
}

PyObject *emit_by_turn(PyObject *turn, const struct shape *shape, PyObject *index,
                       PyObject *const *data, int count) {
    if (unlikely(!can_take(&turn_emit_shortcut, turn)))
        return emit_by_name(turn, shape, index, data, count);
    PyObject *run = FIELD(turn, turn_class, Turn, run);
    PyObject *result = run ? emit_by_run(run, shape, index, data, count) : NULL;
    Py_XDECREF(run);
    return result;
}

static PyObject *emit_turn_end(Span *span, struct outcome outcome) {
    Turn *self = (Turn *)span;
    if (outcome.error != Py_None || outcome.stop_reason != Py_None)
        set_outcome(self, outcome);
    if (can_take(&turn_emit_shortcut, (PyObject *)self) &&
        !run_wants(self->run, handle_shapes.turn_end))
        Py_RETURN_NONE;
    PyObject *duration = span_elapsed_ms(span);
    PyObject *result =
        duration ? EMIT(emit_by_turn, self, turn_end, self->index, is_success(self->outcome),
                        self->outcome.error, self->outcome.stop_reason, duration)
                 : NULL;
    Py_XDECREF(duration);
    return result;
}

static void end_with_run(Span *self, struct outcome outcome, PyObject **to_raise) {
    span_end(self, outcome.error, outcome.stop_reason, to_raise);
}

static struct span_kind turn_kind = {{&turn_class, &end_name, 0}, emit_turn_end, end_with_run};

/* The new turn can emit deltas, but has no run and no start yet. The caller has checked `run_id`
 * and `index`. */
static Turn *new_turn(PyTypeObject *type, PyObject *host, PyObject *run_id, PyObject *index) {
    if (!PyObject_TypeCheck(host, dispatcher_type))
        return (Turn *)PyErr_Format(PyExc_TypeError,
                                    "the host of a turn must be an ObserverHost, not %s",
                                    Py_TYPE(host)->tp_name);
    Turn *self = (Turn *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->host = (Dispatcher *)Py_NewRef(host);
    self->run_id = Py_NewRef(run_id);
    self->index = Py_NewRef(index);
    set_outcome(self, (struct outcome){Py_None, Py_None});
    delta_header_init(&self->header, run_id, turn_number(index));
    return self;
}

static PyObject *turn_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *host, *run_id, *index;
    if (!PyArg_ParseTuple(args, "OOO:Turn", &host, &run_id, &index) || check_run_id(run_id) < 0 ||
        !(index = checked_turn(index)))
        return NULL;
    Turn *self = new_turn(type, host, run_id, index);
    Py_DECREF(index);
    return (PyObject *)self;
}

PyObject *start_turn(Run *run, PyObject *query) {
    if (run->turn_count > INT32_MAX)
        return PyErr_Format(PyExc_ValueError, "turn must be from 0 to %d", INT32_MAX);
    PyObject *host = FIELD(run, run_class, Run, host);
    PyObject *run_id = host ? id_of_run((PyObject *)run) : NULL;
    PyObject *index = run_id ? PyLong_FromLong(run->turn_count++) : NULL;
    Turn *self = index ? new_turn(turn_class, host, run_id, index) : NULL;
    Py_XDECREF(host);
    Py_XDECREF(run_id);
    Py_XDECREF(index);
    if (!self)
        return NULL;
    self->run = Py_NewRef(run);
    if (span_open(&self->span, (PyObject *)run, &turn_kind) < 0 ||
        span_started(&self->span, EMIT(emit_start, run, turn_start, self->index, query)) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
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
    return emit_by_turn((PyObject *)self, handle_shapes.usage, self->index, values,
                        sizeof values / sizeof *values);
}

static PyObject *turn_emit(Turn *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Turn.emit", 1, 1, {"ctx"}};
    PyObject *context = NULL;
    if (bind_arguments(&signature, args, count, keywords, &context) < 0)
        return NULL;
    if (Py_IS_TYPE(context, handle_shapes.attempt_reset->type))
        set_outcome(self, (struct outcome){Py_None, Py_None});
    PyObject *run = FIELD(self, turn_class, Turn, run);
    PyObject *result = run ? pass_to_run(run, context) : NULL;
    Py_XDECREF(run);
    return result;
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
    {"token", METHOD(turn_token), FASTCALL_FLAGS,
     "token($self, /, delta, token_id, logprob=None)\n--\n\n"
     "Report one token of the reply. Its text is empty if it ends inside a character."},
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

static int turn_traverse(Turn *self, visitproc visit, void *arg) {
    Py_VISIT(self->host);
    Py_VISIT(self->run_id);
    Py_VISIT(self->run);
    Py_VISIT(self->outcome.error);
    Py_VISIT(self->outcome.stop_reason);
    return span_traverse(&self->span, visit, arg);
}

/* The host is not cleared, so a delta need not check for NULL. The collector breaks a cycle through
 * the host by clearing the host. */
static int turn_clear(Turn *self) {
    Py_CLEAR(self->run);
    set_outcome(self, (struct outcome){Py_None, Py_None});
    return 0;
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
        {"run", T_OBJECT_EX, offsetof(Turn, run), 0, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"outcome", (getter)get_outcome, NULL,
         "Its error and stop reason. While it is open, those of a tapped stream that broke off.",
         NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "TurnCore(host, run_id, index, /)\n--\n\n"},
        {Py_tp_new, turn_new},
        {Py_tp_clear, turn_clear},
        {Py_tp_dealloc, turn_dealloc},
        {Py_tp_traverse, turn_traverse},
        {Py_tp_members, members},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    turn_type = add_span_type(module, "pyobserver._core.TurnCore", sizeof(Turn), slots);
    return turn_type ? 0 : -1;
}
