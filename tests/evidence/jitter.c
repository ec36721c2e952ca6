/* For LD_PRELOAD: pauses threads at random, at the calls where a busy machine would stop them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_PAUSE_NS 60000000

/* Declares `real` as the function that ours stands in front of. */
#define REAL(name)                                                                                 \
    static __typeof__(name) *real;                                                                 \
    if (!real)                                                                                     \
    real = dlsym(RTLD_NEXT, #name)

/* The kernel's random numbers need no lock, and differ between a fork's parent and child. */
static void pause_once_in(unsigned calls) {
    int error = errno;
    unsigned drawn[2];
    if (getrandom(drawn, sizeof drawn, 0) > 0 && drawn[0] % calls == 0)
        nanosleep(&(struct timespec){.tv_nsec = drawn[1] % LONGEST_PAUSE_NS}, NULL);
    errno = error;
}

static void after_fork(void) {
    pause_once_in(2);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, after_fork, after_fork);
}

struct start {
    void *(*function)(void *);
    void *argument;
};

static void *run_thread(void *given) {
    struct start start = *(struct start *)given;
    free(given);
    pause_once_in(4);
    void *result = start.function(start.argument);
    pause_once_in(4);
    return result;
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
                   void *argument) {
    REAL(pthread_create);
    struct start *start = malloc(sizeof *start);
    *start = (struct start){function, argument};
    int result = real(thread, attributes, run_thread, start);
    pause_once_in(10);
    return result;
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    REAL(sem_clockwait);
    int result = real(semaphore, clock, deadline);
    pause_once_in(30);
    return result;
}

int poll(struct pollfd *files, nfds_t count, int timeout_ms) {
    REAL(poll);
    int result = real(files, count, timeout_ms);
    if (timeout_ms)
        pause_once_in(60);
    return result;
}

int flock(int fd, int operation) {
    REAL(flock);
    int result = real(fd, operation);
    pause_once_in(300);
    return result;
}

int rename(const char *from, const char *to) {
    REAL(rename);
    int result = real(from, to);
    pause_once_in(30);
    return result;
}

ssize_t write(int fd, const void *bytes, size_t count) {
    REAL(write);
    ssize_t result = real(fd, bytes, count);
    pause_once_in(500);
    return result;
}
