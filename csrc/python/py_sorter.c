/* Sorts a reader's records onto the tapes of their runs, and decodes only the others. */
#include "py_tape_table.h"

/* Python checks its memory budget only between batches, so a batch adds little more than this. */
#define MAX_ADDED_BYTES (2 << 20)

/* A busy engine has too many tapes for the cache, so those of this many records are prefetched
 * together. */
#define GROUP_RECORDS 32

typedef struct {
    PyObject_HEAD
    struct tape_table tapes;
    PyObject *copies;       /* a list that gets (producer, first seq, count, records); or NULL */
    Py_ssize_t room;        /* how many more events `take` may sort */
    Py_ssize_t added_bytes; /* bytes added to the tapes; Python reads and resets it */
} Sorter;

static inline bool is_of_run(const Tape *tape, struct text id) {
    if (id.length != tape->id_length)
        return false;
    if (unlikely(id.length > sizeof tape->id_words))
        return memcmp(id.bytes, PyBytes_AS_STRING(tape->id), id.length) == 0;
    uint64_t difference = 0;
    for (size_t i = 0; i < ring_words(id.length); i++)
        difference |= tape->id_words[i] ^ ((const uint64_t *)id.bytes)[i];
    return !difference;
}

static inline bool is_same(PyObject *one, PyObject *other) {
    return one == other || !PyUnicode_Compare(one, other);
}

static bool is_text(PyObject *string, struct text text) {
    return PyUnicode_IS_COMPACT_ASCII(string) &&
           text_equals(text,
                       (struct text){PyUnicode_DATA(string), (size_t)PyUnicode_GET_LENGTH(string)});
}

static inline bool is_of_producer(const Tape *tape, const struct record *record, Source *source) {
    if (unlikely(record->flags & RECORD_RELAYED))
        return !record->missed && is_text(tape->producer, record->producer);
    return is_same(tape->producer, source->producer);
}

/* A record that a filter might refuse is left to the reader. The start and end of a run are
 * decoded, since Python acts on them. */
static inline bool may_stay_undecoded(const Reader *reader, const struct record *record) {
    if (record->time_ns < reader->since_ns)
        return false;
    if (likely(record->form <= RECORD_THINKING))
        return reader->wants_delta[record->form];
    return record->form == RECORD_JSON && !reader->kinds && !record_starts_run(record) &&
           !text_equals(record->kind, (struct text){"run.end", sizeof "run.end" - 1}) &&
           !record_is_producer_lost(record);
}

/* Finds a tape for each of the next records by its hash alone, and stops at the first without one.
 * Returns how many it found. */
static inline uint32_t find_tapes(Sorter *self, const Reader *reader, Tape **tapes) {
    const struct ring_batch *batch = reader->batch;
    const uint64_t *words = batch->words + batch->offset;
    uint32_t count = 0, wanted = Py_MIN(GROUP_RECORDS, reader->stop - batch->index);
    for (; count < wanted; count++) {
        uint32_t length = batch->lengths[batch->index + count];
        size_t id_length = length < 16 ? 0 : (uint16_t)(words[1] >> 32);
        if (16 + 8 * ring_words(id_length) > length ||
            !(tapes[count] = tape_table_find(&self->tapes, hash_run_id(words + 2, id_length))))
            break;
        __builtin_prefetch(&tapes[count]->next, 1);
        __builtin_prefetch(&tapes[count]->id_words[3]);
        words += ring_words(length);
    }
    for (uint32_t i = 0; i < count; i++)
        __builtin_prefetch((const void *)((uintptr_t)tapes[i]->next + sizeof(struct entry) - 1), 1);
    return count;
}

/* Sort records up to the first that has to be decoded. It runs no Python, and may return -1. */
static int sort_records(Sorter *self, Reader *reader) {
    struct ring_batch *batch = reader->batch;
    Source *source = reader->current;
    Tape *tapes[GROUP_RECORDS];
    for (uint32_t count; (count = find_tapes(self, reader, tapes));) {
        for (uint32_t i = 0; i < count; i++) {
            const uint64_t *words = batch->words + batch->offset;
            uint32_t length = batch->lengths[batch->index];
            struct record record;
            if (!record_parse(words, length, &record) || !may_stay_undecoded(reader, &record) ||
                !is_of_run(tapes[i], record.run_id) || !is_of_producer(tapes[i], &record, source))
                return 0;
            uint64_t seq = record.flags & RECORD_RELAYED ? record.seq : source->position + 1;
            Py_ssize_t added = tape_add_record(tapes[i], &record, words, length, (long long)seq);
            if (unlikely(added < 0))
                return -1;
            self->added_bytes += added;
            source->position++;
            batch->index++;
            batch->offset += ring_words(length);
        }
    }
    return 0;
}

/* Copies the records from `index` up to the batch's place: first their words, then their
 * lengths. */
static PyObject *copy_records(const struct ring_batch *batch, uint32_t index, size_t offset) {
    size_t word_bytes = 8 * (batch->offset - offset), length_bytes = 4 * (batch->index - index);
    PyObject *copy = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(word_bytes + length_bytes));
    if (copy) {
        memcpy(PyBytes_AS_STRING(copy), batch->words + offset, word_bytes);
        memcpy(PyBytes_AS_STRING(copy) + word_bytes, batch->lengths + index, length_bytes);
    }
    return copy;
}

