/* The core of Subscription: merges rings, filters their records and counts what was lost. */
#ifndef PYOBSERVER_PY_READER_H
#define PYOBSERVER_PY_READER_H

#include "py_context.h"
#include "py_envelope.h"
#include "py_source.h"

#include "channel.h"

#define HASH_MULTIPLIER UINT64_C(0x9E3779B97F4A7C15)
#define HIGH_BITS UINT64_C(0x8080808080808080)
#define CACHED_NAMES 256

/* The table is large enough that the runs of a busy server seldom share a place. */
#define KNOWN_STREAM_BITS 12
#define KNOWN_RUN_ID_WORDS 5

/* Describes deltas of one form and run that have passed the filters before. More of them need no
 * parsing. */
struct known_stream {
    PyObject *run_id;
    uint32_t signature; /* the upper half of a record's summary */
    uint32_t header_bytes;
    uint64_t words[KNOWN_RUN_ID_WORDS];
};

typedef struct {
    PyObject_HEAD
    struct ring_batch *batch; /* points to `shared`, or to the batch of `current` */
    uint32_t stop;            /* the index in it at which another source has its turn */
    long long since_ns;
    PyObject *channel_mapping; /* NULL for a journal that is read by its path */
    PyObject *sources;         /* a tuple; NULL once closed */
    PyObject *notices;         /* a list of (producer, kind, payload, missed, time or 0) */
    PyObject *notice;          /* the last one taken, which owns the texts of its item */
    PyObject *kinds;           /* a frozenset, or NULL for all */
    PyObject *run_id;          /* bytes, or NULL for all */
    PyObject *error;           /* the next call raises it, since the last had events to return */
    Source *current;           /* whose records the batch holds */
    bool wants_delta[2];
    bool tend_now;
    bool polls; /* It never asks a producer to wake it. */
    bool skips_naps;
    bool wants_relatives; /* `run_id` may be the start or end of an id, and any run.start passes */
    bool merges;          /* sources are merged by time, and do not take turns */
    bool is_at_horizon;   /* Reading has reached `horizon_ns`. Python adds sources and clears it. */
    long long horizon_ns; /* no source that is yet to be added has an event before this */
    uint64_t round;       /* a source that had nothing is not asked again in the same round */
    Py_ssize_t next_source;
    unsigned long long rings_seen;
    unsigned long long missed;
    unsigned long long carried; /* losses to report with the next event of any producer */
    int64_t tended_ns;
    PyObject *long_names[3]; /* the run id, kind and producer, where the cache cannot hold them */
    PyObject *spare_columns[2]; /* the buffers of the last two results of py_columns.c, or NULL */
    PyObject *names[CACHED_NAMES];
    struct known_stream streams[1 << KNOWN_STREAM_BITS];
    struct ring_batch shared;
} Reader;

/* An event that is not yet decoded. All of it is borrowed, and valid until the reader moves on or
 * Python runs. */
struct item {
    PyObject *producer;
    PyObject *run_id;
    PyObject *kind;
    int32_t turn;
    uint8_t form;
    uint8_t flags;       /* for tokens_take */
    bool is_plain_delta; /* it is of a known stream, and so neither relayed nor cut */
    struct stamp stamp;
    struct text payload;
};

static inline bool reader_has_batch(const Reader *self) {
    return self->batch->index < self->stop;
}

/* Returns the place in the table for a record's stream, or NULL if it cannot have one. */
static inline struct known_stream *stream_place(Reader *self, const uint64_t *words,
                                                size_t length) {
    if (unlikely(length < 16))
        return NULL;
    size_t count = ring_words((uint16_t)(words[1] >> 32));
    if (unlikely(count > KNOWN_RUN_ID_WORDS || (2 + count) * 8 > length))
        return NULL;
    uint64_t hash = words[1] >> 32;
    for (size_t i = 0; i < count; i++)
        hash = (hash << 7 | hash >> 57) ^ words[2 + i];
    return &self->streams[hash * HASH_MULTIPLIER >> (64 - KNOWN_STREAM_BITS)];
}

static inline bool is_of_stream(const struct known_stream *stream, const uint64_t *words) {
    if (!stream || !stream->run_id || stream->signature != words[1] >> 32)
        return false;
    uint64_t difference = 0;
    for (size_t i = 2; i < stream->header_bytes / 8; i++)
        difference |= stream->words[i - 2] ^ words[i];
    return !difference && (int32_t)words[1] >= RECORD_NO_TURN;
}

