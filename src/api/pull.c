#include "format/hub/hub.h"

#include <string.h>

stoker_status stoker_pull(const char *repository, bool refresh, const stoker_observer *observer,
                          char **path, stoker_error *error) {
    arena memory = {0};
    const char *found = NULL;
    *path = NULL;
    stoker_status status = hub_pull(&memory, repository, refresh, observer, &found, error);
    if (status == STOKER_OK && !(*path = strdup(found)))
        status = FAIL_MEMORY(error);
    arena_free(&memory);
    return status;
}
