/* Gives the Unix time for the cost of reading the cycle counter.
 *
 * The counter is trusted only for 100 µs after each reading of the system clock. So a step of that
 * clock, a suspend or a migration shows within that time. Only one thread at a time may call these
 * functions. */
#ifndef PYOBSERVER_CLOCK_H
#define PYOBSERVER_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

struct clock_anchor {
    uint64_t ticks;
    uint64_t window_ticks; /* 0 while the counter is uncalibrated or unfit */
    uint64_t ns_per_tick;  /* in units of 2^-32 */
    int64_t time_ns;
};

extern struct clock_anchor clock_anchor;

int64_t clock_reanchor(void);

/* This clock is for measuring intervals. Any thread may call it at any time. */
int64_t clock_monotonic_ns(void);

static inline uint64_t clock_ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return 0;
#endif
}

/* Returns false if the anchor is too old, and the system clock has to be read. */
static inline bool clock_from_counter(int64_t *time_ns) {
    uint64_t elapsed = clock_ticks() - clock_anchor.ticks;
    *time_ns = clock_anchor.time_ns + (int64_t)(elapsed * clock_anchor.ns_per_tick >> 32);
    return elapsed < clock_anchor.window_ticks;
}

static inline int64_t clock_now_ns(void) {
    int64_t time_ns;
    return __builtin_expect(clock_from_counter(&time_ns), 1) ? time_ns : clock_reanchor();
}

#endif
