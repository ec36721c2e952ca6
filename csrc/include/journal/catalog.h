/* Keeps track of the producers of a journal's folder.
 *
 * The catalog records how each producer ended, and keeps that after its parts are deleted. Until a
 * producer is sealed it has a marker file, which it keeps locked while it lives. No function here
 * waits for a lock. */
#ifndef PYOBSERVER_JOURNAL_CATALOG_H
#define PYOBSERVER_JOURNAL_CATALOG_H

#include <stdatomic.h>

#include "journal/files.h"

struct catalog_entry {
    uint64_t length; /* how many positions the producer used, those that were lost included */
    uint32_t ending;
    uint32_t crc;
};
_Static_assert(sizeof(struct catalog_entry) == 16, "the format is fixed");

/* The ending is JOURNAL_OPEN if the producer is not sealed, or if its entry is damaged. */
int catalog_read(const char *folder, uint64_t serial, struct catalog_entry *entry);

/* Returns the highest serial that the catalog has room for. A newer producer may have only its
 * marker so far. */
uint64_t catalog_count(const char *folder);

/* Record a producer's end in the catalog, and then remove its marker. */
int catalog_seal(const char *folder, uint64_t serial, uint64_t length, enum journal_ending ending);

struct membership {
    _Atomic int marker_fd; /* -1 without one. The child of a fork closes it. */
    uint64_t serial;
    uint64_t open_producers; /* how many producers had a marker at the last look */
};

/* This counter goes up when a fork begins and when it ends, so it is odd during a fork. */
extern _Atomic uint64_t fork_steps;

/* Take the next serial, with a locked marker that names `ring_path`. Sets `label->journal`. */
int catalog_join(const char *folder, struct journal_label *label, const char *ring_path,
                 struct membership *membership);

/* Returns whether the producer's files may still grow: it lives, or its ring is yet to be saved. */
bool producer_may_go_on(const char *folder, uint64_t serial);

#endif
