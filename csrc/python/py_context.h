/* Contexts: the frozen objects that callbacks get. Python describes each kind; C lays it out. */
#ifndef PYOBSERVER_PY_CONTEXT_H
#define PYOBSERVER_PY_CONTEXT_H

#include "py_tokens.h"

#define MAX_KINDS 40
#define MAX_FIELDS 16
#define MAX_RUN_ID_CHARS 1000

/* Every context has a run id and a turn. The turn is None if the kind has no such field. */
enum { RUN_ID_SLOT, TURN_SLOT, FIRST_DATA_SLOT };
enum { DELTA_SLOT = FIRST_DATA_SLOT, KIND_SLOT = FIRST_DATA_SLOT /* of Unknown */ };
/* Both kinds of delta have these slots. In a thinking delta they are empty and hidden. */
enum { TOKEN_IDS_SLOT = DELTA_SLOT + 1, LOGPROBS_SLOT, DELTA_SLOT_COUNT };

typedef struct {
    PyObject_HEAD
    PyObject *slots[];
} Context;

/* The kinds that C treats specially. The two deltas have the numbers of their record forms. */
enum role { TEXT_DELTA, THINKING_DELTA, RUN_START, RUN_END, UNKNOWN_KIND, OTHER_KIND };
_Static_assert((int)TEXT_DELTA == RECORD_TEXT && (int)THINKING_DELTA == RECORD_THINKING, "");

struct field {
    PyObject *name;
    PyObject *fallback; /* its default, or NULL */
    PyObject *factory;  /* what makes its default, or NULL */
    int slot;
    bool is_tuple;
};

struct shape {
    /* The type's tp_getset points here, which is how an instance finds its shape. */
    PyGetSetDef no_getset;
    PyTypeObject *type;
    PyObject *kind; /* a plain str */
    PyObject *callback;
    enum role role;
    int index;
    int slot_count;
    int field_count;
    int positional_count;
    struct field fields[MAX_FIELDS]; /* in the order of the constructor */
};

extern struct shape shapes[MAX_KINDS];
extern int shape_count;
extern struct shape *delta_shapes[2];

static inline struct shape *shape_of(PyObject *context) {
    return (struct shape *)Py_TYPE(context)->tp_getset;
}

static inline bool is_context(PyObject *object) {
    return (uintptr_t)shape_of(object) - (uintptr_t)shapes < sizeof shapes;
}

static inline PyObject *context_slot(PyObject *context, int slot) {
    return ((Context *)context)->slots[slot];
}

/* Converts a turn that has been checked to the number that a record holds. */
static inline int32_t turn_number(PyObject *turn) {
    return turn == Py_None ? RECORD_NO_TURN : (int32_t)PyLong_AsLong(turn);
}

/* These raise if the value is not valid. `checked_turn` returns a new reference. */
int check_context(PyObject *object);
int check_run_id(PyObject *run_id);
int check_delta(PyObject *delta);
PyObject *checked_turn(PyObject *turn);

/* Steals the three values, also when it fails. */
PyObject *new_delta(enum role role, PyObject *run_id, PyObject *turn, PyObject *delta);

/* Adds tokens to a text delta that `new_delta` has just made. It steals `fresh`, which may be
 * NULL. */
PyObject *delta_with_tokens(PyObject *fresh, struct tokens tokens);

static inline bool delta_has_tokens(PyObject *delta) {
    return Py_SIZE(context_slot(delta, TOKEN_IDS_SLOT)) |
           Py_SIZE(context_slot(delta, LOGPROBS_SLOT));
}

/* Reads a delta's two token slots, or the arguments given for them. An empty one counts as
 * absent. */
int read_token_slots(PyObject *const *slots, struct numbers *tokens, bool *has_ids);

PyObject *context_with_run(PyObject *context, PyObject *run_id);

/* `data` has the first `count` fields other than `run_id` and `turn`, in the constructor's order.
 * The other fields get their defaults. Nothing is checked or stolen. */
PyObject *build_context(const struct shape *shape, PyObject *run_id, PyObject *turn,
                        PyObject *const *data, int count);

const struct shape *shape_named(const char *kind);

/* Returns an equal context that shares nothing mutable with the emitter. It never fails: if an
 * exception interrupts the copying, it tries again and keeps the exception in `to_raise`. */
PyObject *snapshot_of(PyObject *context, PyObject **to_raise);

/* Defined in py_id.c. */
PyObject *new_id(const char *prefix);

/* A dict of the fields other than `run_id` and `turn`. */
PyObject *context_data(PyObject *context);

#endif
