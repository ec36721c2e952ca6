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

/* This goes up in the child of each fork, so that an object can tell that it was inherited. It is
 * never 0. */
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
int add_skim(PyObject *module);

/* Make a type and put it in the module, which keeps it alive. */
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);

/* Give a Python subclass its own descriptors for methods of its C base. The interpreter's fast call
 * of a C method works only if the instance has exactly the descriptor's type. */
int install_methods(PyObject *type, PyTypeObject *base, PyMethodDef *methods);

/* A tp_dealloc for a collected type whose tp_clear lets go of everything. */
void dealloc_by_clearing(PyObject *self, inquiry clear);

/* The first clears the raised exception and returns it with its traceback. The second steals an
 * exception and raises it. */
PyObject *take_exception(void);
void restore_exception(PyObject *exception);

/* These two are for work that must go on whatever its steps raise. `keep_exception` moves the
 * raised exception into `*to_raise`. The first exception wins, except that one like
 * KeyboardInterrupt replaces an ordinary Exception. `keep_error` does that if `result` is NULL, and
 * otherwise releases `result` and returns true. */
void keep_exception(PyObject **to_raise);
static inline bool keep_error(PyObject *result, PyObject **to_raise) {
    if (unlikely(!result)) {
        keep_exception(to_raise);
        return false;
    }
    Py_DECREF(result);
    return true;
}

/* Raises `to_raise`, which it steals, or returns None if that is NULL. */
static inline PyObject *none_or_raise(PyObject *to_raise) {
    if (likely(!to_raise))
        Py_RETURN_NONE;
    restore_exception(to_raise);
    return NULL;
}

/* Returns the dict in a field, borrowed, and makes it at its first use. */
PyObject *lazy_dict(PyObject **field);

extern PyObject *empty_text;

/* Encodes as UTF-8, lone surrogates included. Returns the object that owns the bytes of `text`. */
PyObject *encode_text(PyObject *string, struct text *text);

/* This must run no Python. A surrogate makes the codec build an exception, which could start the
 * collector, so the collector is off. */
static inline PyObject *decode_text(struct text text) {
    int was_enabled = PyGC_Disable();
    PyObject *string = PyUnicode_DecodeUTF8(text.bytes, (Py_ssize_t)text.length, "surrogatepass");
    if (was_enabled)
        PyGC_Enable();
    return string;
}

#endif
