/* Parses the rows that have exactly the form that a ledger writes, and hands every other line back
 * to Python.
 *
 * It matches the envelope byte for byte. It leaves `data` to events/jsontext.py, except in a delta
 * without an escape. */
#include "py_envelope.h"

#include "py_context.h"

struct cursor {
    const char *at, *end;
};

/* Neighbouring rows mostly share these values, so the last of each is kept. */
struct recent {
    struct text text;
    PyObject *value;
};

struct parser {
    PyObject *loads, *builders, *parse_time;
    struct recent second, producer, run_id, kind;
};

static PyObject *turn_name, *run_id_name;

#define SKIP(cursor, literal) skip(cursor, literal, sizeof literal - 1)

static inline bool skip(struct cursor *line, const char *literal, size_t length) {
    if ((size_t)(line->end - line->at) < length || memcmp(line->at, literal, length) != 0)
        return false;
    line->at += length;
    return true;
}

/* Returns how many digits it took: at most 18, which cannot overflow. */
static inline int take_digits(struct cursor *line, long long *number) {
    int count = 0;
    for (*number = 0; count < 18 && line->at < line->end && Py_ISDIGIT(*line->at); count++)
        *number = *number * 10 + (*line->at++ - '0');
    return count;
}

static inline bool take_number(struct cursor *line, long long *number) {
    const char *first = line->at;
    int count = take_digits(line, number);
    return count == 1 || (count > 1 && *first != '0');
}

/* Takes the text up to the closing quote. Returns false at an escape or a control character. */
static inline bool take_plain(struct cursor *line, struct text *text) {
    for (const char *at = line->at; at < line->end && *at != '\\' && (*at & 0xE0); at++)
        if (*at == '"') {
            *text = (struct text){line->at, (size_t)(at - line->at)};
            line->at = at;
            return true;
        }
    return false;
}

static inline PyObject *string_of(struct text text) {
    return PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.length, NULL);
}

/* Takes a string and its closing quote. `recent->text` includes that quote, so a longer string
 * cannot match it. */
static inline bool take_string(struct cursor *line, struct recent *recent) {
    if (recent->value && skip(line, recent->text.bytes, recent->text.length))
        return true;
    if (!take_plain(line, &recent->text))
        return false;
    Py_XSETREF(recent->value, string_of(recent->text));
    recent->text.length++;
    line->at++;
    return recent->value != NULL;
}

#define SECOND_LENGTH (sizeof "2026-12-25T09:00:00" - 1)

static inline bool take_time(struct parser *parser, struct cursor *line, long long *time_ns) {
    struct recent *second = &parser->second;
    if (!second->value || !skip(line, second->text.bytes, SECOND_LENGTH)) {
        if ((size_t)(line->end - line->at) < SECOND_LENGTH || line->at[SECOND_LENGTH - 3] != ':' ||
            line->at[SECOND_LENGTH - 6] != ':')
            return false;
        second->text = (struct text){line->at, SECOND_LENGTH};
        line->at += SECOND_LENGTH;
        Py_XSETREF(second->value,
                   PyObject_CallFunction(parser->parse_time, "s#", second->text.bytes,
                                         (Py_ssize_t)SECOND_LENGTH));
        if (!second->value)
            return false;
    }
    long long micros, second_ns = PyLong_AsLongLong(second->value);
    return second_ns != -1 && SKIP(line, ".") && take_digits(line, &micros) == 6 &&
           !__builtin_add_overflow(second_ns, micros * 1000, time_ns);
}

static inline PyObject *take_turn(struct cursor *line) {
    long long turn;
    if (take_number(line, &turn))
        return turn <= INT32_MAX ? PyLong_FromLongLong(turn) : NULL;
    return !Py_ISDIGIT(line->at[-1]) && SKIP(line, "null") ? Py_NewRef(Py_None) : NULL;
}

/* `line` is what follows the key "data". */
static PyObject *event_from_data(struct parser *parser, struct cursor line, PyObject *turn) {
    PyObject *builder = PyDict_GetItemWithError(parser->builders, parser->kind.value);
    if (!builder || line.at == line.end || line.end[-1] != '}')
        return NULL;
    PyObject *text = PyBytes_FromStringAndSize(line.at, line.end - line.at - 1);
    PyObject *data = text ? PyObject_CallOneArg(parser->loads, text) : NULL, *event = NULL;
    Py_XDECREF(text);
    if (data && PyDict_CheckExact(data)) {
        PyObject *build = PyTuple_GET_ITEM(builder, 0);
        bool has_turn = PyTuple_GET_ITEM(builder, 1) == Py_True;
        if (PyDict_SetItem(data, run_id_name, parser->run_id.value) == 0 &&
            (!has_turn || PyDict_SetItem(data, turn_name, turn) == 0))
            event = PyObject_VectorcallDict(build, NULL, 0, data);
    }
    Py_XDECREF(data);
    return event;
}

