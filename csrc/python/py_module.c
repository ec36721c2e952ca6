/* Adds the CPython types to the module that cffi makes. */
#include "py_module.h"

#ifdef Py_GIL_DISABLED
#error "pyobserver relies on the GIL: build it for a Python that is not free-threaded"
#endif

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (!type)
        return NULL;
    int status = PyModule_AddType(module, type);
    Py_DECREF(type);
    return status < 0 ? NULL : type;
}

int install_methods(PyObject *type, PyTypeObject *base, PyMethodDef *methods) {
    if (!PyType_Check(type) || !PyType_IsSubtype((PyTypeObject *)type, base)) {
        PyErr_Format(PyExc_TypeError, "expected a subclass of %s", base->tp_name);
        return -1;
    }
    for (; methods->ml_name; methods++) {
        PyObject *descriptor = PyDescr_NewMethod((PyTypeObject *)type, methods);
        int status = descriptor ? PyObject_SetAttrString(type, methods->ml_name, descriptor) : -1;
        Py_XDECREF(descriptor);
        if (status < 0)
            return -1;
    }
    return 0;
}

void dealloc_by_clearing(PyObject *self, inquiry clear) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

PyObject *take_exception(void) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return exception;
}

void restore_exception(PyObject *exception) {
    PyErr_Restore(Py_NewRef(Py_TYPE(exception)), exception, PyException_GetTraceback(exception));
}

void keep_exception(PyObject **to_raise) {
    if (!*to_raise || (!PyErr_ExceptionMatches(PyExc_Exception) &&
                       PyErr_GivenExceptionMatches(*to_raise, PyExc_Exception)))
        Py_XSETREF(*to_raise, take_exception());
    else
        PyErr_Clear();
}

PyObject *lazy_dict(PyObject **field) {
    if (!*field) {
        /* Allocating may run the collector, and so another thread. */
        PyObject *fresh = PyDict_New();
        if (*field)
            Py_XDECREF(fresh);
        else
            *field = fresh;
    }
    return *field;
}

PyObject *empty_text;

PyObject *encode_text(PyObject *string, struct text *text) {
    if (PyUnicode_IS_COMPACT_ASCII(string)) {
        *text = (struct text){PyUnicode_DATA(string), (size_t)PyUnicode_GET_LENGTH(string)};
        return Py_NewRef(string);
    }
    PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", "surrogatepass");
    if (bytes)
        *text = (struct text){PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
    return bytes;
}

/* core/build.py gives this name to the function that cffi generates. */
PyObject *init_cffi_module(void);

PyMODINIT_FUNC PyInit__core(void) {
    static int (*const parts[])(PyObject *) = {
        add_contexts,   add_envelope,  add_numbering, add_json,       add_dispatch,
        add_dispatcher, add_finaliser, add_id,        add_snapshot,   add_scope,
        add_span,       add_run,       add_turn,      add_call,       add_inbox,
        add_files,      add_publisher, add_source,    add_reader,     add_row_writer,
        add_row_parser, add_saver,     add_journal,   add_guard,      add_row_count,
        add_payload,    add_outbox,    add_steps,     add_held,       add_lock,
        add_tape,       add_sorter,    add_matcher,   add_open_texts, add_redaction,
        add_skim,
    };
    PyObject *module = (empty_text = PyUnicode_New(0, 0)) ? init_cffi_module() : NULL;
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0)
            Py_CLEAR(module);
    return module;
}
