/* Finds the next record to hand on. Files, liveness and waiting are left to hub/subscription.py. */
#include "py_reader.h"

#include "clock.h"
#include "py_context.h"
#include "py_files.h"

/* How often Python looks for dead producers while events keep coming. */
#define TEND_INTERVAL_NS 200000000

/* A call returns after this many batches without an event, so that a filter which matches nothing
 * cannot keep it from returning. */
#define MAX_FRUITLESS_BATCHES 256

PyTypeObject *reader_type;

static uint64_t rings_announced(Reader *self) {
    return self->channel_mapping ? channel_rings(((Mapping *)self->channel_mapping)->memory) : 0;
}

/* Run ids, kinds and producers repeat, so each is decoded once and cached. The result is
 * borrowed. */
static inline PyObject *name_of(Reader *self, struct text text, int long_name) {
    uint64_t hash = text.length, word;
    for (size_t at = 0; at < text.length; at += 8) {
        memcpy(&word, text.bytes + at, 8);
        hash = (hash ^ word) * HASH_MULTIPLIER;
    }
    /* Run ids, kinds and producers have separate places, so that one name of an item cannot evict
     * another. */
    size_t place = long_name == 0 ? 64 + (hash >> 32) % (CACHED_NAMES - 64)
                                  : (size_t)(long_name - 1) * 32 + (hash >> 59);
    PyObject *name = self->names[place];
    if (likely(name && (size_t)PyUnicode_GET_LENGTH(name) == text.length &&
               memcmp((PyASCIIObject *)name + 1, text.bytes, text.length) == 0))
        return name;
    if (!(name = decode_text(text)))
        return NULL;
    if (PyUnicode_IS_COMPACT_ASCII(name) && text.length <= 128)
        Py_XSETREF(self->names[place], name);
    else
        Py_XSETREF(self->long_names[long_name], name);
    return name;
}

int reader_fail_source(Reader *self, Source *source) {
    source->damaged = self->tend_now = true;
    self->stop = 0;
    PyErr_Clear();
    PyErr_SetObject(segment_error, source->producer);
    return -1;
}

void reader_lose_item(Reader *self, PyObject *producer, long long its_missed) {
    self->missed++;
    self->carried += 1 + (uint64_t)its_missed;
    if (PyErr_ExceptionMatches(PyExc_ValueError)) {
        PyErr_Clear();
        PyErr_SetObject(segment_error, producer);
    }
}

void reader_postpone_error(Reader *self) {
    Py_XSETREF(self->error, take_exception());
}

static bool is_of_wanted_run(Reader *self, const struct record *record) {
    struct text id = record->run_id;
    size_t length = (size_t)PyBytes_GET_SIZE(self->run_id);
    const char *wanted = PyBytes_AS_STRING(self->run_id);
    if (!self->wants_relatives)
        return text_equals(id, (struct text){wanted, length});
    return record_starts_run(record) ||
           (id.length >= length && (memcmp(id.bytes, wanted, length) == 0 ||
                                    memcmp(id.bytes + id.length - length, wanted, length) == 0));
}

static void learn_stream(Reader *self, const uint64_t *words, size_t length, PyObject *run_id) {
    struct known_stream *stream = stream_place(self, words, length);
    if (!stream)
        return;
    size_t count = ring_words((uint16_t)(words[1] >> 32));
    stream->signature = (uint32_t)(words[1] >> 32);
    stream->header_bytes = (uint32_t)(2 + count) * 8;
    memcpy(stream->words, words + 2, count * 8);
    Py_XSETREF(stream->run_id, Py_NewRef(run_id));
}

/* Works as reader_next_item does, but 0 means that this one record is not wanted. */
static inline int take_record(Reader *self, struct item *item) {
    struct ring_batch *batch = self->batch;
    Source *source = self->current;
    const uint64_t *words = batch->words + batch->offset;
    uint32_t length = batch->lengths[batch->index++];
    batch->offset += ring_words(length);
    struct record record;
    if (unlikely(!record_parse(words, length, &record)))
        return reader_fail_source(self, source);
    source_move_to(source, source->position + 1);
    if (unlikely(record.missed)) {
        count_loss(self, source, record.missed);
        source->announced += source->position > source->announced_from ? record.missed : 0;
    }

    bool passes_filters = false;
    if (likely(record.form <= RECORD_THINKING)) {
        if (!self->wants_delta[record.form])
            return 0;
        item->kind = delta_shapes[record.form]->kind;
    } else if (record.form == RECORD_GAP) {
        return 0;
    } else {
        if (!(item->kind = name_of(self, record.kind, 1)))
            return reader_fail_source(self, source);
        passes_filters = record_is_producer_lost(&record);
        if (!passes_filters && self->kinds && PySet_Contains(self->kinds, item->kind) <= 0)
            return 0;
    }
    if (record.time_ns < self->since_ns ||
        (self->run_id && !passes_filters && !is_of_wanted_run(self, &record)))
        return 0;

    bool relayed = record.flags & RECORD_RELAYED;
    item->run_id = name_of(self, record.run_id, 0);
    item->producer = relayed && item->run_id ? name_of(self, record.producer, 2) : source->producer;
    if (unlikely(!item->run_id || !item->producer))
        return reader_fail_source(self, source);
    item->turn = record.turn;
    item->form = record.form;
    item->flags = record.flags;
    item->payload = record.payload;
    item->stamp = (struct stamp){.seq = (long long)(relayed ? record.seq : source->position),
                                 .time_ns = record.time_ns,
                                 .missed = claim_losses(self, source),
                                 .truncated = record.flags & RECORD_TRUNCATED};
    if (record_is_plain_delta(words[1]))
        learn_stream(self, words, length, item->run_id);
    return 1;
}

