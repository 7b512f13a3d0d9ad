/* stoker serve */
#include "cli/cli.h"

#include "base/termination.h"
#include "server/server.h"

#include <stdlib.h>

/* Within the 90 seconds that systemd waits. */
static const double DRAIN_SECONDS = 60;

typedef struct serve_options {
    const char *host, *alias, *key_file, *models_folder;
    int port, models_max;
    float sleep_seconds, ping_seconds;
    bool no_api_key;
    string_list keys, origins, hosts;
} serve_options;

#define AT(member) offsetof(serve_options, member)

static const option options[] = {
    {"--host", "ADDRESS", "Where to listen; beyond loopback it needs --api-key", OPTION_STRING,
     AT(host), .fallback = SERVER_DEFAULT_HOST},
    {"--port", "N", "The port; 0 takes a free one", OPTION_INT, AT(port), 0, 65535,
     SERVER_DEFAULT_PORT},
    {"-a --alias", "NAME", "What clients call the model", OPTION_STRING, AT(alias)},
    {"--api-key", "KEY[,KEY...]", "Require one of these keys; each has a prompt cache of its own",
     OPTION_LIST, AT(keys)},
    {"--api-key-file", "FILE", "The same, with one key a line", OPTION_STRING, AT(key_file)},
    {"--no-api-key", NULL, "Serve other machines without a key", OPTION_FLAG, AT(no_api_key)},
    {"--cors", "ORIGIN", "Let web pages from this origin call the server; * for all", OPTION_LIST,
     AT(origins)},
    {"--allow-host", "NAME", "Also answer requests addressed to this host name", OPTION_LIST,
     AT(hosts)},
    {"--models-dir", "FOLDER", "Offer its models, each loaded when a request names it",
     OPTION_STRING, AT(models_folder)},
    {"--models-max", "N",
     "Most models loaded at once, which share --memory equally; 0 for no limit", OPTION_INT,
     AT(models_max), 0, 1024, "1"},
    {"--sleep-idle-seconds", "SECONDS", "Unload a model that has been idle for so long",
     OPTION_FLOAT, AT(sleep_seconds), -1, 1e9},
    {"--sse-ping-interval", "SECONDS", "The longest silence in a streamed reply", OPTION_FLOAT,
     AT(ping_seconds), 0.01, 60, "10"},
    {"--metrics -cb --cont-batching", NULL, "Accepted; always on", OPTION_IGNORED},
    {0},
};

/* Adds the items between separators. A `source` that yields none is an error, since a variable
 * that was never set must not leave the server open. */
static stoker_status split_items(arena *owner, const char *source, const char *text,
                                 const char *separators, string_list *items, stoker_error *error) {
    const size_t before = items->count;
    for (size_t size = 0; *text; text += size + (text[size] != '\0')) {
        size = strcspn(text, separators);
        const slice item = slice_trim((slice){text, size});
        if (!item.size || (separators[0] == '\n' && item.data[0] == '#'))
            continue;
        const char *copy = arena_copy(owner, item.data, item.size);
        if (!copy || !ARRAY_RESERVE(items, items->count + 2))
            return FAIL_MEMORY(error);
        items->items[items->count++] = copy;
        items->items[items->count] = NULL;
    }
    return items->count > before ? STOKER_OK
                                 : FAIL(error, STOKER_INVALID, "%s holds no API key", source);
}

static stoker_status read_keys(invocation *call, string_list *keys, stoker_error *error) {
    const serve_options *own = call->own;
    for (size_t i = 0; i < own->keys.count; i++)
        TRY(split_items(&call->memory, "--api-key", own->keys.items[i], ",", keys, error));
    if (!own->key_file)
        return STOKER_OK;
    buffer text = {0};
    stoker_status status = read_text(own->key_file, &text, error);
    if (status == STOKER_OK)
        status =
            split_items(&call->memory, own->key_file, buffer_slice(&text).data, "\n", keys, error);
    buffer_free(&text);
    return status;
}

static stoker_sampling default_sampling(const void *call, const stoker_model *model) {
    return invocation_sampling(call, model);
}

static stoker_status serve(invocation *call, const string_list *keys, stoker_error *error) {
    const serve_options *own = call->own;
    server_options settings = {
        .host = own->host,
        .port = own->port,
        .api_keys = keys->items,
        .no_api_key = own->no_api_key,
        .origins = own->origins.items,
        .other_hosts = own->hosts.items,
        .ping_seconds = own->ping_seconds,
        .models_folder = own->models_folder,
        .models_max = own->models_max,
        .sleep_seconds = own->sleep_seconds,
        .model = call->model,
        .request = invocation_request(call, NULL),
        .sampling = default_sampling,
        .user = call,
    };
    if (call->model_path || call->repository) {
        TRY(invocation_model_path(call, &settings.model_path, error));
        settings.model_name = own->alias ? own->alias : served_model_name(call);
        if (!settings.model_name)
            return FAIL_MEMORY(error);
    }
    server *running = NULL;
    TRY(server_start(&settings, &running, error));
    termination_watch();
    server_announce(running);
    termination_wait();
    server_stop(running, DRAIN_SECONDS);
    return STOKER_OK;
}

const char *served_model_name(invocation *call) {
    return call->repository ? call->repository : server_model_name(&call->memory, call->model_path);
}

static int run(invocation *call) {
    const serve_options *own = call->own;
    if (!call->model_path && !call->repository && !own->models_folder)
        return print_usage_error(call,
                                 "name a model with -m or -hf, or a folder with --models-dir");
    if (call->model.ranks && own->models_folder)
        return print_usage_error(call, "under mpirun there is one model, and so no --models-dir");
    stoker_error error;
    string_list keys = {0};
    stoker_status status = read_keys(call, &keys, &error);
    if (status == STOKER_OK)
        status = serve(call, &keys, &error);
    free((void *)keys.items);
    return status == STOKER_OK ? EXIT_SUCCESS : print_failure(&error);
}

const command serve_command = {
    .name = "serve",
    .summary = "Serve models over OpenAI's, Anthropic's, Ollama's and llama-server's routes",
    .examples = "stoker serve -m model.gguf -c 32768\n"
                "stoker serve --models-dir ~/models --sleep-idle-seconds 600\n"
                "stoker serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt\n",
    .uses = USES_SOURCE | USES_DEVICE | USES_REPLY,
    .options = options,
    .options_size = sizeof(serve_options),
    .run = run,
};
