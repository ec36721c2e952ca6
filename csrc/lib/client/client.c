/* The functions of pyobserver.h: they turn the records of a hub's rings into events. */
#include "client.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tokens.h"
#include "wake.h"

#define MILLISECOND_NS 1000000
#define ATTACH_NAP_NS (10 * MILLISECOND_NS)
/* A producer's death wakes nobody, so we ask the kernel this often which producers live. */
#define PROBE_INTERVAL_NS (200 * MILLISECOND_NS)

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000 * MILLISECOND_NS + now.tv_nsec;
}

static int64_t deadline_after(int timeout_ms) {
    return timeout_ms < 0 ? INT64_MAX
                          : read_clock(CLOCK_MONOTONIC) + (int64_t)timeout_ms * MILLISECOND_NS;
}

enum pyobserver_status pyobserver_attach(pyobserver_reader **reader, const char *name,
                                         enum pyobserver_start start, int timeout_ms) {
    pyobserver_reader *self = *reader = calloc(1, sizeof *self);
    if (!self)
        return PYOBSERVER_ERROR;
    self->folder_fd = self->own_fd = self->control.fd = -1;
    int64_t deadline_ns = deadline_after(timeout_ms);
    enum pyobserver_status status;
    bool has_waited = false;
    while ((status = client_join(self, name)) == PYOBSERVER_TIMEOUT &&
           read_clock(CLOCK_MONOTONIC) < deadline_ns) {
        has_waited = true;
        nanosleep(&(struct timespec){0, ATTACH_NAP_NS}, NULL);
    }
    /* If the hub appeared after this call began, all its rings are new and are read whole. */
    if (status == PYOBSERVER_OK)
        status = has_waited ? client_adopt_new(self) : client_begin(self, start);
    if (status != PYOBSERVER_OK)
        client_leave(self);
    return status;
}

static struct pyobserver_text text_of(const char *string) {
    return (struct pyobserver_text){string, strlen(string)};
}

static struct pyobserver_text shown(struct text text) {
    return (struct pyobserver_text){text.bytes, text.length};
}

static void count_loss(pyobserver_reader *self, struct producer *producer, uint64_t lost) {
    self->missed += lost;
    producer->pending += lost;
}

static enum pyobserver_status give_up(pyobserver_reader *self, struct producer *producer) {
    self->batch.count = 0;
    client_retire(producer);
    return client_fail(self, "the ring of the producer %s is damaged", producer->id);
}

static bool unpack_tokens(pyobserver_reader *self, struct tokens tokens) {
    if (tokens.count > self->token_capacity) {
        int32_t *both = realloc(self->token_ids, tokens.count * (sizeof(int32_t) + sizeof(float)));
        if (!both)
            return false;
        self->token_ids = both;
        self->logprobs = (float *)(both + (self->token_capacity = tokens.count));
    }
    for (size_t i = 0; i < tokens.count; i++) {
        self->token_ids[i] = token_id(tokens, i);
        self->logprobs[i] = token_logprob(tokens, i);
    }
    return true;
}

/* Takes the next record of the batch. Returns TIMEOUT if that record is not an event. */
static enum pyobserver_status take_record(pyobserver_reader *self, struct pyobserver_event *event) {
    struct ring_batch *batch = &self->batch;
    struct producer *producer = self->current;
    uint32_t length = batch->lengths[batch->index];
    struct record record;
    struct tokens tokens;
    if (!record_parse(batch->words + batch->offset, length, &record) ||
        !tokens_take(record.flags, &record.payload, &tokens))
        return give_up(self, producer);
    if (!unpack_tokens(self, tokens))
        return client_fail(self, "out of memory");
    batch->offset += ring_words(length);
    uint64_t number = producer->reader.next - (batch->count - ++batch->index);
    count_loss(self, producer, record.missed);
    producer->announced += number > producer->announced_from ? record.missed : 0;
    if (record.form == RECORD_GAP)
        return PYOBSERVER_TIMEOUT;
    bool is_relayed = record.flags & RECORD_RELAYED;
    *event = (struct pyobserver_event){
        .kind = record.form == RECORD_JSON
                    ? shown(record.kind)
                    : text_of(record.form == RECORD_TEXT ? "text.delta" : "thinking.delta"),
        .run_id = shown(record.run_id),
        .producer = is_relayed ? shown(record.producer) : text_of(producer->id),
        .payload = shown(record.payload),
        .seq = is_relayed ? record.seq : number,
        .missed = producer->pending,
        .time_ns = record.time_ns,
        .turn = record.turn,
        .is_delta = record.form != RECORD_JSON,
        .truncated = record.flags & RECORD_TRUNCATED,
        .token_count = tokens.count,
        .token_ids = self->token_ids,
        .logprobs = self->logprobs,
    };
    producer->pending = 0;
    return PYOBSERVER_OK;
}

/* A record that reported a loss may itself have been overwritten. The header's sum still has it. */
static void count_overwritten_losses(pyobserver_reader *self, struct producer *producer) {
    const struct ring *ring = &producer->reader.ring;
    uint64_t announced = atomic_load(&ring->header->announced);
    if (producer->reader.next == ring_head(ring) && announced > producer->announced) {
        count_loss(self, producer, announced - producer->announced);
        producer->announced = announced;
    }
}

