/* /stats: one model's device, memory, cache and latest speeds. Asking never loads or wakes it. */
#include "server/routes.h"
#include "server/wire.h"

#include <stdio.h>

static const char *scope_of(const exchange *call) {
    return call->cache_scope ? call->cache_scope : "";
}

void recent_add(const exchange *call, const stoker_usage *usage) {
    recent_replies *recent = &call->service->recent;
    recent_reply added = {.model_name = call->model_name, .usage = *usage};
    snprintf(added.scope, sizeof added.scope, "%s", scope_of(call));
    mutex_lock(&recent->lock);
    recent->items[recent->next] = added;
    recent->next = (recent->next + 1) % RECENT_REPLIES;
    mutex_unlock(&recent->lock);
}

static void write_replies(exchange *call) {
    recent_replies *recent = &call->service->recent;
    mutex_lock(&recent->lock);
    for (size_t i = 0; i < RECENT_REPLIES; i++) {
        const recent_reply *reply = &recent->items[(recent->next + i) % RECENT_REPLIES];
        if (reply->model_name != call->model_name || strcmp(reply->scope, scope_of(call)) != 0)
            continue;
        const stoker_usage *usage = &reply->usage;
        write_separator(&call->out);
        json_format(&call->out,
                    "{'prompt_tokens':%d,'cached_tokens':%d,'generated_tokens':%d,"
                    "'prompt_speed':%f,'generation_speed':%f}",
                    usage->prompt_tokens, usage->cached_tokens, usage->generated_tokens,
                    usage_prompt_speed(usage), usage_reply_speed(usage));
    }
    mutex_unlock(&recent->lock);
}

static void write_loaded(buffer *out, stoker_model *model) {
    const stoker_model_info *info = stoker_model_get_info(model);
    const stoker_model_stats stats = stoker_model_get_stats(model);
    json_format(out,
                "{'device':%s,'description':%s,'architecture':%s,'weight_type':%s,'parameters':%D,"
                "'context':%d,'healthy':%b,'running':%d,'waiting':%d,",
                info->device, info->device_description, info->architecture, info->weight_type,
                (int64_t)info->parameters, info->context, stats.healthy, stats.running,
                stats.waiting);
    json_format(out,
                "'weight_bytes':%D,'cache_bytes':%D,'cache_capacity':%D,'cache_active':%D,"
                "'cache_kept':%D,'prompt_tokens':%D,'cached_tokens':%D}",
                (int64_t)stats.weight_bytes, (int64_t)stats.cache_bytes,
                (int64_t)stats.cache_capacity, (int64_t)stats.cache_active,
                (int64_t)stats.cache_kept, (int64_t)stats.prompt_tokens,
                (int64_t)stats.cached_tokens);
}

void recent_show(exchange *call) {
    catalog *models = call->service->models;
    if (!exchange_find_model(call))
        return;
    json_format(&call->out, "{'model':%s,'loading':%b,'loaded':", call->model_name,
                catalog_summarize(models, call->entry).state == MODEL_LOADING);
    stoker_model *model = catalog_acquire_loaded(models, call->entry);
    if (model) {
        write_loaded(&call->out, model);
        catalog_release(models, call->entry, false);
    } else {
        buffer_append_string(&call->out, "null");
    }
    json_format(&call->out, ",'replies':[");
    write_replies(call);
    buffer_append_string(&call->out, "]}");
}
