/* Hands a reader's items on as ObservedEvents. */
#include "py_reader.h"

#include "py_context.h"

/* Most deltas are short and common, so their strings are kept instead of made again. */
#define KNOWN_TEXT_BITS 14
#define MAX_KNOWN_TEXT_BYTES 15
static struct known_text {
    uint64_t words[2]; /* eight bytes of the text; then its length in one byte, and seven more */
    PyObject *string;
} known_texts[1 << KNOWN_TEXT_BITS];

static inline bool is_ascii(struct text padded) {
    uint64_t bits = 0, word;
    for (size_t at = 0; at < padded.length; at += 8) {
        memcpy(&word, padded.bytes + at, 8);
        bits |= word;
    }
    return !(bits & HIGH_BITS);
}

static PyObject *new_string(struct text text) {
    /* For one character the interpreter has a string ready. */
    if (text.length < 2 || !is_ascii(text))
        return decode_text(text);
    PyObject *string = PyUnicode_New((Py_ssize_t)text.length, 127);
    if (string)
        memcpy((PyASCIIObject *)string + 1, text.bytes, text.length);
    return string;
}

static NOINLINE PyObject *learn_text(struct known_text *known, uint64_t first, uint64_t second,
                                     struct text text) {
    PyObject *string = new_string(text);
    if (string) {
        known->words[0] = first;
        known->words[1] = second;
        Py_XSETREF(known->string, Py_NewRef(string));
    }
    return string;
}

static inline PyObject *decode_delta(struct text text) {
    if (unlikely(text.length - 1 >= MAX_KNOWN_TEXT_BYTES))
        return new_string(text);
    uint64_t first, last;
    memcpy(&first, text.bytes, 8);
    memcpy(&last, text.bytes + (text.length - 1) / 8 * 8, 8);
    /* A mask takes the place of a branch on the length, which the processor could not predict. */
    uint64_t second = (last & -(uint64_t)(text.length > 8)) << 8 | text.length;
    struct known_text *known =
        &known_texts[(first + second) * HASH_MULTIPLIER >> (64 - KNOWN_TEXT_BITS)];
    if (likely(known->words[0] == first && known->words[1] == second))
        return Py_NewRef(known->string);
    return learn_text(known, first, second, text);
}

/* This calls Python, which may move the reader. So it first copies or takes a reference to
 * everything that the item borrows. */
static NOINLINE PyObject *decode_json(PyObject *decoder, struct item copy, PyObject *turn) {
    const struct item *item = &copy;
    static PyObject *method;
    if (!method && !(method = PyUnicode_InternFromString("_decode")))
        return NULL;
    PyObject *payload =
        PyBytes_FromStringAndSize(item->payload.bytes, (Py_ssize_t)item->payload.length);
    if (!payload)
        return NULL;
    PyObject *kind = Py_NewRef(item->kind), *run_id = Py_NewRef(item->run_id);
    PyObject *seq = PyLong_FromLongLong(item->stamp.seq);
    PyObject *time_ns = PyLong_FromLongLong(item->stamp.time_ns);
    PyObject *event = seq && time_ns
                          ? PyObject_CallMethodObjArgs(decoder, method, kind, turn, run_id, payload,
                                                       item->producer, seq, time_ns, NULL)
                          : NULL;
    if (event && check_context(event) < 0)
        Py_CLEAR(event);
    Py_DECREF(payload);
    Py_DECREF(kind);
    Py_DECREF(run_id);
    Py_XDECREF(seq);
    Py_XDECREF(time_ns);
    return event;
}

static inline PyObject *turn_object(int32_t turn) {
    return turn < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(turn);
}

static inline __attribute__((always_inline)) PyObject *decode_event(PyObject *decoder,
                                                                    const struct item *item) {
    PyObject *turn = turn_object(item->turn);
    if (unlikely(!turn))
        return NULL;
    PyObject *event = NULL, *delta;
    struct tokens tokens;
    struct text text;
    if (unlikely(item->form == RECORD_JSON)) {
        event = decode_json(decoder, *item, turn);
    } else if (likely(split_item(item, &tokens, &text) == 0 && (delta = decode_delta(text)))) {
        event = new_delta((enum role)item->form, Py_NewRef(item->run_id), turn, delta);
        return tokens.count ? delta_with_tokens(event, tokens) : event;
    }
    Py_DECREF(turn);
    return event;
}

PyObject *decode_item(PyObject *decoder, const struct item *item) {
    PyObject *event = decode_event(decoder, item);
    return event ? new_envelope(event, Py_NewRef(item->producer), item->stamp) : NULL;
}

PyObject *decode_record(PyObject *decoder, const uint64_t *words, size_t length, PyObject *producer,
                        long long seq, long long missed) {
    struct record record;
    if (!record_parse(words, length, &record) || record.form == RECORD_GAP)
        return PyErr_Format(PyExc_ValueError, "the record holds no event");
    bool is_relayed = record.flags & RECORD_RELAYED;
    struct item item = {
        .turn = record.turn,
        .form = record.form,
        .flags = record.flags,
        .stamp = {is_relayed ? (long long)record.seq : seq, record.time_ns, missed,
                  record.flags & RECORD_TRUNCATED},
        .payload = record.payload,
    };
    PyObject *seen = NULL;
    if ((item.producer = is_relayed ? new_string(record.producer) : Py_NewRef(producer)) &&
        (item.run_id = new_string(record.run_id)) &&
        (record.form != RECORD_JSON || (item.kind = new_string(record.kind))))
        seen = decode_item(decoder, &item);
    Py_XDECREF(item.producer);
    Py_XDECREF(item.run_id);
    Py_XDECREF(item.kind);
    return seen;
}

