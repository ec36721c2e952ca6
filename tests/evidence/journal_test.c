/* The journal without Python: a producer, its saving thread and two readers race on a small ring.
 * It writes into the working directory. */
#define _POSIX_C_SOURCE 200809L
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>

#include "journal/reader.h"
#include "journal/saver.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define CAPACITY 64
#define ARENA_BYTES 4096
#define EVENTS 20000
#define LONGEST 300

static void fail(const char *condition, int line) {
    fprintf(stderr, "journal_test.c:%d: %s\n", line, condition);
    exit(1);
}

/* All of a record follows from its position, so a reader can tell a wrong one. */
static struct record record_at(uint64_t position, char *bytes) {
    uint64_t mixed = (position + 1) * UINT64_C(0x9E3779B97F4A7C15);
    size_t length = (mixed >> 40) % (position % 16 ? 24 : LONGEST);
    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)((mixed >> (i % 8 * 8)) + i);
    return (struct record){.time_ns = (int64_t)mixed,
                           .turn = (int32_t)(position % 3),
                           .run_id = {"a long run id", 1 + position % 13},
                           .payload = {bytes, length}};
}

struct scene {
    const char *folder;
    bool waits;
    struct ring_writer writer;
    struct saver *saver;
};

static void check_records(const struct ring_batch *batch, uint64_t position) {
    const uint64_t *words = batch->count ? batch->words + batch->offset : NULL;
    for (uint32_t i = batch->index; i < batch->count; words += ring_words(batch->lengths[i++])) {
        char bytes[LONGEST];
        struct record found, wanted = record_at(position++, bytes);
        CHECK(record_parse(words, batch->lengths[i], &found));
        CHECK(found.time_ns == wanted.time_ns && found.turn == wanted.turn);
        CHECK(text_equals(found.run_id, wanted.run_id));
        CHECK(text_equals(found.payload, wanted.payload));
    }
}

/* Without a ring it reads the files alone. */
static void read_all(const struct scene *scene, const struct ring *ring, long nap_ns) {
    struct index_query all = {.since_ns = INT64_MIN};
    struct journal_reader *files = journal_reader_new(scene->folder, (struct part_id){1, 0}, all);
    struct ring_reader reader = {.ring = ring ? *ring : (struct ring){0}};
    struct ring_batch batch = {0};
    for (uint64_t position = 0; position < EVENTS;) {
        enum ring_read_status status =
            ring ? journal_catch_up(files, &reader, EVENTS, &batch)
                 : journal_read(files, &reader.next, EVENTS, EVENTS, &batch);
        CHECK(status <= RING_AGAIN);
        CHECK(!scene->waits || (!batch.lost && !files->damage.offset));
        files->damage.offset = files->wants_index = 0;
        check_records(&batch, position += batch.lost);
        CHECK((position += batch.count - batch.index) == reader.next);
        nanosleep(&(struct timespec){0, nap_ns}, NULL);
    }
    ring_batch_free(&batch);
    journal_reader_free(files);
}

static void *read_eagerly(void *scene) {
    read_all(scene, &((struct scene *)scene)->writer.ring, 0);
    return NULL;
}

static void *read_lazily(void *scene) {
    read_all(scene, &((struct scene *)scene)->writer.ring, 3000000);
    return NULL;
}

static void produce(struct scene *scene) {
    for (uint64_t position = 0; position < EVENTS; position++) {
        char bytes[LONGEST];
        struct record record = record_at(position, bytes);
        uint64_t words = ring_words(record_bytes(&record));
        /* As in the extension, a short record below the checkpoint asks nobody. */
        bool is_quick = words <= SAVER_QUICK_WORDS && position < scene->saver->checkpoint;
        while (!is_quick && !saver_has_room(scene->saver, &scene->writer, 1, words)) {
            saver_wake(scene->saver);
            sched_yield();
        }
        record_write(&scene->writer, &record);
    }
    ring_close(&scene->writer);
    scene->saver->is_closing = true;
    saver_wake(scene->saver);
    while (!scene->saver->has_finished)
        sched_yield();
}

static void race(const char *folder, bool waits) {
    struct scene scene = {.folder = folder, .waits = waits};
    size_t size = ring_bytes(CAPACITY, ARENA_BYTES) + RING_LINK_BYTES;
    void *memory = memset(aligned_alloc(LINE_BYTES, size), 0, size);
    ring_create(&scene.writer, memory, CAPACITY, ARENA_BYTES);
    ring_add_link(&scene.writer);
    struct journal_link *link = link_of(&scene.writer.ring);
    strcpy(link->folder, folder);
    strcpy(link->label.producer, "1-abc");
    /* This limit makes several parts, and deletes none. */
    link->settings = (struct journal_settings){.max_bytes = 1 << 20, .fsync_ns = -1};
    CHECK(mkdir(folder, 0700) == 0);
    CHECK((scene.saver = saver_new(scene.writer.ring, "ring", waits)) && !saver_join(scene.saver));

    pthread_t eager, lazy;
    CHECK(!pthread_create(&eager, NULL, read_eagerly, &scene));
    CHECK(!pthread_create(&lazy, NULL, read_lazily, &scene));
    produce(&scene);
    pthread_join(eager, NULL);
    pthread_join(lazy, NULL);
    saver_free(scene.saver);

    struct catalog_entry entry;
    CHECK(link->is_saved && !catalog_read(folder, 1, &entry));
    CHECK(entry.length == EVENTS && entry.ending == JOURNAL_CLOSED);
    CHECK(!waits || file_exists(part_path(folder, (struct part_id){1, 2})));
    read_all(&scene, NULL, 0);
    free(memory);
}

int main(void) {
    race("waiting", true);
    race("never-waiting", false);
    puts("ok");
}
