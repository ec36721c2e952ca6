/* ObservedEvent: a context with its number and time. */
#ifndef PYOBSERVER_PY_ENVELOPE_H
#define PYOBSERVER_PY_ENVELOPE_H

#include "py_module.h"

/* The numbers become Python ints only when they are asked for. */
struct stamp {
    long long seq;
    long long time_ns;
    long long missed;
    bool truncated;
};

typedef struct {
    PyObject_HEAD
    PyObject *event;
    PyObject *producer;
    struct stamp stamp;
} Envelope;

extern PyTypeObject *envelope_type;

/* Does the work of `new_envelope`, but leaves the stamp unset. */
Envelope *allocate_envelope(PyObject *event, PyObject *producer);

/* Steals `event` and `producer`, also when it fails. It is inline because passing the stamp on the
 * stack stalls the processor. */
static inline PyObject *new_envelope(PyObject *event, PyObject *producer, struct stamp stamp) {
    Envelope *self = allocate_envelope(event, producer);
    if (likely(self))
        self->stamp = stamp;
    return (PyObject *)self;
}

/* Defined in py_numbering.c. */
extern PyTypeObject *numbering_type;
PyObject *numbering_stamp(PyObject *numbering, PyObject *context);

#endif
