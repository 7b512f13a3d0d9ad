/* A repository's folder holds blobs/CHECKSUM, links to them under snapshots/REVISION/, and the
 * newest revision's name in refs/main. We add stoker/REVISION.json, the revision's list of files,
 * which tells without the network whether a model is all there. */
#include "format/hub/hub.h"

#include "base/file.h"
#include "format/hub/download.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#define DEFAULT_ENDPOINT "https://huggingface.co"

enum {
    LISTING_VERSION = 1,
    MAX_NAME_SIZE = 96,
    MAX_REPLY_SIZE = 16 << 20,
    MAX_PAGES = 100,
    STALL_SECONDS = 60,
};

typedef struct hub {
    arena *memory;
    const stoker_observer *observer;
    stoker_error *error;
    const char *repository, *quant;
    const char *endpoint, *folder, *lock_folder;
    bool has_token;
    http_client *client;
    long code; /* the last HTTP status */
} hub;

/* One model at one revision. */
typedef struct snapshot {
    const char *revision;
    json pages; /* the tree API's replies */
    hub_listing listing, chosen;
    bool is_folder;
} snapshot;

static void snapshot_free(snapshot *self) {
    free(self->listing.items);
    free(self->chosen.items);
}

/* Out of memory this gives "", which names no file; hub_pull reports the cause. */
#define TEXT(self, ...) or_empty(arena_printf((self)->memory, __VA_ARGS__))

static const char *or_empty(const char *text) {
    return text ? text : "";
}

/* ---- Names and settings ---- */

static bool is_name(slice name) {
    for (size_t i = 0; i < name.size; i++)
        if (!isalnum((uint8_t)name.data[i]) && !strchr("-_.", name.data[i]))
            return false;
    return name.size > 0 && name.size <= MAX_NAME_SIZE && name.data[0] != '.' &&
           slice_find(name, SLICE("--")) == NOT_FOUND;
}

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool switched_on(const char *name) {
    const char *value = or_empty(setting(name));
    return strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
           strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0;
}

/* The path in `variable`, or else `name` inside HF_HOME. NULL if the user has no home. */
static const char *home_path(hub *self, const char *variable, const char *name) {
    const char *cache = user_cache_folder(self->memory), *home = setting("HOME");
    const char *path = setting(variable)    ? setting(variable)
                       : setting("HF_HOME") ? TEXT(self, "%s/%s", setting("HF_HOME"), name)
                       : cache              ? TEXT(self, "%s/huggingface/%s", cache, name)
                                            : NULL;
    return path && home && strncmp(path, "~/", 2) == 0 ? TEXT(self, "%s%s", home, path + 1) : path;
}

static stoker_status locate(hub *self, const char *wanted) {
    const slice whole = {wanted, strcspn(wanted, ":")};
    const size_t slash = slice_find(whole, SLICE("/"));
    const slice owner = slice_range(whole, 0, slash == NOT_FOUND ? 0 : slash);
    const slice name = slice_range(whole, slash == NOT_FOUND ? 0 : slash + 1, whole.size);
    self->quant = wanted[whole.size] ? wanted + whole.size + 1 : NULL;
    if (!is_name(owner) || !is_name(name) || (self->quant && !*self->quant))
        return FAIL(self->error, STOKER_INVALID, "expected OWNER/NAME or OWNER/NAME:QUANT");
    const char *cache = home_path(self, "HF_HUB_CACHE", "hub");
    if (!cache)
        return FAIL(self->error, STOKER_IO, "no cache folder: neither HF_HOME nor HOME is set");

    slice endpoint = slice_of(setting("HF_ENDPOINT") ? setting("HF_ENDPOINT") : DEFAULT_ENDPOINT);
    endpoint.size -= slice_ends_with(endpoint, SLICE("/"));
    const char *folder = TEXT(self, "models--%.*s--%.*s", SLICE_ARGS(owner), SLICE_ARGS(name));
    self->repository = TEXT(self, "%.*s", SLICE_ARGS(whole));
    self->endpoint = TEXT(self, "%.*s", SLICE_ARGS(endpoint));
    self->folder = TEXT(self, "%s/%s", cache, folder);
    self->lock_folder = TEXT(self, "%s/.locks/%s", cache, folder);
    return self->memory->failed ? FAIL_MEMORY(self->error) : STOKER_OK;
}

