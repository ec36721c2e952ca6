/* What the parts of dispatch need of each other. */
#ifndef PYOBSERVER_PY_DISPATCH_H
#define PYOBSERVER_PY_DISPATCH_H

#include "py_dispatcher.h"

/* Note the start or the end of a run. */
int track_run(Dispatcher *self, PyObject *context);

typedef void Notifier(Dispatcher *self, PyObject *context, PyObject **to_raise);

/* Have `notifier` call observers, and then deliver what they have emitted. */
PyObject *notify_by(Dispatcher *self, Notifier *notifier, PyObject *context);

/* Keep a finaliser's event for a safe moment. */
PyObject *hold(Dispatcher *self, PyObject *context);

/* Return once the observers have been called with all that is held. */
PyObject *finish_held(Dispatcher *self, PyObject *unused);

/* The same, but it leaves a delivery that is under way to the thread that makes it. */
PyObject *release_held(Dispatcher *self, PyObject *unused);

/* Have `work` called after what is held. Returns whether anything is. */
PyObject *after_held(Dispatcher *self, PyObject *work);

#endif
