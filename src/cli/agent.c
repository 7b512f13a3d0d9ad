/* stoker agent: a coding agent's configuration for this server. */
#include "cli/cli.h"

#include "base/json.h"
#include "server/server.h"

#include <curl/curl.h>
#include <stdlib.h>

enum { MAX_PROPS_SIZE = 16 << 20, CONNECT_SECONDS = 5 };

typedef struct agent_options {
    const char *host, *name, *key;
    int port;
    bool settings;
} agent_options;

#define AT(member) offsetof(agent_options, member)

static const option options[] = {
    {"--host", "ADDRESS", "The server's address", OPTION_STRING, AT(host),
     .fallback = SERVER_DEFAULT_HOST},
    {"--port", "N", "The server's port", OPTION_INT, AT(port), 1, 65535, SERVER_DEFAULT_PORT},
    {"-a --alias", "NAME", "The model's name, where the server offers several", OPTION_STRING,
     AT(name)},
    {"--api-key", "KEY", "The server's key, which goes into the configuration", OPTION_STRING,
     AT(key)},
    {"--settings", NULL, "Print Pi's settings.json instead of its models.json", OPTION_FLAG,
     AT(settings)},
    {0},
};

typedef struct served_model {
    const char *url, *name;
    const char *key; /* may be NULL */
    int context;
    bool thinks;
} served_model;

/* ---- What the server offers ---- */

static size_t receive(char *data, size_t size, size_t count, void *target) {
    buffer *body = target;
    buffer_append(body, data, size * count);
    return body->failed || body->size > MAX_PROPS_SIZE ? 0 : size * count;
}

static stoker_status fetch_props(arena *owner, const served_model *model, buffer *body,
                                 stoker_error *error) {
    CURL *curl = curl_easy_init();
    char *name = curl ? curl_easy_escape(curl, model->name ? model->name : "", 0) : NULL;
    const char *url = name ? arena_printf(owner, "%s/props?model=%s", model->url, name) : NULL;
    CURLcode result = CURLE_OUT_OF_MEMORY;
    if (url) {
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
        curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, model->key ? CURLAUTH_BEARER : CURLAUTH_NONE);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, model->key);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
        result = curl_easy_perform(curl);
    }
    curl_free(name);
    curl_easy_cleanup(curl);
    if (result != CURLE_OK)
        return FAIL(error, STOKER_IO,
                    "no server answers at %s (%s); start `stoker serve` first, or give -m or -c",
                    model->url, curl_easy_strerror(result));
    return STOKER_OK;
}

static stoker_status ask_server(arena *owner, served_model *model, stoker_error *error) {
    buffer body = {0};
    const json *props = NULL;
    const stoker_status status = fetch_props(owner, model, &body, error);
    json_parse(owner, buffer_slice(&body), &props, NULL);
    buffer_free(&body);
    TRY(status);
    const json *context = json_get(json_get(props, "default_generation_settings"), "n_ctx");
    model->context = (int)CLAMP(json_integer(context, 0), 0, INT32_MAX);
    model->name = json_string(json_get(props, "model_alias"), NULL);
    model->thinks =
        json_bool(json_get(json_get(props, "chat_template_caps"), "supports_reasoning"), false);
    if (!model->context || !model->name)
        return FAIL(error, STOKER_INVALID, "%s: %s", model->url,
                    json_string(json_get(json_get(props, "error"), "message"),
                                "this is not a stoker server"));
    return STOKER_OK;
}

/* Only loading tells how much context the memory allows. Returns an exit status. */
static int ask_model(invocation *call, served_model *model) {
    stoker_model *loaded = NULL;
    const int status = invocation_load(call, &loaded);
    if (status != EXIT_SUCCESS)
        return status;
    model->name = model->name ? model->name : served_model_name(call);
    model->context = stoker_model_get_info(loaded)->context;
    model->thinks = stoker_model_get_info(loaded)->has_reasoning;
    stoker_model_free(loaded);
    return EXIT_SUCCESS;
}

/* ---- Configurations ---- */

/* The agents' own defaults suit windows of 200k tokens, and would leave a small one no room. */
static int output_limit(const served_model *model) {
    return CLAMP(model->context / 4, 1, 16384);
}

/* Indents what json_format has written. */
static void lay_out(arena *owner, buffer *out) {
    static const json_style style = {.item_separator = ",", .key_separator = ": ", .indent = "  "};
    const json *value = NULL;
    if (json_parse(owner, buffer_slice(out), &value, NULL) != STOKER_OK)
        return;
    buffer_truncate(out, 0);
    json_write(out, value, &style);
    buffer_append_char(out, '\n');
}

static void write_pi(arena *owner, const served_model *model, buffer *out) {
    /* Pi would expand a $ in a key, and run what follows a leading ! as a command. */
    buffer key = {0};
    for (const char *at = model->key ? model->key : "none"; *at; at++)
        buffer_printf(&key, *at == '$' || *at == '!' ? "$%c" : "%c", *at);
    json_format(out,
                "{'providers':{'stoker':{'baseUrl':%s,'api':'openai-completions','apiKey':%S,"
                "'compat':{'thinkingFormat':'qwen-chat-template'},"
                "'models':[{'id':%s,'reasoning':%b,'contextWindow':%d,'maxTokens':%d}]}}}",
                arena_printf(owner, "%s/v1", model->url), buffer_slice(&key), model->name,
                model->thinks, model->context, output_limit(model));
    out->failed |= key.failed;
    buffer_free(&key);
    lay_out(owner, out);
}

