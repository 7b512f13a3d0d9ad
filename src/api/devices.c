/* The devices of every back end. */
#include "backend/backend.h"
#include "base/json.h"

#include <stdlib.h>

static void write_device(buffer *out, const device *found) {
    static const char *const kinds[] = {
        [DEVICE_CPU] = "cpu",
        [DEVICE_INTEGRATED_GPU] = "integrated gpu",
        [DEVICE_DISCRETE_GPU] = "discrete gpu",
        [DEVICE_NPU] = "npu",
        [DEVICE_SOFTWARE] = "software",
    };
    json_format(out,
                "{'name':%s,'available':true,'kind':%s,'description':%s,'driver':%s,'features':%s,"
                "'memory_total':%D,'memory_free':%D,'shares_host_memory':%b}",
                found->name, kinds[found->kind], found->description, found->driver, found->features,
                (int64_t)found->memory_total, (int64_t)found->memory_free,
                found->shares_host_memory);
}

stoker_status stoker_devices(char **json_text, stoker_error *error) {
    buffer out = {0};
    buffer_append_char(&out, '[');
    for (const backend *const *each = backends; *each; each++) {
        device_list devices = {0};
        stoker_error failure;
        if ((*each)->probe(NULL, &devices, &failure) != STOKER_OK) {
            buffer_append_string(&out, out.size > 1 ? "," : "");
            json_format(&out, "{'name':%s,'available':false,'reason':%s}", (*each)->name,
                        failure.message);
        }
        for (size_t i = 0; i < devices.count; i++) {
            buffer_append_string(&out, out.size > 1 ? "," : "");
            write_device(&out, &devices.items[i]);
        }
        free(devices.items);
    }
    buffer_append_char(&out, ']');
    *json_text = buffer_take(&out);
    return *json_text ? STOKER_OK : FAIL_MEMORY(error);
}
