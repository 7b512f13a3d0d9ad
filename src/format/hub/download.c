#include "format/hub/download.h"

#include "base/file.h"
#include "base/partial_file.h"
#include "base/thread.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>

enum { MAX_ATTEMPTS = 20, HASH_STEP = 16 << 20 };

typedef struct transfer {
    const download *wanted;
    partial_file *partial;
    bool refused; /* the failure was ours and not the network's, so trying again will not help */
} transfer;

static bool show_progress(const download *wanted, uint64_t done) {
    return report_progress(wanted->observer, wanted->file->path, done, wanted->file->size);
}

static bool proceed(void *user) {
    const transfer *self = user;
    return show_progress(self->wanted, partial_file_size(self->partial));
}

static stoker_status receive(void *user, uint64_t at, const void *data, size_t size,
                             stoker_error *error) {
    transfer *self = user;
    self->refused = true;
    if (at == 0)
        TRY(partial_file_clear(self->partial, error));
    if (at + size > self->wanted->file->size) {
        TRY(partial_file_clear(self->partial, error));
        return FAIL(error, STOKER_IO, "the server sent more than the listed %" PRIu64 " bytes",
                    self->wanted->file->size);
    }
    TRY(partial_file_append(self->partial, data, size, error));
    self->refused = false;
    return STOKER_OK;
}

/* Asks for the rest again for as long as each attempt brings more. */
static stoker_status fetch_rest(http_client *client, transfer *self, long *code,
                                stoker_error *error) {
    const uint64_t size = self->wanted->file->size;
    for (int attempt = 1; partial_file_size(self->partial) < size; attempt++) {
        const uint64_t before = partial_file_size(self->partial);
        const http_request request = {self->wanted->url, before, receive, proceed, self};
        const stoker_status status = http_get(client, &request, code, error);
        const uint64_t after = partial_file_size(self->partial);
        if (status == STOKER_CANCELLED || self->refused)
            return status;
        if (after > before && (after == size || attempt < MAX_ATTEMPTS))
            continue;
        if (status == STOKER_OK)
            error_set(error, STOKER_IO, "the server sent too little");
        if (after > 0)
            error_prefix(error, "stopped at %" PRIu64 " of %" PRIu64 " bytes (run again to resume)",
                         after, size);
        return STOKER_IO;
    }
    return STOKER_OK;
}

/* Hashes what is on the disk, so that the parts from earlier runs count too. */
static stoker_status check(const download *wanted, bool *is_right, stoker_error *error) {
    const bool is_git_object = strlen(wanted->file->checksum) == SHA1_DIGITS;
    file_map map;
    TRY(file_map_open(wanted->partial_path, &map, error));
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool hashed =
        context && EVP_DigestInit_ex(context, is_git_object ? EVP_sha1() : EVP_sha256(), NULL);
    if (hashed && is_git_object) {
        char header[32];
        const int size = snprintf(header, sizeof header, "blob %zu", map.size);
        hashed = EVP_DigestUpdate(context, header, (size_t)size + 1);
    }
    for (size_t at = 0; hashed && at < map.size; at += HASH_STEP) {
        const size_t size = MIN(map.size - at, HASH_STEP);
        hashed = EVP_DigestUpdate(context, map.data + at, size);
        file_map_release(map.data + at, size);
    }
    uint8_t digest[EVP_MAX_MD_SIZE];
    unsigned digest_size = 0;
    hashed = hashed && EVP_DigestFinal_ex(context, digest, &digest_size);
    EVP_MD_CTX_free(context);
    file_map_close(&map);
    if (!hashed)
        return FAIL(error, STOKER_IO, "cannot compute its checksum");

    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < digest_size; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    *is_right = strcmp(digits, wanted->file->checksum) == 0;
    return STOKER_OK;
}

static stoker_status fetch_and_check(http_client *client, transfer *self, long *code,
                                     stoker_error *error) {
    const download *wanted = self->wanted;
    for (;;) {
        const uint64_t kept = partial_file_size(self->partial);
        if (kept > 0)
            report(wanted->observer, STOKER_LOG_INFO, "resuming %s at byte %" PRIu64,
                   wanted->file->path, kept);
        bool is_right = false;
        TRY(fetch_rest(client, self, code, error));
        TRY(check(wanted, &is_right, error));
        if (is_right)
            return partial_file_publish(self->partial, wanted->path, error);
        TRY(partial_file_clear(self->partial, error));
        if (kept == 0)
            return FAIL(error, STOKER_IO, "the download has the wrong checksum and was discarded");
        report(wanted->observer, STOKER_LOG_WARNING, "%s has the wrong checksum; starting over",
               wanted->file->path);
    }
}

/* Shows the other process's progress meanwhile. */
static stoker_status wait_for_turn(const download *wanted, partial_file **partial,
                                   stoker_error *error) {
    for (bool first = true;; first = false) {
        TRY(partial_file_open(wanted->partial_path, wanted->lock_path, partial, error));
        if (*partial)
            return STOKER_OK;
        if (first)
            report(wanted->observer, STOKER_LOG_INFO, "waiting for another download of %s",
                   wanted->file->path);
        if (!show_progress(wanted, MIN(file_stat(wanted->partial_path).size, wanted->file->size)))
            return FAIL(error, STOKER_CANCELLED, "the download was cancelled");
        clock_sleep(0.1);
    }
}

stoker_status download_file(http_client *client, const download *wanted, long *code,
                            stoker_error *error) {
    transfer self = {.wanted = wanted};
    *code = 0;
    TRY(wait_for_turn(wanted, &self.partial, error));
    const file_info found = file_stat(wanted->path);
    stoker_status status = STOKER_OK;
    if (!found.exists || found.size != wanted->file->size)
        status = fetch_and_check(client, &self, code, error);
    partial_file_close(self.partial);
    return status;
}
