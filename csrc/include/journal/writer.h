/* Appends one producer's records to its parts. Only one thread may use a writer.
 *
 * If a call returns an errno, nothing was lost or written twice, and the call may be repeated. */
#ifndef PYOBSERVER_JOURNAL_WRITER_H
#define PYOBSERVER_JOURNAL_WRITER_H

#include "journal/catalog.h"
#include "journal/encoder.h"

struct journal_settings {
    uint64_t max_bytes; /* 0 for no limit */
    int64_t max_age_ns; /* 0 for no limit */
    int64_t fsync_ns;   /* -1 for never */
};

struct journal_writer {
    const char *folder;
    struct journal_settings settings;
    bool enforces_retention;
    struct journal_label label;
    struct membership membership;
    _Atomic int fd;     /* of the open part, or -1 */
    uint64_t next_part; /* one more than the number of that part */
    uint64_t written;   /* the position after the last block in the file */
    bool block_is_finished;
    bool has_unsynced_blocks;
    bool has_unsynced_names;
    bool sync_has_failed; /* for the caller to clear */
    uint64_t index_bytes;
    int64_t part_opened_ns;
    int64_t enforced_ns;
    struct encoder encoder;
};

/* The writer must be zeros, but for `folder`, `settings`, `enforces_retention` and `label`. */
void writer_init(struct journal_writer *writer);

/* Become the folder's next producer, and make the first part. */
int writer_join(struct journal_writer *writer, const char *ring_path);

/* Take records from `batch`, and write at most one block. `position` is that of the batch's next
 * record. Positions that the caller skips count as lost, and so does a record that cannot be
 * parsed. */
int writer_add(struct journal_writer *writer, struct ring_batch *batch, uint64_t position);

/* Write the block that has been begun. */
int writer_flush(struct journal_writer *writer);
int writer_sync(struct journal_writer *writer);

/* When they are due, end a part that has grown old and enforce `max_age_ns`. */
int writer_age(struct journal_writer *writer);

/* Flush, and record that the producer ended after `length` positions. */
int writer_seal(struct journal_writer *writer, uint64_t length, enum journal_ending ending);

/* This only closes descriptors, so the child of a fork may call it. */
void writer_let_go(struct journal_writer *writer);

#endif
