/* Emits deltas. If only hubs take a delta, it goes into their rings and no context is made. */
#include "py_span.h"

#include "py_tokens.h"

static PyObject *emit_as_context(Turn *self, enum role role, PyObject *delta,
                                 struct tokens tokens) {
    PyObject *context =
        new_delta(role, Py_NewRef(self->run_id), Py_NewRef(self->index), Py_NewRef(delta));
    if (unlikely(tokens.count))
        context = delta_with_tokens(context, tokens);
    PyObject *result = context ? dispatch(self->host, context) : NULL;
    Py_XDECREF(context);
    return result;
}

static inline const struct route *route_of(Dispatcher *host, enum role role) {
    return &host->routes[delta_shapes[role]->index];
}

/* Counts the deltas that the hubs of a route have found room for, and that are not yet written. */
struct promise {
    uint64_t records;
    uint64_t words;
};

/* Fills in the UTF-8 of a delta. Returns whether every hub of the route can take it, after those
 * already promised, without running any Python. */
static inline bool can_publish(const struct route *route, Turn *turn, struct delta *delta,
                               struct promise *promise) {
    if (!quick_utf8(delta->string, &delta->text))
        return false;
    size_t bytes = delta_bytes(delta);
    if (route->only_hub && takes_delta(route->only_hub, &turn->header, bytes))
        return true;
    promise->records++;
    promise->words += delta_words(&turn->header, bytes);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++) {
        Publisher *hub = (Publisher *)PyTuple_GET_ITEM(route->callbacks, i);
        if (!fits_delta(hub, &turn->header, bytes) ||
            !publisher_has_room(hub, promise->records, promise->words))
            return false;
    }
    return true;
}

/* `tokens` is NULL for none, which keeps the arguments of a plain delta in registers. */
static NOINLINE PyObject *emit_delta_slowly(Turn *self, enum role role, PyObject *string,
                                            const struct tokens *tokens) {
    if (check_delta(string) < 0)
        return NULL;
    const struct route *route = route_of(self->host, role);
    if (!route->callbacks)
        Py_RETURN_NONE;
    struct delta delta = {.string = string, .tokens = tokens ? *tokens : (struct tokens){0}};
    if (!route->only_hubs || has_line(self->host) ||
        !can_publish(route, self, &delta, &(struct promise){0}))
        return emit_as_context(self, role, string, delta.tokens);
    int64_t time_ns = clock_now_ns();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++) {
        Publisher *hub = (Publisher *)PyTuple_GET_ITEM(route->callbacks, i);
        append_delta(hub, &self->header, role, &delta, time_ns, memory_order_seq_cst);
        wake_readers(hub->wake);
    }
    Py_RETURN_NONE;
}

static inline struct delta ascii_delta(PyObject *string, const struct tokens *tokens) {
    return (struct delta){string, ascii_text(string), tokens ? *tokens : (struct tokens){0}};
}

static NOINLINE PyObject *publish_ascii(Turn *self, enum role role, PyObject *string,
                                        const struct tokens *tokens, int64_t time_ns) {
    Publisher *hub = route_of(self->host, role)->only_hub;
    struct delta delta = ascii_delta(string, tokens);
    append_delta(hub, &self->header, role, &delta, time_ns, memory_order_seq_cst);
    wake_readers(hub->wake);
    Py_RETURN_NONE;
}

static inline __attribute__((always_inline)) PyObject *
emit_delta(Turn *self, enum role role, PyObject *string, const struct tokens *tokens) {
    Publisher *hub = route_of(self->host, role)->only_hub;
    int64_t time_ns;
    /* The cycle counter is slow to answer, so it is read early and the rest runs meanwhile. */
    if (unlikely(!hub || self->host->is_busy || !PyUnicode_CheckExact(string) ||
                 !PyUnicode_IS_COMPACT_ASCII(string) || !clock_from_counter(&time_ns)))
        return emit_delta_slowly(self, role, string, tokens);
    struct delta delta = ascii_delta(string, tokens);
    if (unlikely(!takes_delta_quickly(hub, &self->header, delta_bytes(&delta))))
        return emit_delta_slowly(self, role, string, tokens);
    if (unlikely(!append_short_delta(hub, &self->header, role, &delta, time_ns)))
        return publish_ascii(self, role, string, tokens, time_ns);
    wake_readers(hub->wake);
    Py_RETURN_NONE;
}

PyObject *turn_text(Turn *self, PyObject *delta) {
    return emit_delta(self, TEXT_DELTA, delta, NULL);
}

PyObject *turn_thinking(Turn *self, PyObject *delta) {
    return emit_delta(self, THINKING_DELTA, delta, NULL);
}

