/* The fastest way in: deltas that reach a hub without ever becoming a context. */
#include "py_dispatcher.h"

typedef struct {
    PyObject_HEAD
    Dispatcher *host;
    PyObject *run_id;
    PyObject *index;
    struct delta_header header;
} Turn;

static PyTypeObject *turn_type;

static PyObject *emit_as_context(Turn *self, enum role role, PyObject *delta) {
    PyObject *context =
        new_delta(role, Py_NewRef(self->run_id), Py_NewRef(self->index), Py_NewRef(delta));
    PyObject *result = context ? dispatch(self->host, context) : NULL;
    Py_XDECREF(context);
    return result;
}

static inline const struct route *route_of(Dispatcher *host, enum role role) {
    return &host->routes[delta_shapes[role]->index];
}

/* The deltas that the hubs of a route have agreed to take, and that are not yet written. */
struct promise {
    uint64_t records;
    uint64_t words;
};

/* The UTF-8 of a delta, if all of a route can take it too without running any Python. */
static inline bool can_publish(const struct route *route, Turn *turn, PyObject *delta,
                               struct text *text, struct promise *promise) {
    if (!quick_utf8(delta, text))
        return false;
    if (route->only_hub && takes_delta(route->only_hub, &turn->header, *text))
        return true;
    promise->records++;
    promise->words += delta_words(&turn->header, *text);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++) {
        Publisher *hub = (Publisher *)PyTuple_GET_ITEM(route->callbacks, i);
        if (!fits_delta(hub, &turn->header, *text) ||
            (hub->saver && !publisher_has_room(hub, promise->records, promise->words)))
            return false;
    }
    return true;
}

static NOINLINE PyObject *emit_delta_slowly(Turn *self, enum role role, PyObject *delta) {
    if (check_delta(delta) < 0)
        return NULL;
    const struct route *route = route_of(self->host, role);
    if (!route->callbacks)
        Py_RETURN_NONE;
    struct text text;
    if (!route->only_hubs || is_dispatching(self->host) ||
        !can_publish(route, self, delta, &text, &(struct promise){0}))
        return emit_as_context(self, role, delta);
    int64_t time_ns = clock_now_ns();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++) {
        Publisher *hub = (Publisher *)PyTuple_GET_ITEM(route->callbacks, i);
        append_delta(hub, &self->header, role, delta, text, time_ns, memory_order_seq_cst);
        wake_readers(hub->wake);
    }
    Py_RETURN_NONE;
}

static inline PyObject *emit_delta(Turn *self, enum role role, PyObject *delta) {
    Publisher *hub = route_of(self->host, role)->only_hub;
    if (likely(hub && !self->host->activity_count && PyUnicode_CheckExact(delta) &&
               PyUnicode_IS_COMPACT_ASCII(delta))) {
        struct text text = ascii_text(delta);
        if (likely(takes_delta_quickly(hub, &self->header, text))) {
            append_delta(hub, &self->header, role, delta, text, clock_now_ns(),
                         memory_order_seq_cst);
            wake_readers(hub->wake);
            Py_RETURN_NONE;
        }
    }
    return emit_delta_slowly(self, role, delta);
}

static PyObject *turn_text(Turn *self, PyObject *delta) {
    return emit_delta(self, TEXT_DELTA, delta);
}

static PyObject *turn_thinking(Turn *self, PyObject *delta) {
    return emit_delta(self, THINKING_DELTA, delta);
}

/* Nothing is emitted unless the whole batch is good. */
static int check_batch(Dispatcher *host, PyObject **turns, PyObject **deltas, Py_ssize_t count) {
    PyTypeObject *known = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (unlikely(Py_TYPE(turns[i]) != known) &&
            !PyType_IsSubtype(known = Py_TYPE(turns[i]), turn_type)) {
            PyErr_Format(PyExc_TypeError, "turns[%zd] must be a handle from run.turn(), not %s", i,
                         known->tp_name);
            return -1;
        }
        if (unlikely(((Turn *)turns[i])->host != host)) {
            PyErr_Format(PyExc_ValueError, "turns[%zd] belongs to another host", i);
            return -1;
        }
        if (unlikely(!PyUnicode_Check(deltas[i])))
            return check_delta(deltas[i]);
    }
    return 0;
}

/* Publishes from the start until one needs Python, and returns how many that were. */
static inline Py_ssize_t publish_batch(Publisher *hub, PyObject **turns, PyObject **deltas,
                                       Py_ssize_t count, int64_t time_ns, bool is_promised) {
    Py_ssize_t done = 0;
    for (; done < count; done++) {
        const struct delta_header *header = &((Turn *)turns[done])->header;
        struct text text;
        if (unlikely(!quick_utf8(deltas[done], &text) ||
                     !(is_promised || takes_delta(hub, header, text))))
            break;
        append_delta(hub, header, TEXT_DELTA, deltas[done], text, time_ns, memory_order_release);
    }
    if (done) {
        /* Stands in for the seq_cst store that wake_readers needs. */
        atomic_thread_fence(memory_order_seq_cst);
        wake_readers(hub->wake);
    }
    return done;
}

