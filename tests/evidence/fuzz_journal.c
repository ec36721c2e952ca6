/* libFuzzer's input damages a good part and its index, in the working directory. Checksums are
 * mostly mended afterwards, or the damage would never reach the decoder. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <unistd.h>

#include "journal/reader.h"
#include "journal/writer.h"

#define CHECK(condition) ((condition) ? (void)0 : abort())
#define BLOCKS 6
#define RECORDS 8
/* Every other block is followed by a loss, which ends its chapter. */
#define LENGTH (BLOCKS * RECORDS + BLOCKS / 2)

static const struct part_id part = {1, 0};
static struct buffer good_part, good_index;

static void write_block(struct journal_writer *writer, uint64_t position) {
    uint64_t words[RECORDS * 16];
    struct ring_batch batch = {.words = words};
    struct ring_draft draft = {(shared_word *)words, UINT32_MAX, 0};
    for (uint64_t i = position; i < position + RECORDS; i++) {
        struct record record = {.time_ns = (int64_t)i * 1000,
                                .form = (uint8_t)(i % 4),
                                .flags = i % 3 ? 0 : RECORD_RELAYED,
                                .run_id = {"run-0123456", 8 + position / 20},
                                .producer = {"1-abc", 5},
                                .kind = {"run.start", 9},
                                .payload = {"\"parent_run_id\":\"r\"", 3 + i % 17}};
        record_put(&draft, &record);
        batch.lengths[batch.count++] = (uint32_t)record_bytes(&record);
    }
    CHECK(!writer_add(writer, &batch, position) && !writer_flush(writer));
}

/* A short run of the fuzzer seldom reaches this case, so it is always tried. */
static void check_that_only_text_has_tokens(void) {
    static const char body[7 + BUFFER_SLACK] = {1, RECORD_THINKING, RECORD_TOKENS};
    struct decoder decoder = {0};
    struct ring_batch batch = {0};
    decoder_begin_block(&decoder, &(struct block_header){.body_bytes = 7, .count = 1}, body);
    CHECK(decoder_take(&decoder, 0, UINT64_MAX, &batch) == DECODER_MALFORMED);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    check_that_only_text_has_tokens();
    static struct journal_writer writer = {.folder = ".", .settings.fsync_ns = -1};
    writer_init(&writer);
    CHECK(!writer_join(&writer, "ring") && writer.membership.serial == part.serial);
    for (uint64_t i = 0; i < BLOCKS; i++)
        write_block(&writer, i * RECORDS + i / 2);
    CHECK(!writer_seal(&writer, LENGTH, JOURNAL_CLOSED));
    CHECK(!index_rebuild(".", part.serial, part.number));
    CHECK(!read_into(&good_part, part_path(".", part), 0, 1 << 20));
    CHECK(!read_into(&good_index, index_path(".", part), 0, 1 << 20) && good_index.length);
    return 0;
}

static void mend_blocks(char *bytes, size_t length) {
    struct block_header header;
    for (size_t at = JOURNAL_LABELS_BYTES; at + sizeof header <= length;
         at += sizeof header + header.body_bytes) {
        memcpy(&header, bytes + at, sizeof header);
        if (header.body_bytes <= length - at - sizeof header)
            header.body_crc = crc32c(0, bytes + at + sizeof header, header.body_bytes);
        header.header_crc = block_header_crc(&header, part, at);
        memcpy(bytes + at, &header, sizeof header);
    }
}

static void mend_entries(char *bytes, size_t length) {
    struct index_entry entry;
    for (size_t at = 0, size; at + sizeof entry <= length; at += size) {
        memcpy(&entry, bytes + at, sizeof entry);
        if ((size = sizeof entry + entry.key_count * sizeof(uint32_t)) > length - at)
            return;
        entry.crc = crc32c(place_crc(part, at), bytes + at + 4, size - 4);
        memcpy(bytes + at, &entry, sizeof entry);
    }
}

static void put_file(struct path path, const char *bytes, size_t length) {
    int fd = open_file(path, O_WRONLY | O_CREAT);
    CHECK(!write_at(fd, bytes, length, 0) && !ftruncate(fd, (off_t)length) && !close(fd));
}

/* Returns how many positions were read or counted as lost. A reader that hangs is a timeout. */
static uint64_t read_from(uint64_t next, struct index_query query) {
    struct journal_reader *reader = journal_reader_new(".", part, query);
    struct ring_batch batch = {0};
    uint64_t accounted = 0;
    for (enum ring_read_status status = RING_AGAIN; status != RING_EMPTY;) {
        uint64_t before = next;
        status = journal_read(reader, &next, LENGTH, LENGTH, &batch);
        CHECK(status <= RING_AGAIN && next >= before + batch.lost + batch.count && next <= LENGTH);
        reader->damage.offset = reader->wants_index = 0;
        accounted += batch.lost + batch.count;
        const uint64_t *words = batch.words;
        struct record record;
        for (uint32_t i = 0; i < batch.count; words += ring_words(batch.lengths[i++]))
            CHECK(record_parse(words, batch.lengths[i], &record));
    }
    CHECK(next == LENGTH);
    ring_batch_free(&batch);
    journal_reader_free(reader);
    return accounted;
}

/* The files' buffers are roomy, so only a body of its exact size shows a small overrun. */
static void decode_as_body(const uint8_t *input, size_t length) {
    char *body = memcpy(calloc(1, length + BUFFER_SLACK), input, length);
    struct decoder decoder = {0};
    struct ring_batch batch = {0};
    decoder_begin_block(&decoder, &(struct block_header){.body_bytes = length, .count = 99}, body);
    decoder_take(&decoder, 1, UINT64_MAX, &batch);
    CHECK(decoder.at <= decoder.end);
    decoder_free(&decoder);
    ring_batch_free(&batch);
    free(body);
}

/* The input is a byte of options, a byte to cut by, and then edits of three bytes each. */
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t count) {
    decode_as_body(input, count);
    if (count < 2)
        return 0;
    size_t size = good_part.length + good_index.length;
    char *bytes = memcpy(malloc(size), good_part.bytes, good_part.length);
    char *index = memcpy(bytes + good_part.length, good_index.bytes, good_index.length);
    for (size_t at = 2; at + 3 <= count; at += 3)
        bytes[(size_t)(input[at] << 8 | input[at + 1]) % size] = (char)input[at + 2];
    if (input[0] & 3) {
        mend_blocks(bytes, good_part.length);
        mend_entries(index, good_index.length);
    }
    put_file(part_path(".", part), bytes, good_part.length - (input[0] & 4 ? input[1] : 0));
    put_file(index_path(".", part), index, good_index.length);
    free(bytes);

    struct index_query all = {.since_ns = INT64_MIN}, some = {.since_ns = 20000};
    query_for_run(&some, (struct text){"run-01234", 9}, true);
    uint64_t start = input[0] >> 3;
    struct stored_end end;
    CHECK(read_from(0, all) == LENGTH && read_from(start, all) == LENGTH - start);
    read_from(start, some);
    CHECK(!journal_find_end(".", part.serial, &end) && end.position <= end.claimed);
    CHECK(!index_rebuild(".", part.serial, part.number));
    read_from(0, some);
    return 0;
}