static stoker_status connect_client(hub *self) {
    const char *token_path = home_path(self, "HF_TOKEN_PATH", "token");
    buffer saved = {0};
    stoker_status status = STOKER_OK;
    if (setting("HF_TOKEN"))
        buffer_append_string(&saved, setting("HF_TOKEN"));
    else if (token_path && file_stat(token_path).exists)
        status = file_read(token_path, &saved, self->error);
    slice text = buffer_slice(&saved);
    if (slice_starts_with(text, SLICE("\xef\xbb\xbf")))
        text = slice_range(text, 3, text.size);
    const char *token = TEXT(self, "%.*s", SLICE_ARGS(slice_trim(text)));
    buffer_free(&saved);
    TRY(status);
    if (strpbrk(token, "\r\n"))
        return FAIL(self->error, STOKER_INVALID, "the Hugging Face token has more than one line");

    self->has_token = *token && !switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    const long patience = strtol(or_empty(setting("HF_HUB_DOWNLOAD_TIMEOUT")), NULL, 10);
    return http_client_create(self->has_token ? token : NULL, MAX(patience, STALL_SECONDS),
                              &self->client, self->error);
}

/* ---- What the cache holds ---- */

static const char *snapshot_path(hub *self, const snapshot *version, const char *file) {
    return TEXT(self, "%s/snapshots/%s%s%s", self->folder, version->revision, *file ? "/" : "",
                file);
}

static const char *listing_path(hub *self, const char *revision) {
    return TEXT(self, "%s/stoker/%s.json", self->folder, revision);
}

static const char *model_path(hub *self, const snapshot *version) {
    return snapshot_path(self, version, version->is_folder ? "" : version->chosen.items[0].path);
}

static bool is_present(hub *self, const snapshot *version, const hub_file *file) {
    const file_info found = file_stat(snapshot_path(self, version, file->path));
    return found.exists && found.size == file->size;
}

static stoker_status choose(hub *self, snapshot *version, stoker_error *error) {
    JSON_EACH (page, &version->pages)
        TRY(listing_add_page(&version->listing, page, error));
    return listing_choose(&version->listing, self->quant, &version->chosen, &version->is_folder,
                          error);
}

static bool read_saved_listing(hub *self, snapshot *version) {
    const json *saved = NULL;
    if (json_parse_file(self->memory, listing_path(self, version->revision), &saved, NULL) ||
        json_integer(json_get(saved, "version"), 0) != LISTING_VERSION || !json_get(saved, "pages"))
        return false;
    version->pages = *json_get(saved, "pages");
    return true;
}

/* Lists the files that are there, down to one folder deep, where shards are often kept. */
static bool list_snapshot(hub *self, snapshot *version, const char *folder) {
    const char **names = NULL;
    size_t count = 0;
    if (folder_list(self->memory, snapshot_path(self, version, folder), &names, &count, NULL))
        return false;
    for (size_t i = 0; i < count; i++) {
        const char *path = TEXT(self, "%s%s", folder, names[i]);
        const file_info found = file_stat(snapshot_path(self, version, path));
        if (found.is_folder && !*folder && !list_snapshot(self, version, TEXT(self, "%s/", path)))
            return false;
        if (found.exists && !found.is_folder &&
            !ARRAY_PUSH(&version->listing, (hub_file){.path = path, .size = found.size}))
            return false;
    }
    return true;
}

/* The most recently pulled copy that is whole, or NULL. Without `need_listing` it judges by the
 * files alone, which is all that another program's download leaves to go by. */
