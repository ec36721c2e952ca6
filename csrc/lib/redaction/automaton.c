/* Makes the states and steps of an automaton as texts need them, in bounded memory. */
#include "redaction/automaton.h"

#include <stdlib.h>
#include <string.h>

/* The cache is emptied at this size. So a text that is built to reach ever new states costs time
 * for each character, but no more memory. */
#define CACHE_BYTES (16u << 20)
#define BUCKETS 8192

/* Threads that check digits are never merged. Their rules are short, so they are few. */
#define MAX_CHECKING_THREADS 1024

struct automaton {
    struct program program;
    uint32_t ascii_classes[128];
    struct state *buckets[BUCKETS];
    size_t cached_bytes;

    /* The rest is scratch space for working out one step. An array's item counts as set only if it
     * equals the current stamp, so a new stamp clears the whole array. */
    uint64_t stamp;
    uint64_t *visited, *reached; /* by node */
    uint64_t *outranked;         /* by rule: a better thread has matched */
    struct thread *stack, *threads;
    struct match *matches;
    uint32_t *new_marks;
    uint32_t capacity, thread_count, match_count;
};

struct automaton *automaton_new(const struct program *program) {
    struct automaton *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->program = *program;
    size_t room = (self->capacity = program->node_count + MAX_CHECKING_THREADS) + 1;
    if (!(self->visited = calloc(room, sizeof *self->visited)) ||
        !(self->reached = calloc(room, sizeof *self->reached)) ||
        !(self->outranked = calloc(room, sizeof *self->outranked)) ||
        !(self->stack = calloc(room, sizeof *self->stack)) ||
        !(self->threads = calloc(room, sizeof *self->threads)) ||
        !(self->matches = calloc(room, sizeof *self->matches)) ||
        !(self->new_marks = calloc(room, sizeof *self->new_marks))) {
        automaton_free(self);
        return NULL;
    }
    for (uint32_t character = 0; character < 128; character++)
        self->ascii_classes[character] = automaton_class(self, character);
    return self;
}

void state_release(struct state *state) {
    if (state && !--state->references)
        free(state);
}

/* A state that a scan has retained survives this, but loses its steps. */
static void empty_cache(struct automaton *self) {
    for (size_t i = 0; i < BUCKETS; i++)
        for (struct state *state; (state = self->buckets[i]);) {
            self->buckets[i] = state->next_in_bucket;
            for (uint32_t class = 0; class < self->program.class_count; class ++) {
                free(state->steps[class]);
                state->steps[class] = NULL;
            }
            state->is_cached = false;
            state_release(state);
        }
    self->cached_bytes = 0;
}

void automaton_free(struct automaton *self) {
    if (!self)
        return;
    empty_cache(self);
    void *parts[] = {self->visited, self->reached, self->outranked, self->stack,
                     self->threads, self->matches, self->new_marks, self};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        free(parts[i]);
}

uint32_t automaton_class(const struct automaton *self, uint32_t character) {
    uint32_t low = 0, high = self->program.range_count;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        *(self->program.range_starts[middle] <= character ? &low : &high) = middle;
    }
    return self->program.range_classes[low];
}

const uint32_t *automaton_ascii_classes(const struct automaton *self) {
    return self->ascii_classes;
}

static struct state *state_of(struct automaton *self, const struct thread *threads, uint32_t count,
                              uint32_t mark_count, uint32_t behind) {
    uint64_t hash = behind;
    for (uint32_t i = 0; i < count; i++)
        hash = (hash ^ hash >> 29 ^ threads[i].node ^ (uint64_t)threads[i].mark << 32) *
               0x9E3779B97F4A7C15u;
    struct state **bucket = &self->buckets[(hash ^ hash >> 40) % BUCKETS], *state;
    size_t thread_bytes = count * sizeof *threads;
    for (state = *bucket; state; state = state->next_in_bucket)
        if (state->behind == behind && state->thread_count == count &&
            !memcmp(state->threads, threads, thread_bytes))
            return state;
    size_t bytes = sizeof *state + self->program.class_count * sizeof *state->steps + thread_bytes;
    if (!(state = calloc(1, bytes)))
        return NULL;
    state->threads = memcpy(state->steps + self->program.class_count, threads, thread_bytes);
    state->thread_count = count;
    state->mark_count = mark_count;
    state->behind = behind;
    state->references = 1;
    state->is_cached = true;
    state->next_in_bucket = *bucket;
    self->cached_bytes += bytes;
    return *bucket = state;
}

struct state *automaton_start(struct automaton *self) {
    return state_of(self, self->threads, 0, 0,
                    self->program.behind[automaton_class(self, TEXT_EDGE)]);
}

/* One step that is being worked out. */
struct move {
    const struct state *from;
    uint32_t class;
    uint64_t stamp;       /* of `reached` and `outranked` */
    uint64_t visit_stamp; /* of `visited` */
    bool is_starting;     /* the threads begin at this character */
};

static bool has(const struct program *program, uint32_t set, uint32_t class) {
    return program->sets[(size_t)set * program->class_count + class];
}

