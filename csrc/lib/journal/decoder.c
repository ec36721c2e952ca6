/* Decodes the body of a block into records. encoder.c does the reverse. */
#include "journal/decoder.h"

struct unread {
    const char *at;
    const char *end;
};

static inline bool take_number(struct unread *unread, uint64_t *number) {
    if (likely(unread->at < unread->end && *(const signed char *)unread->at >= 0)) {
        *number = (uint64_t)*unread->at++;
        return true;
    }
    *number = 0;
    for (int shift = 0; shift < 64 && unread->at < unread->end; shift += 7) {
        unsigned char byte = (unsigned char)*unread->at++;
        *number |= (uint64_t)(byte & 127) << shift;
        if (byte < 128)
            return true;
    }
    return false;
}

static inline bool take_text(struct unread *unread, struct text *text) {
    uint64_t length;
    if (!take_number(unread, &length) || length > (uint64_t)(unread->end - unread->at))
        return false;
    *text = (struct text){unread->at, length};
    unread->at += length;
    return true;
}

void decoder_forget_streams(struct decoder *decoder) {
    decoder->key_places.length = decoder->keys.length = 0;
}

void decoder_begin_block(struct decoder *decoder, const struct block_header *header,
                         const char *body) {
    if (header->chapter != decoder->chapter)
        decoder_forget_streams(decoder);
    decoder->chapter = header->chapter;
    decoder->at = body;
    decoder->end = body + header->body_bytes;
    decoder->left = header->count;
    decoder->position = header->first_position;
    decoder->time_ns = 0;
}

static inline const uint64_t *key_of(const struct decoder *decoder, uint64_t number) {
    const uint32_t *places = (const uint32_t *)decoder->key_places.bytes;
    if (unlikely(number >= decoder->key_places.length / sizeof *places || !places[number]))
        return NULL;
    return (const uint64_t *)decoder->keys.bytes + places[number] - 1;
}

/* A draft over private memory lets record.c lay a record out as it does in a ring. */
static struct ring_draft draft_at(void *words) {
    return (struct ring_draft){words, UINT32_MAX, 0};
}

static bool keep_stream(struct decoder *decoder, uint64_t number, const struct record *record) {
    struct buffer *places = &decoder->key_places, *keys = &decoder->keys;
    while (places->length <= number * sizeof(uint32_t))
        if (!buffer_append(places, &(uint32_t){0}, sizeof(uint32_t)))
            return false;
    if (!buffer_reserve(keys, 32 + record->run_id.length + record->producer.length))
        return false;
    ((uint32_t *)places->bytes)[number] = (uint32_t)(keys->length / 8 + 1);
    struct ring_draft draft = draft_at(keys->bytes + keys->length);
    ring_put_word(&draft,
                  record_summary(record->turn, record->run_id.length, record->form, record->flags));
    ring_put_bytes(&draft, record->run_id.bytes, record->run_id.length);
    ring_put_word(&draft, record->producer.length);
    ring_put_bytes(&draft, record->producer.bytes, record->producer.length);
    keys->length += (size_t)draft.position * 8;
    return true;
}

static NOINLINE enum decoder_status take_stream(struct decoder *decoder, uint64_t number) {
    struct unread unread = {decoder->at, decoder->end};
    uint64_t form, flags, turn;
    struct record record = {0};
    if (number >= JOURNAL_MAX_STREAMS || !take_number(&unread, &form) ||
        !take_number(&unread, &flags) || !record_form_is_valid(form, flags) ||
        !take_number(&unread, &turn) || turn > (uint64_t)INT32_MAX + 1 ||
        !take_text(&unread, &record.run_id) || record.run_id.length > UINT16_MAX ||
        (flags & RECORD_RELAYED && !take_text(&unread, &record.producer)))
        return DECODER_MALFORMED;
    decoder->at = unread.at;
    record.form = (uint8_t)form;
    record.flags = (uint8_t)flags;
    record.turn = (int32_t)((int64_t)turn - 1);
    return key_of(decoder, number) || keep_stream(decoder, number, &record) ? DECODER_OK
                                                                            : DECODER_NO_MEMORY;
}

static bool fill_record(const uint64_t *key, struct text content, struct record *record) {
    record->turn = (int32_t)(uint32_t)key[0];
    record->form = (uint8_t)(key[0] >> 48);
    record->flags = (uint8_t)(key[0] >> 56);
    record->run_id = (struct text){(const char *)(key + 1), (uint16_t)(key[0] >> 32)};
    key += 1 + ring_words(record->run_id.length);
    record->producer = (struct text){(const char *)(key + 1), key[0]};
    record->missed = 0;
    struct unread unread = {content.bytes, content.bytes + content.length};
    if ((record_has_missed(record) && !take_number(&unread, &record->missed)) ||
        (record->flags & RECORD_RELAYED && !take_number(&unread, &record->seq)) ||
        (record->form == RECORD_JSON && !take_text(&unread, &record->kind)))
        return false;
    record->payload = (struct text){unread.at, (size_t)(unread.end - unread.at)};
    return record->missed <= INT64_MAX && record->seq <= INT64_MAX;
}

