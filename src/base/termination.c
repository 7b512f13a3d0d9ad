#include "base/termination.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>

static sem_t asked;

static void on_signal(int number) {
    (void)number;
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    sem_post(&asked);
}

void termination_watch(void) {
    sem_init(&asked, 0, 0);
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    /* A log whose reader has gone must not end the program. */
    signal(SIGPIPE, SIG_IGN);
}

void termination_wait(void) {
    while (sem_wait(&asked) && errno == EINTR)
        ;
}
