/* The web page at /, and its files under /page/. */
#include "server/page.h"

#include "server/routes.h"

static const struct {
    const char *ending, *type;
} content_types[] = {
    {".html", "text/html; charset=utf-8"},
    {".js", "text/javascript; charset=utf-8"},
    {".css", "text/css; charset=utf-8"},
    {".svg", "image/svg+xml"},
};

void page_show(exchange *call) {
    const char *name = strcmp(call->path, "/") == 0 ? "index.html" : call->path + strlen("/page/");
    const page_file *file = page_files;
    while (file->name && strcmp(file->name, name) != 0)
        file++;
    if (!file->name) {
        exchange_refuse(call, 404, "the page has no such file");
        return;
    }
    buffer_append(&call->out, file->data, file->size);
    for (size_t i = 0; i < COUNT_OF(content_types); i++)
        if (slice_ends_with(slice_of(name), slice_of(content_types[i].ending)))
            call->content_type = content_types[i].type;
}
