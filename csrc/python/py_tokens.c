/* Reads token ids and log probabilities from sequences and buffers, and makes tuples of them. */
#include "py_tokens.h"

#include <math.h>

/* What a word holds after an argument has been read into it. */
enum meaning { AS_INTEGER, AS_LOGPROB };

static int refuse_integer(const char *name, PyObject *value) {
    if (value)
        PyErr_Format(PyExc_ValueError, "%s must be from 0 to %d, not %.40R", name, TOKEN_MAX_ID,
                     value);
    Py_XDECREF(value);
    return -1;
}

static inline int put_integer(uint64_t *word, long long value, const char *name) {
    if (unlikely((unsigned long long)value > TOKEN_MAX_ID))
        return refuse_integer(name, PyLong_FromLongLong(value));
    *word = (*word & ~(uint64_t)UINT32_MAX) | (uint64_t)value;
    return 0;
}

static int refuse_type(const char *name, const char *wanted, PyObject *value) {
    PyErr_Format(PyExc_TypeError, "%s must be %s, not %s", name, wanted, Py_TYPE(value)->tp_name);
    return -1;
}

static inline int read_integer(uint64_t *word, PyObject *item, const char *name) {
    if (unlikely(!PyLong_CheckExact(item)) && (!PyIndex_Check(item) || PyBool_Check(item)))
        return refuse_type(name, "of type int", item);
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (unlikely(value == -1) && (overflow || PyErr_Occurred()))
        return refuse_integer(name, overflow ? Py_NewRef(item) : NULL);
    return put_integer(word, value, name);
}

static inline int read_logprob(uint64_t *word, PyObject *item, const char *name) {
    double value = NAN;
    if (likely(PyFloat_CheckExact(item))) {
        value = PyFloat_AS_DOUBLE(item);
    } else if (item != Py_None) {
        if (!PyNumber_Check(item) || PyBool_Check(item))
            return refuse_type(name, "of type float or None", item);
        if ((value = PyFloat_AsDouble(item)) == -1 && PyErr_Occurred())
            return -1;
    }
    *word = token_with_logprob(*word, (float)value);
    return 0;
}

/* The first argument sets the count, and a second must agree with it. */
static int make_room(struct numbers *numbers, Py_ssize_t count) {
    if (numbers->words) {
        if (count == numbers->count)
            return 0;
        PyErr_Format(PyExc_ValueError, "got %zd token_ids but %zd logprobs", numbers->count, count);
        return -1;
    }
    if (!(numbers->words = PyMem_New(uint64_t, (size_t)count))) {
        PyErr_NoMemory();
        return -1;
    }
    numbers->count = count;
    for (Py_ssize_t i = 0; i < count; i++)
        numbers->words[i] = TOKEN_NO_LOGPROB;
    return 0;
}

/* Returns the struct module's letter for the items, or 0 unless they are single numbers in this
 * machine's byte order. */
static char letter_of(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    format += format[0] && strchr("@=<", format[0]);
    return format[0] && !format[1] ? format[0] : 0;
}

/* Returns 1 if the buffer was read, 0 if its items are of a rare type that must go through Python,
 * and -1 after an error. */
static int read_buffer(const Py_buffer *view, enum meaning meaning, const char *name,
                       struct numbers *numbers) {
    if (view->ndim != 1) {
        PyErr_Format(PyExc_ValueError, "%s must have one dimension, not %d: use .ravel()", name,
                     view->ndim);
        return -1;
    }
    char letter = letter_of(view);
    if (!letter || !strchr(meaning == AS_LOGPROB ? "fd" : "ilqI", letter))
        return 0;
    if (make_room(numbers, view->len / view->itemsize) < 0)
        return -1;
    const char *at = view->buf;
    Py_ssize_t stride = view->strides ? view->strides[0] : view->itemsize;
    bool is_wide = view->itemsize == 8;
    for (uint64_t *word = numbers->words, *end = word + numbers->count; word < end; word++) {
        union {
            int32_t narrow;
            int64_t wide;
            float single;
            double precise;
        } item;
        is_wide ? memcpy(&item, at, 8) : memcpy(&item, at, 4);
        at += stride;
        if (meaning == AS_LOGPROB) {
            *word = token_with_logprob(*word, is_wide ? (float)item.precise : item.single);
            continue;
        }
        long long value = is_wide         ? item.wide
                          : letter == 'I' ? (long long)(uint32_t)item.narrow
                                          : item.narrow;
        if (put_integer(word, value, name) < 0)
            return -1;
    }
    return 1;
}

