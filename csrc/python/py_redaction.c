/* Redacts each event before any observer gets it.
 *
 * All state that lasts between events is kept in C. Python only makes redacted copies, so a call
 * that a signal handler's exception cuts short can be repeated. */
#include "py_redaction.h"

#include "py_dispatch_calls.h"
#include "py_open_texts.h"

typedef struct {
    PyObject_HEAD
    Matcher *matcher;
    /* This function returns an event's redacted copy, a `Partial`, or None if it fails. */
    PyObject *clean;
    PyObject *stand_ins; /* by type of context, what stands for each field that is withheld */
    PyObject *withheld;  /* what stands for a text that is withheld */
    struct open_texts texts;
    uint8_t endings[MAX_KINDS];
    struct route routes[MAX_KINDS];
} Stage;

static PyTypeObject *stage_type;
static const struct shape *user_event_shape;

static inline Stage *stage_of(Dispatcher *host) {
    return (Stage *)host->stage;
}

struct route *observers_routes(Dispatcher *host) {
    return host->stage ? stage_of(host)->routes : host->routes;
}

/* The state of one event while it is redacted. The event may become several, or none. */
struct passage {
    Dispatcher *host;
    PyObject *calls; /* if not NULL, calls are added to this list and not made */
    PyObject **to_raise;
};

/* Handles an exception from the redaction. Running out of memory or stack is our own fault and is
 * dropped. Any other exception is the application's, and goes on to the agent's loop. */
static void absorb_fault(PyObject **to_raise) {
    if (PyErr_ExceptionMatches(PyExc_MemoryError) || PyErr_ExceptionMatches(PyExc_RecursionError))
        PyErr_Clear();
    else
        keep_exception(to_raise);
}

/* Returns NULL, with no exception, if both tries fail. */
static PyObject *call_twice(PyObject *function, PyObject *const *args, size_t count,
                            PyObject **to_raise) {
    PyObject *result = NULL;
    for (int attempt = 0; !result && attempt < 2; attempt++)
        if (!(result = PyObject_Vectorcall(function, args, count, NULL)))
            absorb_fault(to_raise);
    return result;
}

static NOINLINE bool plan_calls(PyObject *calls, const struct route *route, PyObject *context) {
    PyObject *callbacks = Py_XNewRef(route->callbacks);
    bool is_whole = true;
    for (Py_ssize_t i = 0; is_whole && callbacks && i < PyTuple_GET_SIZE(callbacks); i++) {
        PyObject *call = PyTuple_Pack(2, PyTuple_GET_ITEM(callbacks, i), context);
        is_whole = call && PyList_Append(calls, call) == 0;
        Py_XDECREF(call);
    }
    Py_XDECREF(callbacks);
    return is_whole;
}

/* Steals `context`. NULL stands for an event that could not be made, which is counted. */
static void pass_on(const struct passage *way, PyObject *context) {
    struct route *route = context ? &stage_of(way->host)->routes[shape_of(context)->index] : NULL;
    if (likely(route && !way->calls)) {
        notify_along(way->host, route, context, way->to_raise);
    } else if (!route || !plan_calls(way->calls, route, context)) {
        PyErr_Clear();
        way->host->errors++;
    }
    Py_XDECREF(context);
}

/* Returns the event with only its ids, counts and flags. It runs no Python, since the redaction in
 * Python has just failed. */
static PyObject *withhold(Stage *stage, PyObject *context) {
    const struct shape *shape = shape_of(context);
    PyObject *stand_ins = PyDict_GetItem(stage->stand_ins, (PyObject *)shape->type);
    PyObject *slots[MAX_FIELDS + 1];
    for (int i = 0; i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        PyObject *value = context_slot(context, field->slot);
        PyObject *stand_in = value == Py_None ? NULL : PyDict_GetItem(stand_ins, field->name);
        slots[field->slot] = stand_in ? stand_in : value;
    }
    return build_context(shape, context_slot(context, RUN_ID_SLOT),
                         context_slot(context, TURN_SLOT), slots + FIRST_DATA_SLOT,
                         shape->slot_count - FIRST_DATA_SLOT);
}

static PyObject *feed(Dispatcher *host, OpenText *text, PyObject *piece, bool is_last) {
    if (unlikely(text->has_failed))
        return Py_NewRef(empty_text);
    PyObject *passed = flow_feed(&text->flow, stage_of(host)->matcher, piece, is_last);
    if (likely(passed))
        return passed;
    PyErr_Clear();
    host->errors++;
    text->has_failed = true;
    return Py_NewRef(stage_of(host)->withheld);
}

/* Steals `content`. */
static void pass_partial(const struct passage *way, OpenText *text, PyObject *content,
                         bool is_last) {
    PyObject *rebuild = Py_NewRef(PyTuple_GET_ITEM(text->partial, PARTIAL_REBUILD));
    PyObject *args[] = {content, is_last ? Py_False : Py_True};
    pass_on(way, call_twice(rebuild, args, 2, way->to_raise));
    Py_DECREF(rebuild);
    Py_DECREF(content);
}

/* Steals `passed`, and passes it on as more of the text unless it is empty. */
static void pass_piece(const struct passage *way, OpenText *text, PyObject *run_id,
                       PyObject *passed) {
    if (!PyUnicode_GET_LENGTH(passed)) {
        Py_DECREF(passed);
    } else if (text->partial) {
        pass_partial(way, text, passed, false);
    } else {
        PyObject *turn = PyLong_FromLong(text->turn);
        if (!turn)
            Py_DECREF(passed);
        pass_on(way, turn ? new_delta(text->role, Py_NewRef(run_id), turn, passed) : NULL);
    }
}

