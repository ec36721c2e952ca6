/* Takes the items of a model's stream that carry on a delta. The shapes that say which ones do are
 * data from pyobserver/streams, so no rule of a wire format lives here. events/skim.py has their
 * grammar. */
#include "py_module.h"

#define MAX_INNER_RULES 64

/* A shape, or a value in one, laid out so that matching it needs no dict lookup. */
struct rule {
    enum { EMPTY, PIECE, EQUAL, FIELDS, ONE_ELEMENT } kind;
    int inner_count;
    Py_hash_t name_hash;
    PyObject *name;     /* of the field that it is for, or NULL */
    PyObject *constant; /* for EQUAL */
    struct rule *inner; /* one for each field, or one for the element */
    uint64_t needed;    /* a bit for each inner rule that is not EMPTY */
    uint64_t hash_bits; /* the `hash_bit` of each inner rule's name, which rules most others out */
};

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    struct rule shape;
    PyObject *lists; /* a tuple of the lists that gather the pieces */
    PyObject *emit;  /* or None */
    int barred;      /* a character that no piece may begin with, or -1 */
} Skim;

static PyObject *extra_name;

static uint64_t hash_bit(Py_hash_t hash) {
    return (uint64_t)1 << (hash & 63);
}

static int refuse_shape(void) {
    PyErr_SetString(PyExc_ValueError, "that is no shape: see pyobserver.events.skim");
    return -1;
}

/* `rule` must be zeroed. Whether or not this fails, `free_rule` frees what it holds. */
static int make_rule(struct rule *rule, PyObject *shape) {
    if (shape == Py_None || shape == (PyObject *)&PyUnicode_Type) {
        rule->kind = shape == Py_None ? EMPTY : PIECE;
        return 0;
    }
    if (PyUnicode_CheckExact(shape) || PyLong_CheckExact(shape)) {
        rule->kind = EQUAL;
        rule->constant = Py_NewRef(shape);
        return 0;
    }
    bool is_list = PyList_CheckExact(shape) && PyList_GET_SIZE(shape) == 1;
    if (!is_list && !(PyDict_CheckExact(shape) && PyDict_GET_SIZE(shape) <= MAX_INNER_RULES))
        return refuse_shape();
    rule->kind = is_list ? ONE_ELEMENT : FIELDS;
    rule->inner = PyMem_Calloc(is_list ? 1 : (size_t)PyDict_GET_SIZE(shape), sizeof *rule);
    if (!rule->inner) {
        PyErr_NoMemory();
        return -1;
    }
    if (is_list)
        return make_rule(&rule->inner[rule->inner_count++], PyList_GET_ITEM(shape, 0));
    PyObject *name, *wanted;
    for (Py_ssize_t at = 0; PyDict_Next(shape, &at, &name, &wanted);) {
        if (!PyUnicode_CheckExact(name))
            return refuse_shape();
        rule->needed |= (uint64_t)(wanted != Py_None) << rule->inner_count;
        struct rule *field = &rule->inner[rule->inner_count++];
        field->name = Py_NewRef(name);
        field->name_hash = PyObject_Hash(name);
        rule->hash_bits |= hash_bit(field->name_hash);
        if (make_rule(field, wanted) < 0)
            return -1;
    }
    return 0;
}

static void free_rule(struct rule *rule) {
    for (int i = 0; i < rule->inner_count; i++)
        free_rule(&rule->inner[i]);
    PyMem_Free(rule->inner);
    Py_XDECREF(rule->name);
    Py_XDECREF(rule->constant);
}

/* A pydantic model keeps the fields that its class does not declare apart, in a slot. */
struct model {
    PyObject *declared;
    PyObject *extra; /* NULL if it has none */
};

/* Returns whether the value is a model, and then gives new references to its dicts. Only a real
 * slot is read, since a property or `__getattr__` would run Python code. */
static bool open_model(PyObject *value, struct model *model) {
    PyObject *slot = _PyType_Lookup(Py_TYPE(value), extra_name);
    if (!slot || !Py_IS_TYPE(slot, &PyMemberDescr_Type))
        return false;
    model->extra = PyMemberDescr_Type.tp_descr_get(slot, value, NULL);
    model->declared = model->extra ? PyObject_GenericGetDict(value, NULL) : NULL;
    if (!model->declared || !PyDict_Check(model->extra) || !PyDict_GET_SIZE(model->extra))
        Py_CLEAR(model->extra);
    if (!model->declared)
        PyErr_Clear();
    return model->declared != NULL;
}

/* Any other type counts as full, since asking it could run Python code. */
static bool is_empty(PyObject *value) {
    if (value == Py_None || value == Py_False)
        return true;
    return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyList_CheckExact(value) ||
            PyDict_CheckExact(value)) &&
           !PyObject_IsTrue(value);
}

/* These run no Python code and raise nothing. They leave a new reference to the piece in `*piece`.
 */
static bool match(const struct rule *rule, PyObject *value, PyObject **piece);

/* Returns the place of the inner rule for a field, or -1. The name must be an exact str. */
static int find_field(const struct rule *rule, PyObject *name) {
    Py_hash_t known = ((PyASCIIObject *)name)->hash;
    Py_hash_t hash = known != -1 ? known : PyObject_Hash(name);
    if (rule->hash_bits & hash_bit(hash))
        for (int i = 0; i < rule->inner_count; i++)
            if (rule->inner[i].name_hash == hash &&
                PyObject_RichCompareBool(rule->inner[i].name, name, Py_EQ) == 1)
                return i;
    return -1;
}

