/* Decides where blocks, chapters and parts end, and writes them. */
#define _POSIX_C_SOURCE 200809L
#include "journal/writer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clock.h"
#include "journal/retention.h"

/* Damage loses a whole block, so blocks are small. A record takes at least 3 bytes, so a block's
 * count of records fits 16 bits. */
#define BLOCK_BYTES (32 << 10)
/* A search for a run reads whole chapters, so this bounds its cost. */
#define CHAPTER_BYTES (1 << 20)
/* Retention deletes whole parts, so the open ones together get about an eighth of `max_bytes`. */
#define MAX_PART_BYTES (64 << 20)
#define MIN_PART_BYTES 2048
#define PARTS_IN_MAX_BYTES 8
#define PARTS_IN_MAX_AGE 4
#define MIN_ENFORCE_NS 20000000
#define MAX_ENFORCE_NS INT64_C(60000000000)

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : value;
}

static struct part_id open_part_id(const struct journal_writer *self) {
    return (struct part_id){self->membership.serial, self->next_part - 1};
}

static struct index_entry *chapter(struct journal_writer *self) {
    return &self->encoder.summary.entry;
}

void writer_init(struct journal_writer *self) {
    atomic_init(&self->fd, -1);
    atomic_init(&self->membership.marker_fd, -1);
}

static void close_once(_Atomic int *fd) {
    int open_fd = atomic_exchange(fd, -1);
    if (open_fd >= 0)
        close(open_fd);
}

void writer_let_go(struct journal_writer *self) {
    close_once(&self->fd);
    close_once(&self->membership.marker_fd);
}

static void enforce_retention(struct journal_writer *self) {
    if (!self->enforces_retention || !(self->settings.max_bytes || self->settings.max_age_ns))
        return;
    self->enforced_ns = clock_monotonic_ns();
    self->membership.open_producers =
        retention_enforce(self->folder, self->settings.max_bytes, self->settings.max_age_ns);
}

/* An entry that cannot be written is left out, and readers then search that chapter. */
static void index_chapter(struct journal_writer *self) {
    if (self->fd < 0 || chapter(self)->begin == chapter(self)->end ||
        chapter(self)->end <= INDEX_MIN_PART_BYTES)
        return;
    struct buffer entry = {0};
    struct part_id part = open_part_id(self);
    int fd = open_file(index_path(self->folder, part), O_WRONLY | O_CREAT);
    if (fd >= 0 && summary_finish(&self->encoder.summary, part, self->index_bytes, &entry) &&
        !write_at(fd, entry.bytes, entry.length, self->index_bytes))
        self->index_bytes += entry.length;
    if (fd >= 0)
        close(fd);
    buffer_free(&entry);
}

static int sync_and_close(int fd) {
    int error = fd < 0 || (fsync(fd) < 0 && errno != EINVAL) ? errno : 0;
    if (fd >= 0)
        close(fd);
    return error;
}

int writer_sync(struct journal_writer *self) {
    int error = self->has_unsynced_blocks && fsync(self->fd) < 0 ? errno : 0;
    /* The kernel reports such a failure once, and may have thrown the pages away. */
    self->sync_has_failed |= error != 0;
    self->has_unsynced_blocks = false;
    if (!error && self->has_unsynced_names) {
        error = sync_and_close(open_file(path_in(self->folder, ".", ""), O_RDONLY));
        self->has_unsynced_names = error != 0;
    }
    return error;
}

static int close_part(struct journal_writer *self) {
    int error = self->settings.fsync_ns >= 0 ? writer_sync(self) : 0;
    if (!error) {
        index_chapter(self);
        self->has_unsynced_blocks = false;
        close_once(&self->fd);
    }
    return error;
}

static uint64_t part_limit(const struct journal_writer *self) {
    uint64_t producers = self->membership.open_producers ? self->membership.open_producers : 1;
    uint64_t share = self->settings.max_bytes / PARTS_IN_MAX_BYTES / producers;
    return self->settings.max_bytes
               ? (uint64_t)clamp((int64_t)share, MIN_PART_BYTES, MAX_PART_BYTES)
               : MAX_PART_BYTES;
}

/* A part appears with its label whole, or not at all. */
static int open_part(struct journal_writer *self, uint64_t position) {
    struct path draft = path_in(self->folder, self->label.producer, ".journal-draft");
    struct part_id part = {self->membership.serial, self->next_part};
    self->label.first_position = position;
    self->label.limit_bytes = part_limit(self);
    unlink(draft.text); /* A producer that was killed may have left it linked to its marker. */
    int fd = open_file(draft, O_WRONLY | O_CREAT | O_EXCL);
    if (fd < 0)
        return errno;
    int error = write_label(fd, self->label);
    if (!error && rename(draft.text, part_path(self->folder, part).text) < 0)
        error = errno;
    if (error) {
        close(fd);
        unlink(draft.text);
        return error;
    }
    atomic_store(&self->fd, fd);
    self->next_part++;
    self->index_bytes = 0;
    self->part_opened_ns = clock_monotonic_ns();
    self->has_unsynced_names = true;
    encoder_begin_chapter(&self->encoder, JOURNAL_LABELS_BYTES, position);
    enforce_retention(self);
    return 0;
}

