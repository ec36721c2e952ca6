/* Builds the context types, and their instances. */
#include "py_context.h"

struct shape shapes[MAX_KINDS];
int shape_count;
struct shape *delta_shapes[2];

/* This many freed deltas are kept for reuse, which is enough for one batch of a reader. */
#define SPARE_DELTAS 8192
static Context *spare_deltas[SPARE_DELTAS];
static int spare_delta_count;
static PyObject *no_tokens; /* the empty tuple */

int check_context(PyObject *object) {
    if (is_context(object))
        return 0;
    PyErr_Format(PyExc_TypeError, "expected a context, such as TextDeltaContext, not %s",
                 Py_TYPE(object)->tp_name);
    return -1;
}

static int check_str(const char *field, PyObject *value) {
    if (PyUnicode_Check(value))
        return 0;
    PyErr_Format(PyExc_TypeError, "%s must be a str, not %s", field, Py_TYPE(value)->tp_name);
    return -1;
}

int check_delta(PyObject *delta) {
    return check_str("delta", delta);
}

int check_run_id(PyObject *run_id) {
    if (check_str("run_id", run_id) < 0)
        return -1;
    if (PyUnicode_GET_LENGTH(run_id) <= MAX_RUN_ID_CHARS)
        return 0;
    PyErr_Format(PyExc_ValueError, "run_id must have at most %d characters, not %zd",
                 MAX_RUN_ID_CHARS, PyUnicode_GET_LENGTH(run_id));
    return -1;
}

PyObject *checked_turn(PyObject *turn) {
    if (turn == Py_None)
        return Py_NewRef(turn);
    if (!PyIndex_Check(turn) || PyBool_Check(turn))
        return PyErr_Format(PyExc_TypeError, "turn must be an int, such as turn.index, not %s",
                            Py_TYPE(turn)->tp_name);
    PyObject *number = PyNumber_Index(turn);
    if (!number)
        return NULL;
    int overflow;
    long value = PyLong_AsLongAndOverflow(number, &overflow);
    if (value >= 0 && value <= INT32_MAX)
        return number;
    Py_DECREF(number);
    return PyErr_Format(PyExc_ValueError, "turn must be from 0 to %d, not %R", INT32_MAX, turn);
}

static bool is_delta(const struct shape *shape) {
    return shape->role <= THINKING_DELTA;
}

/* A freed delta keeps its empty token slots, so reusing it for a plain delta need not set them. */
static NOINLINE Context *allocate_delta(void) {
    Context *self = PyObject_Malloc(sizeof(Context) + DELTA_SLOT_COUNT * sizeof(PyObject *));
    for (int slot = TOKEN_IDS_SLOT; self && slot < DELTA_SLOT_COUNT; slot++)
        self->slots[slot] = Py_NewRef(no_tokens);
    return self;
}

PyObject *new_delta(enum role role, PyObject *run_id, PyObject *turn, PyObject *delta) {
    Context *self = spare_delta_count ? spare_deltas[--spare_delta_count] : allocate_delta();
    if (unlikely(!self)) {
        Py_DECREF(run_id);
        Py_DECREF(turn);
        Py_DECREF(delta);
        return PyErr_NoMemory();
    }
    self->slots[RUN_ID_SLOT] = run_id;
    self->slots[TURN_SLOT] = turn;
    self->slots[DELTA_SLOT] = delta;
    return PyObject_Init((PyObject *)self, delta_shapes[role]->type);
}

/* Steals all three arguments, any of which may be NULL. */
static PyObject *set_token_slots(PyObject *delta, PyObject *ids, PyObject *logprobs) {
    if (unlikely(!delta || !ids || !logprobs)) {
        Py_XDECREF(delta);
        Py_XDECREF(ids);
        Py_XDECREF(logprobs);
        return NULL;
    }
    Py_SETREF(((Context *)delta)->slots[TOKEN_IDS_SLOT], ids);
    Py_SETREF(((Context *)delta)->slots[LOGPROBS_SLOT], logprobs);
    return delta;
}

PyObject *delta_with_tokens(PyObject *fresh, struct tokens tokens) {
    return fresh ? set_token_slots(fresh, token_ids_tuple(tokens), logprobs_tuple(tokens)) : NULL;
}

