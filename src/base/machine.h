/* What the machine offers: cores, memory, pages, randomness and shared libraries. */
#pragma once

#include "base/common.h"

/* One for each fast physical core that this process may use, within its cgroup's quota. */
int machine_thread_count(void);
/* Keeps the calling thread, one of `thread_count`, off low-power cores if the rest are enough. */
void machine_keep_on_fast_cores(int thread_count);
/* The processor's name. */
void machine_cpu_name(char *name, size_t size);

/* Bytes, within the cgroup's limit. */
uint64_t machine_memory_total(void);
uint64_t machine_memory_available(void);

/* Zeroed, page-aligned memory that costs nothing until it is touched. `huge` suits memory that
 * will be used whole. Returns NULL on failure. */
void *pages_alloc(size_t size, bool huge);
void pages_free(void *pages, size_t size);

uint64_t machine_entropy(void);

/* Returns NULL on failure, with the loader's reason in `*reason`. */
void *library_open(const char *path, const char **reason);
void (*library_function(void *library, const char *name))(void);
