/* Makes the ids of runs and calls. */
#include "py_context.h"

#include <sys/random.h>

/* An id has 96 random bits. As hex, they fill exactly three words of a record. */
#define ID_BYTES 12

/* The pool holds the most that one call of getentropy gives. The child of a fork refills it, or it
 * would repeat its parent's ids. */
static unsigned char pool[256];
static size_t pool_left;
static uint64_t pool_generation;

PyObject *new_id(const char *prefix) {
    if (unlikely(pool_left < ID_BYTES || pool_generation != fork_generation)) {
        if (getentropy(pool, sizeof pool) != 0)
            return PyErr_SetFromErrno(PyExc_OSError);
        pool_left = sizeof pool;
        pool_generation = fork_generation;
    }
    size_t prefix_length = strlen(prefix);
    PyObject *id = PyUnicode_New((Py_ssize_t)prefix_length + 2 * ID_BYTES, 127);
    if (!id)
        return NULL;
    char *text = (char *)memcpy(PyUnicode_DATA(id), prefix, prefix_length) + prefix_length;
    pool_left -= ID_BYTES;
    for (const unsigned char *byte = pool + pool_left; byte < pool + pool_left + ID_BYTES; byte++) {
        *text++ = "0123456789abcdef"[*byte >> 4];
        *text++ = "0123456789abcdef"[*byte & 15];
    }
    return id;
}

static PyObject *py_new_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return new_id("");
}

int add_id(PyObject *module) {
    static PyMethodDef functions[] = {{"new_id", py_new_id, METH_NOARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
