/* Finds the whole blocks of one part, which may be growing, cut short or damaged. */
#ifndef PYOBSERVER_JOURNAL_SCANNER_H
#define PYOBSERVER_JOURNAL_SCANNER_H

#include "journal/files.h"

struct scanner {
    const char *folder;
    struct part_id part;
    uint64_t offset; /* of the next block */
    struct buffer window;
    uint64_t window_offset;
    size_t read_ahead;
    /* the highest position that any header claimed, even one with a damaged body */
    uint64_t claimed_end;
    int error;
};

enum scan_status {
    SCAN_BLOCK,
    SCAN_DAMAGE,  /* There was no block at the offset, and the scanner has moved past the damage. */
    SCAN_END,     /* There is nothing more for now. */
    SCAN_TORN,    /* What is left is the start of a block, as while it is being written. */
    SCAN_RUBBISH, /* What is left is no block, and none follows it. */
    SCAN_FAILED,  /* `error` says why. */
};

void scanner_open(struct scanner *scanner, struct part_id part);

/* After SCAN_BLOCK, `*body` is valid until the next call. */
enum scan_status scanner_next(struct scanner *scanner, struct block_header *header,
                              const char **body);

/* List the folder to find a producer's lowest and highest parts, from `from.number` on. Returns
 * ENOENT if there is none. */
int find_parts(const char *folder, struct part_id from, uint64_t *lowest, uint64_t *highest);

/* How far a producer's files go. */
struct stored_end {
    uint64_t position;  /* after its last whole block */
    uint64_t claimed;   /* after the damaged blocks that follow that one */
    uint64_t next_part; /* 0 if it has no part */
    uint32_t ending;    /* from its seal, or JOURNAL_OPEN without one */
};

int journal_find_end(const char *folder, uint64_t serial, struct stored_end *end);

#endif
