/* Finds what to redact in a text that comes in pieces. Places count characters from its start. */
#ifndef PYOBSERVER_REDACTION_SCAN_H
#define PYOBSERVER_REDACTION_SCAN_H

#include "redaction/automaton.h"

struct characters {
    const void *data;
    int width; /* 1, 2 or 4 bytes */
    size_t length;
};

static inline uint32_t character_at(struct characters text, size_t index) {
    return text.width == 1   ? ((const uint8_t *)text.data)[index]
           : text.width == 2 ? ((const uint16_t *)text.data)[index]
                             : ((const uint32_t *)text.data)[index];
}

struct stretch {
    size_t start, end;
};

/* A scan that is all zeros is at the start of a text. */
struct scan {
    struct state *state; /* retained */
    size_t place;        /* of the next character */
    size_t *marks;       /* where the possible matches start, oldest first */
    size_t mark_capacity;
    struct stretch *found; /* in order, and joined where they overlap; the caller removes them */
    size_t found_count, found_capacity;
};

/* Scans `text` from the index `first` on. The characters before `first` were scanned earlier; they
 * must reach back to `scan_settled`, or at least `limit` characters. A possible match that grows to
 * `limit` characters counts as found. Returns false if there is no memory. The scan cannot go on
 * after that, or after `is_last`. */
bool scan_more(struct scan *scan, struct automaton *automaton, struct characters text, size_t first,
               size_t limit, bool is_last);

/* No match that is yet to be found starts before this place. */
static inline size_t scan_settled(const struct scan *scan) {
    return scan->state && scan->state->mark_count ? scan->marks[0] : scan->place;
}

void scan_free(struct scan *scan);

/* Defined in check_digits.c. It looks at the letters and digits from `start` up to `end`. */
bool check_digits_hold(enum check check, struct characters text, size_t start, size_t end);

#endif
