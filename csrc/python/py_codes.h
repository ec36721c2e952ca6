/* Gives names small codes in order of appearance. It costs less to fill than a dict. */
#ifndef PYOBSERVER_PY_CODES_H
#define PYOBSERVER_PY_CODES_H

#include "py_module.h"

/* All zeros is an empty table. */
struct codes {
    PyObject **names; /* owned, by code */
    int32_t *places;  /* a hash table of codes plus one, with 2 × `capacity` places */
    int32_t count, capacity;
    PyObject *last; /* one of `names` */
    int32_t last_code;
};

int32_t codes_look_up(struct codes *codes, PyObject *name);

/* `name` is an exact str. It returns -1 if there is no memory. */
static inline int32_t code_of(struct codes *codes, PyObject *name) {
    return likely(name == codes->last) ? codes->last_code : codes_look_up(codes, name);
}

/* Make room for that many names at once, so that the table need not grow step by step. */
int codes_reserve(struct codes *codes, int32_t count);

PyObject *codes_as_tuple(const struct codes *codes);
void codes_free(struct codes *codes);

#endif
