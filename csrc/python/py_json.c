/* The checks that guard the fast paths of events/jsontext.py. */
#include "py_json.h"

#include <math.h>

#define MAX_JSON_DEPTH 200
#define MAX_JSON_VALUES 10000000

/* How much more a check may visit. Each value and each character takes at least a byte of JSON. */
struct budget {
    Py_ssize_t values;
    Py_ssize_t characters;
};

static bool is_plain_container(PyObject *value, int depth, struct budget *budget);

static inline bool is_plain(PyObject *value, int depth, struct budget *budget) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyUnicode_Type)
        return (budget->characters -= PyUnicode_GET_LENGTH(value)) >= 0;
    if (type == &PyBool_Type || value == Py_None)
        return true;
    if (type == &PyLong_Type) {
        int overflow;
        PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    if (type == &PyFloat_Type)
        return isfinite(PyFloat_AS_DOUBLE(value));
    return depth < MAX_JSON_DEPTH && is_plain_container(value, depth + 1, budget);
}

static bool is_plain_container(PyObject *value, int depth, struct budget *budget) {
    if (PyDict_CheckExact(value)) {
        PyObject *key, *item;
        Py_ssize_t position = 0;
        budget->values -= PyDict_GET_SIZE(value);
        while (budget->values >= 0 && PyDict_Next(value, &position, &key, &item))
            if (!PyUnicode_CheckExact(key) || !is_plain(item, depth, budget))
                return false;
    } else if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        budget->values -= Py_SIZE(value);
        for (Py_ssize_t i = 0; budget->values >= 0 && i < Py_SIZE(value); i++)
            if (!is_plain(PySequence_Fast_ITEMS(value)[i], depth, budget))
                return false;
    } else {
        return false;
    }
    return budget->values >= 0;
}

bool is_plain_json(PyObject *value) {
    return is_plain(value, 0, &(struct budget){MAX_JSON_VALUES, PY_SSIZE_T_MAX});
}

bool is_small_plain_json(PyObject *value, Py_ssize_t max_bytes) {
    return is_plain(value, 0, &(struct budget){Py_MIN(max_bytes, MAX_JSON_VALUES), max_bytes});
}

static PyObject *py_is_plain_json(PyObject *Py_UNUSED(module), PyObject *value) {
    return PyBool_FromLong(is_plain_json(value));
}

/* Returns True only if the value's JSON is certainly over the limit. It stops looking at that
 * point. */
static PyObject *outweighs(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *value;
    struct budget budget;
    if (!PyArg_ParseTuple(args, "On", &value, &budget.values))
        return NULL;
    budget.characters = budget.values;
    is_plain(value, 0, &budget);
    return PyBool_FromLong(budget.values < 0 || budget.characters < 0);
}

static bool is_digit(char character) {
    return character >= '0' && character <= '9';
}

/* An integer of 19 digits always fits 64 bits, except from -9223372036854775809 down. */
#define SAFE_DIGITS 19

static PyObject *has_long_integer(PyObject *Py_UNUSED(module), PyObject *bytes) {
    char *text;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &text, &size) < 0)
        return NULL;
    /* Any long run of digits includes one of these probes, so the other bytes can be skipped. */
    for (Py_ssize_t probe = SAFE_DIGITS - 1; probe < size; probe += SAFE_DIGITS) {
        if (!is_digit(text[probe]))
            continue;
        Py_ssize_t first = probe;
        while (first > 0 && is_digit(text[first - 1]))
            first--;
        while (probe < size && is_digit(text[probe]))
            probe++;
        char before = first > 0 ? text[first - 1] : ' ';
        Py_ssize_t safe = SAFE_DIGITS - (before == '-' && text[first] == '9');
        if (probe - first > safe && before != '.' && before != '"')
            Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

int add_json(PyObject *module) {
    static PyMethodDef functions[] = {
        {"is_plain_json", py_is_plain_json, METH_O, NULL},
        {"outweighs", outweighs, METH_VARARGS, NULL},
        {"has_long_integer", has_long_integer, METH_O, NULL},
        {0},
    };
    if (PyModule_AddIntMacro(module, MAX_JSON_DEPTH) < 0 ||
        PyModule_AddIntMacro(module, MAX_JSON_VALUES) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
