/* Names a journal's files, and reads and writes them and their labels. */
#define _POSIX_C_SOURCE 200809L
#include "journal/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define LABEL_MAGIC UINT64_C(0x0a6c6e726a6f7970) /* "pyojrnl\n" */

struct path path_in(const char *folder, const char *name, const char *suffix) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s%s", folder, name, suffix);
    return path;
}

struct path catalog_path(const char *folder) {
    return path_in(folder, "journal", ".catalog");
}

struct path marker_path(const char *folder, uint64_t serial) {
    char name[24];
    snprintf(name, sizeof name, "%06" PRIu64, serial);
    return path_in(folder, name, ".open");
}

static struct path path_of_part(const char *folder, struct part_id part, const char *suffix) {
    char name[48];
    snprintf(name, sizeof name, "%06" PRIu64 "-%06" PRIu64, part.serial, part.number);
    return path_in(folder, name, suffix);
}

struct path part_path(const char *folder, struct part_id part) {
    return path_of_part(folder, part, ".journal");
}

struct path index_path(const char *folder, struct part_id part) {
    return path_of_part(folder, part, ".index");
}

/* Returns what follows the number, or NULL if there is none of 6 to 12 digits. */
static const char *take_number(const char *text, uint64_t *number) {
    size_t digits = strspn(text, "0123456789");
    if (digits < 6 || digits > 12 || (digits > 6 && text[0] == '0'))
        return NULL;
    *number = strtoull(text, NULL, 10);
    return text + digits;
}

static enum file_role role_of(const char *name, struct part_id *id) {
    const char *suffix = strrchr(name, '.'), *rest;
    if (suffix && !strcmp(suffix, ".consumer"))
        return FILE_CONSUMER;
    if (suffix && !strcmp(suffix, ".journal-draft"))
        return FILE_DRAFT;
    if (!(rest = take_number(name, &id->serial)) || !id->serial)
        return FILE_OTHER;
    if (!strcmp(rest, ".open"))
        return FILE_MARKER;
    if (*rest != '-' || !(rest = take_number(rest + 1, &id->number)))
        return FILE_OTHER;
    return !strcmp(rest, ".journal") ? FILE_PART
           : !strcmp(rest, ".index") ? FILE_INDEX
                                     : FILE_OTHER;
}

int visit_files(const char *folder, file_visitor *visit, void *context) {
    DIR *listing = opendir(folder);
    if (!listing)
        return errno;
    int error = 0;
    while (!error) {
        errno = 0;
        struct dirent *entry = readdir(listing);
        if (!entry) {
            error = errno;
            break;
        }
        struct part_id id = {0};
        enum file_role role = role_of(entry->d_name, &id);
        if (role != FILE_OTHER)
            error = visit(context, entry->d_name, role, id);
    }
    closedir(listing);
    return error;
}

int open_file(struct path path, int flags) {
    /* O_NONBLOCK keeps a FIFO under one of our names from hanging us. */
    return open(path.text, flags | O_CLOEXEC | O_NONBLOCK | (flags & O_CREAT ? O_NOFOLLOW : 0),
                0600);
}

bool file_exists(struct path path) {
    struct stat status;
    return stat(path.text, &status) == 0;
}

int write_at(int fd, const void *bytes, size_t length, uint64_t offset) {
    for (size_t done = 0; done < length;) {
        ssize_t count =
            pwrite(fd, (const char *)bytes + done, length - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (count == 0 || errno != EINTR)
            return count ? errno : EIO;
    }
    return 0;
}

static int read_open_file(struct buffer *buffer, int fd, uint64_t offset, size_t length) {
    struct stat status;
    if (fstat(fd, &status) < 0)
        return errno;
    /* The file's size limits the memory used, whatever length a damaged file claims. */
    uint64_t size = S_ISREG(status.st_mode) ? (uint64_t)status.st_size : 0;
    if (size <= offset || size - offset < length)
        length = size > offset ? size - offset : 0;
    if (!buffer_reserve(buffer, length))
        return ENOMEM;
    while (length) {
        ssize_t count = pread(fd, buffer->bytes + buffer->length, length, (off_t)offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return count ? errno : 0;
        buffer->length += (size_t)count;
        offset += (size_t)count;
        length -= (size_t)count;
    }
    return 0;
}

/* The file is closed after each read. So a reader of many producers holds no descriptors, and does
 * not keep the space of a deleted part in use. */
int read_into(struct buffer *buffer, struct path path, uint64_t offset, size_t length) {
    int fd = open_file(path, O_RDONLY);
    if (fd < 0)
        return errno;
    int error = read_open_file(buffer, fd, offset, length);
    close(fd);
    return error;
}

static uint32_t label_crc(const struct journal_label *label) {
    size_t skipped = offsetof(struct journal_label, version);
    return crc32c(0, (const char *)label + skipped, sizeof *label - skipped);
}

int write_label(int fd, struct journal_label label) {
    label.magic = LABEL_MAGIC;
    label.version = JOURNAL_VERSION;
    label.crc = label_crc(&label);
    struct journal_label copies[] = {label, label};
    return write_at(fd, copies, sizeof copies, 0);
}

#define END_TEXT(array) ((array)[sizeof(array) - 1] = 0)

static int choose_copy(struct buffer copies, struct journal_label *label) {
    for (size_t at = 0; at + sizeof *label <= copies.length; at += sizeof *label) {
        memcpy(label, copies.bytes + at, sizeof *label);
        if (label->magic != LABEL_MAGIC || label->crc != label_crc(label))
            continue;
        END_TEXT(label->journal);
        END_TEXT(label->producer);
        END_TEXT(label->hub);
        END_TEXT(label->channel);
        return label->version == JOURNAL_VERSION ? 0 : JOURNAL_OTHER_VERSION;
    }
    return JOURNAL_NOT_OURS;
}

int journal_read_label(const char *text, struct journal_label *label) {
    struct path path;
    if ((size_t)snprintf(path.text, sizeof path.text, "%s", text) >= sizeof path.text)
        return ENAMETOOLONG;
    struct buffer copies = {0};
    int error = read_into(&copies, path, 0, JOURNAL_LABELS_BYTES);
    if (!error)
        error = choose_copy(copies, label);
    buffer_free(&copies);
    return error;
}
