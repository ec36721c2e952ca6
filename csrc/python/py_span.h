/* Runs, turns and calls: each has a start, one end, and children that end with it.
 *
 * Python can raise between any two of its own instructions, but not between ours. So whatever a
 * call into Python raises is kept in `to_raise`, and the work goes on to its end. */
#ifndef PYOBSERVER_PY_SPAN_H
#define PYOBSERVER_PY_SPAN_H

#include "py_arguments.h"
#include "py_dispatcher.h"

/* How something ended. Each is None where there is none. */
struct outcome {
    PyObject *error;
    PyObject *stop_reason;
};

typedef struct Span Span;
typedef PyObject *emit_end_function(Span *self, struct outcome outcome, bool is_with_parent);

struct Span {
    PyObject_HEAD
    emit_end_function *emit_end; /* NULL for a subclass in Python, which has its own `end` */
    PyObject *children;          /* the keys of a dict, oldest first; NULL before the first */
    PyObject *siblings;          /* its parent's `children`, while it is open */
    int64_t began_ns;
    uint64_t generation;
    bool is_open;
};

typedef struct {
    Span span;
    Dispatcher *host;
    PyObject *id;
    PyObject *session_id;
    PyObject *scope;    /* that of its innermost `with`, or NULL */
    PyObject *requests; /* a dict for host/requests.py, or NULL */
    long turn_count;
} Run;

typedef struct {
    Span span;
    Dispatcher *host;
    PyObject *run_id;
    PyObject *index;
    struct delta_header header;
    Run *run;
    struct outcome outcome; /* while it is open, that of a tapped stream that did not finish */
} Turn;

extern PyTypeObject *span_type, *run_type, *turn_type, *call_type;

/* The subclasses in host/handles.py, which are what users get. */
extern PyTypeObject *run_class, *turn_class, *call_class;

/* The kinds that handles emit. */
extern struct handle_shapes {
    const struct shape *run_start, *run_end, *turn_start, *turn_end, *usage, *attempt_reset,
        *tool_call, *tool_result;
} handle_shapes;

/* Make a subtype of Span, which Python cannot construct. */
PyTypeObject *add_span_type(PyObject *module, const char *name, int size, PyType_Slot *slots);
int span_traverse(Span *self, visitproc visit, void *arg);
void span_release(Span *self);

/* Opens it, before its start is emitted. */
int span_open(Span *self, Span *parent, emit_end_function *emit_end);

/* Steals `self`, and what emitting its start returned. If that failed, it ends the span, since the
 * observers have seen a start and the caller gets no handle. */
PyObject *span_started(Span *self, PyObject *emitted);

/* True only for the first caller, who must then emit the end. */
bool span_claim_end(Span *self);

void span_end(Span *self, PyObject *error, PyObject *stop_reason, PyObject **to_raise);

/* The end of a `with` block. */
void span_leave(Span *self, PyObject *error, PyObject **to_raise);

PyObject *span_elapsed_ms(Span *self);

static inline bool is_text(PyObject *value, const char *text) {
    return PyUnicode_Check(value) && PyUnicode_CompareWithASCIIString(value, text) == 0;
}

static inline PyObject *is_success(struct outcome outcome) {
    bool is = outcome.error == Py_None && !is_text(outcome.stop_reason, "cancelled");
    return is ? Py_True : Py_False;
}

/* Whether an event of that kind would reach anything, and so is worth building. */
bool run_wants(const Run *self, const struct shape *shape);

/* Emit an event of the run. `data` is as for `build_context`. */
PyObject *run_emit_new(Run *self, const struct shape *shape, PyObject *turn, PyObject *const *data,
                       int count);
#define EMIT(run, shape, turn, ...)                                                                \
    run_emit_new(run, handle_shapes.shape, turn, (PyObject *[]){__VA_ARGS__},                      \
                 sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *))

/* Emit a context, under this run unless it names another. */
PyObject *run_emit(Run *self, PyObject *context);

/* For the setter of a field that C relies on: `value` must be of that type. */
int replace_field(void *field, PyObject *value, PyTypeObject *type);

PyObject *start_turn(Run *run, PyObject *query);
PyObject *start_call(Turn *turn, PyObject *name, PyObject *input, PyObject *call_id);

/* Defined in py_delta.c. */
PyObject *turn_text(Turn *self, PyObject *delta);
PyObject *turn_thinking(Turn *self, PyObject *delta);

/* Defined in py_exit.c. The exception stays raised. */
void span_leave_by_raised_exception(Span *span);
int install_exit(PyObject *type);
int add_exit(PyObject *module);

/* Defined in py_scope.c. */
int scope_enter(Run *run);
void scope_leave(Run *run);

extern PyMethodDef span_methods[], run_methods[], turn_methods[], call_methods[];

#endif
