/* Failing with a message, and telling the caller's observer what is going on. */
#pragma once

#include "base/common.h"
#include "stoker.h"

void error_set(stoker_error *error, stoker_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Puts "context: " before the message. */
void error_prefix(stoker_error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* `return FAIL(error, STOKER_INVALID, "...")`. A message is one line without a full stop. */
#define FAIL(error, status, ...) (error_set(error, status, __VA_ARGS__), status)
#define FAIL_MEMORY(error) FAIL(error, STOKER_NO_MEMORY, "out of memory")

/* Returns a failed status to the caller; only for functions that have nothing to clean up. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const stoker_status tried_status = (call);                                                 \
        if (tried_status != STOKER_OK)                                                             \
            return tried_status;                                                                   \
    } while (0)

/* `observer` may be NULL. */
void report(const stoker_observer *observer, stoker_log_level level, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Returns false if the observer cancels the task. */
bool report_progress(const stoker_observer *observer, const char *task, uint64_t done,
                     uint64_t total);
