/* Converts token ids and log probabilities between Python objects and the words of tokens.h. */
#ifndef PYOBSERVER_PY_TOKENS_H
#define PYOBSERVER_PY_TOKENS_H

#include "py_module.h"

#include "tokens.h"

/* Numbers that have been checked and copied, so the caller may change its own. */
struct numbers {
    uint64_t *words;
    Py_ssize_t count;
};

/* Each of these takes a sequence or a buffer, and may run Python. The caller passes `words` to
 * PyMem_Free even after an error. `name` is the argument's name, for error messages. */
int read_counts(PyObject *given, const char *name, struct numbers *counts);

/* `ids` or `logprobs` may be NULL. The words are not linked yet: see `link_tokens`. */
int read_tokens(PyObject *ids, PyObject *logprobs, struct numbers *tokens);

/* Makes the word of one token. `logprob` may be None. */
int read_token(PyObject *id, PyObject *logprob, uint64_t *word);

/* Make these words the tokens of one delta. */
static inline void link_tokens(uint64_t *words, size_t count) {
    for (size_t i = 1; i < count; i++)
        words[i - 1] |= TOKEN_HAS_NEXT;
}

/* These return new references for the two fields of a context. They run no Python. */
PyObject *token_ids_tuple(struct tokens tokens);
PyObject *logprobs_tuple(struct tokens tokens);

#endif
