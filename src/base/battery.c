#include "base/battery.h"

#include "base/file.h"
#include "base/paths.h"

#include <stdlib.h>

static bool attribute_is(arena *owner, const char *supply, const char *name, const char *expected) {
    const char *path = arena_printf(owner, "%s/%s", supply, name);
    buffer text = {0};
    const bool same = path && file_read(path, &text, NULL) == STOKER_OK &&
                      slice_is(slice_trim(buffer_slice(&text)), expected);
    buffer_free(&text);
    return same;
}

bool battery_is_draining(const char *supplies) {
    arena memory = {0};
    path_list found = {0};
    paths_matching(&memory, slice_of(supplies), "/*", &found);
    bool draining = false;
    /* A mouse's battery has the scope "Device". */
    for (size_t i = 0; i < found.count && !draining; i++)
        draining = !attribute_is(&memory, found.items[i], "scope", "Device") &&
                   attribute_is(&memory, found.items[i], "status", "Discharging");
    free((void *)found.items);
    arena_free(&memory);
    return draining;
}
