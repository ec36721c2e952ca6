/* Runs a sink's steps in order under its lock, and repeats one that an exception cuts short. */
#include "py_steps.h"

/* After this many failures, as at the limit of recursion, a step stays queued. Whoever next runs
 * the sink's steps tries it again. */
#define MAX_TRIES 3

PyTypeObject *steps_type;

bool steps_enter(Steps *self, PyObject **raised) {
    if (unlikely(lock_is_mine(&self->lock)))
        return false;
    if (likely(lock_take(&self->lock)))
        return true;
    keep_exception(raised);
    /* The holder may have left while the handler ran, and then nobody else would do the step. */
    return lock_try(&self->lock);
}

static void forget_first(Steps *self) {
    self->is_concluded = self->is_own_step = false;
    Py_CLEAR(self->interruption);
    Py_CLEAR(self->stamped);
}

/* Runs the first step in line. Returns its result, or NULL if it failed and is still in line. */
static PyObject *do_first(Steps *self, PyObject **raised) {
    PyObject *step = Py_NewRef(PyList_GET_ITEM(self->line, 0)), *result = NULL;
    for (int tries = 0; !result && tries < MAX_TRIES; tries++) {
        if (self->interruption || outbox_gather(self->outbox) == 0)
            result = PyObject_Vectorcall(PyTuple_GET_ITEM(step, 0), &PyTuple_GET_ITEM(step, 1),
                                         (size_t)PyTuple_GET_SIZE(step) - 1, NULL);
        if (!result) {
            Py_XSETREF(self->interruption, Py_NewRef(PyErr_Occurred()));
            keep_exception(raised);
        }
    }
    self->is_own_step = false;
    /* If the step has forked, the child's line has been emptied. */
    if (result && PyList_GET_SIZE(self->line) && PyList_GET_ITEM(self->line, 0) == step) {
        if (PySequence_DelItem(self->line, 0) < 0)
            keep_exception(raised);
        forget_first(self);
    }
    Py_DECREF(step);
    return result;
}

PyObject *steps_do(Steps *self, PyObject *step, bool has_entered, PyObject **raised) {
    if (!step || PyList_Append(self->line, step) < 0) {
        keep_exception(raised);
        Py_XDECREF(step);
        return NULL;
    }
    PyObject *result = NULL;
    for (bool is_own = false; has_entered && !is_own && PyList_GET_SIZE(self->line);) {
        is_own = self->is_own_step = PyList_GET_ITEM(self->line, 0) == step;
        if (!(result = do_first(self, raised)))
            break;
        if (!is_own)
            Py_CLEAR(result);
    }
    Py_DECREF(step);
    return result;
}

PyObject *steps_leave(Steps *self, bool has_entered, PyObject *result, PyObject *raised) {
    if (likely(has_entered)) {
        for (PyObject *other; PyList_GET_SIZE(self->line) && (other = do_first(self, &raised));)
            Py_DECREF(other);
        lock_release(&self->lock);
        if (unlikely(PyList_GET_SIZE(self->notes)) && self->log_notes) {
            PyObject *logged = PyObject_CallNoArgs(self->log_notes);
            if (!logged)
                keep_exception(&raised);
            Py_XDECREF(logged);
        }
    }
    if (likely(!raised))
        return result ? result : Py_NewRef(Py_None);
    Py_XDECREF(result);
    restore_exception(raised);
    return NULL;
}

static PyObject *steps_run(Steps *self, PyObject *step) {
    if (!PyTuple_GET_SIZE(step))
        return PyErr_Format(PyExc_TypeError, "run() takes a step and its arguments");
    PyObject *raised = NULL;
    bool has_entered = steps_enter(self, &raised);
    PyObject *result = steps_do(self, Py_NewRef(step), has_entered, &raised);
    return steps_leave(self, has_entered, result, raised);
}

static PyObject *steps_commit(Steps *self, PyObject *args) {
    PyObject *books;
    const char *lines = "";
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "O|y#", &books, &lines, &length) ||
        outbox_append(self->outbox, (struct text){lines, (size_t)length}) < 0)
        return NULL;
    Py_XSETREF(self->books, Py_NewRef(books));
    Py_RETURN_NONE;
}

static PyObject *steps_conclude(Steps *self, PyObject *args) {
    PyObject *result = steps_commit(self, args);
    self->is_concluded |= result != NULL;
    return result;
}

/* The child of a fork calls this to drop its parent's steps. */
static PyObject *steps_start_afresh(Steps *self, PyObject *Py_UNUSED(unused)) {
    forget_first(self);
    if (PyList_SetSlice(self->line, 0, PY_SSIZE_T_MAX, NULL) < 0 ||
        PyList_SetSlice(self->notes, 0, PY_SSIZE_T_MAX, NULL) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *get_is_inside(Steps *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(lock_is_mine(&self->lock));
}

static PyObject *steps_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *outbox, *log_notes;
    if (!PyArg_ParseTuple(args, "O!O", outbox_type, &outbox, &log_notes))
        return NULL;
    Steps *self = (Steps *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->outbox = (Outbox *)Py_NewRef(outbox);
    self->log_notes = Py_NewRef(log_notes);
    if ((self->line = PyList_New(0)) && (self->notes = PyList_New(0)))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static int steps_traverse(Steps *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->line);
    Py_VISIT(self->books);
    Py_VISIT(self->notes);
    Py_VISIT(self->log_notes);
    Py_VISIT(self->interruption);
    Py_VISIT(self->stamped);
    return 0;
}

/* The collector empties the two lists itself. */
static int steps_clear(PyObject *object) {
    Steps *self = (Steps *)object;
    Py_CLEAR(self->books);
    Py_CLEAR(self->log_notes);
    forget_first(self);
    return 0;
}

static void steps_dealloc(Steps *self) {
    PyObject_GC_UnTrack(self);
    lock_free(&self->lock);
    Py_CLEAR(self->line);
    Py_CLEAR(self->notes);
    Py_CLEAR(self->outbox);
    dealloc_by_clearing((PyObject *)self, steps_clear);
}

int add_steps(PyObject *module) {
    static PyMethodDef methods[] = {
        {"run", METHOD(steps_run), METH_VARARGS, NULL},
        {"commit", METHOD(steps_commit), METH_VARARGS, NULL},
        {"conclude", METHOD(steps_conclude), METH_VARARGS, NULL},
        {"start_afresh", METHOD(steps_start_afresh), METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {{"is_inside", (getter)get_is_inside, NULL, NULL, NULL}, {0}};
    static PyMemberDef members[] = {
        {"books", T_OBJECT_EX, offsetof(Steps, books), READONLY, NULL},
        {"notes", T_OBJECT_EX, offsetof(Steps, notes), READONLY, NULL},
        {"interruption", T_OBJECT, offsetof(Steps, interruption), READONLY, NULL},
        {"is_concluded", T_BOOL, offsetof(Steps, is_concluded), READONLY, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, steps_new},           {Py_tp_dealloc, steps_dealloc},
        {Py_tp_traverse, steps_traverse}, {Py_tp_clear, steps_clear},
        {Py_tp_methods, methods},         {Py_tp_getset, getset},
        {Py_tp_members, members},         {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Steps", sizeof(Steps), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    return (steps_type = add_type(module, &spec)) ? 0 : -1;
}
