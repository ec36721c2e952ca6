/* The producers of a folder. The catalog says how each one ended, and outlasts its parts. Until
 * then it has a marker, which it keeps locked while it lives. No step waits for a lock. */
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

/* The highest serial that the catalog has room for. A newer producer may have only its marker. */
uint64_t catalog_count(const char *folder);

/* Enter a producer's end, and then remove its marker. */
int catalog_seal(const char *folder, uint64_t serial, uint64_t length, enum journal_ending ending);

struct membership {
    _Atomic int marker_fd; /* -1 without one. The child of a fork closes it. */
    uint64_t serial;
    uint64_t open_producers; /* how many had a marker at the last look */
};

/* Goes up as each fork begins and as it ends, so it is odd during one. */
extern _Atomic uint64_t fork_steps;

/* Take the next serial, with a locked marker that names `ring_path`. Sets `label->journal`. */
int catalog_join(const char *folder, struct journal_label *label, const char *ring_path,
                 struct membership *membership);

/* Whether more may be written for a producer, because it lives or its ring waits to be saved. */
bool producer_may_go_on(const char *folder, uint64_t serial);

#endif
