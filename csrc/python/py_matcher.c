/* The Python type that wraps an automaton, and the code that builds the redacted texts. */
#include "py_matcher.h"

PyTypeObject *matcher_type;

/* The latest part of a flow, which is its tail and a new piece. `start` is the place at which that
 * text begins. */
struct window {
    PyObject *text;
    size_t start;
};

static PyObject *between(struct window window, size_t start, size_t end) {
    if (start >= end)
        return Py_NewRef(empty_text);
    return PyUnicode_Substring(window.text, (Py_ssize_t)(start - window.start),
                               (Py_ssize_t)(end - window.start));
}

static PyObject *pass_plain(struct flow *flow, struct window window, size_t end) {
    size_t start = flow->passed;
    flow->passed = Py_MAX(start, end);
    return between(window, start, end);
}

/* Steals `part`, which may be NULL. */
static bool add_part(PyObject *parts, PyObject *part) {
    bool is_added = part && PyList_Append(parts, part) == 0;
    Py_XDECREF(part);
    return is_added;
}

/* A find is replaced once no earlier match is possible. If the find grows later, its further
 * characters are skipped. */
static NOINLINE PyObject *pass_with_finds(struct flow *flow, struct window window, size_t settled,
                                          PyObject *marker) {
    struct scan *scan = &flow->scan;
    int was_enabled = PyGC_Disable();
    PyObject *parts = PyList_New(0), *result = NULL;
    bool is_whole = parts != NULL;
    size_t taken = 0;
    for (; is_whole && taken < scan->found_count && scan->found[taken].start <= settled; taken++) {
        struct stretch find = scan->found[taken];
        if (find.start >= flow->passed)
            is_whole = add_part(parts, pass_plain(flow, window, find.start));
        flow->passed = find.end;
    }
    scan->found_count -= taken;
    memmove(scan->found, scan->found + taken, scan->found_count * sizeof *scan->found);
    if (is_whole && add_part(parts, pass_plain(flow, window, settled)))
        result = PyUnicode_Join(marker, parts);
    Py_XDECREF(parts);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

static PyObject *scan_window(struct flow *flow, Matcher *matcher, struct window window,
                             bool is_last) {
    struct scan *scan = &flow->scan;
    struct characters text = {PyUnicode_DATA(window.text), (int)PyUnicode_KIND(window.text),
                              (size_t)PyUnicode_GET_LENGTH(window.text)};
    if (!scan_more(scan, matcher->automaton, text, scan->place - window.start, matcher->limit,
                   is_last))
        return PyErr_NoMemory();
    size_t settled = scan_settled(scan), kept = Py_MIN(scan->place - settled, matcher->limit);
    Py_CLEAR(flow->tail);
    if (kept && !(flow->tail = between(window, scan->place - kept, scan->place)))
        return NULL;
    return unlikely(scan->found_count) ? pass_with_finds(flow, window, settled, matcher->marker)
                                       : pass_plain(flow, window, settled);
}

PyObject *flow_feed(struct flow *flow, Matcher *matcher, PyObject *piece, bool is_last) {
    struct window window = {.start = flow->scan.place};
    if (flow->tail)
        window.start -= (size_t)PyUnicode_GET_LENGTH(flow->tail);
    window.text = flow->tail ? PyUnicode_Concat(flow->tail, piece) : PyUnicode_FromObject(piece);
    PyObject *result = window.text ? scan_window(flow, matcher, window, is_last) : NULL;
    Py_XDECREF(window.text);
    return result;
}

void flow_free(struct flow *flow) {
    scan_free(&flow->scan);
    Py_CLEAR(flow->tail);
}

static PyObject *matcher_text(Matcher *self, PyObject *text) {
    if (!PyUnicode_Check(text))
        return PyErr_Format(PyExc_TypeError, "text() takes a str, not %s: value() takes any value",
                            Py_TYPE(text)->tp_name);
    struct flow flow = {0};
    PyObject *result = flow_feed(&flow, self, text, true);
    flow_free(&flow);
    return result;
}

#define ITEMS(bytes) ((const void *)PyBytes_AS_STRING(bytes))
#define COUNT(bytes, type) ((uint32_t)((size_t)PyBytes_GET_SIZE(bytes) / sizeof(type)))

/* Only pyobserver/redaction/program.py makes one, so the arrays are trusted. */
static PyObject *matcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *nodes, *rules, *starts, *classes, *behind, *sets, *marker;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "SSSSSSnU:Matcher", &nodes, &rules, &starts, &classes, &behind,
                          &sets, &limit, &marker))
        return NULL;
    struct program program = {
        .nodes = ITEMS(nodes),
        .rules = ITEMS(rules),
        .range_starts = ITEMS(starts),
        .range_classes = ITEMS(classes),
        .behind = ITEMS(behind),
        .sets = ITEMS(sets),
        .node_count = COUNT(nodes, struct node),
        .rule_count = COUNT(rules, struct rule),
        .range_count = COUNT(starts, uint32_t),
        .class_count = COUNT(behind, uint32_t),
    };
    Matcher *self = (Matcher *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->arguments = Py_NewRef(args);
    self->marker = marker;
    self->limit = (size_t)limit;
    if ((self->automaton = automaton_new(&program)))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void matcher_dealloc(Matcher *self) {
    PyTypeObject *type = Py_TYPE(self);
    automaton_free(self->automaton);
    Py_XDECREF(self->arguments);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_matcher(PyObject *module) {
    static PyMethodDef methods[] = {{"text", METHOD(matcher_text), METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_new, matcher_new},
                                  {Py_tp_dealloc, matcher_dealloc},
                                  {Py_tp_methods, methods},
                                  {0, NULL}};
    static PyType_Spec spec = {"pyobserver._core.Matcher", sizeof(Matcher), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    if (PyModule_AddIntMacro(module, NODE_CHAR) || PyModule_AddIntMacro(module, NODE_BEHIND) ||
        PyModule_AddIntMacro(module, NODE_AHEAD) || PyModule_AddIntMacro(module, NODE_SPLIT) ||
        PyModule_AddIntMacro(module, NODE_MARK) || PyModule_AddIntMacro(module, NODE_MATCH) ||
        PyModule_AddIntMacro(module, CHECK_NONE) || PyModule_AddIntMacro(module, CHECK_CARD) ||
        PyModule_AddIntMacro(module, CHECK_IBAN) || PyModule_AddIntMacro(module, TEXT_EDGE))
        return -1;
    return (matcher_type = add_type(module, &spec)) ? 0 : -1;
}
