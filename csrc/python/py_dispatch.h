/* The py_dispatch*.c files share these declarations. */
#ifndef PYOBSERVER_PY_DISPATCH_H
#define PYOBSERVER_PY_DISPATCH_H

#include "py_dispatcher.h"

/* Note the start or the end of a run. */
int track_run(Dispatcher *self, PyObject *context);

typedef void Notifier(Dispatcher *self, PyObject *context, PyObject **to_raise);

/* Have `notifier` call observers, and then deliver what they have emitted. */
PyObject *notify_by(Dispatcher *self, Notifier *notifier, PyObject *context);

/* Keep an event that a finaliser emitted, until it is safe to call observers. */
PyObject *hold(Dispatcher *self, PyObject *context);

/* Return once the observers have been called with all held events. */
PyObject *finish_held(Dispatcher *self, PyObject *unused);

/* Deliver the held events, unless another thread is already doing so. */
PyObject *release_held(Dispatcher *self, PyObject *unused);

/* Have `work` called after the held events. Returns False, and does nothing, if there are none. */
PyObject *after_held(Dispatcher *self, PyObject *work);

#endif
