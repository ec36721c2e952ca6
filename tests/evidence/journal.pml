/* The hand-over between a ring and its file: a producer and its saving thread that may be killed at
 * any step, a disk that may fail, two savers of the dead ring, and a reader that catches up.
 * ring.pml shows that a copy from the ring is whole or known to be lost, so here it is one step.
 * Each of TAIL_AFTER_FILE, EARLY_SAVED, NO_WAY_BACK and EARLY_REMOVAL breaks one step. */

#define CAPACITY 2
#define EVENTS 4

byte head, tail, saved;
bool stored[EVENTS]; /* what the file has */
byte file_end;
bool closed, dead, is_locked, is_sealed, is_removed;
bool has_failed; /* From then on, the producer may overwrite what is not saved. */

active proctype producer() {
    {
        do
        :: head < EVENTS ->
            head - saved < CAPACITY || has_failed;
            if
            :: head >= CAPACITY -> tail = head + 1 - CAPACITY
            :: else
            fi;
            head++
        :: else -> break
        od;
        closed = true
    } unless { dead }
}

inline save_one() {
    atomic {
        at = (file_end < tail -> tail : file_end);
        has_copy = at < head
    }
    if
    :: has_copy ->
#ifdef EARLY_SAVED
        saved = at + 1;
#endif
        d_step { stored[at] = true; file_end = at + 1 }
        d_step { saved = at + 1; at = 0; has_copy = false }
    :: else -> at = 0
    fi
}

active proctype thread() {
    byte at;
    bool has_copy;
    {
        do
        :: file_end < head -> save_one()
        :: closed && file_end == head -> is_sealed = true; break
        od
    } unless { dead }
}

active proctype fate() {
    if
    :: skip
    :: has_failed = true
    fi;
    if
    :: dead = true
    :: skip
    fi
}

/* The first may be killed between any two records, which frees the lock of the marker. */
active [2] proctype saver() {
    byte at;
    bool has_copy;
end:
    atomic { dead && !is_locked -> is_locked = true }
#ifdef EARLY_REMOVAL
    if
    :: is_removed -> is_sealed = true
    :: else -> is_removed = true
    fi;
#endif
    do
    :: !is_sealed && file_end < head -> save_one()
    :: is_sealed || file_end == head -> is_sealed = true; is_removed = true; break
    :: _pid == 3 -> break
    od;
    is_locked = false
}

/* A reader that comes after the ring has gone finds all in the file. */
active proctype latecomer() {
    byte i;
    atomic {
        is_sealed;
        for (i : 0 .. EVENTS - 1) {
            assert(stored[i] || i >= head || (has_failed && i < tail))
        }
    }
}

/* An event is given up only if the disk has failed, and never while the ring has it. */
inline count_as_missed() {
    d_step { assert(has_failed && next < tail); next++ }
}

/* journal_catch_up. `next` moves by one for each event, so none is repeated or out of order. */
active proctype reader() {
    byte next, certain;
    bool is_in_file;
    do
    :: next < head ->
        if
        :: next >= tail ->
            if
            :: atomic { next >= tail -> next++ }
#ifdef NO_WAY_BACK
            :: else -> count_as_missed()
#else
            :: else /* The copy was overwritten, so the next round looks in the file. */
#endif
            fi
        :: else
        fi;
#ifdef TAIL_AFTER_FILE
        is_in_file = next < EVENTS && stored[next];
        certain = tail;
#else
        certain = tail;
        is_in_file = next < EVENTS && stored[next];
#endif
        if
        :: next < certain && is_in_file -> next++
        :: next < certain && !is_in_file -> count_as_missed()
        :: else
        fi;
        d_step { certain = 0; is_in_file = false }
    :: (closed || dead) && next == head -> break
    od
}
