#include "engine/disk_store.h"

stoker_status stoker_disk_cache(bool clear, char **folder, uint64_t *bytes, stoker_error *error) {
    arena memory = {0};
    const char *path;
    stoker_status status = disk_store_survey(clear, &memory, &path, bytes, error);
    if (status == STOKER_OK && !(*folder = strdup(path)))
        status = FAIL_MEMORY(error);
    arena_free(&memory);
    return status;
}
