/* Drives the template engine: {"template": source}, then {"trusted": {}, "untrusted": {}}. */
#include "tool.h"

#include "base/thread.h"
#include "text/jinja.h"

static stoker_status handle(void *state, const json *request, buffer *answer, stoker_error *error) {
    jinja_template **compiled = state;
    if (json_get(request, "template")) {
        jinja_free(*compiled);
        *compiled = NULL;
        buffer_append_string(answer, "{}");
        return jinja_compile(json_slice(json_get(request, "template")), compiled, error);
    }
    jinja_output output = {0};
    const double start = clock_seconds();
    const stoker_status status =
        jinja_render(*compiled, json_get(request, "trusted"), json_get(request, "untrusted"),
                     json_integer(json_get(request, "now"), 0), &output, error);
    json_format(answer, "{'seconds':%f,'text':%S,'untrusted':[", clock_seconds() - start,
                buffer_slice(&output.text));
    for (size_t i = 0; i < output.untrusted.count; i++)
        buffer_printf(answer, "%s[%zu,%zu]", i ? "," : "", output.untrusted.items[i].begin,
                      output.untrusted.items[i].end);
    buffer_append_string(answer, "]}");
    jinja_output_free(&output);
    return status;
}

int main(void) {
    jinja_template *compiled = NULL;
    const int status = serve_lines(handle, &compiled);
    jinja_free(compiled);
    return status;
}
