/* The core of ObserverHost: for each kind, the callbacks that want it. */
#ifndef PYOBSERVER_PY_DISPATCHER_H
#define PYOBSERVER_PY_DISPATCHER_H

#include "py_context.h"
#include "py_publisher.h"

struct route {
    PyObject *callbacks; /* a tuple that is replaced, never changed; NULL for none */
    Publisher *only_hub; /* borrowed from it, when that is all it holds */
    bool only_hubs;
};

/* Who is emitting. The id, unlike the address, of a thread that a fork left behind is never reused.
 */
struct emitter {
    uint64_t thread;
    const void *context; /* of contextvars, which tells the greenlets of a thread apart */
};

/* An emitter that is inside a callback. */
struct activity {
    struct emitter emitter;
    PyObject *waiting; /* a list of the events that its callbacks emitted, or NULL */
    Py_ssize_t echoes; /* how many came from the callbacks of such events; -1 before those run */
};

typedef struct {
    PyObject_HEAD
    int activity_count;
    int activity_capacity;
    struct activity *activities;
    PyObject *open_runs; /* a dict of run ids */
    PyObject *only_run;
    Py_ssize_t errors;
    bool raise_errors;
    bool has_scopes;
    struct route routes[MAX_KINDS];
} Dispatcher;

extern PyTypeObject *dispatcher_type;

static inline bool opens_or_ends_a_run(const struct shape *shape) {
    return shape->role == RUN_START || shape->role == RUN_END;
}

/* The run for an event that names none. Borrowed; NULL when there is none, or several. */
PyObject *implied_run(Dispatcher *self);

/* Notify every observer of a context. Returns None, or NULL with an exception. */
PyObject *dispatch(Dispatcher *self, PyObject *context);

/* Whether this thread is inside a callback, where events must wait their turn. */
bool is_dispatching(Dispatcher *self);

/* Defined in py_turn.c. */
PyObject *dispatcher_text_batch(Dispatcher *self, PyObject *args, PyObject *keywords);

#endif
