/* The layout of a journal's files. docs/journal-format.md describes the same in words. */
#ifndef PYOBSERVER_JOURNAL_FORMAT_H
#define PYOBSERVER_JOURNAL_FORMAT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "crc32c.h"

#define JOURNAL_VERSION 1
#define JOURNAL_ID_BYTES 24

/* Every file but an index starts with two copies of this. Its texts are padded with zeros. */
struct journal_label {
    uint64_t magic;
    /* The checksum of the rest. Later versions must keep it and `version` where they are. */
    uint32_t crc;
    uint32_t version;
    char journal[JOURNAL_ID_BYTES]; /* the folder's first producer, which names the journal */
    char producer[JOURNAL_ID_BYTES];
    char hub[104];
    char channel[16];
    /* This and `hubs_inode` identify the folder that holds the producer's ring. */
    uint64_t hubs_device;
    uint64_t hubs_inode;
    int64_t opened_ns;
    uint64_t first_position; /* the position of a part's first record */
    uint64_t limit_bytes;    /* the size at which the writer begins the next part */
    /* This and `folder_inode` identify the journal's folder, and tell it from a copy. */
    uint64_t folder_device;
    uint64_t folder_inode;
    uint64_t unused[2];
};
_Static_assert(sizeof(struct journal_label) == 256, "the format is fixed");

#define JOURNAL_LABELS_BYTES 512

/* A producer's `serial` counts from 1 in its folder, and its parts from 0. */
struct part_id {
    uint64_t serial;
    uint64_t number;
};

enum journal_ending { JOURNAL_OPEN, JOURNAL_CLOSED, JOURNAL_LOST };

#define BLOCK_MAGIC 0x4B4C42FFu /* Its first byte, 0xFF, occurs in no UTF-8. */

struct block_header {
    uint32_t magic;
    uint32_t header_crc; /* of the rest of this header, seeded with `place_crc` */
    uint32_t body_crc;
    uint32_t body_bytes;
    uint32_t chapter; /* the offset of the first block that shares its streams */
    uint16_t count;
    uint16_t ending; /* JOURNAL_OPEN, except in the empty block that seals a producer */
    uint64_t first_position;
};
_Static_assert(sizeof(struct block_header) == 32, "the format is fixed");

/* A chapter numbers its streams from 0 up to this. */
#define JOURNAL_MAX_STREAMS 16384

/* Checksums are seeded with this, so that bytes which were moved to another place fail them. */
static inline uint32_t place_crc(struct part_id part, uint64_t offset) {
    uint64_t place[] = {part.serial, part.number, offset};
    return crc32c(0, place, sizeof place);
}

static inline uint32_t block_header_crc(const struct block_header *header, struct part_id part,
                                        uint64_t offset) {
    size_t skipped = offsetof(struct block_header, body_crc);
    return crc32c(place_crc(part, offset), (const char *)header + skipped,
                  sizeof *header - skipped);
}

#endif
