/* Finds the open text that an event continues or ends. */
#include "py_open_texts.h"

static PyTypeObject *open_text_type;
static LIST_HEAD(, open_text) unended_texts;
/* The held characters of texts that were never ended, in the process of `generation`. */
static struct {
    size_t characters;
    uint64_t generation;
} lost;

static size_t *lost_characters(void) {
    if (lost.generation != fork_generation) {
        lost.generation = fork_generation;
        lost.characters = 0;
    }
    return &lost.characters;
}

static void mark_ended(OpenText *text) {
    if (text->is_unended)
        LIST_REMOVE(text, unended);
    text->is_unended = false;
}

static void count_as_lost(OpenText *text) {
    const struct flow *flow = &text->flow;
    if (text->is_unended && !text->has_failed && text->generation == fork_generation)
        *lost_characters() += flow->scan.place - Py_MIN(flow->passed, flow->scan.place);
    mark_ended(text);
}

static PyObject *take_lost_characters(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    while (!LIST_EMPTY(&unended_texts))
        count_as_lost(LIST_FIRST(&unended_texts));
    size_t count = *lost_characters();
    lost.characters = 0;
    return PyLong_FromSize_t(count);
}

/* Returns a borrowed list, or NULL. `run_id` is an exact str, so looking it up runs no Python. */
static PyObject *texts_of_run(struct open_texts *texts, PyObject *run_id) {
    /* The child of a fork drops the texts that it inherited, since its parent passes them on. */
    if (unlikely(texts->generation != fork_generation)) {
        texts->generation = fork_generation;
        Py_CLEAR(texts->by_run);
    }
    return texts->by_run ? PyDict_GetItemWithError(texts->by_run, run_id) : NULL;
}

static NOINLINE OpenText *add_text(struct open_texts *texts, PyObject *run_id, PyObject *list) {
    int was_enabled = PyGC_Disable();
    PyObject *fresh = NULL, *text = NULL;
    if (!list && lazy_dict(&texts->by_run) && (fresh = PyList_New(0)) &&
        PyDict_SetItem(texts->by_run, run_id, fresh) == 0)
        list = fresh;
    if (list && (text = open_text_type->tp_alloc(open_text_type, 0)) &&
        PyList_Append(list, text) < 0)
        Py_CLEAR(text);
    if (text) {
        OpenText *added = (OpenText *)text;
        LIST_INSERT_HEAD(&unended_texts, added, unended);
        added->is_unended = true;
        added->generation = fork_generation;
    }
    Py_XDECREF(fresh);
    if (was_enabled)
        PyGC_Enable();
    return (OpenText *)text;
}

static bool has_field(PyObject *partial, int field, PyObject *wanted) {
    return PyUnicode_Check(wanted) && !PyUnicode_Compare(PyTuple_GET_ITEM(partial, field), wanted);
}

OpenText *open_text_of(struct open_texts *texts, PyObject *context, PyObject *partial) {
    enum role role = shape_of(context)->role;
    int32_t turn = turn_number(context_slot(context, TURN_SLOT));
    PyObject *run_id = PyUnicode_FromObject(context_slot(context, RUN_ID_SLOT));
    if (!run_id)
        return NULL;
    PyObject *list = texts_of_run(texts, run_id);
    OpenText *text = NULL;
    for (Py_ssize_t i = list ? PyList_GET_SIZE(list) : 0; !text && i-- > 0;) {
        OpenText *one = (OpenText *)PyList_GET_ITEM(list, i);
        if (one->role == role && (partial ? has_field(one->partial, PARTIAL_SOURCE,
                                                      PyTuple_GET_ITEM(partial, PARTIAL_SOURCE))
                                          : one->turn == turn))
            text = (OpenText *)Py_NewRef(one);
    }
    if (text || (text = add_text(texts, run_id, list))) {
        text->role = role;
        text->turn = turn;
        Py_XSETREF(text->partial, Py_XNewRef(partial));
    }
    Py_DECREF(run_id);
    return text;
}

static bool ends(OpenText *text, PyObject *context, enum ending ending) {
    if (ending == ENDS_RUN)
        return true;
    if (ending == ENDS_CALL) /* The first field of a result is its call's id. */
        return text->partial &&
               has_field(text->partial, PARTIAL_CALL_ID, context_slot(context, FIRST_DATA_SLOT));
    return text->turn == turn_number(context_slot(context, TURN_SLOT)) &&
           (ending == ENDS_TURN || !text->partial);
}

/* Removes and returns `wanted`, or else the first text that the context ends. If memory runs out,
 * the text stays held. */
static OpenText *take(struct open_texts *texts, PyObject *context, enum ending ending,
                      OpenText *wanted) {
    PyObject *run_id = PyUnicode_FromObject(context_slot(context, RUN_ID_SLOT));
    PyObject *list = run_id ? texts_of_run(texts, run_id) : NULL;
    OpenText *text = NULL;
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        OpenText *one = (OpenText *)PyList_GET_ITEM(list, i);
        if (wanted ? one != wanted : !ends(one, context, ending))
            continue;
        text = (OpenText *)Py_NewRef(one);
        if ((PyList_GET_SIZE(list) == 1 ? PyDict_DelItem(texts->by_run, run_id)
                                        : PySequence_DelItem(list, i)) < 0)
            Py_CLEAR(text);
        else
            mark_ended(text);
        break;
    }
    PyErr_Clear();
    Py_XDECREF(run_id);
    return text;
}

OpenText *take_ended_text(struct open_texts *texts, PyObject *context, enum ending ending) {
    return take(texts, context, ending, NULL);
}

void forget_text(struct open_texts *texts, PyObject *context, OpenText *text) {
    Py_XDECREF(take(texts, context, ENDS_NOTHING, text));
}

static void open_text_dealloc(OpenText *self) {
    PyTypeObject *type = Py_TYPE(self);
    count_as_lost(self);
    flow_free(&self->flow);
    Py_XDECREF(self->partial);
    type->tp_free(self);
    Py_DECREF(type);
}

int add_open_texts(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, open_text_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"pyobserver._core.OpenText", sizeof(OpenText), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {
        {"take_lost_characters", take_lost_characters, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
    if (!(open_text_type = add_type(module, &spec)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
