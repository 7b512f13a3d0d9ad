/* OpenVINO's public C API, opened at run time. Its headers are not needed to build. */
#pragma once

#include "base/error.h"

typedef struct ov_core ov_core;
typedef struct ov_model ov_model;
typedef struct ov_compiled ov_compiled;
typedef struct ov_request ov_request;
typedef struct ov_tensor ov_tensor;

/* The numbers are OpenVINO's. */
typedef enum element {
    ELEMENT_BOOLEAN = 1,
    ELEMENT_BF16 = 2,
    ELEMENT_F16 = 3,
    ELEMENT_F32 = 4,
    ELEMENT_I4 = 6,
    ELEMENT_I8 = 7,
    ELEMENT_I32 = 9,
    ELEMENT_U4 = 14,
    ELEMENT_U8 = 16,
} element;

typedef struct ov_shape {
    int64_t rank;
    const int64_t *dims;
} ov_shape;

typedef struct ov_property {
    const char *key, *value;
} ov_property;

typedef struct ov_names {
    char **items;
    size_t count;
} ov_names;

typedef struct ov_profile_entry {
    enum { OV_NOT_RUN, OV_OPTIMIZED_OUT, OV_EXECUTED } status;
    int64_t microseconds, cpu_microseconds;
    const char *name, *kernel, *type;
} ov_profile_entry;

typedef struct ov_profile {
    ov_profile_entry *items;
    size_t count;
} ov_profile;

/* Each is the function whose name is "ov_" and this. An int result is 0 for success. */
/* clang-format off */
#define OPENVINO_FUNCTIONS(F) \
    F(const char *, get_last_err_msg, (void)) \
    F(void, free, (const char *)) \
    F(int, core_create, (ov_core **)) \
    F(void, core_free, (ov_core *)) \
    F(int, core_get_available_devices, (const ov_core *, ov_names *)) \
    F(void, available_devices_free, (ov_names *)) \
    F(int, core_get_property, (const ov_core *, const char *, const char *, char **)) \
    F(int, core_set_properties, (const ov_core *, const char *, size_t, const ov_property *)) \
    F(int, core_read_model_from_memory_buffer, \
      (const ov_core *, const char *, size_t, const ov_tensor *, ov_model **)) \
    F(void, model_free, (ov_model *)) \
    F(int, core_compile_model_props, \
      (const ov_core *, const ov_model *, const char *, size_t, const ov_property *, \
       ov_compiled **)) \
    F(int, core_import_model, \
      (const ov_core *, const void *, size_t, const char *, ov_compiled **)) \
    F(int, compiled_model_export_model, (const ov_compiled *, const char *)) \
    F(int, compiled_model_create_infer_request, (const ov_compiled *, ov_request **)) \
    F(void, compiled_model_free, (ov_compiled *)) \
    F(int, infer_request_set_input_tensor_by_index, (ov_request *, size_t, const ov_tensor *)) \
    F(int, infer_request_set_output_tensor_by_index, (ov_request *, size_t, const ov_tensor *)) \
    F(int, infer_request_get_output_tensor_by_index, (const ov_request *, size_t, ov_tensor **)) \
    F(int, infer_request_infer, (ov_request *)) \
    F(int, infer_request_get_profiling_info, (const ov_request *, ov_profile *)) \
    F(void, profiling_info_list_free, (ov_profile *)) \
    F(void, infer_request_free, (ov_request *)) \
    F(int, tensor_create, (element, ov_shape, ov_tensor **)) \
    F(int, tensor_create_from_host_ptr, (element, ov_shape, void *, ov_tensor **)) \
    F(int, tensor_get_byte_size, (const ov_tensor *, size_t *)) \
    F(int, tensor_data, (const ov_tensor *, void **)) \
    F(void, tensor_free, (ov_tensor *))
/* clang-format on */

typedef struct openvino_runtime {
#define DECLARE(result, name, parameters) result(*name) parameters;
    OPENVINO_FUNCTIONS(DECLARE)
#undef DECLARE
    char version[64], path[512];
    ov_core *core; /* for questions about devices; it also keeps their plugins loaded */
} openvino_runtime;

/* Valid, and unchanging, once runtime_open has succeeded. */
extern openvino_runtime ov;

/* Looks for the runtime on the first call. Any thread may call. */
stoker_status runtime_open(stoker_error *error);

/* Turns a call's result into a status, with the message "OpenVINO could not <action>: <why>". */
stoker_status runtime_check(int result, const char *action, stoker_error *error);

/* Copies a device's property, or "" if it has none. */
void runtime_property(const char *device_name, const char *key, char *text, size_t size);
