#include "backend/cpu/kernels/layout.h"
#include "backend/cpu/kernels/parts.h"

void LEVELED(fill_kernels)(cpu_kernels *kernels, bool has_bf16) {
    has_bf16 = has_bf16 && LANES == 16;
    *kernels = (cpu_kernels){.has_byte_dot = HAS_BYTE_DOT && LANES > 4};
    LEVELED(fill_pack)(kernels);
    LEVELED(fill_prepare)(kernels, has_bf16);
    LEVELED(fill_multiply_integer)(kernels->multiply);
    LEVELED(fill_multiply_float)(kernels->multiply, has_bf16);
    LEVELED(fill_rows)(kernels);
    LEVELED(fill_delta)(kernels);
    LEVELED(fill_heads)(kernels);
    LEVELED(fill_attend)(kernels);
}
