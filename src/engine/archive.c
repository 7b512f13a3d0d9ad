#include "engine/archive.h"

#include "base/build_id.h"
#include "engine/disk_store.h"

#include <stdlib.h>

enum {
    WORTH_SAVING = 4 * PAGE_TOKENS,
    WORTH_RESTORING = PAGE_TOKENS,
    MOST_TRIES = 8,       /* of snapshots whose files may be gone */
    STAMP_STEP_NS = 1000, /* a conversation's later files are older, so that they go first */
};

/* One file of a conversation. */
typedef struct item {
    file_name name;
    int end;  /* the tokens that name it */
    int stop; /* where the cache must resume to have it; 0 for a page that any later point has */
} item;

typedef ARRAY(item) item_list;

/* A conversation, with the hash of each whole number of its pages. */
typedef struct chain {
    const conversation_record *record;
    digest *links;
} chain;

struct archive {
    archive_setup setup;
    const engine_plan *plan;
    digest identity;
    disk_store *store;

    /* The entry that is being saved. */
    uint64_t saving;
    item_list items;
    size_t next_item;
    int64_t stamp;
};

/* ---- Names ---- */

static void append_rotations(const graph *model, buffer *out) {
    for (const node *each = model->nodes.items; each != model->nodes.items + model->nodes.count;
         each++) {
        if (each->kind != OP_ATTENTION)
            continue;
        const rope *form = &each->attention.rope;
        buffer_printf(out, "%d %a ", model->caches.items[each->attention.cache].window,
                      form->magnitude);
        for (int i = 0; i < form->pairs; i++)
            buffer_append(out, &form->frequencies[i], sizeof(float));
    }
}

/* All that the bytes of a page depend on. The context is not part of it, since it changes with free
 * memory; but some families choose their rotations and windows by it. */