static inline long long claim_losses(Reader *self, Source *source) {
    uint64_t missed = source->pending + self->carried;
    if (unlikely(missed))
        source->pending = self->carried = 0;
    return (long long)(missed & INT64_MAX);
}

static inline void count_loss(Reader *self, Source *source, uint64_t lost) {
    self->missed += lost;
    source->pending += lost;
}

/* Give up on a source whose records are damaged. It returns -1 with a SegmentError. */
int reader_fail_source(Reader *self, Source *source);

/* Choose the records to hand on next. Returns 1 if there may be more, 0 if not, and -1 with an
 * exception. Defined in py_merge.c. */
int reader_refill(Reader *self);

/* Works as reader_next_item does. If `item` is NULL it takes nothing, and 1 means that records or
 * notices are waiting. */
int reader_find_item(Reader *self, struct item *item);

/* Returns 1 with the next item, 0 if there is none now, and -1 with an exception. */
static inline __attribute__((always_inline)) int reader_next_item(Reader *self, struct item *item) {
    struct ring_batch *batch = self->batch;
    if (likely(reader_has_batch(self) && !self->error)) {
        const uint64_t *words = batch->words + batch->offset;
        uint32_t length = batch->lengths[batch->index];
        const struct known_stream *stream = stream_place(self, words, length);
        if (likely(is_of_stream(stream, words) && (int64_t)words[0] >= self->since_ns)) {
            Source *source = self->current;
            uint8_t form = (uint8_t)(stream->signature >> 16);
            batch->index++;
            batch->offset += ring_words(length);
            *item = (struct item){
                .producer = source->producer,
                .run_id = stream->run_id,
                .kind = delta_shapes[form]->kind,
                .turn = (int32_t)words[1],
                .form = form,
                .flags = (uint8_t)(stream->signature >> 24),
                .is_plain_delta = true,
                .stamp = {(long long)source_move_to(source, source->position + 1),
                          (long long)words[0], claim_losses(self, source), false},
                .payload = {(const char *)words + stream->header_bytes,
                            length - stream->header_bytes},
            };
            return 1;
        }
    }
    /* This fills a copy, so that the caller's item can stay in registers on the path above. */
    struct item found = {0};
    int status = reader_find_item(self, &found);
    *item = found;
    return status;
}

/* Separate the tokens of an item from its text. It raises ValueError if they are damaged. */
static inline int split_item(const struct item *item, struct tokens *tokens, struct text *text) {
    *text = item->payload;
    if (likely(tokens_take(item->flags, text, tokens)))
        return 0;
    PyErr_SetString(PyExc_ValueError, "a delta ends inside its tokens");
    return -1;
}

/* Count an item that could not be handed on, and turn bad text into a SegmentError. */
void reader_lose_item(Reader *self, PyObject *producer, long long its_missed);

/* Keep the exception for the next call. */
void reader_postpone_error(Reader *self);

/* Its loads are seq_cst, because it is the last look between wake_arm and wake_wait. */
bool reader_has_news(Reader *self);

/* Defined in py_sleep.c. They are `_pause` and `_doze` of events/reader.py. */
PyObject *reader_sleep(Reader *self, PyObject *timeout);
PyObject *reader_doze(Reader *self, PyObject *timeout);

/* These return the ObservedEvent of an item, or of a record that was kept. `decoder` has the method
 * `_decode`, for payloads that are JSON. They raise ValueError for damaged data. */
PyObject *decode_item(PyObject *decoder, const struct item *item);
PyObject *decode_record(PyObject *decoder, const uint64_t *words, size_t length, PyObject *producer,
                        long long seq, long long missed);

/* Appends the result of one of those two, which it steals. A damaged event is left out. */
int append_unless_damaged(PyObject *events, PyObject *seen);

extern PyTypeObject *reader_type;

/* Defined in py_decode.c and py_columns.c. */
PyObject *reader_explain(Reader *self);
PyObject *reader_take(Reader *self, PyObject *unused);
PyObject *reader_take_batch(Reader *self, PyObject *limit);
PyObject *reader_iternext(Reader *self);
PyObject *reader_take_columns(Reader *self, PyObject *limit);

#endif
