/* Writes a sink's waiting lines to its file, and counts the rows that were written. */
#include "py_outbox.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_IDLE_BYTES (1 << 20)

PyTypeObject *outbox_type;

int outbox_append(Outbox *self, struct text lines) {
    Py_ssize_t end = PyByteArray_GET_SIZE(self->waiting);
    if (!lines.length)
        return 0;
    if (PyByteArray_Resize(self->waiting, end + (Py_ssize_t)lines.length) < 0)
        return -1;
    memcpy(PyByteArray_AS_STRING(self->waiting) + end, lines.bytes, lines.length);
    return 0;
}

int outbox_gather(Outbox *self) {
    if (outbox_append(self, (struct text){self->fresh.bytes, self->fresh.length}) < 0)
        return -1;
    self->fresh.length = 0;
    if (self->fresh.capacity > MAX_IDLE_BYTES)
        buffer_free(&self->fresh);
    return 0;
}

/* Takes the lines that a write has finished out of `waiting`. The file had `size` bytes before. */
static int account(Outbox *self, long long size, Py_ssize_t written) {
    const char *lines = PyByteArray_AS_STRING(self->waiting);
    long long offset = size - self->begun;
    Py_ssize_t end = self->begun + written, whole = end;
    while (whole > self->begun && lines[whole - 1] != '\n')
        whole--;
    if (whole == self->begun)
        whole = 0;
    if (whole && !offset) {
        self->counted_bytes = 0;
        self->counted = (struct row_count){0};
        self->has_new_start = true;
    }
    if (offset == self->counted_bytes) {
        struct row_count count = count_rows(lines, (size_t)whole);
        self->counted_bytes += whole;
        self->counted.rows += count.rows;
        self->counted.missed += count.missed;
    }
    self->begun = end - whole;
    /* A partly written row may be finished only where it was begun. A writer that ignores the lock
     * may have appended first, so we ask the kernel where our write ended. */
    self->own_end = self->begun ? lseek(self->fd, 0, SEEK_CUR) : size + written;
    return PySequence_DelSlice(self->waiting, 0, whole);
}

