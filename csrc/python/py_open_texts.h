/* The texts that a redacting host is in the middle of: replies, thoughts and tools' outputs.
 * None of this runs Python, so threads and signal handlers find it whole. */
#ifndef PYOBSERVER_PY_OPEN_TEXTS_H
#define PYOBSERVER_PY_OPEN_TEXTS_H

#include "py_context.h"
#include "py_matcher.h"

#include <sys/queue.h>

typedef struct open_text {
    PyObject_HEAD
    struct flow flow;
    bool has_failed; /* the rest of the text is withheld */
    enum role role;  /* the role of its deltas, or OTHER_KIND for partial results */
    int32_t turn;
    PyObject *partial; /* the latest partial result, as a `Partial` of redaction/events.py */
    /* Until a text is ended or counted as lost, it is in a list of all such texts. */
    LIST_ENTRY(open_text) unended;
    bool is_unended;
    uint64_t generation;
} OpenText;

/* The fields of a `Partial`. The first three are exactly str. */
enum { PARTIAL_SOURCE, PARTIAL_CALL_ID, PARTIAL_CONTENT, PARTIAL_IS_LAST, PARTIAL_REBUILD };

struct open_texts {
    PyObject *by_run; /* a dict of lists, or NULL */
    uint64_t generation;
};

/* Returns the text that a delta, or a user event with `partial`, belongs to. It may be a new
 * one. */
OpenText *open_text_of(struct open_texts *texts, PyObject *context, PyObject *partial);

/* Which of a run's texts an event ends. */
enum ending { ENDS_NOTHING, ENDS_REPLY, VOIDS_REPLY, ENDS_CALL, ENDS_TURN, ENDS_RUN };

/* Removes and returns the oldest text that `context` ends. Returns NULL, with no exception, if
 * there is none. */
OpenText *take_ended_text(struct open_texts *texts, PyObject *context, enum ending ending);

void forget_text(struct open_texts *texts, PyObject *context, OpenText *text);

#endif
