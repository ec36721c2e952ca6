/* The C base of CancellationToken. */
#include "py_token.h"

PyTypeObject *token_type;
static PyTypeObject *token_class; /* CancellationToken */

Token *new_token(Token *parent) {
    Token *self = (Token *)token_class->tp_alloc(token_class, 0);
    if (self)
        self->parent = (Token *)Py_XNewRef((PyObject *)parent);
    return self;
}

int as_cause(PyObject *value, PyObject **cause) {
    *cause = value;
    if (PyTuple_Check(value) && PyTuple_GET_SIZE(value) > CAUSE_WORDING &&
        PyUnicode_Check(PyTuple_GET_ITEM(value, CAUSE_WORDING)))
        return 1;
    PyErr_Format(PyExc_TypeError, "a token needs a Cause, not %s", Py_TYPE(value)->tp_name);
    return 0;
}

bool token_claim(Token *self, PyObject *cause) {
    if (cause_of(self))
        return false;
    self->cause = Py_NewRef(cause);
    return true;
}

static PyObject *token_claim_method(Token *self, PyObject *cause) {
    return as_cause(cause, &cause) ? PyBool_FromLong(token_claim(self, cause)) : NULL;
}

static PyObject *token_child(Token *self, PyObject *Py_UNUSED(unused)) {
    return (PyObject *)new_token(self);
}

static PyObject *get_cancelled(Token *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(cause_of(self) != NULL);
}

static PyObject *get_cause(Token *self, void *Py_UNUSED(closure)) {
    PyObject *cause = cause_of(self);
    return Py_NewRef(cause ? cause : Py_None);
}

static PyObject *get_callbacks(Token *self, void *Py_UNUSED(closure)) {
    return Py_XNewRef(lazy_dict(&self->callbacks));
}

static int token_traverse(Token *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->parent);
    Py_VISIT(self->cause);
    Py_VISIT(self->callbacks);
    return 0;
}

static int token_clear(PyObject *object) {
    Token *self = (Token *)object;
    Py_CLEAR(self->parent);
    Py_CLEAR(self->cause);
    Py_CLEAR(self->callbacks);
    return 0;
}

static void token_dealloc(PyObject *self) {
    dealloc_by_clearing(self, token_clear);
}

static PyObject *install_token(PyObject *Py_UNUSED(module), PyObject *type) {
    if (!PyType_Check(type) || !PyType_IsSubtype((PyTypeObject *)type, token_type))
        return PyErr_Format(PyExc_TypeError, "%R is no subclass of TokenCore", type);
    token_class = (PyTypeObject *)Py_NewRef(type);
    return Py_NewRef(type);
}

int add_token(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_child", METHOD(token_child), METH_NOARGS, NULL},
        {"_claim", METHOD(token_claim_method), METH_O, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"_parent", T_OBJECT, offsetof(Token, parent), READONLY, NULL},
        {0},
    };
    static PyGetSetDef getset[] = {
        {"cancelled", (getter)get_cancelled, NULL, NULL, NULL},
        {"_cause", (getter)get_cause, NULL, NULL, NULL},
        {"_callbacks", (getter)get_callbacks, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},   {Py_tp_dealloc, token_dealloc},
        {Py_tp_traverse, token_traverse}, {Py_tp_clear, token_clear},
        {Py_tp_methods, methods},         {Py_tp_members, members},
        {Py_tp_getset, getset},           {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.TokenCore", sizeof(Token), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    static PyMethodDef functions[] = {{"install_token", install_token, METH_O, NULL}, {0}};
    if (!(token_type = add_type(module, &spec)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
