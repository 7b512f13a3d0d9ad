#include "engine/disk_store.h"

#include "base/file.h"
#include "base/paths.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define FOLDER_NAME "prompts"
#define MAGIC "STOKERPC"

enum { FORMAT_VERSION = 1, OWNER_DIGITS = 16, SWEEP_SECONDS = 3600 };
static const int64_t lifetime_ns = INT64_C(7) * 24 * 3600 * 1000000000;
static const char *const extensions[FILE_KINDS] = {"page", "window", "state", "tokens"};

typedef struct seal {
    char magic[8];
    uint32_t version, kind;
    uint64_t size, checksum; /* of the content that follows */
    digest hash;
} seal;

typedef struct parcel {
    file_name name;
    int64_t stamp;
    void *content; /* NULL while the store is not busy */
    size_t size;
} parcel;

struct disk_store {
    arena memory;
    const char *folder;
    digest_text owner;
    uint64_t capacity;
    const stoker_observer *observer;
    doorbell *bell;
    thread writer;

    /* The writer's alone. */
    uint64_t room; /* what the last sweep left, less what was written since */
    bool failing;

    mutex lock; /* guards the rest */
    condition changed;
    parcel pending;
    bool closing;
};

typedef struct file_path {
    char text[PATH_MAX];
} file_path;

static file_path path_of(const disk_store *self, file_name name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%.*s-%s.%s", self->folder, OWNER_DIGITS,
             self->owner.text, digest_text_of(name.hash).text, extensions[name.kind]);
    return path;
}

static seal seal_of(file_name name, const void *content, size_t size) {
    seal made = {.version = FORMAT_VERSION,
                 .kind = (uint32_t)name.kind,
                 .size = size,
                 .checksum = XXH3_64bits(content, size),
                 .hash = name.hash};
    memcpy(made.magic, MAGIC, sizeof made.magic);
    return made;
}