/* Follows all the paths of a thread up to the next character, best path first. When two threads
 * reach the same node, the worse one could do nothing new and is dropped. A rule with a check keeps
 * both, since the better one may fail the check. */
static void advance(struct automaton *self, const struct move *move, struct thread thread) {
    const struct program *program = &self->program;
    uint32_t rule = program->nodes[thread.node].rule, check = program->rules[rule].check;
    if (!move->is_starting && self->outranked[rule] == move->stamp)
        return;
    uint64_t visit_stamp = check ? ++self->stamp : move->visit_stamp;
    size_t depth = 0;
    for (self->stack[depth++] = thread; depth;) {
        thread = self->stack[--depth];
        if (self->visited[thread.node] == visit_stamp)
            continue;
        self->visited[thread.node] = visit_stamp;
        const struct node *node = &program->nodes[thread.node];
        struct thread next = {node->next, thread.mark};
        switch ((enum node_op)node->op) {
        case NODE_CHAR:
            if (has(program, node->arg, move->class) && self->thread_count < self->capacity &&
                (check || self->reached[next.node] != move->stamp)) {
                self->reached[next.node] = move->stamp;
                self->threads[self->thread_count++] = next;
            }
            break;
        case NODE_BEHIND:
        case NODE_AHEAD:
            if (has(program, node->arg, node->op == NODE_AHEAD ? move->class : move->from->behind))
                self->stack[depth++] = next;
            break;
        case NODE_SPLIT:
            self->stack[depth++] = (struct thread){node->arg, thread.mark};
            self->stack[depth++] = next;
            break;
        case NODE_MARK:
            self->stack[depth++] = (struct thread){next.node, move->from->mark_count};
            break;
        case NODE_MATCH:
            if (move->is_starting) /* An empty match does not count. */
                break;
            if (thread.mark < move->from->mark_count)
                self->matches[self->match_count++] = (struct match){thread.mark, check};
            if (!check && (!node->arg || thread.mark == UNMARKED)) {
                self->outranked[rule] = move->stamp;
                return;
            }
        }
    }
}

static void advance_all(struct automaton *self, const struct state *from, uint32_t class) {
    self->thread_count = self->match_count = 0;
    uint64_t stamp = ++self->stamp;
    struct move move = {from, class, stamp, stamp, false};
    for (uint32_t i = 0; i < from->thread_count; i++)
        advance(self, &move, from->threads[i]);
    move.is_starting = true;
    move.visit_stamp = ++self->stamp;
    for (uint32_t i = 0; i < self->program.rule_count; i++)
        advance(self, &move, (struct thread){self->program.rules[i].entry, UNMARKED});
}

/* Closes the gaps that dead threads have left among the marks. Returns how many remain. */
static uint32_t renumber_marks(struct automaton *self, uint32_t old_count) {
    uint32_t *new_marks = self->new_marks, count = 0;
    for (uint32_t mark = 0; mark < old_count; mark++)
        new_marks[mark] = UNMARKED;
    for (uint32_t i = 0; i < self->thread_count; i++)
        if (self->threads[i].mark != UNMARKED)
            new_marks[self->threads[i].mark] = 0;
    for (uint32_t mark = 0; mark < old_count; mark++)
        if (new_marks[mark] != UNMARKED)
            new_marks[mark] = count++;
    for (uint32_t i = 0; i < self->thread_count; i++)
        if (self->threads[i].mark != UNMARKED)
            self->threads[i].mark = new_marks[self->threads[i].mark];
    return count;
}

/* Returns the cached state that equals `state`, and makes room in the cache for one more step. */
static struct state *make_room(struct automaton *self, struct state *state) {
    state_retain(state);
    if (self->cached_bytes > CACHE_BYTES)
        empty_cache(self);
    struct state *twin = state->is_cached ? state
                                          : state_of(self, state->threads, state->thread_count,
                                                     state->mark_count, state->behind);
    state_release(state);
    return twin;
}

const struct step *automaton_add_step(struct automaton *self, struct state *from, uint32_t class) {
    if (!(from = make_room(self, from)))
        return NULL;
    if (from->steps[class])
        return from->steps[class];
    advance_all(self, from, class);
    uint32_t old_count = from->mark_count + 1, mark_count = renumber_marks(self, old_count);
    struct state *to =
        state_of(self, self->threads, self->thread_count, mark_count, self->program.behind[class]);
    size_t match_bytes = self->match_count * sizeof *self->matches;
    size_t bytes = sizeof(struct step) + mark_count * sizeof(uint32_t) + match_bytes;
    struct step *step = to ? malloc(bytes) : NULL;
    if (!step)
        return NULL;
    step->to = to;
    step->match_count = self->match_count;
    step->mark_count = mark_count;
    step->matches = memcpy(step->marks + mark_count, self->matches, match_bytes);
    for (uint32_t mark = 0; mark < old_count; mark++)
        if (self->new_marks[mark] != UNMARKED)
            step->marks[self->new_marks[mark]] = mark;
    self->cached_bytes += bytes;
    return from->steps[class] = step;
}
