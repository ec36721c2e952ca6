/* A reentrant lock that is held for exactly one call. With `with lock:`, an exception that arrives
 * between two bytecodes can leave the lock held. The child of a fork finds it free. */
#include "py_module.h"

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock;
    uint64_t generation;
    unsigned long holder; /* its thread, or 0 */
    int depth;
} Guard;

static int acquire(Guard *self) {
    if (self->generation != fork_generation) {
        /* The old lock may be held by a thread that the fork left behind. */
        PyThread_type_lock lock = PyThread_allocate_lock();
        if (!lock) {
            PyErr_NoMemory();
            return -1;
        }
        self->lock = lock;
        self->generation = fork_generation;
        self->holder = 0;
        self->depth = 0;
    }
    unsigned long thread = PyThread_get_thread_ident();
    while (self->holder != thread && !PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) {
        PyThreadState *state = PyEval_SaveThread();
        PyLockStatus status = PyThread_acquire_lock_timed(self->lock, -1, true);
        PyEval_RestoreThread(state);
        if (status == PY_LOCK_ACQUIRED)
            break;
        if (PyErr_CheckSignals() < 0)
            return -1;
    }
    self->holder = thread;
    self->depth++;
    return 0;
}

static PyObject *guard_run(Guard *self, PyObject *const *args, Py_ssize_t count) {
    if (!count)
        return PyErr_Format(PyExc_TypeError, "run() takes a function and its arguments");
    if (acquire(self) < 0)
        return NULL;
    PyThread_type_lock lock = self->lock;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    if (lock == self->lock && --self->depth == 0) {
        self->holder = 0;
        PyThread_release_lock(lock);
    }
    return result;
}

static PyObject *get_is_nested(Guard *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(self->depth > 1);
}

static void guard_dealloc(Guard *self) {
    PyTypeObject *type = Py_TYPE(self);
    if (self->generation == fork_generation)
        PyThread_free_lock(self->lock);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_guard(PyObject *module) {
    static PyMethodDef methods[] = {{"run", METHOD(guard_run), METH_FASTCALL, NULL}, {0}};
    static PyGetSetDef getset[] = {{"is_nested", (getter)get_is_nested, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, guard_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, getset},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Guard", sizeof(Guard), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return add_type(module, &spec) ? 0 : -1;
}
