/* Turns contexts into records. What is rare is left to the subclass in hub/publisher.py. */
#include "py_publisher.h"

#include "channel.h"
#include "open_runs.h"
#include "py_files.h"
#include "py_flat_json.h"
#include "py_json.h"

void delta_header_init(struct delta_header *header, PyObject *run_id, int32_t turn) {
    struct text text;
    *header = (struct delta_header){.unfit = RING_MAX_ARENA_BYTES};
    if (!quick_utf8(run_id, &text) || text.length > sizeof header->run_id)
        return;
    header->summary = record_summary(turn, text.length, 0, 0);
    header->bytes = (uint32_t)(2 + ring_words(text.length)) * 8;
    header->unfit = 0;
    memcpy(header->run_id, text.bytes, text.length);
}

bool cached_utf8(PyObject *string, struct text *text) {
    Py_ssize_t count = PyUnicode_GET_LENGTH(string), length;
    if (count > QUICK_UTF8_CHARS)
        return false;
    /* Look for surrogates here, as raising for one could start the collector and so run Python. */
    int kind = PyUnicode_KIND(string);
    for (Py_ssize_t i = 0; kind != PyUnicode_1BYTE_KIND && i < count; i++)
        if (Py_UNICODE_IS_SURROGATE(PyUnicode_READ(kind, PyUnicode_DATA(string), i)))
            return false;
    const char *bytes = PyUnicode_AsUTF8AndSize(string, &length);
    if (!bytes) {
        PyErr_Clear();
        return false;
    }
    *text = (struct text){bytes, (size_t)length};
    return true;
}

static bool is_open(const Publisher *self) {
    return self->generation == fork_generation;
}

static bool journal_has_room(Publisher *self, uint64_t records, uint64_t words) {
    return !self->saver || saver_has_room(self->saver->saver, &self->writer, records, words);
}

bool publisher_has_room(Publisher *self, uint64_t records, uint64_t words) {
    if (self->awaits_first_event)
        return false;
    if (self->saver &&
        (self->unannounced || atomic_load(&self->saver->saver->failures) != self->failures_seen))
        return false;
    return journal_has_room(self, records, words);
}

/* The child of a fork resets the counts of losses, since its parent reports those. */
static void forget_inherited_losses(Publisher *self) {
    if (self->counted_in != fork_generation)
        self->dropped = self->unannounced = self->missed_upstream = 0;
    self->counted_in = fork_generation;
}

#define GAP_WORDS 3

static void announce_losses(Publisher *self) {
    if (!self->unannounced || !is_open(self))
        return;
    if (!journal_has_room(self, 1, GAP_WORDS)) {
        atomic_store(&self->saver->saver->checkpoint,
                     0); /* The next event then waits for room, and announces the losses. */
        return;
    }
    struct record gap = {.time_ns = clock_now_ns(),
                         .turn = RECORD_NO_TURN,
                         .form = RECORD_GAP,
                         .missed = (uint64_t)self->unannounced};
    self->unannounced = 0;
    record_write(&self->writer, &gap);
    wake_readers(self->wake);
}

/* The objects that own the texts of a record. */
struct owners {
    PyObject *run_id, *producer, *kind, *payload;
    char *flat_json; /* room for a payload that needs no object */
};

static int adopt_payload(PyObject *bytes, struct record *record, struct owners *owners) {
    Py_XSETREF(owners->payload, bytes);
    char *start;
    Py_ssize_t length;
    if (!bytes || PyBytes_AsStringAndSize(bytes, &start, &length) < 0)
        return -1;
    record->payload = (struct text){start, (size_t)length};
    return 0;
}

