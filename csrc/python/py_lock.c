/* The lock of py_lock.h, and the type through which Python code uses it. */
#include "py_lock.h"

/* The child of a fork makes a new lock, since a thread that it lacks may hold the inherited one. */
static bool make_own(struct lock *lock) {
    if (likely(lock->generation == fork_generation))
        return true;
    PyThread_type_lock native = PyThread_allocate_lock();
    if (native)
        *lock = (struct lock){native, fork_generation, 0};
    return native != NULL;
}

bool lock_try(struct lock *lock) {
    if (!make_own(lock) || !PyThread_acquire_lock(lock->native, NOWAIT_LOCK))
        return false;
    lock->holder = PyThread_get_thread_ident();
    return true;
}

bool lock_take(struct lock *lock) {
    while (unlikely(!lock_try(lock))) {
        if (lock->generation != fork_generation) {
            PyErr_NoMemory();
            return false;
        }
        PyThreadState *state = PyEval_SaveThread();
        PyLockStatus status = PyThread_acquire_lock_timed(lock->native, -1, true);
        PyEval_RestoreThread(state);
        if (status == PY_LOCK_ACQUIRED) {
            lock->holder = PyThread_get_thread_ident();
            break;
        }
        if (PyErr_CheckSignals() < 0)
            return false;
    }
    return true;
}

void lock_release(struct lock *lock) {
    if (likely(lock_is_mine(lock))) {
        lock->holder = 0;
        PyThread_release_lock(lock->native);
    }
}

void lock_free(struct lock *lock) {
    if (lock->generation == fork_generation)
        PyThread_free_lock(lock->native);
}

/* Python code holds this lock for the length of one call, and may take it again inside that
 * call. */
typedef struct {
    PyObject_HEAD
    struct lock lock;
} Lock;

static PyObject *call_holding(Lock *self, PyObject *const *args, Py_ssize_t count) {
    if (!count)
        return PyErr_Format(PyExc_TypeError, "call() takes a function and its arguments");
    bool is_outermost = !lock_is_mine(&self->lock);
    if (is_outermost && !lock_take(&self->lock))
        return NULL;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    if (is_outermost)
        lock_release(&self->lock);
    return result;
}

static void lock_dealloc(Lock *self) {
    PyTypeObject *type = Py_TYPE(self);
    lock_free(&self->lock);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_lock(PyObject *module) {
    static PyMethodDef methods[] = {{"call", METHOD(call_holding), METH_FASTCALL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, lock_dealloc},
        {Py_tp_methods, methods},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Lock", sizeof(Lock), 0, Py_TPFLAGS_DEFAULT, slots};
    return add_type(module, &spec) ? 0 : -1;
}
