/* Moves records from a ring to a writer, and keeps the producer from getting a ring ahead. */
#define _POSIX_C_SOURCE 200809L
#include "journal/saver.h"

#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clock.h"
#include "journal/scanner.h"
#include "wake.h"

/* The thread looks this often, so that the producer need not wake it for each event. */
#define POLL_NS 8000000
#define RETRY_NS 25000000
/* After this many looks have found nothing, the thread sleeps longer and the next event wakes
 * it. */
#define IDLE_POLLS 64
#define DOZE_NS 250000000

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static struct saver *savers;

static void before_fork(void) {
    pthread_mutex_lock(&list_lock);
    atomic_fetch_add(&fork_steps, 1);
}

static void after_fork(void) {
    atomic_fetch_add(&fork_steps, 1);
    pthread_mutex_unlock(&list_lock);
}

/* A child that kept a marker's lock would make its dead parent look alive. */
static void after_fork_in_child(void) {
    for (; savers; savers = savers->next)
        writer_let_go(&savers->writer);
    after_fork();
}

static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

struct saver *saver_new(struct ring ring, const char *ring_path, bool waits) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    struct saver *self = aligned_alloc(alignof(struct saver), sizeof *self);
    if (!self)
        return NULL;
    memset(self, 0, sizeof *self);
    self->waits = waits;
    self->reader.ring = ring;
    self->link = link_of(&ring);
    memcpy(self->folder, self->link->folder, sizeof self->folder - 1);
    snprintf(self->ring_path.text, sizeof self->ring_path.text, "%s", ring_path);
    self->writer.folder = self->folder;
    self->writer.settings = self->link->settings;
    self->writer.label = self->link->label;
    self->writer.label.producer[JOURNAL_ID_BYTES - 1] = 0;
    self->writer.enforces_retention = true;
    writer_init(&self->writer);
    pthread_mutex_lock(&list_lock);
    self->next = savers;
    savers = self;
    pthread_mutex_unlock(&list_lock);
    return self;
}

void saver_free(struct saver *self) {
    if (self->has_thread)
        pthread_join(self->thread, NULL);
    pthread_mutex_lock(&list_lock);
    struct saver **place = &savers;
    while (*place != self)
        place = &(*place)->next;
    *place = self->next;
    pthread_mutex_unlock(&list_lock);
    writer_let_go(&self->writer);
    encoder_free(&self->writer.encoder);
    ring_batch_free(&self->batch);
    free(self);
}

int saver_join(struct saver *self) {
    struct journal_writer *writer = &self->writer;
    if (writer->membership.serial)
        return 0;
    struct stat marker;
    int error = writer_join(writer, self->ring_path.text);
    if (error)
        return error;
    memcpy(self->link->label.journal, writer->label.journal, JOURNAL_ID_BYTES);
    self->link->marker_inode = fstat(writer->membership.marker_fd, &marker) ? 0 : marker.st_ino;
    /* The serial comes last, since other processes take it to mean that the rest is there. */
    __atomic_store_n(&self->link->serial, writer->membership.serial, __ATOMIC_RELEASE);
    return 0;
}

static void publish_progress(struct saver *self) {
    /* Relaxed, since only this thread writes it. */
    if (atomic_load_explicit(&self->saved, memory_order_relaxed) == self->writer.written)
        return;
    /* Pairs with the load in saver_has_room: our copies are made before the producer overwrites. */
    atomic_store(&self->saved, self->writer.written);
    wake_readers(&self->progress);
}

/* Write all records below `head` to the file. */
static int save_up_to(struct saver *self, uint64_t head) {
    struct ring_batch *batch = &self->batch;
    int error = saver_join(self);
    while (!error && (batch->index < batch->count || self->reader.next < head)) {
        if (batch->index < batch->count) {
            uint64_t position = self->reader.next - (batch->count - batch->index);
            error = writer_add(&self->writer, batch, position);
            publish_progress(self);
            continue;
        }
        /* The read may go past `head`. Otherwise a thread that is lapped again and again would only
         * skip records, and never write any. */
        enum ring_read_status status = ring_read(&self->reader, UINT64_MAX, batch);
        if (batch->lost)
            atomic_store(&self->lost_until, self->reader.next - (batch->count - batch->index));
        error = status == RING_DAMAGED ? EILSEQ : status == RING_NO_MEMORY ? ENOMEM : 0;
    }
    if (!error)
        error = writer_flush(&self->writer);
    publish_progress(self);
    return error;
}

static int sync_if_due(struct saver *self) {
    struct journal_writer *writer = &self->writer;
    uint64_t synced = atomic_load(&self->synced);
    if (writer->settings.fsync_ns < 0 || synced == writer->written)
        return 0;
    int64_t now_ns = clock_monotonic_ns();
    if (atomic_load(&self->sync_wanted) <= synced &&
        now_ns - self->synced_ns < writer->settings.fsync_ns)
        return 0;
    self->synced_ns = now_ns;
    int error = writer_sync(writer);
    if (!error && !writer->sync_has_failed)
        atomic_store(&self->synced, writer->written);
    return error;
}

static void note_outcome(struct saver *self, int error) {
    if (self->writer.sync_has_failed)
        atomic_store(&self->lost_until, self->writer.written);
    self->writer.sync_has_failed = false;
    if (error && !atomic_load(&self->is_failing)) {
        atomic_store(&self->last_error, error);
        atomic_fetch_add(&self->failures, 1);
        atomic_store(&self->checkpoint, 0);
    }
    atomic_store(&self->is_failing, error != 0);
    const struct ring *ring = &self->reader.ring;
    if (!error && self->writer.written >= ring_tail(ring))
        atomic_store(&self->has_stalled, false);
    wake_readers(&self->progress);
}

