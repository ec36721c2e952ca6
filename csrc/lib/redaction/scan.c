/* Steps an automaton through a text, and keeps the place of each mark that the states number. */
#include "redaction/scan.h"

#include <stdlib.h>

static bool reserve_marks(struct scan *scan, size_t count) {
    size_t *grown = realloc(scan->marks, (count * 2 + 8) * sizeof *grown);
    if (!grown)
        return false;
    scan->marks = grown;
    scan->mark_capacity = count * 2 + 8;
    return true;
}

/* Adds a find and merges it with those that it overlaps. No earlier find ends later than it
 * does. */
static bool add_find(struct scan *scan, size_t start, size_t end) {
    for (; scan->found_count && scan->found[scan->found_count - 1].end > start; scan->found_count--)
        if (scan->found[scan->found_count - 1].start < start)
            start = scan->found[scan->found_count - 1].start;
    if (scan->found_count == scan->found_capacity) {
        size_t capacity = scan->found_capacity * 2 + 4;
        struct stretch *grown = realloc(scan->found, capacity * sizeof *grown);
        if (!grown)
            return false;
        scan->found = grown;
        scan->found_capacity = capacity;
    }
    scan->found[scan->found_count++] = (struct stretch){start, end};
    return true;
}

/* Adds the matches of a step. They end at `index` in `text`, which is the place `end` in the
 * scan. */
static bool add_matches(struct scan *scan, const struct step *step, struct characters text,
                        size_t index, size_t end) {
    for (uint32_t i = 0; i < step->match_count; i++) {
        struct match match = step->matches[i];
        size_t start = scan->marks[match.mark];
        if ((!match.check || check_digits_hold(match.check, text, index - (end - start), index)) &&
            !add_find(scan, start, end))
            return false;
    }
    return true;
}

bool scan_more(struct scan *scan, struct automaton *automaton, struct characters text, size_t first,
               size_t limit, bool is_last) {
    const uint32_t *ascii_classes = automaton_ascii_classes(automaton);
    struct state *state = scan->state ? scan->state : automaton_start(automaton);
    if (!state || (!scan->marks && !reserve_marks(scan, 0)))
        return false;
    size_t place = scan->place;
    for (size_t index = first; index < text.length + is_last; index++, place++) {
        uint32_t character = index < text.length ? character_at(text, index) : TEXT_EDGE;
        uint32_t class =
            character < 128 ? ascii_classes[character] : automaton_class(automaton, character);
        scan->marks[state->mark_count] = place;
        const struct step *step = state->steps[class];
        if ((!step && !(step = automaton_add_step(automaton, state, class))) ||
            (step->match_count && !add_matches(scan, step, text, index, place)))
            return false;
        state = step->to;
        if (!step->mark_count)
            continue;
        for (uint32_t mark = 0; mark < step->mark_count; mark++)
            scan->marks[mark] = scan->marks[step->marks[mark]];
        if ((step->mark_count == scan->mark_capacity && !reserve_marks(scan, step->mark_count)) ||
            (place + 1 - scan->marks[0] >= limit && !add_find(scan, scan->marks[0], place + 1)))
            return false;
    }
    /* No thread survives the edge of a text, so after it every match is settled. */
    scan->place = place - is_last;
    state_retain(state);
    state_release(scan->state);
    scan->state = state;
    return true;
}

void scan_free(struct scan *scan) {
    state_release(scan->state);
    free(scan->marks);
    free(scan->found);
    *scan = (struct scan){0};
}
