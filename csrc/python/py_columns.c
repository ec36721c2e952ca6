/* Hands a reader's items on as columns, with no object for an event. */
#include "py_reader.h"

#include <wchar.h>

#include "py_codes.h"
#include "utf8.h"

/* A batch ends at this much text. Its offsets then fit the 32 bits of an Arrow string array,
 * however large the last record is. */
#define MAX_TEXT_BYTES (256 << 20)

/* malloc returns large buffers to the system when they are freed, and faulting them in again costs
 * several times more than filling them. So a reader keeps results within these limits for reuse. It
 * keeps two, because the caller usually still holds the last one when it asks for the next. */
#define MIN_REUSED_ROWS 1024
#define MAX_REUSED_ROWS 65536
#define MAX_REUSED_TEXT_BYTES (4 << 20)

/* The arrays are in the order of events/columns.py. The offsets have one more row than the rest. */
enum {
    SEQ,
    TIME,
    MISSED,
    TURN,
    KIND,
    RUN,
    PRODUCER,
    TRUNCATED,
    OFFSETS,
    DATA_OFFSETS,
    TOKEN_OFFSETS,
    ARRAYS
};
static const size_t row_bytes[ARRAYS] = {8, 8, 8, 4, 4, 4, 4, 1, 4, 4, 4};

/* These come after the arrays. Offsets tell where the part of each row lies. */
enum { TOKEN_IDS, LOGPROBS, DELTAS, DATA, RAGGED };

struct ragged_column {
    PyObject *bytes;
    size_t used;
};

struct columns {
    Py_ssize_t rows, capacity;
    PyObject *arrays[ARRAYS]; /* bytes */
    struct codes kinds, runs, producers;
    struct ragged_column ragged[RAGGED];
};

#define COLUMN(type, columns, array) ((type *)PyBytes_AS_STRING((columns)->arrays[array]))

static int resize(PyObject **bytes, size_t size) {
    /* The empty bytes object is shared, and so cannot grow. */
    if (!*bytes)
        return (*bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size)) ? 0 : -1;
    return _PyBytes_Resize(bytes, (Py_ssize_t)size);
}

static int resize_arrays(struct columns *columns, Py_ssize_t rows) {
    for (int i = 0; i < ARRAYS; i++)
        if (resize(&columns->arrays[i], (size_t)(rows + (i >= OFFSETS)) * row_bytes[i]) < 0)
            return -1;
    columns->capacity = rows;
    return 0;
}

/* Returns room for `length` more bytes, and for the padding of a record after them. */
static inline char *room_for(struct ragged_column *column, size_t length) {
    size_t needed = column->used + length + 8;
    if (unlikely(!column->bytes || (size_t)PyBytes_GET_SIZE(column->bytes) < needed) &&
        resize(&column->bytes, needed * 2 + 4096) < 0)
        return NULL;
    return PyBytes_AS_STRING(column->bytes) + column->used;
}

/* Writes the tokens past the used end of their columns. They count only once the row is whole. */
static inline int put_tokens(struct columns *columns, struct tokens tokens) {
    int32_t *ids = (int32_t *)room_for(&columns->ragged[TOKEN_IDS], tokens.count * sizeof *ids);
    float *logprobs =
        (float *)room_for(&columns->ragged[LOGPROBS], tokens.count * sizeof *logprobs);
    if (unlikely(!ids || !logprobs))
        return -1;
    for (size_t i = 0; i < tokens.count; i++) {
        ids[i] = token_id(tokens, i);
        logprobs[i] = token_logprob(tokens, i);
    }
    return 0;
}

/* Copies whole words, and makes the copy valid UTF-8. Returns false if that cannot be done. */
static inline bool copy_delta(char *copy, struct text text) {
    uint64_t bits = 0, word;
    for (size_t at = 0; at < text.length; at += 8) {
        memcpy(&word, text.bytes + at, 8);
        memcpy(copy + at, &word, 8);
        bits |= word;
    }
    return likely(!(bits & HIGH_BITS)) || utf8_mend((unsigned char *)copy, text.length);
}

