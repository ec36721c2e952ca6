/* A hash table of tapes with open addressing, which is at most half full. */
#include "py_tape_table.h"

#define FEWEST_SLOTS 64

static struct tape_slot *slot_for(const struct tape_table *table, uint64_t hash) {
    size_t at = hash & table->mask;
    while (table->slots[at].tape && table->slots[at].hash != hash)
        at = (at + 1) & table->mask;
    return &table->slots[at];
}

static int grow(struct tape_table *table) {
    size_t size = table->slots ? table->mask + 1 : 0, new_size = size ? 2 * size : FEWEST_SLOTS;
    struct tape_table grown = {PyMem_Calloc(new_size, sizeof *grown.slots), new_size - 1,
                               table->count};
    if (!grown.slots) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < size; i++)
        if (table->slots[i].tape)
            *slot_for(&grown, table->slots[i].hash) = table->slots[i];
    PyMem_Free(table->slots);
    *table = grown;
    return 0;
}

int tape_table_add(struct tape_table *table, Tape *tape) {
    if (2 * table->count >= table->mask && grow(table) < 0)
        return -1;
    struct tape_slot *slot = slot_for(table, tape->hash);
    table->count += !slot->tape;
    slot->hash = tape->hash;
    Py_XSETREF(slot->tape, (Tape *)Py_NewRef(tape));
    return 0;
}

void tape_table_remove(struct tape_table *table, Tape *tape) {
    if (tape_table_find(table, tape->hash) != tape)
        return;
    struct tape_slot *slots = table->slots;
    size_t mask = table->mask, hole = (size_t)(slot_for(table, tape->hash) - slots);
    /* Each later tape that a search would no longer reach moves into the hole. */
    for (size_t at = (hole + 1) & mask; slots[at].tape; at = (at + 1) & mask) {
        if (((at - slots[at].hash) & mask) >= ((at - hole) & mask)) {
            slots[hole] = slots[at];
            hole = at;
        }
    }
    slots[hole] = (struct tape_slot){0};
    table->count--;
    Py_DECREF(tape);
}

void tape_table_clear(struct tape_table *table) {
    struct tape_table old = *table;
    *table = (struct tape_table){0};
    for (size_t i = 0; old.slots && i <= old.mask; i++)
        Py_XDECREF(old.slots[i].tape);
    PyMem_Free(old.slots);
}
