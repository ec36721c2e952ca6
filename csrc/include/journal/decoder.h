/* Unpacks the body of a block into records as a ring holds them. It trusts none of the bytes. */
#ifndef PYOBSERVER_JOURNAL_DECODER_H
#define PYOBSERVER_JOURNAL_DECODER_H

#include "buffer.h"
#include "journal/format.h"
#include "record.h"

struct decoder {
    const char *at; /* in the body, which has BUFFER_SLACK bytes after its end */
    const char *end;
    uint32_t left; /* records left in the block */
    uint64_t position;
    int64_t time_ns;
    uint32_t chapter;
    struct buffer key_places; /* for each stream, a uint32_t: its word in `keys` plus one, or 0 */
    struct buffer keys;       /* for each stream, a record's summary, run id and producer */
};

enum decoder_status { DECODER_OK, DECODER_MALFORMED, DECODER_NO_MEMORY };

/* The decoder remembers streams from block to block of a chapter. Call this between two parts. */
void decoder_forget_streams(struct decoder *decoder);

void decoder_begin_block(struct decoder *decoder, const struct block_header *header,
                         const char *body);

/* Step over the records below `from`, and append those below `end` to `batch` while it has room. If
 * a record's stream was spelled out only in damaged blocks, the record becomes a gap that counts
 * one missed event. */
enum decoder_status decoder_take(struct decoder *decoder, uint64_t from, uint64_t end,
                                 struct ring_batch *batch);

void decoder_free(struct decoder *decoder);

#endif
