/* The writing end of a hub. The host calls it directly from C. */
#ifndef PYOBSERVER_PY_PUBLISHER_H
#define PYOBSERVER_PY_PUBLISHER_H

#include "py_context.h"
#include "py_envelope.h"
#include "py_saver.h"

#include "clock.h"
#include "wake.h"

typedef struct {
    PyObject_HEAD
    /* The fork generation that owns the ring, or 0 without a ring. So one comparison shows both
     * that there is a ring and that it is ours. */
    uint64_t generation;
    struct ring_writer writer;
    size_t max_payload_bytes; /* leaves room in a record for any delta_header */
    /* A delta up to this size needs no look at the journal while `head` is below the checkpoint. */
    size_t quick_payload_bytes;
    shared_word *checkpoint;
    _Atomic uint32_t *wake;
    /* Until Python clears this, each event goes through `_wait_for_room`. */
    bool awaits_first_event;
    Saver *saver;                     /* NULL without a journal */
    unsigned long long failures_seen; /* how many failures of the journal were logged */
    PyObject *ring_mapping;
    PyObject *channel_mapping;
    PyObject *runs_mapping; /* of a struct open_runs, or NULL */
    PyObject *dumps;        /* orjson.dumps, for data that it writes exactly */
    uint64_t counted_in;    /* The next three counters start again when this fork count changes. */
    long long dropped;
    long long missed_upstream; /* losses from `on_missed`, which the next envelope repeats */
    long long unannounced;     /* losses that readers have yet to be told of */
} Publisher;

PyObject *publisher_call(PyObject *self, PyObject *args, PyObject *keywords);

static inline bool is_publisher(PyObject *object) {
    return Py_TYPE(object)->tp_call == publisher_call;
}

/* Publish any context, or count it as dropped. `origin` is its envelope if it was numbered
 * elsewhere. Returns None. It returns NULL only for an exception like KeyboardInterrupt, or if a
 * signal handler raised during the wait for the journal. */
PyObject *publish_context(Publisher *self, PyObject *context, const Envelope *origin);

/* What all deltas of a turn have in common, ready to be copied into a record. */
#define DELTA_RUN_ID_WORDS 8
struct delta_header {
    uint64_t summary;
    uint32_t bytes;
    /* This is 0 if the run id fits here. Otherwise it is larger than any record, which makes the
     * checks of a delta's size fail. */
    uint32_t unfit;
    uint64_t run_id[DELTA_RUN_ID_WORDS];
};

void delta_header_init(struct delta_header *header, PyObject *run_id, int32_t turn);

static inline struct text ascii_text(PyObject *compact_ascii) {
    return (struct text){(const char *)((PyASCIIObject *)compact_ascii + 1),
                         (size_t)PyUnicode_GET_LENGTH(compact_ascii)};
}

/* Python caches a string's UTF-8 inside it. For a longer string than this, that wastes memory. */
#define QUICK_UTF8_CHARS 1024

/* Returns false, with no exception, for a string that needs encode_text. */
bool cached_utf8(PyObject *string, struct text *text);

static inline bool quick_utf8(PyObject *string, struct text *text) {
    if (unlikely(!PyUnicode_IS_COMPACT_ASCII(string)))
        return cached_utf8(string, text);
    *text = ascii_text(string);
    return true;
}

/* Whether that much may be written now, with no wait for the journal and nothing to log. */
bool publisher_has_room(Publisher *self, uint64_t records, uint64_t words);

/* What a record is made from. `text` is the UTF-8 of `string`. */
struct delta {
    PyObject *string;
    struct text text;
    struct tokens tokens;
};

/* Returns the size of the delta's payload. The functions below take it as `bytes`. */
static inline size_t delta_bytes(const struct delta *delta) {
    return delta->tokens.count * 8 + delta->text.length;
}

static inline size_t delta_words(const struct delta_header *header, size_t bytes) {
    return ring_words(header->bytes + bytes);
}

static inline bool fits_delta(const Publisher *self, const struct delta_header *header,
                              size_t bytes) {
    return self->generation == fork_generation && header->unfit + bytes <= self->max_payload_bytes;
}

