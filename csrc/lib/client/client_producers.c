/* Decides which producers the C reader follows. It maps new rings, and counts the events of rings
 * that were removed before it could map them. */
#include "client.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/* hub/tombstones.py writes these after the channel. */
#define TOMBSTONES 16384
struct tombstone {
    uint64_t serial;
    uint64_t published;
    uint32_t pid;
    unsigned char unique[6];
    unsigned char has_died;
};
_Static_assert(sizeof(struct tombstone) == 32, "the layout is fixed");

static struct producer *find(pyobserver_reader *self, const char *id) {
    struct producer *producer = self->producers;
    while (producer && strcmp(producer->id, id) != 0)
        producer = producer->next;
    return producer;
}

static struct producer *add(pyobserver_reader *self, const char *id) {
    struct producer *producer = malloc(sizeof *producer);
    if (!producer)
        return NULL;
    *producer = (struct producer){.next = self->producers, .file.fd = -1};
    snprintf(producer->id, sizeof producer->id, "%s", id);
    return self->producers = producer;
}

void client_look_for_end(struct producer *producer, bool asks_kernel) {
    if (producer->has_ended)
        return;
    const struct ring *ring = &producer->reader.ring;
    if (asks_kernel && flock(producer->file.fd, LOCK_SH | LOCK_NB) == 0) {
        /* Unlock at once, since the process that copies a dead ring to the journal needs it. */
        flock(producer->file.fd, LOCK_UN);
        producer->has_died = !ring_closed(ring);
    }
    if ((producer->has_ended = producer->has_died || ring_closed(ring))) {
        producer->serial = atomic_load(&ring->header->serial);
        close(producer->file.fd);
        producer->file.fd = -1;
    }
}

void client_retire(struct producer *producer) {
    producer->has_ended = producer->is_done = true;
    client_unmap(&producer->file);
}

static enum pyobserver_status adopt(pyobserver_reader *self, const char *file_name,
                                    const char *id) {
    struct producer *producer = find(self, id);
    if (producer) {
        producer->is_listed = true;
        return PYOBSERVER_TIMEOUT;
    }
    struct mapped_file file;
    enum pyobserver_status status = client_map(self, file_name, false, &file);
    if (status == PYOBSERVER_TIMEOUT)
        return status; /* The ring is gone, and its tombstone has the count. */
    if (!(producer = add(self, id))) {
        client_unmap(&file);
        return client_fail(self, "out of memory");
    }
    producer->file = file;
    producer->is_listed = true;
    enum segment_status found = SEGMENT_OK;
    if (status == PYOBSERVER_OK &&
        (found = ring_attach(&producer->reader.ring, file.memory, file.size)))
        status = client_refuse(self, file_name, &file, found);
    if (status != PYOBSERVER_OK) {
        client_retire(producer); /* Retiring it means that the error is reported only once. */
        return status;
    }
    client_look_for_end(producer, true);
    return PYOBSERVER_TIMEOUT;
}

static enum pyobserver_status adopt_listed(pyobserver_reader *self) {
    char start[FILE_NAME_BYTES];
    snprintf(start, sizeof start, "%s.", self->channel_name);
    for (struct producer *producer = self->producers; producer; producer = producer->next)
        producer->is_listed = false;
    return client_list(self, start, ".ring", adopt) == PYOBSERVER_ERROR ? PYOBSERVER_ERROR
                                                                        : PYOBSERVER_OK;
}

/* A ring is in the folder before it is announced, so one that we did not find has been removed. */
static enum pyobserver_status count_if_unseen(pyobserver_reader *self, uint64_t serial) {
    struct tombstone stone;
    off_t offset = CHANNEL_BYTES + (off_t)(serial % TOMBSTONES * sizeof stone);
    if (pread(self->control.fd, &stone, sizeof stone, offset) != sizeof stone)
        return client_fail(self, "%s/%s.hub is damaged", self->folder, self->channel_name);
    /* A newer tombstone has replaced this ring's. Its count is unknown, so it counts as one. */
    self->missed += stone.serial > serial;
    if (stone.serial != serial)
        return PYOBSERVER_OK;
    char id[MEMBER_BYTES];
    const unsigned char *u = stone.unique;
    snprintf(id, sizeof id, "%u-%02x%02x%02x%02x%02x%02x", stone.pid, u[0], u[1], u[2], u[3], u[4],
             u[5]);
    if (find(self, id))
        return PYOBSERVER_OK;
    struct producer *producer = add(self, id);
    if (!producer)
        return client_fail(self, "out of memory");
    producer->has_ended = true;
    producer->has_died = stone.has_died;
    self->missed += producer->pending = stone.published;
    return PYOBSERVER_OK;
}

static void forget_removed(pyobserver_reader *self) {
    for (struct producer **link = &self->producers, *producer; (producer = *link);) {
        if (producer->is_done && !producer->is_listed && producer->serial <= self->watermark) {
            *link = producer->next;
            free(producer);
        } else {
            link = &producer->next;
        }
    }
}

static enum pyobserver_status show_watermark(pyobserver_reader *self) {
    if (pwrite(self->own_fd, &(uint64_t){self->watermark + 1}, 8, 0) == 8)
        return PYOBSERVER_OK;
    return client_fail(self, "cannot write to %s/%s", self->folder, self->own_name);
}

enum pyobserver_status client_adopt_new(pyobserver_reader *self) {
    uint64_t announced = channel_rings(self->control.memory);
    if (announced <= self->watermark)
        return PYOBSERVER_OK;
    self->current = NULL;
    self->has_had_producer = true;
    self->has_told_end = false;
    if (adopt_listed(self) != PYOBSERVER_OK)
        return PYOBSERVER_ERROR;
    if (announced - self->watermark > TOMBSTONES) {
        self->missed += announced - TOMBSTONES - self->watermark;
        self->watermark = announced - TOMBSTONES;
    }
    while (self->watermark < announced)
        if (count_if_unseen(self, ++self->watermark) != PYOBSERVER_OK)
            return PYOBSERVER_ERROR;
    forget_removed(self);
    return show_watermark(self);
}

enum pyobserver_status client_begin(pyobserver_reader *self, enum pyobserver_start start) {
    self->watermark = channel_rings(self->control.memory);
    if (adopt_listed(self) != PYOBSERVER_OK)
        return PYOBSERVER_ERROR;
    for (struct producer *producer = self->producers; producer; producer = producer->next) {
        const struct ring *ring = &producer->reader.ring;
        if (atomic_load(&ring->header->serial) - 1 >= self->watermark)
            continue; /* This ring is newer than we are, so it is read from its start. */
        producer->reader.next = start == PYOBSERVER_NOW ? ring_head(ring) : ring_tail(ring);
        producer->announced_from = ring_head(ring);
        producer->announced = atomic_load(&ring->header->announced);
        if (start == PYOBSERVER_NOW && producer->has_ended)
            client_retire(producer);
        else
            self->has_had_producer = true;
    }
    return show_watermark(self);
}