static void delta_dealloc(Context *self) {
    PyTypeObject *type = Py_TYPE(self);
    for (int slot = 0; slot <= DELTA_SLOT; slot++)
        Py_DECREF(self->slots[slot]);
    if (unlikely(self->slots[TOKEN_IDS_SLOT] != self->slots[LOGPROBS_SLOT]))
        set_token_slots((PyObject *)self, Py_NewRef(no_tokens), Py_NewRef(no_tokens));
    if (spare_delta_count < SPARE_DELTAS) {
        spare_deltas[spare_delta_count++] = self;
    } else {
        Py_DECREF(self->slots[TOKEN_IDS_SLOT]);
        Py_DECREF(self->slots[LOGPROBS_SLOT]);
        PyObject_Free(self);
    }
    Py_DECREF(type);
}

static PyObject *unless_empty(PyObject *given) {
    Py_ssize_t length = PyObject_Length(given);
    if (length < 0 && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear(); /* Reading the value later raises a clearer error. */
    return length ? given : NULL;
}

int read_token_slots(PyObject *const *slots, struct numbers *tokens, bool *has_ids) {
    PyObject *ids = unless_empty(slots[TOKEN_IDS_SLOT]);
    PyObject *logprobs = PyErr_Occurred() ? NULL : unless_empty(slots[LOGPROBS_SLOT]);
    *has_ids = ids != NULL;
    return PyErr_Occurred() ? -1 : read_tokens(ids, logprobs, tokens);
}

/* Replaces what the constructor was given with tuples of ints and of float32 values. */
static int check_token_slots(PyObject **values) {
    if (values[TOKEN_IDS_SLOT] == no_tokens && values[LOGPROBS_SLOT] == no_tokens)
        return 0;
    struct numbers read = {0};
    struct tokens tokens;
    int status = read_token_slots(values, &read, &tokens.has_ids);
    if (status == 0) {
        tokens.words = read.words;
        tokens.count = (size_t)read.count;
        Py_SETREF(values[TOKEN_IDS_SLOT], token_ids_tuple(tokens));
        Py_SETREF(values[LOGPROBS_SLOT], values[TOKEN_IDS_SLOT] ? logprobs_tuple(tokens) : NULL);
        status = values[LOGPROBS_SLOT] ? 0 : -1;
    }
    PyMem_Free(read.words);
    return status;
}

static void release(PyObject **values, int count) {
    for (int slot = 0; slot < count; slot++)
        Py_XDECREF(values[slot]);
}

/* Steals the values. */
static PyObject *new_context(const struct shape *shape, PyObject **values) {
    if (is_delta(shape)) {
        PyObject *delta =
            new_delta(shape->role, values[RUN_ID_SLOT], values[TURN_SLOT], values[DELTA_SLOT]);
        return shape->role == TEXT_DELTA
                   ? set_token_slots(delta, values[TOKEN_IDS_SLOT], values[LOGPROBS_SLOT])
                   : delta;
    }
    Context *self = PyObject_GC_New(Context, shape->type);
    if (!self) {
        release(values, shape->slot_count);
        return NULL;
    }
    memcpy(self->slots, values, (size_t)shape->slot_count * sizeof *values);
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

/* A context needs no tp_clear. Like a tuple, it can be in a cycle only through something
 * mutable. */
static int context_traverse(Context *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    for (int slot = 0; slot < shape_of((PyObject *)self)->slot_count; slot++)
        Py_VISIT(self->slots[slot]);
    return 0;
}

static void context_dealloc(Context *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_TRASHCAN_BEGIN(self, context_dealloc);
    release(self->slots, shape_of((PyObject *)self)->slot_count);
    PyObject_GC_Del(self);
    Py_DECREF(type);
    Py_TRASHCAN_END;
}

PyObject *context_with_run(PyObject *context, PyObject *run_id) {
    const struct shape *shape = shape_of(context);
    PyObject *values[MAX_FIELDS + 1] = {Py_NewRef(run_id)};
    for (int slot = TURN_SLOT; slot < shape->slot_count; slot++)
        values[slot] = Py_NewRef(context_slot(context, slot));
    return new_context(shape, values);
}

PyObject *context_data(PyObject *context) {
    const struct shape *shape = shape_of(context);
    PyObject *data = PyDict_New();
    for (int i = 0; data && i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        if (field->slot >= FIRST_DATA_SLOT &&
            PyDict_SetItem(data, field->name, context_slot(context, field->slot)) < 0)
            Py_CLEAR(data);
    }
    return data;
}

static int find_field(const struct shape *shape, PyObject *name) {
    for (int i = 0; i < shape->field_count; i++)
        if (shape->fields[i].name == name)
            return i;
    for (int i = 0; i < shape->field_count; i++)
        if (PyUnicode_Compare(shape->fields[i].name, name) == 0)
            return i;
    return -1;
}

static const char *short_name(const struct shape *shape) {
    return strrchr(shape->type->tp_name, '.') + 1;
}

static PyObject *field_value(const struct shape *shape, const struct field *field,
                             PyObject *given) {
    if (!given) {
        if (field->fallback)
            return Py_NewRef(field->fallback);
        if (field->factory)
            return PyObject_CallNoArgs(field->factory);
        return PyErr_Format(PyExc_TypeError, "%s() is missing the argument %R", short_name(shape),
                            field->name);
    }
    if (field->slot == TURN_SLOT)
        return checked_turn(given);
    if (field->is_tuple)
        return is_delta(shape) ? Py_NewRef(given) : PySequence_Tuple(given);
    if (field->slot == RUN_ID_SLOT)
        return check_run_id(given) < 0 ? NULL : Py_NewRef(given);
    /* C code reads a delta and an unknown event's kind as strings, so they are checked here. */
    if (is_delta(shape) && check_delta(given) < 0)
        return NULL;
    if (shape->role == UNKNOWN_KIND && field->slot == KIND_SLOT && check_str("kind", given) < 0)
        return NULL;
    return Py_NewRef(given);
}

PyObject *build_context(const struct shape *shape, PyObject *run_id, PyObject *turn,
                        PyObject *const *data, int count) {
    PyObject *values[MAX_FIELDS + 1] = {Py_NewRef(run_id), Py_NewRef(turn)};
    int given = FIRST_DATA_SLOT + count;
    for (int slot = FIRST_DATA_SLOT; slot < given; slot++)
        values[slot] = Py_NewRef(data[slot - FIRST_DATA_SLOT]);
    for (int i = 0; given < shape->slot_count && i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        if (field->slot >= given && !(values[field->slot] = field_value(shape, field, NULL))) {
            release(values, shape->slot_count);
            return NULL;
        }
    }
    return new_context(shape, values);
}

const struct shape *shape_named(const char *kind) {
    for (int i = 0; i < shape_count; i++)
        if (PyUnicode_CompareWithASCIIString(shapes[i].kind, kind) == 0)
            return &shapes[i];
    PyErr_Format(PyExc_LookupError, "there is no kind %s", kind);
    return NULL;
}

static PyObject *context_vectorcall(PyObject *type, PyObject *const *args, size_t nargsf,
                                    PyObject *keywords) {
    const struct shape *shape = (struct shape *)((PyTypeObject *)type)->tp_getset;
    Py_ssize_t count = PyVectorcall_NARGS(nargsf);
    if (count > shape->positional_count)
        return PyErr_Format(PyExc_TypeError,
                            "%s() takes %d positional arguments, not %zd: give the rest by keyword",
                            short_name(shape), shape->positional_count, count);
    PyObject *given[MAX_FIELDS] = {0};
    for (Py_ssize_t i = 0; i < count; i++)
        given[i] = args[i];
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i);
        int field = find_field(shape, name);
        if (field < 0 || given[field])
            return PyErr_Format(PyExc_TypeError,
                                field < 0 ? "%s() got an unexpected keyword argument %R"
                                          : "%s() got multiple values for argument %R",
                                short_name(shape), name);
        given[field] = args[count + i];
    }
    PyObject *values[MAX_FIELDS + 1] = {0};
    for (int i = 0; i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        if (!(values[field->slot] = field_value(shape, field, given[i]))) {
            release(values, shape->slot_count);
            return NULL;
        }
    }
    if (shape->role == TEXT_DELTA && check_token_slots(values) < 0) {
        release(values, shape->slot_count);
        return NULL;
    }
    if (!values[TURN_SLOT])
        values[TURN_SLOT] = Py_NewRef(Py_None);
    return new_context(shape, values);
}

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    return PyVectorcall_Call((PyObject *)type, args, keywords);
}

