/* Read a pyobserver hub from C or C++, with no Python.
 *
 * Compile the .c files of this folder with your program. docs/ring.md has an example.
 * A reader belongs to one thread at a time, and to the process that attached it. */
#ifndef PYOBSERVER_H
#define PYOBSERVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* UTF-8 that may encode lone surrogates. It has no NUL at its end. */
struct pyobserver_text {
    const char *bytes;
    size_t length;
};

/* Everything that an event points to is valid until the next call on its reader. */
struct pyobserver_event {
    struct pyobserver_text kind; /* such as "text.delta" */
    struct pyobserver_text run_id;
    struct pyobserver_text producer;
    struct pyobserver_text payload; /* a delta's text, or else the event's fields as JSON */
    uint64_t seq;                   /* from 1 for each producer; 0 in a "producer.lost" */
    uint64_t missed;                /* events of this producer that were lost just before it */
    int64_t time_ns;                /* Unix */
    int32_t turn;                   /* -1 for none */
    bool is_delta;
    bool truncated;
    size_t token_count;
    const int32_t *token_ids; /* -1 where there is none */
    const float *logprobs;    /* NaN where there is none */
};

/* Where to begin in the rings that exist. Later ones are read from their first event. */
enum pyobserver_start { PYOBSERVER_NOW, PYOBSERVER_OLDEST };

enum pyobserver_status {
    PYOBSERVER_OK,
    PYOBSERVER_TIMEOUT,
    PYOBSERVER_CLOSED, /* Every producer has ended and been read. Call again to wait for more. */
    PYOBSERVER_ERROR,
};

typedef struct pyobserver_reader pyobserver_reader;

/* Waits for the hub of that name. A negative timeout waits for ever. Unless memory has run out, it
 * sets `*reader` even when it fails, so that `pyobserver_error` can say what went wrong. */
enum pyobserver_status pyobserver_attach(pyobserver_reader **reader, const char *name,
                                         enum pyobserver_start start, int timeout_ms);

/* Takes the next event. Each producer's events come in order. After an error, the other producers
 * can still be read. */
enum pyobserver_status pyobserver_recv(pyobserver_reader *reader, struct pyobserver_event *event,
                                       int timeout_ms);

/* Events lost so far: received + missed = published, not counting "producer.lost". */
uint64_t pyobserver_missed(const pyobserver_reader *reader);

/* Describes the latest error. */
const char *pyobserver_error(const pyobserver_reader *reader);

/* Closing NULL is harmless. */
void pyobserver_close(pyobserver_reader *reader);

#ifdef __cplusplus
}
#endif

#endif
