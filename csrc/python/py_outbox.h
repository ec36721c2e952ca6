/* The lines that wait for a file. Writing them and counting them as written is one step. */
#ifndef PYOBSERVER_PY_OUTBOX_H
#define PYOBSERVER_PY_OUTBOX_H

#include "py_row_count.h"

#include "buffer.h"

typedef struct {
    PyObject_HEAD
    /* Any thread may add rows here. They follow those in `waiting`. */
    struct buffer fresh;
    /* The rest belongs to whoever holds the sink's lock. */
    PyObject *waiting; /* a bytearray of whole lines */
    Py_ssize_t begun;  /* how many bytes of the first line are in the file */
    PyObject *path;    /* bytes */
    long long max_bytes;
    int fd, folder_fd;
    unsigned long long device, inode;
    long long own_end; /* the size after our last write, which shows whether others wrote */
    long long counted_bytes;
    struct row_count counted; /* the rows in the file's first `counted_bytes` */
    bool has_new_start;       /* a write began the file, and the tally has not looked yet */
} Outbox;

extern PyTypeObject *outbox_type;

/* These append to `waiting`: the first the given lines, and the second the fresh rows. */
int outbox_append(Outbox *self, struct text lines);
int outbox_gather(Outbox *self);

/* Writes the waiting lines if the file is as we left it and has room. Returns whether all were
 * written. */
bool outbox_write_plainly(Outbox *self);

#endif
