/* A context as the `data` of a row. */
#ifndef PYOBSERVER_PY_PAYLOAD_H
#define PYOBSERVER_PY_PAYLOAD_H

#include "py_module.h"

/* Returns a dict of the fields other than `run_id` and `turn`. The values are not copied. */
PyObject *context_payload(PyObject *context);

#endif
