/* The files of a journal's folder: their names and labels, and the calls that reach them.
 *
 * All of the journal's functions that return an int give 0 or an errno. */
#ifndef PYOBSERVER_JOURNAL_FILES_H
#define PYOBSERVER_JOURNAL_FILES_H

#include <errno.h>
#include <limits.h>

#include "buffer.h"
#include "journal/format.h"

#define JOURNAL_NOT_OURS EBADMSG
#define JOURNAL_OTHER_VERSION EPROTO
#define JOURNAL_MAX_FOLDER_BYTES 3072

struct path {
    char text[JOURNAL_MAX_FOLDER_BYTES + 272];
};

struct path path_in(const char *folder, const char *name, const char *suffix);
struct path catalog_path(const char *folder);
struct path marker_path(const char *folder, uint64_t serial);
struct path part_path(const char *folder, struct part_id part);
struct path index_path(const char *folder, struct part_id part);

enum file_role { FILE_PART, FILE_INDEX, FILE_MARKER, FILE_CONSUMER, FILE_DRAFT, FILE_OTHER };

/* Call `visit` for each file until it returns an errno. `id` is zero where a role has none. */
typedef int file_visitor(void *context, const char *name, enum file_role role, struct part_id id);
int visit_files(const char *folder, file_visitor *visit, void *context);

/* Works as open(2) does. The file is private to this user, and is closed on exec. */
int open_file(struct path path, int flags);
bool file_exists(struct path path);
int write_at(int fd, const void *bytes, size_t length, uint64_t offset);

/* Append up to `length` bytes of a file, from `offset`, to a buffer. */
int read_into(struct buffer *buffer, struct path path, uint64_t offset, size_t length);

int write_label(int fd, struct journal_label label);

/* Read whichever copy of the label is whole. After JOURNAL_OTHER_VERSION, `label->version` has the
 * file's version. */
int journal_read_label(const char *path, struct journal_label *label);

#endif
