/* Attaches to a ring, and shows its counters to Python. */
#include "py_source.h"

#include "py_files.h"

PyTypeObject *source_type;
PyObject *segment_error;

static PyObject *source_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    PyObject *producer;
    struct ring ring;
    if (!PyArg_ParseTuple(args, "O!U", mapping_type, &mapping, &producer))
        return NULL;
    enum segment_status status = ring_attach(&ring, mapping->memory, mapping->size);
    if (status != SEGMENT_OK) {
        PyObject *number = PyLong_FromLong(status);
        if (number)
            PyErr_SetObject(segment_error, number);
        Py_XDECREF(number);
        return NULL;
    }
    Source *self = (Source *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->mapping = Py_NewRef(mapping);
    self->producer = Py_NewRef(producer);
    self->reader.ring = ring;
    self->end = SOURCE_OPEN;
    return (PyObject *)self;
}

static void source_dealloc(Source *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(self->mapping);
    Py_DECREF(self->producer);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *source_seek(Source *self, PyObject *position) {
    unsigned long long index = PyLong_AsUnsignedLongLong(position);
    if (PyErr_Occurred())
        return NULL;
    self->position = self->reader.next = index;
    self->announced_from = ring_head(&self->reader.ring);
    self->announced = atomic_load(&self->reader.ring.header->announced) & INT64_MAX;
    Py_RETURN_NONE;
}

/* These two return a number of losses, which they have added to `pending`. */
static PyObject *source_give_up(Source *self, PyObject *Py_UNUSED(unused)) {
    uint64_t unread =
        self->end > self->reader.next ? (self->end - self->reader.next) & INT64_MAX : 0;
    self->end = self->reader.next;
    self->pending += unread;
    return PyLong_FromUnsignedLongLong(unread);
}

static PyObject *source_count_overwritten(Source *self, PyObject *Py_UNUSED(unused)) {
    uint64_t lost = overwritten_losses(self);
    self->announced += lost;
    self->pending += lost;
    return PyLong_FromUnsignedLongLong(lost);
}

/* seq_cst: each pairs with the producer's store to the same word. */
static PyObject *get_shared(Source *self, void *offset) {
    shared_word *word = (shared_word *)((char *)self->reader.ring.header + (size_t)offset);
    return PyLong_FromUnsignedLongLong(atomic_load(word));
}

#define SHARED(name)                                                                               \
    { #name, (getter)get_shared, NULL, NULL, (void *)offsetof(struct ring_header, name) }

int add_source(PyObject *module) {
    static PyMethodDef methods[] = {
        {"seek", METHOD(source_seek), METH_O, NULL},
        {"give_up", METHOD(source_give_up), METH_NOARGS, NULL},
        {"count_overwritten_losses", METHOD(source_count_overwritten), METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        SHARED(head),        SHARED(tail), SHARED(closed), SHARED(serial), SHARED(capacity),
        SHARED(arena_bytes), {0},
    };
    static PyMemberDef members[] = {
        {"producer", T_OBJECT_EX, offsetof(Source, producer), READONLY, NULL},
        {"position", T_ULONGLONG, offsetof(Source, position), READONLY, NULL},
        {"end", T_ULONGLONG, offsetof(Source, end), 0, NULL},
        {"pending", T_ULONGLONG, offsetof(Source, pending), 0, NULL},
        {"damaged", T_BOOL, offsetof(Source, damaged), READONLY, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, source_new}, {Py_tp_dealloc, source_dealloc}, {Py_tp_methods, methods},
        {Py_tp_getset, getset},  {Py_tp_members, members},        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Source", sizeof(Source), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    if (!(source_type = add_type(module, &spec)) ||
        !(segment_error = PyErr_NewException("pyobserver._core.SegmentError", NULL, NULL)))
        return -1;
    return PyModule_AddObjectRef(module, "SegmentError", segment_error);
}
