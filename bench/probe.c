/* Measures the two limits of inference on this processor, and prints them as JSON: int8 operations
 * a second from registers, and bytes a second read from memory.
 *   probe [auto|avx512|avx-vnni|avx2|generic] [THREADS] */
#include "base/machine.h"
#include "base/thread.h"
#include "base/thread_pool.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CHAINS = 12, /* independent sums, enough to hide any latency */
    STEPS = 1 << 17,
    COMPUTE_TASKS = 64, /* for each thread */
    MEMORY_BYTES = 1 << 30,
    READ_BYTES = 4 << 20,
    STREAMS = 2,
    AHEAD_BYTES = 8192,
    COMPUTE_PASSES = 6,
    READ_PASSES = 24,
};

/* Reads one part of the memory as two prefetched streams, which keeps more lines in flight. */
#define READ_TASK(name, attributes, width)                                                         \
    attributes static void name(void *memory, size_t index, int worker) {                          \
        typedef uint64_t vector __attribute__((vector_size(width)));                               \
        enum { COUNT = READ_BYTES / STREAMS / (width) };                                           \
        const volatile vector *first = (vector *)((char *)memory + index * READ_BYTES);            \
        (void)worker;                                                                              \
        for (size_t i = 0; i < COUNT; i++)                                                         \
            for (size_t stream = 0; stream < STREAMS; stream++) {                                  \
                const vector loaded = first[stream * COUNT + i];                                   \
                __builtin_prefetch((const char *)&first[stream * COUNT + i] + AHEAD_BYTES);        \
                (void)loaded;                                                                      \
            }                                                                                      \
    }

READ_TASK(read_generic, , 16)

typedef struct level {
    const char *name;
    bool available;
    thread_task *read, *multiply;
    int vector_bytes;
} level;

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define TARGET(features) __attribute__((target(features)))

/* The empty statements make each product's input unknown and its sum needed. */
#define MULTIPLY_TASK(name, features, vector, step)                                                \
    TARGET(features) static void name(void *unused, size_t index, int worker) {                    \
        vector sums[CHAINS], a = {0x0123456789abcdef}, b = {0x0101010101010101};                   \
        (void)unused, (void)index, (void)worker;                                                   \
        for (int c = 0; c < CHAINS; c++)                                                           \
            sums[c] = b;                                                                           \
        for (int i = 0; i < STEPS; i++) {                                                          \
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) {                            \
                vector sum = sums[c];                                                              \
                __asm__ volatile("" : "+x"(a));                                                    \
                sum = step;                                                                        \
                __asm__ volatile("" : "+x"(sum));                                                  \
                sums[c] = sum;                                                                     \
            }                                                                                      \
        }                                                                                          \
    }

READ_TASK(read_avx2, TARGET("avx2"), 32)
READ_TASK(read_avx512, TARGET("avx512f"), 64)
/* Narrow weights can be summed in 16 bits for a while, so widening is no part of the limit. */
MULTIPLY_TASK(multiply_avx2, "avx2", __m256i, _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)))
MULTIPLY_TASK(multiply_avx_vnni, "avx2,avxvnni", __m256i, _mm256_dpbusd_avx_epi32(sum, a, b))
MULTIPLY_TASK(multiply_avx512, "avx512f,avx512vnni", __m512i, _mm512_dpbusd_epi32(sum, a, b))

static bool has_avx_vnni(void) {
    unsigned eax = 0, unused = 0;
    return __builtin_cpu_supports("avx2") &&
           __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & bit_AVXVNNI;
}
#endif

static bool find_level(const char *name, level *found) {
    const level levels[] = {
#if defined(__x86_64__)
        {"avx512", __builtin_cpu_supports("avx512vnni"), read_avx512, multiply_avx512, 64},
        {"avx-vnni", has_avx_vnni(), read_avx2, multiply_avx_vnni, 32},
        {"avx2", __builtin_cpu_supports("avx2"), read_avx2, multiply_avx2, 32},
#endif
        {"generic", true, read_generic, NULL, 0},
    };
    for (size_t i = 0; i < COUNT_OF(levels); i++)
        if (levels[i].available && (!strcmp(name, "auto") || !strcmp(name, levels[i].name))) {
            *found = levels[i];
            return true;
        }
    return false;
}

static void fill(void *memory, size_t index, int worker) {
    (void)worker;
    memset((char *)memory + index * READ_BYTES, (int)index | 1, READ_BYTES);
}

typedef struct rates {
    double best, sustained; /* tasks in a second */
} rates;

static rates measure(thread_pool *pool, int passes, size_t count, thread_task *task, void *memory) {
    double shortest = INFINITY, total = 0;
    for (int pass = 0; pass < passes; pass++) {
        const double start = clock_seconds();
        thread_pool_for(pool, count, task, memory);
        const double seconds = clock_seconds() - start;
        shortest = MIN(shortest, seconds);
        total += seconds;
    }
    return (rates){(double)count / shortest, (double)count * passes / total};
}

int main(int count, char **arguments) {
    const char *name = count > 1 ? arguments[1] : "auto";
    const int threads = count > 2 ? (int)strtol(arguments[2], NULL, 10) : 0;
    level chosen;
    if (!find_level(name, &chosen)) {
        fprintf(stderr, "probe: this processor has no level %s\n", name);
        return 2;
    }
    stoker_error error = {.message = "out of memory"};
    thread_pool *pool = NULL;
    void *memory = pages_alloc(MEMORY_BYTES, true);
    if (!memory || thread_pool_create(threads, &pool, &error) != STOKER_OK) {
        fprintf(stderr, "probe: %s\n", error.message);
        return 1;
    }

    const size_t parts = MEMORY_BYTES / READ_BYTES;
    const size_t tasks = (size_t)thread_pool_size(pool) * COMPUTE_TASKS;
    thread_pool_for(pool, parts, fill, memory);
    /* Bandwidth comes and goes with a machine's other users, and decoding gets its average. */
    const double reads = measure(pool, READ_PASSES, parts, chosen.read, memory).sustained;
    const double products =
        chosen.multiply ? measure(pool, COMPUTE_PASSES, tasks, chosen.multiply, NULL).best : 0;
    printf("{\"isa\": \"%s\", \"threads\": %d, \"int8_ops\": %.4g, \"read_bytes\": %.4g}\n",
           chosen.name, thread_pool_size(pool), products * STEPS * CHAINS * chosen.vector_bytes * 2,
           reads * READ_BYTES);
    thread_pool_free(pool);
    pages_free(memory, MEMORY_BYTES);
    return 0;
}
