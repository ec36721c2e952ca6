/* The stage that stands between a redacting host and its observers.
 *
 * It is the one callback of each of the host's routes, and has the observers' routes itself. So it
 * gets every event, in order and outside finalisers, and a host without it pays nothing. */
#ifndef PYOBSERVER_PY_REDACTION_H
#define PYOBSERVER_PY_REDACTION_H

#include "py_dispatcher.h"

/* The routes that lead to the observers. */
struct route *observers_routes(Dispatcher *host);

/* Notify the observers of what is left of an event. `to_raise` is as for `notify`. */
void notify_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise);

/* The calls that `notify_redacted` would make, as a tuple of pairs of callback and context, so that
 * one thread can go on where another is stuck. NULL, with no exception, without memory. */
PyObject *plan_redacted(Dispatcher *host, PyObject *context, PyObject **to_raise);

/* `_redact_with(matcher, clean, stand_ins, withheld)`, for a host that has no observer yet. */
PyObject *dispatcher_redact_with(Dispatcher *host, PyObject *args);

#endif
