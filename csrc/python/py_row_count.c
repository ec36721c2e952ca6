/* Counts rows by their line ends, and reads each row's `missed` from its end. */
#include "py_row_count.h"

#define MAX_DIGITS 19

/* Takes `literal` from the end of a line, if it stands there. */
#define DROP(line, literal) drop(line, literal, sizeof literal - 1)

static inline bool drop(struct text *line, const char *suffix, size_t length) {
    if (line->length < length || memcmp(line->bytes + line->length - length, suffix, length))
        return false;
    line->length -= length;
    return true;
}

static inline void drop_all(struct text *line, const char *alphabet) {
    while (line->length && line->bytes[line->length - 1] &&
           strchr(alphabet, line->bytes[line->length - 1]))
        line->length--;
}

/* A writer puts `missed`, `truncated` and `after` last, in that order. A key inside `data` cannot
 * be mistaken for them, since two braces would follow it. */
static inline unsigned long long missed_of(struct text line) {
    DROP(&line, "\r");
    if (!DROP(&line, "}") || likely(DROP(&line, "}")))
        return 0;
    if (DROP(&line, "\"")) {
        drop_all(&line, "0123456789abcdef.-");
        if (!DROP(&line, ",\"after\":\""))
            return 0;
    }
    DROP(&line, ",\"truncated\":true");
    size_t end = line.length;
    drop_all(&line, "0123456789");
    const char *digits = line.bytes + line.length;
    size_t count = end - line.length;
    return count && count <= MAX_DIGITS && DROP(&line, "\"missed\":") ? strtoull(digits, NULL, 10)
                                                                      : 0;
}

struct row_count count_rows(const char *lines, size_t length) {
    struct row_count count = {0};
    const char *stop = lines + length, *end;
    for (; (end = memchr(lines, '\n', (size_t)(stop - lines))); lines = end + 1) {
        count.rows++;
        if (__builtin_add_overflow(count.missed,
                                   missed_of((struct text){lines, (size_t)(end - lines)}),
                                   &count.missed))
            count.missed = ULLONG_MAX;
    }
    return count;
}

static PyObject *py_count_rows(PyObject *Py_UNUSED(module), PyObject *lines) {
    Py_buffer view;
    if (PyObject_GetBuffer(lines, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    struct row_count count = count_rows(view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return Py_BuildValue("KK", count.rows, count.missed);
}

int add_row_count(PyObject *module) {
    static PyMethodDef functions[] = {{"count_rows", py_count_rows, METH_O, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
