/* For LD_PRELOAD: a disk under $FAULTY_FOLDER that fails as the test sets the variables below,
 * and shared memory of a limited size. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

_Atomic long write_errno, sync_errno, is_read_only, is_hung, write_delay_us;
_Atomic long steps_to_live; /* The process is killed in that many changes of the folder. */
_Atomic long memory_bytes;  /* the size of $PYOBSERVER_DIR */

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static bool is_faulty(const char *path) {
    const char *folder = getenv("FAULTY_FOLDER");
    return folder && !strncmp(path, folder, strlen(folder));
}

static bool is_faulty_fd(int fd) {
    char link[32], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && is_faulty(path);
}

static int fail(long code) {
    errno = (int)code;
    return -1;
}

static bool is_last_step(void) {
    return steps_to_live && !--steps_to_live;
}

static bool refuses_change(const char *path) {
    if (is_faulty(path) && is_last_step())
        raise(SIGKILL);
    return is_faulty(path) && is_read_only;
}

ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset) {
    if (!is_faulty_fd(fd))
        return REAL(pwrite)(fd, bytes, length, offset);
    while (is_hung)
        usleep(1000);
    usleep((useconds_t)write_delay_us);
    if (is_last_step() && REAL(pwrite)(fd, bytes, length / 2, offset) >= 0)
        raise(SIGKILL);
    long code = write_errno;
    return code ? fail(code) : REAL(pwrite)(fd, bytes, length, offset);
}

int fsync(int fd) {
    long code = sync_errno;
    return code && is_faulty_fd(fd) ? fail(code) : REAL(fsync)(fd);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    return flags & O_ACCMODE && refuses_change(path) ? fail(EROFS) : REAL(open)(path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

int rename(const char *from, const char *to) {
    return refuses_change(from) ? fail(EROFS) : REAL(rename)(from, to);
}

int unlink(const char *path) {
    return refuses_change(path) ? fail(EROFS) : REAL(unlink)(path);
}

static long free_memory(void) {
    long left = memory_bytes;
    DIR *folder = opendir(getenv("PYOBSERVER_DIR"));
    struct stat status;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (!fstatat(dirfd(folder), entry->d_name, &status, 0))
            left -= status.st_blocks * 512;
    closedir(folder);
    return left > 0 ? left : 0;
}

int posix_fallocate(int fd, off_t offset, off_t length) {
    bool is_full = memory_bytes && length > free_memory();
    return is_full ? ENOSPC : REAL(posix_fallocate)(fd, offset, length);
}

int statvfs64(const char *path, struct statvfs64 *space) {
    int result = REAL(statvfs64)(path, space);
    if (!result && memory_bytes)
        space->f_bavail = (unsigned long)free_memory() / space->f_frsize;
    return result;
}
