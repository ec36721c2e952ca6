/* Takes the items of a model's stream that carry on a delta. The shapes that say which ones do are
 * data from pyobserver/streams, so no rule of a wire format lives here. events/skim.py has their
 * grammar. */
#include "py_module.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *shape;
    PyObject *lists; /* a tuple of the lists that gather the pieces */
    PyObject *emit;  /* or None */
    int barred;      /* a character that no piece may begin with, or -1 */
} Skim;

static PyObject *extra_name;

/* Any other type counts as full, since asking it could run Python code. */
static bool is_empty(PyObject *value) {
    if (!value || value == Py_None || value == Py_False)
        return true;
    return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyList_CheckExact(value) ||
            PyDict_CheckExact(value)) &&
           !PyObject_IsTrue(value);
}

/* These return 1 if the value has the shape, 0 if not, and -1 with an exception. They leave a new
 * reference to the piece in `*piece`. */
static int match(PyObject *shape, PyObject *value, PyObject **piece);

/* `extra` holds the fields that pydantic keeps apart, and may be NULL. */
static int match_fields(PyObject *shape, PyObject *declared, PyObject *extra, PyObject **piece) {
    PyObject *name, *wanted;
    int matches = 1;
    for (Py_ssize_t at = 0; matches == 1 && PyDict_Next(shape, &at, &name, &wanted);) {
        PyObject *value = extra ? PyDict_GetItemWithError(extra, name) : NULL;
        if (!value && !(extra && PyErr_Occurred()))
            value = PyDict_GetItemWithError(declared, name);
        if (!value && PyErr_Occurred())
            return -1;
        matches = wanted == Py_None ? is_empty(value) : match(wanted, value, piece);
    }
    return matches;
}

static int match_model(PyObject *shape, PyObject *model, PyObject **piece) {
    PyObject *extra = PyObject_GenericGetAttr(model, extra_name);
    PyObject *declared = extra ? PyObject_GenericGetDict(model, NULL) : NULL;
    int matches = -1;
    if (declared) {
        bool has_extra = PyDict_Check(extra) && PyDict_GET_SIZE(extra);
        matches = match_fields(shape, declared, has_extra ? extra : NULL, piece);
    } else if (PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        matches = 0;
    }
    Py_XDECREF(declared);
    Py_XDECREF(extra);
    return matches;
}

static int match(PyObject *shape, PyObject *value, PyObject **piece) {
    if (!value || value == Py_None)
        return 0;
    if (shape == (PyObject *)&PyUnicode_Type) {
        if (!PyUnicode_CheckExact(value) || !PyUnicode_GET_LENGTH(value))
            return 0;
        Py_XSETREF(*piece, Py_NewRef(value));
        return 1;
    }
    /* A model's property may run Python code, which could drop the value from its holder. */
    Py_INCREF(value);
    int matches;
    if (PyDict_CheckExact(shape))
        matches = PyDict_CheckExact(value) ? match_fields(shape, value, NULL, piece)
                                           : match_model(shape, value, piece);
    else if (!Py_IS_TYPE(value, Py_TYPE(shape)))
        matches = 0;
    else if (PyList_CheckExact(shape))
        matches = PyList_GET_SIZE(shape) == 1 && PyList_GET_SIZE(value) == 1
                      ? match(PyList_GET_ITEM(shape, 0), PyList_GET_ITEM(value, 0), piece)
                      : 0;
    else
        matches = PyObject_RichCompareBool(shape, value, Py_EQ);
    Py_DECREF(value);
    return matches;
}

static int take(Skim *self, PyObject *piece) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->lists); i++)
        if (PyList_Append(PyTuple_GET_ITEM(self->lists, i), piece) < 0)
            return -1;
    if (self->emit == Py_None)
        return 1;
    PyObject *result = PyObject_CallOneArg(self->emit, piece);
    Py_XDECREF(result);
    return result ? 1 : -1;
}

static PyObject *skim_call(PyObject *object, PyObject *const *args, size_t count, PyObject *names) {
    if (PyVectorcall_NARGS(count) != 1 || names)
        return PyErr_Format(PyExc_TypeError, "a Skim takes one item");
    /* An observer may make the fold drop this Skim. */
    Skim *self = (Skim *)Py_NewRef(object);
    PyObject *piece = NULL;
    int status = match(self->shape, args[0], &piece);
    if (status == 1)
        status =
            piece && (int)PyUnicode_READ_CHAR(piece, 0) != self->barred ? take(self, piece) : 0;
    Py_XDECREF(piece);
    Py_DECREF(self);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *skim_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"", "", "", "barred", NULL};
    PyObject *shape, *lists, *emit = Py_None;
    int barred = -1;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!|O$C", names, &PyDict_Type, &shape,
                                     &PyTuple_Type, &lists, &emit, &barred))
        return NULL;
    Skim *self = (Skim *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->call = skim_call;
    self->shape = Py_NewRef(shape);
    self->lists = Py_NewRef(lists);
    self->emit = Py_NewRef(emit);
    self->barred = barred;
    return (PyObject *)self;
}

static int skim_traverse(Skim *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->shape);
    Py_VISIT(self->lists);
    Py_VISIT(self->emit);
    return 0;
}

/* A Skim never changes, so like a tuple it leaves the breaking of cycles to what holds it. */
static int let_go(PyObject *object) {
    Skim *self = (Skim *)object;
    Py_CLEAR(self->shape);
    Py_CLEAR(self->lists);
    Py_CLEAR(self->emit);
    return 0;
}

static void skim_dealloc(PyObject *self) {
    dealloc_by_clearing(self, let_go);
}

int add_skim(PyObject *module) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Skim, call), READONLY, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, skim_new},           {Py_tp_dealloc, skim_dealloc},
        {Py_tp_traverse, skim_traverse}, {Py_tp_call, PyVectorcall_Call},
        {Py_tp_members, members},        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Skim", sizeof(Skim), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                               slots};
    extra_name = PyUnicode_InternFromString("__pydantic_extra__");
    return extra_name && add_type(module, &spec) ? 0 : -1;
}
