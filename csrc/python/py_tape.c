/* Keeps a run's events, and decodes them only when somebody reads them. */
#include "py_tape.h"

/* A bytes object and its place in the list take this much memory beside the record. */
#define BYTES_OBJECT_BYTES 56

PyTypeObject *tape_type;
unsigned long long tape_additions;

static struct entry *entry_at(Tape *self, Py_ssize_t index) {
    size_t place = (size_t)(self->first + index);
    return &self->blocks[place / BLOCK_ENTRIES][place % BLOCK_ENTRIES];
}

static PyObject *object_of(Tape *self, const struct entry *entry) {
    return PyList_GET_ITEM(self->objects, entry->object.number - self->first_object);
}

static Py_ssize_t size_of(const struct entry *entry) {
    return (Py_ssize_t)sizeof *entry + (entry->state == ENTRY_DELTA ? 0 : entry->object.bytes);
}

int tape_add_block(Tape *self) {
    if (self->block_count == self->block_capacity) {
        Py_ssize_t capacity = 2 * self->block_capacity + 4;
        struct entry **grown = PyMem_Realloc(self->blocks, (size_t)capacity * sizeof *grown);
        if (grown) {
            self->blocks = grown;
            self->block_capacity = capacity;
        }
    }
    bool has_room = self->block_count < self->block_capacity;
    struct entry *block = has_room ? PyMem_Malloc(BLOCK_ENTRIES * sizeof *block) : NULL;
    if (!block) {
        PyErr_NoMemory();
        return -1;
    }
    self->blocks[self->block_count++] = self->next = block;
    self->limit = block + BLOCK_ENTRIES;
    return 0;
}

/* Returns the bytes added, or -1. */
static Py_ssize_t add_object(Tape *self, PyObject *object, struct entry entry, Py_ssize_t bytes) {
    entry.object.number = self->first_object + PyList_GET_SIZE(self->objects);
    entry.object.bytes = bytes;
    if ((self->next == self->limit && tape_add_block(self) < 0) ||
        PyList_Append(self->objects, object) < 0)
        return -1;
    *self->next = entry;
    self->object_bytes += bytes;
    tape_commit(self);
    return size_of(&entry);
}

Py_ssize_t tape_add_bytes(Tape *self, const uint64_t *words, size_t length, long long seq) {
    Py_ssize_t padded = (Py_ssize_t)(8 * ring_words(length));
    PyObject *bytes = PyBytes_FromStringAndSize((const char *)words, padded);
    if (!bytes)
        return -1;
    struct entry entry = {
        .seq = self->last_seq = seq, .state = ENTRY_RECORD, .length = (uint8_t)(-length % 8)};
    entry.object.missed = self->owed;
    Py_ssize_t added = add_object(self, bytes, entry, BYTES_OBJECT_BYTES + padded);
    Py_DECREF(bytes);
    if (added >= 0) {
        self->told += self->owed;
        self->owed = 0;
    }
    return added;
}

static PyObject *tape_append(Tape *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyObject_TypeCheck(args[0], envelope_type))
        return PyErr_Format(PyExc_TypeError, "expected an ObservedEvent and its size");
    Py_ssize_t size = PyLong_AsSsize_t(args[1]);
    struct stamp stamp = ((Envelope *)args[0])->stamp;
    struct entry entry = {.seq = stamp.seq, .state = ENTRY_DECODED, .object.missed = stamp.missed};
    if (PyErr_Occurred() || (size = add_object(self, args[0], entry, size)) < 0)
        return NULL;
    return PyLong_FromSsize_t(size);
}

static PyObject *envelope_of(Tape *self, const struct entry *entry) {
    if (entry->state == ENTRY_DECODED)
        return Py_NewRef(object_of(self, entry));
    if (entry->state == ENTRY_RECORD) {
        PyObject *bytes = object_of(self, entry);
        return decode_record((PyObject *)self, (const uint64_t *)PyBytes_AS_STRING(bytes),
                             (size_t)PyBytes_GET_SIZE(bytes) - entry->length, self->producer,
                             entry->seq, entry->object.missed);
    }
    struct item item = {
        .producer = self->producer,
        .run_id = self->run_id,
        .turn = entry->turn,
        .form = entry->form,
        .flags = entry->flags,
        .stamp = {entry->seq, entry->time_ns, 0, entry->flags & RECORD_TRUNCATED},
        .payload = {(const char *)entry->words, entry->length},
    };
    return decode_item((PyObject *)self, &item);
}

/* Returns a list of events and a count. The count includes damaged events, which the list lacks. */
static PyObject *tape_read(Tape *self, PyObject *args) {
    Py_ssize_t start, max_events, max_bytes, count = 0;
    if (!PyArg_ParseTuple(args, "nnn", &start, &max_events, &max_bytes))
        return NULL;
    if (start < 0)
        return PyErr_Format(PyExc_IndexError, "a tape starts at 0, not %zd", start);
    PyObject *events = PyList_New(0);
    /* Decoding may run Python, so the entry is looked up afresh each time. */
    for (; events && count < max_events && start + count < self->count; count++) {
        const struct entry *entry = entry_at(self, start + count);
        if ((max_bytes -= size_of(entry)) < 0 && count)
            break;
        if (append_unless_damaged(events, envelope_of(self, entry)) < 0)
            Py_CLEAR(events);
    }
    return events ? Py_BuildValue("Nn", events, count) : NULL;
}

