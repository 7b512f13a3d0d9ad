/* The counts and times of the latest replies, for /stats. It holds none of their text. */
#pragma once

#include "base/thread.h"

enum { RECENT_REPLIES = 256 };

typedef struct recent_reply {
    const char *model_name; /* the catalog's; NULL in an unused place */
    char scope[65];         /* a client sees only the replies to its own API key */
    stoker_usage usage;
} recent_reply;

typedef struct recent_replies {
    mutex lock;
    recent_reply items[RECENT_REPLIES];
    size_t next; /* the oldest, which the next replaces */
} recent_replies;

struct exchange;

void recent_add(const struct exchange *call, const stoker_usage *usage);
