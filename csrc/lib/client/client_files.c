/* Finds a hub's files, and makes the C reader a member. hub/folder.py has the same rules. */
#include "client.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum pyobserver_status client_fail(pyobserver_reader *self, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->error, sizeof self->error, format, arguments);
    va_end(arguments);
    return PYOBSERVER_ERROR;
}

static enum pyobserver_status fail_with_errno(pyobserver_reader *self, const char *file_name) {
    return client_fail(self, "cannot use %s/%s: %s", self->folder, file_name, strerror(errno));
}

enum pyobserver_status client_refuse(pyobserver_reader *self, const char *file_name,
                                     const struct mapped_file *file, enum segment_status status) {
    if (status != SEGMENT_OTHER_LAYOUT)
        return client_fail(self, "%s/%s is damaged", self->folder, file_name);
    unsigned long long layout = atomic_load(&((struct segment_label *)file->memory)->layout);
    return client_fail(self, "%s/%s has layout version %llu: build with the sources of its release",
                       self->folder, file_name, layout);
}

/* Only private files are accepted. Another user who could write to one could also shrink it, which
 * would kill us with SIGBUS. */
static enum pyobserver_status open_private(pyobserver_reader *self, const char *file_name,
                                           int flags, int *fd, size_t *size) {
    struct stat status;
    const char *path = *file_name ? file_name : self->folder;
    *fd = openat(*file_name ? self->folder_fd : AT_FDCWD, path,
                 flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (*fd < 0 || fstat(*fd, &status) != 0)
        return errno == ENOENT ? PYOBSERVER_TIMEOUT : fail_with_errno(self, file_name);
    *size = (size_t)status.st_size;
    if (status.st_uid == geteuid() && !(status.st_mode & 077))
        return PYOBSERVER_OK;
    return client_fail(self, "refusing %s/%s, which is not this user's alone", self->folder,
                       file_name);
}

enum pyobserver_status client_map(pyobserver_reader *self, const char *file_name, bool writable,
                                  struct mapped_file *file) {
    *file = (struct mapped_file){.fd = -1};
    enum pyobserver_status status =
        open_private(self, file_name, writable ? O_RDWR : O_RDONLY, &file->fd, &file->size);
    if (status == PYOBSERVER_OK) {
        int access = PROT_READ | (writable ? PROT_WRITE : 0);
        void *memory = mmap(NULL, file->size, access, MAP_SHARED, file->fd, 0);
        if (memory == MAP_FAILED)
            status = fail_with_errno(self, file_name);
        else
            file->memory = memory;
    }
    if (status != PYOBSERVER_OK)
        client_unmap(file);
    return status;
}

static void close_if_open(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void client_unmap(struct mapped_file *file) {
    if (file->memory)
        munmap(file->memory, file->size);
    file->memory = NULL;
    close_if_open(&file->fd);
}

enum pyobserver_status client_list(pyobserver_reader *self, const char *start, const char *end,
                                   client_visit *visit) {
    int fd = openat(self->folder_fd, ".", O_RDONLY | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    enum pyobserver_status status = folder ? PYOBSERVER_TIMEOUT : fail_with_errno(self, "");
    size_t before = strlen(start), after = strlen(end);
    for (struct dirent *entry; status == PYOBSERVER_TIMEOUT && (entry = readdir(folder));) {
        const char *name = entry->d_name;
        char middle[MEMBER_BYTES] = "";
        size_t length =
            /* The subtraction wraps around for a name that is too short, and the check below
             * refuses that. */
            strlen(name) - before - after;
        if (length < sizeof middle && strncmp(name, start, before) == 0 &&
            strcmp(name + before + length, end) == 0)
            status = visit(self, name, memcpy(middle, name + before, length));
    }
    if (folder)
        closedir(folder);
    else
        close_if_open(&fd);
    return status;
}

/* A sweeper removes a control file that nobody has locked. So once we hold the lock, we check that
 * the file still exists. */
static enum pyobserver_status join_channel(pyobserver_reader *self, const char *file_name,
                                           const char *id) {
    struct mapped_file *control = &self->control;
    enum pyobserver_status status = client_map(self, file_name, true, control);
    if (status != PYOBSERVER_OK)
        return status;
    enum segment_status found = channel_check(control->memory, control->size);
    struct stat now;
    if (found != SEGMENT_OK)
        status = client_refuse(self, file_name, control, found);
    else if (flock(control->fd, LOCK_SH | LOCK_NB) != 0 || fstat(control->fd, &now) != 0 ||
             !now.st_nlink)
        status = PYOBSERVER_TIMEOUT;
    if (status == PYOBSERVER_OK)
        strncat(self->channel_name, id, 12);
    else
        client_unmap(control);
    return status;
}

/* This file tells producers that we exist, and makes sweepers keep the rings that we have yet to
 * map. */
static enum pyobserver_status make_own_file(pyobserver_reader *self) {
    char draft[FILE_NAME_BYTES];
    for (;;) {
        unsigned long long unique = 0;
        if (getentropy(&unique, 6) != 0)
            return fail_with_errno(self, "");
        snprintf(draft, sizeof draft, "%s.%d-%012llx.new", self->channel_name, (int)getpid(),
                 unique);
        snprintf(self->own_name, sizeof self->own_name, "%.*sreader", (int)strlen(draft) - 3,
                 draft);
        self->own_fd = openat(self->folder_fd, draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (self->own_fd < 0 || write(self->own_fd, &(uint64_t){0}, 8) != 8)
            return fail_with_errno(self, draft);
        if (flock(self->own_fd, LOCK_EX | LOCK_NB) == 0 &&
            renameat(self->folder_fd, draft, self->folder_fd, self->own_name) == 0)
            return PYOBSERVER_OK;
        /* Until it was locked it looked abandoned, and a sweeper may have taken it. */
        if (errno != EWOULDBLOCK && errno != ENOENT)
            return fail_with_errno(self, draft);
        close_if_open(&self->own_fd);
    }
}

static void name_folder(pyobserver_reader *self) {
    const char *chosen = getenv("PYOBSERVER_DIR"), *temporary = getenv("TMPDIR");
    const char *parent = access("/dev/shm", F_OK) == 0 ? "/dev/shm"
                         : temporary                   ? temporary
                                                       : "/tmp";
    if (chosen && *chosen)
        snprintf(self->folder, sizeof self->folder, "%s", chosen);
    else
        snprintf(self->folder, sizeof self->folder, "%s/pyobserver-%u", parent,
                 (unsigned)geteuid());
}

enum pyobserver_status client_join(pyobserver_reader *self, const char *name) {
    static const char legal[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
    size_t length = strlen(name), size;
    if (length - 1 >= 100 || strspn(name, legal) != length || strchr(".-", name[0]))
        return client_fail(self, "a hub's name is 1 to 100 letters, digits, '_', '.' and '-'");
    name_folder(self);
    close_if_open(&self->folder_fd);
    snprintf(self->channel_name, sizeof self->channel_name, "%s@", name);
    enum pyobserver_status status =
        open_private(self, "", O_RDONLY | O_DIRECTORY, &self->folder_fd, &size);
    if (status == PYOBSERVER_OK)
        status = client_list(self, self->channel_name, ".hub", join_channel);
    if (status == PYOBSERVER_TIMEOUT)
        client_fail(self, "there is no hub '%s' in %s", name, self->folder);
    return status == PYOBSERVER_OK ? make_own_file(self) : status;
}

void client_leave(pyobserver_reader *self) {
    if (self->own_fd >= 0)
        unlinkat(self->folder_fd, self->own_name, 0);
    close_if_open(&self->own_fd);
    client_unmap(&self->control);
    close_if_open(&self->folder_fd);
}
