/* A small hash table from names to codes, with open addressing. */
#include "py_codes.h"

static inline Py_hash_t hash_of(PyObject *name) {
    Py_hash_t known = ((PyASCIIObject *)name)->hash;
    return likely(known != -1) ? known : PyUnicode_Type.tp_hash(name);
}

/* Returns the place that holds the name, or else the free place where it belongs. */
static inline int32_t *place_of(const struct codes *codes, PyObject *name) {
    Py_hash_t hash = hash_of(name);
    for (size_t at = (size_t)hash;; at++) {
        int32_t *place = &codes->places[at & (2 * (size_t)codes->capacity - 1)];
        PyObject *there = *place ? codes->names[*place - 1] : name;
        if (there == name || (hash_of(there) == hash && PyUnicode_Compare(there, name) == 0))
            return place;
    }
}

int codes_reserve(struct codes *codes, int32_t count) {
    size_t capacity = 4;
    while (capacity < (size_t)count)
        capacity *= 2;
    PyObject **names =
        PyMem_Realloc(codes->names, capacity * (sizeof *names + 2 * sizeof(int32_t)));
    if (!names) {
        PyErr_NoMemory();
        return -1;
    }
    codes->names = names;
    codes->places = memset(names + capacity, 0, capacity * 2 * sizeof(int32_t));
    codes->capacity = (int32_t)capacity;
    for (int32_t code = 0; code < codes->count; code++)
        *place_of(codes, names[code]) = code + 1;
    return 0;
}

int32_t codes_look_up(struct codes *codes, PyObject *name) {
    if (unlikely(codes->count == codes->capacity) && codes_reserve(codes, codes->count + 1) < 0)
        return -1;
    int32_t *place = place_of(codes, name);
    if (!*place) {
        codes->names[codes->count] = Py_NewRef(name);
        *place = ++codes->count;
    } else if (unlikely(codes->names[*place - 1] != name)) {
        /* Keep this equal string instead, since the next rows are likely to pass the same
         * object. */
        Py_SETREF(codes->names[*place - 1], Py_NewRef(name));
    }
    codes->last = name;
    return codes->last_code = *place - 1;
}

PyObject *codes_as_tuple(const struct codes *codes) {
    PyObject *tuple = PyTuple_New(codes->count);
    for (int32_t code = 0; tuple && code < codes->count; code++)
        PyTuple_SET_ITEM(tuple, code, Py_NewRef(codes->names[code]));
    return tuple;
}

void codes_free(struct codes *codes) {
    for (int32_t code = 0; code < codes->count; code++)
        Py_DECREF(codes->names[code]);
    PyMem_Free(codes->names);
}