static inline int append_payload(struct columns *columns, const struct item *item) {
    struct text text;
    struct tokens tokens;
    if (split_item(item, &tokens, &text) < 0 || (tokens.count && put_tokens(columns, tokens) < 0))
        return -1;
    struct ragged_column *column =
        item->form == RECORD_JSON ? &columns->ragged[DATA] : &columns->ragged[DELTAS];
    char *copy = room_for(column, text.length);
    if (!copy)
        return -1;
    if (item->form == RECORD_JSON) {
        memcpy(copy, text.bytes, text.length);
    } else if (unlikely(!copy_delta(copy, text))) {
        PyErr_SetString(PyExc_ValueError, "a delta is not UTF-8");
        return -1;
    }
    column->used += text.length;
    columns->ragged[TOKEN_IDS].used += tokens.count * sizeof(int32_t);
    columns->ragged[LOGPROBS].used += tokens.count * sizeof(float);
    return 0;
}

static inline int append_row(struct columns *columns, const struct item *item) {
    Py_ssize_t row = columns->rows;
    if (unlikely(row == columns->capacity) && resize_arrays(columns, row * 4) < 0)
        return -1;
    if ((COLUMN(int32_t, columns, KIND)[row] = code_of(&columns->kinds, item->kind)) < 0 ||
        (COLUMN(int32_t, columns, RUN)[row] = code_of(&columns->runs, item->run_id)) < 0 ||
        (COLUMN(int32_t, columns, PRODUCER)[row] = code_of(&columns->producers, item->producer)) <
            0 ||
        append_payload(columns, item) < 0)
        return -1;
    COLUMN(int64_t, columns, SEQ)[row] = item->stamp.seq;
    COLUMN(int64_t, columns, TIME)[row] = item->stamp.time_ns;
    COLUMN(int64_t, columns, MISSED)[row] = item->stamp.missed;
    COLUMN(int32_t, columns, TURN)[row] = item->turn;
    COLUMN(bool, columns, TRUNCATED)[row] = item->stamp.truncated;
    COLUMN(int32_t, columns, OFFSETS)[row + 1] = (int32_t)columns->ragged[DELTAS].used;
    COLUMN(int32_t, columns, DATA_OFFSETS)[row + 1] = (int32_t)columns->ragged[DATA].used;
    COLUMN(int32_t, columns, TOKEN_OFFSETS)
    [row + 1] = (int32_t)(columns->ragged[TOKEN_IDS].used / sizeof(int32_t));
    columns->rows++;
    return 0;
}

_Static_assert(sizeof(wchar_t) == sizeof(int32_t), "wmemset is the fastest fill of 32-bit values");

/* Fill the rows up to `end` with what consecutive deltas of one stream have in common. */
static void repeat_row(struct columns *columns, Py_ssize_t end) {
    Py_ssize_t first = columns->rows;
    static const int repeated[] = {TURN, KIND, RUN, PRODUCER, DATA_OFFSETS, TOKEN_OFFSETS};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(repeated); i++) {
        int32_t *array = COLUMN(int32_t, columns, repeated[i]) + (repeated[i] >= OFFSETS);
        wmemset((wchar_t *)array + first, array[first - 1], (size_t)(end - first));
    }
    int64_t *seqs = COLUMN(int64_t, columns, SEQ), seq = seqs[first - 1];
    for (Py_ssize_t row = first; row < end; row++)
        seqs[row] = ++seq;
    memset(COLUMN(int64_t, columns, MISSED) + first, 0, (size_t)(end - first) * sizeof(int64_t));
    memset(COLUMN(bool, columns, TRUNCATED) + first, 0, (size_t)(end - first));
    columns->rows = end;
}

/* Most records are deltas of the same stream as the one before, which is `last` and has
 * just become a row. These get their rows here, with no parsing and no search. */
