#include "base/stand_in.h"

#include <ctype.h>

stoker_status refuse_stand_in(file_map map, stoker_error *error) {
    char lower[1024];
    const slice start = {lower, MIN(map.size, sizeof lower)};
    for (size_t i = 0; i < start.size; i++)
        lower[i] = (char)tolower(map.data[i]);

    const char *kind = NULL;
    if (map.size == 0)
        kind = "empty";
    else if (slice_find(start, SLICE("<!doctype html")) != NOT_FOUND ||
             slice_find(start, SLICE("<html")) != NOT_FOUND)
        kind = "an HTML page; download it again from the file's own link";
    else if (slice_find(start, SLICE("://git-lfs.")) != NOT_FOUND)
        kind = "a Git LFS pointer; fetch its contents with `git lfs pull`";
    return kind ? FAIL(error, STOKER_INVALID, "the file is %s", kind) : STOKER_OK;
}