PyObject *turn_token(Turn *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"token", 2, 3, {"delta", "token_id", "logprob"}};
    PyObject *values[] = {NULL, NULL, Py_None};
    uint64_t word;
    if (bind_arguments(&signature, args, count, keywords, values) < 0 ||
        read_token(values[1], values[2], &word) < 0)
        return NULL;
    return emit_delta(self, TEXT_DELTA, values[0], &(struct tokens){&word, 1, true});
}

/* The tokens of a step's remaining deltas, end to end. */
struct step_tokens {
    const uint64_t *words;  /* NULL if the step has none */
    const uint64_t *counts; /* NULL for one each */
    bool has_ids;
};

static inline struct tokens next_tokens(const struct step_tokens *step) {
    size_t count = !step->words ? 0 : step->counts ? *step->counts : 1;
    struct tokens tokens = {step->words, count, step->has_ids};
    /* A context drops tokens of which nothing is known, so a record must drop them too. */
    if (!tokens.has_ids && !tokens_have_logprobs(tokens))
        tokens.count = 0;
    return tokens;
}

static inline void pass_tokens(struct step_tokens *step) {
    if (step->words)
        step->words += step->counts ? *step->counts++ : 1;
}

/* Nothing is emitted unless the whole batch is good. */
static int check_batch(Dispatcher *host, PyObject **turns, PyObject **deltas, Py_ssize_t count) {
    PyTypeObject *known = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        /* An engine's work between two steps empties the caches, and publishing needs these
         * lines. */
        __builtin_prefetch((PyASCIIObject *)deltas[i] + 1);
        __builtin_prefetch(&((Turn *)turns[i])->header.run_id[3]);
        if (unlikely(Py_TYPE(turns[i]) != known) &&
            !PyType_IsSubtype(known = Py_TYPE(turns[i]), turn_type)) {
            PyErr_Format(PyExc_TypeError, "turns[%zd] must be a handle from run.turn(), not %s", i,
                         known->tp_name);
            return -1;
        }
        if (unlikely(((Turn *)turns[i])->host != host)) {
            PyErr_Format(PyExc_ValueError, "turns[%zd] belongs to another host", i);
            return -1;
        }
        if (unlikely(!PyUnicode_Check(deltas[i])))
            return check_delta(deltas[i]);
    }
    return 0;
}

/* Gives each of `count` deltas its share of the tokens. */
static int share_out(struct numbers tokens, struct numbers counts, Py_ssize_t count) {
    if (counts.words && counts.count != count) {
        PyErr_Format(PyExc_ValueError, "text_batch() got %zd deltas but %zd counts", count,
                     counts.count);
        return -1;
    }
    uint64_t total = counts.words ? 0 : (uint64_t)count;
    for (Py_ssize_t i = 0; i < counts.count; i++)
        total += counts.words[i];
    if (tokens.words && total != (uint64_t)tokens.count) {
        PyErr_Format(PyExc_ValueError,
                     counts.words ? "text_batch() got %zd tokens, but counts add up to %llu"
                                  : "text_batch() got %zd tokens but %llu deltas: give counts "
                                    "unless each delta is one token",
                     tokens.count, (unsigned long long)total);
        return -1;
    }
    for (Py_ssize_t i = 0; tokens.words && i < counts.count; tokens.words += counts.words[i++])
        link_tokens(tokens.words, counts.words[i]);
    return 0;
}

/* Publishes deltas in order until one needs Python. Returns how many it has published. */
static inline __attribute__((always_inline)) Py_ssize_t
publish_batch(Publisher *hub, PyObject **turns, PyObject **deltas, struct step_tokens tokens,
              Py_ssize_t count, int64_t time_ns, bool is_promised) {
    Py_ssize_t done = 0;
    for (; done < count; done++, pass_tokens(&tokens)) {
        const struct delta_header *header = &((Turn *)turns[done])->header;
        struct delta delta = {.string = deltas[done], .tokens = next_tokens(&tokens)};
        if (unlikely(!quick_utf8(delta.string, &delta.text) ||
                     !(is_promised || takes_delta(hub, header, delta_bytes(&delta)))))
            break;
        append_delta(hub, header, TEXT_DELTA, &delta, time_ns, memory_order_release);
    }
    if (done) {
        /* This fence takes the place of the seq_cst store that wake_readers needs. */
        atomic_thread_fence(memory_order_seq_cst);
        wake_readers(hub->wake);
    }
    return done;
}

