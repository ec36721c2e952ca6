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

/* A flow is a text that comes in pieces. One that is all zeros is at its start. */
struct flow {
    struct scan scan;
    PyObject *tail; /* the end of the text that may yet become part of a match, or NULL */
    size_t passed;  /* the place up to which it has been passed on, or replaced */
};

/* Returns the text that can be passed on now that `piece` has come. The flow is over after NULL,
 * and after `is_last`. */
PyObject *flow_feed(struct flow *flow, Matcher *matcher, PyObject *piece, bool is_last);

void flow_free(struct flow *flow);

#endif
