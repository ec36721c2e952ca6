/* Mappings and descriptors of segments. */
#ifndef PYOBSERVER_PY_FILES_H
#define PYOBSERVER_PY_FILES_H

#include "py_module.h"

/* A mapping is unmapped only when its last reference goes, so code that holds one cannot fault.
 * Unlike mmap.mmap, it keeps no descriptor open. */
typedef struct {
    PyObject_HEAD
    void *memory;
    size_t size;
    bool writable;
} Mapping;

extern PyTypeObject *mapping_type;

#endif