/* Returns the context's JSON, or empty bytes if it is too large to be worth encoding whole. */
static PyObject *encode_data(Publisher *self, PyObject *context) {
    Py_ssize_t max_bytes = (Py_ssize_t)self->max_payload_bytes;
    if (shape_of(context)->role != UNKNOWN_KIND) {
        PyObject *data = context_data(context);
        if (!data)
            return NULL;
        PyObject *json =
            is_small_plain_json(data, max_bytes) ? PyObject_CallOneArg(self->dumps, data) : NULL;
        Py_DECREF(data);
        /* orjson raises a TypeError for a lone surrogate. */
        if (json || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)))
            return json;
        PyErr_Clear();
    }
    return PyObject_CallMethod((PyObject *)self, "_encode", "On", context, max_bytes);
}

static size_t token_count(PyObject *context) {
    return shape_of(context)->role != TEXT_DELTA
               ? 0
               : (size_t)Py_MAX(Py_SIZE(context_slot(context, TOKEN_IDS_SLOT)),
                                Py_SIZE(context_slot(context, LOGPROBS_SLOT)));
}

/* Put the first `count` tokens of a delta before the text that the record has as its payload. */
static int add_tokens(PyObject *delta, size_t count, struct record *record, struct owners *owners) {
    record->flags &= (uint8_t)~RECORD_TOKEN_FLAGS;
    if (likely(!count))
        return 0;
    struct numbers read = {0};
    struct tokens tokens = {.count = count};
    PyObject *payload = NULL;
    if (read_token_slots(((Context *)delta)->slots, &read, &tokens.has_ids) == 0 &&
        (payload =
             PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * 8 + record->payload.length)))) {
        link_tokens(read.words, count);
        memcpy(PyBytes_AS_STRING(payload), read.words, count * 8);
        memcpy(PyBytes_AS_STRING(payload) + count * 8, record->payload.bytes,
               record->payload.length);
        record->flags |= tokens_flags(tokens);
    }
    PyMem_Free(read.words);
    return adopt_payload(payload, record, owners);
}

static int fill_record(Publisher *self, PyObject *context, const Envelope *origin,
                       struct record *record, struct owners *owners) {
    const struct shape *shape = shape_of(context);
    record->turn = turn_number(context_slot(context, TURN_SLOT));
    if (!(owners->run_id = encode_text(context_slot(context, RUN_ID_SLOT), &record->run_id)))
        return -1;
    if (origin) {
        record->flags = RECORD_RELAYED | (origin->stamp.truncated ? RECORD_TRUNCATED : 0);
        record->seq = (uint64_t)origin->stamp.seq;
        record->missed = (uint64_t)origin->stamp.missed;
        if (!(owners->producer = encode_text(origin->producer, &record->producer)))
            return -1;
    }
    if (shape->role <= THINKING_DELTA) {
        record->form = (uint8_t)shape->role;
        owners->payload = encode_text(context_slot(context, DELTA_SLOT), &record->payload);
        return owners->payload ? add_tokens(context, token_count(context), record, owners) : -1;
    }
    record->form = RECORD_JSON;
    PyObject *kind = shape->role == UNKNOWN_KIND ? context_slot(context, KIND_SLOT) : shape->kind;
    if (!(owners->kind = encode_text(kind, &record->kind)))
        return -1;
    if (shape->role != UNKNOWN_KIND) {
        record->payload =
            (struct text){owners->flat_json, write_flat_json(context, owners->flat_json)};
        if (record->payload.length)
            return 0;
    }
    return adopt_payload(encode_data(self, context), record, owners);
}

