/* cmocka, after the headers that it needs. */
#pragma once

#include "stoker.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

/* For a call that takes `&error`, a stoker_error in scope. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != STOKER_OK)                                                                   \
            fail_msg("%s: %s", #call, error.message);                                              \
    } while (0)

#define assert_fails(call, expected_status, words)                                                 \
    do {                                                                                           \
        assert_int_equal(call, expected_status);                                                   \
        if (!strstr(error.message, words))                                                         \
            fail_msg("\"%s\" is not in \"%s\"", words, error.message);                             \
    } while (0)