/* It walks the item's fields, since most of a shape's are absent. `*seen` has a bit for each inner
 * rule whose field has been found, and the first field of a name counts. */
static bool match_fields(const struct rule *rule, PyObject *dict, uint64_t *seen,
                         PyObject **piece) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value);) {
        if (!PyUnicode_CheckExact(name))
            return false;
        int place = find_field(rule, name);
        if (place < 0 || *seen >> place & 1)
            continue;
        *seen |= (uint64_t)1 << place;
        const struct rule *field = &rule->inner[place];
        if (field->kind == EMPTY ? !is_empty(value) : !match(field, value, piece))
            return false;
    }
    return true;
}

static bool match_object(const struct rule *rule, PyObject *value, PyObject **piece) {
    struct model model = {0};
    if (PyDict_CheckExact(value))
        model.declared = Py_NewRef(value);
    else if (!open_model(value, &model))
        return false;
    uint64_t seen = 0;
    bool matches = (!model.extra || match_fields(rule, model.extra, &seen, piece)) &&
                   match_fields(rule, model.declared, &seen, piece);
    Py_XDECREF(model.extra);
    Py_DECREF(model.declared);
    return matches && !(rule->needed & ~seen);
}

static bool match(const struct rule *rule, PyObject *value, PyObject **piece) {
    switch (rule->kind) {
    case EMPTY:
        return is_empty(value);
    case PIECE:
        if (!PyUnicode_CheckExact(value) || !PyUnicode_GET_LENGTH(value))
            return false;
        Py_XSETREF(*piece, Py_NewRef(value));
        return true;
    case EQUAL:
        return Py_IS_TYPE(value, Py_TYPE(rule->constant)) &&
               PyObject_RichCompareBool(rule->constant, value, Py_EQ) == 1;
    case ONE_ELEMENT:
        return PyList_CheckExact(value) && PyList_GET_SIZE(value) == 1 &&
               match(rule->inner, PyList_GET_ITEM(value, 0), piece);
    default:
        /* Opening a model may start the collector, which could drop the value from its holder. */
        Py_INCREF(value);
        bool matches = match_object(rule, value, piece);
        Py_DECREF(value);
        return matches;
    }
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

/* Returns 1 if the item was taken, 0 if not, and -1 if emitting its piece raised. */
static int skim(Skim *self, PyObject *item) {
    /* An observer may make the fold drop this Skim. */
    Py_INCREF(self);
    PyObject *piece = NULL;
    bool fits = match(&self->shape, item, &piece) && piece &&
                (int)PyUnicode_READ_CHAR(piece, 0) != self->barred;
    int status = fits ? take(self, piece) : 0;
    Py_XDECREF(piece);
    Py_DECREF(self);
    return status;
}

static PyObject *skim_call(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    if (PyVectorcall_NARGS(count) != 1 || names)
        return PyErr_Format(PyExc_TypeError, "a Skim takes one item");
    int status = skim((Skim *)self, args[0]);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *skim_or_else(Skim *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "or_else() takes a function and an item");
    int status = skim(self, args[1]);
    return status < 0 ? NULL : status ? Py_NewRef(Py_None) : PyObject_CallOneArg(args[0], args[1]);
}

static PyObject *fields_or_else(PyObject *Py_UNUSED(module), PyObject *const *args,
                                Py_ssize_t count) {
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "fields_or_else() takes a function and a value");
    struct model model;
    if (PyDict_Check(args[1]))
        return Py_NewRef(args[1]);
    if (args[1] == Py_None)
        return PyDict_New();
    if (!open_model(args[1], &model))
        return PyObject_CallOneArg(args[0], args[1]);
    if (!model.extra)
        return model.declared;
    PyObject *both = PyDict_Copy(model.declared);
    if (both && PyDict_Update(both, model.extra) < 0)
        Py_CLEAR(both);
    Py_DECREF(model.declared);
    Py_DECREF(model.extra);
    return both;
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
    self->lists = Py_NewRef(lists);
    self->emit = Py_NewRef(emit);
    self->barred = barred;
    if (make_rule(&self->shape, shape) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int skim_traverse(Skim *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->lists);
    Py_VISIT(self->emit);
    return 0;
}

/* A Skim never changes, so like a tuple it leaves the breaking of cycles to what holds it. */
static int let_go(PyObject *object) {
    Skim *self = (Skim *)object;
    free_rule(&self->shape);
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
    static PyMethodDef methods[] = {{"or_else", METHOD(skim_or_else), METH_FASTCALL, NULL}, {0}};
    static PyMethodDef functions[] = {
        {"fields_or_else", METHOD(fields_or_else), METH_FASTCALL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, skim_new},
        {Py_tp_dealloc, skim_dealloc},
        {Py_tp_traverse, skim_traverse},
        {Py_tp_call, PyVectorcall_Call},
        {Py_tp_members, members},
        {Py_tp_methods, methods},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Skim", sizeof(Skim), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                               slots};
    extra_name = PyUnicode_InternFromString("__pydantic_extra__");
    return extra_name && add_type(module, &spec) ? PyModule_AddFunctions(module, functions) : -1;
}
