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
    uint64_t announced;          /* what the header's sum would be if no record were overwritten */
    uint64_t announced_from;     /* the position at which that count began */
    bool damaged;
} Source;

#define SOURCE_OPEN UINT64_MAX

/* Losses that were announced by records which this reader never got. Known once it has caught up.
 */
static inline uint64_t overwritten_losses(const Source *self) {
    uint64_t announced = atomic_load(&self->reader.ring.header->announced) & INT64_MAX;
    bool caught_up = self->position == ring_head(&self->reader.ring);
    return caught_up && announced > self->announced ? announced - self->announced : 0;
}

extern PyTypeObject *source_type;

/* Raised with the status of a segment, or with the Source whose records are damaged. */
extern PyObject *segment_error;

#endif
