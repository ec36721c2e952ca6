/* Takes every event into a ledger.
 *
 * Normally a row is numbered, formatted and written here, where no signal handler can run. A row
 * that needs Python, as for `redact` or a value that JSON cannot hold, becomes a step of
 * py_steps.h. */
#include "py_context.h"
#include "py_json.h"
#include "py_payload.h"
#include "py_row_text.h"
#include "py_steps.h"

typedef struct {
    PyObject_HEAD
    Steps *steps;
    PyObject *stamp;      /* numbers a context, without running Python */
    PyObject *dumps;      /* orjson.dumps */
    PyObject *add_step;   /* takes each context or envelope that is not spelled here */
    PyObject *write_step; /* makes each write that is not plain */
    Py_ssize_t limit;     /* a delta is only held while the fresh rows are smaller than this */
    bool keeps_deltas;
    bool is_plain;   /* no row needs `redact` or `missed`, and the file takes them */
    bool is_present; /* readers have been told of this process's producer */
    bool is_failing;
    bool syncs;
} RowWriter;

/* Larger rows go to Python, which knows the limit on a row's size. */
#define MAX_DELTA_CHARS 16384
#define MAX_DATA_BYTES (1 << 20)
#define MAX_OWN_PRODUCER_CHARS 40
#define MAX_DELTAS_IN_LINE 65536

/* The collector is off, since a finaliser could emit and put its row before this one. */
static inline PyObject *stamp(RowWriter *self, PyObject *context) {
    int was_enabled = PyGC_Disable();
    PyObject *seen = PyObject_CallOneArg(self->stamp, context);
    if (was_enabled)
        PyGC_Enable();
    return seen;
}

/* No other thread can run during this, so rows stand in the order of their numbers. */
static inline int hold(RowWriter *self, PyObject *context, Envelope *seen, PyObject *data) {
    struct buffer *fresh = &self->steps->outbox->fresh;
    Py_ssize_t producer = seen ? PyUnicode_GET_LENGTH(seen->producer) : MAX_OWN_PRODUCER_CHARS;
    if (!buffer_reserve(fresh, row_size_bound(context, producer, data))) {
        PyErr_NoMemory();
        return -1;
    }
    PyObject *numbered = seen ? Py_NewRef(seen) : stamp(self, context);
    if (!numbered)
        return -1;
    put_row(fresh, (Envelope *)numbered, data);
    Py_DECREF(numbered);
    return 0;
}

static inline bool is_delta(PyObject *context) {
    return shape_of(context)->role <= THINKING_DELTA;
}

/* A delta without tokens is written straight into its row, with no call of orjson. */
static inline bool is_bare_delta(PyObject *context) {
    return is_delta(context) && !delta_has_tokens(context);
}

static inline bool can_spell(RowWriter *self, PyObject *context, Envelope *seen) {
    if (seen ? seen->stamp.missed || seen->stamp.truncated || seen->stamp.time_ns < 0 ||
                   seen->stamp.seq < 0
             : !self->is_present)
        return false;
    if (steps_are_behind(self->steps))
        return false;
    return is_delta(context)
               ? PyUnicode_GET_LENGTH(context_slot(context, DELTA_SLOT)) <= MAX_DELTA_CHARS
               : shape_of(context)->role != UNKNOWN_KIND;
}