static void append_deltas_like(Reader *self, struct columns *columns, const struct item *last,
                               Py_ssize_t max_rows) {
    struct ring_batch *batch = self->batch;
    const uint64_t *words = batch->words + batch->offset;
    const uint64_t *like = words - ring_words(batch->lengths[batch->index - 1]);
    size_t header_words = (size_t)((const uint64_t *)last->payload.bytes - like);
    Py_ssize_t first = columns->rows, row = first;
    size_t used = columns->ragged[DELTAS].used;
    size_t size = Py_MIN((size_t)Py_SIZE(columns->ragged[DELTAS].bytes), MAX_TEXT_BYTES);
    Py_ssize_t count = self->stop - batch->index;
    Py_ssize_t end = Py_MIN(first + count, Py_MIN(max_rows, columns->capacity));
    const uint32_t *lengths = batch->lengths + batch->index;
    char *text = PyBytes_AS_STRING(columns->ragged[DELTAS].bytes);
    int64_t *times = COLUMN(int64_t, columns, TIME), since_ns = self->since_ns;
    int32_t *offsets = COLUMN(int32_t, columns, OFFSETS);
    for (; row < end; row++) {
        size_t record_length = *lengths++, length = record_length - header_words * 8;
        if (unlikely(record_length < header_words * 8 || used + length + SHORT_DELTA_BYTES > size ||
                     !records_are_of_one_stream(words, like, header_words) ||
                     (int64_t)words[0] < since_ns))
            break;
        const uint64_t *delta = words + header_words;
        if (likely(length - 1 < SHORT_DELTA_BYTES &&
                   !((delta[0] | delta[(length - 1) / 8]) & HIGH_BITS)))
            memcpy(text + used, delta, SHORT_DELTA_BYTES);
        else if (!copy_delta(text + used, (struct text){(const char *)delta, length}))
            break;
        times[row] = (int64_t)words[0];
        offsets[row + 1] = (int32_t)(used += length);
        words = delta + ring_words(length);
    }
    repeat_row(columns, row);
    columns->ragged[DELTAS].used = used;
    batch->index += (uint32_t)(row - first);
    batch->offset = (size_t)(words - batch->words);
    source_move_to(self->current, self->current->position + (uint64_t)(row - first));
}

/* A reader that has slept finds its caches cold. Prefetching the streams of all the records in hand
 * is much faster than waiting for each in turn. This is always inlined, because GCC sees no effect
 * in the function and would drop the call. */
static inline __attribute__((always_inline)) void prefetch_streams(Reader *self) {
    const struct ring_batch *batch = self->batch;
    const uint64_t *words = batch->words + batch->offset;
    const struct known_stream *before = NULL, *stream;
    for (uint32_t i = batch->index; i < self->stop; i++, before = stream) {
        if (!(stream = stream_place(self, words, batch->lengths[i])) || stream == before)
            return;
        __builtin_prefetch(stream);
        __builtin_prefetch(&stream->words[KNOWN_RUN_ID_WORDS - 1]);
        words += ring_words(batch->lengths[i]);
    }
}

/* Takes over a buffer of an earlier result, unless something else still refers to it. */
static int reuse(PyObject *earlier, int index, PyObject **bytes) {
    PyObject *spare = PyTuple_GET_ITEM(earlier, index);
    if (Py_REFCNT(spare) > 1 || !PyBytes_GET_SIZE(spare))
        return 0;
    PyTuple_SET_ITEM(earlier, index, Py_NewRef(Py_None));
    *bytes = spare;
    /* A change of size makes a bytes object forget its hash. */
    return resize(bytes, (size_t)PyBytes_GET_SIZE(spare) + 1);
}

/* Returns how many rows the result before the last had, or 0 if it is still in use, or -1. */
static Py_ssize_t reuse_buffers(Reader *self, struct columns *columns) {
    PyObject *earlier = self->spare_columns[0];
    self->spare_columns[0] = self->spare_columns[1];
    self->spare_columns[1] = NULL;
    Py_ssize_t rows = 0;
    if (earlier && Py_REFCNT(earlier) == 1) {
        rows = PyBytes_GET_SIZE(PyTuple_GET_ITEM(earlier, SEQ)) / (Py_ssize_t)row_bytes[SEQ];
        for (int i = 0; rows >= 0 && i < ARRAYS + RAGGED; i++)
            if (reuse(earlier, i,
                      i < ARRAYS ? &columns->arrays[i] : &columns->ragged[i - ARRAYS].bytes) < 0)
                rows = -1;
    }
    Py_XDECREF(earlier);
    return rows;
}

