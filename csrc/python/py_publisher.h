/* The writing end of a hub. The host calls it C to C. */
#ifndef PYOBSERVER_PY_PUBLISHER_H
#define PYOBSERVER_PY_PUBLISHER_H

#include "py_context.h"
#include "py_envelope.h"
#include "py_saver.h"

#include "clock.h"
#include "wake.h"

typedef struct {
    PyObject_HEAD
    /* The fork generation that owns the ring; 0 without one. One comparison covers both. */
    uint64_t generation;
    struct ring_writer writer;
    size_t max_payload_bytes; /* leaves room in a record for any delta_header */
    /* A delta up to this size needs no look at the journal while `head` is below the checkpoint. */
    size_t quick_payload_bytes;
    shared_word *checkpoint;
    _Atomic uint32_t *wake;
    bool awaits_first_event; /* Until Python clears it, an event goes through `_wait_for_room`. */
    Saver *saver;            /* NULL without a journal */
    unsigned long long failures_seen; /* those of the journal that have been logged */
    PyObject *ring_mapping;
    PyObject *channel_mapping;
    PyObject *runs_mapping; /* of a struct open_runs, or NULL */
    PyObject *dumps;        /* orjson's, for data that it writes exactly */
    uint64_t counted_in;    /* the fork generation that the next three belong to */
    long long dropped;
    long long missed_upstream; /* told by `on_missed`, and due again in the next envelope */
    long long unannounced;     /* losses that readers have yet to be told of */
} Publisher;

PyObject *publisher_call(PyObject *self, PyObject *args, PyObject *keywords);

static inline bool is_publisher(PyObject *object) {
    return Py_TYPE(object)->tp_call == publisher_call;
}

/* Publish any context, or count it as dropped. `origin` is its envelope if it was numbered
 * elsewhere. Returns None; NULL only for the likes of KeyboardInterrupt, or if a signal handler
 * raised during the wait for the journal. */
PyObject *publish_context(Publisher *self, PyObject *context, const Envelope *origin);

/* What all deltas of a turn have in common, ready to be copied into a record. */
#define DELTA_RUN_ID_WORDS 8
struct delta_header {
    uint64_t summary;
    uint32_t bytes;
    uint32_t unfit; /* 0, or too many bytes for any ring if the run id does not fit here */
    uint64_t run_id[DELTA_RUN_ID_WORDS];
};

void delta_header_init(struct delta_header *header, PyObject *run_id, int32_t turn);

static inline struct text ascii_text(PyObject *compact_ascii) {
    return (struct text){(const char *)((PyASCIIObject *)compact_ascii + 1),
                         (size_t)PyUnicode_GET_LENGTH(compact_ascii)};
}

/* Longer strings would keep a second copy of themselves for nothing. */
#define QUICK_UTF8_CHARS 1024

/* False, with no exception, for a string that needs encode_text. */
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

/* The size of its payload, which the functions below take. */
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

/* Relaxed: we stored every checkpoint but 0 ourselves, and seeing a 0 late loses nothing. */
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

/* Writes what record_write would. `takes_delta` must hold. */
static inline __attribute__((always_inline)) void
append_delta(Publisher *self, const struct delta_header *header, enum role role,
             const struct delta *delta, int64_t time_ns, memory_order order) {
    struct text text = delta->text;
    struct tokens tokens = delta->tokens;
    size_t header_bytes = header->bytes;
    bool follows_its_object = PyUnicode_IS_COMPACT_ASCII(delta->string);
    struct ring_draft draft =
        ring_begin(&self->writer, (uint32_t)(header_bytes + delta_bytes(delta)));
    ring_put_word(&draft, (uint64_t)time_ns);
    ring_put_word(&draft,
                  header->summary | record_summary(0, 0, (uint8_t)role, tokens_flags(tokens)));
    for (size_t i = 0; i < header_bytes / 8 - 2; i++)
        ring_put_word(&draft, header->run_id[i]);
    for (size_t i = 0; i < tokens.count; i++)
        ring_put_word(&draft, tokens.words[i]);
    if (likely(follows_its_object && text.length)) {
        /* The last word is read backwards from the end, into the object's own header if need be.
         * That spares a copy whose length no branch predictor can guess. */
        size_t whole = (text.length - 1) / 8 * 8;
        uint64_t last;
        ring_put_bytes(&draft, text.bytes, whole);
        memcpy(&last, text.bytes + text.length - 8, 8);
        ring_put_word(&draft, last >> (8 - (text.length - whole)) * 8);
    } else {
        ring_put_bytes(&draft, text.bytes, text.length);
    }
    if (order == memory_order_seq_cst)
        ring_commit(&self->writer, memory_order_seq_cst);
    else
        ring_commit(&self->writer, memory_order_release);
}

#endif
