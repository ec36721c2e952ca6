/* How a reader of a hub waits for news. */
#include "py_reader.h"

#include <math.h>
#include <time.h>

#include "py_files.h"
#include "wake.h"

/* After a longer wait than this, the next wait skips its naps, which would only cost CPU. */
#define SHORT_WAIT_NS 300000
#define NAPS 2

/* A producer's death wakes nobody, so a reader sleeps no longer than this before it checks. */
#define LONGEST_SLEEP_S 0.25

static void nap(void) {
    Py_BEGIN_ALLOW_THREADS;
    nanosleep(&(struct timespec){0, WAKE_NAP_NS}, NULL);
    Py_END_ALLOW_THREADS;
}

static void sleep_until_woken(Reader *self, double seconds) {
    /* Another thread may close the reader meanwhile, and the word must stay mapped. */
    Mapping *mapping = (Mapping *)Py_NewRef(self->channel_mapping);
    _Atomic uint32_t *word = &((struct channel *)mapping->memory)->wake;
    uint32_t ticket = wake_arm(word);
    if (!reader_has_news(self)) {
        Py_BEGIN_ALLOW_THREADS;
        wake_wait(word, ticket, (int64_t)(Py_MIN(seconds, LONGEST_SLEEP_S) * 1e9));
        Py_END_ALLOW_THREADS;
    }
    Py_DECREF(mapping);
}

/* Returns the nanoseconds that it took, or -1 if a signal handler raised. */
static int64_t wait_for_news(Reader *self, double seconds) {
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (int naps = self->skips_naps ? 0 : NAPS; naps && !reader_has_news(self); naps--)
        nap();
    if (PyErr_CheckSignals() < 0)
        return -1;
    if (!reader_has_news(self) && self->channel_mapping)
        sleep_until_woken(self, seconds);
    clock_gettime(CLOCK_MONOTONIC, &ended);
    int64_t took_ns = (ended.tv_sec - began.tv_sec) * 1000000000 + ended.tv_nsec - began.tv_nsec;
    self->skips_naps = took_ns > SHORT_WAIT_NS;
    return PyErr_CheckSignals() < 0 ? -1 : took_ns;
}

PyObject *reader_sleep(Reader *self, PyObject *timeout) {
    double seconds = PyFloat_AsDouble(timeout);
    if (PyErr_Occurred() || (!reader_has_news(self) && wait_for_news(self, seconds) < 0))
        return NULL;
    Py_RETURN_NONE;
}

static bool has_open_ring(Reader *self) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->sources); i++) {
        Source *source = (Source *)PyTuple_GET_ITEM(self->sources, i);
        if (source->mapping && source->end == SOURCE_OPEN && !source->damaged)
            return true;
    }
    return false;
}

PyObject *reader_doze(Reader *self, PyObject *timeout) {
    if (self->polls || !self->channel_mapping || reader_has_news(self) || !has_open_ring(self))
        return Py_NewRef(timeout);
    double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    if (PyErr_Occurred() || !(seconds > 0))
        return PyErr_Occurred() ? NULL : Py_NewRef(timeout);
    int64_t took_ns = wait_for_news(self, seconds);
    if (took_ns < 0)
        return NULL;
    return timeout == Py_None ? Py_NewRef(timeout)
                              : PyFloat_FromDouble(seconds - (double)took_ns / 1e9);
}
