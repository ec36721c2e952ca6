/* Writes the JSON of a context whose fields are all short scalars, as in most starts and ends. */
#ifndef PYOBSERVER_PY_FLAT_JSON_H
#define PYOBSERVER_PY_FLAT_JSON_H

#include "py_module.h"

#define FLAT_JSON_BYTES 512

/* Writes what orjson would for `context_data`, and returns its length. Returns 0 if the context
 * needs escapes, other types or more room. It runs no Python. */
size_t write_flat_json(PyObject *context, char json[FLAT_JSON_BYTES]);

#endif
