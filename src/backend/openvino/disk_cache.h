/* Compiled models on disk. An entry is a folder of whatever OpenVINO wrote, sealed with a checksum,
 * because OpenVINO trusts what it imports. Failing to cache is never an error. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

typedef struct cache_entry {
    const char *folder; /* NULL if there is no cache */
    bool is_whole;      /* it was sealed and is undamaged; otherwise it is empty now */
} cache_entry;

/* `identity` is everything that the contents depend on. */
cache_entry disk_cache_open(arena *owner, stoker_text identity, const stoker_observer *observer);

/* Also removes the entries that were used longest ago, if all together are too large. */
void disk_cache_seal(arena *owner, const cache_entry *entry, const stoker_observer *observer);
