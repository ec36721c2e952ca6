/* Tracks which run the code in this task or thread is inside of. */
#include "py_finaliser.h"
#include "py_span.h"

/* This context variable holds the scope of the innermost `with host.run()`. A scope is a list with
 * the items below. OUTER is the enclosing scope, and EARLIER is an outer `with` of the same run.
 * Leaving a scope clears its TOKEN and EARLIER. If the variable cannot be reset, RUN is cleared
 * too. */
static PyObject *current_scope;
enum { RUN, OUTER, TOKEN, EARLIER, SCOPE_SIZE };

static inline bool is_scope(PyObject *scope) {
    return scope && PyList_CheckExact(scope) && PyList_GET_SIZE(scope) == SCOPE_SIZE;
}

static inline Run *run_of(PyObject *scope) {
    PyObject *run = PyList_GET_ITEM(scope, RUN);
    return PyObject_TypeCheck(run, run_type) ? (Run *)run : NULL;
}

/* Returns a reference that is borrowed from the context, or NULL. */
static inline PyObject *innermost_scope(void) {
    PyObject *scope = NULL;
    PyContextVar_Get(current_scope, NULL, &scope);
    Py_XDECREF(scope);
    return scope;
}

static PyObject *innermost_open_scope(void) {
    for (PyObject *scope = innermost_scope(); is_scope(scope);
         scope = PyList_GET_ITEM(scope, OUTER))
        if (run_of(scope) && run_of(scope)->span.is_open)
            return scope;
    return Py_None;
}

PyObject *implied_run(Dispatcher *self) {
    for (PyObject *scope = self->has_scopes ? innermost_scope() : NULL; is_scope(scope);
         scope = PyList_GET_ITEM(scope, OUTER))
        if (run_of(scope) && run_of(scope)->host == (PyObject *)self &&
            is_run_id(run_of(scope)->id))
            return run_of(scope)->id;
    return self->only_run;
}

int scope_enter(Run *run) {
    PyObject *scope = PyList_New(SCOPE_SIZE);
    if (!scope)
        return -1;
    PyList_SET_ITEM(scope, RUN, Py_NewRef(run));
    /* Ended runs are left out, or a task that starts its successor would build an endless chain. */
    PyList_SET_ITEM(scope, OUTER, Py_NewRef(innermost_open_scope()));
    PyList_SET_ITEM(scope, TOKEN, Py_NewRef(Py_None));
    PyList_SET_ITEM(scope, EARLIER, run->scope ? run->scope : Py_NewRef(Py_None));
    run->scope = Py_NewRef(scope);
    if (run->host && PyObject_TypeCheck(run->host, dispatcher_type))
        ((Dispatcher *)run->host)->has_scopes = true;
    /* The collector may be in the middle of changing this context. */
    PyObject *token =
        is_in_collector() ? Py_NewRef(Py_None) : PyContextVar_Set(current_scope, scope);
    int status = token ? PyList_SetItem(scope, TOKEN, token) : -1;
    Py_DECREF(scope);
    return status;
}

/* Any task may call this, and runs may be left in any order. */
void scope_leave(Run *run) {
    PyObject *scope = run->scope;
    if (!is_scope(scope))
        return;
    PyObject *earlier = PyList_GET_ITEM(scope, EARLIER);
    run->scope = earlier == Py_None ? NULL : Py_NewRef(earlier);
    if (is_in_collector() || innermost_scope() != scope ||
        PyContextVar_Reset(current_scope, PyList_GET_ITEM(scope, TOKEN)) < 0) {
        /* We cannot reset the context that entered the scope, so the scope's run is cleared. */
        PyErr_Clear();
        PyList_SetItem(scope, RUN, Py_NewRef(Py_None));
    }
    PyList_SetItem(scope, TOKEN, Py_NewRef(Py_None));
    PyList_SetItem(scope, EARLIER, Py_NewRef(Py_None));
    Py_DECREF(scope);
}

static PyObject *current_run(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *scope = innermost_open_scope();
    return Py_NewRef(scope == Py_None ? scope : PyList_GET_ITEM(scope, RUN));
}

int add_scope(PyObject *module) {
    static PyMethodDef functions[] = {{"current_run", current_run, METH_NOARGS, NULL}, {0}};
    current_scope = PyContextVar_New("pyobserver.scope", NULL);
    return current_scope ? PyModule_AddFunctions(module, functions) : -1;
}