int writer_join(struct journal_writer *self, const char *ring_path) {
    int error = catalog_join(self->folder, &self->label, ring_path, &self->membership);
    if (!error)
        open_part(self, 0); /* If this fails, the first block tries again. */
    return error;
}

static bool is_deleted(int fd) {
    struct stat status;
    return fd >= 0 && fstat(fd, &status) == 0 && status.st_nlink == 0;
}

static bool must_leave_part(struct journal_writer *self) {
    int64_t max_age_ns = self->settings.max_age_ns;
    if (chapter(self)->end == JOURNAL_LABELS_BYTES)
        return false;
    return chapter(self)->end + self->index_bytes >= self->label.limit_bytes ||
           (max_age_ns &&
            clock_monotonic_ns() - self->part_opened_ns > max_age_ns / PARTS_IN_MAX_AGE);
}

/* Choose the part and the chapter for the next block, which begins at `position`. */
static int place_block(struct journal_writer *self, uint64_t position) {
    bool is_gone = is_deleted(self->fd);
    if ((is_gone || self->fd < 0) && is_deleted(self->membership.marker_fd))
        return ENOENT; /* The folder has been removed, and writing on would hide that. */
    if (self->fd >= 0 && (is_gone || must_leave_part(self))) {
        int error = close_part(self);
        if (error)
            return error;
    }
    if (self->fd < 0)
        return open_part(self, position);
    if (position != chapter(self)->end_position || encoder_is_crowded(&self->encoder) ||
        chapter(self)->end - chapter(self)->begin >= CHAPTER_BYTES) {
        index_chapter(self);
        encoder_begin_chapter(&self->encoder, chapter(self)->end, position);
    }
    return 0;
}

/* A block that failed is written again with the same bytes, so no reader sees two versions. */
static int write_block(struct journal_writer *self, enum journal_ending ending) {
    struct encoder *encoder = &self->encoder;
    if (!self->block_is_finished && !encoder_finish_block(encoder, open_part_id(self), ending))
        return ENOMEM;
    self->block_is_finished = true;
    int error = write_at(self->fd, encoder->block.bytes, encoder->block.length, chapter(self)->end);
    if (error)
        return error;
    encoder_next_block(encoder);
    self->written = chapter(self)->end_position;
    self->block_is_finished = false;
    self->has_unsynced_blocks = true;
    return 0;
}

int writer_flush(struct journal_writer *self) {
    return self->encoder.count ? write_block(self, JOURNAL_OPEN) : 0;
}

int writer_add(struct journal_writer *self, struct ring_batch *batch, uint64_t position) {
    struct encoder *encoder = &self->encoder;
    if (encoder->count &&
        (self->block_is_finished || position != chapter(self)->end_position + encoder->count))
        return writer_flush(self);
    int error = encoder->count ? 0 : place_block(self, position);
    if (error)
        return error;
    int64_t room =
        (int64_t)self->label.limit_bytes - (int64_t)(chapter(self)->end + self->index_bytes);
    switch (encoder_add(encoder, batch, (size_t)clamp(room, 0, BLOCK_BYTES))) {
    case ENCODER_FULL:
        return writer_flush(self);
    case ENCODER_BAD_RECORD:
        batch->offset += ring_words(batch->lengths[batch->index++]);
        return 0;
    case ENCODER_NO_MEMORY:
        return ENOMEM;
    default:
        return 0;
    }
}

int writer_age(struct journal_writer *self) {
    int64_t max_age_ns = self->settings.max_age_ns;
    int64_t interval_ns = clamp(max_age_ns / PARTS_IN_MAX_AGE, MIN_ENFORCE_NS, MAX_ENFORCE_NS);
    if (!max_age_ns || self->encoder.count ||
        clock_monotonic_ns() - self->enforced_ns < interval_ns)
        return 0;
    enforce_retention(self);
    return place_block(self, self->written);
}

int writer_seal(struct journal_writer *self, uint64_t length, enum journal_ending ending) {
    int error = writer_flush(self);
    if (error || (error = place_block(self, length)) || (error = write_block(self, ending)) ||
        (error = close_part(self)) ||
        (error = catalog_seal(self->folder, self->membership.serial, length, ending)))
        return error;
    enforce_retention(self);
    return 0;
}
