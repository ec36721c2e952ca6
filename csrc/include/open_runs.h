/* A table of the runs that a producer has open, as hashes of their ids. A reader that has missed
 * events looks here to learn whether a run has ended.
 *
 * No entry ever moves, so a reader needs no lock. A full bucket counts the runs that did not
 * fit. */
#ifndef PYOBSERVER_OPEN_RUNS_H
#define PYOBSERVER_OPEN_RUNS_H

#include "record.h"

#define OPEN_RUNS_BUCKETS 1024
#define OPEN_RUNS_IN_BUCKET 7

struct open_runs {
    struct run_bucket {
        shared_word hashes[OPEN_RUNS_IN_BUCKET]; /* 0 where there is none */
        shared_word overflow;
    } buckets[OPEN_RUNS_BUCKETS];
};

#define OPEN_RUNS_BYTES 65536
_Static_assert(sizeof(struct open_runs) == OPEN_RUNS_BYTES, "the layout is fixed");

void open_runs_add(struct open_runs *runs, struct text run_id);

/* Call after publishing the end, so that a reader who finds the run gone also finds that event. */
void open_runs_remove(struct open_runs *runs, struct text run_id);

/* While thousands of other runs are open, this may return true for a run that has ended. */
bool open_runs_may_have(void *runs, const char *run_id, size_t length);

#endif
