/* The stage that stands between a redacting host and its observers.
 *
 * It is the only callback in each of the host's routes, and holds the observers' routes itself. So
 * it gets every event, in order and outside finalisers, and a host without it pays nothing. */
#ifndef PYOBSERVER_PY_REDACTION_H
#define PYOBSERVER_PY_REDACTION_H

#include "py_dispatcher.h"

/* The routes that lead to the observers. */
struct route *observers_routes(Dispatcher *host);

/* Redact an event, and notify the observers of the result. `to_raise` is as for `notify`. */
void notify_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise);

/* Returns the calls that `notify_redacted` would make, as a tuple of (callback, context) pairs.
 * With those, one thread can take over where another is stuck. Returns NULL, with no exception, if
 * there is no memory. */
PyObject *plan_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise);

/* `_redact_with(matcher, clean, stand_ins, withheld)`, for a host that has no observer yet. */
PyObject *dispatcher_redact_with(Dispatcher *host, PyObject *args);

#endif
