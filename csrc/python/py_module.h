/* What the CPython entry points share. All of them run with the GIL held, and rely on it. */
#ifndef PYOBSERVER_PY_MODULE_H
#define PYOBSERVER_PY_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <stdbool.h>
#include <stdint.h>

#include "record.h"

/* CPython's tables take every kind of function as a PyCFunction. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Goes up in the child of each fork, so that state can tell that it was inherited. Never 0. */
extern uint64_t fork_generation;

int add_contexts(PyObject *module);
int add_envelope(PyObject *module);
int add_numbering(PyObject *module);
int add_json(PyObject *module);
int add_dispatch(PyObject *module);
int add_dispatcher(PyObject *module);
int add_held(PyObject *module);
int add_lock(PyObject *module);
int add_finaliser(PyObject *module);
int add_snapshot(PyObject *module);
int add_id(PyObject *module);
int add_scope(PyObject *module);
int add_span(PyObject *module);
int add_run(PyObject *module);
int add_turn(PyObject *module);
int add_call(PyObject *module);
int add_inbox(PyObject *module);
int add_files(PyObject *module);
int add_publisher(PyObject *module);
int add_guard(PyObject *module);
int add_saver(PyObject *module);
int add_journal(PyObject *module);
int add_source(PyObject *module);
int add_reader(PyObject *module);
int add_tape(PyObject *module);
int add_sorter(PyObject *module);
int add_row_count(PyObject *module);
int add_payload(PyObject *module);
int add_outbox(PyObject *module);
int add_steps(PyObject *module);
int add_row_writer(PyObject *module);
int add_row_parser(PyObject *module);
int add_matcher(PyObject *module);
int add_open_texts(PyObject *module);
int add_redaction(PyObject *module);

/* Make a type and put it in the module, which keeps it alive. */
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);

/* Give a Python subclass descriptors of its own for methods of its C base. The interpreter has a
 * short cut for calling one, which it takes only when the instance is of exactly that type. */
int install_methods(PyObject *type, PyTypeObject *base, PyMethodDef *methods);

/* A tp_dealloc for a collected type whose tp_clear lets go of everything. */
void dealloc_by_clearing(PyObject *self, inquiry clear);

/* The raised exception, with its traceback; and the reverse, which steals it. */
PyObject *take_exception(void);
void restore_exception(PyObject *exception);

/* For work that goes on whatever its steps raise. It lets go of a step's result and returns true,
 * or takes the exception. `to_raise` keeps the first, but the likes of Ctrl-C outrank an Exception.
 */
void keep_exception(PyObject **to_raise);
static inline bool keep_error(PyObject *result, PyObject **to_raise) {
    if (unlikely(!result)) {
        keep_exception(to_raise);
        return false;
    }
    Py_DECREF(result);
    return true;
}

/* Steals `to_raise`, which may be NULL. */
static inline PyObject *none_or_raise(PyObject *to_raise) {
    if (likely(!to_raise))
        Py_RETURN_NONE;
    restore_exception(to_raise);
    return NULL;
}

/* The dict in a field that is NULL until its first use. Borrowed. */
PyObject *lazy_dict(PyObject **field);

extern PyObject *empty_text;

/* UTF-8 that lets surrogates pass. Returns the object that owns the bytes of `text`. */
PyObject *encode_text(PyObject *string, struct text *text);

/* Runs no Python. A surrogate makes the codec build an exception, which may start the collector. */
static inline PyObject *decode_text(struct text text) {
    int was_enabled = PyGC_Disable();
    PyObject *string = PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.length, "surrogatepass");
    if (was_enabled)
        PyGC_Enable();
    return string;
}

#endif
