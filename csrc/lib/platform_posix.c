/* Implements platform.h with POSIX calls alone, as macOS needs. A sleeping reader polls the
 * word. */
#define _POSIX_C_SOURCE 200809L
#include "platform.h"

#if !PLATFORM_LINUX
#include <errno.h>
#include <time.h>
#include <unistd.h>

#define FIRST_NAP_NS 50000
#define LONGEST_NAP_NS 4000000

void platform_wait(_Atomic uint32_t *word, uint32_t expected, int64_t timeout_ns) {
    int64_t nap_ns = FIRST_NAP_NS;
    /* The load pairs with the exchange in wake_readers. */
    while (timeout_ns > 0 && atomic_load(word) == expected) {
        struct timespec nap = {0, nap_ns < timeout_ns ? nap_ns : timeout_ns};
        if (nanosleep(&nap, NULL) != 0)
            return;
        timeout_ns -= nap_ns;
        nap_ns = nap_ns * 2 < LONGEST_NAP_NS ? nap_ns * 2 : LONGEST_NAP_NS;
    }
}

void platform_wake_all(_Atomic uint32_t *word) {
    (void)word; /* Sleepers poll the word, and wake_readers has already changed it. */
}

int platform_reserve(int fd, int64_t size) {
    static const char zeros[65536];
    for (int64_t done = 0; done < size;) {
        size_t left = (size_t)(size - done);
        ssize_t written = pwrite(fd, zeros, left < sizeof zeros ? left : sizeof zeros, done);
        if (written >= 0)
            done += written;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

void platform_release_pages(void *from, void *to) {
    (void)from; /* POSIX cannot punch holes: a closed ring keeps its whole size */
    (void)to;
}
#endif
