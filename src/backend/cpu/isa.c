/* Choosing the kernels that this CPU, and its operating system, can run. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum {
    HAS_AVX2 = 1,
    HAS_AVX_VNNI = 2,
    HAS_AVX512 = 4,
    HAS_AVX512_BF16 = 8,
};

typedef void table_filler(cpu_kernels *kernels, bool has_bf16);
table_filler fill_kernels_generic, fill_kernels_avx2, fill_kernels_avx_vnni, fill_kernels_avx512;

#ifdef __x86_64__
#define ON_X86(filler) filler

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static unsigned cpu_features(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned a, b, c, d, saved, extended = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 1, &extended, &b, &c, &d);
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || !has_all(saved, SAVES_YMM))
        return 0;
    const bool has_avx512 = has_all(saved, SAVES_ZMM) && (c & bit_AVX512VNNI) &&
                            has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    return HAS_AVX2 | (extended & bit_AVXVNNI ? HAS_AVX_VNNI : 0) | (has_avx512 ? HAS_AVX512 : 0) |
           (extended & bit_AVX512BF16 ? HAS_AVX512_BF16 : 0);
}
#else
#define ON_X86(filler) NULL

static unsigned cpu_features(void) {
    return 0;
}
#endif

stoker_status cpu_kernels_choose(const char *cap, cpu_kernels *kernels, stoker_error *error) {
    static const struct {
        const char *name;
        unsigned needs;
        table_filler *fill;
    } levels[] = {
        {"generic", 0, fill_kernels_generic},
        {"avx2", HAS_AVX2, ON_X86(fill_kernels_avx2)},
        {"avx-vnni", HAS_AVX_VNNI, ON_X86(fill_kernels_avx_vnni)},
        {"avx512", HAS_AVX512, ON_X86(fill_kernels_avx512)},
    };
    const unsigned features = cpu_features();
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if ((features & levels[i].needs) == levels[i].needs) {
            levels[i].fill(kernels, features & HAS_AVX512_BF16);
            kernels->name = levels[i].name;
        }
        if (cap && strcmp(cap, levels[i].name) == 0)
            return STOKER_OK;
    }
    if (cap)
        return FAIL(error, STOKER_INVALID,
                    "unknown instruction set \"%s\": use generic, avx2, avx-vnni or avx512", cap);
    return STOKER_OK;
}
