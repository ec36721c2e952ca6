/* The core of ObserverHost: for each kind, the callbacks that want it. */
#ifndef PYOBSERVER_PY_DISPATCHER_H
#define PYOBSERVER_PY_DISPATCHER_H

#include "py_arguments.h"
#include "py_context.h"
#include "py_publisher.h"

struct route {
    PyObject *callbacks; /* a tuple that is replaced, never changed; NULL for none */
    Publisher *only_hub; /* borrowed from `callbacks`, if that holds just one hub */
    bool only_hubs;
    int events_until_fan_out; /* 0 if the route will get no fan-out */
    PyObject *fan_out;        /* from host/fan_out.py, or NULL */
};

/* Identifies who is emitting. It uses the thread state's id, because after a fork a new thread may
 * get the address of one that was left behind. */
struct emitter {
    uint64_t thread;
    const void *context; /* the contextvars context, which tells a thread's greenlets apart */
};

/* An emitter that is inside a callback. */
struct activity {
    struct emitter emitter;
    PyObject *waiting; /* a list of the events that its callbacks emitted, or NULL */
    /* How many events were emitted in answer to waiting ones. It is -1 until those are
     * delivered. */
    Py_ssize_t echoes;
};

/* The events that finalisers have emitted, which wait until it is safe to call observers. */
struct held {
    PyObject *items;     /* a list of events, and of functions to call after them */
    Py_ssize_t next;     /* the first item that has not reached every observer */
    PyObject *callbacks; /* its route or its redacted plan, once its delivery has begun */
    Py_ssize_t called;   /* how many of those have been called with it */
    uint64_t generation; /* of the process that holds them */
    uint64_t thread;     /* the one that delivers them, or 0 */
    uint64_t shift;      /* goes up whenever the delivering thread changes */
    uint64_t calls_begun;
};

typedef struct {
    PyObject_HEAD
    union {
        struct {
            int activity_count;
            int is_holding; /* whether `held` has items */
        };
        uint64_t is_busy; /* lets one load test both fields */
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

/* These are for the garbage collector. Each takes the routes of all kinds. */
int visit_routes(struct route *routes, visitproc visit, void *arg);
void clear_routes(struct route *routes);

/* Returns the run for an event that names none, as a borrowed id. Returns NULL if there is no such
 * run, or several. */
PyObject *implied_run(Dispatcher *self);

/* Notify every observer of a context. Returns None, or NULL with an exception.
 *
 * Not every event gets here: kinds with an empty route and deltas for `only_hubs` may bypass it. So
 * a stage that changes events must be a callback in the routes, as that of py_redaction.h is. */
PyObject *dispatch(Dispatcher *self, PyObject *context);

/* Whether this thread is inside a callback, where events must wait their turn. */
bool is_dispatching(Dispatcher *self);

/* Whether earlier events are waiting, so that a new one must queue behind them. */
static inline bool has_line(Dispatcher *self) {
    return self->is_holding || is_dispatching(self);
}

/* Defined in py_run.c. */
PyObject *dispatcher_run(Dispatcher *self, FASTCALL_PARAMETERS);

/* Defined in py_run_cancel.c. The first returns the run's token if this call cancelled the run, and
 * otherwise None. */
PyObject *dispatcher_claim_run(Dispatcher *self, PyObject *args);
PyObject *dispatcher_open_run(Dispatcher *self, PyObject *id);

/* Defined in py_delta.c. */
PyObject *dispatcher_text_batch(Dispatcher *self, FASTCALL_PARAMETERS);

#endif