static stoker_status identify(const engine_plan *plan, digest *identity, stoker_error *error) {
    const backend_options *options = &plan->options;
    const backend_footprint *costs = &plan->footprint;
    const device *target = &plan->target;
    if (!build_id().size || !options->model_fingerprint)
        return FAIL(error, STOKER_UNSUPPORTED, "the build or the model cannot be identified");
    buffer text = {0};
    buffer_append_slice(&text, build_id());
    const char *const words[] = {target->name,     target->description, target->driver,
                                 target->features, costs->key_type,     costs->value_type,
                                 options->isa,     options->requantize};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        buffer_printf(&text, "%s\n", words[i] ? words[i] : "");
    for (const char *const *property = options->properties; property && *property; property++)
        buffer_printf(&text, "%s\n", *property);
    buffer_append(&text, &options->model_fingerprint, sizeof options->model_fingerprint);
    buffer_append(&text, costs->saved, sizeof costs->saved);
    buffer_append(&text, &costs->saved_form, sizeof costs->saved_form);
    append_rotations(plan->model, &text);
    *identity = digest_of(text.data, text.size);
    const bool failed = text.failed;
    buffer_free(&text);
    return failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static digest extend(digest before, const void *data, size_t size) {
    uint8_t both[sizeof before + PAGE_TOKENS * sizeof(int32_t)];
    memcpy(both, &before, sizeof before);
    memcpy(both + sizeof before, data, size);
    return digest_of(both, sizeof before + size);
}

/* free() `links`, which is NULL if memory ran out. */
static chain chain_of(const archive *self, const conversation_record *record) {
    const size_t pages = (size_t)record->count / PAGE_TOKENS;
    digest *links = calloc(pages + 1, sizeof *links);
    if (links)
        links[0] = extend(self->identity, record->scope, sizeof record->scope);
    for (size_t i = 0; links && i < pages; i++)
        links[i + 1] =
            extend(links[i], record->tokens + i * PAGE_TOKENS, PAGE_TOKENS * sizeof(int32_t));
    return (chain){record, links};
}

static file_name name_of(const chain *path, int kind, int end) {
    const int rest = end % PAGE_TOKENS;
    const digest whole = path->links[end / PAGE_TOKENS];
    return (file_name){kind, rest ? extend(whole, path->record->tokens + end - rest,
                                           (size_t)rest * sizeof(int32_t))
                                  : whole};
}

static bool is_whole_page(const item *file) {
    return file->name.kind == SLOT_FULL_PAGE && file->end % PAGE_TOKENS == 0;
}

/* Appends the files that resuming at `stop` takes, less the whole pages before `first_page`. */
static bool list_stop(const archive *self, const chain *path, int first_page, int stop,
                      item_list *items) {
    const uint64_t *sizes = self->plan->footprint.saved;
    for (int kind = SLOT_FULL_PAGE; kind <= SLOT_WINDOW_PAGE; kind++) {
        int page =
            kind == SLOT_FULL_PAGE ? first_page : cache_window_start(self->setup.pages, stop);
        for (; sizes[kind] && page * PAGE_TOKENS < stop; page++) {
            const int end = MIN((page + 1) * PAGE_TOKENS, stop);
            if (!ARRAY_PUSH(items, (item){name_of(path, kind, end), end,
                                          kind == SLOT_FULL_PAGE ? 0 : stop}))
                return false;
        }
    }
    return !sizes[SLOT_STATE] ||
           ARRAY_PUSH(items, (item){name_of(path, SLOT_STATE, stop), stop, stop});
}

/* A model that can resume anywhere needs only the last stop. */
static int first_stop(const archive *self, const conversation_record *record) {
    return self->plan->cache.snapshots ? 0 : record->stop_count - 1;
}

/* All the files of a conversation, its own last. Without memory there are none. */
static void list_conversation(const archive *self, const conversation_record *record,
                              item_list *items) {
    const chain path = chain_of(self, record);
    bool listed = path.links != NULL;
    items->count = 0;
    for (int i = first_stop(self, record), page = 0; listed && i < record->stop_count; i++) {
        listed = list_stop(self, &path, page, record->stops[i], items);
        page = record->stops[i] / PAGE_TOKENS;
    }
    if (!listed || !ARRAY_PUSH(items, (item){name_of(&path, CONVERSATION_FILE, record->count)}))
        items->count = 0;
    free(path.links);
}

/* ---- Restoring ---- */

/* A way to resume at `position` from the files of a stop. */
typedef struct offer {
    const conversation_record *record;
    int stop, position;
} offer;

/* The deepest one below `limit`. */
static offer find_offer(const archive *self, const char *scope, const int32_t *tokens, int count,
                        int limit) {
    offer best = {0};
    for (const journal_entry *entry = self->setup.history->entries; entry; entry = entry->next) {
        const conversation_record *record = entry->record;
        const int common = journal_entry_common(entry, scope, tokens, count);
        for (int i = first_stop(self, record); i < record->stop_count; i++) {
            const int stop = record->stops[i];
            const int position = self->plan->cache.snapshots ? stop : MIN(stop, common);
            if (position <= common && position < limit && position > best.position)
                best = (offer){record, stop, position};
        }
    }
    return best;
}

/* A snapshot is of no use without all its files. Pages alone are, as far as they go. */
static bool is_on_disk(const archive *self, const chain *path, const offer *chosen, int from) {
    item_list items = {0};
    bool found = list_stop(self, path, from / PAGE_TOKENS, chosen->stop, &items);
    const size_t needed = self->plan->cache.snapshots ? items.count : MIN(items.count, 1);
    for (size_t i = 0; found && i < needed; i++)
        found = disk_store_has(self->store, items.items[i].name);
    free(items.items);
    return found;
}

typedef struct destination {
    device_link *link;
    slot_kind kind;
    int slot;
} destination;

static bool take_slot(void *user, slice content) {
    const destination *to = user;
    if (content.size != to->link->plan->footprint.saved[to->kind])
        return false;
    link_restore(to->link, to->kind, to->slot, content.data);
    return true;
}

static bool load_slot(archive *self, const chain *path, slot_kind kind, int end, int slot) {
    destination to = {self->setup.link, kind, slot};
    return !self->plan->footprint.saved[kind] ||
           (disk_store_read(self->store, name_of(path, (int)kind, end), take_slot, &to) &&
            link_works(to.link));
}

static bool load_sequence(archive *self, const chain *path, const offer *chosen, sequence *place) {
    cache *pages = self->setup.pages;
    const int first_window_page = cache_window_start(pages, chosen->position);
    while (place->position < chosen->position) {
        const int index = place->position / PAGE_TOKENS;
        const int end = MIN((index + 1) * PAGE_TOKENS, chosen->stop);
        const int rows = MIN(end, chosen->position) - place->position;
        if (!cache_reserve(pages, place, rows) ||
            !load_slot(self, path, SLOT_FULL_PAGE, end, place->pages[POOL_FULL][index]) ||
            (index >= first_window_page &&
             !load_slot(self, path, SLOT_WINDOW_PAGE, end, place->pages[POOL_WINDOW][index])))
            return false;
        cache_commit(pages, place, path->record->tokens, rows, rows);
    }
    return load_slot(self, path, SLOT_STATE, chosen->stop, place->state);
}

/* Runs a sequence whose rows come from files. It leaves what any other would leave. */
static void restore_offer(archive *self, const chain *path, const offer *chosen,
                          const cache_match *match) {
    const size_t page_count = (size_t)DIV_UP(chosen->position, PAGE_TOKENS);
    int32_t *tables = calloc(page_count, POOL_COUNT * sizeof *tables);
    if (!tables)
        return;
    sequence place = {
        .scope = chosen->record->scope, .restoring = true, .pages = {tables, tables + page_count}};
    if (cache_open(self->setup.pages, &place, match))
        cache_close(self->setup.pages, &place, load_sequence(self, path, chosen, &place));
    free(tables);
}

bool archive_restore(archive *self, const char *scope, const int32_t *tokens, int count,
                     const cache_match *match) {
    bool found = false;
    for (int tries = 0, limit = count + 1; !found && tries < MOST_TRIES; tries++) {
        const offer chosen = find_offer(self, scope, tokens, count, limit);
        if (chosen.position < match->position + WORTH_RESTORING)
            break;
        const chain path = chain_of(self, chosen.record);
        found = path.links && is_on_disk(self, &path, &chosen, match->position);
        if (found)
            restore_offer(self, &path, &chosen, match);
        free(path.links);
        limit = chosen.position;
    }
    return found;
}

/* ---- Saving ---- */

static journal_entry *next_unsaved(const archive *self) {
    journal_entry *entry = self->setup.history->entries;
    while (entry && (entry->saved || entry->record->count < WORTH_SAVING))
        entry = entry->next;
    return entry;
}

bool archive_has_work(const archive *self) {
    return link_works(self->setup.link) && next_unsaved(self);
}

static bool is_listed(const item_list *items, const item *wanted) {
    for (size_t i = 0; i < items->count; i++)
        if (memcmp(&items->items[i].name, &wanted->name, sizeof wanted->name) == 0)
            return true;
    return false;
}

/* Snapshots are large, and an agent leaves two in each round. Whole pages may serve others. */
static void remove_earlier_forms(archive *self, journal_entry *entry) {
    item_list items = {0};
    for (const journal_entry *earlier = entry->replaced; earlier; earlier = earlier->next) {
        list_conversation(self, earlier->record, &items);
        for (size_t i = 0; i < items.count; i++)
            if (!is_whole_page(&items.items[i]) && !is_listed(&self->items, &items.items[i]))
                disk_store_remove(self->store, items.items[i].name);
    }
    free(items.items);
    journal_entries_free(entry->replaced);
    entry->replaced = NULL;
}

/* A conversation that is larger than the store keeps its start, and does not push that out. */
static void begin_saving(archive *self, const journal_entry *entry) {
    item_list *items = &self->items;
    list_conversation(self, entry->record, items);
    uint64_t bytes = record_size(entry->record->count);
    for (size_t i = 0; i + 1 < items->count; i++) {
        bytes += self->plan->footprint.saved[items->items[i].name.kind];
        if (bytes > self->setup.capacity / 8 * 7) {
            items->items[i] = items->items[items->count - 1];
            items->count = i ? i + 1 : 0;
        }
    }
    self->saving = entry->id;
    self->next_item = 0;
    self->stamp = disk_store_now();
}

/* Returns false if the cache no longer has it. */
static bool send_slot(archive *self, const conversation_record *record, const item *file,
                      int64_t stamp) {
    cache *pages = self->setup.pages;
    const slot_kind kind = (slot_kind)file->name.kind;
    const cache_match match =
        cache_find(pages, record->scope, record->tokens, file->stop ? file->stop : record->count);
    if (match.position < MAX(file->stop, file->end))
        return false;
    const size_t size = self->plan->footprint.saved[kind];
    const int slot = cache_match_slot(pages, &match, kind, (file->end - 1) / PAGE_TOKENS);
    void *content = malloc(size);
    if (!content || !link_save(self->setup.link, kind, slot, content)) {
        free(content);
        return false;
    }
    disk_store_write(self->store, file->name, stamp, content, size);
    return true;
}

static bool send_record(archive *self, const conversation_record *record, const item *file) {
    const size_t size = record_size(record->count);
    void *content = malloc(size);
    if (content)
        disk_store_write(self->store, file->name, self->stamp, memcpy(content, record, size), size);
    return content != NULL;
}

void archive_save_next(archive *self) {
    for (bool sent = disk_store_is_busy(self->store); !sent && archive_has_work(self);) {
        journal_entry *entry = next_unsaved(self);
        if (entry->id != self->saving)
            begin_saving(self, entry);
        if (self->next_item < self->items.count) {
            const item *file = &self->items.items[self->next_item++];
            const int64_t stamp = self->stamp - (int64_t)self->next_item * STAMP_STEP_NS;
            sent = file->name.kind == CONVERSATION_FILE
                       ? send_record(self, entry->record, file)
                       : !disk_store_renew(self->store, file->name, stamp) &&
                             send_slot(self, entry->record, file, stamp);
        }
        if (self->next_item == self->items.count) {
            entry->saved = true;
            remove_earlier_forms(self, entry);
        }
    }
}

void archive_flush(archive *self) {
    while (archive_has_work(self)) {
        disk_store_wait(self->store);
        archive_save_next(self);
    }
    disk_store_wait(self->store);
}

void archive_forget(archive *self, const char *scope, const int32_t *tokens, int count) {
    item_list items = {0};
    disk_store_wait(self->store);
    for (journal_entry *entry = self->setup.history->entries; entry; entry = entry->next) {
        if (journal_entry_common(entry, scope, tokens, count) < count)
            continue;
        list_conversation(self, entry->record, &items);
        for (size_t i = 0; i < items.count; i++)
            disk_store_remove(self->store, items.items[i].name);
    }
    free(items.items);
}

/* ---- The archive ---- */

static bool take_conversation(void *history, slice content) {
    return journal_import(history, content);
}

stoker_status archive_open(const archive_setup *setup, archive **opened, stoker_error *error) {
    const engine_plan *plan = setup->link->plan;
    if (!link_can_save(setup->link))
        return FAIL(error, STOKER_UNSUPPORTED, "%s cannot save its pages", plan->target.name);
    archive made = {.setup = *setup, .plan = plan};
    TRY(identify(plan, &made.identity, error));
    TRY(disk_store_open(made.identity, setup->capacity, plan->options.observer, setup->bell,
                        &made.store, error));
    if (!(*opened = malloc(sizeof made))) {
        disk_store_close(made.store);
        return FAIL_MEMORY(error);
    }
    **opened = made;
    disk_store_read_conversations(made.store, MAX_JOURNAL_ENTRIES, take_conversation,
                                  setup->history);
    return STOKER_OK;
}

void archive_close(archive *self) {
    if (!self)
        return;
    disk_store_close(self->store);
    free(self->items.items);
    free(self);
}

const char *archive_folder(const archive *self) {
    return disk_store_folder(self->store);
}