static void write_pi_settings(arena *owner, const served_model *model, buffer *out) {
    /* Pi keeps 4096 tokens unused, and asks for replies of one token if it compacts any later. */
    const int reserve = MAX(output_limit(model), MIN(6144, model->context / 8 * 5));
    json_format(out,
                "{'defaultProvider':'stoker','defaultModel':%s,"
                "'compaction':{'reserveTokens':%d,'keepRecentTokens':%d}}",
                model->name, reserve, MIN(model->context / 8, 20000));
    lay_out(owner, out);
}

static void write_opencode(arena *owner, const served_model *model, buffer *out) {
    json_format(out,
                "{'autoupdate':false,'share':'disabled','enabled_providers':['stoker'],'model':%s,"
                "'provider':{'stoker':{'npm':'@ai-sdk/openai-compatible',"
                "'options':{'baseURL':%s,'apiKey':%s},"
                "'models':{%s:{'reasoning':%b,'limit':{'context':%d,'output':%d}}}}}}",
                arena_printf(owner, "stoker/%s", model->name),
                arena_printf(owner, "%s/v1", model->url), model->key ? model->key : "none",
                model->name, model->thinks, model->context, output_limit(model));
    lay_out(owner, out);
}

/* JSON's strings are also TOML's. */
static void write_codex(arena *owner, const served_model *model, buffer *out) {
    json_format(out,
                "model = %s\n"
                "model_provider = 'stoker'\n"
                "model_context_window = %d\n"
                "model_auto_compact_token_limit = %d\n"
                "web_search = 'disabled'\n"
                "check_for_update_on_startup = false\n\n"
                "[analytics]\n"
                "enabled = false\n\n"
                "[model_providers.stoker]\n"
                "name = 'stoker'\n"
                "base_url = %s\n"
                "wire_api = 'responses'\n",
                model->name, model->context, model->context - output_limit(model),
                arena_printf(owner, "%s/v1", model->url));
    if (model->key)
        json_format(out, "http_headers = { Authorization = %s }\n",
                    arena_printf(owner, "Bearer %s", model->key));
}

static const struct agent {
    const char *name;
    bool settings;
    void (*write)(arena *owner, const served_model *model, buffer *out);
    const char *home; /* of the file */
} agents[] = {
    {"pi", false, write_pi,
     "~/.pi/agent/models.json; --settings prints the settings.json beside it"},
    {"pi", true, write_pi_settings, "~/.pi/agent/settings.json"},
    {"opencode", false, write_opencode, "~/.config/opencode/opencode.json"},
    {"codex", false, write_codex, "~/.codex/config.toml"},
};

static int print_configuration(invocation *call, const struct agent *agent,
                               const served_model *model) {
    buffer out = {0};
    stoker_error error;
    agent->write(&call->memory, model, &out);
    stoker_status status = out.failed || call->memory.failed ? FAIL_MEMORY(&error) : STOKER_OK;
    if (status == STOKER_OK && !print_text(buffer_slice(&out)))
        status = FAIL(&error, STOKER_IO, "cannot write to standard output");
    buffer_free(&out);
    if (status != STOKER_OK)
        return print_failure(&error);
    report(&call->model.observer, STOKER_LOG_INFO, "save this as, or merge it into, %s",
           agent->home);
    return EXIT_SUCCESS;
}

static int run(invocation *call) {
    const agent_options *own = call->own;
    const struct agent *agent = NULL;
    for (size_t i = 0; i < COUNT_OF(agents); i++)
        if (strcmp(agents[i].name, call->arguments.operands.items[0]) == 0 &&
            agents[i].settings == own->settings)
            agent = &agents[i];
    if (!agent)
        return print_usage_error(call, own->settings ? "only pi has --settings"
                                                     : "the agent must be pi, opencode or codex");
    served_model model = {server_url(&call->memory, own->host, own->port), own->name, own->key};
    stoker_error error;
    int status = EXIT_SUCCESS;
    if (!model.url) {
        (void)FAIL_MEMORY(&error);
        status = print_failure(&error);
    } else if (call->model_path || call->repository) {
        status = ask_model(call, &model);
    } else if (call->model.context) {
        model.name = own->name ? own->name : "local";
        model.context = call->model.context;
        model.thinks = true;
    } else if (ask_server(&call->memory, &model, &error) != STOKER_OK) {
        status = print_failure(&error);
    }
    return status == EXIT_SUCCESS ? print_configuration(call, agent, &model) : status;
}

const command agent_command = {
    .name = "agent",
    .operands = "pi|opencode|codex",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Print a coding agent's configuration for the running server, or for -m or -c",
    .examples = "stoker agent pi\n"
                "stoker agent opencode --port 8080 -a Qwen3-8B-Q4_K_M\n"
                "stoker agent codex -m model.gguf -c 32768\n",
    .uses = USES_SOURCE | USES_DEVICE,
    .options = options,
    .options_size = sizeof(agent_options),
    .run = run,
};
