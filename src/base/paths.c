#include "base/paths.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

bool paths_matching(arena *owner, slice folder, const char *pattern, path_list *paths) {
    buffer whole = {0};
    for (size_t i = 0; i < folder.size; i++) {
        if (strchr("*?[\\", folder.data[i]))
            buffer_append_char(&whole, '\\');
        buffer_append_char(&whole, folder.data[i]);
    }
    buffer_append_string(&whole, pattern);
    bool fits = !whole.failed;
    glob_t found;
    if (fits && glob(whole.data, 0, NULL, &found) == 0) {
        for (size_t i = found.gl_pathc; fits && i--;) {
            const char *path = arena_string(owner, found.gl_pathv[i]);
            fits = path && ARRAY_PUSH(paths, path);
        }
        globfree(&found);
    }
    buffer_free(&whole);
    return fits;
}

slice program_folder(arena *owner) {
    char *program = realpath("/proc/self/exe", NULL);
    const char *copy = program ? arena_string(owner, program) : NULL;
    free(program);
    return (slice){copy, copy ? (size_t)(strrchr(copy, '/') - copy) : 0};
}

bool path_rename(const char *from, const char *to) {
    return rename(from, to) == 0;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

bool path_remove(const char *path) {
    enum { OPEN_FOLDERS = 8 };
    return nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) == 0;
}

bool path_touch(const char *path) {
    return utimensat(AT_FDCWD, path, NULL, 0) == 0;
}

bool path_set_time(const char *path, int64_t modified_ns) {
    const struct timespec moment = {modified_ns / 1000000000, modified_ns % 1000000000};
    return utimensat(AT_FDCWD, path, (struct timespec[]){moment, moment}, 0) == 0;
}

uint64_t path_free_space(const char *path) {
    struct statvfs found;
    const bool known = statvfs(path, &found) == 0 && found.f_blocks > 0;
    return known ? (uint64_t)found.f_bavail * found.f_frsize : UINT64_MAX;
}
