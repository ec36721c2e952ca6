/* A byte buffer that grows at its end. */
#ifndef PYOBSERVER_BUFFER_H
#define PYOBSERVER_BUFFER_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* A buffer always has this many bytes more than were asked for, because short texts are copied as
 * two whole words. */
#define BUFFER_SLACK 16

struct buffer {
    char *bytes;
    size_t length;
    size_t capacity;
};

/* Make room for `more` bytes after `length`. Returns false if there is no memory. */
static inline bool buffer_reserve(struct buffer *buffer, size_t more) {
    size_t needed = buffer->length + more + BUFFER_SLACK;
    if (__builtin_expect(needed <= buffer->capacity, 1))
        return true;
    char *grown = realloc(buffer->bytes, needed + buffer->length);
    if (!grown)
        return false;
    buffer->bytes = grown;
    buffer->capacity = needed + buffer->length;
    return true;
}

static inline bool buffer_append(struct buffer *buffer, const void *bytes, size_t length) {
    if (!buffer_reserve(buffer, length))
        return false;
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
    return true;
}

static inline void buffer_free(struct buffer *buffer) {
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}

#endif
