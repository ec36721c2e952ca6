/* Reads one producer's records from its ring or its files, and shows its counters to Python. */
#include "py_source.h"

#include "py_files.h"

PyTypeObject *source_type;
PyObject *segment_error;

enum ring_read_status source_read(Source *self, struct ring_batch *batch) {
    enum ring_read_status status;
    if (self->files && self->mapping) {
        status = journal_catch_up(self->files, &self->reader, self->end, batch);
        if (status == RING_DAMAGED) {
            Py_CLEAR(self->mapping); /* The ring is damaged, so only the files are read. */
            status = RING_AGAIN;
        }
    } else if (self->files) {
        uint64_t certain = self->end == SOURCE_OPEN ? 0 : self->end;
        status = journal_read(self->files, &self->reader.next, self->end, certain, batch);
    } else if (self->mapping) {
        status = ring_read(&self->reader, self->end, batch);
    } else {
        bool has_unread = self->end != SOURCE_OPEN && self->end > self->reader.next;
        batch->index = batch->count = 0;
        self->reader.next += batch->lost = has_unread ? self->end - self->reader.next : 0;
        status = RING_EMPTY;
    }
    self->is_dry = status == RING_EMPTY;
    return status;
}

bool source_has_news(const Source *self) {
    if (self->end != SOURCE_OPEN || source_is_spent(self) || source_has_records(self))
        return true;
    return self->mapping ? ring_head(&self->reader.ring) != self->reader.next : !self->is_dry;
}

static PyObject *source_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *producer;
    if (!PyArg_ParseTuple(args, "U", &producer))
        return NULL;
    Source *self = (Source *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->producer = Py_NewRef(producer);
    self->end = SOURCE_OPEN;
    self->shown = &self->unshown;
    return (PyObject *)self;
}

