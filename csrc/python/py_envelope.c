/* The storage of ObservedEvent. Its methods are in events/observed.py. */
#include "py_envelope.h"

#include "py_context.h"

PyTypeObject *envelope_type;

#define SPARE_ENVELOPES 8192
static Envelope *spare_envelopes[SPARE_ENVELOPES];
static int spare_envelope_count;

Envelope *allocate_envelope(PyObject *event, PyObject *producer) {
    Envelope *self;
    if (likely(spare_envelope_count)) {
        self = spare_envelopes[--spare_envelope_count];
        PyObject_Init((PyObject *)self, envelope_type);
    } else if (!(self = PyObject_GC_New(Envelope, envelope_type))) {
        Py_DECREF(event);
        Py_DECREF(producer);
        return NULL;
    }
    self->event = event;
    self->producer = producer;
    if (PyType_IS_GC(Py_TYPE(event)))
        PyObject_GC_Track(self);
    return self;
}

static void envelope_dealloc(Envelope *self) {
    if (PyType_IS_GC(Py_TYPE(self->event)))
        PyObject_GC_UnTrack(self);
    Py_DECREF(self->event);
    Py_DECREF(self->producer);
    if (spare_envelope_count < SPARE_ENVELOPES)
        spare_envelopes[spare_envelope_count++] = self;
    else
        PyObject_GC_Del(self);
    Py_DECREF(envelope_type);
}

static int envelope_traverse(Envelope *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->event);
    return 0;
}

static PyObject *envelope_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords) {
    static char *names[] = {"event", "producer", "seq", "time_ns", "missed", "truncated", NULL};
    PyObject *event, *producer;
    struct stamp stamp = {0};
    int truncated = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OULL|Lp:ObservedEvent", names, &event,
                                     &producer, &stamp.seq, &stamp.time_ns, &stamp.missed,
                                     &truncated) ||
        check_context(event) < 0)
        return NULL;
    if (stamp.seq < 0 || stamp.missed < 0)
        return PyErr_Format(PyExc_ValueError, "seq and missed cannot be negative");
    stamp.truncated = truncated;
    return new_envelope(Py_NewRef(event), Py_NewRef(producer), stamp);
}

static PyObject *kind_name;

static PyObject *get_kind(Envelope *self, void *Py_UNUSED(closure)) {
    return PyObject_GetAttr(self->event, kind_name);
}

static PyObject *get_slot(Envelope *self, void *slot) {
    return Py_NewRef(context_slot(self->event, (int)(intptr_t)slot));
}

static PyObject *make_envelope_type(PyObject *Py_UNUSED(module), PyObject *base) {
    static PyMemberDef members[] = {
        {"event", T_OBJECT_EX, offsetof(Envelope, event), READONLY, NULL},
        {"producer", T_OBJECT_EX, offsetof(Envelope, producer), READONLY, NULL},
        {"seq", T_LONGLONG, offsetof(Envelope, stamp.seq), READONLY, NULL},
        {"time_ns", T_LONGLONG, offsetof(Envelope, stamp.time_ns), READONLY, NULL},
        {"missed", T_LONGLONG, offsetof(Envelope, stamp.missed), READONLY, NULL},
        {"truncated", T_BOOL, offsetof(Envelope, stamp.truncated), READONLY, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"kind", (getter)get_kind, NULL, NULL, NULL},
        {"run_id", (getter)get_slot, NULL, NULL, (void *)RUN_ID_SLOT},
        {"turn", (getter)get_slot, NULL, NULL, (void *)TURN_SLOT},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, envelope_new},
        {Py_tp_dealloc, envelope_dealloc},
        {Py_tp_traverse, envelope_traverse},
        {Py_tp_members, members},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver.ObservedEvent", sizeof(Envelope), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    if (!envelope_type)
        envelope_type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base);
    return Py_XNewRef(envelope_type);
}

int add_envelope(PyObject *module) {
    static PyMethodDef functions[] = {{"envelope_type", make_envelope_type, METH_O, NULL}, {0}};
    kind_name = PyUnicode_InternFromString("kind");
    return kind_name ? PyModule_AddFunctions(module, functions) : -1;
}
