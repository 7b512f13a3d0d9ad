#include "base/console.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool interrupted;

bool console_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

bool console_input_pending(void) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, 0) > 0 && (input.revents & POLLIN);
}

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

void console_catch_interrupts(void) {
    /* A write that it broke off would count as lost output. */
    const struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
}

bool console_take_interrupt(void) {
    return atomic_exchange(&interrupted, false);
}
