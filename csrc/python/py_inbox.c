/* The queue in front of a background observer. Putting takes no lock and cannot stop half-way.
 *
 * An item is an envelope, an int that counts missed events, or an order (a command for the worker
 * in host/background/). When the queue is full its oldest item is dropped, and `take` reports
 * that. */
#include "py_context.h"
#include "py_envelope.h"

#include "clock.h"

/* Drops are reported only this often, since they come in floods and a report costs far more than an
 * event. */
#define REPORT_EVERY_NS 1000000000

typedef struct {
    PyObject_HEAD
    PyObject **items; /* a circular buffer of `room` places, a power of two */
    size_t room;
    size_t capacity;
    size_t entered, left; /* the items between these two numbers are waiting */
    size_t in_hand;       /* what `left` was once the item being handled was taken, or 0 */
    long long dropped;
    long long announced; /* a loss upstream, which the next event usually carries as well */
    long long orphaned;  /* the sum of the counts that were dropped */
    PyObject *missed;    /* by producer, how many events were dropped; or NULL */
    PyObject *displaced; /* the dropped orders, as the keys of a dict; or NULL */
    PyObject *wake;      /* wakes the worker without running any Python */
    PyObject *attend;    /* logs drops, and finds a worker */
    int64_t reported_ns;
    long long reported_drops;
    bool is_closed, is_awaited, lacks_worker;
} Inbox;

static inline PyObject **place(Inbox *self, size_t number) {
    return &self->items[number & (self->room - 1)];
}

static inline bool is_event(PyObject *item) {
    return Py_IS_TYPE(item, envelope_type);
}

static NOINLINE int grow(Inbox *self) {
    size_t room = self->room ? 2 * self->room : 16;
    PyObject **items = PyMem_Calloc(room, sizeof *items);
    if (!items) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t number = self->left; number < self->entered; number++)
        items[number & (room - 1)] = *place(self, number);
    PyMem_Free(self->items);
    self->items = items;
    self->room = room;
    return 0;
}

static int note_loss(Inbox *self, PyObject *item) {
    if (PyLong_Check(item)) {
        self->orphaned += PyLong_AsLongLong(item);
        return 0;
    }
    if (!is_event(item))
        return lazy_dict(&self->displaced) ? PyDict_SetItem(self->displaced, item, Py_None) : -1;
    Envelope *seen = (Envelope *)item;
    self->dropped++;
    if (!lazy_dict(&self->missed))
        return -1;
    PyObject *before = PyDict_GetItem(self->missed, seen->producer);
    PyObject *count =
        PyLong_FromLongLong((before ? PyLong_AsLongLong(before) : 0) + 1 + seen->stamp.missed);
    int status = count ? PyDict_SetItem(self->missed, seen->producer, count) : -1;
    Py_XDECREF(count);
    return status;
}

/* Releasing an item may run any Python, so the queue is made consistent before each release. */
static int drop_down_to(Inbox *self, size_t length) {
    int status = 0;
    while (status == 0 && self->entered - self->left > length) {
        int was_enabled = PyGC_Disable();
        PyObject *item = *place(self, self->left++);
        status = note_loss(self, item);
        if (was_enabled)
            PyGC_Enable();
        Py_DECREF(item);
    }
    return status;
}

