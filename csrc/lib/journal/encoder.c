/* Encodes records into the body of a block. decoder.c does the reverse. */
#include "journal/encoder.h"

#define HASH_MULTIPLIER UINT64_C(0x9E3779B97F4A7C15)
#define PLACE_BITS 15
_Static_assert(1 << PLACE_BITS == 2 * JOURNAL_MAX_STREAMS, "the table is at most half full");

/* The numbers of one record never take more than this, even if it spells out its stream. */
#define MAX_NUMBER_BYTES 96

/* Damage destroys whole sectors, and one sector may hold two neighbouring blocks. So after its
 * first two copies, a stream is spelled out twice more. These are the distances between the
 * copies. */
static const uint32_t restate_after_bytes[] = {1, 8 << 10, 128 << 10, UINT32_MAX / 2};

void encoder_begin_chapter(struct encoder *encoder, uint64_t offset, uint64_t position) {
    summary_begin(&encoder->summary, offset, position);
    if (encoder->stream_count)
        memset(encoder->places, 0, sizeof encoder->places);
    encoder->keys.length = encoder->stream_count = 0;
}

bool encoder_is_crowded(const struct encoder *encoder) {
    return encoder->stream_count == JOURNAL_MAX_STREAMS;
}

static inline char *put_number(char *out, uint64_t number) {
    for (; number >= 128; number >>= 7)
        *out++ = (char)(number | 128);
    *out++ = (char)number;
    return out;
}

static char *put_text(char *out, struct text text) {
    out = put_number(out, text.length);
    if (text.length)
        memcpy(out, text.bytes, text.length);
    return out + text.length;
}

static NOINLINE int32_t add_stream(struct encoder *encoder, uint16_t *place, const uint64_t *key,
                                   size_t words, struct text run_id) {
    uint32_t key_at = (uint32_t)(encoder->keys.length / 8);
    if (!summary_add_run(&encoder->summary, run_id) || !buffer_reserve(&encoder->keys, words * 8))
        return -1;
    memmove(encoder->keys.bytes + encoder->keys.length, key, words * 8);
    encoder->keys.length += words * 8;
    encoder->streams[encoder->stream_count] =
        (struct encoder_stream){key_at, (uint32_t)words, 0, 0};
    *place = (uint16_t)++encoder->stream_count;
    return *place - 1;
}

/* The number of the stream with that key, or -1 if there is no memory. */
static inline int32_t find_stream(struct encoder *encoder, const uint64_t *key, size_t words,
                                  struct text run_id) {
    uint64_t hash = 0;
    for (size_t i = 0; i < words; i++)
        hash = (hash << 23 | hash >> 41) + key[i];
    hash = (hash ^ hash >> 32) * HASH_MULTIPLIER >> (64 - PLACE_BITS);
    for (;; hash = (hash + 1) % (1 << PLACE_BITS)) {
        uint16_t *place = &encoder->places[hash];
        if (unlikely(!*place))
            return add_stream(encoder, place, key, words, run_id);
        const struct encoder_stream *stream = &encoder->streams[*place - 1];
        if (unlikely(stream->key_words != words))
            continue;
        const uint64_t *known = (const uint64_t *)encoder->keys.bytes + stream->key_at;
        uint64_t difference = 0;
        for (size_t i = 0; i < words; i++)
            difference |= known[i] ^ key[i];
        if (likely(!difference))
            return *place - 1;
    }
}

/* The key of a relayed record includes its producer. It is assembled in the free space after the
 * known keys. */
static NOINLINE int32_t find_relayed_stream(struct encoder *encoder, const uint64_t *start,
                                            size_t words, const struct record *record) {
    size_t more = 1 + ring_words(record->producer.length);
    if (!buffer_reserve(&encoder->keys, (words + more) * 8))
        return -1;
    uint64_t *key = (uint64_t *)(encoder->keys.bytes + encoder->keys.length);
    memcpy(key, start, words * 8);
    /* The producer's length is the word before its bytes. */
    memcpy(key + words, record->producer.bytes - 8, more * 8);
    return find_stream(encoder, key, words + more, record->run_id);
}

