/* The small segment that all producers and readers of one hub name share. */
#ifndef PYOBSERVER_CHANNEL_H
#define PYOBSERVER_CHANNEL_H

#include <stdalign.h>

#include "segment.h"

/* Every member writes `wake`; producers write `rings`. */
struct channel {
    struct segment_label label;
    alignas(LINE_BYTES) _Atomic uint32_t wake;
    alignas(LINE_BYTES) shared_word rings; /* how many rings have been announced */
};

#define CHANNEL_BYTES 384
_Static_assert(sizeof(struct channel) == CHANNEL_BYTES, "the layout is fixed");

void channel_create(struct channel *channel);
enum segment_status channel_check(struct channel *channel, size_t size);

/* Tell readers of a new ring, whose file must already exist. Returns its serial, from 1. */
uint64_t channel_announce(struct channel *channel);
uint64_t channel_rings(struct channel *channel);

void channel_wake(struct channel *channel);

#endif
