/* libFuzzer's input damages a good ring, which is then read as a subscription reads it. */
#include <stdlib.h>

#include "tokens.h"
#include "utf8.h"

#define CAPACITY 16
#define ARENA_BYTES 1024

static void fill(void *memory) {
    struct ring_writer writer;
    ring_create(&writer, memory, CAPACITY, ARENA_BYTES);
    for (int i = 0; i < 24; i++) {
        struct record record = {.form = (uint8_t)(i % 4),
                                .flags = i % 3 ? 0 : RECORD_RELAYED,
                                .run_id = {"run", 3},
                                .producer = {"1-abc", 5},
                                .kind = {"custom", 6},
                                .payload = {"\xE6\x97\xA5 and more text", (size_t)(3 + i % 12)}};
        record_write(&writer, &record);
    }
}

/* Every text must lie within its own record, which is more than a sanitizer could tell. */
static void check_within(struct text text, const uint64_t *words, size_t length) {
    const char *start = (const char *)words;
    if (text.length && (text.bytes < start || text.length > length ||
                        (size_t)(text.bytes - start) > length - text.length))
        abort();
}

static void parse_all(struct ring_batch *batch) {
    for (; batch->index < batch->count; batch->index++) {
        const uint64_t *words = batch->words + batch->offset;
        size_t length = batch->lengths[batch->index];
        batch->offset += ring_words(length);
        struct record record;
        if (!record_parse(words, length, &record))
            continue;
        struct text texts[] = {record.run_id, record.producer, record.kind, record.payload};
        for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
            check_within(texts[i], words, length);
        struct tokens tokens;
        if (!tokens_take(record.flags, &record.payload, &tokens))
            continue;
        check_within((struct text){(const char *)tokens.words, tokens.count * 8}, words, length);
        check_within(record.payload, words, length);
        utf8_mend((unsigned char *)record.payload.bytes, record.payload.length);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *edits, size_t count) {
    size_t size = ring_bytes(CAPACITY, ARENA_BYTES);
    uint8_t *memory = memset(aligned_alloc(LINE_BYTES, size), 0, size);
    fill(memory);
    for (; count >= 3; edits += 3, count -= 3)
        memory[(size_t)(edits[0] << 8 | edits[1]) % size] = edits[2];

    struct ring_reader reader = {0};
    struct ring_batch batch = {0};
    if (ring_attach(&reader.ring, memory, size) == SEGMENT_OK) {
        enum ring_read_status status;
        /* Nobody writes, so a reader that does not come to an end shows as a timeout. */
        while ((status = ring_read(&reader, UINT64_MAX, &batch)) == RING_RECORDS ||
               status == RING_AGAIN)
            parse_all(&batch);
    }
    ring_batch_free(&batch);
    free(memory);
    return 0;
}