static void source_dealloc(Source *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(self->mapping);
    Py_XDECREF(self->shown_mapping);
    Py_DECREF(self->producer);
    journal_reader_free(self->files);
    ring_batch_free(&self->batch);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *source_use_ring(Source *self, PyObject *args) {
    Mapping *mapping;
    struct ring ring;
    if (!PyArg_ParseTuple(args, "O!", mapping_type, &mapping))
        return NULL;
    enum segment_status status = ring_attach(&ring, mapping->memory, mapping->size);
    if (status != SEGMENT_OK) {
        PyObject *number = PyLong_FromLong(status);
        if (number)
            PyErr_SetObject(segment_error, number);
        Py_XDECREF(number);
        return NULL;
    }
    self->reader.ring = ring;
    Py_XSETREF(self->mapping, Py_NewRef(mapping));
    return PyBool_FromLong(ring.has_link);
}

static PyObject *source_drop_ring(Source *self, PyObject *Py_UNUSED(unused)) {
    Py_CLEAR(self->mapping);
    Py_RETURN_NONE;
}

static PyObject *source_use_files(Source *self, PyObject *args) {
    const char *folder;
    unsigned long long serial, first_part;
    long long since_ns;
    struct text run_id;
    Py_ssize_t length;
    int may_be_affix;
    if (!PyArg_ParseTuple(args, "yKKLz#p", &folder, &serial, &first_part, &since_ns, &run_id.bytes,
                          &length, &may_be_affix))
        return NULL;
    struct index_query query = {.since_ns = since_ns};
    run_id.length = (size_t)length;
    if (run_id.bytes)
        query_for_run(&query, run_id, may_be_affix);
    journal_reader_free(self->files);
    self->files = journal_reader_new(folder, (struct part_id){serial, first_part}, query);
    return self->files ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* With no argument, it stops showing its position. */
static PyObject *source_show_in(Source *self, PyObject *args) {
    Mapping *mapping = NULL;
    unsigned long long word = 0;
    if (!PyArg_ParseTuple(args, "|O!K", mapping_type, &mapping, &word))
        return NULL;
    if (mapping && (!mapping->writable || word >= mapping->size / 8))
        return PyErr_Format(PyExc_ValueError, "the mapping has no such word to write");
    self->shown = mapping ? (shared_word *)mapping->memory + word : &self->unshown;
    Py_XSETREF(self->shown_mapping, Py_XNewRef((PyObject *)mapping));
    source_move_to(self, self->position);
    Py_RETURN_NONE;
}

static PyObject *source_seek(Source *self, PyObject *position) {
    unsigned long long index = PyLong_AsUnsignedLongLong(position);
    if (PyErr_Occurred())
        return NULL;
    self->reader.next = source_move_to(self, index);
    /* With files, every announcement from here on is read, and the header's sum is not needed. */
    if (self->mapping && self->files) {
        self->announced = INT64_MAX;
    } else if (self->mapping) {
        self->announced_from = ring_head(&self->reader.ring);
        self->announced = atomic_load(&self->reader.ring.header->announced) & INT64_MAX;
    }
    Py_RETURN_NONE;
}

static PyObject *source_take_report(Source *self, PyObject *Py_UNUSED(unused)) {
    if (!source_has_report(self))
        Py_RETURN_NONE;
    struct journal_reader *files = self->files;
    PyObject *report = Py_BuildValue("KKKKi", (unsigned long long)files->damage.part,
                                     (unsigned long long)files->damage.offset,
                                     (unsigned long long)files->wants_index,
                                     (unsigned long long)files->scanner.part.number, files->error);
    files->damage.offset = files->wants_index = 0;
    files->error = 0;
    return report;
}

static PyObject *source_ask_for_news(Source *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(source_has_news(self));
}

/* Returns the time of the next record. The source cannot be used for reading afterwards. */
static PyObject *source_find_next_time(Source *self, PyObject *Py_UNUSED(unused)) {
    enum ring_read_status status;
    while ((status = source_read(self, &self->batch)) == RING_AGAIN)
        Py_XDECREF(source_take_report(self, NULL));
    return status == RING_RECORDS ? PyLong_FromLongLong(next_time_ns(&self->batch))
                                  : Py_NewRef(Py_None);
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

/* Each load is seq_cst, and pairs with the producer's store to the same word. Without a ring, every
 * word reads as 0. */
static PyObject *get_shared(Source *self, void *offset) {
    if (!self->mapping)
        return PyLong_FromLong(0);
    shared_word *word = (shared_word *)((char *)self->reader.ring.header + (size_t)offset);
    return PyLong_FromUnsignedLongLong(atomic_load(word));
}

static PyObject *get_latest_ns(Source *self, void *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(self->files ? self->files->latest_ns : 0);
}

#define SHARED(name)                                                                               \
    { #name, (getter)get_shared, NULL, NULL, (void *)offsetof(struct ring_header, name) }

int add_source(PyObject *module) {
    static PyMethodDef methods[] = {
        {"use_ring", METHOD(source_use_ring), METH_VARARGS, NULL},
        {"drop_ring", METHOD(source_drop_ring), METH_NOARGS, NULL},
        {"use_files", METHOD(source_use_files), METH_VARARGS, NULL},
        {"show_in", METHOD(source_show_in), METH_VARARGS, NULL},
        {"seek", METHOD(source_seek), METH_O, NULL},
        {"take_report", METHOD(source_take_report), METH_NOARGS, NULL},
        {"has_news", METHOD(source_ask_for_news), METH_NOARGS, NULL},
        {"find_next_time", METHOD(source_find_next_time), METH_NOARGS, NULL},
        {"give_up", METHOD(source_give_up), METH_NOARGS, NULL},
        {"count_overwritten_losses", METHOD(source_count_overwritten), METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        SHARED(head),
        SHARED(tail),
        SHARED(closed),
        SHARED(serial),
        SHARED(capacity),
        SHARED(arena_bytes),
        {"latest_ns", (getter)get_latest_ns, NULL, NULL, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"producer", T_OBJECT_EX, offsetof(Source, producer), READONLY, NULL},
        {"mapping", T_OBJECT, offsetof(Source, mapping), READONLY, NULL},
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
