/* Tells when orjson alone gives the exact answer. */
#ifndef PYOBSERVER_PY_JSON_H
#define PYOBSERVER_PY_JSON_H

#include "py_module.h"

/* Whether it is built of exact JSON types, with finite floats and 64-bit ints. Runs no Python. */
bool is_plain_json(PyObject *value);

/* Does the same, but returns false as soon as the JSON must be over `max_bytes`. */
bool is_small_plain_json(PyObject *value, Py_ssize_t max_bytes);

#endif
