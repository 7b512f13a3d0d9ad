#include "cli/doctor_advice.h"

typedef enum need {
    INTEL_VULKAN,
    AMD_VULKAN,
    NVIDIA_VULKAN,
    INTEL_OPENCL,
    INTEL_NPU,
    FIRMWARE,
    NEED_COUNT,
} need;

typedef struct distribution {
    const char *id; /* between spaces, as in hardware.system_ids */
    const char *install;
    const char *packages[NEED_COUNT]; /* NULL where it has none */
} distribution;

/* Ubuntu stands before Debian, which it names as its ancestor. */
static const distribution distributions[] = {
    {" ubuntu ",
     "apt install",
     {
         [INTEL_VULKAN] = "mesa-vulkan-drivers libvulkan1",
         [AMD_VULKAN] = "mesa-vulkan-drivers libvulkan1",
         [INTEL_OPENCL] = "intel-opencl-icd ocl-icd-libopencl1",
         [FIRMWARE] = "linux-firmware",
     }},
    {" debian ",
     "apt install",
     {
         [INTEL_VULKAN] = "mesa-vulkan-drivers libvulkan1",
         [AMD_VULKAN] = "mesa-vulkan-drivers libvulkan1",
         [NVIDIA_VULKAN] = "nvidia-vulkan-icd",
         [INTEL_OPENCL] = "intel-opencl-icd ocl-icd-libopencl1",
         [FIRMWARE] = "firmware-linux",
     }},
    {" arch ",
     "pacman -S",
     {
         [INTEL_VULKAN] = "vulkan-intel vulkan-icd-loader",
         [AMD_VULKAN] = "vulkan-radeon vulkan-icd-loader",
         [NVIDIA_VULKAN] = "nvidia-utils vulkan-icd-loader",
         [INTEL_OPENCL] = "intel-compute-runtime ocl-icd",
         [INTEL_NPU] = "intel-npu-driver",
         [FIRMWARE] = "linux-firmware",
     }},
    {" fedora ",
     "dnf install",
     {
         [INTEL_VULKAN] = "mesa-vulkan-drivers vulkan-loader",
         [AMD_VULKAN] = "mesa-vulkan-drivers vulkan-loader",
         [INTEL_OPENCL] = "intel-compute-runtime ocl-icd",
         [INTEL_NPU] = "intel-npu-driver",
         [FIRMWARE] = "linux-firmware",
     }},
    {" suse ",
     "zypper install",
     {
         [INTEL_VULKAN] = "libvulkan_intel libvulkan1",
         [AMD_VULKAN] = "libvulkan_radeon libvulkan1",
         [INTEL_OPENCL] = "intel-opencl",
         [FIRMWARE] = "kernel-firmware-all",
     }},
};

/* For a distribution that has no package, or is not known. */
static const char *const sources[NEED_COUNT] = {
    [INTEL_VULKAN] = "Mesa's Vulkan driver for Intel, and the Vulkan loader",
    [AMD_VULKAN] = "Mesa's Vulkan driver for AMD, and the Vulkan loader",
    [NVIDIA_VULKAN] = "NVIDIA's driver, and the Vulkan loader",
    [INTEL_OPENCL] = "https://github.com/intel/compute-runtime/releases",
    [INTEL_NPU] = "https://github.com/intel/linux-npu-driver/releases",
    [FIRMWARE] = "linux-firmware",
};

/* The OpenVINO back end looks in this folder. */
static const char install_openvino[] =
    "python3 -m venv ~/.local/share/openvino && ~/.local/share/openvino/bin/pip install openvino";

/* Without Resizable BAR, a card shows the CPU only this much of its memory. */
static const uint64_t SMALL_WINDOW = 256 << 20;

typedef struct adviser {
    const hardware *machine;
    const json *devices;
    buffer *out;
    size_t start;
    arena memory;
} adviser;

const char *accelerator_name(const accelerator *found) {
    if (found->vendor == VENDOR_INTEL)
        return found->is_npu ? "Intel NPU" : "Intel GPU";
    return found->vendor == VENDOR_AMD ? "AMD GPU" : "NVIDIA GPU";
}

static void advise(adviser *self, const accelerator *found, const char *problem, const char *fix) {
    buffer_append_string(self->out, self->out->size > self->start ? "," : "");
    json_format(self->out, "{'problem':%s,'fix':%s}",
                arena_printf(&self->memory, "The %s at %s %s", accelerator_name(found),
                             found->address, problem ? problem : ""),
                fix);
}

static const char *install_command(adviser *self, need wanted) {
    const distribution *row = distributions, *end = row + COUNT_OF(distributions);
    while (row != end && !strstr(self->machine->system_ids, row->id))
        row++;
    return row != end && row->packages[wanted]
               ? arena_printf(&self->memory, "sudo %s %s", row->install, row->packages[wanted])
               : arena_printf(&self->memory, "Install %s", sources[wanted]);
}