/* Adds a delta, or a user event's `partial`, to its open text, and passes on what is settled. */
static void continue_text(const struct passage *way, PyObject *context, PyObject *partial) {
    struct open_texts *texts = &stage_of(way->host)->texts;
    OpenText *text = open_text_of(texts, context, partial);
    if (unlikely(!text)) {
        pass_on(way, NULL);
        return;
    }
    PyObject *piece =
        partial ? PyTuple_GET_ITEM(partial, PARTIAL_CONTENT) : context_slot(context, DELTA_SLOT);
    if (partial && PyTuple_GET_ITEM(partial, PARTIAL_IS_LAST) == Py_True) {
        forget_text(texts, context, text);
        pass_partial(way, text, feed(way->host, text, piece, true), true);
    } else {
        pass_piece(way, text, context_slot(context, RUN_ID_SLOT),
                   feed(way->host, text, piece, false));
    }
    Py_DECREF(text);
}

static void end_texts(const struct passage *way, PyObject *context, enum ending ending) {
    for (OpenText *text; (text = take_ended_text(&stage_of(way->host)->texts, context, ending));) {
        if (ending != VOIDS_REPLY)
            pass_piece(way, text, context_slot(context, RUN_ID_SLOT),
                       feed(way->host, text, empty_text, true));
        Py_DECREF(text);
    }
}

static void redact(const struct passage *way, PyObject *context) {
    Stage *stage = stage_of(way->host);
    const struct shape *shape = shape_of(context);
    if (likely(shape->role <= THINKING_DELTA)) {
        continue_text(way, context, NULL);
        return;
    }
    if (stage->endings[shape->index])
        end_texts(way, context, stage->endings[shape->index]);
    /* Texts are scanned even with no observer, since one may register in the middle of a secret. */
    if (!stage->routes[shape->index].callbacks && shape != user_event_shape)
        return;
    PyObject *clean = call_twice(stage->clean, &context, 1, way->to_raise);
    if (clean && is_context(clean)) {
        pass_on(way, Py_NewRef(clean));
    } else if (clean && PyTuple_Check(clean)) {
        continue_text(way, context, clean);
    } else {
        way->host->errors++;
        pass_on(way, withhold(stage, context));
    }
    Py_XDECREF(clean);
}

void notify_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise) {
    redact(&(struct passage){host, NULL, to_raise}, context);
}

PyObject *plan_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise) {
    PyObject *calls = PyList_New(0);
    if (calls)
        redact(&(struct passage){host, calls, to_raise}, context);
    PyObject *plan = calls ? PyList_AsTuple(calls) : NULL;
    if (!plan)
        pass_on(&(struct passage){host, NULL, to_raise}, NULL);
    Py_XDECREF(calls);
    return plan;
}

static int find_endings(Stage *stage) {
    static const struct {
        const char *kind;
        enum ending ending;
    } endings[] = {
        {"stream.success", ENDS_REPLY}, {"stream.failure", ENDS_REPLY}, {"response", ENDS_REPLY},
        {"attempt.reset", VOIDS_REPLY}, {"tool.result", ENDS_CALL},     {"turn.end", ENDS_TURN},
        {"run.end", ENDS_RUN},
    };
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        const struct shape *shape = shape_named(endings[i].kind);
        if (!shape)
            return -1;
        stage->endings[shape->index] = (uint8_t)endings[i].ending;
    }
    return (user_event_shape = shape_named("user.event")) ? 0 : -1;
}

PyObject *dispatcher_redact_with(Dispatcher *host, PyObject *args) {
    PyObject *matcher, *clean, *stand_ins, *withheld;
    if (!PyArg_ParseTuple(args, "O!OO!U", matcher_type, &matcher, &clean, &PyDict_Type, &stand_ins,
                          &withheld))
        return NULL;
    if (host->stage)
        return PyErr_Format(PyExc_RuntimeError, "this host has a redactor already");
    Stage *stage = (Stage *)stage_type->tp_alloc(stage_type, 0);
    PyObject *callbacks = stage && find_endings(stage) == 0 ? PyTuple_Pack(1, stage) : NULL;
    if (!callbacks) {
        Py_XDECREF(stage);
        return NULL;
    }
    stage->matcher = (Matcher *)Py_NewRef(matcher);
    stage->clean = Py_NewRef(clean);
    stage->stand_ins = Py_NewRef(stand_ins);
    stage->withheld = Py_NewRef(withheld);
    for (int i = 0; i < shape_count; i++) {
        stage->routes[i] = host->routes[i];
        host->routes[i] = (struct route){.callbacks = Py_NewRef(callbacks)};
    }
    host->stage = (PyObject *)stage;
    Py_DECREF(callbacks);
    Py_RETURN_NONE;
}

static int stage_traverse(Stage *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->clean);
    return visit_routes(self->routes, visit, arg);
}

/* The other fields stay, since the host may still use them. The collector breaks a cycle through
 * `clean` at that object. */
static int stage_clear(PyObject *self) {
    clear_routes(((Stage *)self)->routes);
    return 0;
}

static void stage_dealloc(Stage *self) {
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->texts.by_run);
    Py_CLEAR(self->matcher);
    Py_CLEAR(self->clean);
    Py_CLEAR(self->stand_ins);
    Py_CLEAR(self->withheld);
    dealloc_by_clearing((PyObject *)self, stage_clear);
}

int add_redaction(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, stage_dealloc},
                                  {Py_tp_traverse, stage_traverse},
                                  {Py_tp_clear, stage_clear},
                                  {0, NULL}};
    static PyType_Spec spec = {
        "pyobserver._core.RedactionStage", sizeof(Stage), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (stage_type = add_type(module, &spec)) ? 0 : -1;
}
