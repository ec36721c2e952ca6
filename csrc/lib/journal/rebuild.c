/* Makes a part's index again from its blocks. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "journal/decoder.h"
#include "journal/index.h"
#include "journal/scanner.h"

struct rebuild {
    struct scanner scanner;
    struct decoder decoder;
    struct ring_batch batch;
    struct chapter_summary summary;
    struct buffer entries;
};

static bool add_records(struct rebuild *self) {
    struct ring_batch *batch = &self->batch;
    const uint64_t *words = batch->words;
    struct text last_run = {NULL, SIZE_MAX};
    for (uint32_t i = 0; i < batch->count; words += ring_words(batch->lengths[i++])) {
        struct record record;
        if (!record_parse(words, batch->lengths[i], &record))
            continue;
        if (!summary_add_record(&self->summary, &record))
            return false;
        if (!text_equals(record.run_id, last_run) &&
            !summary_add_run(&self->summary, record.run_id))
            return false;
        last_run = record.run_id;
    }
    return true;
}

static bool end_chapter(struct rebuild *self) {
    return self->summary.entry.begin == self->summary.entry.end ||
           summary_finish(&self->summary, self->scanner.part, self->entries.length, &self->entries);
}

static bool add_block(struct rebuild *self, const struct block_header *header, const char *body) {
    struct index_entry *entry = &self->summary.entry;
    if (header->chapter != entry->begin) {
        if (!end_chapter(self))
            return false;
        summary_begin(&self->summary, header->chapter, header->first_position);
    }
    /* A chapter that lacks a block is never skipped, so that its loss is counted. */
    entry->passes_filters |=
        self->scanner.offset - header->body_bytes - sizeof *header != entry->end;
    entry->end = (uint32_t)self->scanner.offset;
    entry->end_position = header->first_position + header->count;
    decoder_begin_block(&self->decoder, header, body);
    while (self->decoder.left) {
        self->batch.count = 0;
        entry->passes_filters |= decoder_take(&self->decoder, 0, UINT64_MAX, &self->batch) != 0;
        if (!add_records(self))
            return false;
    }
    return true;
}

static int summarise(struct rebuild *self) {
    struct block_header header;
    const char *body;
    for (enum scan_status status;
         (status = scanner_next(&self->scanner, &header, &body)) < SCAN_END;)
        if (status == SCAN_BLOCK && !add_block(self, &header, body))
            return ENOMEM;
    return self->scanner.error ? self->scanner.error : end_chapter(self) ? 0 : ENOMEM;
}

static bool is_whole(const char *folder, struct part_id part) {
    struct index_cursor index = {0};
    struct index_entry entry;
    uint64_t end = JOURNAL_LABELS_BYTES;
    index_refresh(&index, folder, part);
    while (index_find(&index, part, end, &entry))
        end = entry.end;
    buffer_free(&index.entries);
    struct stat status;
    return stat(part_path(folder, part).text, &status) == 0 && (uint64_t)status.st_size == end;
}

/* The index is written in place. That is safe because each entry has a checksum, and another
 * process that rebuilds it writes the same bytes. */
int index_rebuild(const char *folder, uint64_t serial, uint64_t number) {
    struct part_id part = {serial, number};
    if (is_whole(folder, part))
        return 0; /* The caller looked while the part was still being written. */
    int fd = open_file(index_path(folder, part), O_WRONLY | O_CREAT);
    if (fd < 0)
        return errno;
    struct rebuild self = {.scanner.folder = folder};
    scanner_open(&self.scanner, part);
    int error = summarise(&self);
    if (!error)
        error = write_at(fd, self.entries.bytes, self.entries.length, 0);
    if (!error && ftruncate(fd, (off_t)self.entries.length) < 0)
        error = errno;
    close(fd);
    if (!file_exists(part_path(folder, part)))
        unlink(index_path(folder, part).text); /* Retention has deleted the part meanwhile. */
    buffer_free(&self.scanner.window);
    buffer_free(&self.summary.keys);
    buffer_free(&self.entries);
    decoder_free(&self.decoder);
    ring_batch_free(&self.batch);
    return error;
}
