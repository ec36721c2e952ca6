/* Packs the records of a ring into the body of a block. */
#ifndef PYOBSERVER_JOURNAL_ENCODER_H
#define PYOBSERVER_JOURNAL_ENCODER_H

#include "journal/index.h"

/* A stream is what the records of one run, turn and form share. A chapter spells it out in full at
 * first, and then refers to it by its number. */
struct encoder_stream {
    uint32_t key_at; /* in words of `keys` */
    uint32_t key_words;
    uint32_t restate_at; /* the next block from this offset of the chapter spells it out again */
    uint32_t copies;
};

struct encoder {
    struct buffer block; /* room for a header, and then the body */
    uint32_t count;      /* the records in it */
    int64_t time_ns;     /* the time of the last record */
    struct chapter_summary summary;
    struct buffer keys;
    uint32_t stream_count;
    struct encoder_stream streams[JOURNAL_MAX_STREAMS];
    uint16_t places[2 * JOURNAL_MAX_STREAMS]; /* a hash table of stream numbers, plus one */
};

enum encoder_status { ENCODER_WANTS_MORE, ENCODER_FULL, ENCODER_BAD_RECORD, ENCODER_NO_MEMORY };

void encoder_begin_chapter(struct encoder *encoder, uint64_t offset, uint64_t position);

/* Returns whether the chapter is out of stream numbers, so the next block must begin a new one. */
bool encoder_is_crowded(const struct encoder *encoder);

/* Take records from `batch` until the block has `limit_bytes`. A bad record is left in `batch`. */
enum encoder_status encoder_add(struct encoder *encoder, struct ring_batch *batch,
                                size_t limit_bytes);

/* Fill in the header of the block, which may be empty. Its bytes are then ready in `block`. */
bool encoder_finish_block(struct encoder *encoder, struct part_id part, enum journal_ending ending);

/* Call once the block is in the file. */
void encoder_next_block(struct encoder *encoder);

void encoder_free(struct encoder *encoder);

#endif
