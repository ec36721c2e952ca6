/* Repeats a call into Python that a signal's exception may have cut short. */
#ifndef PYOBSERVER_PY_RETRY_H
#define PYOBSERVER_PY_RETRY_H

#include "py_module.h"

/* Calls the method `name` of `args[0]`. A first failure is taken for an interruption, so the method
 * is called again. After a second failure it returns NULL. `raised` is as for `keep_exception`. */
static inline PyObject *try_method_twice(PyObject *name, PyObject *const *args, size_t count,
                                         PyObject **raised) {
    PyObject *result = NULL;
    for (int attempt = 0; !result && attempt < 2; attempt++)
        if (!(result = PyObject_VectorcallMethod(name, args, count, NULL)))
            keep_exception(raised);
    return result;
}

#endif
