/* Decides which source a reader takes from next: by turns among rings, by time with a journal. */
#include "py_reader.h"

/* Move past what comes before the records of a batch: losses, and what the index skipped. */
static void reach_batch(Reader *self, Source *source, struct ring_batch *batch) {
    count_loss(self, source, batch->lost);
    batch->lost = 0;
    source_move_to(source, source->reader.next - (batch->count - batch->index));
}

static int begin_turn(Reader *self, Source *source, struct ring_batch *batch, uint32_t stop) {
    reach_batch(self, source, batch);
    self->batch = batch;
    self->stop = stop;
    Py_XSETREF(self->current, (Source *)Py_NewRef(source));
    return 1;
}

/* Deals with a read that gave no records. It returns what reader_refill does. */
static int settle(Reader *self, Source *source, struct ring_batch *batch,
                  enum ring_read_status status) {
    reach_batch(self, source, batch);
    if (status == RING_DAMAGED)
        return reader_fail_source(self, source);
    if (status == RING_NO_MEMORY) {
        PyErr_NoMemory();
        return -1;
    }
    if (status != RING_EMPTY)
        return 1;
    if (!source_is_spent(source) && !overwritten_losses(source))
        return 0;
    return self->tend_now = true;
}

/* Copy a batch from the next source that has one. Sources take turns, so a busy one starves no
 * other. */
static int take_turns(Reader *self) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->sources);
    int more = 0;
    for (Py_ssize_t tried = 0; tried < count && more >= 0; tried++) {
        self->next_source = (self->next_source + 1) % count;
        Source *source = (Source *)PyTuple_GET_ITEM(self->sources, self->next_source);
        if (source->damaged)
            continue;
        enum ring_read_status status = source_read(source, &self->shared);
        if (status == RING_RECORDS)
            return begin_turn(self, source, &self->shared, self->shared.count);
        more |= settle(self, source, &self->shared, status);
    }
    return more;
}

/* Read until each source either has records, or was found empty after the others were read. An
 * event is then never handed on before the event of another producer that caused it. Returns 0 once
 * that holds. */
static int fill_batches(Reader *self) {
    for (uint64_t round = 0; round != self->round;) {
        round = self->round;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->sources); i++) {
            Source *source = (Source *)PyTuple_GET_ITEM(self->sources, i);
            if (source_has_records(source) || source->damaged || source->dry_in == self->round)
                continue;
            enum ring_read_status status = source_read(source, &source->batch);
            self->tend_now |= source_has_report(source);
            self->round += status == RING_RECORDS;
            if (status == RING_EMPTY)
                source->dry_in = self->round;
            int more = status == RING_RECORDS ? 0 : settle(self, source, &source->batch, status);
            if (more)
                return more;
        }
    }
    return self->tend_now;
}

/* Returns the index of the first record after `until_ns`. It always lets at least one record
 * pass. */
static uint32_t find_stop(const struct ring_batch *batch, int64_t until_ns) {
    if (until_ns == INT64_MAX)
        return batch->count;
    uint32_t index = batch->index;
    size_t offset = batch->offset;
    do
        offset += ring_words(batch->lengths[index++]);
    while (index < batch->count && batch->lengths[index] >= 8 &&
           (int64_t)batch->words[offset] <= until_ns);
    return index;
}

static int merge_by_time(Reader *self) {
    int status = fill_batches(self);
    if (status)
        return status;
    Source *first = NULL;
    int64_t first_ns = INT64_MAX, second_ns = INT64_MAX;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->sources); i++) {
        Source *source = (Source *)PyTuple_GET_ITEM(self->sources, i);
        if (!source_has_records(source) || source->damaged)
            continue;
        int64_t time_ns = next_time_ns(&source->batch);
        second_ns = Py_MIN(second_ns, Py_MAX(first_ns, time_ns));
        if (!first || time_ns < first_ns) {
            first = source;
            first_ns = time_ns;
        }
    }
    if (first_ns > self->horizon_ns)
        return self->is_at_horizon = self->tend_now = true;
    if (first)
        return begin_turn(self, first, &first->batch,
                          find_stop(&first->batch, Py_MIN(second_ns, self->horizon_ns)));
    self->round++;
    return 0;
}

int reader_refill(Reader *self) {
    self->stop = 0;
    self->merges |= self->horizon_ns < INT64_MAX;
    return self->merges ? merge_by_time(self) : take_turns(self);
}
