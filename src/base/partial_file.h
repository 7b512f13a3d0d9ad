/* Files that grow over several runs and are shared between processes, as downloads are. Every
 * message starts with the path. */
#pragma once

#include "base/error.h"

typedef struct partial_file partial_file;

/* Opens `path` for appending, and holds the lock file `lock_path` until it is closed. While another
 * process holds that, this succeeds and gives NULL. */
stoker_status partial_file_open(const char *path, const char *lock_path, partial_file **file,
                                stoker_error *error);
uint64_t partial_file_size(const partial_file *file);
stoker_status partial_file_append(partial_file *file, const void *data, size_t size,
                                  stoker_error *error);
stoker_status partial_file_clear(partial_file *file, stoker_error *error);
/* Makes the contents durable, then gives them their final name. */
stoker_status partial_file_publish(partial_file *file, const char *final_path, stoker_error *error);
/* Keeps what was written, unless that is nothing. */
void partial_file_close(partial_file *file);
