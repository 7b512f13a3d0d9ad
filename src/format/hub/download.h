/* Fetching one file: resumed, checked, and shared with other processes that want it too. */
#pragma once

#include "format/hub/http.h"
#include "format/hub/listing.h"

typedef struct download {
    const hub_file *file;
    const char *url;
    const char *path; /* the file gets this name only when it is whole and right */
    const char *partial_path, *lock_path;
    const stoker_observer *observer;
} download;

/* Does nothing if the file is there. `*code` is the last HTTP status, or 0. */
stoker_status download_file(http_client *client, const download *wanted, long *code,
                            stoker_error *error);
