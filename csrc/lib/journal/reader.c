/* Walks a producer's parts, skips by their indexes, and hands over between file and ring. */
#include "journal/reader.h"

#include "journal/catalog.h"

struct journal_reader *journal_reader_new(const char *folder, struct part_id first_part,
                                          struct index_query query) {
    struct journal_reader *self = calloc(1, sizeof *self + strlen(folder) + 1);
    if (!self)
        return NULL;
    self->scanner.folder = strcpy(self->folder, folder);
    self->query = query;
    scanner_open(&self->scanner, first_part);
    return self;
}

void journal_reader_free(struct journal_reader *self) {
    if (!self)
        return;
    buffer_free(&self->scanner.window);
    buffer_free(&self->index.entries);
    decoder_free(&self->decoder);
    free(self);
}

static void enter_part(struct journal_reader *self, uint64_t number) {
    scanner_open(&self->scanner, (struct part_id){self->scanner.part.serial, number});
    decoder_forget_streams(&self->decoder);
    self->index.entries.length = self->index.at = self->indexed_end = 0;
    self->has_loaded_index = self->has_checked_label = self->lacks_entry = false;
}

static struct part_id next_part(const struct journal_reader *self) {
    return (struct part_id){self->scanner.part.serial, self->scanner.part.number + 1};
}

/* The state of one call of journal_read. */
struct request {
    uint64_t next;
    uint64_t end;
    struct ring_batch *batch;
};

static void move_to(struct request *request, uint64_t position, bool is_loss) {
    position = position < request->end ? position : request->end;
    if (position <= request->next)
        return;
    request->batch->lost += is_loss ? position - request->next : 0;
    request->next = position;
}

static void skip_parts(struct journal_reader *self, uint64_t next) {
    struct journal_label label;
    while (!journal_read_label(part_path(self->folder, next_part(self)).text, &label) &&
           label.first_position <= next)
        enter_part(self, next_part(self).number);
}

static void skip_chapters(struct journal_reader *self, struct request *request) {
    struct scanner *scanner = &self->scanner;
    if (!self->has_loaded_index)
        index_refresh(&self->index, self->folder, scanner->part);
    self->has_loaded_index = true;
    struct index_entry entry;
    for (const char *keys;
         (keys = index_find(&self->index, scanner->part, scanner->offset, &entry));) {
        self->indexed_end = entry.end;
        if (entry.end_position > request->next &&
            (entry.end_position > request->end || query_wants(&self->query, &entry, keys)))
            return;
        move_to(request, entry.first_position, true);
        move_to(request, entry.end_position, false);
        scanner->offset = entry.end;
        self->latest_ns = entry.latest_ns > self->latest_ns ? entry.latest_ns : self->latest_ns;
    }
}

static enum ring_read_status fail(struct journal_reader *self, int error) {
    self->error = error;
    return RING_FAILED;
}

static enum ring_read_status take_records(struct journal_reader *self, struct request *request) {
    struct decoder *decoder = &self->decoder;
    move_to(request, decoder->position, true);
    enum decoder_status status = decoder_take(decoder, request->next, request->end, request->batch);
    request->next += request->batch->count;
    self->latest_ns = decoder->time_ns > self->latest_ns ? decoder->time_ns : self->latest_ns;
    if (status != DECODER_OK) {
        uint64_t offset =
            self->scanner.window_offset + (size_t)(decoder->at - self->scanner.window.bytes);
        self->damage = (struct damage){self->scanner.part.number, offset};
    }
    return request->batch->count ? RING_RECORDS : RING_AGAIN;
}

/* Moves on from the end of a part. Returns RING_EMPTY if there is no later part. */
static enum ring_read_status leave_part(struct journal_reader *self, bool must_search) {
    struct scanner *scanner = &self->scanner;
    uint64_t number = next_part(self).number, highest;
    if (!file_exists(part_path(self->folder, next_part(self)))) {
        int error =
            must_search ? find_parts(self->folder, next_part(self), &number, &highest) : ENOENT;
        if (error)
            return error == ENOENT ? RING_EMPTY : fail(self, error);
    }
    /* The writer may have added a block to this part just before it made the next, so look
     * again. */
    struct block_header header;
    const char *body;
    uint64_t offset = scanner->offset;
    enum scan_status status = scanner_next(scanner, &header, &body);
    scanner->offset = offset;
    if (status == SCAN_FAILED && scanner->error != ENOENT)
        return fail(self, scanner->error);
    if (status < SCAN_END)
        return RING_AGAIN;
    if (self->lacks_entry)
        self->wants_index = scanner->part.number + 1;
    enter_part(self, number);
    return RING_AGAIN;
}

