/* A part's index: for each chapter, enough to tell that a reader may skip it. */
#ifndef PYOBSERVER_JOURNAL_INDEX_H
#define PYOBSERVER_JOURNAL_INDEX_H

#include "journal/files.h"
#include "record.h"

/* A part up to this size has no index, since reading it costs as little. */
#define INDEX_MIN_PART_BYTES 32768

/* People name a run by the start or the end of its id, of at least this many bytes. */
#define RUN_AFFIX_BYTES 7

/* `key_count` keys follow it: those of each run's id and parent, and of their starts and ends. */
struct index_entry {
    uint32_t crc; /* of the rest and the keys, seeded with `place_crc` */
    uint32_t key_count;
    uint32_t begin; /* with the next, the chapter's offsets in the part */
    uint32_t end;
    uint64_t first_position;
    uint64_t end_position;
    int64_t latest_ns;
    uint64_t passes_filters; /* 1 if it tells of a loss, which every reader must hear of */
};
_Static_assert(sizeof(struct index_entry) == 48, "the format is fixed");

/* An entry in the making. */
struct chapter_summary {
    struct index_entry entry;
    struct buffer keys;
};

void summary_begin(struct chapter_summary *summary, uint64_t offset, uint64_t position);
bool summary_add_run(struct chapter_summary *summary, struct text run_id);
bool summary_add_record(struct chapter_summary *summary, const struct record *record);

/* Append the finished entry to the bytes of an index that already has `offset` of them. */
bool summary_finish(struct chapter_summary *summary, struct part_id part, uint64_t offset,
                    struct buffer *entries);

/* What a reader wants. It still has to filter each record of a chapter that it does not skip. */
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

/* Load what the index has gained. One that cannot be read counts as empty. */
void index_refresh(struct index_cursor *index, const char *folder, struct part_id part);

/* Find the chapter that begins at `offset`, which must not go back. It returns that one's keys. */
const char *index_find(struct index_cursor *index, struct part_id part, uint64_t offset,
                       struct index_entry *entry);

bool query_wants(const struct index_query *query, const struct index_entry *entry,
                 const char *keys);

/* Make the index of a finished part anew from its blocks, unless it is whole. */
int index_rebuild(const char *folder, uint64_t serial, uint64_t number);

#endif