static enum role role_of(PyObject *kind) {
    static const char *const kinds[] = {"text.delta", "thinking.delta", "run.start", "run.end", ""};
    enum role role = TEXT_DELTA;
    while (role < OTHER_KIND && PyUnicode_CompareWithASCIIString(kind, kinds[role]) != 0)
        role++;
    return role;
}

static int read_field(struct shape *shape, PyObject *description, PyMemberDef *member) {
    struct field *field = &shape->fields[shape->field_count++];
    PyObject *fallback, *factory;
    int is_tuple;
    if (!PyArg_ParseTuple(description, "UO!Op", &field->name, &PyTuple_Type, &fallback, &factory,
                          &is_tuple))
        return -1;
    Py_INCREF(field->name);
    PyUnicode_InternInPlace(&field->name);
    field->fallback = PyTuple_GET_SIZE(fallback) ? Py_NewRef(PyTuple_GET_ITEM(fallback, 0)) : NULL;
    field->factory = factory == Py_None ? NULL : Py_NewRef(factory);
    field->is_tuple = is_tuple;
    const char *name = PyUnicode_AsUTF8(field->name);
    if (!name)
        return -1;
    field->slot = strcmp(name, "run_id") == 0 ? RUN_ID_SLOT
                  : strcmp(name, "turn") == 0 ? TURN_SLOT
                                              : shape->slot_count++;
    Py_ssize_t offset = (Py_ssize_t)(sizeof(Context) + (size_t)field->slot * sizeof(PyObject *));
    *member = (PyMemberDef){name, T_OBJECT_EX, offset, READONLY, NULL};
    return 0;
}