static int cut_to_fit(Publisher *self, PyObject *context, struct record *record,
                      struct owners *owners) {
    size_t limit = self->writer.ring.max_record_bytes, bytes = record_bytes(record);
    bool was_encoded = record->form != RECORD_JSON || record->payload.length;
    if (likely(was_encoded && bytes <= limit && record->payload.length <= self->max_payload_bytes))
        return 0;
    Py_ssize_t room = (Py_ssize_t)limit - (Py_ssize_t)(bytes - record->payload.length);
    room = Py_MIN(room, (Py_ssize_t)self->max_payload_bytes);
    record->flags |= RECORD_TRUNCATED;
    /* Tokens and text each get half of the room, and whatever the other does not need. */
    Py_ssize_t token_bytes = (Py_ssize_t)token_count(context) * 8;
    Py_ssize_t text_bytes = (Py_ssize_t)record->payload.length - token_bytes;
    size_t kept = (size_t)Py_MAX(0, Py_MIN(token_bytes, Py_MAX(room / 2, room - text_bytes))) / 8;
    PyObject *cut =
        PyObject_CallMethod((PyObject *)self, "_cut", "On", context, room - (Py_ssize_t)kept * 8);
    if (adopt_payload(cut, record, owners) < 0 || add_tokens(context, kept, record, owners) < 0)
        return -1;
    if (record_bytes(record) <= limit)
        return 0;
    PyErr_Format(PyExc_ValueError, "its ids alone are over %zu bytes: raise arena_bytes", limit);
    return -1;
}

enum outcome { PUBLISHED, NO_RING, FAILED, INTERRUPTED };

/* Python code runs before and during this call, so another thread may publish or close
 * meanwhile. */
static enum outcome write_when_there_is_room(Publisher *self, struct record *record) {
    uint64_t words = ring_words(record_bytes(record));
    while (is_open(self) && !publisher_has_room(self, 1, words)) {
        PyObject *result =
            PyObject_CallMethod((PyObject *)self, "_wait_for_room", "K", (unsigned long long)words);
        if (!result)
            return INTERRUPTED;
        Py_DECREF(result);
        announce_losses(self);
    }
    if (!is_open(self))
        return NO_RING;
    if (!(record->flags & RECORD_RELAYED))
        record->time_ns = clock_now_ns();
    record_write(&self->writer, record);
    wake_readers(self->wake);
    return PUBLISHED;
}

static struct open_runs *open_runs_of(Publisher *self) {
    return self->runs_mapping && is_open(self) ? ((Mapping *)self->runs_mapping)->memory : NULL;
}

static enum outcome try_to_publish(Publisher *self, PyObject *context, const Envelope *origin) {
    struct record record = {.time_ns = origin ? origin->stamp.time_ns : 0};
    if (unlikely(!is_open(self))) {
        PyObject *result = PyObject_CallMethod((PyObject *)self, "_reopen", NULL);
        if (!result)
            return FAILED;
        Py_DECREF(result);
        if (!is_open(self))
            return NO_RING;
    }
    char flat_json[FLAT_JSON_BYTES];
    struct owners owners = {.flat_json = flat_json};
    enum outcome outcome = FAILED;
    enum role role = origin ? UNKNOWN_KIND : shape_of(context)->role;
    if (fill_record(self, context, origin, &record, &owners) == 0 &&
        cut_to_fit(self, context, &record, &owners) == 0) {
        if (role == RUN_START && open_runs_of(self))
            open_runs_add(open_runs_of(self), record.run_id);
        outcome = write_when_there_is_room(self, &record);
    }
    if (role == RUN_END && open_runs_of(self))
        open_runs_remove(open_runs_of(self), record.run_id);
    Py_XDECREF(owners.run_id);
    Py_XDECREF(owners.producer);
    Py_XDECREF(owners.kind);
    Py_XDECREF(owners.payload);
    return outcome;
}

PyObject *publish_context(Publisher *self, PyObject *context, const Envelope *origin) {
    enum outcome outcome = try_to_publish(self, context, origin);
    if (likely(outcome == PUBLISHED))
        Py_RETURN_NONE;
    forget_inherited_losses(self);
    self->dropped++;
    self->unannounced += 1 + (origin ? origin->stamp.missed : 0);
    announce_losses(self);
    if (outcome == INTERRUPTED || (outcome == FAILED && !PyErr_ExceptionMatches(PyExc_Exception)))
        return NULL;
    PyObject *error = outcome == FAILED ? take_exception() : Py_NewRef(Py_None);
    PyObject *result = PyObject_CallMethod((PyObject *)self, "_report", "OO", context, error);
    Py_DECREF(error);
    return result;
}

