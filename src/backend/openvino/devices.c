#include "backend/openvino/devices.h"

#include "backend/openvino/settings.h"
#include "base/machine.h"

#include <stdio.h>
#include <stdlib.h>

static device host_device(device_kind kind, const char *name) {
    device made = {
        .backend = &openvino_backend,
        .kind = kind,
        .memory_total = machine_memory_total(),
        .memory_free = machine_memory_available(),
        .shares_host_memory = true,
    };
    snprintf(made.name, sizeof made.name, "%s", name);
    snprintf(made.driver, sizeof made.driver, "OpenVINO %.*s in %.90s",
             (int)MIN(strcspn(ov.version, "-"), 16), ov.version, ov.path);
    return made;
}

static uint64_t number_property(const char *name, const char *key) {
    char text[32];
    runtime_property(name, key, text, sizeof text);
    return strtoull(text, NULL, 10);
}

static device describe_gpu(const char *name) {
    char type[32];
    runtime_property(name, "DEVICE_TYPE", type, sizeof type);
    const bool is_discrete = strcmp(type, "discrete") == 0;
    device made = host_device(is_discrete ? DEVICE_DISCRETE_GPU : DEVICE_INTEGRATED_GPU, "");
    made.index = name[3] == '.' ? (int)strtol(name + 4, NULL, 10) : 0;
    snprintf(made.name, sizeof made.name, "openvino:gpu.%d", made.index);
    made.shares_host_memory = !is_discrete;
    made.memory_total = number_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE");
    made.memory_free = is_discrete ? made.memory_total : MIN(made.memory_free, made.memory_total);
    return made;
}

static bool add_device(const char *name, device_list *devices) {
    device made;
    if (strcmp(name, "CPU") == 0)
        made = host_device(DEVICE_CPU, "openvino:cpu");
    else if (strcmp(name, "NPU") == 0)
        made = host_device(DEVICE_NPU, "openvino:npu");
    else if (strncmp(name, "GPU", 3) == 0)
        made = describe_gpu(name);
    else
        return true;
    runtime_property(name, "FULL_DEVICE_NAME", made.description, sizeof made.description);
    runtime_property(name, "OPTIMIZATION_CAPABILITIES", made.features, sizeof made.features);
    return ARRAY_PUSH(devices, made);
}

stoker_status openvino_probe(const backend_options *options, device_list *devices,
                             stoker_error *error) {
    TRY(runtime_open(error));
    ov_names names;
    TRY(runtime_check(ov.core_get_available_devices(ov.core, &names), "list its devices", error));
    const bool rehearses = user_property_is(options, "NPUW_DEVICES", "CPU");
    bool fits = true;
    for (size_t i = 0; i < names.count; i++)
        if (!rehearses || strcmp(names.items[i], "NPU") != 0)
            fits &= add_device(names.items[i], devices);
    ov.available_devices_free(&names);
    if (rehearses) {
        device stand_in = host_device(DEVICE_NPU, "openvino:npu");
        snprintf(stand_in.description, sizeof stand_in.description,
                 "the NPU's programs running on the CPU, as NPUW_DEVICES=CPU asks");
        fits &= ARRAY_PUSH(devices, stand_in);
    }
    return fits ? STOKER_OK : FAIL_MEMORY(error);
}

const char *openvino_advice(const char *name) {
    if (slice_starts_with(slice_of(name), SLICE("openvino:gpu")))
        return "an Intel GPU needs the OpenCL driver (intel-opencl-icd, or intel-compute-runtime) "
               "and access to /dev/dri, usually through the group render";
    if (strcmp(name, "openvino:npu") == 0)
        return "an Intel NPU needs the intel_vpu kernel module, Intel's linux-npu-driver with its "
               "compiler, and access to /dev/accel, usually through the group render";
    return NULL;
}
