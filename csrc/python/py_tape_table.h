/* The tapes that take undecoded events, by the bytes of their run's id. */
#ifndef PYOBSERVER_PY_TAPE_TABLE_H
#define PYOBSERVER_PY_TAPE_TABLE_H

#include "py_tape.h"

/* A dict would need a string for each record, and touch four more lines of the cache. */
struct tape_table {
    struct tape_slot {
        uint64_t hash;
        Tape *tape; /* owned, or NULL */
    } * slots;
    size_t mask;
    size_t count;
};

/* The tape with that hash, which is not touched; or NULL. */
static inline Tape *tape_table_find(const struct tape_table *table, uint64_t hash) {
    for (size_t at = hash; table->slots; at++) {
        const struct tape_slot *slot = &table->slots[at & table->mask];
        if (slot->hash == hash || !slot->tape)
            return slot->tape;
    }
    return NULL;
}

/* It takes the place of a tape with the same hash, whose events are then decoded again. */
int tape_table_add(struct tape_table *table, Tape *tape);
void tape_table_remove(struct tape_table *table, Tape *tape);
void tape_table_clear(struct tape_table *table);

#endif
