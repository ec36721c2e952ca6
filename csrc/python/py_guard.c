/* Holds a lock for exactly one call. A signal handler that interrupts the call may enter too. */
#include "py_lock.h"

typedef struct {
    PyObject_HEAD
    struct lock lock;
    bool is_nested;
} Guard;

static PyObject *guard_run(Guard *self, PyObject *const *args, Py_ssize_t count) {
    if (!count)
        return PyErr_Format(PyExc_TypeError, "run() takes a function and its arguments");
    bool is_nested = lock_is_mine(&self->lock), was_nested = is_nested && self->is_nested;
    if (!is_nested && !lock_take(&self->lock))
        return NULL;
    self->is_nested = is_nested;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    self->is_nested = was_nested;
    if (!is_nested)
        lock_release(&self->lock);
    return result;
}

static PyObject *get_is_nested(Guard *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(self->is_nested);
}

static void guard_dealloc(Guard *self) {
    PyTypeObject *type = Py_TYPE(self);
    lock_free(&self->lock);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_guard(PyObject *module) {
    static PyMethodDef methods[] = {{"run", METHOD(guard_run), METH_FASTCALL, NULL}, {0}};
    static PyGetSetDef getset[] = {{"is_nested", (getter)get_is_nested, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, guard_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Guard", sizeof(Guard), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return add_type(module, &spec) ? 0 : -1;
}