static const char *find_cached(hub *self, bool need_listing) {
    const char **revisions = NULL, *best = NULL;
    size_t count = 0;
    int64_t newest = 0;
    if (folder_list(self->memory, TEXT(self, "%s/snapshots", self->folder), &revisions, &count,
                    NULL))
        return NULL;
    for (size_t r = 0; r < count; r++) {
        snapshot version = {.revision = revisions[r]};
        const bool is_listed = read_saved_listing(self, &version);
        bool is_whole = (is_listed || (!need_listing && list_snapshot(self, &version, ""))) &&
                        choose(self, &version, NULL) == STOKER_OK;
        for (size_t i = 0; is_whole && i < version.chosen.count; i++)
            is_whole = is_present(self, &version, &version.chosen.items[i]);
        const int64_t pulled = file_stat(is_listed ? listing_path(self, version.revision)
                                                   : snapshot_path(self, &version, ""))
                                   .modified_ns;
        if (is_whole && (!best || pulled > newest)) {
            best = model_path(self, &version);
            newest = pulled;
        }
        snapshot_free(&version);
    }
    return best;
}

/* ---- Asking the hub ---- */

/* Replaces a bare HTTP status with what it means to the user. */
static stoker_status explain(hub *self, stoker_status status) {
    if (status != STOKER_IO || (self->code != 401 && self->code != 403 && self->code != 404))
        return status;
    return FAIL(self->error, status,
                "not found, or private or gated (HTTP %ld); check the name, %s", self->code,
                self->has_token ? "and that your token has access"
                                : "or set HF_TOKEN to a token that has access");
}

