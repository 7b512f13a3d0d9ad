#include "base/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <time.h>

stoker_status thread_start(thread *started, void *(*run)(void *), void *argument,
                           stoker_error *error) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* A fault is the thread's own, and blocking it would only hide it from a debugger. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const int cause = pthread_create(started, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (cause)
        return FAIL(error, STOKER_NO_MEMORY, "cannot start a thread: %s", strerror(cause));
    return STOKER_OK;
}

void thread_join(thread running) {
    pthread_join(running, NULL);
}

void thread_yield(void) {
    sched_yield();
}

void mutex_init(mutex *lock) {
    pthread_mutex_init(lock, NULL);
}

void mutex_destroy(mutex *lock) {
    pthread_mutex_destroy(lock);
}

void mutex_lock(mutex *lock) {
    pthread_mutex_lock(lock);
}

void mutex_unlock(mutex *lock) {
    pthread_mutex_unlock(lock);
}

void condition_init(condition *signal) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(signal, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_destroy(condition *signal) {
    pthread_cond_destroy(signal);
}

void condition_wait(condition *signal, mutex *lock) {
    pthread_cond_wait(signal, lock);
}

static struct timespec timespec_of(double seconds) {
    const double bounded = CLAMP(seconds, 0, 1e15);
    const time_t whole = (time_t)bounded;
    return (struct timespec){whole, (long)((bounded - (double)whole) * 1e9)};
}

bool condition_wait_until(condition *signal, mutex *lock, double deadline) {
    const struct timespec until = timespec_of(deadline);
    return pthread_cond_timedwait(signal, lock, &until) != ETIMEDOUT;
}

void condition_wake_all(condition *signal) {
    pthread_cond_broadcast(signal);
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void clock_sleep(double seconds) {
    const struct timespec span = timespec_of(seconds);
    nanosleep(&span, NULL);
}