static int wake_worker(Inbox *self) {
    if (!self->is_awaited || !self->wake)
        return 0;
    self->is_awaited = false;
    PyObject *result = PyObject_CallOneArg(self->wake, Py_None);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int append(Inbox *self, PyObject *item) {
    if (unlikely(self->entered - self->left == self->room) && grow(self) < 0)
        return -1;
    *place(self, self->entered++) = Py_NewRef(item);
    return 0;
}

/* `carried` is the part of the announced loss that the next event tells of itself. */
static int append_announced(Inbox *self, long long carried) {
    long long orphaned = self->announced - carried;
    self->announced = 0;
    if (orphaned <= 0 || self->is_closed)
        return 0;
    PyObject *count = PyLong_FromLongLong(orphaned);
    int status = count ? append(self, count) : -1;
    Py_XDECREF(count);
    return status;
}

static inline int put(Inbox *self, PyObject *item) {
    if (unlikely(self->is_closed)) {
        self->dropped += is_event(item);
        return 0;
    }
    if (unlikely(self->announced) &&
        append_announced(self, is_event(item) ? ((Envelope *)item)->stamp.missed : 0) < 0)
        return -1;
    if (append(self, item) < 0 || wake_worker(self) < 0)
        return -1;
    /* Orders and counts may fill the queue up to twice its capacity. */
    return drop_down_to(self, is_event(item) ? self->capacity : 2 * self->capacity);
}

static inline PyObject *attend(Inbox *self, PyObject *Py_UNUSED(unused)) {
    bool has_drops = unlikely(self->dropped != self->reported_drops) &&
                     clock_monotonic_ns() - self->reported_ns >= REPORT_EVERY_NS;
    if (likely(!has_drops && !self->lacks_worker) || !self->attend)
        Py_RETURN_NONE;
    if (has_drops) {
        self->reported_drops = self->dropped;
        self->reported_ns = clock_monotonic_ns();
    }
    return PyObject_CallOneArg(self->attend, has_drops ? Py_True : Py_False);
}

/* Steals `seen`, which may be NULL, and `to_raise`. */
static inline PyObject *put_and_attend(Inbox *self, PyObject *seen, PyObject *to_raise) {
    int status = seen ? put(self, seen) : -1;
    Py_XDECREF(seen);
    keep_error(status < 0 ? NULL : attend(self, NULL), &to_raise);
    return none_or_raise(to_raise);
}

static PyObject *stamp_and_put(PyObject *inbox_and_numbering, PyObject *context) {
    if (unlikely(!is_context(context)) && check_context(context) < 0)
        return NULL;
    PyObject *to_raise = NULL, *copy = snapshot_of(context, &to_raise);
    /* No other thread may run until the event is queued, or `seq` would be out of order. */
    int was_enabled = PyGC_Disable();
    PyObject *seen = numbering_stamp(PyTuple_GET_ITEM(inbox_and_numbering, 1), copy);
    if (was_enabled)
        PyGC_Enable();
    Py_DECREF(copy);
    return put_and_attend((Inbox *)PyTuple_GET_ITEM(inbox_and_numbering, 0), seen, to_raise);
}

static PyObject *inbox_entrance(PyObject *self, PyObject *numbering) {
    static PyMethodDef definition = {"enter", stamp_and_put, METH_O, NULL};
    if (!Py_IS_TYPE(numbering, numbering_type))
        return PyErr_Format(PyExc_TypeError, "expected a Numbering");
    PyObject *both = PyTuple_Pack(2, self, numbering);
    PyObject *function = both ? PyCFunction_New(&definition, both) : NULL;
    Py_XDECREF(both);
    return function;
}

static PyObject *inbox_relay(Inbox *self, PyObject *item) {
    if (!is_event(item))
        return PyErr_Format(PyExc_TypeError, "expected an ObservedEvent, not %s",
                            Py_TYPE(item)->tp_name);
    Envelope *seen = (Envelope *)item;
    PyObject *to_raise = NULL, *copy = snapshot_of(seen->event, &to_raise);
    PyObject *own = new_envelope(copy, Py_NewRef(seen->producer), seen->stamp);
    return put_and_attend(self, own, to_raise);
}

static PyObject *inbox_put(Inbox *self, PyObject *item) {
    return put(self, item) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *inbox_announce_missed(Inbox *self, PyObject *count) {
    long long missed = PyLong_AsLongLong(count);
    if (missed == -1 && PyErr_Occurred())
        return NULL;
    self->announced += missed;
    Py_RETURN_NONE;
}

static PyObject *inbox_mark(Inbox *self, PyObject *Py_UNUSED(unused)) {
    if (self->announced && (append_announced(self, 0) < 0 || wake_worker(self) < 0))
        return NULL;
    return PyLong_FromSize_t(self->entered);
}

static PyObject *inbox_has_passed(Inbox *self, PyObject *mark) {
    size_t number = PyLong_AsSize_t(mark);
    if (PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(self->left >= number && (!self->in_hand || self->in_hand > number));
}

static PyObject *inbox_close(Inbox *self, PyObject *last) {
    if (self->is_closed)
        Py_RETURN_NONE;
    if (append_announced(self, 0) < 0 || (last != Py_None && append(self, last) < 0))
        return NULL;
    self->is_closed = true;
    self->reported_drops = self->dropped;
    self->reported_ns = -REPORT_EVERY_NS;
    return wake_worker(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *inbox_drop_all_but_last(Inbox *self, PyObject *Py_UNUSED(unused)) {
    long long before = self->dropped;
    return drop_down_to(self, 1) < 0 ? NULL : PyLong_FromLongLong(self->dropped - before);
}

static PyObject *steal_or_none(PyObject **field) {
    PyObject *value = *field;
    *field = NULL;
    return value ? value : Py_NewRef(Py_None);
}

static PyObject *inbox_take(Inbox *self, PyObject *Py_UNUSED(unused)) {
    /* The tuple is made first, since allocating may let other threads put and drop. */
    PyObject *taken = PyTuple_New(5);
    if (!taken)
        return NULL;
    bool is_empty = self->left == self->entered;
    PyObject *orphaned = is_empty ? NULL : PyLong_FromLongLong(self->orphaned);
    if (!orphaned) {
        self->is_awaited = true;
        Py_DECREF(taken);
        return is_empty ? Py_NewRef(Py_None) : NULL;
    }
    self->orphaned = 0;
    PyTuple_SET_ITEM(taken, 0, *place(self, self->left++));
    PyTuple_SET_ITEM(taken, 1, steal_or_none(&self->missed));
    PyTuple_SET_ITEM(taken, 2, steal_or_none(&self->displaced));
    PyTuple_SET_ITEM(taken, 3, orphaned);
    PyTuple_SET_ITEM(taken, 4, PyBool_FromLong(self->left == self->entered));
    self->in_hand = self->left;
    return taken;
}

static int inbox_clear(PyObject *object) {
    Inbox *self = (Inbox *)object;
    while (self->left < self->entered) {
        PyObject *item = *place(self, self->left++);
        Py_DECREF(item);
    }
    Py_CLEAR(self->missed);
    Py_CLEAR(self->displaced);
    Py_CLEAR(self->wake);
    Py_CLEAR(self->attend);
    return 0;
}

/* The child of a fork calls this too, since its hosts go on with the same inbox. */
static PyObject *inbox_start(Inbox *self, PyObject *args) {
    Py_ssize_t capacity;
    PyObject *wake, *attend;
    if (!PyArg_ParseTuple(args, "nOO", &capacity, &wake, &attend))
        return NULL;
    inbox_clear((PyObject *)self);
    self->entered = self->left = self->in_hand = 0;
    self->dropped = self->reported_drops = self->announced = self->orphaned = 0;
    self->reported_ns = -REPORT_EVERY_NS;
    self->capacity = (size_t)capacity;
    self->wake = Py_NewRef(wake);
    self->attend = Py_NewRef(attend);
    self->lacks_worker = true;
    Py_RETURN_NONE;
}

static int inbox_traverse(Inbox *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    for (size_t number = self->left; number < self->entered; number++)
        Py_VISIT(*place(self, number));
    Py_VISIT(self->wake);
    Py_VISIT(self->attend);
    return 0;
}

static int inbox_release(PyObject *self) {
    inbox_clear(self);
    PyMem_Free(((Inbox *)self)->items);
    return 0;
}

static void inbox_dealloc(PyObject *self) {
    dealloc_by_clearing(self, inbox_release);
}

int add_inbox(PyObject *module) {
    static PyMethodDef methods[] = {
        {"start", METHOD(inbox_start), METH_VARARGS, NULL},
        {"entrance", inbox_entrance, METH_O, NULL},
        {"relay", METHOD(inbox_relay), METH_O, NULL},
        {"put", METHOD(inbox_put), METH_O, NULL},
        {"attend", METHOD(attend), METH_NOARGS, NULL},
        {"announce_missed", METHOD(inbox_announce_missed), METH_O, NULL},
        {"mark", METHOD(inbox_mark), METH_NOARGS, NULL},
        {"has_passed", METHOD(inbox_has_passed), METH_O, NULL},
        {"close", METHOD(inbox_close), METH_O, NULL},
        {"drop_all_but_last", METHOD(inbox_drop_all_but_last), METH_NOARGS, NULL},
        {"take", METHOD(inbox_take), METH_NOARGS, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"capacity", T_PYSSIZET, offsetof(Inbox, capacity), READONLY, NULL},
        {"entered", T_PYSSIZET, offsetof(Inbox, entered), READONLY, NULL},
        {"left", T_PYSSIZET, offsetof(Inbox, left), READONLY, NULL},
        {"in_hand", T_PYSSIZET, offsetof(Inbox, in_hand), 0, NULL},
        {"dropped", T_LONGLONG, offsetof(Inbox, dropped), 0, NULL},
        {"is_closed", T_BOOL, offsetof(Inbox, is_closed), READONLY, NULL},
        {"lacks_worker", T_BOOL, offsetof(Inbox, lacks_worker), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, inbox_dealloc},
        {Py_tp_traverse, inbox_traverse},
        {Py_tp_clear, inbox_clear},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Inbox", sizeof(Inbox), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return add_type(module, &spec) ? 0 : -1;
}
