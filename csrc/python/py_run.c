/* The handle of a run. The events of turns and calls pass through here to the host too. */
#include "py_finaliser.h"
#include "py_span.h"

PyTypeObject *run_type;

static struct shortcut host_emit = {&host_class, &emit_name, 0};
static struct shortcut run_emit = {&run_class, &emit_name, 0};

/* Whether an event of that kind would reach anything, and so is worth building. */
static inline bool is_wanted(PyObject *host, const struct shape *shape) {
    return !can_take(&host_emit, host) || ((Dispatcher *)host)->routes[shape->index].callbacks ||
           opens_or_ends_a_run(shape);
}

bool run_wants(PyObject *run, const struct shape *shape) {
    return !can_take(&run_emit, run) || is_wanted(((Run *)run)->host, shape);
}

/* Steals the context, which may be NULL. */
static PyObject *hand_to_host(PyObject *run, PyObject *context) {
    PyObject *host = context ? FIELD(run, run_class, Run, host) : NULL, *result = NULL;
    if (host)
        result = can_take(&host_emit, host) ? dispatch((Dispatcher *)host, context)
                                            : PyObject_CallMethodOneArg(host, emit_name, context);
    Py_XDECREF(host);
    Py_XDECREF(context);
    return result;
}

PyObject *id_of_run(PyObject *run) {
    PyObject *id = FIELD(run, run_class, Run, id);
    if (unlikely(!is_run_id(id)) && id && check_run_id(id) < 0)
        Py_CLEAR(id);
    return id;
}

PyObject *emit_start(PyObject *run, const struct shape *shape, PyObject *turn,
                     PyObject *const *data, int count) {
    if (Py_IS_TYPE(run, run_class) && !is_wanted(((Run *)run)->host, shape))
        Py_RETURN_NONE;
    PyObject *id = id_of_run(run);
    PyObject *context = id ? build_context(shape, id, turn, data, count) : NULL;
    Py_XDECREF(id);
    return hand_to_host(run, context);
}

PyObject *emit_by_name(PyObject *handle, const struct shape *shape, PyObject *turn,
                       PyObject *const *data, int count) {
    PyObject *context = build_context(shape, empty_text, turn, data, count);
    PyObject *result = context ? PyObject_CallMethodOneArg(handle, emit_name, context) : NULL;
    Py_XDECREF(context);
    return result;
}

PyObject *emit_by_run(PyObject *run, const struct shape *shape, PyObject *turn,
                      PyObject *const *data, int count) {
    return (can_take(&run_emit, run) ? emit_start : emit_by_name)(run, shape, turn, data, count);
}

/* Emit a context, under this run unless it names another. */
static PyObject *emit_context(Run *self, PyObject *context) {
    if (check_context(context) < 0)
        return NULL;
    if (!is_wanted(self->host, shape_of(context)))
        Py_RETURN_NONE;
    if (PyUnicode_GET_LENGTH(context_slot(context, RUN_ID_SLOT)))
        return hand_to_host((PyObject *)self, Py_NewRef(context));
    PyObject *id = id_of_run((PyObject *)self);
    PyObject *filled = id ? context_with_run(context, id) : NULL;
    Py_XDECREF(id);
    return hand_to_host((PyObject *)self, filled);
}

PyObject *pass_to_run(PyObject *run, PyObject *context) {
    return can_take(&run_emit, run) ? emit_context((Run *)run, context)
                                    : PyObject_CallMethodOneArg(run, emit_name, context);
}

static PyObject *emit_run_end(Span *span, struct outcome outcome) {
    Run *self = (Run *)span;
    unlist_run(self);
    PyObject *turns = PyLong_FromLong(self->turn_count), *duration = span_elapsed_ms(span);
    PyObject *result = turns && duration
                           ? EMIT(emit_by_run, self, run_end, Py_None, is_success(outcome),
                                  outcome.error, outcome.stop_reason, turns, duration)
                           : NULL;
    Py_XDECREF(turns);
    Py_XDECREF(duration);
    return result;
}

static struct span_kind run_kind = {{&run_class, &end_name, 0}, emit_run_end, NULL};

static int begin_run(Run *self, PyObject *host, PyObject *start, PyObject *session_id,
                     PyObject *parent) {
    /* A run that has already begun keeps its token, and `span_open` then refuses it. */
    if ((parent != Py_None && !self->span.generation && inherit_token(self, host, parent) < 0) ||
        span_open(&self->span, Py_None, &run_kind) < 0)
        return -1;
    Py_XSETREF(self->host, Py_NewRef(host));
    Py_XSETREF(self->id, Py_NewRef(context_slot(start, RUN_ID_SLOT)));
    Py_XSETREF(self->session_id, Py_NewRef(session_id));
    list_run(self);
    return span_started(&self->span, hand_to_host((PyObject *)self, Py_NewRef(start)));
}

static int run_init(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"host", "start", NULL};
    PyObject *host, *start;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO!:Run", names, &host,
                                     handle_shapes.run_start->type, &start))
        return -1;
    PyObject *session_id = PyObject_GetAttrString(start, "session_id");
    PyObject *parent = session_id ? PyObject_GetAttrString(start, "parent_run_id") : NULL;
    int status = parent ? begin_run((Run *)self, host, start, session_id,
                                    PyUnicode_Check(parent) ? parent : Py_None)
                        : -1;
    Py_XDECREF(session_id);
    Py_XDECREF(parent);
    return status;
}

