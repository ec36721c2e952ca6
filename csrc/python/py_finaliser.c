/* Tracks finalisers. The collector reports through gc.callbacks when it runs, and our own
 * finalisers report through pyobserver/_later.py. */
#include "py_finaliser.h"

int running_finalisers;
static _Thread_local int depth;
static _Thread_local bool is_collecting;

void enter_finaliser(void) {
    depth++;
    running_finalisers++;
}

void leave_finaliser(void) {
    depth--;
    running_finalisers--;
}

/* This is false while the interpreter shuts down, since held work would then never be done. */
bool is_this_thread_finalising(void) {
    return depth && Py_IsInitialized();
}

bool is_this_thread_collecting(void) {
    return is_collecting;
}

static PyObject *note_collection(PyObject *Py_UNUSED(module), PyObject *const *args,
                                 Py_ssize_t count) {
    bool starts = count && PyUnicode_Check(args[0]) &&
                  PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
    if (starts != is_collecting)
        (starts ? enter_finaliser : leave_finaliser)();
    is_collecting = starts;
    Py_RETURN_NONE;
}

static PyObject *as_finaliser(PyObject *Py_UNUSED(module), PyObject *const *args,
                              Py_ssize_t count) {
    if (!count)
        return PyErr_Format(PyExc_TypeError, "as_finaliser() takes a function and its arguments");
    enter_finaliser();
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    leave_finaliser();
    return result;
}

static PyObject *py_is_in_finaliser(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_in_finaliser());
}

static PyObject *py_is_collecting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_collecting);
}

int add_finaliser(PyObject *module) {
    static PyMethodDef functions[] = {
        {"note_collection", METHOD(note_collection), METH_FASTCALL, NULL},
        {"as_finaliser", METHOD(as_finaliser), METH_FASTCALL, NULL},
        {"is_in_finaliser", py_is_in_finaliser, METH_NOARGS, NULL},
        {"is_collecting", py_is_collecting, METH_NOARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