static Py_ssize_t publish_to_all(const struct route *route, PyObject **turns, PyObject **deltas,
                                 Py_ssize_t count) {
    int64_t time_ns = clock_now_ns();
    if (route->only_hub)
        return publish_batch(route->only_hub, turns, deltas, count, time_ns, false);
    struct text text;
    struct promise promise = {0};
    Py_ssize_t quick = 0;
    while (quick < count &&
           can_publish(route, (Turn *)turns[quick], deltas[quick], &text, &promise))
        quick++;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++)
        publish_batch((Publisher *)PyTuple_GET_ITEM(route->callbacks, i), turns, deltas, quick,
                      time_ns, true);
    return quick;
}

/* Observers run here and may change the caller's lists, so this works on copies. */
static PyObject *emit_one_by_one(PyObject *turn_list, PyObject *delta_list, Py_ssize_t first) {
    PyObject *turns = PySequence_Tuple(turn_list);
    PyObject *deltas = turns ? PySequence_Tuple(delta_list) : NULL;
    PyObject *to_raise = deltas ? NULL : take_exception();
    for (Py_ssize_t i = first; deltas && i < Py_MIN(Py_SIZE(turns), Py_SIZE(deltas)); i++) {
        PyObject *turn = PyTuple_GET_ITEM(turns, i), *result = NULL;
        if (PyObject_TypeCheck(turn, turn_type))
            result = emit_delta((Turn *)turn, TEXT_DELTA, PyTuple_GET_ITEM(deltas, i));
        if (result)
            Py_DECREF(result);
        else if (!to_raise && PyErr_Occurred())
            to_raise = take_exception();
        else
            PyErr_Clear();
    }
    Py_XDECREF(turns);
    Py_XDECREF(deltas);
    if (!to_raise)
        Py_RETURN_NONE;
    restore_exception(to_raise);
    return NULL;
}

static PyObject *emit_batch(Dispatcher *host, PyObject *turn_list, PyObject *delta_list) {
    Py_ssize_t count = Py_SIZE(turn_list), done = 0;
    if (count != Py_SIZE(delta_list))
        return PyErr_Format(PyExc_ValueError, "text_batch() got %zd turns but %zd deltas", count,
                            Py_SIZE(delta_list));
    PyObject **turns = PySequence_Fast_ITEMS(turn_list);
    PyObject **deltas = PySequence_Fast_ITEMS(delta_list);
    if (check_batch(host, turns, deltas, count) < 0)
        return NULL;
    const struct route *route = route_of(host, TEXT_DELTA);
    if (route->only_hubs && !is_dispatching(host))
        done = publish_to_all(route, turns, deltas, count);
    if (done == count || !route->callbacks)
        Py_RETURN_NONE;
    return emit_one_by_one(turn_list, delta_list, done);
}

PyObject *dispatcher_text_batch(Dispatcher *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"turns", "deltas", NULL};
    PyObject *turns, *deltas, *result = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO:text_batch", names, &turns, &deltas))
        return NULL;
    if (PyUnicode_Check(deltas))
        return PyErr_Format(PyExc_TypeError, "deltas must be a sequence of str, not one str");
    if (!(turns = PySequence_Fast(turns, "turns must be a sequence of turn handles")))
        return NULL;
    if ((deltas = PySequence_Fast(deltas, "deltas must be a sequence of str")))
        result = emit_batch(self, turns, deltas);
    Py_DECREF(turns);
    Py_XDECREF(deltas);
    return result;
}

static PyObject *turn_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *host, *run_id, *index;
    if (!PyArg_ParseTuple(args, "O!OO", dispatcher_type, &host, &run_id, &index) ||
        check_run_id(run_id) < 0 || !(index = checked_turn(index)))
        return NULL;
    Turn *self = (Turn *)type->tp_alloc(type, 0);
    if (!self) {
        Py_DECREF(index);
        return NULL;
    }
    self->host = (Dispatcher *)Py_NewRef(host);
    self->run_id = Py_NewRef(run_id);
    self->index = index;
    delta_header_init(&self->header, run_id, turn_number(index));
    return (PyObject *)self;
}

/* No tp_clear: the host's breaks any cycle, and a turn then never lacks its host. */
static int turn_traverse(Turn *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->host);
    return 0;
}

static int turn_release(PyObject *object) {
    Turn *self = (Turn *)object;
    Py_CLEAR(self->host);
    Py_CLEAR(self->run_id);
    Py_CLEAR(self->index);
    return 0;
}

static void turn_dealloc(PyObject *self) {
    dealloc_by_clearing(self, turn_release);
}

static PyObject *install_deltas(PyObject *Py_UNUSED(module), PyObject *type) {
    static PyMethodDef methods[] = {
        {"text", METHOD(turn_text), METH_O,
         "text($self, delta, /)\n--\n\nReport a piece of the reply."},
        {"thinking", METHOD(turn_thinking), METH_O,
         "thinking($self, delta, /)\n--\n\nReport a piece of the model's reasoning."},
        {0},
    };
    return install_methods(type, turn_type, methods) < 0 ? NULL : Py_NewRef(type);
}

int add_turn(PyObject *module) {
    static PyMemberDef members[] = {
        {"index", T_OBJECT_EX, offsetof(Turn, index), READONLY, "Its place in its run, from 0."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, turn_new},
        {Py_tp_dealloc, turn_dealloc},
        {Py_tp_traverse, turn_traverse},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.TurnCore", sizeof(Turn), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    static PyMethodDef functions[] = {{"install_deltas", install_deltas, METH_O, NULL}, {0}};
    return (turn_type = add_type(module, &spec)) ? PyModule_AddFunctions(module, functions) : -1;
}
