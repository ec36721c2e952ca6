/* One ring as one reader sees it. */
#ifndef PYOBSERVER_PY_SOURCE_H
#define PYOBSERVER_PY_SOURCE_H

#include "py_module.h"

typedef struct {
    PyObject_HEAD
    PyObject *mapping;
    PyObject *producer;
    struct ring_reader reader;
    unsigned long long position; /* records handed on, passed over or lost; trails `reader.next` */
    unsigned long long end;      /* read no further: known once the ring has ended */
    unsigned long long pending;  /* losses that wait for an event to ride on */
    bool damaged;
} Source;

#define SOURCE_OPEN UINT64_MAX

extern PyTypeObject *source_type;

/* Raised with the status of a segment, or with the Source whose records are damaged. */
extern PyObject *segment_error;

#endif
