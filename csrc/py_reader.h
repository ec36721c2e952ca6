/* The core of Subscription: merges rings, filters their records and counts what was lost. */
#ifndef PYOBSERVER_PY_READER_H
#define PYOBSERVER_PY_READER_H

#include "channel.h"
#include "py_envelope.h"
#include "py_source.h"

/* Enough that the runs of a busy server seldom share a place. A power of two. */
#define CACHED_NAMES 2048

typedef struct {
    PyObject_HEAD
    PyObject *channel_mapping; /* NULL once closed */
    PyObject *sources;         /* a tuple */
    PyObject *notices;         /* a list of (producer, kind, payload, missed) that no ring holds */
    PyObject *notice;          /* the last one taken, which owns the texts of its item */
    PyObject *kinds;           /* a frozenset, or NULL for all */
    PyObject *run_id;          /* bytes, or NULL for all */
    PyObject *error;           /* raised by the next call, as the last had events to return */
    Source *current;           /* whose records the batch holds */
    bool wants_delta[2];
    bool tend_now;
    Py_ssize_t next_source;
    unsigned long long rings_seen;
    unsigned long long missed;
    unsigned long long carried; /* losses that ride on the next event of any producer */
    int64_t tended_ns;
    PyObject *long_names[3]; /* the run id, kind and producer, where the cache cannot hold them */
    PyObject *names[CACHED_NAMES];
    struct ring_batch batch;
} Reader;

/* An event not yet decoded. All of it is borrowed, until the reader moves on or Python runs. */
struct item {
    PyObject *producer;
    PyObject *run_id;
    PyObject *kind;
    int32_t turn;
    uint8_t form;
    struct stamp stamp;
    struct text payload;
};

/* 1 with the next item, 0 if there is none now, -1 with an exception. */
int reader_next_item(Reader *self, struct item *item);

/* Whether the next item comes without a look at the rings. */
static inline bool reader_has_batch(const Reader *self) {
    return self->batch.index < self->batch.count;
}

/* Count an item that could not be handed on, and turn bad text into a SegmentError. */
void reader_lose_item(Reader *self, const struct item *item);

/* Keep the exception for the next call. */
void reader_postpone_error(Reader *self);

static inline bool is_ascii(struct text padded) {
    uint64_t bits = 0, word;
    for (size_t at = 0; at < padded.length; at += 8) {
        memcpy(&word, padded.bytes + at, 8);
        bits |= word;
    }
    return !(bits & UINT64_C(0x8080808080808080));
}

/* Defined in py_decode.c and py_columns.c. */
PyObject *reader_explain(Reader *self);
PyObject *reader_take(Reader *self, PyObject *unused);
PyObject *reader_take_batch(Reader *self, PyObject *limit);
PyObject *reader_iternext(Reader *self);
PyObject *reader_take_columns(Reader *self, PyObject *limit);

#endif
