#include "base/machine.h"

#include "base/file.h"
#include "base/thread.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

/* The number after `label` in a small system file. NAN if there is none, as for "max". */
static double read_number(const char *folder, const char *name, const char *label) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    buffer text = {0};
    double number = NAN;
    const char *found = file_read(path, &text, NULL) == STOKER_OK ? strstr(text.data, label) : NULL;
    if (found) {
        char *end;
        const long long parsed = strtoll(found + strlen(label), &end, 10);
        number = end > found + strlen(label) && parsed >= 0 ? (double)parsed : NAN;
    }
    buffer_free(&text);
    return number;
}

/* The least that `measure` gives for this process's cgroups and their parents, in either version
 * of the hierarchy. Infinite if none has a limit. */
static double cgroup_limit(const char *controller, double (*measure)(const char *folder)) {
    double least = INFINITY;
    buffer text = {0};
    char *rest = file_read("/proc/self/cgroup", &text, NULL) == STOKER_OK ? text.data : NULL;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (!line || (*controllers && !strstr(controllers, controller)))
            continue;
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s/", controllers, line);
        for (char *slash; (slash = strrchr(folder + strlen("/sys/fs/cgroup"), '/'));) {
            *slash = '\0';
            least = fmin(least, measure(folder));
        }
    }
    buffer_free(&text);
    return least;
}

static double cpu_quota(const char *folder) {
    return fmin(read_number(folder, "cpu.max", "") / read_number(folder, "cpu.max", " "),
                read_number(folder, "cpu.cfs_quota_us", "") /
                    read_number(folder, "cpu.cfs_period_us", ""));
}

static double memory_limit(const char *folder) {
    return fmin(read_number(folder, "memory.max", ""),
                read_number(folder, "memory.limit_in_bytes", ""));
}

/* Cached files make way when memory is needed, so only anonymous memory counts as used. */
static double memory_room(const char *folder) {
    return memory_limit(folder) - fmax(read_number(folder, "memory.stat", "anon "),
                                       read_number(folder, "memory.stat", "total_rss "));
}

uint64_t machine_memory_total(void) {
    const double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (uint64_t)fmin(installed, cgroup_limit("memory", memory_limit));
}

uint64_t machine_memory_available(void) {
    const double unused = 1024 * read_number("/proc", "meminfo", "MemAvailable:");
    const double room = fmin(unused, cgroup_limit("memory", memory_room));
    return (uint64_t)fmax(fmin(room, (double)machine_memory_total()), 0);
}

/* Found once, and kept for the life of the process. */
static struct {
    hwloc_topology_t topology;
    hwloc_bitmap_t fast_threads;
    int fast_cores;
    char name[128];
} processor = {.fast_cores = 1, .name = "CPU"};

/* Intel's low-power cores are the ones outside the L3 cache. */
static int collect_cores(hwloc_const_bitmap_t allowed, bool with_l3_only) {
    int count = 0;
    hwloc_obj_t core = NULL;
    while ((core = hwloc_get_next_obj_by_type(processor.topology, HWLOC_OBJ_CORE, core))) {
        if (!hwloc_bitmap_intersects(core->cpuset, allowed) ||
            (with_l3_only &&
             !hwloc_get_ancestor_obj_by_type(processor.topology, HWLOC_OBJ_L3CACHE, core)))
            continue;
        hwloc_bitmap_or(processor.fast_threads, processor.fast_threads, core->cpuset);
        count++;
    }
    hwloc_bitmap_and(processor.fast_threads, processor.fast_threads, allowed);
    return count;
}

static void find_cores(void) {
    if (hwloc_topology_init(&processor.topology) != 0)
        return;
    /* Its x86 component would move this thread to every core in turn. */
    hwloc_topology_set_components(processor.topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                  "x86");
    hwloc_bitmap_t allowed = hwloc_bitmap_alloc_full();
    processor.fast_threads = hwloc_bitmap_alloc();
    if (allowed && processor.fast_threads && hwloc_topology_load(processor.topology) == 0) {
        hwloc_get_cpubind(processor.topology, allowed, HWLOC_CPUBIND_PROCESS);
        const int fast = collect_cores(allowed, true);
        const int count = fast ? fast : collect_cores(allowed, false);
        processor.fast_cores = MAX(count, 1);
        hwloc_obj_t package = hwloc_get_obj_by_type(processor.topology, HWLOC_OBJ_PACKAGE, 0);
        const char *name = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : NULL;
        if (name)
            snprintf(processor.name, sizeof processor.name, "%s", name);
    }
    hwloc_bitmap_free(allowed);
}

static void find_cores_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_cores);
}

int machine_thread_count(void) {
    find_cores_once();
    return (int)fmax(fmin(processor.fast_cores, floor(cgroup_limit("cpu", cpu_quota))), 1);
}

void machine_keep_on_fast_cores(int thread_count) {
    find_cores_once();
    if (processor.fast_threads && thread_count <= hwloc_bitmap_weight(processor.fast_threads))
        hwloc_set_cpubind(processor.topology, processor.fast_threads, HWLOC_CPUBIND_THREAD);
}

void machine_cpu_name(char *name, size_t size) {
    find_cores_once();
    snprintf(name, size, "%s", processor.name);
}

void *pages_alloc(size_t size, bool huge) {
    if (size > SIZE_MAX / 2)
        return NULL;
    /* The kernel aligns a mapping to huge pages if its size is a multiple of theirs. */
    const size_t rounded = ROUND_UP(MAX(size, 1), HUGE_PAGE);
    void *pages = mmap(NULL, rounded, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    if (huge)
        madvise(pages, rounded, MADV_HUGEPAGE);
    return pages;
}

void pages_free(void *pages, size_t size) {
    if (pages)
        munmap(pages, ROUND_UP(MAX(size, 1), HUGE_PAGE));
}

uint64_t machine_entropy(void) {
    uint64_t bits;
    return getentropy(&bits, sizeof bits) == 0 ? bits : (uint64_t)(clock_seconds() * 1e9);
}

void *library_open(const char *path, const char **reason) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library && reason)
        *reason = dlerror();
    return library;
}

void (*library_function(void *library, const char *name))(void) {
    return (void (*)(void))dlsym(library, name);
}
