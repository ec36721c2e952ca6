/* Knows whether a thread is inside a finaliser, which may have interrupted any code at all. */
#ifndef PYOBSERVER_PY_FINALISER_H
#define PYOBSERVER_PY_FINALISER_H

#include "py_module.h"

/* This counts the finalisers of all threads, so that the usual answer costs one load. */
extern int running_finalisers;

void enter_finaliser(void);
void leave_finaliser(void);
bool is_this_thread_finalising(void);
bool is_this_thread_collecting(void);

static inline bool is_in_finaliser(void) {
    return unlikely(running_finalisers) && is_this_thread_finalising();
}

static inline bool is_in_collector(void) {
    return unlikely(running_finalisers) && is_this_thread_collecting();
}

#endif
