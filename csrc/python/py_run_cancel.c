/* Finds an open run by its id, and cancels it. */
#include "py_span.h"

/* This hash table has the open runs of the process, chained through their own fields. So adding a
 * run allocates nothing, and does not keep the run alive. */
#define CHAINS 1024
static Run *chains[CHAINS];

static Run **chain_of(PyObject *id) {
    /* This uses the hash of `str` itself, since that of a subclass could run Python. */
    return &chains[(size_t)PyUnicode_Type.tp_hash(id) % CHAINS];
}

void list_run(Run *self) {
    self->link = chain_of(self->id);
    if ((self->next = *self->link))
        self->next->link = &self->next;
    *self->link = self;
}

void unlist_run(Run *self) {
    if (!self->link)
        return;
    if ((*self->link = self->next))
        self->next->link = self->link;
    self->link = NULL;
}

/* The child of a fork has copies of its parent's runs, which are not its own. */
static bool is_open_as(Run *run, PyObject *host, PyObject *id) {
    return run->host == host && run->span.is_open && run->span.generation == fork_generation &&
           Py_REFCNT(run) > 0 && is_run_id(run->id) && PyUnicode_Compare(run->id, id) == 0;
}

/* Returns a new reference to the host's newest open run with that id, or NULL. */
static Run *find_run(PyObject *host, PyObject *id) {
    Run *run = *chain_of(id);
    while (run && !is_open_as(run, host, id))
        run = run->next;
    return (Run *)Py_XNewRef((PyObject *)run);
}

Token *token_of_run(Run *self) {
    if (self->token)
        return self->token;
    Token *made = new_token(NULL);
    /* Allocating can start the collector, which can let another thread get here first. */
    if (self->token)
        Py_XDECREF(made);
    else
        self->token = made;
    return self->token;
}

static PyObject *token_of_parent(PyObject *host, PyObject *parent) {
    if (!PyUnicode_Check(parent))
        return PyObject_GetAttrString(parent, "cancel_token");
    Run *run = find_run(host, parent);
    PyObject *token = Py_XNewRef(run ? (PyObject *)token_of_run(run) : Py_None);
    Py_XDECREF(run);
    return token;
}

int inherit_token(Run *self, PyObject *host, PyObject *parent) {
    PyObject *token = token_of_parent(host, parent);
    if (!token)
        return -1;
    /* A mock of a run has a mock for its token, which is ignored. */
    bool is_token = PyObject_TypeCheck(token, token_type);
    if (is_token)
        Py_XSETREF(self->token, new_token((Token *)token));
    Py_DECREF(token);
    return is_token && !self->token ? -1 : 0;
}

static bool starts_with(PyObject *text, const char *prefix) {
    Py_ssize_t length = (Py_ssize_t)strlen(prefix), same = 0;
    while (same < Py_MIN(length, PyUnicode_GET_LENGTH(text)) &&
           PyUnicode_READ_CHAR(text, same) == (Py_UCS4)prefix[same])
        same++;
    return same == length;
}

bool tells_of_cancellation(PyObject *error) {
    return PyUnicode_Check(error) &&
           (starts_with(error, "Cancelled:") || starts_with(error, "ToolCancelled:"));
}

PyObject *describe_cancelled(PyObject *cause, PyObject *error) {
    PyObject *wording = PyTuple_GET_ITEM(cause, CAUSE_WORDING);
    /* An error that is not the cancellation itself is kept in the text, since it may be a fault in
     * the code that cleans up. */
    bool is_another =
        PyUnicode_Check(error) && PyUnicode_GET_LENGTH(error) && !tells_of_cancellation(error);
    if (is_another)
        return PyUnicode_FromFormat("Cancelled: the run was cancelled%U (%U)", wording, error);
    return PyUnicode_FromFormat("Cancelled: the run was cancelled%U", wording);
}

PyObject *dispatcher_claim_run(Dispatcher *host, PyObject *args) {
    PyObject *id, *cause;
    if (!PyArg_ParseTuple(args, "UO&", &id, as_cause, &cause))
        return NULL;
    Run *run = find_run((PyObject *)host, id);
    if (!run)
        Py_RETURN_NONE;
    Token *token = token_of_run(run);
    /* Nothing can run between these two, so a run that is claimed here does end as cancelled. */
    bool is_claimed = token && run->span.is_open && token_claim(token, cause);
    PyObject *result = token ? Py_NewRef(is_claimed ? (PyObject *)token : Py_None) : NULL;
    Py_DECREF(run);
    return result;
}

PyObject *dispatcher_open_run(Dispatcher *host, PyObject *id) {
    Run *run = PyUnicode_Check(id) ? find_run((PyObject *)host, id) : NULL;
    return run ? (PyObject *)run : Py_NewRef(Py_None);
}
