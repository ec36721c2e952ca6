/* The JSON of a context that holds only short atoms, as most starts and ends do. */
#ifndef PYOBSERVER_PY_FLAT_JSON_H
#define PYOBSERVER_PY_FLAT_JSON_H

#include "py_module.h"

#define FLAT_JSON_BYTES 512

/* Writes what orjson would for `context_data`, and returns its length. It is 0 for any context
 * that needs more care or more room. Runs no Python. */
size_t write_flat_json(PyObject *context, char json[FLAT_JSON_BYTES]);

#endif
