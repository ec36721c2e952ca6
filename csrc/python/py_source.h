/* One producer as one reader sees it: its ring, its files in a journal, or both. */
#ifndef PYOBSERVER_PY_SOURCE_H
#define PYOBSERVER_PY_SOURCE_H

#include "py_module.h"

#include "journal/reader.h"

typedef struct {
    PyObject_HEAD
    PyObject *mapping; /* of the ring, or NULL */
    PyObject *producer;
    struct ring_reader reader;
    struct journal_reader *files; /* or NULL */
    unsigned long long position;  /* records handed on, passed over or lost; trails `reader.next` */
    shared_word *shown;           /* where other processes see `position`, or `unshown` */
    unsigned long long end;       /* where to stop; known once the producer has ended */
    unsigned long long pending;   /* losses to report with its next event */
    uint64_t announced;           /* the part of the header's sum that we have counted */
    uint64_t announced_from;      /* the position at which we began that count */
    uint64_t dry_in;              /* the reader's round in which it last had nothing */
    bool is_dry;                  /* whether its last read found nothing */
    bool damaged;
    PyObject *shown_mapping;
    shared_word unshown;
    struct ring_batch batch; /* only for a reader that merges by time */
} Source;

#define SOURCE_OPEN UINT64_MAX

static inline uint64_t source_move_to(Source *self, uint64_t position) {
    /* Relaxed, since it is only for display. */
    atomic_store_explicit(self->shown, position, memory_order_relaxed);
    return self->position = position;
}

static inline bool source_has_records(const Source *self) {
    return self->batch.index < self->batch.count;
}

/* A record too short to have a time goes first, and is then found to be damaged. */
static inline int64_t next_time_ns(const struct ring_batch *batch) {
    return batch->lengths[batch->index] < 8 ? INT64_MIN : (int64_t)batch->words[batch->offset];
}

static inline bool source_is_spent(const Source *self) {
    if (self->end == SOURCE_OPEN)
        return self->mapping && ring_closed(&self->reader.ring);
    return self->position >= self->end;
}

/* Whether Python has something to log, repair or raise. */
static inline bool source_has_report(const Source *self) {
    const struct journal_reader *files = self->files;
    return files && (files->damage.offset || files->wants_index || files->error);
}

/* Returns the losses that were reported in records which this reader never got. They can be counted
 * only once it has caught up. */
static inline uint64_t overwritten_losses(const Source *self) {
    if (!self->mapping)
        return 0;
    uint64_t announced = atomic_load(&self->reader.ring.header->announced) & INT64_MAX;
    bool caught_up = self->position == ring_head(&self->reader.ring);
    return caught_up && announced > self->announced ? announced - self->announced : 0;
}

/* Works as ring_read does, from the ring or the files, whichever has the next records. */
enum ring_read_status source_read(Source *self, struct ring_batch *batch);
bool source_has_news(const Source *self);

extern PyTypeObject *source_type;

/* This exception carries the status of a segment, or the producer whose records are damaged. */
extern PyObject *segment_error;

#endif