static NOINLINE char *put_stream(char *out, struct encoder_stream *stream, uint32_t block_at,
                                 const struct record *record) {
    stream->restate_at = block_at + restate_after_bytes[stream->copies++];
    *out++ = (char)record->form;
    *out++ = (char)record->flags;
    out = put_number(out, (uint64_t)((int64_t)record->turn + 1));
    out = put_text(out, record->run_id);
    return record->flags & RECORD_RELAYED ? put_text(out, record->producer) : out;
}

/* The content's length comes first, so that a reader who lacks the stream can skip the record. */
static NOINLINE char *put_content(char *out, const struct record *record) {
    char numbers[32], *end = numbers;
    if (record_has_missed(record))
        end = put_number(end, record->missed);
    if (record->flags & RECORD_RELAYED)
        end = put_number(end, record->seq);
    if (record->form == RECORD_JSON)
        end = put_number(end, record->kind.length);
    size_t bytes = (size_t)(end - numbers);
    out = put_number(out, bytes + record->kind.length + record->payload.length);
    out = (char *)memcpy(out, numbers, bytes) + bytes;
    if (record->kind.length)
        out = (char *)memcpy(out, record->kind.bytes, record->kind.length) + record->kind.length;
    return (char *)memcpy(out, record->payload.bytes, record->payload.length) +
           record->payload.length;
}

static inline char *put_time(char *out, int64_t time_ns, int64_t before_ns) {
    uint64_t step = (uint64_t)time_ns - (uint64_t)before_ns;
    return put_number(out, step << 1 ^ -(step >> 63));
}

static inline char *put_short_delta(char *out, const void *bytes, size_t length) {
    *out++ = (char)length;
    memcpy(out, bytes, SHORT_DELTA_BYTES);
    return out + length;
}

/* Most records are short deltas of the same stream as the one before, which is `last`. They need
 * no parsing and no search. The block must have room for `limit_bytes` and one more of them. */
static void add_deltas_like(struct encoder *encoder, const uint64_t *last, uint32_t number,
                            struct ring_batch *batch, size_t limit_bytes) {
    size_t header_words = 1 + encoder->streams[number].key_words;
    const uint64_t *words = batch->words + batch->offset;
    char *out = encoder->block.bytes + encoder->block.length;
    const char *limit = encoder->block.bytes + limit_bytes;
    int64_t time_ns = encoder->time_ns, latest_ns = encoder->summary.entry.latest_ns;
    uint32_t index = batch->index;
    for (uint32_t count = batch->count; index < count && out < limit; index++) {
        size_t length = batch->lengths[index] - header_words * 8;
        if (unlikely(length > SHORT_DELTA_BYTES ||
                     !records_are_of_one_stream(words, last, header_words)))
            break;
        out = put_time(put_number(out, (uint64_t)number << 1), (int64_t)words[0], time_ns);
        out = put_short_delta(out, words + header_words, length);
        time_ns = (int64_t)words[0];
        latest_ns = time_ns > latest_ns ? time_ns : latest_ns;
        words += header_words + ring_words(length);
    }
    encoder->count += index - batch->index;
    encoder->block.length = (size_t)(out - encoder->block.bytes);
    encoder->time_ns = time_ns;
    encoder->summary.entry.latest_ns = latest_ns;
    batch->index = index;
    batch->offset = (size_t)(words - batch->words);
}

