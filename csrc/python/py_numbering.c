/* Numbers and stamps the events that an inline EventObserver gets. */
#include "py_envelope.h"

#include <sys/random.h>
#include <unistd.h>

#include "clock.h"
#include "py_context.h"

typedef struct {
    PyObject_HEAD
    PyObject *producer;
    long long seq;
    uint64_t generation;
} Numbering;

static PyObject *new_producer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    unsigned long long random = 0;
    if (getentropy(&random, 6) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    char name[40];
    snprintf(name, sizeof name, "%ld-%012llx", (long)getpid(), random);
    return PyUnicode_FromString(name);
}

PyTypeObject *numbering_type;

PyObject *numbering_stamp(PyObject *numbering, PyObject *context) {
    Numbering *self = (Numbering *)numbering;
    if (unlikely(!is_context(context)) && check_context(context) < 0)
        return NULL;
    /* The child of a fork is another producer. */
    if (unlikely(self->generation != fork_generation)) {
        PyObject *producer = new_producer(NULL, NULL);
        if (!producer)
            return NULL;
        Py_XSETREF(self->producer, producer);
        self->seq = 0;
        self->generation = fork_generation;
    }
    struct stamp stamp = {.seq = ++self->seq, .time_ns = clock_now_ns()};
    return new_envelope(Py_NewRef(context), Py_NewRef(self->producer), stamp);
}

static PyObject *stamp_and_call(PyObject *numbering_and_target, PyObject *context) {
    PyObject *seen = numbering_stamp(PyTuple_GET_ITEM(numbering_and_target, 0), context);
    if (!seen)
        return NULL;
    PyObject *result = PyObject_CallOneArg(PyTuple_GET_ITEM(numbering_and_target, 1), seen);
    Py_DECREF(seen);
    return result;
}

static PyObject *numbering_before(PyObject *self, PyObject *target) {
    static PyMethodDef definition = {"on_event", stamp_and_call, METH_O, NULL};
    PyObject *both = PyTuple_Pack(2, self, target);
    PyObject *function = both ? PyCFunction_New(&definition, both) : NULL;
    Py_XDECREF(both);
    return function;
}

/* A copy of an observer is another producer too. */
static PyObject *numbering_reduce(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("O()", Py_TYPE(self));
}

static void numbering_dealloc(Numbering *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(self->producer);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_numbering(PyObject *module) {
    static PyMethodDef methods[] = {
        {"stamp", METHOD(numbering_stamp), METH_O, NULL},
        {"before", numbering_before, METH_O, NULL},
        {"__reduce__", numbering_reduce, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, numbering_dealloc}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Spec spec = {"pyobserver._core.Numbering", sizeof(Numbering), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {{"new_producer", new_producer, METH_NOARGS, NULL}, {0}};
    numbering_type = add_type(module, &spec);
    return numbering_type ? PyModule_AddFunctions(module, functions) : -1;
}