static int take_notice(Reader *self, struct item *item) {
    Py_XSETREF(self->notice, Py_NewRef(PyList_GET_ITEM(self->notices, 0)));
    *item = (struct item){.turn = RECORD_NO_TURN, .form = RECORD_JSON};
    Py_ssize_t length;
    if (PyList_SetSlice(self->notices, 0, 1, NULL) < 0 ||
        !PyArg_ParseTuple(self->notice, "UUy#LL", &item->producer, &item->kind,
                          &item->payload.bytes, &length, &item->stamp.missed,
                          &item->stamp.time_ns) ||
        !(item->run_id = name_of(self, (struct text){"", 0}, 0)))
        return -1;
    item->payload.length = (size_t)length;
    if (!item->stamp.time_ns)
        item->stamp.time_ns = clock_now_ns();
    if (item->stamp.time_ns >= self->since_ns)
        return 1;
    self->carried += (uint64_t)item->stamp.missed;
    return 0;
}

static void leave_source(Reader *self) {
    self->batch = &self->shared;
    self->stop = 0;
    Py_CLEAR(self->current);
}

static bool needs_tending(Reader *self) {
    return self->tend_now || rings_announced(self) != self->rings_seen ||
           (uint64_t)(clock_now_ns() - self->tended_ns) > TEND_INTERVAL_NS;
}

static int tend(Reader *self) {
    self->tend_now = false;
    self->tended_ns = clock_now_ns();
    self->rings_seen = rings_announced(self);
    leave_source(self);
    PyObject *result = PyObject_CallMethod((PyObject *)self, "_tend", NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int reader_find_item(Reader *self, struct item *item) {
    if (self->error) {
        PyObject *error = self->error;
        self->error = NULL;
        restore_exception(error);
        return -1;
    }
    /* Tending is Python's check for new and dead producers. It lets other threads use the reader,
     * so each pass of the loop checks everything again. */
    bool has_tended = false;
    for (int batches = 0, status; self->sources;) {
        if (!item && (reader_has_batch(self) || PyList_GET_SIZE(self->notices))) {
            return 1;
        } else if (reader_has_batch(self)) {
            if ((status = take_record(self, item)))
                return status;
        } else if (PyList_GET_SIZE(self->notices)) {
            if ((status = take_notice(self, item)))
                return status;
        } else if (batches++ == MAX_FRUITLESS_BATCHES) {
            break;
        } else if (needs_tending(self)) {
            has_tended = true;
            if (tend(self) < 0)
                return -1;
        } else if ((status = reader_refill(self)) <= 0) {
            if (status < 0 || self->channel_mapping || has_tended)
                return status;
            /* Without a channel, only a look at the folder finds a new producer. */
            self->tend_now = true;
        }
    }
    return 0;
}

bool reader_has_news(Reader *self) {
    if (!self->sources || reader_has_batch(self) || PyList_GET_SIZE(self->notices) || self->error ||
        self->horizon_ns < INT64_MAX || needs_tending(self))
        return true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->sources); i++)
        if (source_has_news((Source *)PyTuple_GET_ITEM(self->sources, i)))
            return true;
    return false;
}

static PyObject *py_has_news(Reader *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(reader_has_news(self));
}

static PyObject *reader_set_sources(Reader *self, PyObject *sources) {
    bool valid = PyTuple_CheckExact(sources);
    for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(sources); i++)
        valid = PyObject_TypeCheck(PyTuple_GET_ITEM(sources, i), source_type);
    if (!valid)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of sources");
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(sources); i++)
        self->merges |= ((Source *)PyTuple_GET_ITEM(sources, i))->files != NULL;
    if (self->sources)
        Py_SETREF(self->sources, Py_NewRef(sources));
    Py_RETURN_NONE;
}

