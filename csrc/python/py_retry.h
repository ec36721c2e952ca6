/* For a call into Python that an interruption must not undo. */
#ifndef PYOBSERVER_PY_RETRY_H
#define PYOBSERVER_PY_RETRY_H

#include "py_module.h"

/* What fails once was interrupted, so it is called again. What fails twice is at fault itself, and
 * gives NULL. `args[0]` has the method, and `raised` is as for `keep_exception`. */
static inline PyObject *try_method_twice(PyObject *name, PyObject *const *args, size_t count,
                                         PyObject **raised) {
    PyObject *result = NULL;
    for (int attempt = 0; !result && attempt < 2; attempt++)
        if (!(result = PyObject_VectorcallMethod(name, args, count, NULL)))
            keep_exception(raised);
    return result;
}

#endif
