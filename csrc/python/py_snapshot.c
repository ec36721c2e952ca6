/* Copies an event for code that keeps it for later, since the emitter may change its values. */
#include "py_context.h"

/* This is `snapshot` of events/payload.py. */
static PyObject *copy_in_python;

static bool holds_only_atoms(PyObject *context) {
    for (int slot = FIRST_DATA_SLOT; slot < shape_of(context)->slot_count; slot++) {
        PyObject *value = context_slot(context, slot);
        if (!PyUnicode_CheckExact(value) && value != Py_None && !PyLong_CheckExact(value) &&
            !PyBool_Check(value) && !PyFloat_CheckExact(value))
            return false;
    }
    return true;
}

PyObject *snapshot_of(PyObject *context, PyObject **to_raise) {
    if (likely(shape_of(context)->role <= THINKING_DELTA || holds_only_atoms(context)))
        return Py_NewRef(context);
    PyObject *copy = NULL, *error = NULL;
    for (int attempt = 0; copy_in_python && !copy && attempt < 2; attempt++)
        if (!(copy = PyObject_CallOneArg(copy_in_python, context)) || check_context(copy) < 0) {
            Py_CLEAR(copy);
            keep_exception(&error);
        }
    /* A single failure was an interruption, and is raised later. Two failures are the fault of the
     * payload, and are dropped unless they came from Ctrl-C. */
    if (error && (copy || PyErr_GivenExceptionMatches(error, PyExc_KeyboardInterrupt)))
        keep_error(none_or_raise(error), to_raise);
    else
        Py_XDECREF(error);
    return copy ? copy : Py_NewRef(context);
}

static PyObject *install_snapshot(PyObject *Py_UNUSED(module), PyObject *function) {
    Py_XSETREF(copy_in_python, Py_NewRef(function));
    Py_RETURN_NONE;
}

int add_snapshot(PyObject *module) {
    static PyMethodDef functions[] = {{"install_snapshot", install_snapshot, METH_O, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
