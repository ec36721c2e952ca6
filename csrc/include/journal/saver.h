/* Saves a ring into a journal: on a thread while its producer lives, or at once after its death.
 *
 * The producer overwrites no record at or above `saved`, unless the journal has failed it. */
#ifndef PYOBSERVER_JOURNAL_SAVER_H
#define PYOBSERVER_JOURNAL_SAVER_H

#include <pthread.h>

#include "journal/writer.h"
#include "ring.h"

/* A ring that has a journal ends with this link, which tells any process where and how to save the
 * ring. The producer fills it in before the ring can be found. Whoever saves the ring writes the
 * last three fields. */
struct journal_link {
    struct journal_label label;
    struct journal_settings settings;
    char folder[JOURNAL_MAX_FOLDER_BYTES];
    uint64_t marker_inode;
    uint64_t serial;   /* 0 while the disk has had no room for a marker */
    uint64_t is_saved; /* 1 once the producer is sealed, and so the ring may be removed */
};
_Static_assert(sizeof(struct journal_link) <= RING_LINK_BYTES, "the layout is fixed");

/* A quick record has at most this many words. The producer writes those without checking
 * `saved`. */
#define SAVER_QUICK_WORDS 32

struct saver {
    /* The producer may write quick records while its `head` is below this. The thread sets it to 0
     * before a long sleep and after a failure, so that the producer's next event checks on the
     * thread. */
    alignas(LINE_BYTES) shared_word checkpoint;
    /* Only the producer uses these. */
    bool waits;
    bool has_thread;
    uint64_t woken_at_head;
    uint32_t woken_at_position;
    pthread_t thread;

    /* The producer writes these, and then wakes `work`. */
    alignas(LINE_BYTES) _Atomic uint32_t work;
    shared_word sync_wanted; /* a position that is to be synced before the interval is over */
    _Atomic bool is_closing;
    _Atomic bool has_stalled; /* nobody waits until the thread has caught up, and clears this */

    /* The thread writes these, and then wakes `progress`. */
    alignas(LINE_BYTES) _Atomic uint32_t progress;
    shared_word saved;
    shared_word synced;
    shared_word lost_until; /* the position after the latest record that the journal lacks */
    shared_word failures;   /* how often the disk has begun to fail */
    _Atomic int last_error;
    _Atomic bool is_failing;
    _Atomic bool has_finished;

    /* Only the thread uses the rest. */
    alignas(LINE_BYTES) struct ring_reader reader;
    struct journal_link *link;
    int64_t synced_ns;
    struct saver *next; /* in the list of this process's savers */
    char folder[JOURNAL_MAX_FOLDER_BYTES];
    struct path ring_path;
    struct ring_batch batch;
    struct journal_writer writer;
};

static inline struct journal_link *link_of(const struct ring *ring) {
    return (struct journal_link *)(ring->arena + ring->arena_mask + 1);
}

/* `ring` must stay mapped writable until the saver is freed. Returns NULL if there is no memory. */
struct saver *saver_new(struct ring ring, const char *ring_path, bool waits);

/* Join the journal. If this fails, the thread goes on trying. */
int saver_join(struct saver *saver);

/* The producer calls this to ask whether it may write that much now. The first call starts the
 * thread. */
bool saver_has_room(struct saver *saver, const struct ring_writer *writer, uint64_t records,
                    uint64_t words);

/* Wake the thread. If `is_closing` is set, it saves the rest, seals the producer and ends. */
void saver_wake(struct saver *saver);

/* Call this only if the saver has no thread, or `has_finished` is set. */
void saver_free(struct saver *saver);

/* Save and seal a ring that has ended. The caller holds the lock of its marker, if it has one. */
int save_ended_ring(void *memory, size_t size, const char *ring_path);

/* Free the memory of an ended ring's records. Whoever saves it then counts them as lost. */
int give_up_ring(void *memory, size_t size);

#endif
