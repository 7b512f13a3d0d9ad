/* The models that the server offers. One thread of its own loads and unloads them, one at a time;
 * any thread may call. A request's name is only ever compared with the names found on disk. */
#pragma once

#include "server/server.h"

typedef struct catalog catalog;
typedef struct catalog_entry catalog_entry; /* lives as long as the catalog */

typedef enum model_state {
    MODEL_UNLOADED,
    MODEL_LOADING,
    MODEL_LOADED,
    MODEL_SLEEPING
} model_state;

typedef struct model_summary {
    const char *name, *path;
    int64_t modified; /* seconds since 1970 */
    model_state state;
    bool failed; /* its last load did */

    /* Zero until it has been described or loaded. */
    char architecture[64], weight_type[32];
    uint64_t size, parameters;
    int vocabulary, width, trained_context;

    /* Zero until it has been loaded. */
    int context, parallel;

    /* Only while it is loaded. */
    bool on_cpu;
    double sleeps_in; /* seconds; infinite if it does not */
    stoker_model_stats stats;
} model_summary;

stoker_status catalog_create(const server_options *options, catalog **created, stoker_error *error);
/* Release every model first. */
void catalog_free(catalog *self);

/* Without a folder of models, any name finds the one model. A NULL name finds the only model, or
 * else the only one in use. Returns NULL if there is no such model. */
catalog_entry *catalog_find(catalog *self, const char *name);
model_summary catalog_summarize(catalog *self, const catalog_entry *entry);
/* With `refresh`, reads the folder again and describes the models that are new. A failure shows in
 * `owner->failed`. */
model_summary *catalog_list(catalog *self, bool refresh, arena *owner, size_t *count);

/* Waits until the model is loaded, and keeps it so until it is released. The wait ends with
 * STOKER_CANCELLED once `gives_up`, which may be NULL, says so. */
stoker_status catalog_acquire(catalog *self, catalog_entry *entry, bool (*gives_up)(void *user),
                              void *user, stoker_model **model, stoker_error *error);
/* The same if it is loaded already, and otherwise NULL. */
stoker_model *catalog_acquire_loaded(catalog *self, catalog_entry *entry);
/* Only a model that was `used` counts as not idle. */
void catalog_release(catalog *self, catalog_entry *entry, bool used);

/* The tokenizer and template without the weights. All who hold them at once share one copy. */
stoker_status catalog_acquire_text(catalog *self, catalog_entry *entry, stoker_model **model,
                                   stoker_error *error);
void catalog_release_text(catalog *self, catalog_entry *entry);

/* Neither waits. A model finishes its replies before it is unloaded. */
void catalog_load(catalog *self, catalog_entry *entry);
void catalog_unload(catalog *self, catalog_entry *entry);
