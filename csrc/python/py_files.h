/* Mappings and descriptors of segments. */
#ifndef PYOBSERVER_PY_FILES_H
#define PYOBSERVER_PY_FILES_H

#include "py_module.h"

/* Unmapped with its last reference, so nothing that holds one can fault. Unlike mmap.mmap, it
 * keeps no descriptor. */
typedef struct {
    PyObject_HEAD
    void *memory;
    size_t size;
    bool writable;
} Mapping;

extern PyTypeObject *mapping_type;

#endif
