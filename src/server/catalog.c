#include "server/catalog.h"

#include "base/file.h"
#include "base/json.h"
#include "base/thread.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const double WAIT_STEP_SECONDS = 0.2;

/* A request that waits for a model. It lives on that request's stack. */
typedef struct waiter {
    struct waiter *next;
    bool answered;
    stoker_error outcome;
} waiter;

struct catalog_entry {
    catalog_entry *next;
    model_summary summary; /* its `state` is never MODEL_LOADING: see `wanted` */
    bool listed;           /* its file was there at the last look */
    int64_t modified_ns;   /* of the file that `summary` describes */
    stoker_model *model;
    int users;
    double last_used;
    bool closing;    /* takes no new users, and goes when the last has left */
    uint64_t wanted; /* its place in the line for loading, or 0 */
    waiter *waiters;

    stoker_model *text_model; /* under `text_lock`, with its users */
    int text_users;
};

struct catalog {
    const server_options *options;
    arena memory;
    catalog_entry *entries;
    uint64_t last_ticket;
    bool stopping;
    mutex lock;
    condition changed;
    thread keeper;
    mutex text_lock; /* held through a load, and never together with `lock` */
};

/* ---- Names and files ---- */

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

static bool is_model_file(const char *name) {
    return matches("*.gguf", name) && !matches("*mmproj*", name) &&
           (!matches("*-" DIGITS "-of-" DIGITS ".gguf", name) ||
            matches("*-00001-of-" DIGITS ".gguf", name));
}

const char *server_model_name(arena *owner, const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t begin = end;
    while (begin > 0 && path[begin - 1] != '/')
        begin--;
    if (matches("*[!/]-00001-of-" DIGITS ".gguf", path))
        end -= strlen("-00001-of-00000.gguf");
    else if (matches("*[!/].gguf", path))
        end -= strlen(".gguf");
    return arena_copy(owner, path + begin, end - begin);
}

/* What to load for a folder: the GGUF in it, or itself. NULL if it holds no model. */
static const char *model_in_folder(arena *scratch, const char *folder) {
    const char **names = NULL;
    size_t count = 0;
    const char *found = NULL;
    if (folder_list(scratch, folder, &names, &count, NULL) != STOKER_OK)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        if (is_model_file(names[i]))
            return arena_printf(scratch, "%s/%s", folder, names[i]);
        if (matches("*.safetensors", names[i]) || matches("openvino_model.xml", names[i]))
            found = folder;
    }
    return found;
}

static void add_entry(catalog *self, const char *name, const char *path) {
    catalog_entry **link = &self->entries;
    while (*link && strcmp((*link)->summary.name, name) != 0)
        link = &(*link)->next;
    if (*link && (*link)->listed)
        return; /* the first of two models with one name has it */
    catalog_entry *entry = *link ? *link : ARENA_NEW(&self->memory, catalog_entry, 1);
    if (*link && entry->model) { /* it stays what it was until it is unloaded */
        entry->listed = true;
        return;
    }
    const bool same_path = *link && strcmp((*link)->summary.path, path) == 0;
    name = *link ? entry->summary.name : arena_string(&self->memory, name);
    path = same_path ? entry->summary.path : arena_string(&self->memory, path);
    if (!entry || !name || !path)
        return;
    const int64_t modified_ns = file_stat(path).modified_ns;
    if (!same_path || modified_ns != entry->modified_ns) {
        entry->modified_ns = modified_ns;
        entry->summary =
            (model_summary){name, path, modified_ns / 1000000000, entry->summary.state};
    }
    entry->listed = true;
    *link = entry;
}

static stoker_status scan(catalog *self, stoker_error *error) {
    const server_options *options = self->options;
    arena scratch = {0};
    const char **names = NULL;
    size_t count = 0;
    stoker_status status = STOKER_OK;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next)
        entry->listed = false;
    if (options->model_path)
        add_entry(self, options->model_name, options->model_path);
    if (options->models_folder)
        status = folder_list(&scratch, options->models_folder, &names, &count, error);
    for (size_t i = 0; status == STOKER_OK && i < count; i++) {
        const char *path = arena_printf(&scratch, "%s/%s", options->models_folder, names[i]);
        const char *name = server_model_name(&scratch, names[i]);
        if (scratch.failed)
            break;
        if (file_stat(path).is_folder)
            path = model_in_folder(&scratch, path);
        else if (!is_model_file(names[i]))
            path = NULL;
        if (path)
            add_entry(self, name, path);
    }
    if (scratch.failed || self->memory.failed)
        status = FAIL_MEMORY(error);
    arena_free(&scratch);
    return status;
}

