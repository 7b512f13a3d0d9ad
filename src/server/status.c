/* llama-server's routes for the state of the server and its models. */
#include "server/routes.h"
#include "server/wire.h"

void status_health(exchange *call) {
    size_t count = 0;
    const model_summary *models = catalog_list(call->service->models, false, &call->memory, &count);
    if (call->service->phase == SERVICE_STARTING)
        exchange_refuse(call, 503, "Loading model");
    for (size_t i = 0; i < count; i++)
        if (models[i].state == MODEL_LOADED && !models[i].stats.healthy)
            exchange_refuse(call, 503, "a device has failed; the next request tries it again");
    json_format(&call->out, "{'status':'ok'}");
}

void status_version(exchange *call) {
    json_format(&call->out, "{'version':%s}", stoker_version());
}

static void write_model(exchange *call, const model_summary *model) {
    static const char *const states[] = {
        [MODEL_UNLOADED] = "unloaded",
        [MODEL_LOADING] = "loading",
        [MODEL_LOADED] = "loaded",
        [MODEL_SLEEPING] = "sleeping",
    };
    buffer *out = &call->out;
    write_separator(out);
    json_format(out,
                "{'id':%s,'object':'model','created':%D,'owned_by':'stoker',"
                "'status':{'value':%s,'failed':%b},"
                "'architecture':{'input_modalities':['text'],'output_modalities':['text']}",
                model->name, model->modified, states[model->state], model->failed);
    const int context = expected_context(call, model->context, model->trained_context);
    json_format(out,
                ",'max_model_len':%d,'meta':{'n_ctx':%d,'n_ctx_train':%d,'n_vocab':%d,'n_embd':%d,"
                "'n_params':%D,'size':%D}}",
                context, context, model->trained_context, model->vocabulary, model->width,
                (int64_t)model->parameters, (int64_t)model->size);
}

void status_models(exchange *call) {
    size_t count = 0;
    const model_summary *models = catalog_list(call->service->models, true, &call->memory, &count);
    json_format(&call->out, "{'object':'list','data':[");
    for (size_t i = 0; i < count; i++)
        write_model(call, &models[i]);
    buffer_append_string(&call->out, "]}");
}

static void write_model_props(exchange *call) {
    const server_options *options = call->service->options;
    const stoker_model_info *info = stoker_model_get_info(call->model);
    const model_summary model = catalog_summarize(call->service->models, call->entry);
    const stoker_sampling sampling = options->sampling(options->user, call->model);
    json_format(&call->out, ",'default_generation_settings':{'n_ctx':%d,'params':",
                expected_context(call, model.context, info->trained_context));
    write_settings(&call->out, &sampling, options->request.max_tokens);
    json_format(&call->out,
                "},'total_slots':%d,'model_alias':%s,'model_path':%s,'is_sleeping':%b,"
                "'modalities':{'vision':false,'audio':false},'bos_token':%S,'eos_token':%S,"
                "'chat_template':%s,'chat_template_caps':{'supports_tools':%b,"
                "'supports_tool_calls':%b,'supports_reasoning':%b",
                model.parallel, model.name, model.path, model.state == MODEL_SLEEPING,
                stoker_token_text(call->model, info->bos),
                stoker_token_text(call->model, info->eos),
                info->chat_template ? info->chat_template : "", info->chat_template != NULL,
                info->chat_template != NULL, info->has_reasoning);
    /* Without these Pi offers no thinking for a template that has levels and no switch. */
    if (info->has_reasoning && info->chat_template &&
        strstr(info->chat_template, "reasoning_effort"))
        json_format(&call->out, ",'reasoning_effort_levels':['none','low','medium','high']");
    buffer_append_char(&call->out, '}');
    if (model.state == MODEL_LOADED)
        json_format(&call->out,
                    ",'device':%s,'memory':{'weight_bytes':%D,'cache_bytes':%D,"
                    "'cache_capacity':%D,'cache_active':%D,'cache_kept':%D}",
                    info->device, (int64_t)model.stats.weight_bytes,
                    (int64_t)model.stats.cache_bytes, (int64_t)model.stats.cache_capacity,
                    (int64_t)model.stats.cache_active, (int64_t)model.stats.cache_kept);
}

void status_props(exchange *call) {
    const server_options *options = call->service->options;
    json_format(&call->out, "{'build_info':'stoker %r','models_autoload':true,'max_instances':%d",
                slice_of(stoker_version()), options->models_max);
    if (json_get(&call->query, "model") || catalog_find(call->service->models, NULL)) {
        if (!exchange_find_model(call))
            return;
        /* Only a loaded model knows its context, but a look does not wake one that sleeps. */
        const bool loads = !slice_is(json_slice(json_get(&call->query, "autoload")), "false") &&
                           !catalog_summarize(call->service->models, call->entry).context;
        if (!exchange_open_model(call, loads))
            return;
        write_model_props(call);
    }
    buffer_append_char(&call->out, '}');
}

void status_load(exchange *call) {
    if (exchange_find_model(call))
        catalog_load(call->service->models, call->entry);
    json_format(&call->out, "{'success':true}");
}

void status_unload(exchange *call) {
    if (exchange_find_model(call))
        catalog_unload(call->service->models, call->entry);
    json_format(&call->out, "{'success':true}");
}