static enum ring_read_status take_block(struct journal_reader *self, bool is_skipping,
                                        bool must_search) {
    struct scanner *scanner = &self->scanner;
    struct damage here = {scanner->part.number, scanner->offset};
    if (!self->has_checked_label) {
        struct journal_label label;
        int error = journal_read_label(part_path(self->folder, scanner->part).text, &label);
        if (error == JOURNAL_OTHER_VERSION)
            return fail(self, error);
        self->has_checked_label = error != ENOENT;
    }
    struct block_header header;
    const char *body;
    switch (scanner_next(scanner, &header, &body)) {
    case SCAN_BLOCK:
        decoder_begin_block(&self->decoder, &header, body);
        self->is_loss_explained |= header.ending != JOURNAL_OPEN;
        self->lacks_entry |= is_skipping && scanner->offset > self->indexed_end &&
                             scanner->offset > INDEX_MIN_PART_BYTES;
        return RING_AGAIN;
    case SCAN_DAMAGE:
        self->damage = here;
        self->is_loss_explained = true;
        return RING_AGAIN;
    case SCAN_FAILED:
        return scanner->error == ENOENT ? leave_part(self, true) : fail(self, scanner->error);
    case SCAN_END:
        /* A file that was cut between two blocks looks whole, so its end may be where the damage
         * is. */
        if (!self->torn.offset && !self->is_loss_explained && must_search &&
            !file_exists(part_path(self->folder, next_part(self))))
            self->torn = here;
        return leave_part(self, must_search);
    default:
        self->torn = here;
        return leave_part(self, must_search);
    }
}

static enum ring_read_status search(struct journal_reader *self, struct request *request,
                                    uint64_t certain) {
    bool is_filtered = self->query.key_count || self->query.since_ns > INT64_MIN;
    if (self->decoder.position + self->decoder.left < request->next) {
        self->has_loaded_index = false;
        uint64_t number = self->scanner.part.number;
        skip_parts(self, request->next);
        if (self->scanner.part.number != number)
            self->decoder.left = 0;
    }
    enum ring_read_status status = RING_AGAIN;
    while (status == RING_AGAIN && !self->damage.offset && !self->wants_index) {
        if (request->next >= request->end)
            return RING_EMPTY;
        if (self->decoder.left) {
            status = take_records(self, request);
            continue;
        }
        bool is_skipping = is_filtered || self->decoder.position < request->next;
        if (is_skipping)
            skip_chapters(self, request);
        if (request->next < request->end)
            status = take_block(self, is_skipping, request->next < certain);
    }
    return status;
}

/* Indexes are rebuilt when a reader leaves a part, but it never leaves a producer's last. That part
 * is finished once the catalog has the producer's end. */
static void ask_for_last_index(struct journal_reader *self) {
    struct catalog_entry entry;
    if (!catalog_read(self->folder, self->scanner.part.serial, &entry) &&
        entry.ending != JOURNAL_OPEN) {
        self->wants_index = self->scanner.part.number + 1;
        self->lacks_entry = false;
    }
}

enum ring_read_status journal_read(struct journal_reader *self, uint64_t *next, uint64_t end,
                                   uint64_t certain, struct ring_batch *batch) {
    batch->lost = batch->offset = batch->index = batch->count = 0;
    struct request request = {*next, end, batch};
    enum ring_read_status status = search(self, &request, certain);
    if (status == RING_EMPTY)
        move_to(&request, certain, true);
    if (batch->lost && !self->damage.offset)
        self->damage = self->torn;
    if (batch->lost || batch->count) {
        self->torn.offset = 0;
        self->is_loss_explained = false;
    }
    if (self->lacks_entry && request.next >= end)
        ask_for_last_index(self);
    *next = request.next;
    return status;
}

enum ring_read_status journal_catch_up(struct journal_reader *self, struct ring_reader *ring,
                                       uint64_t end, struct ring_batch *batch) {
    uint64_t next = ring->next;
    if (next >= ring_tail(&ring->ring)) {
        ring->outrun = false;
        enum ring_read_status status = ring_read(ring, end, batch);
        if (!batch->lost && status != RING_AGAIN)
            return status;
        ring->next = next;
    }
    /* The producer overwrites only records that are in the file, unless the journal has failed. So
     * if we load `tail` before we read the file, any record below it that the file lacks is lost.
     * We read no further than `tail`, since the ring may still have later records that the file
     * lacks. */
    uint64_t tail = ring_tail(&ring->ring);
    end = tail < end ? tail : end;
    enum ring_read_status status = journal_read(self, &ring->next, end, end, batch);
    return status == RING_EMPTY && ring->next > next ? RING_AGAIN : status;
}
