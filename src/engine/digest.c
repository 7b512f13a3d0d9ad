#include "engine/digest.h"

#include <openssl/sha.h>

/* These calls are deprecated in favour of ones that allocate, and so can fail. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

digest digest_of(const void *data, size_t size) {
    digest hash;
    SHA256_CTX state;
    SHA256_Init(&state);
    SHA256_Update(&state, data, size);
    SHA256_Final(hash.bytes, &state);
    return hash;
}

digest_text digest_text_of(digest hash) {
    digest_text hex = {0};
    for (size_t i = 0; i < 2 * sizeof hash.bytes; i++)
        hex.text[i] = "0123456789abcdef"[hash.bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    return hex;
}
