/* Files and folders. Every message starts with the path. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/error.h"

typedef struct file_info {
    bool exists, is_folder;
    uint64_t size;
    int64_t modified_ns;
} file_info;

/* Follows links. */
file_info file_stat(const char *path);

/* Appends the whole file, or standard input if `path` is NULL. */
stoker_status file_read(const char *path, buffer *contents, stoker_error *error);

/* A read-only mapping. An empty file has NULL `data`. */
typedef struct file_map {
    const uint8_t *data;
    size_t size;
} file_map;

stoker_status file_map_open(const char *path, file_map *map, stoker_error *error);
void file_map_close(file_map *map);
/* Stops counting a range of a mapping against this process. It stays readable. */
void file_map_release(const void *data, size_t size);

/* Writes a file that appears under its name only when it is whole. The first failure is kept, and
 * reported by file_writer_commit. */
typedef struct file_writer file_writer;

enum {
    FILE_REPLACE = 1,  /* without it, an existing file is an error */
    FILE_PRIVATE = 2,  /* readable by its owner only */
    FILE_UNSYNCED = 4, /* a power cut may leave it damaged, so it needs a checksum of its own */
};

stoker_status file_writer_open(const char *path, unsigned flags, file_writer **writer,
                               stoker_error *error);
/* Returns false once anything has failed. */
bool file_writer_append(file_writer *writer, const void *data, size_t size);
/* Both free the writer. */
stoker_status file_writer_commit(file_writer *writer, stoker_error *error);
void file_writer_discard(file_writer *writer);

/* The same in one call. */
stoker_status file_write(const char *path, unsigned flags, slice contents, stoker_error *error);

/* Makes `path` a symbolic link in one step, replacing what was there. */
stoker_status file_link(const char *path, const char *target, stoker_error *error);
void file_remove(const char *path);

/* Makes parents too. An existing folder is fine. */
stoker_status folder_create(const char *path, unsigned flags, stoker_error *error);
/* Sorted names, without those that start with a dot. */
stoker_status folder_list(arena *owner, const char *path, const char ***names, size_t *count,
                          stoker_error *error);

/* $XDG_CACHE_HOME or its default. NULL if the user has no home. */
const char *user_cache_folder(arena *owner);
/* Makes the private folder `stoker/<name>` inside it. */
stoker_status cache_folder_create(arena *owner, const char *name, const char **path,
                                  stoker_error *error);
