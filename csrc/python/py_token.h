/* The state of a CancellationToken. It is in C, so that a handle can read it while it ends and only
 * one of several threads can set it. */
#ifndef PYOBSERVER_PY_TOKEN_H
#define PYOBSERVER_PY_TOKEN_H

#include "py_module.h"

typedef struct Token Token;

/* A child knows its parent and not the reverse, so a long-lived token keeps no child alive. */
struct Token {
    PyObject_HEAD
    Token *parent;       /* or NULL */
    PyObject *cause;     /* a `Cause` of host/cancellation.py, or NULL */
    PyObject *callbacks; /* a dict for that module, or NULL */
};

extern PyTypeObject *token_type;

/* `parent` may be NULL. */
Token *new_token(Token *parent);

/* Returns the cause, borrowed, or NULL if the token is not cancelled. The nearest cause is also the
 * earliest, since a token that is already cancelled takes no cause of its own. */
static inline PyObject *cause_of(Token *token) {
    while (token && !token->cause)
        token = token->parent;
    return token ? token->cause : NULL;
}

/* The place of a field in a `Cause`. */
enum { CAUSE_WORDING = 2 };

/* A converter for PyArg_ParseTuple, which refuses anything but a `Cause`. */
int as_cause(PyObject *value, PyObject **cause);

/* Returns true if this call cancelled the token. It calls no callback. */
bool token_claim(Token *self, PyObject *cause);

int add_token(PyObject *module);

#endif
