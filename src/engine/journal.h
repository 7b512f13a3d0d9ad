/* The tokens of earlier requests, which outlast their pages. They lead to what is on disk, show
 * where a prompt departs from its predecessor, and give drafts earlier replies to copy. */
#pragma once

#include "engine/cache.h"
#include "engine/digest.h"
#include "engine/draft.h"

enum {
    MAX_JOURNAL_ENTRIES = 512,
    MAX_JOURNAL_TOKENS = 1 << 21,
    MAX_JOURNAL_REPLIES = 128,
    MAX_STOPS = MAX_MARKS + 1,
};

/* As it lies on disk. It has no padding. */
typedef struct conversation_record {
    char scope[72];
    int32_t count;
    int32_t settled; /* a later request that shares this many tokens takes its place */
    int32_t fork;    /* a stop where two prompts were seen to part, or 0; later forms inherit it */
    int32_t stop_count;
    int32_t stops[MAX_STOPS]; /* positions that deserve a snapshot, rising; the last is `count` */
    int32_t tokens[];
} conversation_record;

typedef struct journal_entry {
    struct journal_entry *next;
    struct journal_entry *replaced; /* a list of earlier forms, whose files are still on disk */
    conversation_record *record;
    uint64_t id;
    bool saved;
} journal_entry;

typedef struct journal_reply {
    digest_text scope;
    int32_t *tokens;
    int count;
} journal_reply;

/* Zeroed is empty. Without memory it forgets. */
typedef struct journal {
    journal_entry *entries; /* newest first */
    uint64_t last_id;
    journal_reply replies[MAX_JOURNAL_REPLIES]; /* a ring */
    size_t reply_count;
} journal;

void journal_free(journal *self);
/* Frees a list of entries. */
void journal_entries_free(journal_entry *list);

static inline size_t record_size(int count) {
    return sizeof(conversation_record) + (size_t)count * sizeof(int32_t);
}

/* Notes what an open sequence has computed. Unless it is a `guess` at a request, it takes the place
 * of its earlier forms. */
void journal_add(journal *self, const sequence *place, const int32_t *tokens, bool guess);
/* Takes in a record from disk as the newest. Returns false if it is not well formed. */
bool journal_import(journal *self, slice bytes);

/* The tokens at the start that an entry shares with a prompt; 0 in another scope. */
int journal_entry_common(const journal_entry *entry, const char *scope, const int32_t *tokens,
                         int count);
/* The most that any entry shares. */
int journal_common(const journal *self, const char *scope, const int32_t *tokens, int count);

/* What a prompt that resumes at `cached` reads for the second time. It sets no seconds or place. */
stoker_cache_miss journal_find_miss(const journal *self, const char *scope, const int32_t *tokens,
                                    int count, int cached);

/* `tokens` are the prompt and then the reply. */
void journal_add_reply(journal *self, const char *scope, const int32_t *tokens, int prompt_count,
                       int count);
/* Appends the latest replies of a scope, oldest first, each followed by -1. */
void journal_list_replies(const journal *self, const char *scope, token_run *text);
