/* The page at /, which names the models and the routes. */
#include "server/routes.h"

static void write_code_item(buffer *out, const char *label, const char *text) {
    buffer_printf(out, "<li>%s <code>", label);
    for (; *text; text++) {
        if (strchr("<>&", *text))
            buffer_printf(out, "&#%d;", *text);
        else
            buffer_append_char(out, *text);
    }
    buffer_append_string(out, "</code>\n");
}

void page_show(exchange *call) {
    buffer *out = &call->out;
    buffer_printf(
        out,
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n"
        "<meta name=viewport content='width=device-width'>\n"
        "<meta name=color-scheme content='light dark'>\n<title>stoker</title>\n"
        "<body style='font-family:sans-serif;max-width:40em;margin:2em auto;padding:1em'>\n"
        "<h1>stoker %s</h1>\n<p>To connect a coding agent, run <code>stoker agent "
        "pi</code>, <code>opencode</code> or <code>codex</code>.\n",
        stoker_version());
    if (call->authorized) {
        size_t count = 0;
        const model_summary *models =
            catalog_list(call->service->models, true, &call->memory, &count);
        buffer_append_string(out, "<h2>Models</h2>\n<ul>\n");
        for (size_t i = 0; i < count; i++)
            write_code_item(
                out, models[i].state == MODEL_LOADED ? "Loaded:" : "Available:", models[i].name);
        buffer_append_string(out, "</ul>\n");
    }
    buffer_append_string(out, "<h2>Routes</h2>\n<ul>\n");
    for (const route *row = routes; row->path; row++)
        write_code_item(out, row->method, row->path);
    buffer_append_string(out, "</ul>\n");
    call->content_type = "text/html; charset=utf-8";
}
