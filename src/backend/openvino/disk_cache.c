#include "backend/openvino/disk_cache.h"

#include "base/file.h"
#include "base/paths.h"

#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#define SEAL_NAME ".seal"
enum { FORMAT_VERSION = 1, MOST_ENTRIES = 32 };
static const uint64_t most_bytes = (uint64_t)24 << 30;

/* A line for each file, with its size and hash. */
static stoker_status describe(arena *owner, const char *folder, buffer *seal, stoker_error *error) {
    const char **names;
    size_t count;
    TRY(folder_list(owner, folder, &names, &count, error));
    buffer_printf(seal, "version %d\n", FORMAT_VERSION);
    for (size_t i = 0; i < count; i++) {
        const char *path = arena_printf(owner, "%s/%s", folder, names[i]);
        file_map map;
        TRY(path ? file_map_open(path, &map, error) : FAIL_MEMORY(error));
        buffer_printf(seal, "%s %zu %016llx\n", names[i], map.size,
                      (unsigned long long)XXH3_64bits(map.data, map.size));
        file_map_close(&map);
    }
    return seal->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static bool matches_seal(arena *owner, const char *folder, const char *seal_path) {
    buffer sealed = {0}, found = {0};
    const bool matches = file_read(seal_path, &sealed, NULL) == STOKER_OK &&
                         describe(owner, folder, &found, NULL) == STOKER_OK &&
                         slice_equal(buffer_slice(&sealed), buffer_slice(&found));
    buffer_free(&sealed);
    buffer_free(&found);
    return matches;
}

static stoker_status open_entry(arena *owner, slice identity, const stoker_observer *observer,
                                cache_entry *entry, stoker_error *error) {
    const char *root;
    TRY(cache_folder_create(owner, "openvino", &root, error));
    const XXH128_hash_t hash = XXH3_128bits(identity.data, identity.size);
    const char *folder =
        arena_printf(owner, "%s/%016llx%016llx", root, (unsigned long long)hash.high64,
                     (unsigned long long)hash.low64);
    const char *seal_path = folder ? arena_printf(owner, "%s/" SEAL_NAME, folder) : NULL;
    if (!seal_path)
        return FAIL_MEMORY(error);
    if (matches_seal(owner, folder, seal_path)) {
        path_touch(folder);
        *entry = (cache_entry){folder, true};
        return STOKER_OK;
    }
    if (file_stat(seal_path).exists)
        report(observer, STOKER_LOG_WARNING, "%s is damaged, so the model is compiled again",
               folder);
    if (file_stat(folder).exists && !path_remove(folder))
        return FAIL(error, STOKER_IO, "%s: cannot be emptied", folder);
    TRY(folder_create(folder, FILE_PRIVATE, error));
    entry->folder = folder;
    return STOKER_OK;
}

cache_entry disk_cache_open(arena *owner, slice identity, const stoker_observer *observer) {
    cache_entry entry = {0};
    stoker_error error;
    if (open_entry(owner, identity, observer, &entry, &error) != STOKER_OK)
        report(observer, STOKER_LOG_WARNING, "compiled models are not cached: %s", error.message);
    return entry;
}

static int newer_first(const void *a, const void *b) {
    const int64_t first = file_stat(*(const char *const *)a).modified_ns;
    const int64_t second = file_stat(*(const char *const *)b).modified_ns;
    return (first < second) - (first > second);
}

static void evict(arena *owner, const char *kept) {
    const slice root = {kept, (size_t)(strrchr(kept, '/') - kept)};
    path_list entries = {0};
    paths_matching(owner, root, "/*", &entries);
    if (entries.count > 0)
        qsort(entries.items, entries.count, sizeof *entries.items, newer_first);
    uint64_t total = 0;
    for (size_t i = 0; i < entries.count; i++) {
        path_list files = {0};
        paths_matching(owner, slice_of(entries.items[i]), "/*", &files);
        for (size_t j = 0; j < files.count; j++)
            total += file_stat(files.items[j]).size;
        free(files.items);
        if ((total > most_bytes || i >= MOST_ENTRIES) && strcmp(entries.items[i], kept) != 0)
            path_remove(entries.items[i]);
    }
    free(entries.items);
}

void disk_cache_seal(arena *owner, const cache_entry *entry, const stoker_observer *observer) {
    buffer seal = {0};
    stoker_error error;
    const char *path = arena_printf(owner, "%s/" SEAL_NAME, entry->folder);
    stoker_status status =
        path ? describe(owner, entry->folder, &seal, &error) : FAIL_MEMORY(&error);
    if (status == STOKER_OK)
        status = file_write(path, FILE_REPLACE | FILE_PRIVATE, buffer_slice(&seal), &error);
    if (status != STOKER_OK) {
        report(observer, STOKER_LOG_WARNING, "the compiled model is not cached: %s", error.message);
        path_remove(entry->folder);
    }
    buffer_free(&seal);
    evict(owner, entry->folder);
}
