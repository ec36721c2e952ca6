/* Implements platform.h for Linux. */
#define _GNU_SOURCE
#include "platform.h"

#if PLATFORM_LINUX
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void platform_wait(_Atomic uint32_t *word, uint32_t expected, int64_t timeout_ns) {
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    /* FUTEX_WAIT_PRIVATE would not do, since the waker is another process. */
    syscall(SYS_futex, word, FUTEX_WAIT, expected, &timeout, NULL, 0);
}

void platform_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int platform_reserve(int fd, int64_t size) {
    int error;
    while ((error = posix_fallocate(fd, 0, size)) == EINTR)
        continue;
    return error;
}

void platform_release_pages(void *from, void *to) {
    uintptr_t mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    uintptr_t first = ((uintptr_t)from + mask) & ~mask, last = (uintptr_t)to & ~mask;
    if (first < last)
        madvise((void *)first, last - first, MADV_REMOVE);
}
#endif