static bool is_offered(const catalog_entry *entry) {
    return entry->listed || entry->model;
}

static catalog_entry *find_named(const catalog *self, slice name) {
    for (catalog_entry *entry = self->entries; entry; entry = entry->next)
        if (is_offered(entry) && slice_is(name, entry->summary.name))
            return entry;
    return NULL;
}

static catalog_entry *find_tagged(const catalog *self, slice name) {
    const slice tag = SLICE(":latest"); /* Ollama's clients add it */
    catalog_entry *found = find_named(self, name);
    return found || !slice_ends_with(name, tag)
               ? found
               : find_named(self, slice_range(name, 0, name.size - tag.size));
}

static catalog_entry *find_only(const catalog *self, bool in_use) {
    catalog_entry *found = NULL;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next) {
        if (!is_offered(entry) || (in_use && entry->summary.state == MODEL_UNLOADED))
            continue;
        if (found)
            return NULL;
        found = entry;
    }
    return found;
}

catalog_entry *catalog_find(catalog *self, const char *name) {
    mutex_lock(&self->lock);
    catalog_entry *found = NULL;
    if (!name || !*name || !self->options->models_folder) {
        found = find_only(self, false);
        found = found ? found : find_only(self, true);
    } else if (!(found = find_tagged(self, slice_of(name)))) {
        scan(self, NULL);
        found = find_tagged(self, slice_of(name));
    }
    mutex_unlock(&self->lock);
    return found;
}

/* ---- The keeper's thread ---- */

static double sleep_time(const catalog *self, const catalog_entry *entry) {
    const double limit = self->options->sleep_seconds;
    return limit > 0 ? entry->last_used + limit : INFINITY;
}

static void unload(catalog *self, catalog_entry *entry) {
    stoker_model *model = entry->model;
    const bool sleeps = !entry->closing;
    entry->summary.state = sleeps ? MODEL_SLEEPING : MODEL_UNLOADED;
    entry->model = NULL;
    entry->closing = false;
    mutex_unlock(&self->lock);
    stoker_model_free(model);
    mutex_lock(&self->lock);
    report(&self->options->model.observer, STOKER_LOG_INFO, "unloaded %s%s", entry->summary.name,
           sleeps ? " until the next request" : "");
}

/* Closes the model that will be missed least. Returns false if none is loaded. */
static bool make_room(catalog *self) {
    catalog_entry *victim = NULL;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next) {
        if (entry->model &&
            (!victim || (victim->users && !entry->users) ||
             (!victim->users == !entry->users && entry->last_used < victim->last_used)))
            victim = entry;
    }
    if (victim)
        victim->closing = true;
    return victim != NULL;
}

static void remember_facts(model_summary *summary, const stoker_model_info *info) {
    snprintf(summary->architecture, sizeof summary->architecture, "%s", info->architecture);
    snprintf(summary->weight_type, sizeof summary->weight_type, "%s", info->weight_type);
    summary->size = info->file_size;
    summary->parameters = info->parameters;
    summary->vocabulary = info->vocabulary;
    summary->width = info->width;
    summary->context = info->context;
    summary->trained_context = info->trained_context;
    summary->parallel = info->parallel;
    summary->on_cpu = slice_ends_with(slice_of(info->device), SLICE("cpu"));
}

static void load(catalog *self, catalog_entry *entry) {
    stoker_model_options options = self->options->model;
    if (self->options->models_folder && self->options->models_max)
        options.memory /= (uint64_t)self->options->models_max;
    const char *path = entry->summary.path;
    stoker_model *model = NULL;
    stoker_error outcome = {0};
    mutex_unlock(&self->lock);
    outcome.status = stoker_model_load(path, &options, &model, &outcome);
    mutex_lock(&self->lock);
    if (outcome.status == STOKER_NO_MEMORY && make_room(self))
        return;

    entry->summary.failed = outcome.status != STOKER_OK;
    entry->closing = !entry->summary.failed && !entry->wanted; /* unloaded in the meantime */
    entry->wanted = 0;
    entry->summary.state = entry->summary.failed ? MODEL_UNLOADED : MODEL_LOADED;
    if (!entry->summary.failed) {
        entry->model = model;
        entry->last_used = clock_seconds();
        remember_facts(&entry->summary, stoker_model_get_info(model));
    } else if (!entry->waiters) {
        report(&options.observer, STOKER_LOG_WARNING, "%s", outcome.message);
    }
    /* The waiters become users here, so that the next in line cannot unload it before they wake. */
    for (; entry->waiters; entry->waiters = entry->waiters->next) {
        entry->waiters->answered = true;
        entry->waiters->outcome = outcome;
        entry->users += !entry->summary.failed;
    }
    condition_wake_all(&self->changed);
}

