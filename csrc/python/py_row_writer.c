/* Turns deltas into ledger rows, and holds them until the ledger writes.
 *
 * Only a string that needs no escape is copied here. Any other goes to events/jsontext.py. */
#include "py_envelope.h"

#include <time.h>

#include "py_context.h"

typedef struct {
    PyObject_HEAD
    PyObject *stamp;    /* numbers a context, without running Python */
    PyObject *dumps;    /* jsontext.dumps */
    PyObject *fallback; /* takes each context that is not held here */
    char *rows;
    Py_ssize_t size, capacity;
    Py_ssize_t limit; /* no row is begun at or past this size */
    long long second;
    char second_text[20];
} DeltaRows;

/* The keys, the punctuation and the numbers of a row, at their longest. */
#define ROW_OVERHEAD 192
/* A longer delta goes the general way, which knows the limit on a row's size. */
#define MAX_DELTA_CHARS 16384

#define PUT(at, literal) ((char *)memcpy(at, literal, sizeof literal - 1) + sizeof literal - 1)

static inline bool needs_no_escape(PyObject *string) {
    int kind = PyUnicode_KIND(string);
    const void *data = PyUnicode_DATA(string);
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(string); i++) {
        Py_UCS4 c = PyUnicode_READ(kind, data, i);
        if (c < 0x20 || c == '"' || c == '\\' ||
            (c > 0x7F && (c == 0x85 || c == 0x2028 || c == 0x2029 || Py_UNICODE_IS_SURROGATE(c))))
            return false;
    }
    return true;
}

/* What stands between the quotes. Returns the object that owns the bytes of `text`. */
static inline PyObject *quoted(DeltaRows *self, PyObject *string, struct text *text) {
    if (likely(needs_no_escape(string)))
        return encode_text(string, text);
    PyObject *json = PyObject_CallOneArg(self->dumps, string);
    if (json)
        *text = (struct text){PyBytes_AS_STRING(json) + 1, (size_t)PyBytes_GET_SIZE(json) - 2};
    return json;
}

static inline char *put_text(char *at, struct text text) {
    return (char *)memcpy(at, text.bytes, text.length) + text.length;
}

static inline char *put_number(char *at, unsigned long long number, int least_digits) {
    char digits[20];
    int count = 0;
    for (; number || count < least_digits; number /= 10)
        digits[count++] = (char)('0' + number % 10);
    while (count)
        *at++ = digits[--count];
    return at;
}

static inline char *put_time(DeltaRows *self, char *at, long long time_ns) {
    time_t second = time_ns / 1000000000;
    if (unlikely(second != self->second)) {
        struct tm parts;
        strftime(self->second_text, sizeof self->second_text, "%Y-%m-%dT%H:%M:%S",
                 gmtime_r(&second, &parts));
        self->second = second;
    }
    at = put_text(at, (struct text){self->second_text, sizeof self->second_text - 1});
    *at++ = '.';
    return put_number(at, (unsigned long long)(time_ns % 1000000000 / 1000), 6);
}

static int reserve(DeltaRows *self, size_t more) {
    Py_ssize_t needed = self->size + (Py_ssize_t)more;
    if (likely(needed <= self->capacity))
        return 0;
    char *grown = PyMem_Realloc(self->rows, (size_t)needed * 2);
    if (!grown) {
        PyErr_NoMemory();
        return -1;
    }
    self->rows = grown;
    self->capacity = needed * 2;
    return 0;
}

static int put_row(DeltaRows *self, const Envelope *seen, struct text producer, struct text run_id,
                   struct text delta) {
    if (reserve(self, ROW_OVERHEAD + producer.length + run_id.length + delta.length) < 0)
        return -1;
    char *at = self->rows + self->size;
    int32_t turn = turn_number(context_slot(seen->event, TURN_SLOT));
    at = put_number(PUT(at, "{\"v\":1,\"seq\":"), (unsigned long long)seen->stamp.seq, 1);
    at = put_time(self, PUT(at, ",\"ts\":\""), seen->stamp.time_ns);
    at = put_text(PUT(at, "Z\",\"producer\":\""), producer);
    at = put_text(PUT(at, "\",\"run_id\":\""), run_id);
    at = PUT(at, "\",\"turn\":");
    at = turn == RECORD_NO_TURN ? PUT(at, "null") : put_number(at, (unsigned)turn, 1);
    at = shape_of(seen->event)->role == TEXT_DELTA ? PUT(at, ",\"kind\":\"text.delta\"")
                                                   : PUT(at, ",\"kind\":\"thinking.delta\"");
    at = put_text(PUT(at, ",\"data\":{\"delta\":\""), delta);
    self->size = PUT(at, "\"}}\n") - self->rows;
    return 0;
}

