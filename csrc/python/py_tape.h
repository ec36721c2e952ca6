/* A tape holds one run's events in order, each as an ObservedEvent or still undecoded. */
#ifndef PYOBSERVER_PY_TAPE_H
#define PYOBSERVER_PY_TAPE_H

#include "py_reader.h"

/* This is enough for a token's text with its id and log probability. */
#define INLINE_WORDS 3
/* Blocks are small, so that a short run wastes little, and no event is ever moved. */
#define BLOCK_ENTRIES 16

enum entry_state {
    ENTRY_DELTA,   /* all of it is in the entry */
    ENTRY_RECORD,  /* its object is the bytes of a record */
    ENTRY_DECODED, /* its object is the ObservedEvent */
};

/* An entry owns no object, so neither the collector nor freeing a tape has to visit it. */
struct entry {
    long long seq;
    long long time_ns;
    int32_t turn;
    uint8_t state;
    uint8_t form;
    uint8_t flags;
    uint8_t length; /* of a delta's payload, or of the padding after a record */
    union {
        uint64_t words[INLINE_WORDS];
        struct {
            Py_ssize_t number; /* among all the objects that the tape has had */
            Py_ssize_t bytes;
            long long missed;
        } object;
    };
};

/* The fields that sorting a delta touches come first, so they share cache lines. */
typedef struct {
    PyObject_HEAD
    struct entry *next; /* the room in the last block, up to `limit` */
    struct entry *limit;
    PyObject *producer; /* of all its undecoded events; NULL until a sorter expects some */
    Py_ssize_t count;
    long long last_seq;
    unsigned long long added_at; /* `tape_additions` just after this tape last grew */
    long long owed;              /* losses that its next undecoded event has to tell of */
    size_t id_length;
    uint64_t id_words[KNOWN_RUN_ID_WORDS]; /* the start of `id` */
    PyObject *id;                          /* the run's id as UTF-8, in whole words */
    PyObject *run_id;
    uint64_t hash;
    long long told;    /* losses that undecoded events reported; Python reads and resets it */
    PyObject *objects; /* a list */
    Py_ssize_t first_object;
    Py_ssize_t object_bytes;
    Py_ssize_t first; /* the oldest entry's index in the first block */
    Py_ssize_t block_count;
    Py_ssize_t block_capacity;
    struct entry **blocks;
} Tape;

extern PyTypeObject *tape_type;
extern unsigned long long tape_additions;

/* `words` are the id's, padded with zeros. */
static inline uint64_t hash_run_id(const uint64_t *words, size_t length) {
    uint64_t hash = length;
    for (size_t i = 0; i < ring_words(length); i++) {
        hash = (hash ^ words[i]) * HASH_MULTIPLIER;
        hash ^= hash >> 32;
    }
    return hash;
}

/* These run no Python, and return -1 with a MemoryError. The second returns the bytes added. */
int tape_add_block(Tape *self);
Py_ssize_t tape_add_bytes(Tape *self, const uint64_t *words, size_t length, long long seq);

static inline void tape_commit(Tape *self) {
    self->next++;
    self->count++;
    self->added_at = ++tape_additions;
}

/* Copy a record that has no `missed` of its own. It returns as tape_add_bytes does. */
static inline Py_ssize_t tape_add_record(Tape *self, const struct record *record,
                                         const uint64_t *words, size_t length, long long seq) {
    /* Whole words are copied, since decoding relies on the zeros that pad a payload. */
    size_t count = ring_words(record->payload.length);
    if (unlikely(count > INLINE_WORDS || record->form == RECORD_JSON || self->owed))
        return tape_add_bytes(self, words, length, seq);
    if (unlikely(self->next == self->limit) && tape_add_block(self) < 0)
        return -1;
    struct entry *entry = self->next;
    entry->seq = self->last_seq = seq;
    entry->time_ns = record->time_ns;
    entry->turn = record->turn;
    entry->state = ENTRY_DELTA;
    entry->form = record->form;
    entry->flags = record->flags;
    entry->length = (uint8_t)record->payload.length;
    for (size_t i = 0; i < INLINE_WORDS; i++)
        if (i < count)
            memcpy(&entry->words[i], record->payload.bytes + 8 * i, 8);
    tape_commit(self);
    return sizeof *entry;
}

#endif
