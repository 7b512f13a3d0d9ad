/* The doctor's report for people. */
#include "cli/doctor.h"

#include <math.h>

static const char *text_of(const json *object, const char *key) {
    return json_string(json_get(object, key), "");
}

static int count_of(const json *object, const char *key) {
    return (int)json_integer(json_get(object, key), 0);
}

static size_text size_of(const json *object, const char *key) {
    return size_text_of((uint64_t)json_integer(json_get(object, key), 0));
}

/* The label may be empty, to continue the one above. */
PRINTF_LIKE(3, 4) static void line(buffer *out, const char *label, const char *format, ...) {
    buffer_printf(out, "  %-15s ", label);
    va_list values;
    va_start(values, format);
    buffer_vprintf(out, format, values);
    va_end(values);
    buffer_append_char(out, '\n');
}

void describe_system(buffer *out, const json *part) {
    buffer_append_string(out, "System\n");
    line(out, "stoker", "%s", text_of(part, "stoker"));
    line(out, "system", "%s, %s, %s", text_of(part, "name"), text_of(part, "kernel"),
         text_of(part, "architecture"));
    line(out, "memory", "%s free of %s", size_of(part, "memory_free").text,
         size_of(part, "memory_total").text);
    line(out, "fast cores", "%d", count_of(part, "fast_cores"));
    const json *accelerators = json_get(part, "accelerators");
    if (!json_count(accelerators))
        line(out, "PCI bus", "no GPU or NPU");
    JSON_EACH (each, accelerators)
        line(out, text_of(each, "name"), "%s at %s, kernel driver %s", text_of(each, "id"),
             text_of(each, "address"),
             *text_of(each, "kernel_driver") ? text_of(each, "kernel_driver") : "missing");
    buffer_append_string(out, "\nDevices\n");
}

void describe_tested_device(buffer *out, const json *part) {
    if (!json_bool(json_get(part, "available"), false)) {
        line(out, text_of(part, "name"), "not available: %s", text_of(part, "reason"));
        return;
    }
    line(out, text_of(part, "name"), "%s (%s)", text_of(part, "description"),
         text_of(part, "kind"));
    if (*text_of(part, "driver"))
        line(out, "", "driver: %s", text_of(part, "driver"));
    if (*text_of(part, "features"))
        line(out, "", "kernels: %s", text_of(part, "features"));
    if (!json_bool(json_get(part, "shares_host_memory"), true))
        line(out, "", "memory: %s free of %s", size_of(part, "memory_free").text,
             size_of(part, "memory_total").text);
    const json *test = json_get(part, "self_test");
    if (json_bool(json_get(test, "passed"), false))
        line(out, "", "self-test passed, within %.2f%% of the f32 interpreter",
             100 * json_number(json_get(test, "difference"), 0));
    else if (json_is_set(test))
        line(out, "", "self-test FAILED: %s", text_of(test, "problem"));
}

void describe_advice(buffer *out, const json *part) {
    buffer_append_string(out, json_count(part) ? "\nAdvice\n" : "");
    JSON_EACH (each, part)
        buffer_printf(out, "  %s.\n    %s\n", text_of(each, "problem"), text_of(each, "fix"));
}

void describe_examined_model(buffer *out, const json *part) {
    buffer_append_string(out, "\nModel\n");
    if (json_is_set(json_get(part, "name"))) {
        line(out, "name", "%s (%s), %s, %s", text_of(part, "name"), text_of(part, "architecture"),
             text_of(part, "weight_type"), size_of(part, "file_size").text);
        const slice tools = json_slice(json_get(part, "tools"));
        const slice thinking = json_slice(json_get(part, "thinking"));
        line(out, "tools", "%s",
             slice_is(tools, "native")    ? "in its template's own syntax"
             : slice_is(tools, "generic") ? "not in its template, so they use a generic form"
                                          : "no: it has no chat template");
        line(out, "thinking", "%s",
             slice_is(thinking, "switch")  ? "yes, and --reasoning turns it on and off"
             : slice_is(thinking, "fixed") ? "yes, with no switch; --reasoning-budget limits it"
                                           : "no");
    }
    if (json_is_set(json_get(part, "problem")))
        line(out, "cannot run", "%s", text_of(part, "problem"));
    else
        line(out, "runs on", "%s (%s)", text_of(part, "device"), text_of(part, "reason"));
}

static void describe_speed(buffer *out, const json *speed) {
    buffer_printf(out, "%.1f t/s", json_number(json_get(speed, "tokens_per_second"), 0));
    const double joules = json_number(json_get(speed, "joules_per_token"), NAN);
    if (!isnan(joules))
        buffer_printf(out, " (%.3g J/token)", joules);
}

void describe_placement(buffer *out, const json *part) {
    buffer_printf(out, "\nOn %s\n", text_of(part, "device"));
    if (json_bool(json_get(part, "fits"), false)) {
        line(out, "weights", "%s of %s%s", size_of(part, "weight_bytes").text,
             size_of(part, "memory").text,
             json_bool(json_get(part, "pages_weights"), false)
                 ? "; some are read from the file as needed, which is slow"
                 : "");
        line(out, "context", "%d tokens; the most that fits is %d", count_of(part, "context"),
             count_of(part, "largest_context"));
    }
    JSON_EACH (each, json_get(part, "speeds")) {
        buffer_printf(out, "  depth %-9d prompt ", count_of(each, "depth"));
        describe_speed(out, json_get(each, "prompt"));
        buffer_append_string(out, ", generation ");
        describe_speed(out, json_get(each, "generation"));
        buffer_append_char(out, '\n');
    }
    if (json_bool(json_get(part, "energy_needs_root"), false))
        line(out, "energy", "only root may read this system's counters");
    if (json_is_set(json_get(part, "problem")))
        line(out, "cannot run", "%s", text_of(part, "problem"));
}