static inline PyObject *take_event(struct parser *parser, struct cursor line, PyObject *turn) {
    struct cursor rest = line;
    struct text text;
    enum role role = SKIP(&rest, "text.delta")       ? TEXT_DELTA
                     : SKIP(&rest, "thinking.delta") ? THINKING_DELTA
                                                     : OTHER_KIND;
    if (role != OTHER_KIND && SKIP(&rest, "\",\"data\":{\"delta\":\"") &&
        take_plain(&rest, &text) && SKIP(&rest, "\"}}") && rest.at == rest.end) {
        PyObject *delta = string_of(text);
        return delta ? new_delta(role, Py_NewRef(parser->run_id.value), Py_NewRef(turn), delta)
                     : NULL;
    }
    if (!take_string(&line, &parser->kind) || !SKIP(&line, ",\"data\":"))
        return NULL;
    return event_from_data(parser, line, turn);
}

/* Returns NULL, with or without an exception, for a line that is not in the usual form. */
static inline PyObject *parse_line(struct parser *parser, struct cursor line) {
    struct stamp stamp = {0};
    PyObject *turn;
    if (!SKIP(&line, "{\"v\":1,\"seq\":") || !take_number(&line, &stamp.seq) ||
        !SKIP(&line, ",\"ts\":\"") || !take_time(parser, &line, &stamp.time_ns) ||
        !SKIP(&line, "Z\",\"producer\":\"") || !take_string(&line, &parser->producer) ||
        !SKIP(&line, ",\"run_id\":\"") || !take_string(&line, &parser->run_id) ||
        PyUnicode_GET_LENGTH(parser->run_id.value) > MAX_RUN_ID_CHARS ||
        !SKIP(&line, ",\"turn\":") || !(turn = take_turn(&line)))
        return NULL;
    PyObject *event = SKIP(&line, ",\"kind\":\"") ? take_event(parser, line, turn) : NULL;
    Py_DECREF(turn);
    return event ? new_envelope(event, Py_NewRef(parser->producer.value), stamp) : NULL;
}

/* Returns how many lines were handed back as bytes, or -1. */
static Py_ssize_t parse_lines(struct parser *parser, struct cursor block, PyObject *items) {
    Py_ssize_t unread = 0;
    while (block.at < block.end) {
        const char *newline = memchr(block.at, '\n', (size_t)(block.end - block.at));
        struct cursor line = {block.at, newline ? newline : block.end};
        block.at = newline ? newline + 1 : block.end;
        if (line.end > line.at && line.end[-1] == '\r')
            line.end--;
        PyObject *item = parse_line(parser, line);
        if (unlikely(!item)) {
            /* The parser in Python will meet the same fault, and can explain it. */
            if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError) &&
                !PyErr_ExceptionMatches(PyExc_TypeError) &&
                !PyErr_ExceptionMatches(PyExc_OverflowError))
                return -1;
            PyErr_Clear();
            item = PyBytes_FromStringAndSize(line.at, line.end - line.at);
            unread++;
        }
        int status = item ? PyList_Append(items, item) : -1;
        Py_XDECREF(item);
        if (status < 0)
            return -1;
    }
    return unread;
}

static PyObject *parse_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    struct parser parser = {0};
    PyObject *block, *items;
    if (!PyArg_ParseTuple(args, "SOO!O", &block, &parser.loads, &PyDict_Type, &parser.builders,
                          &parser.parse_time) ||
        !(items = PyList_New(0)))
        return NULL;
    const char *start = PyBytes_AS_STRING(block);
    Py_ssize_t unread =
        parse_lines(&parser, (struct cursor){start, start + PyBytes_GET_SIZE(block)}, items);
    Py_XDECREF(parser.second.value);
    Py_XDECREF(parser.producer.value);
    Py_XDECREF(parser.run_id.value);
    Py_XDECREF(parser.kind.value);
    PyObject *result = unread < 0 ? NULL : Py_BuildValue("On", items, unread);
    Py_DECREF(items);
    return result;
}

int add_row_parser(PyObject *module) {
    static PyMethodDef functions[] = {{"parse_rows", parse_rows, METH_VARARGS, NULL}, {0}};
    if (!(turn_name = PyUnicode_InternFromString("turn")) ||
        !(run_id_name = PyUnicode_InternFromString("run_id")))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
