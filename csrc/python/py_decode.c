/* Hands a reader's items on as ObservedEvents. */
#include "py_reader.h"

#include "py_context.h"

/* Most deltas are short and common, so their strings are kept instead of made again. */
#define KNOWN_TEXT_BITS 12
static struct known_text {
    uint64_t word;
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

static inline PyObject *decode_delta(struct text text) {
    if (text.length - 1 >= 8)
        return new_string(text);
    uint64_t word;
    memcpy(&word, text.bytes, 8);
    struct known_text *known = &known_texts[word * HASH_MULTIPLIER >> (64 - KNOWN_TEXT_BITS)];
    /* The length tells padding from NUL characters. */
    if (known->word == word && known->string &&
        (size_t)PyUnicode_GET_LENGTH(known->string) == text.length)
        return Py_NewRef(known->string);
    PyObject *string = new_string(text);
    if (string && PyUnicode_IS_ASCII(string)) {
        known->word = word;
        Py_XSETREF(known->string, Py_NewRef(string));
    }
    return string;
}

/* Everything borrowed is copied or owned before any Python can run. */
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

static inline __attribute__((always_inline)) PyObject *decode_event(PyObject *decoder,
                                                                    const struct item *item) {
    PyObject *turn = item->turn < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(item->turn);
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

/* NULL without an exception if there is none now. */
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

/* A failure becomes one of our own errors in a single place, the subclass. */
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