static PyObject *start_run(PyObject *host, PyObject *start, PyObject *session_id,
                           PyObject *parent) {
    if (unlikely(run_class->tp_init != run_init))
        return PyObject_CallFunctionObjArgs((PyObject *)run_class, host, start, NULL);
    Run *self = (Run *)run_class->tp_alloc(run_class, 0);
    if (self && begin_run(self, host, start, session_id, parent) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *id_of_new_run(PyObject *given) {
    if (given == Py_None || (PyUnicode_Check(given) && !PyUnicode_GET_LENGTH(given)))
        return new_id("");
    return check_run_id(given) < 0 ? NULL : Py_NewRef(given);
}

static PyObject *id_of_parent(PyObject *parent) {
    if (parent == Py_None || PyUnicode_Check(parent))
        return Py_NewRef(parent);
    /* A proxy or a mock of a run is accepted too. */
    int is_a_run = PyObject_IsInstance(parent, (PyObject *)run_class);
    if (is_a_run)
        return is_a_run < 0 ? NULL : PyObject_GetAttrString(parent, "id");
    const char *name = Py_TYPE(parent)->tp_name, *dot = strrchr(name, '.');
    return PyErr_Format(PyExc_TypeError, "parent must be a run or its id, not %s",
                        dot ? dot + 1 : name);
}

PyObject *dispatcher_run(Dispatcher *host, FASTCALL_PARAMETERS) {
    static const struct signature signature = {
        "ObserverHost.run", 0, 0, {"session_id", "run_id", "parent", "metadata"}};
    enum { SESSION_ID, RUN_ID, PARENT, METADATA };
    PyObject *values[] = {empty_text, Py_None, Py_None, Py_None};
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    PyObject *parent = id_of_parent(values[PARENT]);
    PyObject *id = parent ? id_of_new_run(values[RUN_ID]) : NULL;
    PyObject *data[] = {values[SESSION_ID], parent, values[METADATA]};
    PyObject *start = id ? build_context(handle_shapes.run_start, id, Py_None, data, 3) : NULL;
    PyObject *self =
        start ? start_run((PyObject *)host, start, values[SESSION_ID], values[PARENT]) : NULL;
    Py_XDECREF(parent);
    Py_XDECREF(id);
    Py_XDECREF(start);
    return self;
}

static PyObject *run_turn(Run *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Run.turn", 0, 1, {"query"}};
    PyObject *query = empty_text;
    if (bind_arguments(&signature, args, count, keywords, &query) < 0)
        return NULL;
    return start_turn(self, query);
}

static PyObject *run_emit_method(Run *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"Run.emit", 1, 1, {"ctx"}};
    PyObject *context = NULL;
    if (bind_arguments(&signature, args, count, keywords, &context) < 0)
        return NULL;
    return emit_context(self, context);
}

PyMethodDef run_methods[] = {
    {"turn", METHOD(run_turn), FASTCALL_FLAGS,
     "turn($self, /, query='')\n--\n\nStart the next turn."},
    {"emit", METHOD(run_emit_method), FASTCALL_FLAGS,
     "emit($self, /, ctx)\n--\n\nEmit a context, under this run unless it names another."},
    {0},
};

/* Ctrl-C can land after `host.run()` has returned and before anything holds the handle. The handle
 * is then freed while that exception is being raised. Nobody else could end the run, so this
 * does. */
static void run_finalize(Run *self) {
    unlist_run(self);
    if (likely(!self->span.is_open) || !PyErr_Occurred() || self->turn_count)
        return;
    enter_finaliser();
    span_leave_by_raised_exception(&self->span);
    leave_finaliser();
}

static PyObject *get_requests(Run *self, void *Py_UNUSED(closure)) {
    return Py_XNewRef(lazy_dict(&self->requests));
}

static PyObject *get_cancel_token(Run *self, void *Py_UNUSED(closure)) {
    return Py_XNewRef((PyObject *)token_of_run(self));
}

static int run_traverse(Run *self, visitproc visit, void *arg) {
    Py_VISIT(self->host);
    Py_VISIT(self->id);
    Py_VISIT(self->session_id);
    Py_VISIT(self->scope);
    Py_VISIT(self->requests);
    Py_VISIT(self->token);
    return span_traverse(&self->span, visit, arg);
}

static int run_clear(Run *self) {
    unlist_run(self);
    Py_CLEAR(self->host);
    Py_CLEAR(self->id);
    Py_CLEAR(self->session_id);
    Py_CLEAR(self->scope);
    Py_CLEAR(self->requests);
    Py_CLEAR(self->token);
    return 0;
}

static void run_dealloc(Run *self) {
    PyObject_GC_UnTrack(self);
    run_clear(self);
    span_release(&self->span);
}

int add_run(PyObject *module) {
    static PyMemberDef members[] = {
        {"host", T_OBJECT_EX, offsetof(Run, host), 0, NULL},
        {"id", T_OBJECT_EX, offsetof(Run, id), 0, NULL},
        {"session_id", T_OBJECT_EX, offsetof(Run, session_id), 0, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"cancel_token", (getter)get_cancel_token, NULL,
         "Cancelling it cancels the run, its child runs and its calls under a gate.", NULL},
        {"_requests", (getter)get_requests, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "RunCore(host, start)\n--\n\n"},
        {Py_tp_init, run_init},
        {Py_tp_clear, run_clear},
        {Py_tp_dealloc, run_dealloc},
        {Py_tp_finalize, run_finalize},
        {Py_tp_traverse, run_traverse},
        {Py_tp_members, members},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    run_type = add_span_type(module, "pyobserver._core.RunCore", sizeof(Run), slots);
    return run_type ? add_token(module) : -1;
}
