/* What the operating system knows about itself, its accelerators and their energy, whether or not
 * a back end can use them. `root` is "" for this machine. */
#pragma once

#include "base/paths.h"

enum { VENDOR_AMD = 0x1002, VENDOR_NVIDIA = 0x10de, VENDOR_INTEL = 0x8086 };

/* A GPU of one of those vendors, or Intel's NPU. Its strings are empty where there is nothing. */
typedef struct accelerator {
    const char *address; /* on the PCI bus */
    unsigned vendor, product;
    bool is_npu;
    const char *kernel_driver;
    const char *node;  /* such as /dev/dri/renderD128 */
    const char *group; /* that owns the node; empty if the node is not in /dev */
    bool accessible;
    uint64_t window_bytes; /* the most of its memory that the CPU can reach at once */
} accelerator;

typedef struct hardware {
    const char *system_name; /* such as "Debian GNU/Linux 12 (bookworm)" */
    const char *system_ids;  /* its own and its ancestors', each between spaces */
    const char *kernel, *architecture;
    accelerator *accelerators;
    size_t accelerator_count;
} hardware;

/* Returns false when memory runs out. */
bool hardware_survey(arena *owner, const char *root, hardware *found);

enum { MAX_ENERGY_COUNTERS = 16 };

typedef struct energy_meter {
    struct {
        const char *path;
        double start, range; /* microjoules; it starts over at `range` */
    } counters[MAX_ENERGY_COUNTERS];
    int count;
    bool denied; /* there are counters, but this user may not read them */
} energy_meter;

/* Counts the processor's packages, which hold an integrated GPU and an NPU too, and `with_cards`
 * the graphics cards. If any of that cannot be read, `count` is 0. */
void energy_start(arena *owner, const char *root, bool with_cards, energy_meter *meter);
/* Since the start; NAN if nothing is counted. */
double energy_joules(const energy_meter *meter);
