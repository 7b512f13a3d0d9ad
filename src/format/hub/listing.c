#include "format/hub/listing.h"

#include "format/gguf.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

enum { MAX_PATH_SIZE = 512 };

bool is_hex_digest(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

/* No part is empty or starts with a dot, and nothing means more than a name on any system. */
static bool is_safe_path(slice path) {
    char previous = '/';
    for (size_t i = 0; i < path.size; previous = path.data[i++]) {
        const char byte = path.data[i];
        if ((uint8_t)byte < ' ' || byte == '\\' || byte == ':' ||
            (previous == '/' && (byte == '/' || byte == '.')))
            return false;
    }
    return previous != '/' && path.size <= MAX_PATH_SIZE;
}

stoker_status listing_add_page(hub_listing *listing, const json *page, stoker_error *error) {
    if (!json_is(page, JSON_ARRAY))
        return FAIL(error, STOKER_IO, "the hub's reply is not a list of files");
    JSON_EACH (entry, page) {
        const json *large = json_get(entry, "lfs");
        const bool is_large = json_is_set(large);
        const char *checksum = json_string(json_get(is_large ? large : entry, "oid"), NULL);
        const slice path = json_slice(json_get(entry, "path"));
        const int64_t size = json_integer(json_get(entry, "size"), -1);
        if (!slice_is(json_slice(json_get(entry, "type")), "file") || !is_safe_path(path) ||
            size < 0)
            continue;
        if (!is_hex_digest(checksum, is_large ? SHA256_DIGITS : SHA1_DIGITS))
            checksum = NULL;
        if (!ARRAY_PUSH(listing, (hub_file){path.data, checksum, (uint64_t)size}))
            return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

static const hub_file *find_path(const hub_listing *listing, const char *path) {
    for (size_t i = 0; i < listing->count; i++)
        if (strcmp(listing->items[i].path, path) == 0)
            return &listing->items[i];
    return NULL;
}

static stoker_status require(const hub_listing *listing, const char *path, hub_listing *chosen,
                             stoker_error *error) {
    const hub_file *file = find_path(listing, path);
    if (!file)
        return FAIL(error, STOKER_INVALID, "%s is missing", path);
    return ARRAY_PUSH(chosen, *file) ? STOKER_OK : FAIL_MEMORY(error);
}

/* Takes the first file of a model, and its further shards if its name says that it has some. */
static stoker_status require_shards(const hub_listing *listing, const char *first,
                                    hub_listing *chosen, stoker_error *error) {
    int number, count;
    const size_t stem = shard_stem(slice_of(first), ".gguf", &number, &count);
    if (stem == NOT_FOUND || count < 1)
        return require(listing, first, chosen, error);
    for (number = 1; number <= count; number++) {
        char path[MAX_PATH_SIZE + 1];
        snprintf(path, sizeof path, GGUF_SHARD_NAME, (int)stem, first, number, count);
        TRY(require(listing, path, chosen, error));
    }
    return STOKER_OK;
}

/* ---- GGUF repositories ---- */

/* An underscore continues a word after it, so that Q4_K does not choose Q4_K_M. */
static bool has_word(const char *path, const char *word) {
    const size_t size = strlen(word);
    for (const char *at = path; *at; at++)
        if (strncasecmp(at, word, size) == 0 && (at == path || !isalnum((uint8_t)at[-1])) &&
            !isalnum((uint8_t)at[size]) && at[size] != '_')
            return true;
    return false;
}

/* The shortest name wins, since variants add words to it. A NULL `quant` matches all. */
static const hub_file *find_gguf(const hub_listing *listing, const char *quant) {
    const hub_file *best = NULL;
    size_t shortest = NOT_FOUND;
    for (size_t i = 0; i < listing->count; i++) {
        const hub_file *file = &listing->items[i];
        const size_t stem = gguf_model_stem(file->path);
        if (stem < shortest && (!quant || has_word(file->path, quant))) {
            best = file;
            shortest = stem;
        }
    }
    return best;
}

static const hub_file *find_usual_gguf(const hub_listing *listing) {
    static const char *const preferred[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0",
                                            "MXFP4",  "Q5_K_M",  "Q6_K",   "Q8_0",   NULL};
    const hub_file *found = NULL;
    for (size_t i = 0; !found && i < COUNT_OF(preferred); i++)
        found = find_gguf(listing, preferred[i]);
    return found;
}

static stoker_status fail_no_quant(const hub_listing *listing, const char *quant,
                                   stoker_error *error) {
    buffer names = {0};
    for (size_t i = 0; i < listing->count; i++) {
        const char *path = listing->items[i].path;
        const size_t end = gguf_model_stem(path);
        if (end == NOT_FOUND)
            continue;
        size_t begin = end;
        while (begin > 0 && !strchr("-./", path[begin - 1]))
            begin--;
        buffer_printf(&names, "%s%.*s", names.size ? ", " : "", (int)(end - begin), path + begin);
    }
    if (names.size)
        error_set(error, STOKER_INVALID, "no GGUF file is named %s; there are: %s", quant,
                  names.data);
    else
        error_set(error, STOKER_INVALID,
                  "there are no GGUF files to choose %s from; leave out \":%s\"", quant, quant);
    buffer_free(&names);
    return STOKER_INVALID;
}

/* ---- Safetensors folders and OpenVINO exports ---- */

/* Other safetensors files hold adapters, or the same weights under other names. */
static stoker_status choose_safetensors(const hub_listing *listing, hub_listing *chosen,
                                        stoker_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        const slice path = slice_of(listing->items[i].path);
        int number, count;
        if (slice_is(path, "model.safetensors") ||
            (slice_starts_with(path, SLICE("model")) && !strchr(path.data, '/') &&
             shard_stem(path, ".safetensors", &number, &count) != NOT_FOUND)) {
            if (!ARRAY_PUSH(chosen, listing->items[i]))
                return FAIL_MEMORY(error);
        }
    }
    if (chosen->count == 0)
        return STOKER_OK;
    /* Shards are counted, not named, since their numbers start at 0 in some folders. */
    int number, count;
    if (shard_stem(slice_of(chosen->items[0].path), ".safetensors", &number, &count) != NOT_FOUND &&
        chosen->count < (size_t)count)
        return FAIL(error, STOKER_INVALID, "only %zu of %d safetensors shards are there",
                    chosen->count, count);
    return STOKER_OK;
}

static stoker_status choose_export(const hub_listing *listing, hub_listing *chosen,
                                   stoker_error *error) {
    static const char *const parts[][2] = {
        {"openvino_model.xml", "openvino_model.bin"},
        {"openvino_language_model.xml", "openvino_language_model.bin"},
        {"openvino_text_embeddings_model.xml", "openvino_text_embeddings_model.bin"},
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (find_path(listing, parts[i][0])) {
            TRY(require(listing, parts[i][0], chosen, error));
            TRY(require(listing, parts[i][1], chosen, error));
        }
    return STOKER_OK;
}

static stoker_status choose_folder(const hub_listing *listing, hub_listing *chosen,
                                   stoker_error *error) {
    static const char *const companions[] = {
        "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
        "added_tokens.json",      "chat_template.jinja",   "chat_template.json",
        "tokenizer.model",        "openvino_config.json",  "model.safetensors.index.json",
    };
    TRY(choose_safetensors(listing, chosen, error));
    if (chosen->count == 0)
        TRY(choose_export(listing, chosen, error));
    if (chosen->count == 0)
        return FAIL(error, STOKER_UNSUPPORTED,
                    "there is no GGUF file, safetensors model or OpenVINO export");
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        if (find_path(listing, companions[i]))
            TRY(require(listing, companions[i], chosen, error));
    TRY(require(listing, "tokenizer.json", chosen, error));
    return require(listing, "config.json", chosen, error);
}

stoker_status listing_choose(const hub_listing *listing, const char *quant, hub_listing *chosen,
                             bool *is_folder, stoker_error *error) {
    const hub_file *gguf = quant ? find_gguf(listing, quant) : find_usual_gguf(listing);
    *is_folder = !gguf;
    if (gguf)
        return require_shards(listing, gguf->path, chosen, error);
    return quant ? fail_no_quant(listing, quant, error) : choose_folder(listing, chosen, error);
}
