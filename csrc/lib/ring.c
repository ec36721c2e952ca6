/* The parts of the ring that are off the writer's hot path: set-up, eviction and reading. */
#include "ring.h"

#include <stdlib.h>

#include "platform.h"

#define RING_MAGIC UINT64_C(0x00676e69726f7970) /* "pyoring" */

static uint64_t slot_count(uint64_t capacity) {
    uint64_t count = LINE_BYTES / sizeof(shared_word);
    while (count < capacity)
        count *= 2;
    return count;
}

size_t ring_bytes(uint64_t capacity, uint64_t arena_bytes) {
    if (capacity < 1 || capacity > RING_MAX_CAPACITY || arena_bytes < RING_MIN_ARENA_BYTES ||
        arena_bytes > RING_MAX_ARENA_BYTES || (arena_bytes & (arena_bytes - 1)))
        return 0;
    return sizeof(struct ring_header) + slot_count(capacity) * sizeof(shared_word) + arena_bytes;
}

static struct ring geometry(void *memory, uint64_t capacity, uint64_t arena_bytes) {
    struct ring_header *header = memory;
    shared_word *slots = (shared_word *)(header + 1);
    uint64_t count = slot_count(capacity);
    return (struct ring){
        .header = header,
        .slots = slots,
        .arena = slots + count,
        .capacity = capacity,
        .slot_mask = count - 1,
        .arena_mask = (uint32_t)(arena_bytes / 8 - 1),
        .max_record_bytes = (uint32_t)(arena_bytes / 2),
    };
}

void ring_create(struct ring_writer *writer, void *memory, uint64_t capacity,
                 uint64_t arena_bytes) {
    *writer = (struct ring_writer){.ring = geometry(memory, capacity, arena_bytes)};
    struct ring_header *header = memory;
    atomic_store(&header->capacity, capacity);
    atomic_store(&header->arena_bytes, arena_bytes);
    segment_label(&header->label, RING_MAGIC, RING_LAYOUT);
}

void ring_add_link(struct ring_writer *writer) {
    writer->ring.has_link = true;
    atomic_store(&writer->ring.header->link_bytes, RING_LINK_BYTES);
}

void ring_close(struct ring_writer *writer) {
    /* Pairs with ring_closed: a reader that sees it also sees the final `head`. */
    atomic_store(&writer->ring.header->closed, 1);
}

void ring_release_unused(const struct ring_writer *writer) {
    const struct ring *ring = &writer->ring;
    /* Once a record has been evicted, `position` may have wrapped. */
    if (writer->tail > 0)
        return;
    platform_release_pages((void *)(ring->slots + writer->head), (void *)ring->arena);
    platform_release_pages((void *)(ring->arena + writer->position),
                           (void *)(ring->arena + ring->arena_mask + 1));
}

enum segment_status ring_attach(struct ring *ring, void *memory, size_t size) {
    enum segment_status status = segment_check(memory, size, RING_MAGIC, RING_LAYOUT);
    if (status != SEGMENT_OK)
        return status;
    if (size < sizeof(struct ring_header))
        return SEGMENT_DAMAGED;
    struct ring_header *header = memory;
    uint64_t capacity = atomic_load(&header->capacity);
    uint64_t arena_bytes = atomic_load(&header->arena_bytes);
    bool has_link = atomic_load(&header->link_bytes);
    size_t bytes = ring_bytes(capacity, arena_bytes);
    if (!bytes || bytes + (has_link ? RING_LINK_BYTES : 0) != size)
        return SEGMENT_DAMAGED;
    *ring = geometry(memory, capacity, arena_bytes);
    ring->has_link = has_link;
    return SEGMENT_OK;
}

static uint64_t load_slot(const struct ring *ring, uint64_t index) {
    /* Relaxed is enough: the writer reads its own stores, and a reader checks `tail` afterwards. */
    return atomic_load_explicit(&ring->slots[index & ring->slot_mask], memory_order_relaxed);
}

uint32_t ring_words_since(const struct ring_writer *writer, uint64_t index) {
    return index < writer->head ? writer->position - (uint32_t)load_slot(&writer->ring, index) : 0;
}

void ring_evict_for(struct ring_writer *writer, uint32_t end) {
    for (; writer->tail < writer->head; writer->tail++) {
        writer->tail_position = (uint32_t)load_slot(&writer->ring, writer->tail);
        if (end - writer->tail_position <= writer->ring.arena_mask + 1)
            return;
    }
    writer->tail_position = writer->position;
}

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* The records that a batch will hold, as their slots describe them. */
struct span {
    uint32_t position;
    size_t words;
    uint32_t count;
    bool torn; /* the slot after them made no sense */
};

