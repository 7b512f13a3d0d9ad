/* SHA-256, for names that nobody can make collide. */
#pragma once

#include "base/slice.h"

typedef struct digest {
    uint8_t bytes[32];
} digest;

typedef struct digest_text {
    char text[2 * sizeof(digest) + 1];
} digest_text;

digest digest_of(const void *data, size_t size);
digest_text digest_text_of(digest hash);
