/* The channel's operations, as plain functions that cffi can call. */
#include "channel.h"

#include "wake.h"

#define CHANNEL_MAGIC UINT64_C(0x006e6168636f7970) /* "pyochan" */

void channel_create(struct channel *channel) {
    segment_label(&channel->label, CHANNEL_MAGIC, CHANNEL_LAYOUT);
}

enum segment_status channel_check(struct channel *channel, size_t size) {
    enum segment_status status = segment_check(channel, size, CHANNEL_MAGIC, CHANNEL_LAYOUT);
    return status == SEGMENT_OK && size < sizeof *channel ? SEGMENT_DAMAGED : status;
}

uint64_t channel_announce(struct channel *channel) {
    /* Pairs with channel_rings, which a reader rechecks after wake_arm as it does `head`. */
    uint64_t serial = atomic_fetch_add(&channel->rings, 1) + 1;
    wake_readers(&channel->wake);
    return serial;
}

uint64_t channel_rings(struct channel *channel) {
    return atomic_load(&channel->rings);
}

void channel_wake(struct channel *channel) {
    wake_readers(&channel->wake);
}
