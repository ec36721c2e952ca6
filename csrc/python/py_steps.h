/* Runs a sink's steps one at a time, and finishes each one whatever interrupts it.
 *
 * A step is a Python function. It stays in line until it has returned, so one that an exception
 * cuts short is called again. A step uses `conclude` for what must happen exactly once. */
#ifndef PYOBSERVER_PY_STEPS_H
#define PYOBSERVER_PY_STEPS_H

#include "py_lock.h"
#include "py_outbox.h"

typedef struct {
    PyObject_HEAD
    Outbox *outbox;
    PyObject *line;      /* a list of tuples, each a step and its arguments */
    PyObject *books;     /* the sink's counts, as one immutable value */
    PyObject *notes;     /* a list of what is to be logged once the lock is free */
    PyObject *log_notes; /* the function that logs them */
    struct lock lock;
    bool is_own_step; /* the first in line is the holder's own, and under way */
    /* These are about the first in line. */
    bool is_concluded;
    PyObject *interruption; /* the type of the exception that cut it short, or NULL */
    PyObject *stamped;      /* the envelope that it was given, or NULL */
} Steps;

extern PyTypeObject *steps_type;

/* Whether an event would overtake earlier ones if it were not put in line. */
static inline bool steps_are_behind(const Steps *self) {
    return PyList_GET_SIZE(self->line) > self->is_own_step;
}

/* Take the lock. Returns false inside a step, and if a signal handler raised during the wait. Here
 * and below, `*raised` is as for `keep_exception`. */
bool steps_enter(Steps *self, PyObject **raised);

/* Put a step in line. If `has_entered`, also run it and return its result. It steals `step`, which
 * may be NULL after an error. */
PyObject *steps_do(Steps *self, PyObject *step, bool has_entered, PyObject **raised);

/* If `has_entered`, run the steps still in line and release the lock. Returns `result`, or raises
 * `raised`. */
PyObject *steps_leave(Steps *self, bool has_entered, PyObject *result, PyObject *raised);

#endif
