/* Writes and parses records that have optional parts. record.h handles plain deltas inline. */
#include "record.h"

size_t record_bytes(const struct record *record) {
    size_t words = 2 + ring_words(record->run_id.length) + record_has_missed(record);
    if (record->flags & RECORD_RELAYED)
        words += 2 + ring_words(record->producer.length);
    if (record->form == RECORD_JSON)
        words += 1 + ring_words(record->kind.length);
    return words * 8 + record->payload.length;
}

static void put_text(struct ring_draft *draft, struct text text) {
    ring_put_word(draft, text.length);
    ring_put_bytes(draft, text.bytes, text.length);
}

void record_put(struct ring_draft *draft, const struct record *record) {
    ring_put_word(draft, (uint64_t)record->time_ns);
    ring_put_word(draft,
                  record_summary(record->turn, record->run_id.length, record->form, record->flags));
    ring_put_bytes(draft, record->run_id.bytes, record->run_id.length);
    if (record_has_missed(record))
        ring_put_word(draft, record->missed);
    if (record->flags & RECORD_RELAYED) {
        ring_put_word(draft, record->seq);
        put_text(draft, record->producer);
    }
    if (record->form == RECORD_JSON)
        put_text(draft, record->kind);
    ring_put_bytes(draft, record->payload.bytes, record->payload.length);
}

void record_write(struct ring_writer *writer, const struct record *record) {
    struct ring_draft draft = ring_begin(writer, (uint32_t)record_bytes(record));
    record_put(&draft, record);
    ring_commit(writer, memory_order_seq_cst);
    /* Pairs with overwritten_losses in py_source.h. It follows the commit, so the sum never
     * includes a record that readers cannot see yet. */
    if (record->missed)
        atomic_fetch_add(&writer->ring.header->announced, record->missed);
}

struct unread {
    const uint64_t *words;
    size_t bytes;
};

static bool take_count(struct unread *unread, uint64_t *count) {
    if (unread->bytes < 8)
        return false;
    *count = *unread->words++;
    unread->bytes -= 8;
    return *count <= INT64_MAX;
}

static bool take_text(struct unread *unread, struct text *text) {
    uint64_t length;
    if (!take_count(unread, &length) || ring_words(length) * 8 > unread->bytes)
        return false;
    *text = (struct text){(const char *)unread->words, length};
    unread->words += ring_words(length);
    unread->bytes -= ring_words(length) * 8;
    return true;
}

bool record_parse_rest(const uint64_t *words, size_t length, size_t used, struct record *record) {
    struct unread unread = {words + used, length - used * 8};
    if (!record_form_is_valid(record->form, record->flags))
        return false;
    if (record_has_missed(record) && !take_count(&unread, &record->missed))
        return false;
    if ((record->flags & RECORD_RELAYED) &&
        !(take_count(&unread, &record->seq) && take_text(&unread, &record->producer)))
        return false;
    if (record->form == RECORD_JSON && !take_text(&unread, &record->kind))
        return false;
    record->payload = (struct text){(const char *)unread.words, unread.bytes};
    return true;
}