/* `*stream_number` is set for a record that was added. */
static inline enum encoder_status add_record(struct encoder *encoder, const uint64_t *words,
                                             size_t length, uint32_t *stream_number) {
    struct record record;
    if (unlikely(!record_parse(words, length, &record)))
        return ENCODER_BAD_RECORD;
    if (unlikely(!buffer_reserve(&encoder->block, length + MAX_NUMBER_BYTES)))
        return ENCODER_NO_MEMORY;
    size_t key_words = 1 + ring_words(record.run_id.length);
    int32_t number = unlikely(record.flags & RECORD_RELAYED)
                         ? find_relayed_stream(encoder, words + 1, key_words, &record)
                         : find_stream(encoder, words + 1, key_words, record.run_id);
    if (unlikely(number < 0))
        return ENCODER_NO_MEMORY;

    struct index_entry *chapter = &encoder->summary.entry;
    struct encoder_stream *stream = &encoder->streams[number];
    bool is_spelled_out = stream->restate_at <= chapter->end - chapter->begin;
    *stream_number = (uint32_t)number;
    if (record.time_ns > chapter->latest_ns)
        chapter->latest_ns = record.time_ns;

    char *out = encoder->block.bytes + encoder->block.length;
    out = put_number(out, (uint64_t)number << 1 | is_spelled_out);
    if (unlikely(is_spelled_out))
        out = put_stream(out, stream, chapter->end - chapter->begin, &record);
    out = put_time(out, record.time_ns, encoder->time_ns);
    encoder->time_ns = record.time_ns;
    if (likely(record_is_plain_delta(words[1]) && record.payload.length <= SHORT_DELTA_BYTES)) {
        out = put_short_delta(out, record.payload.bytes, record.payload.length);
    } else {
        /* A chapter whose keys are incomplete is never skipped. */
        chapter->passes_filters |= !summary_add_record(&encoder->summary, &record);
        out = put_content(out, &record);
    }
    encoder->block.length = (size_t)(out - encoder->block.bytes);
    encoder->count++;
    return ENCODER_WANTS_MORE;
}

static bool make_room_for_header(struct encoder *encoder) {
    return encoder->block.length ||
           buffer_append(&encoder->block, &(struct block_header){0}, sizeof(struct block_header));
}

enum encoder_status encoder_add(struct encoder *encoder, struct ring_batch *batch,
                                size_t limit_bytes) {
    if (!make_room_for_header(encoder) ||
        !buffer_reserve(&encoder->block, limit_bytes + MAX_NUMBER_BYTES))
        return ENCODER_NO_MEMORY;
    for (uint32_t before = UINT32_MAX, number; batch->index < batch->count; before = number) {
        const uint64_t *words = batch->words + batch->offset;
        uint32_t length = batch->lengths[batch->index];
        enum encoder_status status = add_record(encoder, words, length, &number);
        if (unlikely(status != ENCODER_WANTS_MORE))
            return status;
        batch->index++;
        batch->offset += ring_words(length);
        if (number == before && record_is_plain_delta(words[1]))
            add_deltas_like(encoder, words, number, batch, limit_bytes);
        if (unlikely(encoder->block.length >= limit_bytes || encoder_is_crowded(encoder)))
            return ENCODER_FULL;
    }
    return ENCODER_WANTS_MORE;
}

bool encoder_finish_block(struct encoder *encoder, struct part_id part,
                          enum journal_ending ending) {
    if (!make_room_for_header(encoder))
        return false;
    const struct index_entry *chapter = &encoder->summary.entry;
    struct block_header header = {.magic = BLOCK_MAGIC,
                                  .body_bytes = (uint32_t)(encoder->block.length - sizeof header),
                                  .chapter = chapter->begin,
                                  .count = (uint16_t)encoder->count,
                                  .ending = (uint16_t)ending,
                                  .first_position = chapter->end_position};
    header.body_crc = crc32c(0, encoder->block.bytes + sizeof header, header.body_bytes);
    header.header_crc = block_header_crc(&header, part, chapter->end);
    memcpy(encoder->block.bytes, &header, sizeof header);
    return true;
}

void encoder_next_block(struct encoder *encoder) {
    encoder->summary.entry.end += (uint32_t)encoder->block.length;
    encoder->summary.entry.end_position += encoder->count;
    encoder->block.length = encoder->count = 0;
    encoder->time_ns = 0;
}

void encoder_free(struct encoder *encoder) {
    buffer_free(&encoder->block);
    buffer_free(&encoder->keys);
    buffer_free(&encoder->summary.keys);
}
