/* A context as the `data` of a row. */
#ifndef PYOBSERVER_PY_PAYLOAD_H
#define PYOBSERVER_PY_PAYLOAD_H

#include "py_module.h"

/* The fields other than `run_id` and `turn`. Its values are still the emitter's objects. */
PyObject *context_payload(PyObject *context);

#endif
