#include "py_lock.h"

/* An inherited lock may be held by a thread that the fork left behind, so it is never touched. */
static bool make_own(struct lock *lock) {
    if (likely(lock->generation == fork_generation))
        return true;
    PyThread_type_lock native = PyThread_allocate_lock();
    if (native)
        *lock = (struct lock){native, fork_generation, 0};
    return native != NULL;
}

bool lock_try(struct lock *lock) {
    if (!make_own(lock) || !PyThread_acquire_lock(lock->native, NOWAIT_LOCK))
        return false;
    lock->holder = PyThread_get_thread_ident();
    return true;
}

bool lock_take(struct lock *lock) {
    while (unlikely(!lock_try(lock))) {
        if (lock->generation != fork_generation) {
            PyErr_NoMemory();
            return false;
        }
        PyThreadState *state = PyEval_SaveThread();
        PyLockStatus status = PyThread_acquire_lock_timed(lock->native, -1, true);
        PyEval_RestoreThread(state);
        if (status == PY_LOCK_ACQUIRED) {
            lock->holder = PyThread_get_thread_ident();
            break;
        }
        if (PyErr_CheckSignals() < 0)
            return false;
    }
    return true;
}

void lock_release(struct lock *lock) {
    if (likely(lock_is_mine(lock))) {
        lock->holder = 0;
        PyThread_release_lock(lock->native);
    }
}

void lock_free(struct lock *lock) {
    if (lock->generation == fork_generation)
        PyThread_free_lock(lock->native);
}