PyObject *publisher_call(PyObject *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *context;
    if (!PyArg_ParseTuple(args, "O", &context) || check_context(context) < 0)
        return NULL;
    return publish_context((Publisher *)self, context, NULL);
}

/* Announce the upstream losses that no envelope reports. `claimed` is how many the next envelope
 * reports itself. */
static void announce_unclaimed(Publisher *self, long long claimed) {
    forget_inherited_losses(self);
    self->unannounced += Py_MAX(self->missed_upstream - claimed, 0);
    self->missed_upstream = 0;
    announce_losses(self);
}

static PyObject *publisher_relay(Publisher *self, PyObject *seen) {
    if (Py_TYPE(seen) != envelope_type)
        return PyErr_Format(PyExc_TypeError, "expected an ObservedEvent, not %s",
                            Py_TYPE(seen)->tp_name);
    announce_unclaimed(self, ((Envelope *)seen)->stamp.missed);
    return publish_context(self, ((Envelope *)seen)->event, (Envelope *)seen);
}

static PyObject *publisher_expect_loss(Publisher *self, PyObject *count) {
    long long lost = PyLong_AsLongLong(count);
    if (lost == -1 && PyErr_Occurred())
        return NULL;
    forget_inherited_losses(self);
    self->missed_upstream += lost;
    Py_RETURN_NONE;
}

static PyObject *publisher_announce(Publisher *self, PyObject *Py_UNUSED(unused)) {
    announce_unclaimed(self, 0);
    return PyBool_FromLong(self->unannounced == 0);
}

static PyObject *get_is_started(Publisher *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_open(self));
}

static PyObject *get_dropped(Publisher *self, void *Py_UNUSED(unused)) {
    forget_inherited_losses(self);
    return PyLong_FromLongLong(self->dropped);
}

