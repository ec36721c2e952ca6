/* A lock that only C takes and gives up. With `with lock:`, an exception that arrives between two
 * bytecodes can leave a lock held. All zeros is a free lock, and the child of a fork finds it free.
 */
#ifndef PYOBSERVER_PY_LOCK_H
#define PYOBSERVER_PY_LOCK_H

#include "py_module.h"

struct lock {
    PyThread_type_lock native;
    uint64_t generation;  /* of the process that made `native` */
    unsigned long holder; /* its thread, or 0 */
};

static inline bool lock_is_held(const struct lock *lock) {
    return lock->holder && lock->generation == fork_generation;
}

static inline bool lock_is_mine(const struct lock *lock) {
    return lock_is_held(lock) && lock->holder == PyThread_get_thread_ident();
}

/* Take it, unless it is held. It sets no exception. */
bool lock_try(struct lock *lock);

/* Wait for the lock, which the caller must not hold. Returns false, with an exception, if a signal
 * handler raised. */
bool lock_take(struct lock *lock);

/* If the holder has forked meanwhile, this does nothing in the child. */
void lock_release(struct lock *lock);

void lock_free(struct lock *lock);

#endif
