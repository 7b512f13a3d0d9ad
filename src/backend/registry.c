/* The back ends in this build, and finding a device by its name. */
#include "backend/backend.h"
#include "config.h"

#include <stdlib.h>

const backend *const backends[] = {
#ifdef HAVE_CPU
    &cpu_backend,
#endif
#ifdef HAVE_VULKAN
    &vulkan_backend,
#endif
#ifdef HAVE_OPENVINO
    &openvino_backend,
#endif
    &reference_backend, NULL,
};

/* 0 if `name` does not fit. A name without its number fits each device that has one. */
static int rank(const device *candidate, const char *name) {
    static const int by_kind[] = {
        [DEVICE_SOFTWARE] = 1,       [DEVICE_NPU] = 2,          [DEVICE_CPU] = 3,
        [DEVICE_INTEGRATED_GPU] = 4, [DEVICE_DISCRETE_GPU] = 5,
    };
    if (!slice_starts_with(slice_of(candidate->name), slice_of(name)))
        return 0;
    const char next = candidate->name[strlen(name)];
    return next == '\0' ? 9 : next == ':' || next == '.' ? by_kind[candidate->kind] : 0;
}

static stoker_status choose(const backend *owner, const device_list *devices, const char *name,
                            device *found, stoker_error *error) {
    int best = 0;
    buffer names = {0};
    for (size_t i = 0; i < devices->count; i++) {
        buffer_printf(&names, "%s%s", i ? ", " : "", devices->items[i].name);
        if (rank(&devices->items[i], name) > best) {
            *found = devices->items[i];
            best = rank(found, name);
        }
    }
    const char *advice = owner->advice ? owner->advice(name) : NULL;
    if (!best)
        error_set(error, STOKER_DEVICE, "there is no device %s here (found: %s)%s%s", name,
                  names.size ? names.data : "none", advice ? "; " : "", advice ? advice : "");
    buffer_free(&names);
    return best ? STOKER_OK : STOKER_DEVICE;
}

stoker_status device_find(const char *name, const backend_options *options, device *found,
                          stoker_error *error) {
    const slice backend_name = {name, strcspn(name, ":")};
    for (const backend *const *each = backends; *each; each++) {
        if (!slice_is(backend_name, (*each)->name))
            continue;
        device_list devices = {0};
        stoker_status status = (*each)->probe(options, &devices, error);
        if (status == STOKER_OK)
            status = choose(*each, &devices, name, found, error);
        free(devices.items);
        return status;
    }
    if (slice_is(backend_name, "vulkan") || slice_is(backend_name, "openvino"))
        return FAIL(error, STOKER_DEVICE, "this stoker was built without its %.*s back end",
                    SLICE_ARGS(backend_name));
    return FAIL(error, STOKER_INVALID,
                "unknown device \"%s\": use auto, cpu, vulkan[:N] or openvino:cpu|gpu[.N]|npu",
                name);
}