static int seal(struct saver *self, uint64_t length, enum journal_ending ending) {
    int error = writer_seal(&self->writer, length, ending);
    if (!error)
        __atomic_store_n(&self->link->is_saved, 1, __ATOMIC_RELEASE);
    return error;
}

static void finish(struct saver *self) {
    uint64_t head = ring_head(&self->reader.ring);
    int error = save_up_to(self, head);
    if (!error && !(error = seal(self, head, JOURNAL_CLOSED)))
        atomic_store(&self->synced, head);
    struct stat marker;
    int fd = self->writer.membership.marker_fd;
    if (error && fd >= 0 && fstat(fd, &marker) == 0 && marker.st_nlink == 0)
        self->link->is_saved = 1; /* Its folder was removed, so nobody could ever save it. */
    writer_let_go(&self->writer);
    note_outcome(self, error);
    atomic_store(&self->has_finished, true);
    wake_readers(&self->progress);
}

static void *run(void *argument) {
    struct saver *self = argument;
    for (int idle = 0;;) {
        uint32_t ticket = wake_arm(&self->work);
        if (atomic_load(&self->is_closing))
            break;
        uint64_t head = ring_head(&self->reader.ring);
        idle = head != self->writer.written ? 0 : idle + (idle <= IDLE_POLLS);
        int error = save_up_to(self, head);
        if (!error && !(error = sync_if_due(self)))
            error = writer_age(&self->writer);
        note_outcome(self, error);
        /* One more short sleep follows, in case an event had already passed the old checkpoint. */
        if (idle == IDLE_POLLS)
            atomic_store(&self->checkpoint, 0);
        wake_wait(&self->work, ticket, error ? RETRY_NS : idle > IDLE_POLLS ? DOZE_NS : POLL_NS);
        if (atomic_load(&self->work) != ticket)
            idle = 0;
    }
    finish(self);
    return NULL;
}

/* The thread blocks all signals, which belong to the application. */
static int start_thread(struct saver *self) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&self->thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    self->has_thread = !error;
    return error;
}

void saver_wake(struct saver *self) {
    if (self->has_thread || atomic_load(&self->has_finished)) {
        wake_readers(&self->work);
        return;
    }
    int error = start_thread(self);
    if (error) {
        note_outcome(self, error);
        atomic_store(&self->has_finished, atomic_load(&self->is_closing));
    }
}

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

bool saver_has_room(struct saver *self, const struct ring_writer *writer, uint64_t records,
                    uint64_t words) {
    const struct ring *ring = &writer->ring;
    uint64_t saved = atomic_load(&self->saved), arena_words = ring->arena_mask + 1;
    uint64_t free_records = 0, free_words = 0;
    if (saved >= writer->tail) {
        free_records = ring->capacity - (writer->head - saved);
        free_words = arena_words - ring_words_since(writer, saved);
    }
    /* A burst fills a ring within one sleep of the thread, so each quarter of a ring wakes it. */
    uint64_t stride = (ring->capacity + 3) / 4;
    bool must_wake = writer->head - self->woken_at_head >= stride ||
                     writer->position - self->woken_at_position >= arena_words / 4;
    uint64_t spare = must_wake ? stride : self->woken_at_head + stride - writer->head;
    if (records <= free_records && words <= free_words)
        spare = smaller(spare,
                        smaller(free_records - records, (free_words - words) / SAVER_QUICK_WORDS));
    else if (self->waits && !atomic_load(&self->is_failing) && !atomic_load(&self->has_stalled))
        return false;
    /* The 1 is subtracted because the caller may not write its last record after all, and a larger
     * record must not use the room that was checked for that one. */
    if (!atomic_exchange(&self->checkpoint, writer->head + records + spare - 1) || must_wake) {
        self->woken_at_head = writer->head;
        self->woken_at_position = writer->position;
        saver_wake(self);
    }
    return true;
}

/* Saves what the files lack. It begins a new part, so that no byte which a reader has seen
 * changes. */
static int save_rest(struct saver *self) {
    struct journal_writer *writer = &self->writer;
    struct stored_end end = {0};
    writer->enforces_retention = false;
    int error = 0;
    if ((writer->membership.serial = self->link->serial))
        error = journal_find_end(self->folder, writer->membership.serial, &end);
    const struct ring *ring = &self->reader.ring;
    uint64_t head = ring_head(ring);
    writer->next_part = end.next_part;
    writer->written = self->reader.next = end.position;
    if (!error)
        error = save_up_to(self, head);
    /* If the ring is damaged, we keep what could be read, and the rest counts as lost. */
    if (error && error != EILSEQ)
        return error;
    uint64_t length = head > INT64_MAX / 2 || head < end.claimed ? end.claimed : head;
    return seal(self, length > self->reader.next ? length : self->reader.next,
                ring_closed(ring) ? JOURNAL_CLOSED : JOURNAL_LOST);
}

int save_ended_ring(void *memory, size_t size, const char *ring_path) {
    struct ring ring;
    if (ring_attach(&ring, memory, size) != SEGMENT_OK || !ring.has_link)
        return EINVAL;
    struct saver *self = saver_new(ring, ring_path, false);
    if (!self)
        return ENOMEM;
    int error = save_rest(self);
    saver_free(self);
    return error;
}

int give_up_ring(void *memory, size_t size) {
    struct ring ring;
    if (ring_attach(&ring, memory, size) != SEGMENT_OK || !ring.has_link)
        return EINVAL;
    /* As in ring_begin, `tail` moves first, so that a reader who copies the zeros will know. */
    atomic_store(&ring.header->tail, ring_head(&ring));
    platform_release_pages((void *)ring.slots, link_of(&ring));
    return 0;
}
