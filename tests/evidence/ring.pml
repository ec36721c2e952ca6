/* The ring and its wake word: one writer that may be killed at any step, and two readers.
 * Spin assumes sequential consistency, so this checks the steps and not the fences.
 * Each of the macros NO_RECHECK, LATE_TAIL, NO_LAST_LOOK and NO_GENERATION breaks one step. */

#define CAPACITY 2
#define EVENTS 3

byte head, tail, wake;
byte first_half[CAPACITY], second_half[CAPACITY]; /* a record is two stores, so it can tear */
bool closed, dead;
byte next[2];
bool asleep[2];

#define RESTED(r) (!asleep[r] || (next[r] == head && !closed))

inline wake_readers() {
    seen = wake;
    if
    :: seen & 1 ->
#ifdef NO_GENERATION
        wake = seen - 1;
#else
        wake = seen + 1;
#endif
        atomic { asleep[0] = false; asleep[1] = false }
    :: else
    fi;
    /* No wake-up is lost: between publishes, nobody sleeps on news. */
    d_step { assert(RESTED(0) && RESTED(1)); seen = 0 }
}

inline evict() {
    if
    :: head >= CAPACITY -> tail = head + 1 - CAPACITY
    :: else
    fi
}

active proctype writer() {
    byte seen;
    {
        do
        :: head < EVENTS ->
#ifndef LATE_TAIL
            evict();
#endif
            first_half[head % CAPACITY] = head + 1;
            second_half[head % CAPACITY] = head + 1;
#ifdef LATE_TAIL
            evict();
#endif
            head++;
            wake_readers()
        :: else -> break
        od;
        closed = true;
        wake_readers()
    } unless { dead }
}

active proctype killer() {
    if
    :: dead = true
    :: skip
    fi
}

/* Steps that touch only a reader's own variables are merged into their neighbours, and those
 * variables are cleared once used, to keep the search small. */
inline read(r) {
    do
    :: ended = closed || dead;
        seen_tail = tail;
        atomic {
            assert(seen_tail <= head);
            if
            :: next[r] < seen_tail -> accounted = accounted + seen_tail - next[r]; next[r] = seen_tail
            :: else
            fi;
            seen_tail = 0;
            has_news = next[r] < head;
            ended = ended && !has_news
        }
        if
        :: has_news ->
            d_step { first = first_half[next[r] % CAPACITY]; has_news = false }
            d_step { whole = first == next[r] + 1 && second_half[next[r] % CAPACITY] == first; first = 0 }
            atomic {
                if
#ifdef NO_RECHECK
                :: true ->
#else
                :: tail <= next[r] ->
#endif
                    assert(whole); /* and so also the right one, in order */
                    accounted++;
                    next[r]++
                :: else
                fi;
                whole = false
            }
        :: ended -> break
        :: else ->
            d_step { wake = wake | 1; ticket = wake }
            if
#ifdef NO_LAST_LOOK
            :: false
#else
            :: atomic { head != next[r] || closed -> ticket = 0 }
#endif
            :: else ->
                d_step { asleep[r] = wake == ticket; ticket = 0 }
                /* The timeout is there only for a writer that died. */
                atomic { !asleep[r] || dead -> asleep[r] = false }
            fi
        fi
    od;
    assert(accounted == head) /* received + missed = published */
}

active [2] proctype reader() {
    byte seen_tail, first, ticket, accounted;
    bool ended, has_news, whole;
    read(_pid - 2)
}
