/* Methods of handles, which users may inspect, override and patch like those of a Python class. */
#ifndef PYOBSERVER_PY_METHOD_H
#define PYOBSERVER_PY_METHOD_H

#include "py_module.h"

/* Lets C skip the lookup of a method of one of our classes, unless somebody has replaced it. */
struct shortcut {
    PyTypeObject **class;
    PyObject **name;
    unsigned int version; /* the class's version tag when the method was last found to be ours */
};

bool check_shortcut(struct shortcut *shortcut);

/* This is false for a subclass, whose instances may have attributes of their own. */
static inline bool can_take(struct shortcut *shortcut, PyObject *object) {
    if (unlikely(!object || !Py_IS_TYPE(object, *shortcut->class)))
        return false;
    return likely(shortcut->version && shortcut->version == Py_TYPE(object)->tp_version_tag) ||
           check_shortcut(shortcut);
}

/* The two ways to bind a method. The second is defined in py_exit.c. */
PyObject *bind_method(PyObject *method, PyObject *object, PyObject *type);
PyObject *bind_exit(PyObject *method, PyObject *object, PyObject *type);

int add_method(PyObject *module);

#endif
