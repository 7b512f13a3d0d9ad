/* A private folder of sealed files, which all models and processes share. It keeps them for a week
 * and within a size, and writes on a thread of its own. docs/cache.md describes the format. */
#pragma once

#include "engine/digest.h"
#include "engine/job.h"

typedef struct disk_store disk_store;

/* The other kinds of file are those of slot_kind. */
enum { CONVERSATION_FILE = SLOT_KINDS, FILE_KINDS };

typedef struct file_name {
    int kind;
    digest hash;
} file_name;

/* `owner` stands for the model and its settings. The bell rings whenever a write has ended. */
stoker_status disk_store_open(digest owner, uint64_t capacity, const stoker_observer *observer,
                              doorbell *bell, disk_store **opened, stoker_error *error);
/* Finishes the write in progress. */
void disk_store_close(disk_store *self);
const char *disk_store_folder(const disk_store *self);

bool disk_store_has(const disk_store *self, file_name name);
void disk_store_remove(const disk_store *self, file_name name);

/* Returns false if it has no use for the bytes, because they are not well formed. */
typedef bool content_taker(void *user, slice content);
/* Gives a file's content to `take` if its seal holds, and otherwise removes the file. */
bool disk_store_read(const disk_store *self, file_name name, content_taker *take, void *user);
/* The same for the owner's newest conversations, oldest first. */
void disk_store_read_conversations(const disk_store *self, size_t most, content_taker *take,
                                   void *user);

/* Files go in the order of their stamps, which are times as in file_info. */
int64_t disk_store_now(void);
/* Gives a file a new stamp. Returns false if there is none. */
bool disk_store_renew(const disk_store *self, file_name name, int64_t stamp);

bool disk_store_is_busy(disk_store *self);
void disk_store_wait(disk_store *self);
/* Starts a write while the store is not busy, and frees `content` when it is done. */
void disk_store_write(disk_store *self, file_name name, int64_t stamp, void *content, size_t size);

/* As stoker_disk_cache. The folder is put in `owner`. */
stoker_status disk_store_survey(bool clear, arena *owner, const char **folder, uint64_t *bytes,
                                stoker_error *error);
