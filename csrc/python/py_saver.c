/* Shows a saver's counters to hub/journaled/saving.py, which decides how long to wait for it. */
#include "py_saver.h"

#include "py_files.h"
#include "wake.h"

PyTypeObject *saver_type;

static PyObject *saver_create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    const char *ring_path;
    int waits;
    struct ring ring;
    if (!PyArg_ParseTuple(args, "O!yp", mapping_type, &mapping, &ring_path, &waits))
        return NULL;
    if (!mapping->writable || ring_attach(&ring, mapping->memory, mapping->size) != SEGMENT_OK ||
        !ring.has_link)
        return PyErr_Format(PyExc_ValueError, "the mapping holds no ring with a journal");
    Saver *self = (Saver *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->mapping = Py_NewRef(mapping);
    self->generation = fork_generation;
    if ((self->saver = saver_new(ring, ring_path, waits)))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void saver_dealloc(Saver *self) {
    PyTypeObject *type = Py_TYPE(self);
    struct saver *saver = self->generation == fork_generation ? self->saver : NULL;
    /* If the thread is still blocked on the disk, its memory is never freed. */
    if (!saver || !saver->has_thread || atomic_load(&saver->has_finished)) {
        if (saver)
            saver_free(saver);
        Py_DECREF(self->mapping);
    }
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *join(Saver *self, PyObject *Py_UNUSED(unused)) {
    PyThreadState *state = PyEval_SaveThread();
    int error = saver_join(self->saver);
    PyEval_RestoreThread(state);
    return PyLong_FromLong(error);
}

static PyObject *wake(Saver *self, PyObject *Py_UNUSED(unused)) {
    if (self->generation == fork_generation)
        saver_wake(self->saver);
    Py_RETURN_NONE;
}

static PyObject *finish(Saver *self, PyObject *unused) {
    atomic_store(&self->saver->is_closing, true);
    return wake(self, unused);
}

static PyObject *give_up_waiting(Saver *self, PyObject *Py_UNUSED(unused)) {
    atomic_store(&self->saver->has_stalled, true);
    Py_RETURN_NONE;
}

static PyObject *want_sync(Saver *self, PyObject *Py_UNUSED(unused)) {
    atomic_store(&self->saver->sync_wanted, ring_head(&self->saver->reader.ring));
    Py_RETURN_NONE;
}

static PyObject *arm(Saver *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLong(wake_arm(&self->saver->progress));
}

static PyObject *wait_for_progress(Saver *self, PyObject *args) {
    unsigned int ticket;
    double seconds;
    if (!PyArg_ParseTuple(args, "Id", &ticket, &seconds))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    wake_wait(&self->saver->progress, ticket, (int64_t)(seconds * 1e9));
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static PyObject *get_head(Saver *self, void *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLongLong(ring_head(&self->saver->reader.ring));
}

static PyObject *get_last_error(Saver *self, void *Py_UNUSED(unused)) {
    return PyLong_FromLong(atomic_load(&self->saver->last_error));
}

static PyObject *get_word(Saver *self, void *offset) {
    shared_word *word = (shared_word *)((char *)self->saver + (size_t)offset);
    return PyLong_FromUnsignedLongLong(atomic_load(word));
}

static PyObject *get_flag(Saver *self, void *offset) {
    return PyBool_FromLong(atomic_load((_Atomic bool *)((char *)self->saver + (size_t)offset)));
}

#define FIELD(name, get)                                                                           \
    { #name, (getter)get, NULL, NULL, (void *)offsetof(struct saver, name) }

int add_saver(PyObject *module) {
    static PyMethodDef methods[] = {
        {"join", METHOD(join), METH_NOARGS, NULL},
        {"wake", METHOD(wake), METH_NOARGS, NULL},
        {"finish", METHOD(finish), METH_NOARGS, NULL},
        {"give_up_waiting", METHOD(give_up_waiting), METH_NOARGS, NULL},
        {"want_sync", METHOD(want_sync), METH_NOARGS, NULL},
        {"arm", METHOD(arm), METH_NOARGS, NULL},
        {"wait", METHOD(wait_for_progress), METH_VARARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"head", (getter)get_head, NULL, NULL, NULL},
        {"last_error", (getter)get_last_error, NULL, NULL, NULL},
        FIELD(saved, get_word),
        FIELD(synced, get_word),
        FIELD(lost_until, get_word),
        FIELD(failures, get_word),
        FIELD(is_failing, get_flag),
        FIELD(has_stalled, get_flag),
        FIELD(has_finished, get_flag),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, saver_create},
        {Py_tp_dealloc, saver_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Saver", sizeof(Saver), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return (saver_type = add_type(module, &spec)) ? 0 : -1;
}
