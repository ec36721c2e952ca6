/* A lock-free broadcast ring. Its one writer never waits, and does not know of the readers, of
 * which there may be any number. docs/ring.md has the layout and the protocol. */
#ifndef PYOBSERVER_RING_H
#define PYOBSERVER_RING_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "segment.h"

#define RING_MAX_CAPACITY (1 << 26)
#define RING_MIN_ARENA_BYTES 1024
#define RING_MAX_ARENA_BYTES (1 << 30)
#define RING_BATCH_RECORDS 1024
/* A batch of this size stays in the cache while it is decoded. */
#define RING_BATCH_WORDS 8192
/* A ring with a journal has this much more after its arena, for journal/saver.h. */
#define RING_LINK_BYTES 4096

/* Only the producer writes here. The slots follow the header, and the arena follows the slots. */
struct ring_header {
    struct segment_label label;
    shared_word capacity;
    shared_word arena_bytes;
    shared_word serial;     /* its number in its channel; 0 until it is announced there */
    shared_word link_bytes; /* RING_LINK_BYTES, or 0 without a journal */
    alignas(LINE_BYTES) shared_word head; /* records published */
    shared_word tail;                     /* the oldest record that is intact */
    shared_word closed;
    shared_word announced; /* the sum of `missed` over all records, even overwritten ones */
};
_Static_assert(offsetof(struct ring_header, head) == 128, "the layout is fixed");
_Static_assert(sizeof(struct ring_header) == 256, "the layout is fixed");

/* Each process keeps its own copy of the geometry, so that a damaged header cannot lead it to
 * access memory outside the segment. */
struct ring {
    struct ring_header *header;
    shared_word *slots;
    shared_word *arena;
    uint64_t capacity;
    uint64_t slot_mask;
    uint32_t arena_mask; /* in words */
    uint32_t max_record_bytes;
    bool has_link;
};

/* Positions count words of the arena and wrap at 2^32, which every arena size divides. */
struct ring_writer {
    struct ring ring;
    uint64_t head;
    uint64_t tail;
    uint32_t position;
    uint32_t tail_position; /* never ahead of the oldest record; refreshed only near a lap */
};

struct ring_reader {
    struct ring ring;
    uint64_t next;
    bool outrun; /* the last copy was overwritten while it was made */
};

/* Records copied out of a ring and known to be whole. They lie end to end in `words`. */
struct ring_batch {
    uint64_t lost; /* records overwritten before the first of these */
    uint32_t index;
    uint32_t count;
    size_t offset; /* of record `index` in `words` */
    uint32_t lengths[RING_BATCH_RECORDS];
    uint64_t *words;
    size_t word_capacity;
};

enum ring_read_status {
    RING_RECORDS,
    RING_EMPTY,
    RING_AGAIN, /* There are no records yet, but the next call may have some. */
    RING_DAMAGED,
    RING_NO_MEMORY,
    RING_FAILED, /* A journal's file could not be read. */
};

/* The size of a segment, or 0 if there can be no such ring. */
size_t ring_bytes(uint64_t capacity, uint64_t arena_bytes);

/* `memory` must be `ring_bytes` of zeros. */
void ring_create(struct ring_writer *writer, void *memory, uint64_t capacity, uint64_t arena_bytes);

/* Note in the header that a link follows the arena. Call it before the ring can be found. */
void ring_add_link(struct ring_writer *writer);
void ring_close(struct ring_writer *writer);

/* Give back the pages that a closed ring never wrote. */
void ring_release_unused(const struct ring_writer *writer);

enum segment_status ring_attach(struct ring *ring, void *memory, size_t size);

/* Copy the next records below `end` and move past them. `batch->lost` is set whatever the result.
 * After RING_AGAIN, call again at once. */
enum ring_read_status ring_read(struct ring_reader *reader, uint64_t end, struct ring_batch *batch);

/* A delta of up to this size is copied as two words, with no branch on its length. */
#define SHORT_DELTA_BYTES 16

/* Make room for that many words in all, and keep those that the batch has. SHORT_DELTA_BYTES more
 * can always be read after them. */
bool ring_batch_reserve(struct ring_batch *batch, size_t words);
void ring_batch_free(struct ring_batch *batch);

/* Returns how many words the writer has used from the record `index` on. That record must be
 * intact. */
