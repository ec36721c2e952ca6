/* Mappings, and descriptors that the child of a fork does not inherit.
 *
 * A file lock shows that its process lives, so no child may share it. C opens a descriptor and adds
 * it to the list in one step under the GIL, which os.fork needs too. In Python, a fork could come
 * between the two. */
#include "py_files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

uint64_t fork_generation = 1;
PyTypeObject *mapping_type;

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, writable;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "inp", &fd, &size, &writable))
        return NULL;
    void *memory =
        mmap(NULL, (size_t)size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *self = (Mapping *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(memory, (size_t)size);
        return NULL;
    }
    self->memory = memory;
    self->size = (size_t)size;
    self->writable = writable;
    return (PyObject *)self;
}

static void mapping_dealloc(Mapping *self) {
    PyTypeObject *type = Py_TYPE(self);
    munmap(self->memory, self->size);
    type->tp_free(self);
    Py_DECREF(type);
}

static int mapping_get_buffer(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->memory, (Py_ssize_t)self->size,
                             !self->writable, flags);
}

typedef struct PrivateFile {
    PyObject_HEAD
    int fd; /* -1 once closed, and in the child of a fork */
    struct PrivateFile *next;
    struct PrivateFile **link; /* the pointer to this one */
} PrivateFile;

static PrivateFile *open_files;

static void close_file(PrivateFile *self) {
    if (self->fd < 0)
        return;
    if ((*self->link = self->next))
        self->next->link = self->link;
    close(self->fd);
    self->fd = -1;
}

static void after_fork_in_child(void) {
    fork_generation++;
    while (open_files)
        close_file(open_files);
}

static PyObject *file_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *path, *encoded;
    int flags;
    if (!PyArg_ParseTuple(args, "Oi", &path, &flags) || !PyUnicode_FSConverter(path, &encoded))
        return NULL;
    PrivateFile *self = (PrivateFile *)type->tp_alloc(type, 0);
    if (self) {
        /* O_NONBLOCK keeps a FIFO under a segment's name from hanging us. */
        flags |= O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
        if ((self->fd = open(PyBytes_AS_STRING(encoded), flags, 0600)) < 0) {
            PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
            Py_CLEAR(self);
        } else {
            if ((self->next = open_files))
                open_files->link = &self->next;
            self->link = &open_files;
            open_files = self;
        }
    }
    Py_DECREF(encoded);
    return (PyObject *)self;
}

static PyObject *file_close(PrivateFile *self, PyObject *Py_UNUSED(unused)) {
    close_file(self);
    Py_RETURN_NONE;
}

static void file_dealloc(PrivateFile *self) {
    PyTypeObject *type = Py_TYPE(self);
    close_file(self);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_files(PyObject *module) {
    static PyType_Slot mapping_slots[] = {
        {Py_tp_new, mapping_new},
        {Py_tp_dealloc, mapping_dealloc},
        {Py_bf_getbuffer, mapping_get_buffer},
        {0, NULL},
    };
    static PyType_Spec mapping_spec = {"pyobserver._core.Mapping", sizeof(Mapping), 0,
                                       Py_TPFLAGS_DEFAULT, mapping_slots};
    static PyMethodDef methods[] = {{"close", METHOD(file_close), METH_NOARGS, NULL}, {0}};
    static PyMemberDef members[] = {{"fd", T_INT, offsetof(PrivateFile, fd), READONLY, NULL}, {0}};
    static PyType_Slot file_slots[] = {
        {Py_tp_new, file_new},
        {Py_tp_dealloc, file_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec file_spec = {"pyobserver._core.PrivateFile", sizeof(PrivateFile), 0,
                                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, file_slots};
    if ((errno = pthread_atfork(NULL, NULL, after_fork_in_child))) {
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    return (mapping_type = add_type(module, &mapping_spec)) && add_type(module, &file_spec) ? 0
                                                                                            : -1;
}