static void free_spent_blocks(Tape *self) {
    Py_ssize_t spent = self->first / BLOCK_ENTRIES;
    if (!spent)
        return;
    for (Py_ssize_t i = 0; i < spent; i++)
        PyMem_Free(self->blocks[i]);
    self->first %= BLOCK_ENTRIES;
    self->block_count -= spent;
    memmove(self->blocks, self->blocks + spent, (size_t)self->block_count * sizeof *self->blocks);
    if (!self->block_count)
        self->next = self->limit = NULL;
}

static int note_seq(PyObject *seqs, PyObject *producer, long long seq) {
    PyObject *number = PyLong_FromLongLong(seq);
    int status = number ? PyDict_SetItem(seqs, producer, number) : -1;
    Py_XDECREF(number);
    return status;
}

/* Drop the oldest events, but never the newest, and note the last seq of each producer among them.
 * Returns their count plus the sum of their `missed`. */
static PyObject *tape_drop(Tape *self, PyObject *args) {
    Py_ssize_t wanted_bytes, count = 0, objects = 0, object_bytes = 0;
    PyObject *seqs, *producer = NULL;
    if (!PyArg_ParseTuple(args, "nO!", &wanted_bytes, &PyDict_Type, &seqs))
        return NULL;
    unsigned long long missed = 0;
    long long seq = 0;
    for (; wanted_bytes > 0 && count < self->count - 1; count++) {
        const struct entry *entry = entry_at(self, count);
        Envelope *seen = entry->state == ENTRY_DECODED ? (Envelope *)object_of(self, entry) : NULL;
        PyObject *whose = seen ? seen->producer : self->producer;
        if (producer && producer != whose && note_seq(seqs, producer, seq) < 0)
            return NULL;
        producer = whose;
        seq = entry->seq;
        missed += entry->state == ENTRY_DELTA ? 0 : (unsigned long long)entry->object.missed;
        objects += entry->state != ENTRY_DELTA;
        object_bytes += size_of(entry) - (Py_ssize_t)sizeof *entry;
        wanted_bytes -= size_of(entry);
    }
    if (producer && note_seq(seqs, producer, seq) < 0)
        return NULL;
    /* The list releases its objects last, since that may run Python and the tape must be
     * consistent. */
    self->first_object += objects;
    self->object_bytes -= object_bytes;
    self->first += count;
    self->count -= count;
    free_spent_blocks(self);
    if (PyList_SetSlice(self->objects, 0, objects, NULL) < 0) {
        self->first_object -= objects;
        return NULL;
    }
    return PyLong_FromUnsignedLongLong(missed + (unsigned long long)count);
}

static Py_ssize_t tape_length(Tape *self) {
    return self->count;
}

static PyObject *tape_bytes(Tape *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSsize_t(self->count * (Py_ssize_t)sizeof(struct entry) + self->object_bytes);
}

static int set_id(Tape *self) {
    struct text id;
    PyObject *owner = encode_text(self->run_id, &id);
    size_t padded = owner ? 8 * ring_words(id.length) : 0;
    if (owner && (self->id = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)padded))) {
        char *bytes = memcpy(memset(PyBytes_AS_STRING(self->id), 0, padded), id.bytes, id.length);
        memcpy(self->id_words, bytes, Py_MIN(padded, sizeof self->id_words));
        self->id_length = id.length;
        self->hash = hash_run_id((const uint64_t *)bytes, id.length);
    }
    Py_XDECREF(owner);
    return self->id ? 0 : -1;
}

static PyObject *tape_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *run_id;
    Tape *self = PyArg_ParseTuple(args, "U", &run_id) ? (Tape *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    self->run_id = Py_NewRef(run_id);
    if (!(self->objects = PyList_New(0)) || set_id(self) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* A cycle through a tape is broken at its list, so the type has no tp_clear. */
static int tape_traverse(Tape *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->objects);
    return 0;
}

static int tape_clear(PyObject *object) {
    Tape *self = (Tape *)object;
    self->first = self->block_count * BLOCK_ENTRIES;
    free_spent_blocks(self);
    PyMem_Free(self->blocks);
    Py_CLEAR(self->objects);
    Py_CLEAR(self->producer);
    Py_CLEAR(self->run_id);
    Py_CLEAR(self->id);
    return 0;
}

static void tape_dealloc(PyObject *self) {
    dealloc_by_clearing(self, tape_clear);
}

int add_tape(PyObject *module) {
    static PyMethodDef methods[] = {
        {"append", METHOD(tape_append), METH_FASTCALL, NULL},
        {"read", METHOD(tape_read), METH_VARARGS, NULL},
        {"drop", METHOD(tape_drop), METH_VARARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"added_at", T_ULONGLONG, offsetof(Tape, added_at), READONLY, NULL},
        {"told", T_LONGLONG, offsetof(Tape, told), 0, NULL},
        {"producer", T_OBJECT, offsetof(Tape, producer), READONLY, NULL},
        {"last_seq", T_LONGLONG, offsetof(Tape, last_seq), 0, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {{"bytes", (getter)tape_bytes, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, tape_new},           {Py_tp_dealloc, tape_dealloc},
        {Py_tp_traverse, tape_traverse}, {Py_sq_length, tape_length},
        {Py_tp_methods, methods},        {Py_tp_members, members},
        {Py_tp_getset, properties},      {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Tape", sizeof(Tape), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    return (tape_type = add_type(module, &spec)) ? 0 : -1;
}
