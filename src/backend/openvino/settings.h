/* What differs between OpenVINO's devices: the form of the programs, and the properties. */
#pragma once

#include "backend/backend.h"
#include "backend/openvino/program.h"

typedef struct settings {
    arena memory;
    const char *device_name; /* OpenVINO's, such as "GPU.1" */
    bool fixed_shapes;       /* the NPU's path */
    translate_options translation;
    const char *cache_type;
    int threads;
    ARRAY(ov_property) properties;
} settings;

/* Free the settings after a failure too. */
stoker_status settings_choose(settings *self, const device *target, const graph *model,
                              const backend_options *options, stoker_error *error);
void settings_free(settings *self);

/* Replaces an earlier value. Running out of memory shows in `memory.failed`. */
void settings_set(settings *self, const char *key, const char *text);

/* The value that the user gave a property, or NULL. `options` may be NULL. */
const char *user_property(const backend_options *options, const char *key);
bool user_property_is(const backend_options *options, const char *key, const char *expected);