static struct span copy_slots(struct ring ring, uint64_t first, uint64_t available,
                              uint32_t *lengths) {
    struct span span = {.position = (uint32_t)load_slot(&ring, first)};
    uint64_t wanted = smaller(available, RING_BATCH_RECORDS);
    /* No batch of good records is larger than the arena. */
    uint64_t max_words = smaller(RING_BATCH_WORDS, ring.arena_mask + 1);
    while (span.count < wanted) {
        uint64_t slot = load_slot(&ring, first + span.count);
        uint32_t length = (uint32_t)(slot >> 32);
        if ((uint32_t)slot != (uint32_t)(span.position + span.words) ||
            length > ring.max_record_bytes) {
            span.torn = true;
            break;
        }
        if (span.words + ring_words(length) > max_words && span.count > 0)
            break;
        /* The record is in another core's cache. Fetching it now overlaps that wait with this loop.
         */
        __builtin_prefetch((const void *)&ring.arena[slot & ring.arena_mask]);
        lengths[span.count++] = length;
        span.words += ring_words(length);
    }
    return span;
}

/* The processor's block copy is slow to start, and pays from about this many words on. */
#define BLOCK_COPY_WORDS 256

/* The writer may be storing here, which makes memcpy undefined behaviour. Relaxed loads are
 * allowed, and so is an instruction that the compiler cannot see into. On x86-64, its loads are
 * not reordered with the later load of `tail`. */
static void copy_shared(uint64_t *to, shared_word *from, size_t count) {
#if defined(__x86_64__) && !defined(PYOBSERVER_POSIX)
    if (count >= BLOCK_COPY_WORDS) {
        __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
        return;
    }
#endif
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++)
        to[i] = atomic_load_explicit(&from[i], memory_order_relaxed);
}

static bool copy_words(const struct ring *ring, struct span span, struct ring_batch *batch) {
    if (!ring_batch_reserve(batch, span.words))
        return false;
    size_t start = span.position & ring->arena_mask;
    size_t before_end = smaller(span.words, ring->arena_mask + 1 - start);
    copy_shared(batch->words, ring->arena + start, before_end);
    copy_shared(batch->words + before_end, ring->arena, span.words - before_end);
    return true;
}

static void skip_to(struct ring_reader *reader, uint64_t index, struct ring_batch *batch) {
    if (reader->next < index) {
        batch->lost += index - reader->next;
        reader->next = index;
    }
}

enum ring_read_status ring_read(struct ring_reader *reader, uint64_t end,
                                struct ring_batch *batch) {
    const struct ring *ring = &reader->ring;
    batch->lost = batch->offset = batch->index = batch->count = 0;

    /* These pair with the stores in ring_begin and ring_commit. */
    uint64_t tail = atomic_load_explicit(&ring->header->tail, memory_order_acquire);
    uint64_t head = atomic_load_explicit(&ring->header->head, memory_order_acquire);
    if (tail > head || reader->next > head || head > INT64_MAX)
        return RING_DAMAGED;
    end = smaller(end, head);
    /* A fast writer can overwrite every copy that is made at the very tail. So a reader that was
     * outrun gives up an eighth of the ring to get ahead. */
    skip_to(reader, smaller(reader->outrun ? tail + (head - tail) / 8 : tail, end), batch);
    reader->outrun = false;
    if (reader->next >= end)
        return RING_EMPTY;

    uint64_t first = reader->next;
    struct span span = copy_slots(*ring, first, end - first, batch->lengths);
    if (!copy_words(ring, span, batch))
        return RING_NO_MEMORY;

    /* Pairs with the fence in ring_begin: if a copy saw an overwriting store, this load sees the
     * `tail` that announced it. */
    atomic_thread_fence(memory_order_acquire);
    uint64_t new_tail = atomic_load_explicit(&ring->header->tail, memory_order_relaxed);
    if (new_tail < tail || (span.torn && new_tail <= first))
        return RING_DAMAGED;
    if (new_tail >= first + span.count) {
        reader->outrun = true;
        return RING_AGAIN;
    }
    skip_to(reader, new_tail, batch);
    for (; first + batch->index < reader->next; batch->index++)
        batch->offset += ring_words(batch->lengths[batch->index]);
    batch->count = span.count;
    reader->next = first + span.count;
    return RING_RECORDS;
}

bool ring_batch_reserve(struct ring_batch *batch, size_t words) {
    if (batch->words && words <= batch->word_capacity)
        return true;
    words = words > RING_BATCH_WORDS ? words : RING_BATCH_WORDS;
    uint64_t *grown = realloc(batch->words, words * 8 + SHORT_DELTA_BYTES);
    if (!grown)
        return false;
    batch->words = grown;
    batch->word_capacity = words;
    return true;
}

void ring_batch_free(struct ring_batch *batch) {
    free(batch->words);
    batch->words = NULL;
    batch->word_capacity = 0;
}
