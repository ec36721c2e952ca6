/* A span is a run, a turn or a call. Each has a start, one end, and children that end with it.
 *
 * A signal's exception can come between any two bytecodes, but not in the middle of C code. So
 * whatever a call into Python raises is kept in `to_raise`, and the work goes on to its end.
 *
 * Users may assign anything to a handle's public fields, or delete them, as `mock.patch` does. */
#ifndef PYOBSERVER_PY_SPAN_H
#define PYOBSERVER_PY_SPAN_H

#include "py_arguments.h"
#include "py_dispatcher.h"
#include "py_method.h"
#include "py_token.h"

/* How a span ended. A field that does not apply is None. */
struct outcome {
    PyObject *error;
    PyObject *stop_reason;
};

typedef struct Span Span;

/* What sets runs, turns and calls apart. */
struct span_kind {
    struct shortcut end;
    PyObject *(*emit_end)(Span *self, struct outcome outcome);
    void (*end_with_parent)(Span *self, struct outcome outcome, PyObject **to_raise);
};

struct Span {
    PyObject_HEAD
    struct span_kind *kind; /* NULL until it begins, and for a span that is written in Python */
    PyObject *children;     /* the keys of a dict, oldest first; NULL before the first */
    PyObject *siblings;     /* its parent's `children`, while it is open */
    int64_t began_ns;
    uint64_t generation;
    bool is_open;
};

typedef struct Run {
    Span span;
    PyObject *host;
    PyObject *id;
    PyObject *session_id;
    PyObject *scope;    /* the scope of its innermost `with`, or NULL */
    PyObject *requests; /* a dict for host/requests.py, or NULL */
    long turn_count;
    Token *token;             /* NULL until someone needs it, unless the run has a parent */
    struct Run *next, **link; /* its place among the open runs; `link` is NULL if it has none */
} Run;

typedef struct {
    Span span;
    Dispatcher *host; /* the host that takes its deltas; never NULL */
    PyObject *run_id;
    PyObject *index;
    struct delta_header header;
    PyObject *run;
    /* While the turn is open, this is the outcome of a tapped stream that did not finish. */
    struct outcome outcome;
} Turn;

extern PyTypeObject *span_type, *run_type, *turn_type, *call_type;

/* The subclasses in host/handles.py, which are what users get. */
extern PyTypeObject *run_class, *turn_class, *call_class;

/* Stop reasons, which Python takes from here, and the names of methods. */
extern PyObject *reason_cancelled, *reason_interrupted, *reason_unfinished, *end_name, *emit_name;

/* The kinds that handles emit. */
extern struct handle_shapes {
    const struct shape *run_start, *run_end, *turn_start, *turn_end, *usage, *attempt_reset,
        *tool_call, *tool_result;
} handle_shapes;

PyTypeObject *add_span_type(PyObject *module, const char *name, int size, PyType_Slot *slots);
int span_traverse(Span *self, visitproc visit, void *arg);
void span_release(Span *self);

/* Opens the span before its start is emitted. `parent` is None, a span, or a stand-in for one. */
int span_open(Span *self, PyObject *parent, struct span_kind *kind);

/* Steals the result of emitting the span's start. If that failed, it ends the span, since the
 * observers have seen a start and the caller gets no handle to end. */
int span_started(Span *self, PyObject *emitted);

/* Returns true only to the first caller, who must then emit the end. */
bool span_claim_end(Span *self);

/* Calls its `end`, which a user may have replaced. `stop_reason` is NULL to pass none. */
void span_end(Span *self, PyObject *error, PyObject *stop_reason, PyObject **to_raise);

/* Ends the span at the end of a `with` block. */
void span_leave(Span *self, PyObject *error, PyObject **to_raise);

PyObject *span_elapsed_ms(Span *self);

static inline bool is_run(Span *span) {
    return span->kind ? span->kind->end.class == &run_class : PyObject_TypeCheck(span, run_type);
}