/* Fills the batch and returns TIMEOUT, or returns OK with a `producer.lost` event. */
static enum pyobserver_status read_producer(pyobserver_reader *self, struct producer *producer,
                                            struct pyobserver_event *event) {
    client_look_for_end(producer, false);
    if (producer->file.memory) {
        enum ring_read_status status;
        do {
            status = ring_read(&producer->reader, UINT64_MAX, &self->batch);
            count_loss(self, producer, self->batch.lost);
        } while (status == RING_AGAIN);
        if (status == RING_RECORDS)
            return PYOBSERVER_TIMEOUT;
        if (status != RING_EMPTY)
            return status == RING_DAMAGED ? give_up(self, producer)
                                          : client_fail(self, "out of memory");
        count_overwritten_losses(self, producer);
    }
    if (producer->has_ended)
        client_retire(producer);
    if (!producer->has_died)
        return PYOBSERVER_TIMEOUT;
    snprintf(self->notice, sizeof self->notice, "{\"pid\":%ld}", atol(producer->id));
    *event = (struct pyobserver_event){.kind = text_of("producer.lost"),
                                       .run_id = text_of(""),
                                       .producer = text_of(producer->id),
                                       .payload = text_of(self->notice),
                                       .missed = producer->pending,
                                       .time_ns = read_clock(CLOCK_REALTIME),
                                       .turn = RECORD_NO_TURN};
    return PYOBSERVER_OK;
}

static bool has_batch(const pyobserver_reader *self) {
    return self->batch.index < self->batch.count;
}

/* Producers take turns, so that a busy one starves no other. */
static enum pyobserver_status refill(pyobserver_reader *self, struct pyobserver_event *event) {
    if (client_adopt_new(self) != PYOBSERVER_OK)
        return PYOBSERVER_ERROR;
    int64_t now_ns = read_clock(CLOCK_MONOTONIC);
    if (now_ns - self->probed_ns >= PROBE_INTERVAL_NS) {
        self->probed_ns = now_ns;
        for (struct producer *producer = self->producers; producer; producer = producer->next)
            client_look_for_end(producer, true);
    }
    struct producer *last = self->current ? self->current : self->producers;
    bool are_all_done = true;
    for (struct producer *producer = last; producer;
         producer = producer == last ? NULL : producer) {
        self->current = producer = producer->next ? producer->next : self->producers;
        if (producer->is_done)
            continue;
        enum pyobserver_status status = read_producer(self, producer, event);
        if (status != PYOBSERVER_TIMEOUT || has_batch(self))
            return status;
        are_all_done &= producer->is_done;
    }
    /* A producer may have started its successor just before it closed. */
    if (!are_all_done || !self->has_had_producer || self->has_told_end ||
        channel_rings(self->control.memory) != self->watermark)
        return PYOBSERVER_TIMEOUT;
    self->has_told_end = true;
    return PYOBSERVER_CLOSED;
}

static enum pyobserver_status take(pyobserver_reader *self, struct pyobserver_event *event) {
    enum pyobserver_status status;
    do
        status = has_batch(self) ? take_record(self, event) : refill(self, event);
    while (status == PYOBSERVER_TIMEOUT && has_batch(self));
    return status;
}

static bool has_news(pyobserver_reader *self) {
    for (struct producer *one = self->producers; one; one = one->next)
        if (!one->is_done && (one->has_ended || ring_closed(&one->reader.ring) ||
                              ring_head(&one->reader.ring) != one->reader.next))
            return true;
    return channel_rings(self->control.memory) > self->watermark;
}

static void wait_for_news(pyobserver_reader *self, int64_t timeout_ns) {
    nanosleep(&(struct timespec){0, WAKE_NAP_NS}, NULL);
    if (has_news(self))
        return;
    _Atomic uint32_t *word = &((struct channel *)self->control.memory)->wake;
    uint32_t ticket = wake_arm(word);
    if (!has_news(self))
        wake_wait(word, ticket, timeout_ns < PROBE_INTERVAL_NS ? timeout_ns : PROBE_INTERVAL_NS);
}

enum pyobserver_status pyobserver_recv(pyobserver_reader *self, struct pyobserver_event *event,
                                       int timeout_ms) {
    if (!self || !self->control.memory)
        return PYOBSERVER_ERROR; /* The error is still that of the attach. */
    enum pyobserver_status status = take(self, event);
    if (status != PYOBSERVER_TIMEOUT)
        return status;
    for (int64_t deadline_ns = deadline_after(timeout_ms); status == PYOBSERVER_TIMEOUT;) {
        int64_t left_ns = deadline_ns - read_clock(CLOCK_MONOTONIC);
        if (!has_news(self)) {
            if (left_ns <= 0)
                break;
            wait_for_news(self, left_ns);
        }
        status = take(self, event);
    }
    return status;
}

uint64_t pyobserver_missed(const pyobserver_reader *self) {
    return self ? self->missed : 0;
}

const char *pyobserver_error(const pyobserver_reader *self) {
    return self ? self->error : "out of memory";
}

void pyobserver_close(pyobserver_reader *self) {
    if (!self)
        return;
    for (struct producer *producer; (producer = self->producers); free(producer)) {
        self->producers = producer->next;
        client_retire(producer);
    }
    client_leave(self);
    ring_batch_free(&self->batch);
    free(self->token_ids);
    free(self);
}