/* Does one piece of work, or waits until there may be one. */
static void keep(catalog *self) {
    catalog_entry *next = NULL;
    int loaded = 0;
    bool closing = false;
    double deadline = INFINITY;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next) {
        if (entry->model && entry->users == 0) {
            if (entry->closing || sleep_time(self, entry) <= clock_seconds()) {
                unload(self, entry);
                return;
            }
            deadline = MIN(deadline, sleep_time(self, entry));
        }
        loaded += entry->model != NULL;
        closing |= entry->closing;
        if (entry->wanted && (!next || entry->wanted < next->wanted))
            next = entry;
    }
    if (!next || closing)
        condition_wait_until(&self->changed, &self->lock, deadline);
    else if (!self->options->models_max || loaded < self->options->models_max)
        load(self, next);
    else
        make_room(self);
}

static void *run_keeper(void *argument) {
    catalog *self = argument;
    mutex_lock(&self->lock);
    while (!self->stopping)
        keep(self);
    mutex_unlock(&self->lock);
    return NULL;
}

static void destroy(catalog *self) {
    for (catalog_entry *entry = self->entries; entry; entry = entry->next)
        if (entry->model)
            stoker_model_free(entry->model);
    condition_destroy(&self->changed);
    mutex_destroy(&self->text_lock);
    mutex_destroy(&self->lock);
    arena_free(&self->memory);
    free(self);
}

stoker_status catalog_create(const server_options *options, catalog **created,
                             stoker_error *error) {
    catalog *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->options = options;
    mutex_init(&self->lock);
    mutex_init(&self->text_lock);
    condition_init(&self->changed);
    stoker_status status = scan(self, error);
    if (status == STOKER_OK)
        status = thread_start(&self->keeper, run_keeper, self, error);
    if (status == STOKER_OK)
        *created = self;
    else
        destroy(self);
    return status;
}

void catalog_free(catalog *self) {
    if (!self)
        return;
    mutex_lock(&self->lock);
    self->stopping = true;
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
    thread_join(self->keeper);
    destroy(self);
}

/* ---- Using models ---- */

static model_summary summarize(const catalog *self, const catalog_entry *entry) {
    model_summary summary = entry->summary;
    if (entry->model) {
        summary.stats = stoker_model_get_stats(entry->model);
        summary.sleeps_in = MAX(sleep_time(self, entry) - clock_seconds(), 0);
    } else if (entry->wanted) {
        summary.state = MODEL_LOADING;
        summary.failed = false;
    }
    return summary;
}

model_summary catalog_summarize(catalog *self, const catalog_entry *entry) {
    mutex_lock(&self->lock);
    const model_summary summary = summarize(self, entry);
    mutex_unlock(&self->lock);
    return summary;
}

static void describe(catalog *self, catalog_entry *entry) {
    model_summary *summary = &entry->summary;
    const char *path = summary->path;
    arena scratch = {0};
    char *text = NULL;
    const json *facts = NULL;
    mutex_unlock(&self->lock);
    if (stoker_inspect(path, &text, NULL) == STOKER_OK)
        json_parse(&scratch, slice_of(text), &facts, NULL);
    mutex_lock(&self->lock);
    if (facts && !summary->context) {
        const json *needs = json_get(facts, "needs");
        const stoker_model_info info = {
            .architecture = json_string(json_get(facts, "architecture"), ""),
            .weight_type = json_string(json_get(facts, "weight_type"), ""),
            .file_size = (uint64_t)json_integer(json_get(facts, "file_size"), 0),
            .parameters = (uint64_t)json_integer(json_get(facts, "parameters"), 0),
            .vocabulary = (int)json_integer(json_get(needs, "vocabulary"), 0),
            .width = (int)json_integer(json_get(needs, "width"), 0),
            .trained_context = (int)json_integer(json_get(needs, "trained_context"), 0),
        };
        remember_facts(summary, &info);
    }
    stoker_free(text);
    arena_free(&scratch);
}