static inline bool has_room_for(DeltaRows *self, PyObject *context) {
    return self->size < self->limit && is_context(context) &&
           shape_of(context)->role <= THINKING_DELTA &&
           PyUnicode_GET_LENGTH(context_slot(context, DELTA_SLOT)) <= MAX_DELTA_CHARS;
}

/* 1 if the row is held, 0 if it is not, -1 on an error. Without `seen` the delta is numbered. */
static int hold(DeltaRows *self, PyObject *context, Envelope *seen) {
    if (!has_room_for(self, context))
        return 0;
    struct text producer, run_id, delta;
    PyObject *owners[4] = {0};
    int status = -1;
    if (!(owners[0] = quoted(self, context_slot(context, DELTA_SLOT), &delta)) ||
        !(owners[1] = quoted(self, context_slot(context, RUN_ID_SLOT), &run_id)) ||
        (seen && !(owners[2] = quoted(self, seen->producer, &producer))))
        goto done;
    /* `dumps` lets other threads run, and one may have closed the ledger. From here on none runs,
     * which is why rows stand in the order of their numbers. */
    if (unlikely(self->size >= self->limit)) {
        status = 0;
        goto done;
    }
    if (!seen && (!(seen = (Envelope *)(owners[3] = PyObject_CallOneArg(self->stamp, context))) ||
                  !(owners[2] = encode_text(seen->producer, &producer))))
        goto done;
    status = put_row(self, seen, producer, run_id, delta) < 0 ? -1 : 1;
done:
    for (int i = 0; i < 4; i++)
        Py_XDECREF(owners[i]);
    return status;
}

static PyObject *rows_add(DeltaRows *self, PyObject *context) {
    int held = hold(self, context, NULL);
    if (likely(held > 0))
        Py_RETURN_NONE;
    return held < 0 ? NULL : PyObject_CallOneArg(self->fallback, context);
}

static PyObject *rows_relay(DeltaRows *self, PyObject *object) {
    if (Py_TYPE(object) != envelope_type)
        return PyErr_Format(PyExc_TypeError, "expected an ObservedEvent, not %s",
                            Py_TYPE(object)->tp_name);
    Envelope *seen = (Envelope *)object;
    if (seen->stamp.missed || seen->stamp.truncated || seen->stamp.time_ns < 0)
        Py_RETURN_FALSE;
    int held = hold(self, seen->event, seen);
    return held < 0 ? NULL : PyBool_FromLong(held);
}

static PyObject *rows_move(DeltaRows *self, PyObject *const *args, Py_ssize_t count) {
    if (count < 1 || count > 2 || !PyByteArray_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "move() takes a bytearray, and perhaps a context");
    if (self->size) {
        Py_ssize_t end = PyByteArray_GET_SIZE(args[0]);
        if (PyByteArray_Resize(args[0], end + self->size) < 0)
            return NULL;
        memcpy(PyByteArray_AS_STRING(args[0]) + end, self->rows, (size_t)self->size);
        self->size = 0;
    }
    return count == 2 ? PyObject_CallOneArg(self->stamp, args[1]) : Py_NewRef(Py_None);
}

static PyObject *rows_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *stamp, *dumps, *fallback;
    if (!PyArg_ParseTuple(args, "OOO", &stamp, &dumps, &fallback))
        return NULL;
    DeltaRows *self = (DeltaRows *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->stamp = Py_NewRef(stamp);
    self->dumps = Py_NewRef(dumps);
    self->fallback = Py_NewRef(fallback);
    self->second = -1;
    return (PyObject *)self;
}

static int rows_traverse(DeltaRows *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->stamp);
    Py_VISIT(self->dumps);
    Py_VISIT(self->fallback);
    return 0;
}

static int rows_clear(PyObject *object) {
    DeltaRows *self = (DeltaRows *)object;
    Py_CLEAR(self->stamp);
    Py_CLEAR(self->dumps);
    Py_CLEAR(self->fallback);
    return 0;
}

static void rows_dealloc(PyObject *self) {
    PyMem_Free(((DeltaRows *)self)->rows);
    dealloc_by_clearing(self, rows_clear);
}

int add_row_writer(PyObject *module) {
    static PyMethodDef methods[] = {
        {"add", METHOD(rows_add), METH_O, NULL},
        {"relay", METHOD(rows_relay), METH_O, NULL},
        {"move", METHOD(rows_move), METH_FASTCALL, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"limit", T_PYSSIZET, offsetof(DeltaRows, limit), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, rows_new},
        {Py_tp_dealloc, rows_dealloc},
        {Py_tp_traverse, rows_traverse},
        {Py_tp_clear, rows_clear},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.DeltaRows", sizeof(DeltaRows), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return add_type(module, &spec) ? 0 : -1;
}