bool outbox_write_plainly(Outbox *self) {
    Py_buffer lines;
    if (self->begun || self->has_new_start || self->own_end <= 0 || self->folder_fd < 0 ||
        PyByteArray_GET_SIZE(self->waiting) > self->max_bytes - self->own_end)
        return false;
    PyObject_GetBuffer(self->waiting, &lines, PyBUF_SIMPLE);
    ssize_t written = -1;
    struct stat status;
    PyThreadState *state = PyEval_SaveThread();
    /* On a file system without such locks, flock fails with another error. Nobody can hold the lock
     * there, so we write. */
    if (flock(self->folder_fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
        if (stat(PyBytes_AS_STRING(self->path), &status) == 0 && status.st_size == self->own_end &&
            status.st_ino == self->inode && (unsigned long long)status.st_dev == self->device)
            written = write(self->fd, lines.buf, (size_t)lines.len);
        flock(self->folder_fd, LOCK_UN);
    }
    PyEval_RestoreThread(state);
    PyBuffer_Release(&lines);
    if (written > 0 && account(self, self->own_end, written) < 0)
        PyErr_WriteUnraisable((PyObject *)self);
    return !PyByteArray_GET_SIZE(self->waiting);
}

static PyObject *outbox_write(Outbox *self, PyObject *args) {
    Py_ssize_t end;
    long long size;
    Py_buffer lines;
    if (!PyArg_ParseTuple(args, "nL", &end, &size))
        return NULL;
    if (end <= self->begun || end > PyByteArray_GET_SIZE(self->waiting))
        return PyErr_Format(PyExc_ValueError, "no unwritten bytes end at %zd", end);
    PyObject_GetBuffer(self->waiting, &lines, PyBUF_SIMPLE);
    PyThreadState *state = PyEval_SaveThread();
    ssize_t written = write(self->fd, (char *)lines.buf + self->begun, (size_t)(end - self->begun));
    int error = written ? errno : EIO;
    PyEval_RestoreThread(state);
    PyBuffer_Release(&lines);
    if (written > 0)
        return account(self, size, written) < 0 ? NULL : Py_NewRef(Py_None);
    errno = error;
    return error == EINTR ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *outbox_skip(Outbox *self, PyObject *args) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n", &count) || PySequence_DelSlice(self->waiting, 0, count) < 0)
        return NULL;
    self->begun = 0;
    Py_RETURN_NONE;
}

static PyObject *get_tally(Outbox *self, void *Py_UNUSED(unused)) {
    return Py_BuildValue("LKK", self->counted_bytes, self->counted.rows, self->counted.missed);
}

static PyObject *outbox_set_tally(Outbox *self, PyObject *args) {
    if (!PyArg_ParseTuple(args, "LKK", &self->counted_bytes, &self->counted.rows,
                          &self->counted.missed))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *outbox_clear(Outbox *self, PyObject *Py_UNUSED(unused)) {
    /* After a fork, a thread that is gone may still have a view of the old array. */
    PyObject *empty = PyByteArray_FromStringAndSize(NULL, 0);
    if (!empty)
        return NULL;
    Py_SETREF(self->waiting, empty);
    buffer_free(&self->fresh);
    self->begun = 0;
    Py_RETURN_NONE;
}

static PyObject *py_outbox_gather(Outbox *self, PyObject *Py_UNUSED(unused)) {
    return outbox_gather(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *outbox_close_files(Outbox *self, PyObject *Py_UNUSED(unused)) {
    int files[] = {self->fd, self->folder_fd};
    self->fd = self->folder_fd = -1;
    self->device = self->inode = 0;
    self->own_end = -1;
    for (int i = 0; i < 2; i++)
        if (files[i] >= 0)
            close(files[i]);
    Py_RETURN_NONE;
}

static PyObject *outbox_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *path;
    long long max_bytes;
    if (!PyArg_ParseTuple(args, "SL", &path, &max_bytes))
        return NULL;
    Outbox *self = (Outbox *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->path = Py_NewRef(path);
    self->max_bytes = max_bytes;
    self->own_end = self->fd = self->folder_fd = -1;
    if (!(self->waiting = PyByteArray_FromStringAndSize(NULL, 0)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void outbox_dealloc(Outbox *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(outbox_close_files(self, NULL));
    buffer_free(&self->fresh);
    Py_XDECREF(self->waiting);
    Py_DECREF(self->path);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_outbox(PyObject *module) {
    static PyMethodDef methods[] = {
        {"write", METHOD(outbox_write), METH_VARARGS, NULL},
        {"skip", METHOD(outbox_skip), METH_VARARGS, NULL},
        {"set_tally", METHOD(outbox_set_tally), METH_VARARGS, NULL},
        {"gather", METHOD(py_outbox_gather), METH_NOARGS, NULL},
        {"clear", METHOD(outbox_clear), METH_NOARGS, NULL},
        {"close_files", METHOD(outbox_close_files), METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {{"tally", (getter)get_tally, NULL, NULL, NULL}, {0}};
    static PyMemberDef members[] = {
        {"waiting", T_OBJECT_EX, offsetof(Outbox, waiting), READONLY, NULL},
        {"begun", T_PYSSIZET, offsetof(Outbox, begun), READONLY, NULL},
        {"max_bytes", T_LONGLONG, offsetof(Outbox, max_bytes), READONLY, NULL},
        {"fd", T_INT, offsetof(Outbox, fd), 0, NULL},
        {"folder_fd", T_INT, offsetof(Outbox, folder_fd), 0, NULL},
        {"device", T_ULONGLONG, offsetof(Outbox, device), 0, NULL},
        {"inode", T_ULONGLONG, offsetof(Outbox, inode), 0, NULL},
        {"own_end", T_LONGLONG, offsetof(Outbox, own_end), 0, NULL},
        {"has_new_start", T_BOOL, offsetof(Outbox, has_new_start), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, outbox_new}, {Py_tp_dealloc, outbox_dealloc}, {Py_tp_methods, methods},
        {Py_tp_getset, getset},  {Py_tp_members, members},        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Outbox", sizeof(Outbox), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return (outbox_type = add_type(module, &spec)) ? 0 : -1;
}
