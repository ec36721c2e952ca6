/* What every shared segment has in common: its words, and the label that it starts with. */
#ifndef PYOBSERVER_SEGMENT_H
#define PYOBSERVER_SEGMENT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Raise a layout's number when its segment changes. A process refuses layouts newer than its
 * own. */
#define CHANNEL_LAYOUT 1
#define RING_LAYOUT 2 /* It covers the records too. Layout 1 had no tokens and no link. */

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define NOINLINE __attribute__((noinline))

/* This is two cache lines on x86-64, which fetches them in pairs, and one on Apple silicon. */
#define LINE_BYTES 128

typedef _Atomic uint64_t shared_word;
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2,
               "a lock inside an atomic would be private to a process");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "text is packed into words low byte first");

struct segment_label {
    shared_word magic;
    shared_word layout;
};

enum segment_status { SEGMENT_OK, SEGMENT_NOT_OURS, SEGMENT_OTHER_LAYOUT, SEGMENT_DAMAGED };

static inline void segment_label(struct segment_label *label, uint64_t magic, uint64_t layout) {
    atomic_store(&label->layout, layout);
    atomic_store(&label->magic, magic);
}

static inline enum segment_status segment_check(void *memory, size_t size, uint64_t magic,
                                                uint64_t newest_layout) {
    struct segment_label *label = memory;
    if (size < sizeof *label || atomic_load(&label->magic) != magic)
        return SEGMENT_NOT_OURS;
    return atomic_load(&label->layout) - 1 < newest_layout ? SEGMENT_OK : SEGMENT_OTHER_LAYOUT;
}

#endif
