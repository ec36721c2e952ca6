/* Lets readers sleep, at no cost in system calls to a writer while none does.
 *
 * Bit 0 of the word says that someone may be asleep, and the other bits are a generation. Each side
 * stores and then loads, all seq_cst, so at least one of them sees the other. Only writers clear
 * the bit, so a reader that is killed in its sleep costs just one needless wake-up. */
#ifndef PYOBSERVER_WAKE_H
#define PYOBSERVER_WAKE_H

#include <stdatomic.h>
#include <stdint.h>

#include "platform.h"

/* A reader naps for this long before it sleeps, because a writer need not wake it from a nap. */
#define WAKE_NAP_NS 50000

/* Announce a sleep. Look for news once more, then pass the result to `wake_wait`. */
static inline uint32_t wake_arm(_Atomic uint32_t *word) {
    return atomic_fetch_or(word, 1) | 1;
}

static inline void wake_wait(_Atomic uint32_t *word, uint32_t ticket, int64_t timeout_ns) {
    platform_wait(word, ticket, timeout_ns);
}

/* Call after a seq_cst store of the news. The load pairs with `wake_arm`. */
static inline void wake_readers(_Atomic uint32_t *word) {
    uint32_t seen = atomic_load(word);
    /* If the exchange fails, another writer has won it and does the waking. */
    if (__builtin_expect(seen & 1, 0) && atomic_compare_exchange_strong(word, &seen, seen + 1))
        platform_wake_all(word);
}

#endif
