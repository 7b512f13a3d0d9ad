/* Models from a Hugging Face hub, kept in the cache that its own client uses. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

/* As stoker_pull, with `*path` and all else allocated in `owner`. */
stoker_status hub_pull(arena *owner, const char *repository, bool refresh,
                       const stoker_observer *observer, const char **path, stoker_error *error);