/* The JSON of a row's data, or NULL if it takes Python to make it. */
static PyObject *plain_data(RowWriter *self, PyObject *context, PyObject **raised) {
    PyObject *payload = context_payload(context), *data = NULL;
    if (payload && is_small_plain_json(payload, MAX_DATA_BYTES))
        data = PyObject_CallOneArg(self->dumps, payload);
    if (!data && PyErr_Occurred()) {
        if (PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        else
            keep_exception(raised);
    }
    Py_XDECREF(payload);
    if (data &&
        (PyBytes_GET_SIZE(data) > MAX_DATA_BYTES ||
         has_line_break((struct text){PyBytes_AS_STRING(data), (size_t)PyBytes_GET_SIZE(data)})))
        Py_CLEAR(data);
    return data;
}

/* The caller holds the lock. Returns false if the event has to be left to Python. */
static bool hold_plainly(RowWriter *self, PyObject *context, Envelope *seen, PyObject **raised) {
    PyObject *data = NULL;
    if (!self->is_plain || !can_spell(self, context, seen))
        return false;
    if ((is_delta(context) && !self->limit) ||
        (!is_bare_delta(context) && !(data = plain_data(self, context, raised))))
        return false;
    bool is_held = hold(self, context, seen, data) == 0;
    if (!is_held)
        PyErr_Clear(); /* The step will run out of memory too, and count the row. */
    Py_XDECREF(data);
    return is_held;
}

static NOINLINE PyObject *add_in_turn(RowWriter *self, PyObject *context, Envelope *seen) {
    Steps *steps = self->steps;
    PyObject *raised = NULL;
    /* The lock's holder may be waiting for the disk, so a delta is queued for it and does not
     * wait. */
    bool is_left = self->is_failing && lock_is_held(&steps->lock) && is_delta(context) &&
                   PyList_GET_SIZE(steps->line) < MAX_DELTAS_IN_LINE;
    bool has_entered = !is_left && steps_enter(steps, &raised);
    /* A finaliser must not run while the step is made. It could let the holder release the lock
     * before the step is in line. */
    int was_enabled = has_entered ? 0 : PyGC_Disable();
    if (!has_entered || !hold_plainly(self, context, seen, &raised)) {
        PyObject *step = PyTuple_Pack(2, self->add_step, seen ? (PyObject *)seen : context);
        Py_XDECREF(steps_do(steps, step, has_entered, &raised));
    } else if (self->syncs || outbox_gather(steps->outbox) < 0 ||
               !outbox_write_plainly(steps->outbox)) {
        PyErr_Clear();
        Py_XDECREF(steps_do(steps, PyTuple_Pack(1, self->write_step), true, &raised));
    }
    if (was_enabled)
        PyGC_Enable();
    return steps_leave(steps, has_entered, NULL, raised);
}

/* With the collector off, making the row's data runs no Python, so this needs no lock either. */
static NOINLINE PyObject *add_with_tokens(RowWriter *self, PyObject *context, Envelope *seen) {
    PyObject *raised = NULL;
    int was_enabled = PyGC_Disable();
    PyObject *data = plain_data(self, context, &raised);
    if (was_enabled)
        PyGC_Enable();
    if (!data)
        keep_error(add_in_turn(self, context, seen), &raised);
    else if (hold(self, context, seen, data) < 0)
        keep_exception(&raised);
    Py_XDECREF(data);
    return none_or_raise(raised);
}

static inline PyObject *add(RowWriter *self, PyObject *context, Envelope *seen) {
    if (likely(is_delta(context))) {
        if (likely((Py_ssize_t)self->steps->outbox->fresh.length < self->limit &&
                   can_spell(self, context, seen))) {
            if (delta_has_tokens(context))
                return add_with_tokens(self, context, seen);
            return hold(self, context, seen, NULL) < 0 ? NULL : Py_NewRef(Py_None);
        }
        if (!self->keeps_deltas && !(seen && seen->stamp.missed))
            Py_RETURN_NONE;
    }
    return add_in_turn(self, context, seen);
}

static PyObject *rows_add(RowWriter *self, PyObject *context) {
    if (unlikely(!is_context(context)) && check_context(context) < 0)
        return NULL;
    return add(self, context, NULL);
}

static PyObject *rows_relay(RowWriter *self, PyObject *seen) {
    if (Py_TYPE(seen) != envelope_type)
        return PyErr_Format(PyExc_TypeError, "expected an ObservedEvent, not %s",
                            Py_TYPE(seen)->tp_name);
    return add(self, ((Envelope *)seen)->event, (Envelope *)seen);
}

static PyObject *rows_number(RowWriter *self, PyObject *context) {
    Steps *steps = self->steps;
    if (steps->stamped && ((Envelope *)steps->stamped)->event == context)
        return Py_NewRef(steps->stamped);
    PyObject *seen = outbox_gather(steps->outbox) < 0 ? NULL : stamp(self, context);
    if (seen)
        Py_XSETREF(steps->stamped, Py_NewRef(seen));
    return seen;
}

static PyObject *rows_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *steps, *stamp, *dumps, *add_step, *write_step;
    if (!PyArg_ParseTuple(args, "O!OOOO", steps_type, &steps, &stamp, &dumps, &add_step,
                          &write_step))
        return NULL;
    RowWriter *self = (RowWriter *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->steps = (Steps *)Py_NewRef(steps);
    self->stamp = Py_NewRef(stamp);
    self->dumps = Py_NewRef(dumps);
    self->add_step = Py_NewRef(add_step);
    self->write_step = Py_NewRef(write_step);
    return (PyObject *)self;
}

static int rows_traverse(RowWriter *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->steps);
    Py_VISIT(self->stamp);
    Py_VISIT(self->dumps);
    Py_VISIT(self->add_step);
    Py_VISIT(self->write_step);
    return 0;
}

static int rows_clear(PyObject *object) {
    RowWriter *self = (RowWriter *)object;
    Py_CLEAR(self->steps);
    Py_CLEAR(self->stamp);
    Py_CLEAR(self->dumps);
    Py_CLEAR(self->add_step);
    Py_CLEAR(self->write_step);
    return 0;
}

static void rows_dealloc(PyObject *self) {
    dealloc_by_clearing(self, rows_clear);
}

#define FLAG(name)                                                                                 \
    { #name, T_BOOL, offsetof(RowWriter, name), 0, NULL }

int add_row_writer(PyObject *module) {
    static PyMethodDef methods[] = {
        {"add", METHOD(rows_add), METH_O, NULL},
        {"relay", METHOD(rows_relay), METH_O, NULL},
        {"number", METHOD(rows_number), METH_O, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"limit", T_PYSSIZET, offsetof(RowWriter, limit), 0, NULL},
        FLAG(keeps_deltas),
        FLAG(is_plain),
        FLAG(is_present),
        FLAG(is_failing),
        FLAG(syncs),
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
    static PyType_Spec spec = {"pyobserver._core.RowWriter", sizeof(RowWriter), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return add_type(module, &spec) ? 0 : -1;
}
