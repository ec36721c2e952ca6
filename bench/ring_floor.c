/* The least that a publish can cost: the C ring and its clock, with no Python. Prints ns each. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "clock.h"
#include "record.h"
#include "wake.h"

#define EVENTS 5000000

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

int main(void) {
    static _Atomic uint32_t wake;
    static const char run_id[24] = "0123456789abcdef01234567", token[8] = " token";
    size_t size = ring_bytes(65536, 4 << 20);
    struct ring_writer writer;
    ring_create(&writer, memset(aligned_alloc(LINE_BYTES, size), 0, size), 65536, 4 << 20);
    double began = 0;
    for (int i = -EVENTS; i < EVENTS; i++) {
        if (i == 0) /* the clock is calibrated by now */
            began = now_ns();
        int64_t time_ns = clock_now_ns();
        struct ring_draft draft = ring_begin(&writer, 46);
        ring_put_word(&draft, (uint64_t)time_ns);
        ring_put_word(&draft, record_summary(0, sizeof run_id, RECORD_TEXT, 0));
        ring_put_bytes(&draft, run_id, sizeof run_id);
        ring_put_bytes(&draft, token, sizeof token);
        ring_commit(&writer, memory_order_seq_cst);
        wake_readers(&wake);
    }
    printf("%f\n", (now_ns() - began) / EVENTS);
    return 0;
}
