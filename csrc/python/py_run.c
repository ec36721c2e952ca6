/* The handle of a run, and the way from every handle into its host. */
#include "py_finaliser.h"
#include "py_span.h"

PyTypeObject *run_type;

/* A subclass of the host may have an `emit` of its own. */
static inline bool is_plain_host(const Dispatcher *host) {
    return Py_IS_TYPE(host, host_class);
}

bool run_wants(const Run *self, const struct shape *shape) {
    return self->host->routes[shape->index].callbacks || opens_or_ends_a_run(shape) ||
           !is_plain_host(self->host);
}

/* Steals the context, which may be NULL. */
static PyObject *hand_to_host(Run *self, PyObject *context) {
    if (!context)
        return NULL;
    PyObject *host = Py_NewRef(self->host);
    PyObject *result = is_plain_host(self->host) ? dispatch(self->host, context)
                                                 : PyObject_CallMethod(host, "emit", "O", context);
    Py_DECREF(host);
    Py_DECREF(context);
    return result;
}

PyObject *run_emit_new(Run *self, const struct shape *shape, PyObject *turn, PyObject *const *data,
                       int count) {
    if (!run_wants(self, shape))
        Py_RETURN_NONE;
    return hand_to_host(self, build_context(shape, self->id, turn, data, count));
}

PyObject *run_emit(Run *self, PyObject *context) {
    if (check_context(context) < 0)
        return NULL;
    if (!run_wants(self, shape_of(context)))
        Py_RETURN_NONE;
    bool names_a_run = PyUnicode_GET_LENGTH(context_slot(context, RUN_ID_SLOT));
    return hand_to_host(self,
                        names_a_run ? Py_NewRef(context) : context_with_run(context, self->id));
}

static PyObject *emit_run_end(Span *span, struct outcome outcome, bool Py_UNUSED(is_with_parent)) {
    Run *self = (Run *)span;
    PyObject *turns = PyLong_FromLong(self->turn_count), *duration = span_elapsed_ms(span);
    PyObject *result = turns && duration ? EMIT(self, run_end, Py_None, is_success(outcome),
                                                outcome.error, outcome.stop_reason, turns, duration)
                                         : NULL;
    Py_XDECREF(turns);
    Py_XDECREF(duration);
    return result;
}

static PyObject *id_of_new_run(PyObject *given) {
    if (given == Py_None || (PyUnicode_Check(given) && !PyUnicode_GET_LENGTH(given)))
        return new_id("");
    return check_run_id(given) < 0 ? NULL : Py_NewRef(given);
}

static PyObject *id_of_parent(PyObject *parent) {
    if (parent == Py_None || PyUnicode_Check(parent))
        return Py_NewRef(parent);
    /* A proxy or a mock of a run will do. */
    int is_run = PyObject_IsInstance(parent, (PyObject *)run_class);
    if (is_run)
        return is_run < 0 ? NULL : PyObject_GetAttrString(parent, "id");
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
    Run *self = id ? (Run *)run_class->tp_alloc(run_class, 0) : NULL;
    if (!self) {
        Py_XDECREF(parent);
        Py_XDECREF(id);
        return NULL;
    }
    self->host = (Dispatcher *)Py_NewRef(host);
    self->id = id;
    self->session_id = Py_NewRef(values[SESSION_ID]);
    span_open(&self->span, NULL, emit_run_end);
    PyObject *emitted = EMIT(self, run_start, Py_None, self->session_id, parent, values[METADATA]);
    Py_DECREF(parent);
    return span_started(&self->span, emitted);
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
    return run_emit(self, context);
}

PyMethodDef run_methods[] = {
    {"turn", METHOD(run_turn), FASTCALL_FLAGS,
     "turn($self, /, query='')\n--\n\nStart the next turn."},
    {"emit", METHOD(run_emit_method), FASTCALL_FLAGS,
     "emit($self, /, ctx)\n--\n\nEmit a context, under this run unless it names another."},
    {0},
};

/* Ctrl-C can land after `host.run()` has returned and before anything holds the handle. The handle
 * is then dropped while that exception is being raised, and nobody else could end the run. */
static void run_finalize(Run *self) {
    if (likely(!self->span.is_open) || !PyErr_Occurred() || self->turn_count)
        return;
    enter_finaliser();
    span_leave_by_raised_exception(&self->span);
    leave_finaliser();
}

static PyObject *get_host(Run *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->host);
}

static int set_host(Run *self, PyObject *host, void *Py_UNUSED(closure)) {
    return replace_field(&self->host, host, dispatcher_type);
}

static PyObject *get_id(Run *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->id);
}

static int set_id(Run *self, PyObject *id, void *Py_UNUSED(closure)) {
    return id && check_run_id(id) < 0 ? -1 : replace_field(&self->id, id, &PyUnicode_Type);
}

static PyObject *get_requests(Run *self, void *Py_UNUSED(closure)) {
    return Py_XNewRef(lazy_dict(&self->requests));
}

static int run_traverse(Run *self, visitproc visit, void *arg) {
    Py_VISIT(self->host);
    Py_VISIT(self->session_id);
    Py_VISIT(self->scope);
    Py_VISIT(self->requests);
    return span_traverse(&self->span, visit, arg);
}

static void run_dealloc(Run *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->host);
    Py_XDECREF(self->id);
    Py_XDECREF(self->session_id);
    Py_XDECREF(self->scope);
    Py_XDECREF(self->requests);
    span_release(&self->span);
}

int add_run(PyObject *module) {
    static PyMemberDef members[] = {
        {"session_id", T_OBJECT_EX, offsetof(Run, session_id), 0, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"host", (getter)get_host, (setter)set_host, NULL, NULL},
        {"id", (getter)get_id, (setter)set_id, NULL, NULL},
        {"_requests", (getter)get_requests, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, run_dealloc},   {Py_tp_finalize, run_finalize},
        {Py_tp_traverse, run_traverse}, {Py_tp_members, members},
        {Py_tp_getset, getset},         {0, NULL},
    };
    run_type = add_span_type(module, "pyobserver._core.RunCore", sizeof(Run), slots);
    return run_type ? 0 : -1;
}
