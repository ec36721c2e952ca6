/* The layout of one event in a record of the ring. docs/ring.md describes it in tables. */
#ifndef PYOBSERVER_RECORD_H
#define PYOBSERVER_RECORD_H

#include "ring.h"

#define RECORD_NO_TURN (-1)

enum record_form {
    RECORD_TEXT,     /* the payload is a text delta, as UTF-8 that may hold surrogates */
    RECORD_THINKING, /* the same for a thinking delta */
    RECORD_JSON,     /* the record names its kind, and the payload is the fields as JSON */
    RECORD_GAP,      /* not an event: it reports `missed` events that were never published */
};

enum record_flags {
    RECORD_TRUNCATED = 1,
    /* another producer numbered it, so it has `seq`, `missed` and `producer` */
    RECORD_RELAYED = 2,
    RECORD_TOKENS = 4,    /* the payload of a text delta starts with the words of tokens.h */
    RECORD_TOKEN_IDS = 8, /* those tokens have ids */
    RECORD_TOKEN_FLAGS = RECORD_TOKENS | RECORD_TOKEN_IDS,
    RECORD_ALL_FLAGS = RECORD_TRUNCATED | RECORD_RELAYED | RECORD_TOKEN_FLAGS,
};

struct text {
    const char *bytes;
    size_t length;
};

static inline bool text_equals(struct text a, struct text b) {
    return a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0;
}

struct record {
    int64_t time_ns;
    int32_t turn;
    uint8_t form;
    uint8_t flags;
    uint64_t seq;
    uint64_t missed;
    struct text run_id;
    struct text producer;
    struct text kind;
    struct text payload;
};

/* The second word of a record. */
static inline uint64_t record_summary(int32_t turn, size_t run_id_bytes, uint8_t form,
                                      uint8_t flags) {
    return (uint32_t)turn | (uint64_t)run_id_bytes << 32 | (uint64_t)form << 48 |
           (uint64_t)flags << 56;
}

static inline bool record_form_is_valid(uint64_t form, uint64_t flags) {
    return form <= RECORD_GAP && flags <= RECORD_ALL_FLAGS &&
           (form == RECORD_TEXT || !(flags & RECORD_TOKEN_FLAGS));
}

/* Whether a record with that summary is a delta whose payload follows its run id. */
static inline bool record_is_plain_delta(uint64_t summary) {
    return summary >> 48 <= RECORD_THINKING || !(summary >> 48 & ~(RECORD_TOKEN_FLAGS << 8));
}

/* Compares the summaries and run ids of two records, which have `words` words with their time.
 * Two overlapping pairs of words cover a run id of up to 24 bytes, so ours need no loop. */
static inline bool records_are_of_one_stream(const uint64_t *a, const uint64_t *b, size_t words) {
    if (unlikely(words < 3))
        return a[1] == b[1];
    uint64_t difference = (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[words - 2] ^ b[words - 2]) |
                          (a[words - 1] ^ b[words - 1]);
    for (size_t i = 3; unlikely(i < words - 2); i++)
        difference |= a[i] ^ b[i];
    return !difference;
}

static inline bool record_has_missed(const struct record *record) {
    return (record->flags & RECORD_RELAYED) || record->form == RECORD_GAP;
}

/* Returns whether this is a relayed `producer.lost`, which passes every filter as the original
 * did. */
static inline bool record_is_producer_lost(const struct record *record) {
    return text_equals(record->kind, (struct text){"producer.lost", sizeof "producer.lost" - 1});
}

static inline bool record_starts_run(const struct record *record) {
    return text_equals(record->kind, (struct text){"run.start", sizeof "run.start" - 1});
}

size_t record_bytes(const struct record *record);
void record_put(struct ring_draft *draft, const struct record *record);

/* Write and commit a record. It must fit `max_record_bytes`, and its run id must fit 65,535
 * bytes. */
void record_write(struct ring_writer *writer, const struct record *record);

bool record_parse_rest(const uint64_t *words, size_t length, size_t used, struct record *record);

/* Parse a record without trusting its words. The texts of `record` then point into those words. */
static inline bool record_parse(const uint64_t *words, size_t length, struct record *record) {
    if (length < 16)
        return false;
    uint64_t summary = words[1];
    record->time_ns = (int64_t)words[0];
    record->turn = (int32_t)(uint32_t)summary;
    record->form = (uint8_t)(summary >> 48);
    record->flags = (uint8_t)(summary >> 56);
    record->seq = record->missed = 0;
    record->producer = record->kind = (struct text){0};
    record->run_id = (struct text){(const char *)(words + 2), (uint16_t)(summary >> 32)};
    size_t used = 2 + ring_words(record->run_id.length);
    if (used * 8 > length || record->turn < RECORD_NO_TURN)
        return false;
    if (!record_is_plain_delta(summary))
        return record_parse_rest(words, length, used, record);
    record->payload = (struct text){(const char *)(words + used), length - used * 8};
    return true;
}

#endif
