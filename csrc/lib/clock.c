/* Anchors the cycle counter to the system clock, and keeps measuring its rate. */
#define _POSIX_C_SOURCE 200809L
#include "clock.h"

#include <stdbool.h>
#include <time.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define WINDOW_NS 100000
#define CALIBRATION_NS 20000000

/* A reading that took longer than this was interrupted, and would pair the two clocks badly. */
#define CLEAN_READING_TICKS 4000

struct clock_anchor clock_anchor;

static int64_t read_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t clock_monotonic_ns(void) {
    return read_ns(CLOCK_MONOTONIC);
}

static bool counter_is_invariant(void) {
#if defined(__x86_64__)
    unsigned a, b, c, features;
    return __get_cpuid(0x80000007, &a, &b, &c, &features) && (features & 1u << 8);
#elif defined(__aarch64__)
    return true;
#else
    return false;
#endif
}

/* A rate is used only when two spans in a row agree on it. So a step of the system clock, which
 * spoils one span, cannot set a wrong rate. */
static void calibrate(uint64_t ticks, int64_t time_ns) {
    static uint64_t since_ticks;
    static int64_t since_ns;
    static double last_rate;
    if (time_ns >= since_ns && time_ns - since_ns < CALIBRATION_NS)
        return;
    double rate = (double)(time_ns - since_ns) / (double)(ticks - since_ticks);
    bool steady =
        rate > 0.01 && rate < 100 && rate > last_rate * 0.9998 && rate < last_rate * 1.0002;
    /* The rate is a little slow on purpose, so that the next anchor never sets the time back. */
    clock_anchor.ns_per_tick = steady ? (uint64_t)(rate * 0.9995 * 4294967296.0) : 0;
    since_ticks = ticks;
    since_ns = time_ns;
    last_rate = rate;
}

int64_t clock_reanchor(void) {
    static int invariant = -1;
    if (invariant < 0)
        invariant = counter_is_invariant();
    if (!invariant)
        return read_ns(CLOCK_REALTIME);

    uint64_t before = clock_ticks();
    int64_t time_ns = read_ns(CLOCK_REALTIME);
    uint64_t after = clock_ticks();
    clock_anchor.window_ticks = 0;
    if (after - before > CLEAN_READING_TICKS)
        return time_ns;
    calibrate(after, time_ns);
    clock_anchor.ticks = after;
    clock_anchor.time_ns = time_ns;
    if (clock_anchor.ns_per_tick)
        clock_anchor.window_ticks = ((uint64_t)WINDOW_NS << 32) / clock_anchor.ns_per_tick;
    return time_ns;
}
