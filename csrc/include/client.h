/* The files that implement pyobserver.h share these declarations. Include this header first, since
 * it sets a feature macro. */
#ifndef PYOBSERVER_CLIENT_H
#define PYOBSERVER_CLIENT_H

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE
#endif

#include <limits.h>

#include "channel.h"
#include "pyobserver.h"
#include "ring.h"

#define MEMBER_BYTES 24 /* a pid, a dash, 12 hex digits and a NUL */
#define FILE_NAME_BYTES 256

struct mapped_file {
    int fd; /* -1 for none */
    void *memory;
    size_t size;
};

/* One producer. It stays on the list after it has been read to its end, so that its file is not
 * mistaken for a new ring. */
struct producer {
    struct producer *next;
    char id[MEMBER_BYTES];
    struct mapped_file file;
    struct ring_reader reader;
    uint64_t serial;
    uint64_t pending;        /* losses to report with its next event */
    uint64_t announced;      /* the part of the ring's `announced` that we have counted */
    uint64_t announced_from; /* the position at which we began that count */
    bool has_ended, has_died, is_done, is_listed;
};

struct pyobserver_reader {
    char folder[PATH_MAX];
    int folder_fd;
    char channel_name[128]; /* "name@id" */
    struct mapped_file control;
    int own_fd;
    char own_name[FILE_NAME_BYTES];

    struct producer *producers;
    struct producer *current; /* whose records the batch holds */
    uint64_t watermark;       /* every ring up to this serial is mapped or accounted for */
    bool has_had_producer, has_told_end;
    int64_t probed_ns;
    uint64_t missed;

    struct ring_batch batch;
    int32_t *token_ids;
    float *logprobs;
    size_t token_capacity;
    char notice[32];
    char error[PATH_MAX + 512];
};

/* Defined in client_files.c. Each returns OK or ERROR, unless its comment says otherwise. */
enum pyobserver_status client_fail(pyobserver_reader *self, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
enum pyobserver_status client_refuse(pyobserver_reader *self, const char *file_name,
                                     const struct mapped_file *file, enum segment_status status);

/* Returns TIMEOUT if there is no such file. */
enum pyobserver_status client_map(pyobserver_reader *self, const char *file_name, bool writable,
                                  struct mapped_file *file);
void client_unmap(struct mapped_file *file);

/* Calls `visit` for each file whose name has that start and end, and passes the middle of the name
 * too. It stops at the first result other than TIMEOUT. */
typedef enum pyobserver_status client_visit(pyobserver_reader *self, const char *file_name,
                                            const char *middle);
enum pyobserver_status client_list(pyobserver_reader *self, const char *start, const char *end,
                                   client_visit *visit);

/* Become a member of the hub. Returns TIMEOUT if the hub does not exist yet. */
enum pyobserver_status client_join(pyobserver_reader *self, const char *name);
void client_leave(pyobserver_reader *self);

/* Defined in client_producers.c. */
enum pyobserver_status client_begin(pyobserver_reader *self, enum pyobserver_start start);
enum pyobserver_status client_adopt_new(pyobserver_reader *self);
void client_look_for_end(struct producer *producer, bool asks_kernel);
void client_retire(struct producer *producer);

#endif