int append_unless_damaged(PyObject *events, PyObject *seen) {
    if (!seen && !PyErr_ExceptionMatches(PyExc_ValueError))
        return -1;
    PyErr_Clear();
    int status = seen ? PyList_Append(events, seen) : 0;
    Py_XDECREF(seen);
    return status;
}

/* Returns NULL with no exception if there is no event now. */
static PyObject *next_envelope(Reader *self) {
    struct item item;
    if (reader_next_item(self, &item) <= 0)
        return NULL;
    Py_INCREF(item.producer);
    PyObject *event = decode_event((PyObject *)self, &item);
    if (likely(event))
        return new_envelope(event, item.producer, item.stamp);
    reader_lose_item(self, item.producer, item.stamp.missed);
    Py_DECREF(item.producer);
    return NULL;
}

/* Has the Python subclass turn a SegmentError into one of our public errors. Returns NULL. */
PyObject *reader_explain(Reader *self) {
    if (!PyErr_ExceptionMatches(segment_error))
        return NULL;
    PyObject *cause = take_exception();
    PyObject *error = PyObject_CallMethod((PyObject *)self, "_explain", "O", cause);
    Py_DECREF(cause);
    if (error)
        restore_exception(error);
    return NULL;
}

PyObject *reader_take(Reader *self, PyObject *Py_UNUSED(unused)) {
    PyObject *seen = next_envelope(self);
    if (likely(seen))
        return seen;
    return PyErr_Occurred() ? reader_explain(self) : Py_NewRef(Py_None);
}

PyObject *reader_iternext(Reader *self) {
    PyObject *seen = next_envelope(self);
    if (likely(seen))
        return seen;
    return PyErr_Occurred() ? reader_explain(self)
                            : PyObject_CallMethod((PyObject *)self, "_wait_for_next", NULL);
}

/* Returns the known stream of a delta without tokens, or NULL for any other record. */
static inline const struct known_stream *plain_stream(Reader *self, const uint64_t *words,
                                                      size_t length) {
    const struct known_stream *stream = stream_place(self, words, length);
    return is_of_stream(stream, words) && !(stream->signature >> 24) ? stream : NULL;
}

/* Turns the next records into events for as long as they are plain deltas, which most are. It stops
 * before any other record, and before one that fails, and leaves that one to `next_envelope`.
 * The collector is off meanwhile, because a finaliser could move the reader or close it. */
static void append_plain_deltas(Reader *self, PyObject *events, Py_ssize_t max_events) {
    if (!reader_has_batch(self) || self->error || self->carried || self->current->pending)
        return;
    struct ring_batch *batch = self->batch;
    Source *source = self->current;
    const uint64_t *words = batch->words + batch->offset, *before = words;
    const struct known_stream *stream = NULL;
    uint64_t position = source->position;
    uint32_t index = batch->index;
    Py_ssize_t room = Py_MIN(self->stop - index, max_events - PyList_GET_SIZE(events));
    PyObject *turn = NULL;
    int was_enabled = PyGC_Disable();
    for (; room > 0 && (int64_t)words[0] >= self->since_ns; room--) {
        size_t length = batch->lengths[index];
        if (!stream || length < stream->header_bytes ||
            !records_are_of_one_stream(words, before, stream->header_bytes / 8)) {
            if (!(stream = plain_stream(self, words, length)))
                break;
            Py_XSETREF(turn, turn_object((int32_t)words[1]));
        }
        struct text text = {(const char *)words + stream->header_bytes,
                            length - stream->header_bytes};
        struct stamp stamp = {.seq = (long long)position + 1, .time_ns = (long long)words[0]};
        enum role role = (enum role)(stream->signature >> 16);
        PyObject *delta = turn ? decode_delta(text) : NULL;
        PyObject *event =
            delta ? new_delta(role, Py_NewRef(stream->run_id), Py_NewRef(turn), delta) : NULL;
        PyObject *seen = event ? new_envelope(event, Py_NewRef(source->producer), stamp) : NULL;
        int status = seen ? PyList_Append(events, seen) : -1;
        Py_XDECREF(seen);
        if (unlikely(status < 0)) {
            PyErr_Clear();
            break;
        }
        before = words;
        words += ring_words(length);
        index++;
        position++;
    }
    batch->index = index;
    batch->offset = (size_t)(words - batch->words);
    source_move_to(source, position);
    Py_XDECREF(turn);
    if (was_enabled)
        PyGC_Enable();
}

PyObject *reader_take_batch(Reader *self, PyObject *limit) {
    Py_ssize_t max_events = PyNumber_AsSsize_t(limit, NULL);
    PyObject *events = PyErr_Occurred() ? NULL : PyList_New(0), *seen;
    if (!events)
        return NULL;
    while (PyList_GET_SIZE(events) < max_events && (seen = next_envelope(self))) {
        int status = PyList_Append(events, seen);
        Py_DECREF(seen);
        if (status < 0) {
            self->missed++;
            self->carried++;
            break;
        }
        append_plain_deltas(self, events, max_events);
    }
    if (!PyErr_Occurred())
        return events;
    if (PyList_GET_SIZE(events)) {
        reader_postpone_error(self);
        return events;
    }
    Py_DECREF(events);
    return reader_explain(self);
}
