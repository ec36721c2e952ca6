/* The thread that saves this process's ring into its journal, as Python sees it. */
#ifndef PYOBSERVER_PY_SAVER_H
#define PYOBSERVER_PY_SAVER_H

#include "py_module.h"

#include "journal/saver.h"

typedef struct {
    PyObject_HEAD
    struct saver *saver;
    PyObject *mapping;
    uint64_t generation; /* The child of a fork has the memory, but not the thread. */
} Saver;

extern PyTypeObject *saver_type;

#endif