static int read_sequence(PyObject *given, enum meaning meaning, const char *name,
                         struct numbers *numbers) {
    if (PyUnicode_Check(given) || !PySequence_Check(given))
        return refuse_type(name, "a sequence or an array of numbers", given);
    /* This works on a copy, since reading an item may run Python that changes a list. */
    PyObject *items = PySequence_Tuple(given);
    int status = items ? make_room(numbers, PyTuple_GET_SIZE(items)) : -1;
    for (Py_ssize_t i = 0; status == 0 && i < numbers->count; i++)
        status = meaning == AS_LOGPROB
                     ? read_logprob(&numbers->words[i], PyTuple_GET_ITEM(items, i), name)
                     : read_integer(&numbers->words[i], PyTuple_GET_ITEM(items, i), name);
    Py_XDECREF(items);
    return status;
}

static int read_numbers(PyObject *given, enum meaning meaning, const char *name,
                        struct numbers *numbers) {
    if (PyObject_CheckBuffer(given)) {
        Py_buffer view;
        if (PyObject_GetBuffer(given, &view, PyBUF_RECORDS_RO) < 0)
            return -1;
        int status = read_buffer(&view, meaning, name, numbers);
        PyBuffer_Release(&view);
        if (status)
            return Py_MIN(status, 0);
    }
    return read_sequence(given, meaning, name, numbers);
}

int read_counts(PyObject *given, const char *name, struct numbers *counts) {
    if (read_numbers(given, AS_INTEGER, name, counts) < 0)
        return -1;
    for (Py_ssize_t i = 0; i < counts->count; i++)
        counts->words[i] &= TOKEN_MAX_ID;
    return 0;
}

int read_tokens(PyObject *ids, PyObject *logprobs, struct numbers *tokens) {
    if (ids && read_numbers(ids, AS_INTEGER, "token_ids", tokens) < 0)
        return -1;
    return logprobs ? read_numbers(logprobs, AS_LOGPROB, "logprobs", tokens) : 0;
}

int read_token(PyObject *id, PyObject *logprob, uint64_t *word) {
    *word = 0;
    return read_integer(word, id, "token_id") < 0 ? -1 : read_logprob(word, logprob, "logprob");
}

/* Numbers cannot form a cycle, so the tuple is hidden from the collector. The collector is also off
 * meanwhile, so no finaliser runs. */
static PyObject *tuple_of(struct tokens tokens, size_t count,
                          PyObject *(*item_of)(struct tokens, size_t)) {
    int was_enabled = PyGC_Disable();
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    if (was_enabled)
        PyGC_Enable();
    if (tuple && count)
        PyObject_GC_UnTrack(tuple);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *item = item_of(tokens, i);
        if (item)
            PyTuple_SET_ITEM(tuple, (Py_ssize_t)i, item);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *id_object(struct tokens tokens, size_t index) {
    return PyLong_FromLong(token_id(tokens, index));
}

/* One NaN object is shared, because tuples with a NaN are equal only if it is the same object. */
static PyObject *logprob_object(struct tokens tokens, size_t index) {
    static PyObject *nan;
    float logprob = token_logprob(tokens, index);
    if (likely(!isnan(logprob)))
        return PyFloat_FromDouble(logprob);
    return Py_XNewRef(nan ? nan : (nan = PyFloat_FromDouble(NAN)));
}

PyObject *token_ids_tuple(struct tokens tokens) {
    return tuple_of(tokens, tokens.has_ids ? tokens.count : 0, id_object);
}

PyObject *logprobs_tuple(struct tokens tokens) {
    return tuple_of(tokens, tokens_have_logprobs(tokens) ? tokens.count : 0, logprob_object);
}