static Py_ssize_t publish_to_all(const struct route *route, PyObject **turns, PyObject **deltas,
                                 struct step_tokens tokens, Py_ssize_t count) {
    int64_t time_ns = clock_now_ns();
    /* Passing constant tokens makes the compiler build a faster loop for a step without any. */
    if (route->only_hub && !tokens.words)
        return publish_batch(route->only_hub, turns, deltas, (struct step_tokens){0}, count,
                             time_ns, false);
    if (route->only_hub)
        return publish_batch(route->only_hub, turns, deltas, tokens, count, time_ns, false);
    struct promise promise = {0};
    Py_ssize_t quick = 0;
    for (struct step_tokens rest = tokens; quick < count; quick++, pass_tokens(&rest)) {
        struct delta delta = {.string = deltas[quick], .tokens = next_tokens(&rest)};
        if (!can_publish(route, (Turn *)turns[quick], &delta, &promise))
            break;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(route->callbacks); i++)
        publish_batch((Publisher *)PyTuple_GET_ITEM(route->callbacks, i), turns, deltas, tokens,
                      quick, time_ns, true);
    return quick;
}

/* Observers run here and may change the caller's lists, so this works on copies. */
static PyObject *emit_one_by_one(PyObject *turn_list, PyObject *delta_list,
                                 struct step_tokens tokens, Py_ssize_t first, Py_ssize_t count) {
    PyObject *turns = PySequence_Tuple(turn_list);
    PyObject *deltas = turns ? PySequence_Tuple(delta_list) : NULL;
    PyObject *to_raise = deltas ? NULL : take_exception();
    count = deltas ? Py_MIN(count, Py_MIN(Py_SIZE(turns), Py_SIZE(deltas))) : 0;
    for (Py_ssize_t i = 0; i < count; i++, pass_tokens(&tokens)) {
        PyObject *turn = PyTuple_GET_ITEM(turns, i);
        if (i < first || !PyObject_TypeCheck(turn, turn_type))
            continue;
        struct tokens its = next_tokens(&tokens);
        PyObject *result = emit_delta((Turn *)turn, TEXT_DELTA, PyTuple_GET_ITEM(deltas, i), &its);
        if (result)
            Py_DECREF(result);
        else if (!to_raise)
            to_raise = take_exception();
        else
            PyErr_Clear();
    }
    Py_XDECREF(turns);
    Py_XDECREF(deltas);
    return none_or_raise(to_raise);
}

static PyObject *emit_batch(Dispatcher *host, PyObject *turn_list, PyObject *delta_list,
                            struct numbers tokens, struct numbers counts, bool has_ids) {
    Py_ssize_t count = Py_SIZE(turn_list), done = 0;
    if (count != Py_SIZE(delta_list))
        return PyErr_Format(PyExc_ValueError, "text_batch() got %zd turns but %zd deltas", count,
                            Py_SIZE(delta_list));
    PyObject **turns = PySequence_Fast_ITEMS(turn_list);
    PyObject **deltas = PySequence_Fast_ITEMS(delta_list);
    if (check_batch(host, turns, deltas, count) < 0 || share_out(tokens, counts, count) < 0)
        return NULL;
    struct step_tokens step = {tokens.words, counts.words, has_ids};
    const struct route *route = route_of(host, TEXT_DELTA);
    if (route->only_hubs && !has_line(host))
        done = publish_to_all(route, turns, deltas, step, count);
    if (done == count || !route->callbacks)
        Py_RETURN_NONE;
    return emit_one_by_one(turn_list, delta_list, step, done, count);
}

static PyObject *unless_none(PyObject *value) {
    return value == Py_None ? NULL : value;
}

PyObject *dispatcher_text_batch(Dispatcher *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {
        "text_batch", 2, 2, {"turns", "deltas", "token_ids", "logprobs", "counts"}};
    enum { TURNS, DELTAS, IDS, LOGPROBS, COUNTS };
    PyObject *values[] = {NULL, NULL, Py_None, Py_None, Py_None};
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    if (PyUnicode_Check(values[DELTAS]))
        return PyErr_Format(PyExc_TypeError, "deltas must be a sequence of str, not one str");
    PyObject *turns = NULL, *deltas = NULL, *result = NULL;
    struct numbers tokens = {0}, counts = {0};
    if (read_tokens(unless_none(values[IDS]), unless_none(values[LOGPROBS]), &tokens) == 0 &&
        (values[COUNTS] == Py_None || read_counts(values[COUNTS], "counts", &counts) == 0) &&
        (turns = PySequence_Fast(values[TURNS], "turns must be a sequence of turn handles")) &&
        (deltas = PySequence_Fast(values[DELTAS], "deltas must be a sequence of str")))
        result = emit_batch(self, turns, deltas, tokens, counts, values[IDS] != Py_None);
    Py_XDECREF(turns);
    Py_XDECREF(deltas);
    PyMem_Free(tokens.words);
    PyMem_Free(counts.words);
    return result;
}