/* A shape lives as long as the process, and so does everything that it refers to. */
static PyObject *context_type(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *name, *base, *kind, *callback, *fields;
    int positional_count;
    if (!PyArg_ParseTuple(args, "UO!UUO!i", &name, &PyType_Type, &base, &kind, &callback,
                          &PyTuple_Type, &fields, &positional_count))
        return NULL;
    if (shape_count == MAX_KINDS || PyTuple_GET_SIZE(fields) > MAX_FIELDS)
        return PyErr_Format(PyExc_ValueError, "too many kinds or fields for py_context.h");
    struct shape *shape = &shapes[shape_count];
    *shape = (struct shape){.kind = Py_NewRef(kind),
                            .callback = Py_NewRef(callback),
                            .role = role_of(kind),
                            .index = shape_count,
                            .slot_count = FIRST_DATA_SLOT,
                            .positional_count = positional_count};
    PyMemberDef members[MAX_FIELDS + 1] = {{0}};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fields); i++)
        if (read_field(shape, PyTuple_GET_ITEM(fields, i), &members[i]) < 0)
            return NULL;

    /* A delta holds only strings and numbers, so the collector need not know of it. */
    bool collected = !is_delta(shape);
    PyType_Slot slots[] = {
        {Py_tp_new, context_new},
        {Py_tp_dealloc, collected ? (void *)context_dealloc : (void *)delta_dealloc},
        {Py_tp_free, collected ? PyObject_GC_Del : PyObject_Free},
        {Py_tp_traverse, context_traverse},
        {Py_tp_members, members},
        {Py_tp_getset, &shape->no_getset},
        {0, NULL},
    };
    PyType_Spec spec = {
        .name = PyUnicode_AsUTF8(Py_NewRef(name)),
        .basicsize = (int)(sizeof(Context) + (size_t)shape->slot_count * sizeof(PyObject *)),
        .flags = Py_TPFLAGS_DEFAULT | (collected ? Py_TPFLAGS_HAVE_GC : 0),
        .slots = slots,
    };
    if (!spec.name || !(shape->type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base)))
        return NULL;
    shape->type->tp_vectorcall = context_vectorcall;
    if (is_delta(shape))
        delta_shapes[shape->role] = shape;
    shape_count++;
    return Py_NewRef(shape->type);
}

static PyObject *data_of(PyObject *Py_UNUSED(module), PyObject *context) {
    return check_context(context) < 0 ? NULL : context_data(context);
}

int add_contexts(PyObject *module) {
    static PyMethodDef functions[] = {
        {"context_type", context_type, METH_VARARGS, NULL},
        {"data_of", data_of, METH_O, NULL},
        {0},
    };
    if (!(no_tokens = PyTuple_New(0)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