/* Counts the working devices whose name starts so and whose description holds `vendor`. */
static int count_devices(const adviser *self, const char *name, const char *vendor) {
    int count = 0;
    JSON_EACH (each, self->devices)
        count += json_bool(json_get(each, "available"), false) &&
                 slice_starts_with(json_slice(json_get(each, "name")), slice_of(name)) &&
                 strstr(json_string(json_get(each, "description"), ""), vendor);
    return count;
}

/* A back end that is in this build lists either its devices or its failure. */
static bool is_built_with(const adviser *self, const char *name) {
    JSON_EACH (each, self->devices)
        if (slice_starts_with(json_slice(json_get(each, "name")), slice_of(name)))
            return true;
    return false;
}

static bool is_reachable(const accelerator *found) {
    /* NVIDIA's own driver needs no render node. */
    return found->accessible || strcmp(found->kernel_driver, "nvidia") == 0;
}

/* A back end does not say which of two GPUs of one vendor it found, so they are counted. */
static bool is_missed(const adviser *self, const accelerator *found, const char *name) {
    const char *vendor = found->is_npu                   ? ""
                         : found->vendor == VENDOR_INTEL ? "Intel"
                         : found->vendor == VENDOR_AMD   ? "AMD"
                                                         : "NVIDIA";
    int alike = 0;
    for (const accelerator *other = self->machine->accelerators; other <= found; other++)
        alike +=
            other->vendor == found->vendor && other->is_npu == found->is_npu && is_reachable(other);
    return count_devices(self, name, vendor) < alike;
}

static void advise_on_access(adviser *self, const accelerator *found) {
    arena *memory = &self->memory;
    if (!*found->kernel_driver || !*found->node) {
        const char *firmware = install_command(self, FIRMWARE);
        advise(self, found, "has no kernel driver for computing",
               arena_printf(memory, "%s, and start a newer kernel", firmware ? firmware : ""));
    } else if (!*found->group) {
        advise(self, found, arena_printf(memory, "has no %s here", found->node),
               arena_printf(memory, "In a container, pass --device %s", found->node));
    } else {
        /* Where no rule of udev gave it a group, joining its owner's would give away too much. */
        const char *fix =
            strcmp(found->group, "root") == 0
                ? arena_printf(memory, "sudo chgrp render %1$s && sudo chmod g+rw %1$s",
                               found->node)
                : arena_printf(memory, "sudo usermod -aG %s \"$USER\", and log in again",
                               found->group);
        advise(self, found, arena_printf(memory, "is closed to this user (%s)", found->node), fix);
    }
}

static void advise_on_gpu(adviser *self, const accelerator *found) {
    const need driver = found->vendor == VENDOR_INTEL ? INTEL_VULKAN
                        : found->vendor == VENDOR_AMD ? AMD_VULKAN
                                                      : NVIDIA_VULKAN;
    if (!is_built_with(self, "vulkan"))
        advise(self, found, "needs the Vulkan back end, which this build lacks",
               "Build again after ./start has installed the packages");
    else if (is_missed(self, found, "vulkan:"))
        advise(self, found, "has no Vulkan driver, or one too old for it",
               install_command(self, driver));
    if (found->vendor != VENDOR_INTEL)
        return;
    if (count_devices(self, "openvino:", "") && is_missed(self, found, "openvino:gpu"))
        advise(self, found, "has no OpenCL driver, which only --device openvino:gpu needs",
               install_command(self, INTEL_OPENCL));
    const bool integrated = slice_starts_with(slice_of(found->address), SLICE("0000:00:"));
    if (!integrated && found->window_bytes && found->window_bytes <= SMALL_WINDOW)
        advise(self, found, "runs without Resizable BAR, which slows an Arc card",
               "Turn on Above 4G Decoding and Resizable BAR in the firmware's setup");
}

static void advise_on_npu(adviser *self, const accelerator *found) {
    if (!is_built_with(self, "openvino"))
        advise(self, found, "needs the OpenVINO back end, which this build lacks",
               "Build again with -Dopenvino=true");
    else if (!count_devices(self, "openvino:", ""))
        advise(self, found, "needs OpenVINO", install_openvino);
    else if (is_missed(self, found, "openvino:npu"))
        advise(self, found, "has no user-mode driver", install_command(self, INTEL_NPU));
}

void advice_write(const hardware *machine, const json *devices, buffer *out) {
    adviser self = {machine, devices, out, out->size};
    for (size_t i = 0; i < machine->accelerator_count; i++) {
        const accelerator *found = &machine->accelerators[i];
        if (!is_reachable(found))
            advise_on_access(&self, found);
        else if (found->is_npu)
            advise_on_npu(&self, found);
        else
            advise_on_gpu(&self, found);
    }
    out->failed |= self.memory.failed;
    arena_free(&self.memory);
}
