/* The few calls that differ between Linux and other POSIX systems. */
#ifndef PYOBSERVER_PLATFORM_H
#define PYOBSERVER_PLATFORM_H

#include <stdatomic.h>
#include <stdint.h>

/* Define PYOBSERVER_POSIX to build and test the portable path on Linux. */
#if defined(__linux__) && !defined(PYOBSERVER_POSIX)
#define PLATFORM_LINUX 1
#else
#define PLATFORM_LINUX 0
#endif

/* Sleep while `*word` is `expected`, for at most `timeout_ns`. A signal ends it early. */
void platform_wait(_Atomic uint32_t *word, uint32_t expected, int64_t timeout_ns);
void platform_wake_all(_Atomic uint32_t *word);

/* Allocate all `size` bytes of a new file, so that no store to its mapping can raise SIGBUS.
 * Returns 0 or an errno. */
int platform_reserve(int fd, int64_t size);

/* Free the whole pages between two addresses of a shared mapping, where the system can. */
void platform_release_pages(void *from, void *to);

#endif