/* Relaxed is enough. The producer itself stored every checkpoint but 0, and seeing a 0 late loses
 * nothing. */
static inline bool takes_delta_quickly(const Publisher *self, const struct delta_header *header,
                                       size_t bytes) {
    return self->generation == fork_generation &&
           header->unfit + bytes <= self->quick_payload_bytes &&
           self->writer.head < atomic_load_explicit(self->checkpoint, memory_order_relaxed);
}

static inline bool takes_delta(Publisher *self, const struct delta_header *header, size_t bytes) {
    return likely(takes_delta_quickly(self, header, bytes)) ||
           (fits_delta(self, header, bytes) &&
            publisher_has_room(self, 1, delta_words(header, bytes)));
}

/* Writes all of a delta's record but its text. */
static inline __attribute__((always_inline)) void
put_delta_start(struct ring_draft *draft, const struct delta_header *header, enum role role,
                struct tokens tokens, int64_t time_ns) {
    size_t id_words = header->bytes / 8 - 2;
    ring_put_word(draft, (uint64_t)time_ns);
    ring_put_word(draft,
                  header->summary | record_summary(0, 0, (uint8_t)role, tokens_flags(tokens)));
#pragma GCC unroll 8
    for (size_t i = 0; i < DELTA_RUN_ID_WORDS; i++) {
        if (i == id_words)
            break;
        ring_put_word(draft, header->run_id[i]);
    }
    for (size_t i = 0; i < tokens.count; i++)
        ring_put_word(draft, tokens.words[i]);
}

/* Writes 1 to 16 bytes of a compact ASCII string with no branch on their length, which the
 * processor could not predict. Each load ends inside the text, and may begin in the header of the
 * string object. For a text of one word, the second store replaces the first. */
static inline void put_short_ascii(struct ring_draft *draft, struct text text) {
    uint64_t first, last;
    memcpy(&first, text.bytes + Py_MIN(text.length, 8) - 8, 8);
    memcpy(&last, text.bytes + text.length - 8, 8);
    ring_put_word(draft, first);
    draft->position -= text.length <= 8;
    ring_put_word(draft, last >> (-text.length % 8 * 8));
}

static inline bool is_short_ascii(const struct delta *delta) {
    return PyUnicode_IS_COMPACT_ASCII(delta->string) && delta->text.length - 1 < SHORT_DELTA_BYTES;
}

static inline uint32_t delta_record_bytes(const struct delta_header *header,
                                          const struct delta *delta) {
    return (uint32_t)(header->bytes + delta_bytes(delta));
}

/* Writes the record that `record_write` would. `takes_delta` must hold. */
static inline __attribute__((always_inline)) void
append_delta(Publisher *self, const struct delta_header *header, enum role role,
             const struct delta *delta, int64_t time_ns, memory_order order) {
    bool is_short = is_short_ascii(delta);
    struct ring_draft draft = ring_begin(&self->writer, delta_record_bytes(header, delta));
    put_delta_start(&draft, header, role, delta->tokens, time_ns);
    if (likely(is_short))
        put_short_ascii(&draft, delta->text);
    else
        ring_put_bytes(&draft, delta->text.bytes, delta->text.length);
    if (order == memory_order_seq_cst)
        ring_commit(&self->writer, memory_order_seq_cst);
    else
        ring_commit(&self->writer, memory_order_release);
}

/* Does the same for the commonest case, or returns false and writes nothing. It calls no function,
 * which makes a token a few percent cheaper. */
static inline __attribute__((always_inline)) bool
append_short_delta(Publisher *self, const struct delta_header *header, enum role role,
                   const struct delta *delta, int64_t time_ns) {
    uint32_t length = delta_record_bytes(header, delta);
    if (unlikely(!is_short_ascii(delta) || !ring_has_straight_room(&self->writer, length)))
        return false;
    struct ring_draft draft = ring_without_mask(ring_begin(&self->writer, length));
    put_delta_start(&draft, header, role, delta->tokens, time_ns);
    put_short_ascii(&draft, delta->text);
    ring_commit(&self->writer, memory_order_seq_cst);
    return true;
}

#endif
