/* Follows all the rules of a redactor at once, with one look-up for each character.
 *
 * A program is a graph of nodes, and a thread is one way through it. A state lists the threads that
 * are alive, best first, so that each rule prefers the match that Python's `re` would. States are
 * made when a text first needs them. Only one caller at a time may use an automaton. */
#ifndef PYOBSERVER_REDACTION_AUTOMATON_H
#define PYOBSERVER_REDACTION_AUTOMATON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* pyobserver/redaction/program.py takes these numbers from `_core`. */
enum node_op {
    NODE_CHAR,   /* takes a character of the set `arg` */
    NODE_BEHIND, /* goes on if the last character was in the set `arg` */
    NODE_AHEAD,  /* goes on if the next character is in the set `arg` */
    NODE_SPLIT,  /* tries `next`, and then `arg` */
    NODE_MARK,   /* what is to be redacted starts here */
    /* This reports a match. It ends the worse threads of its rule, unless it is marked and has an
     * `arg` */
    NODE_MATCH,
};

/* What a match must pass before it counts. */
enum check { CHECK_NONE, CHECK_CARD, CHECK_IBAN };

struct node {
    uint32_t op, arg, next, rule;
};

struct rule {
    uint32_t entry, check;
};

/* Characters that no set tells apart form a class. This made-up character stands for the start and
 * the end of a text. */
#define TEXT_EDGE 0x110000

struct program {
    const struct node *nodes;
    const struct rule *rules;
    const uint32_t *range_starts;  /* ascending, from 0 */
    const uint32_t *range_classes; /* the class of each of those ranges */
    /* for each class, the first class that NODE_BEHIND treats the same */
    const uint32_t *behind;
    const uint8_t *sets; /* for each set, a flag for each class */
    uint32_t node_count, rule_count, range_count, class_count;
};

/* A state does not know where in a text its threads were marked. It only numbers those places,
 * oldest first, and the scan keeps the places themselves. */
#define UNMARKED UINT32_MAX

struct thread {
    uint32_t node, mark;
};

/* A match ends before the character that its step takes. */
struct match {
    uint32_t mark, check;
};

/* A step leads from one state to the next. In it, the mark numbered one past the old state's last
 * stands for the place of the current character. */
struct step {
    struct state *to;
    uint32_t match_count, mark_count;
    struct match *matches;
    uint32_t marks[]; /* for each mark of the new state, its number in the old; ascending */
};

struct state {
    struct state *next_in_bucket;
    struct thread *threads;
    size_t references;
    uint32_t thread_count, mark_count, behind;
    bool is_cached;
    struct step *steps[]; /* by class; NULL until needed */
};

struct automaton;

/* The program's arrays must outlive the automaton. This and the functions below return NULL if
 * there is no memory. */
struct automaton *automaton_new(const struct program *program);
void automaton_free(struct automaton *self);

uint32_t automaton_class(const struct automaton *self, uint32_t character);
const uint32_t *automaton_ascii_classes(const struct automaton *self);

/* A state lasts only until the next call of these two, unless it is retained. */
struct state *automaton_start(struct automaton *self);
const struct step *automaton_add_step(struct automaton *self, struct state *from, uint32_t class);

static inline struct state *state_retain(struct state *state) {
    state->references++;
    return state;
}

void state_release(struct state *state);

#endif