static stoker_status receive_reply(void *user, uint64_t at, const void *data, size_t size,
                                   stoker_error *error) {
    buffer *body = user;
    if (at + size > MAX_REPLY_SIZE)
        return FAIL(error, STOKER_IO, "the hub's reply is too long");
    buffer_append(body, data, size);
    return body->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static stoker_status ask(hub *self, const char *route, const json **reply) {
    buffer body = {0};
    const http_request request = {
        .url = TEXT(self, "%s/api/models/%s/%s", self->endpoint, self->repository, route),
        .receive = receive_reply,
        .user = &body,
    };
    stoker_status status =
        explain(self, http_get(self->client, &request, &self->code, self->error));
    if (status == STOKER_OK && json_parse(self->memory, buffer_slice(&body), reply, NULL))
        status = FAIL(self->error, STOKER_IO, "the hub's reply is not JSON");
    buffer_free(&body);
    return status;
}

/* Only the query of the link is used, so that it cannot send the token elsewhere. */
static const char *next_page_query(hub *self) {
    const slice link = slice_of(http_header(self->client, "Link"));
    const size_t end = slice_find(link, SLICE(">; rel=\"next\""));
    if (end == NOT_FOUND)
        return NULL;
    size_t begin = end;
    while (begin > 0 && link.data[begin - 1] != '?')
        begin--;
    return TEXT(self, "%.*s", SLICE_ARGS(slice_range(link, begin, end)));
}

static stoker_status ask_for_listing(hub *self, snapshot *version) {
    const json *reply = NULL;
    TRY(ask(self, "revision/main", &reply));
    version->revision = json_string(json_get(reply, "sha"), NULL);
    if (!is_hex_digest(version->revision, SHA1_DIGITS))
        return FAIL(self->error, STOKER_IO, "the hub's reply names no revision");
    version->pages = (json){.type = JSON_ARRAY};
    for (const char *query = "recursive=true"; query; query = next_page_query(self)) {
        if (version->pages.count == MAX_PAGES)
            return FAIL(self->error, STOKER_UNSUPPORTED, "the repository has too many files");
        TRY(ask(self, TEXT(self, "tree/%s?%s", version->revision, query), &reply));
        json_push(self->memory, &version->pages, *reply);
    }
    return STOKER_OK;
}

/* ---- Filling the cache ---- */

static stoker_status create_parent(hub *self, const char *path) {
    const char *slash = strrchr(path, '/');
    return folder_create(TEXT(self, "%.*s", slash ? (int)(slash - path) : 0, path), 0, self->error);
}

static const char *file_url(hub *self, const snapshot *version, const char *path) {
    buffer escaped = {0};
    for (const char *at = path; *at; at++)
        if (isalnum((uint8_t)*at) || strchr("-_./", *at))
            buffer_append_char(&escaped, *at);
        else
            buffer_printf(&escaped, "%%%02X", (uint8_t)*at);
    const char *url = TEXT(self, "%s/%s/resolve/%s/%s", self->endpoint, self->repository,
                           version->revision, buffer_slice(&escaped).data);
    self->memory->failed |= escaped.failed;
    buffer_free(&escaped);
    return url;
}

static stoker_status fetch_blob(hub *self, const snapshot *version, const hub_file *file) {
    if (!file->checksum)
        return FAIL(self->error, STOKER_IO,
                    "the hub withholds its checksum, as it does for a gated model; accept the "
                    "model's terms and set HF_TOKEN");
    const download wanted = {
        .file = file,
        .url = file_url(self, version, file->path),
        .path = TEXT(self, "%s/blobs/%s", self->folder, file->checksum),
        .partial_path = TEXT(self, "%s/blobs/%s.incomplete", self->folder, file->checksum),
        .lock_path = TEXT(self, "%s/%s.lock", self->lock_folder, file->checksum),
        .observer = self->observer,
    };
    TRY(create_parent(self, wanted.path));
    TRY(create_parent(self, wanted.lock_path));
    return explain(self, download_file(self->client, &wanted, &self->code, self->error));
}

static stoker_status link_blob(hub *self, const snapshot *version, const hub_file *file) {
    const char *path = snapshot_path(self, version, file->path);
    const char *target = TEXT(self, "../../blobs/%s", file->checksum);
    for (const char *slash = file->path; (slash = strchr(slash, '/')); slash++)
        target = TEXT(self, "../%s", target);
    TRY(create_parent(self, path));
    return file_link(path, target, self->error);
}

static stoker_status save(hub *self, const char *path, slice contents) {
    TRY(create_parent(self, path));
    return file_write(path, FILE_REPLACE, contents, self->error);
}

/* Links come after all the downloads, so that a folder is never seen without its template. */
static stoker_status fill_snapshot(hub *self, snapshot *version) {
    TRY(choose(self, version, self->error));
    for (size_t i = 0; i < version->chosen.count; i++) {
        const hub_file *file = &version->chosen.items[i];
        const stoker_status status =
            is_present(self, version, file) ? STOKER_OK : fetch_blob(self, version, file);
        if (status != STOKER_OK) {
            error_prefix(self->error, "%s", file->path);
            return status;
        }
    }
    for (size_t i = 0; i < version->chosen.count; i++)
        if (!is_present(self, version, &version->chosen.items[i]))
            TRY(link_blob(self, version, &version->chosen.items[i]));

    buffer text = {0};
    json_format(&text, "{'version':%d,'pages':%j}", LISTING_VERSION, &version->pages);
    const stoker_status status =
        text.failed ? FAIL_MEMORY(self->error)
                    : save(self, listing_path(self, version->revision), buffer_slice(&text));
    buffer_free(&text);
    TRY(status);
    return save(self, TEXT(self, "%s/refs/main", self->folder), slice_of(version->revision));
}

static stoker_status pull(hub *self, const char *wanted, bool refresh, snapshot *version,
                          const char **path) {
    TRY(locate(self, wanted));
    const bool offline = switched_on("HF_HUB_OFFLINE");
    if ((offline || !refresh) && (*path = find_cached(self, !offline)))
        return STOKER_OK;
    if (offline)
        return FAIL(self->error, STOKER_IO, "not in the cache, and HF_HUB_OFFLINE is set");

    TRY(connect_client(self));
    const stoker_status status = ask_for_listing(self, version);
    if (status == STOKER_IO && (*path = find_cached(self, false))) {
        report(self->observer, STOKER_LOG_WARNING, "%s: using the cached copy: %s", wanted,
               self->error->message);
        return STOKER_OK;
    }
    TRY(status);
    TRY(fill_snapshot(self, version));
    *path = model_path(self, version);
    return STOKER_OK;
}

stoker_status hub_pull(arena *owner, const char *repository, bool refresh,
                       const stoker_observer *observer, const char **path, stoker_error *error) {
    stoker_error cause = {0};
    hub self = {.memory = owner, .observer = observer, .error = &cause};
    snapshot version = {0};
    const stoker_status status = pull(&self, repository, refresh, &version, path);
    snapshot_free(&version);
    http_client_free(self.client);
    if (owner->failed)
        return FAIL_MEMORY(error);
    return status == STOKER_OK ? status : FAIL(error, status, "%s: %s", repository, cause.message);
}
