/* Redacts a str, whole or piece by piece. None of this runs Python, so nothing interrupts it. */
#ifndef PYOBSERVER_PY_MATCHER_H
#define PYOBSERVER_PY_MATCHER_H

#include "py_module.h"

#include "redaction/scan.h"

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* they own the arrays of the program, and the marker */
    PyObject *marker;
    struct automaton *automaton;
    size_t limit;
} Matcher;

extern PyTypeObject *matcher_type;

/* A text of which some pieces have come. All zero is its start. */
struct flow {
    struct scan scan;
    PyObject *tail; /* its end, as far as that may become part of a match; or NULL */
    size_t passed;  /* the place up to which it has been passed on, or replaced */
};

/* What can be passed on now that `piece` has come. After NULL or `is_last` the flow is over. */
PyObject *flow_feed(struct flow *flow, Matcher *matcher, PyObject *piece, bool is_last);

void flow_free(struct flow *flow);

#endif
