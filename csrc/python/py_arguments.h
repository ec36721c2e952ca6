/* Binds the arguments of a METH_FASTCALL method as Python would, without making a tuple or dict. */
#ifndef PYOBSERVER_PY_ARGUMENTS_H
#define PYOBSERVER_PY_ARGUMENTS_H

#include "py_module.h"

#define MAX_PARAMETERS 8
#define FASTCALL_PARAMETERS PyObject *const *args, Py_ssize_t count, PyObject *keywords
#define FASTCALL_FLAGS (METH_FASTCALL | METH_KEYWORDS)

struct signature {
    const char *method;
    int required; /* how many of the first parameters have no default */
    int positional;
    const char *names[MAX_PARAMETERS + 1];
};

int bind_by_name(const struct signature *signature, FASTCALL_PARAMETERS, PyObject **values);

/* `values` holds the defaults on entry, and gets borrowed references to the arguments. */
static inline int bind_arguments(const struct signature *signature, FASTCALL_PARAMETERS,
                                 PyObject **values) {
    if (keywords || count < signature->required || count > signature->positional)
        return bind_by_name(signature, args, count, keywords, values);
    for (Py_ssize_t i = 0; i < count; i++)
        values[i] = args[i];
    return 0;
}

#endif
