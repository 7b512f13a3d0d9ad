#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Messages quote files and requests, which must not break the line or steer a terminal. */
static void blank_controls(char *text) {
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            *text = ' ';
}

void error_set(stoker_error *error, stoker_status status, const char *format, ...) {
    if (!error)
        return;
    /* The arguments may point into the message that this replaces. */
    stoker_error made = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.message, sizeof made.message, format, arguments);
    va_end(arguments);
    blank_controls(made.message);
    *error = made;
}

void error_prefix(stoker_error *error, const char *format, ...) {
    if (!error)
        return;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_set(error, error->status, "%s: %s", context, error->message);
}

void report(const stoker_observer *observer, stoker_log_level level, const char *format, ...) {
    if (!observer || !observer->log)
        return;
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    blank_controls(line);
    observer->log(observer->user, level, line);
}

bool report_progress(const stoker_observer *observer, const char *task, uint64_t done,
                     uint64_t total) {
    return !observer || !observer->progress ||
           observer->progress(observer->user, task, done, total);
}