static inline bool is_reason(PyObject *value, PyObject *reason) {
    return PyUnicode_Check(value) && PyUnicode_Compare(value, reason) == 0;
}

static inline PyObject *is_success(struct outcome outcome) {
    bool is = outcome.error == Py_None && !is_reason(outcome.stop_reason, reason_cancelled);
    return is ? Py_True : Py_False;
}

static inline bool is_run_id(PyObject *id) {
    return id && PyUnicode_Check(id) && PyUnicode_GET_LENGTH(id) <= MAX_RUN_ID_CHARS;
}

/* A new reference to a field of a handle, or of whatever stands in for one. */
#define FIELD(object, class, Struct, name)                                                         \
    (likely(Py_IS_TYPE(object, class) && ((Struct *)(object))->name)                               \
         ? Py_NewRef(((Struct *)(object))->name)                                                   \
         : PyObject_GetAttrString((PyObject *)(object), #name))

/* Each of these emits a new event, with `data` as for `build_context`. A start goes straight to the
 * host of `run`. Other events go through any `emit` method that a user has replaced on the way. */
typedef PyObject *emit_function(PyObject *handle, const struct shape *shape, PyObject *turn,
                                PyObject *const *data, int count);
emit_function emit_start, emit_by_run, emit_by_turn;
#define EMIT(function, handle, shape, turn, ...)                                                   \
    function((PyObject *)(handle), handle_shapes.shape, turn, (PyObject *[]){__VA_ARGS__},         \
             sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *))

/* Builds the event with no run, and gives it to the `emit` of `handle`. */
emit_function emit_by_name;

/* Whether an event of that kind would reach anything through `run.emit`. */
bool run_wants(PyObject *run, const struct shape *shape);

/* Does what `run.emit(context)` does. */
PyObject *pass_to_run(PyObject *run, PyObject *context);

/* Returns a new reference to the id of a run or its stand-in. Raises if that is no valid run id. */
PyObject *id_of_run(PyObject *run);

PyObject *start_turn(Run *run, PyObject *query);
PyObject *start_call(Turn *turn, PyObject *name, PyObject *input, PyObject *call_id);

/* Defined in py_delta.c. */
PyObject *turn_text(Turn *self, PyObject *delta);
PyObject *turn_thinking(Turn *self, PyObject *delta);
PyObject *turn_token(Turn *self, FASTCALL_PARAMETERS);

/* Defined in py_exit.c. */
PyObject *span_exit(Span *self, FASTCALL_PARAMETERS);
void span_leave_by_raised_exception(Span *span); /* The exception stays raised. */
int add_exit(PyObject *module);

/* Defined in py_run_cancel.c. `parent` is a run, a stand-in for one, or an id. */
void list_run(Run *self);
void unlist_run(Run *self);
Token *token_of_run(Run *self); /* Borrowed. */
int inherit_token(Run *self, PyObject *host, PyObject *parent);

/* Returns why a run, or the run of a turn, was cancelled, as a borrowed `Cause`. Returns NULL if it
 * was not, and always for a call. */
static inline PyObject *cause_of_span(Span *span) {
    PyObject *run = span->kind->end.class == &turn_class ? ((Turn *)span)->run : (PyObject *)span;
    bool is_a_run =
        span->kind->end.class != &call_class && run && PyObject_TypeCheck(run, run_type);
    return is_a_run ? cause_of(((Run *)run)->token) : NULL;
}

/* Whether `error` is the text of a `Cancelled` or `ToolCancelled`, or of a span that ended by
 * one. */
bool tells_of_cancellation(PyObject *error);

/* Returns a new reference to the error text for a span that `cause` has cancelled. `error` is what
 * the span was about to end with. */
PyObject *describe_cancelled(PyObject *cause, PyObject *error);

/* Defined in py_scope.c. */
int scope_enter(Run *run);
void scope_leave(Run *run);

extern PyMethodDef span_methods[], run_methods[], turn_methods[], call_methods[];

#endif