model_summary *catalog_list(catalog *self, bool refresh, arena *owner, size_t *count) {
    mutex_lock(&self->lock);
    if (refresh) {
        scan(self, NULL);
        for (catalog_entry *entry = self->entries; entry; entry = entry->next)
            if (entry->listed && !entry->summary.architecture[0])
                describe(self, entry);
    }
    size_t total = 0;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next)
        total++;
    model_summary *summaries = ARENA_NEW(owner, model_summary, total);
    *count = 0;
    for (catalog_entry *entry = self->entries; entry; entry = entry->next)
        if (summaries && is_offered(entry))
            summaries[(*count)++] = summarize(self, entry);
    mutex_unlock(&self->lock);
    return summaries;
}

static bool is_open(const catalog_entry *entry) {
    return entry->model && !entry->closing;
}

static void want(catalog *self, catalog_entry *entry) {
    if (!is_open(entry) && !entry->wanted) {
        entry->wanted = ++self->last_ticket;
        condition_wake_all(&self->changed);
    }
}

static void stop_waiting(catalog_entry *entry, waiter *me) {
    waiter **link = &entry->waiters;
    while (*link != me)
        link = &(*link)->next;
    *link = me->next;
    me->answered = true;
    error_set(&me->outcome, STOKER_CANCELLED, "gave up waiting for the model");
}

stoker_status catalog_acquire(catalog *self, catalog_entry *entry, bool (*gives_up)(void *user),
                              void *user, stoker_model **model, stoker_error *error) {
    mutex_lock(&self->lock);
    waiter me = {.next = entry->waiters, .answered = is_open(entry)};
    if (me.answered)
        entry->users++;
    else
        entry->waiters = &me;
    want(self, entry);
    while (!me.answered) {
        if (gives_up && gives_up(user))
            stop_waiting(entry, &me);
        else
            condition_wait_until(&self->changed, &self->lock, clock_seconds() + WAIT_STEP_SECONDS);
    }
    if (me.outcome.status == STOKER_OK)
        *model = entry->model;
    else
        *error = me.outcome;
    mutex_unlock(&self->lock);
    return me.outcome.status;
}

stoker_model *catalog_acquire_loaded(catalog *self, catalog_entry *entry) {
    mutex_lock(&self->lock);
    stoker_model *model = is_open(entry) ? entry->model : NULL;
    entry->users += model != NULL;
    mutex_unlock(&self->lock);
    return model;
}

void catalog_release(catalog *self, catalog_entry *entry, bool used) {
    mutex_lock(&self->lock);
    entry->users--;
    if (used)
        entry->last_used = clock_seconds();
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
}

stoker_status catalog_acquire_text(catalog *self, catalog_entry *entry, stoker_model **model,
                                   stoker_error *error) {
    stoker_model_options options = self->options->model;
    options.text_only = true;
    options.observer = (stoker_observer){0};
    const char *path = catalog_summarize(self, entry).path;
    mutex_lock(&self->text_lock);
    const stoker_status status = entry->text_users
                                     ? STOKER_OK
                                     : stoker_model_load(path, &options, &entry->text_model, error);
    if (status == STOKER_OK) {
        entry->text_users++;
        *model = entry->text_model;
    }
    mutex_unlock(&self->text_lock);
    return status;
}

void catalog_release_text(catalog *self, catalog_entry *entry) {
    mutex_lock(&self->text_lock);
    if (--entry->text_users == 0)
        stoker_model_free(entry->text_model);
    mutex_unlock(&self->text_lock);
}

void catalog_load(catalog *self, catalog_entry *entry) {
    mutex_lock(&self->lock);
    want(self, entry);
    mutex_unlock(&self->lock);
}

void catalog_unload(catalog *self, catalog_entry *entry) {
    mutex_lock(&self->lock);
    entry->closing = entry->model != NULL;
    if (!entry->waiters)
        entry->wanted = 0;
    if (!entry->model)
        entry->summary.state = MODEL_UNLOADED;
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
}
