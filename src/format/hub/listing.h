/* The files of a hub repository, and which of them make up one model. */
#pragma once

#include "base/json.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct hub_file {
    const char *path; /* relative, and never leading out of its folder */
    /* SHA-256 for a large file and Git's object name for a small one; NULL if it is unknown. */
    const char *checksum;
    uint64_t size;
} hub_file;

typedef ARRAY(hub_file) hub_listing;

bool is_hex_digest(const char *text, size_t digits);

/* Appends the files of a page of the hub's tree API, which must outlive the listing. Entries with
 * unsafe paths are left out. */
stoker_status listing_add_page(hub_listing *listing, const json *page, stoker_error *error);

/* Appends what the model needs to `chosen`: a GGUF with its shards in order, or the files of a
 * folder. `quant` is a word of a GGUF's name, or NULL for the usual choice. */
stoker_status listing_choose(const hub_listing *listing, const char *quant, hub_listing *chosen,
                             bool *is_folder, stoker_error *error);
