/* The ring without Python: scripted cases, then threads that race on one small ring. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "record.h"
#include "utf8.h"
#include "wake.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define LONGEST 300

static void fail(const char *condition, int line) {
    fprintf(stderr, "ring_test.c:%d: %s\n", line, condition);
    exit(1);
}

static struct ring_writer new_ring(uint64_t capacity, uint64_t arena_bytes) {
    struct ring_writer writer;
    size_t size = ring_bytes(capacity, arena_bytes);
    void *memory = aligned_alloc(LINE_BYTES, size);
    CHECK(memory);
    ring_create(&writer, memset(memory, 0, size), capacity, arena_bytes);
    return writer;
}

/* Length and bytes both follow from the index, so a reader can tell a torn record. */
static size_t payload_of(uint64_t index, char *bytes) {
    uint64_t mixed = (index + 1) * UINT64_C(0x9E3779B97F4A7C15);
    size_t length = (mixed >> 40) % (index % 16 ? 24 : LONGEST);
    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)((mixed >> (i % 8 * 8)) + i);
    return length;
}

static void publish(struct ring_writer *writer) {
    char bytes[LONGEST];
    struct record record = {.time_ns = (int64_t)writer->head,
                            .run_id = {"run", 3},
                            .payload = {bytes, payload_of(writer->head, bytes)}};
    record_write(writer, &record);
}

struct tally {
    struct ring_reader reader;
    uint64_t received, missed;
};

static enum ring_read_status read_and_check(struct tally *tally, struct ring_batch *batch) {
    enum ring_read_status status = ring_read(&tally->reader, UINT64_MAX, batch);
    CHECK(status != RING_DAMAGED && status != RING_NO_MEMORY);
    tally->missed += batch->lost;
    for (; batch->index < batch->count; batch->index++, tally->received++) {
        char expected[LONGEST];
        struct record record;
        uint64_t index = tally->received + tally->missed;
        uint32_t length = batch->lengths[batch->index];
        CHECK(record_parse(batch->words + batch->offset, length, &record));
        CHECK((uint64_t)record.time_ns == index);
        CHECK(record.payload.length == payload_of(index, expected));
        CHECK(memcmp(record.payload.bytes, expected, record.payload.length) == 0);
        batch->offset += ring_words(length);
    }
    CHECK(tally->received + tally->missed == tally->reader.next);
    return status;
}

static struct tally drain(const struct ring_writer *writer) {
    struct tally tally = {.reader.ring = writer->ring};
    struct ring_batch batch = {0};
    while (read_and_check(&tally, &batch) != RING_EMPTY)
        continue;
    ring_batch_free(&batch);
    return tally;
}

static void test_capacity_is_exact(void) {
    struct ring_writer writer = new_ring(5, 1 << 16);
    for (int i = 0; i < 1000; i++)
        publish(&writer);
    CHECK(drain(&writer).received == 5 && drain(&writer).missed == 995);
    free(writer.ring.header);
}

static void test_the_arena_keeps_all_that_fits_when_positions_wrap(void) {
    struct ring_writer writer = new_ring(1000, 1024);
    writer.position = writer.tail_position = UINT32_MAX - 1000;
    for (int i = 0; i < 2000; i++) {
        publish(&writer);
        char bytes[LONGEST];
        uint64_t fit = 0;
        for (size_t words = 0; fit < writer.head; fit++)
            if ((words += 3 + ring_words(payload_of(writer.head - 1 - fit, bytes))) > 128)
                break;
        CHECK(drain(&writer).received == fit);
    }
    free(writer.ring.header);
}

static void test_a_writer_that_died_in_a_record_shows_none_of_it(void) {
    struct ring_writer writer = new_ring(2, 1024);
    publish(&writer);
    publish(&writer);
    struct ring_draft draft = ring_begin(&writer, 16);
    ring_put_word(&draft, 99);
    CHECK(drain(&writer).received == 1 && drain(&writer).missed == 1);
    free(writer.ring.header);
}

static bool mends_to(const char *given, const char *expected) {
    char bytes[16];
    return utf8_mend((unsigned char *)strcpy(bytes, given), strlen(given)) &&
           strcmp(bytes, expected ? expected : given) == 0;
}

static void test_utf8(void) {
    CHECK(mends_to("a\xC3\xA9\xF0\x9F\x99\x82", NULL));
    CHECK(mends_to("\xED\xB0\x80", "\xEF\xBF\xBD"));
    const char *malformed[] = {"\x80", "\xC0\x80", "\xE0\x80\x80", "\xF4\x90\x80\x80", "\xE2\x82"};
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        CHECK(!mends_to(malformed[i], NULL));
}

static _Atomic uint32_t wake;

static void *read_to_the_end(void *argument) {
    struct tally *tally = argument;
    const struct ring *ring = &tally->reader.ring;
    struct ring_batch batch = {0};
    for (;;) {
        bool closed = ring_closed(ring);
        if (read_and_check(tally, &batch) != RING_EMPTY)
            continue;
        if (closed)
            break;
        uint32_t ticket = wake_arm(&wake);
        /* So long that a lost wake-up fails the test by its timeout. */
        if (ring_head(ring) == tally->reader.next && !ring_closed(ring))
            wake_wait(&wake, ticket, INT64_C(3600000000000));
    }
    ring_batch_free(&batch);
    return NULL;
}

static void test_racing_readers(uint64_t capacity, uint64_t arena_bytes, uint64_t events) {
    struct ring_writer writer = new_ring(capacity, arena_bytes);
    struct tally tallies[2] = {{.reader.ring = writer.ring}, {.reader.ring = writer.ring}};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        CHECK(pthread_create(&threads[i], NULL, read_to_the_end, &tallies[i]) == 0);
    while (writer.head < events) {
        publish(&writer);
        wake_readers(&wake);
    }
    ring_close(&writer);
    wake_readers(&wake);
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        CHECK(tallies[i].received > 0 && tallies[i].received + tallies[i].missed == events);
    }
    free(writer.ring.header);
}

int main(void) {
    test_capacity_is_exact();
    test_the_arena_keeps_all_that_fits_when_positions_wrap();
    test_a_writer_that_died_in_a_record_shows_none_of_it();
    test_utf8();
    test_racing_readers(2, 1024, 200000);
    test_racing_readers(64, 1024, 200000);
    test_racing_readers(16, 1 << 16, 200000);
    puts("ok");
    return 0;
}
