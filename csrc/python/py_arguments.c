/* The slow path of binding arguments, for calls that use keywords or are wrong. */
#include "py_arguments.h"

static int find_parameter(const struct signature *signature, PyObject *name) {
    for (int i = 0; signature->names[i]; i++)
        if (PyUnicode_CompareWithASCIIString(name, signature->names[i]) == 0)
            return i;
    return -1;
}

int bind_by_name(const struct signature *signature, FASTCALL_PARAMETERS, PyObject **values) {
    if (count > signature->positional) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional argument%s, not %zd",
                     signature->method, signature->positional,
                     signature->positional == 1 ? "" : "s", count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        values[i] = args[i];
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i);
        int place = find_parameter(signature, name);
        if (place < count) {
            PyErr_Format(PyExc_TypeError,
                         place < 0 ? "%s() got an unexpected keyword argument %R"
                                   : "%s() got multiple values for argument %R",
                         signature->method, name);
            return -1;
        }
        values[place] = args[count + i];
    }
    for (int i = 0; i < signature->required; i++)
        if (!values[i]) {
            PyErr_Format(PyExc_TypeError, "%s() missing a required positional argument: '%s'",
                         signature->method, signature->names[i]);
            return -1;
        }
    return 0;
}
