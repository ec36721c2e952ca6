/* The core of ObserverHost: for each kind, the callbacks that want it. */
#ifndef PYOBSERVER_PY_DISPATCHER_H
#define PYOBSERVER_PY_DISPATCHER_H

#include "py_arguments.h"
#include "py_context.h"
#include "py_publisher.h"

struct route {
    PyObject *callbacks; /* a tuple that is replaced, never changed; NULL for none */
    Publisher *only_hub; /* borrowed from it, when that is all it holds */
    bool only_hubs;
    int events_until_fan_out; /* 0 if it is to have none */
    PyObject *fan_out;        /* from host/fan_out.py, or NULL */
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

/* What finalisers have emitted, until a safe moment. */
struct held {
    PyObject *items;     /* a list of events, and of functions to call after them */
    Py_ssize_t next;     /* the first of them that has not reached everyone */
    PyObject *callbacks; /* its route or its redacted plan, once its delivery has begun */
    Py_ssize_t called;   /* how many of those have been called with it */
    uint64_t generation; /* of the process that holds them */
    uint64_t thread;     /* the one that delivers them, or 0 */
    uint64_t shift;      /* goes up whenever that changes */
    uint64_t calls_begun;
};

typedef struct {
    PyObject_HEAD
    union {
        struct {
            int activity_count;
            int is_holding; /* whether `held` has items */
        };
        uint64_t is_busy; /* both in one load */
    };
    PyObject *entries; /* the registrations, which only Python reads */
    int activity_capacity;
    struct activity *activities;
    PyObject *open_runs; /* a dict of run ids */
    PyObject *only_run;
    Py_ssize_t errors;
    bool raise_errors;
    bool has_scopes;
    struct route routes[MAX_KINDS];
    struct held held;
    PyObject *stage; /* of py_redaction.h, or NULL */
} Dispatcher;

extern PyTypeObject *dispatcher_type;
extern PyTypeObject *host_class; /* ObserverHost */

static inline bool opens_or_ends_a_run(const struct shape *shape) {
    return shape->role == RUN_START || shape->role == RUN_END;
}

/* For the collector. Each takes the routes of all kinds. */
int visit_routes(struct route *routes, visitproc visit, void *arg);
void clear_routes(struct route *routes);

/* The run for an event that names none. Borrowed; NULL when there is none, or several. */
PyObject *implied_run(Dispatcher *self);

/* Notify every observer of a context. Returns None, or NULL with an exception.
 *
 * Kinds with an empty route, and deltas along one with `only_hubs`, may never get here. So a stage
 * that changes events stands in the routes, as that of py_redaction.h does. */
PyObject *dispatch(Dispatcher *self, PyObject *context);

/* Whether this thread is inside a callback, where events must wait their turn. */
bool is_dispatching(Dispatcher *self);

/* Whether a new event has others to wait for. */
static inline bool has_line(Dispatcher *self) {
    return self->is_holding || is_dispatching(self);
}

/* Defined in py_run.c. */
PyObject *dispatcher_run(Dispatcher *self, FASTCALL_PARAMETERS);

/* Defined in py_run_cancel.c. The token of the run if this call cancelled it, or else None. */
PyObject *dispatcher_claim_run(Dispatcher *self, PyObject *args);
PyObject *dispatcher_open_run(Dispatcher *self, PyObject *id);

/* Defined in py_delta.c. */
PyObject *dispatcher_text_batch(Dispatcher *self, FASTCALL_PARAMETERS);

#endif
