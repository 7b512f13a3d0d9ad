/* The prefix cache on disk. A page or state is a file named after all the tokens that lead up to
 * it, so conversations share their common start, and a new turn writes only what it added. */
#pragma once

#include "engine/job.h"
#include "engine/journal.h"
#include "engine/link.h"

typedef struct archive archive;

/* What it works on. All of it outlives the archive, and belongs to the thread that calls it. */
typedef struct archive_setup {
    device_link *link;
    cache *pages;
    journal *history;
    doorbell *bell; /* rings when archive_save_next can go on */
    uint64_t capacity;
} archive_setup;

/* Adds the conversations on disk to the journal. */
stoker_status archive_open(const archive_setup *setup, archive **opened, stoker_error *error);
void archive_close(archive *self);
const char *archive_folder(const archive *self);

/* Brings the start of a prompt into the cache, if the disk has clearly more of it than `match`.
 * There must be room for one more sequence. Returns false if the cache has not changed. */
bool archive_restore(archive *self, const char *scope, const int32_t *tokens, int count,
                     const cache_match *match);

bool archive_has_work(const archive *self);
/* Starts to write one more file, unless the last is still on its way. It never waits for the disk,
 * and the cache may change between calls. */
void archive_save_next(archive *self);
/* Saves all that is left, and waits for it. */
void archive_flush(archive *self);

/* Removes every conversation that could have given a prompt its first `count` tokens. */
void archive_forget(archive *self, const char *scope, const int32_t *tokens, int count);
