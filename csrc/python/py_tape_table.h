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

/* Returns the tape with that hash, or NULL. It does not touch the tape's memory. */
static inline Tape *tape_table_find(const struct tape_table *table, uint64_t hash) {
    for (size_t at = hash; table->slots; at++) {
        const struct tape_slot *slot = &table->slots[at & table->mask];
        if (slot->hash == hash || !slot->tape)
            return slot->tape;
    }
    return NULL;
}

/* A new tape replaces one with the same hash. The events of that one's run are decoded from then
 * on. */
int tape_table_add(struct tape_table *table, Tape *tape);
void tape_table_remove(struct tape_table *table, Tape *tape);
void tape_table_clear(struct tape_table *table);

#endif