/* Writes any record as number `index` of the batch, after the `used` words of those before it. */
static NOINLINE enum decoder_status put_record(struct ring_batch *batch, uint32_t index,
                                               size_t used, const uint64_t *key, int64_t time_ns,
                                               struct text content) {
    struct record record = {
        .time_ns = time_ns, .turn = RECORD_NO_TURN, .form = RECORD_GAP, .missed = 1};
    if (key && !fill_record(key, content, &record))
        return DECODER_MALFORMED;
    size_t length = record_bytes(&record);
    if (length > RING_MAX_ARENA_BYTES)
        return DECODER_MALFORMED;
    if (!ring_batch_reserve(batch, used + ring_words(length)))
        return DECODER_NO_MEMORY;
    struct ring_draft draft = draft_at(batch->words + used);
    record_put(&draft, &record);
    batch->lengths[index] = (uint32_t)length;
    return DECODER_OK;
}

/* Beside its key, a short delta needs a word for the time. After the key, its text or the excess of
 * the key's copy takes up to three more. */
#define SHORT_DELTA_SPARE_WORDS 4

/* Returns the words of a stream's summary and run id, or 0 unless its records are plain deltas. */
static inline size_t plain_key_words(const uint64_t *key) {
    return key && record_is_plain_delta(key[0]) ? 1 + ring_words((uint16_t)(key[0] >> 32)) : 0;
}

/* `out` must have room for the key and SHORT_DELTA_SPARE_WORDS more. */
static inline void put_short_delta(uint64_t *out, const uint64_t *key, size_t key_words,
                                   int64_t time_ns, struct text delta) {
    /* The 16 bytes from offset 16 - n of this are a mask that keeps the first n bytes. */
    static const uint64_t ones_then_zeros[] = {UINT64_MAX, UINT64_MAX, 0, 0};
    uint64_t text[2], mask[2];
    memcpy(text, delta.bytes, sizeof text);
    memcpy(mask, (const char *)ones_then_zeros + sizeof mask - delta.length, sizeof mask);
    *out++ = (uint64_t)time_ns;
    /* Keys are copied four words at a time. The buffer's slack makes the excess safe to read. */
    size_t copied = 0;
    do
        memcpy(out + copied, key + copied, 32);
    while (unlikely((copied += 4) < key_words));
    out[key_words] = text[0] & mask[0];
    out[key_words + 1] = text[1] & mask[1];
}

enum decoder_status decoder_take(struct decoder *decoder, uint64_t from, uint64_t end,
                                 struct ring_batch *batch) {
    enum decoder_status status = DECODER_OK;
    struct unread unread = {decoder->at, decoder->end};
    uint64_t position = decoder->position, stop = position + decoder->left;
    int64_t time_ns = decoder->time_ns;
    size_t used = 0;
    uint32_t count = batch->count;
    /* Neighbouring records mostly share a stream, so the last one is remembered. */
    uint64_t known_tag = 0;
    const uint64_t *key = key_of(decoder, 0);
    size_t key_words = plain_key_words(key);
    for (stop = stop < end ? stop : end;
         position < stop && count < RING_BATCH_RECORDS && used < RING_BATCH_WORDS; position++) {
        uint64_t tag, step;
        struct text content;
        status = DECODER_MALFORMED;
        if (unlikely(!take_number(&unread, &tag)))
            break;
        if (tag != known_tag) {
            if (unlikely(tag & 1)) {
                decoder->at = unread.at;
                if ((status = take_stream(decoder, tag >> 1)))
                    break;
                unread.at = decoder->at;
                status = DECODER_MALFORMED;
            }
            known_tag = tag & ~UINT64_C(1);
            key_words = plain_key_words(key = key_of(decoder, tag >> 1));
        }
        if (unlikely(!take_number(&unread, &step) || !take_text(&unread, &content)))
            break;
        time_ns = (int64_t)((uint64_t)time_ns + (step >> 1 ^ -(step & 1)));
        status = DECODER_OK;
        if (position < from)
            continue;
        if (likely(key_words && content.length <= SHORT_DELTA_BYTES &&
                   used + key_words + SHORT_DELTA_SPARE_WORDS <= batch->word_capacity)) {
            put_short_delta(batch->words + used, key, key_words, time_ns, content);
            batch->lengths[count] = (uint32_t)((1 + key_words) * 8 + content.length);
            used += 1 + key_words + ring_words(content.length);
        } else {
            if ((status = put_record(batch, count, used, key, time_ns, content)))
                break;
            used += ring_words(batch->lengths[count]);
        }
        count++;
    }
    batch->count = count;
    decoder->left = status ? 0 : decoder->left - (uint32_t)(position - decoder->position);
    decoder->position = position;
    decoder->at = unread.at;
    decoder->time_ns = time_ns;
    return status;
}

void decoder_free(struct decoder *decoder) {
    buffer_free(&decoder->key_places);
    buffer_free(&decoder->keys);
}