uint32_t ring_words_since(const struct ring_writer *writer, uint64_t index);

static inline size_t ring_words(size_t bytes) {
    return (bytes + 7) / 8;
}

/* These loads are seq_cst because a reader makes them between `wake_arm` and `wake_wait`. */
static inline uint64_t ring_head(const struct ring *ring) {
    return atomic_load(&ring->header->head);
}

static inline bool ring_closed(const struct ring *ring) {
    return atomic_load(&ring->header->closed) != 0;
}

static inline uint64_t ring_tail(const struct ring *ring) {
    return atomic_load(&ring->header->tail);
}

/* Writing a record is `ring_begin`, then `ring_put_*` for exactly its length, then `ring_commit`.
 * The draft is a local of the caller so that the compiler can keep it in registers. */
struct ring_draft {
    shared_word *arena;
    uint32_t mask;
    uint32_t position;
};

void ring_evict_for(struct ring_writer *writer, uint32_t end);

static inline void prefetch_for_write(const void *address) {
#if defined(__x86_64__)
    /* The builtin gives a read prefetch unless the whole build targets newer processors. */
    __asm__("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Whether a record of that length would neither wrap around the arena nor need `ring_evict_for`. */
static inline bool ring_has_straight_room(const struct ring_writer *writer, uint32_t length) {
    uint32_t words = (uint32_t)ring_words(length), mask = writer->ring.arena_mask;
    return writer->position + words - writer->tail_position <= mask + 1 &&
           (writer->position & mask) + words <= mask + 1;
}

/* `length` must be at most `max_record_bytes`. */
static inline struct ring_draft ring_begin(struct ring_writer *writer, uint32_t length) {
    const struct ring *ring = &writer->ring;
    struct ring_draft draft = {ring->arena, ring->arena_mask, writer->position};
    uint64_t head = writer->head;
    uint32_t end = draft.position + (uint32_t)ring_words(length);

    writer->tail += head - writer->tail == ring->capacity;
    if (__builtin_expect(end - writer->tail_position > draft.mask + 1, 0))
        ring_evict_for(writer, end);
    writer->position = end;
    shared_word *slot = &ring->slots[head & ring->slot_mask];

    /* Readers have these cache lines too. Claiming them early keeps a later publish from
     * stalling. */
    prefetch_for_write((const void *)&ring->slots[(head + 32) & ring->slot_mask]);
    prefetch_for_write((const void *)&draft.arena[(end + 128) & draft.mask]);

    /* Pairs with the first load of `tail` in ring_read: `head` is then at least `tail`. */
    atomic_store_explicit(&ring->header->tail, writer->tail, memory_order_release);
    /* Pairs with the fence in ring_read: whoever copied a store below also sees that `tail`. */
    atomic_thread_fence(memory_order_release);
    atomic_store_explicit(slot, (uint64_t)length << 32 | draft.position, memory_order_relaxed);
    return draft;
}

/* Points a new draft straight at its record, so that the compiler drops the mask from each store.
 * `ring_has_straight_room` must have held. */
static inline struct ring_draft ring_without_mask(struct ring_draft draft) {
    return (struct ring_draft){draft.arena + (draft.position & draft.mask), UINT32_MAX, 0};
}

static inline void ring_put_word(struct ring_draft *draft, uint64_t word) {
    /* Relaxed is enough, since the fence in ring_begin and the store in ring_commit enclose it. */
    atomic_store_explicit(&draft->arena[draft->position++ & draft->mask], word,
                          memory_order_relaxed);
}

/* Pads with zeros to a whole word. */
static inline void ring_put_bytes(struct ring_draft *draft, const char *bytes, size_t length) {
    uint64_t word;
    for (; length >= 8; bytes += 8, length -= 8) {
        memcpy(&word, bytes, 8);
        ring_put_word(draft, word);
    }
    if (length) {
        word = 0;
        memcpy(&word, bytes, length);
        ring_put_word(draft, word);
    }
}

/* Pairs with the load of `head` in ring_read, and makes the record visible. `wake_readers` needs
 * seq_cst; a run of records may use release for all but the last. */
static inline void ring_commit(struct ring_writer *writer, memory_order order) {
    atomic_store_explicit(&writer->ring.header->head, ++writer->head, order);
}

#endif