/* Returns how many it has sorted, or -1. */
static Py_ssize_t sort_and_copy(Sorter *self, Reader *reader) {
    struct ring_batch *batch = reader->batch;
    Source *source = reader->current;
    if (!reader_has_batch(reader) || source->pending || reader->carried)
        return 0;
    uint32_t index = batch->index;
    size_t offset = batch->offset;
    int status = sort_records(self, reader);
    Py_ssize_t count = batch->index - index;
    unsigned long long first_seq = source_move_to(source, source->position) - (size_t)count + 1;
    if (status == 0 && count && self->copies) {
        /* The tuple comes last, since making it may run the collector. */
        PyObject *records = copy_records(batch, index, offset);
        PyObject *copy =
            records ? Py_BuildValue("NKnN", Py_NewRef(source->producer), first_seq, count, records)
                    : NULL;
        status = copy ? PyList_Append(self->copies, copy) : -1;
        Py_XDECREF(copy);
    }
    return status < 0 ? -1 : count;
}

/* Each decoded event is returned at once, so that Python has filed it before the next is sorted. */
static PyObject *sorter_take(Sorter *self, PyObject *argument) {
    if (!PyObject_TypeCheck(argument, reader_type))
        return PyErr_Format(PyExc_TypeError, "expected a subscription");
    Reader *reader = (Reader *)argument;
    while (self->room > 0 && self->added_bytes < MAX_ADDED_BYTES &&
           reader_find_item(reader, NULL) > 0) {
        Py_ssize_t count = sort_and_copy(self, reader);
        if (count < 0)
            return NULL;
        self->room -= count;
        if (!count) {
            PyObject *seen = reader_take(reader, NULL);
            self->room -= seen && seen != Py_None;
            return seen;
        }
    }
    return PyErr_Occurred() ? reader_explain(reader) : Py_NewRef(Py_None);
}

/* Returns the events of one item of `copies`, without those that are damaged. */
static PyObject *sorter_unpack(PyObject *self, PyObject *args) {
    PyObject *producer, *records;
    long long seq;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "ULnS", &producer, &seq, &count, &records))
        return NULL;
    const char *at = PyBytes_AS_STRING(records), *lengths = at + PyBytes_GET_SIZE(records);
    if (count < 0 || count > PyBytes_GET_SIZE(records) / 4)
        return PyErr_Format(PyExc_ValueError, "the copy has fewer records");
    lengths -= 4 * count;
    PyObject *events = PyList_New(0);
    for (Py_ssize_t i = 0; events && i < count; i++) {
        uint32_t length;
        memcpy(&length, lengths + 4 * i, 4);
        if (8 * ring_words(length) > (size_t)(lengths - at))
            break;
        PyObject *seen = decode_record(self, (const uint64_t *)at, length, producer, seq + i, 0);
        if (append_unless_damaged(events, seen) < 0)
            Py_CLEAR(events);
        at += 8 * ring_words(length);
    }
    return events;
}

/* A tape takes the undecoded events of one producer only: the first that is expected. */
static PyObject *sorter_expect(Sorter *self, PyObject *args) {
    Tape *tape;
    PyObject *producer;
    if (!PyArg_ParseTuple(args, "O!U", tape_type, &tape, &producer))
        return NULL;
    if (!tape->producer)
        tape->producer = Py_NewRef(producer);
    tape->owed = 0;
    if (is_same(tape->producer, producer) && tape_table_add(&self->tapes, tape) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *sorter_release(Sorter *self, PyObject *tape) {
    if (!PyObject_TypeCheck(tape, tape_type))
        return PyErr_Format(PyExc_TypeError, "expected a tape");
    tape_table_remove(&self->tapes, (Tape *)tape);
    Py_RETURN_NONE;
}

/* Notes a loss on each of the producer's tapes. Decoding each run's next event to report it would
 * slow a reader that is already behind. */
static PyObject *sorter_tell_loss(Sorter *self, PyObject *args) {
    PyObject *producer;
    long long count;
    if (!PyArg_ParseTuple(args, "UL", &producer, &count))
        return NULL;
    for (size_t i = 0; self->tapes.slots && i <= self->tapes.mask; i++) {
        Tape *tape = self->tapes.slots[i].tape;
        if (tape && is_same(tape->producer, producer))
            tape->owed += Py_MIN(count, INT64_MAX - tape->told - tape->owed);
    }
    Py_RETURN_NONE;
}

static PyObject *sorter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *copies = NULL;
    if (!PyArg_ParseTuple(args, "|O!", &PyList_Type, &copies))
        return NULL;
    Sorter *self = (Sorter *)type->tp_alloc(type, 0);
    if (self)
        self->copies = Py_XNewRef(copies);
    return (PyObject *)self;
}

static int sorter_traverse(Sorter *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->copies);
    for (size_t i = 0; self->tapes.slots && i <= self->tapes.mask; i++)
        Py_VISIT(self->tapes.slots[i].tape);
    return 0;
}

static int sorter_clear(PyObject *object) {
    Sorter *self = (Sorter *)object;
    tape_table_clear(&self->tapes);
    Py_CLEAR(self->copies);
    return 0;
}

static void sorter_dealloc(PyObject *self) {
    dealloc_by_clearing(self, sorter_clear);
}

int add_sorter(PyObject *module) {
    static PyMethodDef methods[] = {
        {"take", METHOD(sorter_take), METH_O, NULL},
        {"unpack", sorter_unpack, METH_VARARGS, NULL},
        {"expect", METHOD(sorter_expect), METH_VARARGS, NULL},
        {"release", METHOD(sorter_release), METH_O, NULL},
        {"tell_loss", METHOD(sorter_tell_loss), METH_VARARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"room", T_PYSSIZET, offsetof(Sorter, room), 0, NULL},
        {"added_bytes", T_PYSSIZET, offsetof(Sorter, added_bytes), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, sorter_new},
        {Py_tp_dealloc, sorter_dealloc},
        {Py_tp_traverse, sorter_traverse},
        {Py_tp_clear, sorter_clear},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Sorter", sizeof(Sorter), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    return add_type(module, &spec) ? 0 : -1;
}