static PyObject *publisher_lacks_room(Publisher *self, PyObject *count) {
    uint64_t words = PyLong_AsUnsignedLongLong(count);
    if (PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(is_open(self) && !journal_has_room(self, 1, Py_MAX(words, GAP_WORDS)));
}

static PyObject *publisher_format(Publisher *self, PyObject *args) {
    Mapping *ring;
    unsigned long long capacity, arena_bytes;
    int has_link;
    if (!PyArg_ParseTuple(args, "O!KKp", mapping_type, &ring, &capacity, &arena_bytes, &has_link))
        return NULL;
    if (!ring->writable ||
        ring->size != ring_bytes(capacity, arena_bytes) + (has_link ? RING_LINK_BYTES : 0))
        return PyErr_Format(PyExc_ValueError, "the mapping does not suit such a ring");
    self->generation = 0;
    ring_create(&self->writer, ring->memory, capacity, arena_bytes);
    if (has_link)
        ring_add_link(&self->writer);
    /* The rest of a record is for its time and ids. */
    self->max_payload_bytes = self->writer.ring.max_record_bytes - Py_MIN(arena_bytes / 8, 8192);
    Py_XSETREF(self->ring_mapping, Py_NewRef(ring));
    Py_RETURN_NONE;
}

static void choose_checkpoint(Publisher *self) {
    static shared_word never = UINT64_MAX, at_once = 0;
    self->checkpoint = self->awaits_first_event ? &at_once
                       : self->saver            ? &self->saver->saver->checkpoint
                                                : &never;
}

static PyObject *get_awaits_first_event(Publisher *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(self->awaits_first_event);
}

static int set_awaits_first_event(Publisher *self, PyObject *value, void *Py_UNUSED(unused)) {
    self->awaits_first_event = value == Py_True;
    choose_checkpoint(self);
    return 0;
}

static void use_saver(Publisher *self, Saver *saver) {
    size_t quick_bytes = (SAVER_QUICK_WORDS - 2 - DELTA_RUN_ID_WORDS) * 8;
    self->quick_payload_bytes = Py_MIN(self->max_payload_bytes, saver ? quick_bytes : SIZE_MAX);
    self->failures_seen = 0;
    Py_XSETREF(self->saver, (Saver *)Py_XNewRef((PyObject *)saver));
    choose_checkpoint(self);
}

static PyObject *publisher_start(Publisher *self, PyObject *args) {
    Mapping *mapping;
    PyObject *runs;
    Saver *saver = NULL;
    if (!PyArg_ParseTuple(args, "O!O|O!", mapping_type, &mapping, &runs, saver_type, &saver))
        return NULL;
    bool has_runs = Py_IS_TYPE(runs, mapping_type) && ((Mapping *)runs)->writable &&
                    ((Mapping *)runs)->size == OPEN_RUNS_BYTES;
    if (!self->ring_mapping || !self->dumps || !mapping->writable || mapping->size < CHANNEL_BYTES)
        return PyErr_Format(PyExc_ValueError, "there is no ring or no channel to start with");
    struct channel *channel = mapping->memory;
    Py_XSETREF(self->channel_mapping, Py_NewRef(mapping));
    self->wake = &channel->wake;
    Py_XSETREF(self->runs_mapping, has_runs ? Py_NewRef(runs) : NULL);
    use_saver(self, saver);
    /* Pairs with the load in py_source.c. It is stored before any record, so a reader that sees a
     * record also sees the serial. */
    atomic_store(&self->writer.ring.header->serial, channel_announce(channel));
    self->generation = fork_generation;
    forget_inherited_losses(self);
    announce_losses(self);
    Py_RETURN_NONE;
}

/* The child of a fork only unmaps an inherited ring, since its parent closes it. */
static PyObject *publisher_stop(Publisher *self, PyObject *Py_UNUSED(unused)) {
    if (is_open(self)) {
        ring_close(&self->writer);
        wake_readers(self->wake);
        ring_release_unused(&self->writer);
    }
    self->generation = 0;
    use_saver(self, NULL);
    Py_CLEAR(self->ring_mapping);
    Py_CLEAR(self->channel_mapping);
    Py_CLEAR(self->runs_mapping);
    Py_RETURN_NONE;
}

static void publisher_dealloc(Publisher *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(self->ring_mapping);
    Py_XDECREF(self->channel_mapping);
    Py_XDECREF(self->runs_mapping);
    Py_XDECREF(self->dumps);
    Py_XDECREF(self->saver);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_publisher(PyObject *module) {
    static PyMethodDef methods[] = {
        {"relay", METHOD(publisher_relay), METH_O, NULL},
        {"expect_loss", METHOD(publisher_expect_loss), METH_O, NULL},
        {"_announce_losses", METHOD(publisher_announce), METH_NOARGS, NULL},
        {"_lacks_room", METHOD(publisher_lacks_room), METH_O, NULL},
        {"_format", METHOD(publisher_format), METH_VARARGS, NULL},
        {"_start", METHOD(publisher_start), METH_VARARGS, NULL},
        {"_stop", METHOD(publisher_stop), METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"max_payload_bytes", T_PYSSIZET, offsetof(Publisher, max_payload_bytes), READONLY, NULL},
        {"_failures_seen", T_ULONGLONG, offsetof(Publisher, failures_seen), 0, NULL},
        {"_dumps", T_OBJECT_EX, offsetof(Publisher, dumps), 0, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"dropped", (getter)get_dropped, NULL, NULL, NULL},
        {"_awaits_first_event", (getter)get_awaits_first_event, (setter)set_awaits_first_event,
         NULL, NULL},
        {"_is_started", (getter)get_is_started, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_getset, getset},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, publisher_dealloc},
        {Py_tp_call, publisher_call},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Publisher", sizeof(Publisher), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    return add_type(module, &spec) ? 0 : -1;
}
