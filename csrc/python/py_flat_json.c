/* Writes flat JSON. Each `put_` function returns the new end of the text, or NULL to give up. */
#include "py_flat_json.h"

#include "py_context.h"

/* This is enough for any value but a string, with the punctuation around it. */
#define ATOM_BYTES 32

static char *put_word(char *at, const char *word) {
    size_t length = strlen(word);
    return (char *)memcpy(at, word, length) + length;
}

static char *put_digits(char *at, unsigned long long number) {
    char digits[20];
    int count = 0;
    do
        digits[count++] = (char)('0' + number % 10);
    while (number /= 10);
    while (count)
        *at++ = digits[--count];
    return at;
}

/* Only whole thousandths are written, as durations are. With under 16 digits that spelling is the
 * shortest, and so the same as orjson's. */
static char *put_float(char *at, double value) {
    if (!(value >= 0.001 && value < 1e12))
        return NULL;
    unsigned long long thousandths = (unsigned long long)(value * 1000 + 0.5);
    if ((double)thousandths / 1000 != value)
        return NULL;
    at = put_digits(at, thousandths / 1000);
    *at++ = '.';
    unsigned rest = (unsigned)(thousandths % 1000);
    do
        *at++ = (char)('0' + rest / 100);
    while ((rest = rest % 100 * 10));
    return at;
}

static bool fits(const char *at, const char *end, PyObject *string) {
    return PyUnicode_IS_COMPACT_ASCII(string) &&
           PyUnicode_GET_LENGTH(string) + 2 * ATOM_BYTES <= end - at;
}

static char *put_string(char *at, PyObject *string) {
    const char *text = PyUnicode_DATA(string);
    *at++ = '"';
    for (Py_ssize_t i = 0, length = PyUnicode_GET_LENGTH(string); i < length; i++) {
        if (text[i] < ' ' || text[i] == '"' || text[i] == '\\')
            return NULL;
        *at++ = text[i];
    }
    *at++ = '"';
    return at;
}

static char *put_value(char *at, const char *end, PyObject *value) {
    if (value == Py_None)
        return put_word(at, "null");
    if (PyBool_Check(value))
        return value == Py_True ? put_word(at, "true") : put_word(at, "false");
    if (PyUnicode_CheckExact(value))
        return fits(at, end, value) ? put_string(at, value) : NULL;
    if (PyFloat_CheckExact(value))
        return put_float(at, PyFloat_AS_DOUBLE(value));
    if (!PyLong_CheckExact(value))
        return NULL;
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return number < 0 ? NULL : put_digits(at, (unsigned long long)number);
}

size_t write_flat_json(PyObject *context, char json[FLAT_JSON_BYTES]) {
    const struct shape *shape = shape_of(context);
    char *at = json, *end = json + FLAT_JSON_BYTES;
    for (int i = 0; i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        if (field->slot < FIRST_DATA_SLOT)
            continue;
        if (!fits(at, end, field->name))
            return 0;
        size_t length = (size_t)PyUnicode_GET_LENGTH(field->name);
        at = put_word(at, at == json ? "{\"" : ",\"");
        at = put_word((char *)memcpy(at, PyUnicode_DATA(field->name), length) + length, "\":");
        if (!(at = put_value(at, end, context_slot(context, field->slot))))
            return 0;
    }
    if (at == json)
        return 0;
    *at++ = '}';
    return (size_t)(at - json);
}
