/* A part's index has an entry for each chapter, from which a reader can tell whether to skip it. */
#ifndef PYOBSERVER_JOURNAL_INDEX_H
#define PYOBSERVER_JOURNAL_INDEX_H

#include "journal/files.h"
#include "record.h"

/* A part up to this size has no index, since reading the part costs no more than reading an
 * index. */
#define INDEX_MIN_PART_BYTES 32768

/* Users may name a run by the start or the end of its id, if they give at least this many bytes. */
#define RUN_AFFIX_BYTES 7

/* `key_count` keys follow the entry. They are the checksums of each run's id and parent's id, and
 * of the starts and ends of those ids. */
struct index_entry {
    uint32_t crc; /* of the rest and the keys, seeded with `place_crc` */
    uint32_t key_count;
    uint32_t begin; /* `begin` and `end` are the chapter's offsets in the part */
    uint32_t end;
    uint64_t first_position;
    uint64_t end_position;
    int64_t latest_ns;
    uint64_t passes_filters; /* 1 if the chapter reports a loss, so no reader may skip it */
};
_Static_assert(sizeof(struct index_entry) == 48, "the format is fixed");

/* The entry of a chapter that is still being written. */
struct chapter_summary {
    struct index_entry entry;
    struct buffer keys;
};

void summary_begin(struct chapter_summary *summary, uint64_t offset, uint64_t position);
bool summary_add_run(struct chapter_summary *summary, struct text run_id);
bool summary_add_record(struct chapter_summary *summary, const struct record *record);

/* Append the finished entry to `entries`. `offset` is where it will stand in the index file. */
bool summary_finish(struct chapter_summary *summary, struct part_id part, uint64_t offset,
                    struct buffer *entries);

/* What a reader is looking for. The reader still has to filter the records of each chapter that it
 * does not skip. */
struct index_query {
    int64_t since_ns;
    uint32_t key_count; /* 0 for any run */
    uint32_t keys[3];
};

void query_for_run(struct index_query *query, struct text run_id, bool may_be_affix);

/* The entries of one part, read in order. */
struct index_cursor {
    struct buffer entries;
    size_t at;
};

/* Load the entries that were added since the last call. An unreadable index counts as empty. */
void index_refresh(struct index_cursor *index, const char *folder, struct part_id part);

/* Find the entry of the chapter that begins at `offset`, and return its keys, or NULL. `offset`
 * must not be lower than in the call before. */
const char *index_find(struct index_cursor *index, struct part_id part, uint64_t offset,
                       struct index_entry *entry);

bool query_wants(const struct index_query *query, const struct index_entry *entry,
                 const char *keys);

/* Make the index of a finished part anew from its blocks, unless it is whole. */
int index_rebuild(const char *folder, uint64_t serial, uint64_t number);

#endif
