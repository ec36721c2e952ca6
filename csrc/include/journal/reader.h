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
    bool is_loss_explained; /* by a seal, or by damage that has been reported */
    bool lacks_entry; /* We had to search a chapter of this part that its index should have had. */
    struct damage damage; /* for the caller to report, and then to clear */
    struct damage torn;   /* becomes `damage` if records turn out to be missing after it */
    uint64_t indexed_end; /* of the latest chapter that the index had */
    uint64_t wants_index; /* for the caller: a finished part plus one, to rebuild the index of */
    int64_t latest_ns;    /* the latest time among all that was read or skipped */
    int error;
    char folder[];
};

/* `first_part` is the lowest that is known to exist. It returns NULL if there is no memory. */
struct journal_reader *journal_reader_new(const char *folder, struct part_id first_part,
                                          struct index_query query);
void journal_reader_free(struct journal_reader *reader);

/* As ring_read, from `*next`, which moves past what is read, lost or skipped by the query.
 * The files are searched for all below `certain`, and what they lack of it is lost. */
enum ring_read_status journal_read(struct journal_reader *reader, uint64_t *next, uint64_t end,
                                   uint64_t certain, struct ring_batch *batch);

/* As ring_read, but what the ring has overwritten comes from the files. */
enum ring_read_status journal_catch_up(struct journal_reader *reader, struct ring_reader *ring,
                                       uint64_t end, struct ring_batch *batch);

#endif
