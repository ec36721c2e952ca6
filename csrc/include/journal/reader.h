/* Reads one producer's records from its parts, and from its ring where that has them. */
#ifndef PYOBSERVER_JOURNAL_READER_H
#define PYOBSERVER_JOURNAL_READER_H

#include "journal/decoder.h"
#include "journal/index.h"
#include "journal/scanner.h"

struct damage {
    uint64_t part;
    uint64_t offset; /* 0 for none */
};

struct journal_reader {
    struct scanner scanner;
    struct decoder decoder;
    struct index_cursor index;
    struct index_query query;
    bool has_loaded_index;
    bool has_checked_label;
    bool is_loss_explained; /* a seal or damage that was reported explains the next loss */
    bool lacks_entry;     /* We had to search a chapter that was missing from this part's index. */
    struct damage damage; /* The caller reports this, and then clears it. */
    struct damage torn;   /* becomes `damage` if records turn out to be missing after it */
    uint64_t indexed_end; /* the end of the latest chapter that the index had */
    /* The caller should rebuild the index of the finished part with this number minus one. It is 0
     * for none. */
    uint64_t wants_index;
    int64_t latest_ns; /* the latest time among all that was read or skipped */
    int error;
    char folder[];
};

/* `first_part` is the lowest that is known to exist. It returns NULL if there is no memory. */
struct journal_reader *journal_reader_new(const char *folder, struct part_id first_part,
                                          struct index_query query);
void journal_reader_free(struct journal_reader *reader);

/* Works as ring_read does, from the position `*next`. It moves `*next` past the records that are
 * read, lost or skipped by the query. Records below `certain` are known to have been published, so
 * any that the files lack count as lost. */
enum ring_read_status journal_read(struct journal_reader *reader, uint64_t *next, uint64_t end,
                                   uint64_t certain, struct ring_batch *batch);

/* Works as ring_read does, but takes from the files what the ring has overwritten. */
enum ring_read_status journal_catch_up(struct journal_reader *reader, struct ring_reader *ring,
                                       uint64_t end, struct ring_batch *batch);

#endif
