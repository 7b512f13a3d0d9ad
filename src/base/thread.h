/* Threads, locks and the clock. */
#pragma once

#include "base/error.h"

#include <pthread.h>

typedef pthread_t thread;
typedef pthread_mutex_t mutex;
typedef pthread_cond_t condition;

/* The thread takes no signals, so that they reach the program's own threads. */
stoker_status thread_start(thread *started, void *(*run)(void *), void *argument,
                           stoker_error *error);
void thread_join(thread running);
void thread_yield(void);

void mutex_init(mutex *lock);
void mutex_destroy(mutex *lock);
void mutex_lock(mutex *lock);
void mutex_unlock(mutex *lock);

void condition_init(condition *signal);
void condition_destroy(condition *signal);
void condition_wait(condition *signal, mutex *lock);
/* `deadline` is on clock_seconds. Returns false once it has passed. */
bool condition_wait_until(condition *signal, mutex *lock, double deadline);
void condition_wake_all(condition *signal);

/* Monotonic. */
double clock_seconds(void);
void clock_sleep(double seconds);
