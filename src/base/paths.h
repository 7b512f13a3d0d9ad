/* Finding, moving and removing files. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

typedef ARRAY(const char *) path_list;

/* Appends the paths that are `folder` followed by a match of the shell `pattern`, in falling order,
 * which puts higher versions first. Returns false when memory runs out. */
bool paths_matching(arena *owner, slice folder, const char *pattern, path_list *paths);

/* The folder of the running program, or an empty slice. */
slice program_folder(arena *owner);

/* These return false on failure. */
bool path_rename(const char *from, const char *to);
/* Removes a file, or a folder with all that is in it. Follows no links. */
bool path_remove(const char *path);
/* Sets the time of its last change to now. */
bool path_touch(const char *path);
/* The same for a time as in file_info. */
bool path_set_time(const char *path, int64_t modified_ns);

/* The bytes that can still be written where `path` lies, or UINT64_MAX if that is not known. */
uint64_t path_free_space(const char *path);
