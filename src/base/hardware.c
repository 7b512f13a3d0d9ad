#include "base/hardware.h"

#include "base/file.h"

#include <grp.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { CLASS_DISPLAY = 0x03, CLASS_ACCELERATOR = 0x12, BASE_ADDRESS_REGISTERS = 6 };

static const char *or_empty(const char *text) {
    return text ? text : "";
}

static const char *join(arena *owner, const char *start, const char *end) {
    return or_empty(arena_printf(owner, "%s%s", start, end));
}

/* Empty if it cannot be read. */
static const char *read_small(arena *owner, const char *start, const char *end) {
    buffer text = {0};
    const bool read = file_read(join(owner, start, end), &text, NULL) == STOKER_OK;
    const char *copy = read ? arena_copy(owner, text.data, text.size) : NULL;
    buffer_free(&text);
    return or_empty(copy);
}

/* The value in a text of KEY=value lines, without its quotes. */
static const char *variable(arena *owner, const char *text, const char *key) {
    const char *line = strstr(join(owner, "\n", text), join(owner, join(owner, "\n", key), "="));
    const char *value = line ? line + strlen(key) + 2 : "";
    const char quote[] = {*value == '"' || *value == '\'' ? *value : '\0', '\0'};
    value += strlen(quote);
    return or_empty(arena_copy(owner, value, strcspn(value, *quote ? quote : "\n")));
}

static void find_node(arena *owner, const char *root, const char *folder, accelerator *found) {
    path_list nodes = {0};
    paths_matching(owner, slice_of(folder), found->is_npu ? "/accel/accel*" : "/drm/renderD*",
                   &nodes);
    found->node = found->group = "";
    if (nodes.count)
        found->node =
            join(owner, found->is_npu ? "/dev/accel" : "/dev/dri", strrchr(nodes.items[0], '/'));
    free(nodes.items);
    const char *path = join(owner, root, found->node);
    struct stat info;
    if (!*found->node || stat(path, &info) != 0)
        return;
    const struct group *group = getgrgid(info.st_gid);
    found->group = or_empty(group ? arena_string(owner, group->gr_name)
                                  : arena_printf(owner, "%u", (unsigned)info.st_gid));
    found->accessible = access(path, R_OK | W_OK) == 0;
}

/* Each line holds the start, the end and the flags of one range. */
static uint64_t largest_range(const char *resources) {
    uint64_t largest = 0;
    for (int i = 0; i < BASE_ADDRESS_REGISTERS; i++) {
        uint64_t fields[3];
        for (size_t k = 0; k < COUNT_OF(fields); k++) {
            char *rest;
            fields[k] = strtoull(resources, &rest, 16);
            resources = rest;
        }
        if (fields[1] > fields[0])
            largest = MAX(largest, fields[1] - fields[0] + 1);
    }
    return largest;
}

static bool read_accelerator(arena *owner, const char *root, const char *folder,
                             accelerator *found) {
    const char *event = read_small(owner, folder, "/uevent");
    const unsigned long kind = strtoul(variable(owner, event, "PCI_CLASS"), NULL, 16) >> 16;
    char *product;
    const unsigned vendor = (unsigned)strtoul(variable(owner, event, "PCI_ID"), &product, 16);
    const bool is_gpu = kind == CLASS_DISPLAY &&
                        (vendor == VENDOR_INTEL || vendor == VENDOR_AMD || vendor == VENDOR_NVIDIA);
    const bool is_npu = kind == CLASS_ACCELERATOR && vendor == VENDOR_INTEL;
    if (!is_gpu && !is_npu)
        return false;
    *found = (accelerator){
        .address = strrchr(folder, '/') + 1,
        .vendor = vendor,
        .product = (unsigned)strtoul(product + (*product == ':'), NULL, 16),
        .is_npu = is_npu,
        .kernel_driver = variable(owner, event, "DRIVER"),
        .window_bytes = largest_range(read_small(owner, folder, "/resource")),
    };
    find_node(owner, root, folder, found);
    return true;
}

bool hardware_survey(arena *owner, const char *root, hardware *found) {
    const char *release = read_small(owner, root, "/etc/os-release");
    struct utsname kernel = {0};
    uname(&kernel);
    path_list folders = {0};
    const bool listed = paths_matching(owner, slice_of(root), "/sys/bus/pci/devices/*", &folders);
    *found = (hardware){
        .system_name = variable(owner, release, "PRETTY_NAME"),
        .system_ids = arena_printf(owner, " %s %s ", variable(owner, release, "ID"),
                                   variable(owner, release, "ID_LIKE")),
        .kernel = arena_printf(owner, "%s %s", kernel.sysname, kernel.release),
        .architecture = arena_string(owner, kernel.machine),
        .accelerators = ARENA_NEW(owner, accelerator, folders.count + 1),
    };
    for (size_t i = folders.count; found->accelerators && i--;)
        found->accelerator_count += read_accelerator(
            owner, root, folders.items[i], &found->accelerators[found->accelerator_count]);
    free(folders.items);
    return listed && !owner->failed;
}

/* ---- Energy ---- */

static double read_counter(const char *path) {
    buffer text = {0};
    const bool read = file_read(path, &text, NULL) == STOKER_OK && text.size;
    const double count = read ? strtod(text.data, NULL) : NAN;
    buffer_free(&text);
    return count;
}

/* Adds the `counter` of each folder whose `name` starts so. Returns whether there was one. */
static bool add_counters(arena *owner, const char *root, const char *pattern, const char *name,
                         const char *counter, energy_meter *meter) {
    const int before = meter->count;
    path_list folders = {0};
    paths_matching(owner, slice_of(root), pattern, &folders);
    for (size_t i = 0; i < folders.count && meter->count < MAX_ENERGY_COUNTERS; i++) {
        const char *folder = folders.items[i], *path = join(owner, folder, counter);
        if (!file_stat(path).exists ||
            !slice_starts_with(slice_of(read_small(owner, folder, "/name")), slice_of(name)))
            continue;
        meter->counters[meter->count].path = path;
        meter->counters[meter->count].range =
            read_counter(join(owner, folder, "/max_energy_range_uj"));
        meter->counters[meter->count].start = read_counter(path);
        meter->denied |= isnan(meter->counters[meter->count++].start);
    }
    free(folders.items);
    return meter->count > before;
}

void energy_start(arena *owner, const char *root, bool with_cards, energy_meter *meter) {
    *meter = (energy_meter){0};
    const bool found =
        add_counters(owner, root, "/sys/class/powercap/intel-rapl:*", "package", "/energy_uj",
                     meter) &&
        (!with_cards || add_counters(owner, root, "/sys/class/drm/renderD*/device/hwmon/hwmon*", "",
                                     "/energy1_input", meter));
    if (!found || meter->denied)
        meter->count = 0;
}

double energy_joules(const energy_meter *meter) {
    double total = meter->count ? 0 : NAN;
    for (int i = 0; i < meter->count; i++) {
        const double used = read_counter(meter->counters[i].path) - meter->counters[i].start;
        total += used < 0 ? used + meter->counters[i].range : used;
    }
    return total / 1e6;
}
