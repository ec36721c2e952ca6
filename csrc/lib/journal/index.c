/* Writes and searches the entries of an index. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "journal/index.h"

#define MAX_INDEX_BYTES (256 << 20)

void summary_begin(struct chapter_summary *summary, uint64_t offset, uint64_t position) {
    summary->keys.length = 0;
    summary->entry = (struct index_entry){.begin = (uint32_t)offset,
                                          .end = (uint32_t)offset,
                                          .first_position = position,
                                          .end_position = position,
                                          .latest_ns = INT64_MIN};
}

static uint32_t keys_of(struct text run_id, uint32_t keys[3]) {
    keys[0] = crc32c(0, run_id.bytes, run_id.length);
    if (run_id.length < RUN_AFFIX_BYTES)
        return 1;
    keys[1] = crc32c(1, run_id.bytes, RUN_AFFIX_BYTES);
    keys[2] = crc32c(2, run_id.bytes + run_id.length - RUN_AFFIX_BYTES, RUN_AFFIX_BYTES);
    return 3;
}

bool summary_add_run(struct chapter_summary *summary, struct text run_id) {
    uint32_t keys[3];
    return buffer_append(&summary->keys, keys, keys_of(run_id, keys) * sizeof *keys);
}

/* With this key, a search for a run also finds the starts of its sub-agents. */
static bool add_parent(struct chapter_summary *summary, struct text json) {
    static const char field[] = "\"parent_run_id\":\"";
    const char *id = memmem(json.bytes, json.length, field, sizeof field - 1);
    if (!id)
        return true;
    id += sizeof field - 1;
    const char *quote = memchr(id, '"', (size_t)(json.bytes + json.length - id));
    struct text parent = {id, quote ? (size_t)(quote - id) : 0};
    /* An id that JSON had to escape would not match a query, so the chapter is never skipped. */
    if (memchr(parent.bytes, '\\', parent.length))
        summary->entry.passes_filters = 1;
    return summary_add_run(summary, parent);
}

bool summary_add_record(struct chapter_summary *summary, const struct record *record) {
    if (record->time_ns > summary->entry.latest_ns)
        summary->entry.latest_ns = record->time_ns;
    if (record->missed || record_is_producer_lost(record))
        summary->entry.passes_filters = 1;
    return !record_starts_run(record) || add_parent(summary, record->payload);
}

static int compare_keys(const void *left, const void *right) {
    uint32_t a, b;
    memcpy(&a, left, sizeof a);
    memcpy(&b, right, sizeof b);
    return (a > b) - (a < b);
}

static uint32_t sort_and_thin(uint32_t *keys, size_t count) {
    if (!count)
        return 0;
    qsort(keys, count, sizeof *keys, compare_keys);
    uint32_t kept = 1;
    for (size_t i = 1; i < count; i++)
        if (keys[i] != keys[kept - 1])
            keys[kept++] = keys[i];
    return kept;
}

static uint32_t entry_crc(const char *entry, size_t bytes, struct part_id part, uint64_t offset) {
    return crc32c(place_crc(part, offset), entry + sizeof(uint32_t), bytes - sizeof(uint32_t));
}

bool summary_finish(struct chapter_summary *summary, struct part_id part, uint64_t offset,
                    struct buffer *entries) {
    struct index_entry *entry = &summary->entry;
    entry->key_count = sort_and_thin((uint32_t *)summary->keys.bytes, summary->keys.length / 4);
    size_t key_bytes = entry->key_count * sizeof(uint32_t), bytes = sizeof *entry + key_bytes;
    if (!buffer_reserve(entries, bytes))
        return false;
    char *start = entries->bytes + entries->length;
    buffer_append(entries, entry, sizeof *entry);
    if (key_bytes)
        buffer_append(entries, summary->keys.bytes, key_bytes);
    uint32_t crc = entry_crc(start, bytes, part, offset);
    memcpy(start, &crc, sizeof crc);
    return true;
}

void query_for_run(struct index_query *query, struct text run_id, bool may_be_affix) {
    uint32_t count = keys_of(run_id, query->keys);
    query->key_count = may_be_affix ? count : 1;
}

void index_refresh(struct index_cursor *index, const char *folder, struct part_id part) {
    size_t loaded = index->entries.length;
    read_into(&index->entries, index_path(folder, part), loaded, MAX_INDEX_BYTES - loaded);
}

const char *index_find(struct index_cursor *index, struct part_id part, uint64_t offset,
                       struct index_entry *entry) {
    for (size_t left; (left = index->entries.length - index->at) >= sizeof *entry;) {
        const char *start = index->entries.bytes + index->at;
        memcpy(entry, start, sizeof *entry);
        size_t bytes = sizeof *entry + entry->key_count * sizeof(uint32_t);
        if (bytes > left || entry->begin > offset)
            break;
        size_t at = index->at;
        index->at += bytes;
        if (entry->begin == offset && entry->crc == entry_crc(start, bytes, part, at) &&
            entry->begin < entry->end && entry->first_position <= entry->end_position &&
            entry->end_position <= INT64_MAX)
            return start + sizeof *entry;
    }
    return NULL;
}

bool query_wants(const struct index_query *query, const struct index_entry *entry,
                 const char *keys) {
    if (entry->passes_filters)
        return true;
    if (entry->latest_ns < query->since_ns)
        return false;
    for (uint32_t i = 0; i < query->key_count; i++)
        if (bsearch(&query->keys[i], keys, entry->key_count, sizeof(uint32_t), compare_keys))
            return true;
    return !query->key_count;
}