/* The records in hand are a good guess at how many rows will come, as after one step of an engine.
 */
static int start(Reader *self, struct columns *columns, Py_ssize_t max_events) {
    Py_ssize_t in_hand = Py_MIN(self->stop ? self->stop - self->batch->index + 1 : 1, max_events);
    Py_ssize_t spare_rows = reuse_buffers(self, columns);
    if (spare_rows < 0 || resize_arrays(columns, Py_MAX(in_hand, spare_rows)) < 0 ||
        codes_reserve(&columns->runs, (int32_t)in_hand) < 0)
        return -1;
    for (int i = OFFSETS; i < ARRAYS; i++)
        COLUMN(int32_t, columns, i)[0] = 0;
    prefetch_streams(self);
    return 0;
}

static size_t text_bytes(const struct columns *columns) {
    return columns->ragged[DELTAS].used + columns->ragged[DATA].used +
           columns->ragged[TOKEN_IDS].used;
}

static void fill(Reader *self, struct columns *columns, Py_ssize_t max_events) {
    struct item item;
    PyObject *run_before = NULL; /* This is only compared, so it needs no reference. */
    while (columns->rows < max_events && text_bytes(columns) < MAX_TEXT_BYTES &&
           reader_next_item(self, &item) > 0) {
        if (unlikely((!columns->rows && start(self, columns, max_events) < 0) ||
                     append_row(columns, &item) < 0)) {
            reader_lose_item(self, item.producer, item.stamp.missed);
            return;
        }
        if (item.run_id == run_before && item.is_plain_delta && !item.flags)
            append_deltas_like(self, columns, &item, max_events);
        run_before = item.run_id;
    }
}

static PyObject *finish(struct columns *columns) {
    PyObject *buffers =
        resize_arrays(columns, columns->rows) < 0 ? NULL : PyTuple_New(ARRAYS + RAGGED);
    for (int i = 0; buffers && i < ARRAYS; i++)
        PyTuple_SET_ITEM(buffers, i, Py_NewRef(columns->arrays[i]));
    for (int i = 0; buffers && i < RAGGED; i++) {
        struct ragged_column *column = &columns->ragged[i];
        if (resize(&column->bytes, column->used) < 0)
            Py_CLEAR(buffers);
        else
            PyTuple_SET_ITEM(buffers, ARRAYS + i, Py_NewRef(column->bytes));
    }
    return buffers
               ? Py_BuildValue("NNNN", buffers, codes_as_tuple(&columns->kinds),
                               codes_as_tuple(&columns->runs), codes_as_tuple(&columns->producers))
               : NULL;
}

static void release(struct columns *columns) {
    codes_free(&columns->kinds);
    codes_free(&columns->runs);
    codes_free(&columns->producers);
    for (int i = 0; i < ARRAYS; i++)
        Py_XDECREF(columns->arrays[i]);
    for (int i = 0; i < RAGGED; i++)
        Py_XDECREF(columns->ragged[i].bytes);
}

/* Returns None if there are no events now. */
PyObject *reader_take_columns(Reader *self, PyObject *limit) {
    Py_ssize_t max_events = PyNumber_AsSsize_t(limit, NULL);
    struct columns columns = {0};
    PyObject *result = NULL;
    if (!PyErr_Occurred())
        fill(self, &columns, max_events);
    if (columns.rows && !PyErr_ExceptionMatches(PyExc_MemoryError)) {
        if (PyErr_Occurred())
            reader_postpone_error(self);
        result = finish(&columns);
    }
    if (result && self->sources && columns.rows >= MIN_REUSED_ROWS &&
        columns.rows <= MAX_REUSED_ROWS && text_bytes(&columns) <= MAX_REUSED_TEXT_BYTES)
        Py_XSETREF(self->spare_columns[1], Py_NewRef(PyTuple_GET_ITEM(result, 0)));
    if (!result) {
        self->missed += (uint64_t)columns.rows;
        self->carried += (uint64_t)columns.rows;
        result = PyErr_Occurred() ? reader_explain(self) : Py_NewRef(Py_None);
    }
    release(&columns);
    return result;
}
