/* Checks blocks, and finds the next one after damage. */
#include "journal/scanner.h"

#include "journal/index.h"

#define FIRST_READ_BYTES (64 << 10)
#define MAX_READ_AHEAD_BYTES (256 << 10)

void scanner_open(struct scanner *scanner, struct part_id part) {
    scanner->part = part;
    scanner->offset = JOURNAL_LABELS_BYTES;
    scanner->window.length = 0;
    scanner->read_ahead = FIRST_READ_BYTES;
}

/* Returns how many bytes from `offset` the window has, which is `wanted` or more unless the file
 * ends first. */
static size_t load(struct scanner *scanner, uint64_t offset, size_t wanted) {
    uint64_t skipped = offset - scanner->window_offset;
    if (offset >= scanner->window_offset && skipped + wanted <= scanner->window.length)
        return scanner->window.length - skipped;
    scanner->window.length = 0;
    scanner->window_offset = offset;
    scanner->error = read_into(&scanner->window, part_path(scanner->folder, scanner->part), offset,
                               wanted + scanner->read_ahead);
    scanner->read_ahead = MAX_READ_AHEAD_BYTES;
    return scanner->error ? 0 : scanner->window.length;
}

static const char *bytes_at(const struct scanner *scanner, uint64_t offset) {
    return scanner->window.bytes + (offset - scanner->window_offset);
}

static bool is_header(const struct scanner *scanner, uint64_t offset, struct block_header *header) {
    memcpy(header, bytes_at(scanner, offset), sizeof *header);
    return header->magic == BLOCK_MAGIC &&
           header->header_crc == block_header_crc(header, scanner->part, offset) &&
           header->first_position <= INT64_MAX - UINT16_MAX && header->ending <= JOURNAL_LOST;
}

static enum scan_status find_next_header(struct scanner *scanner) {
    struct block_header header;
    for (uint64_t offset = scanner->offset + 1;; offset++) {
        if (load(scanner, offset, sizeof header) < sizeof header)
            return scanner->error ? SCAN_FAILED : SCAN_RUBBISH;
        if (is_header(scanner, offset, &header)) {
            scanner->offset = offset;
            return SCAN_DAMAGE;
        }
    }
}

enum scan_status scanner_next(struct scanner *scanner, struct block_header *header,
                              const char **body) {
    scanner->error = 0;
    uint64_t offset = scanner->offset;
    size_t found = load(scanner, offset, sizeof *header);
    if (found < sizeof *header)
        return scanner->error ? SCAN_FAILED : found ? SCAN_TORN : SCAN_END;
    if (!is_header(scanner, offset, header))
        return find_next_header(scanner);
    if (header->first_position + header->count > scanner->claimed_end)
        scanner->claimed_end = header->first_position + header->count;
    size_t bytes = sizeof *header + header->body_bytes;
    if (load(scanner, offset, bytes) < bytes)
        return scanner->error ? SCAN_FAILED : SCAN_TORN;
    scanner->offset += bytes;
    *body = bytes_at(scanner, offset) + sizeof *header;
    return header->body_crc == crc32c(0, *body, header->body_bytes) ? SCAN_BLOCK : SCAN_DAMAGE;
}

struct part_search {
    struct part_id from;
    uint64_t lowest;
    uint64_t highest;
};

static int note_part(void *context, const char *name, enum file_role role, struct part_id id) {
    (void)name;
    struct part_search *search = context;
    if (role == FILE_PART && id.serial == search->from.serial && id.number >= search->from.number) {
        search->lowest = id.number < search->lowest ? id.number : search->lowest;
        search->highest = id.number > search->highest ? id.number : search->highest;
    }
    return 0;
}

int find_parts(const char *folder, struct part_id from, uint64_t *lowest, uint64_t *highest) {
    struct part_search search = {from, UINT64_MAX, 0};
    int error = visit_files(folder, note_part, &search);
    *lowest = search.lowest;
    *highest = search.highest;
    return error ? error : search.lowest == UINT64_MAX ? ENOENT : 0;
}

/* The last indexed chapter is not skipped, since a power cut may have kept its entry but not its
 * blocks. */
static void skip_indexed_chapters(struct scanner *scanner, struct stored_end *end) {
    struct index_cursor index = {0};
    struct index_entry entry;
    index_refresh(&index, scanner->folder, scanner->part);
    for (uint64_t offset = scanner->offset; index_find(&index, scanner->part, offset, &entry);
         offset = entry.end) {
        scanner->offset = entry.begin;
        end->position = entry.first_position;
    }
    buffer_free(&index.entries);
}

static int find_end_of_part(const char *folder, struct part_id part, struct stored_end *end) {
    struct journal_label label;
    int error = journal_read_label(part_path(folder, part).text, &label);
    if (error && error != JOURNAL_NOT_OURS)
        return error;
    *end = (struct stored_end){.position = error ? 0 : label.first_position & INT64_MAX,
                               .next_part = part.number + 1};
    struct scanner scanner = {.folder = folder};
    scanner_open(&scanner, part);
    skip_indexed_chapters(&scanner, end);
    struct block_header header;
    const char *body;
    for (enum scan_status status; (status = scanner_next(&scanner, &header, &body)) < SCAN_END;) {
        if (status == SCAN_BLOCK) {
            end->position = header.first_position + header.count;
            end->ending = header.ending;
        }
    }
    end->claimed = scanner.claimed_end > end->position ? scanner.claimed_end : end->position;
    buffer_free(&scanner.window);
    return scanner.error;
}

int journal_find_end(const char *folder, uint64_t serial, struct stored_end *end) {
    /* A live producer may finish and delete its last part between our listing and our read. */
    for (uint64_t from = 0, lowest, highest;; from = highest + 1) {
        *end = (struct stored_end){0};
        int error = find_parts(folder, (struct part_id){serial, from}, &lowest, &highest);
        if (error)
            return error == ENOENT ? 0 : error;
        if ((error = find_end_of_part(folder, (struct part_id){serial, highest}, end)) != ENOENT)
            return error;
    }
}