static int reader_clear(PyObject *object) {
    Reader *self = (Reader *)object;
    Py_CLEAR(self->sources);
    leave_source(self);
    ring_batch_free(&self->shared);
    Py_CLEAR(self->channel_mapping);
    Py_CLEAR(self->notices);
    Py_CLEAR(self->notice);
    Py_CLEAR(self->kinds);
    Py_CLEAR(self->run_id);
    Py_CLEAR(self->error);
    Py_CLEAR(self->spare_columns[0]);
    Py_CLEAR(self->spare_columns[1]);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(self->long_names); i++)
        Py_CLEAR(self->long_names[i]);
    for (size_t i = 0; i < CACHED_NAMES; i++)
        Py_CLEAR(self->names[i]);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(self->streams); i++)
        Py_CLEAR(self->streams[i].run_id);
    return 0;
}

static PyObject *reader_stop(PyObject *self, PyObject *Py_UNUSED(unused)) {
    reader_clear(self);
    Py_RETURN_NONE;
}

static PyObject *reader_start(Reader *self, PyObject *args) {
    PyObject *channel, *notices, *kinds, *run_id, *no_sources;
    long long since_ns;
    int wants_relatives;
    if (!PyArg_ParseTuple(args, "OO!OOLp", &channel, &PyList_Type, &notices, &kinds, &run_id,
                          &since_ns, &wants_relatives))
        return NULL;
    bool is_channel =
        Py_IS_TYPE(channel, mapping_type) && ((Mapping *)channel)->size >= CHANNEL_BYTES;
    if ((channel != Py_None && !is_channel) ||
        (kinds != Py_None && !PyFrozenSet_CheckExact(kinds)) ||
        (run_id != Py_None && !PyBytes_CheckExact(run_id)))
        return PyErr_Format(PyExc_TypeError, "expected a channel, a frozenset and bytes");
    if (!(no_sources = PyTuple_New(0)))
        return NULL;
    reader_clear((PyObject *)self);
    self->sources = no_sources;
    self->notices = Py_NewRef(notices);
    self->kinds = kinds == Py_None ? NULL : Py_NewRef(kinds);
    self->run_id = run_id == Py_None ? NULL : Py_NewRef(run_id);
    for (int form = RECORD_TEXT; form <= RECORD_THINKING; form++)
        self->wants_delta[form] =
            !self->kinds || PySet_Contains(kinds, delta_shapes[form]->kind) > 0;
    self->channel_mapping = is_channel ? Py_NewRef(channel) : NULL;
    self->since_ns = since_ns;
    self->wants_relatives = wants_relatives;
    self->horizon_ns = INT64_MAX;
    self->round = 1;
    self->tend_now = true;
    Py_RETURN_NONE;
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Reader *self = (Reader *)PyType_GenericNew(type, args, keywords);
    if (self)
        leave_source(self);
    return (PyObject *)self;
}

static int reader_traverse(Reader *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->sources);
    Py_VISIT(self->notices);
    Py_VISIT(self->error);
    return 0;
}

static void reader_dealloc(PyObject *self) {
    dealloc_by_clearing(self, reader_clear);
}

int add_reader(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_start", METHOD(reader_start), METH_VARARGS, NULL},
        {"_stop", reader_stop, METH_NOARGS, NULL},
        {"_set_sources", METHOD(reader_set_sources), METH_O, NULL},
        {"_has_news", METHOD(py_has_news), METH_NOARGS, NULL},
        {"_sleep", METHOD(reader_sleep), METH_O, NULL},
        {"_doze", METHOD(reader_doze), METH_O, NULL},
        {"_take", METHOD(reader_take), METH_NOARGS, NULL},
        {"_take_batch", METHOD(reader_take_batch), METH_O, NULL},
        {"_take_columns", METHOD(reader_take_columns), METH_O, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"_missed", T_ULONGLONG, offsetof(Reader, missed), 0, NULL},
        {"_tend_now", T_BOOL, offsetof(Reader, tend_now), 0, NULL},
        {"_merges", T_BOOL, offsetof(Reader, merges), 0, NULL},
        {"_polls", T_BOOL, offsetof(Reader, polls), 0, NULL},
        {"_horizon_ns", T_LONGLONG, offsetof(Reader, horizon_ns), 0, NULL},
        {"_is_at_horizon", T_BOOL, offsetof(Reader, is_at_horizon), 0, NULL},
        {"_carried", T_ULONGLONG, offsetof(Reader, carried), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, reader_new},
        {Py_tp_dealloc, reader_dealloc},
        {Py_tp_traverse, reader_traverse},
        {Py_tp_clear, reader_clear},
        {Py_tp_iter, PyObject_SelfIter},
        {Py_tp_iternext, reader_iternext},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Reader", sizeof(Reader), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    return (reader_type = add_type(module, &spec)) ? 0 : -1;
}