int64_t disk_store_now(void) {
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* A clock that was wrong must not keep a file for ever. */
static bool is_current(file_info file) {
    const int64_t now = disk_store_now();
    return file.exists && file.modified_ns > now - lifetime_ns &&
           file.modified_ns < now + lifetime_ns;
}

/* ---- The folder ---- */

typedef struct listed_file {
    const char *path;
    file_info info;
} listed_file;

static int newer_first(const void *a, const void *b) {
    const int64_t first = ((const listed_file *)a)->info.modified_ns;
    const int64_t second = ((const listed_file *)b)->info.modified_ns;
    return (first < second) - (first > second);
}

/* Newest first, and up to one with a NULL path. Returns NULL if memory runs out. */
static listed_file *list_files(arena *owner, const char *folder, const char *pattern) {
    path_list paths = {0};
    listed_file *files = paths_matching(owner, slice_of(folder), pattern, &paths)
                             ? ARENA_NEW(owner, listed_file, paths.count + 1)
                             : NULL;
    for (size_t i = 0; files && i < paths.count; i++)
        files[i] = (listed_file){paths.items[i], file_stat(paths.items[i])};
    if (files)
        qsort(files, paths.count, sizeof *files, newer_first);
    free((void *)paths.items);
    return files;
}

/* Removes what has expired, and then the oldest files until `wanted` more bytes fit. */
static void sweep(disk_store *self, uint64_t wanted) {
    arena memory = {0};
    const listed_file *files = list_files(&memory, self->folder, "/*");
    uint64_t held = 0, kept = 0;
    for (const listed_file *file = files; file && file->path; file++)
        held += file->info.size;
    const uint64_t limit = MIN(self->capacity, held / 2 + path_free_space(self->folder) / 2);
    bool full = false;
    for (const listed_file *file = files; file && file->path; file++) {
        const bool current = is_current(file->info);
        full |= current && kept + file->info.size + wanted > limit;
        if (full || !current)
            file_remove(file->path);
        else
            kept += file->info.size;
    }
    self->room = files ? limit - kept : 0;
    arena_free(&memory);
}

stoker_status disk_store_survey(bool clear, arena *owner, const char **folder, uint64_t *bytes,
                                stoker_error *error) {
    TRY(cache_folder_create(owner, FOLDER_NAME, folder, error));
    const listed_file *files = list_files(owner, *folder, "/*");
    if (!files)
        return FAIL_MEMORY(error);
    *bytes = 0;
    for (const listed_file *file = files; file->path; file++) {
        *bytes += file->info.size;
        if (clear && !path_remove(file->path) && file_stat(file->path).exists)
            return FAIL(error, STOKER_IO, "%s: cannot be deleted", file->path);
    }
    return STOKER_OK;
}

/* ---- Reading ---- */

bool disk_store_has(const disk_store *self, file_name name) {
    return is_current(file_stat(path_of(self, name).text));
}

void disk_store_remove(const disk_store *self, file_name name) {
    file_remove(path_of(self, name).text);
}

bool disk_store_renew(const disk_store *self, file_name name, int64_t stamp) {
    return path_set_time(path_of(self, name).text, stamp);
}

/* The seal must name the very file that it is in. */
static bool read_sealed(const disk_store *self, const char *path, int kind, content_taker *take,
                        void *user) {
    file_map map;
    if (!is_current(file_stat(path)) || file_map_open(path, &map, NULL) != STOKER_OK)
        return false;
    bool taken = false;
    if (map.size >= sizeof(seal)) {
        const seal *found = (const seal *)map.data;
        const slice content = {(const char *)(found + 1), map.size - sizeof *found};
        const file_name name = {kind, found->hash};
        const seal expected = seal_of(name, content.data, content.size);
        taken = memcmp(found, &expected, sizeof expected) == 0 &&
                strcmp(path_of(self, name).text, path) == 0 && take(user, content);
    }
    file_map_close(&map);
    if (!taken) {
        report(self->observer, STOKER_LOG_WARNING, "%s is damaged, and was dropped", path);
        file_remove(path);
    }
    return taken;
}

bool disk_store_read(const disk_store *self, file_name name, content_taker *take, void *user) {
    return read_sealed(self, path_of(self, name).text, name.kind, take, user);
}

void disk_store_read_conversations(const disk_store *self, size_t most, content_taker *take,
                                   void *user) {
    arena memory = {0};
    const char *pattern = arena_printf(&memory, "/%.*s-*.%s", OWNER_DIGITS, self->owner.text,
                                       extensions[CONVERSATION_FILE]);
    const listed_file *files = pattern ? list_files(&memory, self->folder, pattern) : NULL;
    size_t count = 0;
    while (files && files[count].path && count < most)
        count++;
    while (count-- > 0)
        read_sealed(self, files[count].path, CONVERSATION_FILE, take, user);
    arena_free(&memory);
}

/* ---- Writing ---- */

static stoker_status write_sealed(disk_store *self, const parcel *sent, stoker_error *error) {
    const uint64_t size = sizeof(seal) + sent->size;
    /* A conversation's own file comes last, and other processes have written meanwhile. */
    if (size > self->room || sent->name.kind == CONVERSATION_FILE)
        sweep(self, size > self->room ? size + self->capacity / 16 : size);
    if (size > self->room)
        return FAIL(error, STOKER_IO, "%s: the disk is nearly full", self->folder);
    self->room -= size;
    const file_path path = path_of(self, sent->name);
    const seal head = seal_of(sent->name, sent->content, sent->size);
    file_writer *file;
    TRY(folder_create(self->folder, FILE_PRIVATE, error));
    TRY(file_writer_open(path.text, FILE_REPLACE | FILE_PRIVATE | FILE_UNSYNCED, &file, error));
    file_writer_append(file, &head, sizeof head);
    file_writer_append(file, sent->content, sent->size);
    TRY(file_writer_commit(file, error));
    path_set_time(path.text, sent->stamp);
    return STOKER_OK;
}

static void deliver(disk_store *self, const parcel *sent) {
    stoker_error error;
    const bool failed = write_sealed(self, sent, &error) != STOKER_OK;
    if (failed && !self->failing)
        report(self->observer, STOKER_LOG_WARNING, "prompts are not kept on disk: %s",
               error.message);
    self->failing = failed;
    free(sent->content);
    mutex_lock(&self->lock);
    self->pending.content = NULL;
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
    doorbell_ring(self->bell);
}

static void *write_parcels(void *argument) {
    disk_store *self = argument;
    sweep(self, 0);
    for (;;) {
        const double sweep_at = clock_seconds() + SWEEP_SECONDS;
        mutex_lock(&self->lock);
        while (!self->pending.content && !self->closing)
            if (!condition_wait_until(&self->changed, &self->lock, sweep_at))
                break;
        const parcel sent = self->pending;
        const bool closing = self->closing;
        mutex_unlock(&self->lock);
        if (sent.content)
            deliver(self, &sent);
        else if (closing)
            return NULL;
        else
            sweep(self, 0);
    }
}

bool disk_store_is_busy(disk_store *self) {
    mutex_lock(&self->lock);
    const bool busy = self->pending.content != NULL;
    mutex_unlock(&self->lock);
    return busy;
}

void disk_store_wait(disk_store *self) {
    mutex_lock(&self->lock);
    while (self->pending.content)
        condition_wait(&self->changed, &self->lock);
    mutex_unlock(&self->lock);
}

void disk_store_write(disk_store *self, file_name name, int64_t stamp, void *content, size_t size) {
    mutex_lock(&self->lock);
    self->pending = (parcel){name, stamp, content, size};
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
}

/* ---- The store ---- */

static void destroy(disk_store *self) {
    condition_destroy(&self->changed);
    mutex_destroy(&self->lock);
    arena_free(&self->memory);
    free(self);
}

stoker_status disk_store_open(digest owner, uint64_t capacity, const stoker_observer *observer,
                              doorbell *bell, disk_store **opened, stoker_error *error) {
    disk_store *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (disk_store){
        .owner = digest_text_of(owner), .capacity = capacity, .observer = observer, .bell = bell};
    mutex_init(&self->lock);
    condition_init(&self->changed);
    stoker_status status = cache_folder_create(&self->memory, FOLDER_NAME, &self->folder, error);
    if (status == STOKER_OK)
        status = thread_start(&self->writer, write_parcels, self, error);
    if (status == STOKER_OK)
        *opened = self;
    else
        destroy(self);
    return status;
}

void disk_store_close(disk_store *self) {
    if (!self)
        return;
    mutex_lock(&self->lock);
    self->closing = true;
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
    thread_join(self->writer);
    destroy(self);
}

const char *disk_store_folder(const disk_store *self) {
    return self->folder;
}
