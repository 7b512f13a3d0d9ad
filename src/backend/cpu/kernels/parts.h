/* Each source of a level fills its own part of the table. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/vector.h"

void LEVELED(fill_pack)(cpu_kernels *kernels);
void LEVELED(fill_prepare)(cpu_kernels *kernels, bool has_bf16);
void LEVELED(fill_rows)(cpu_kernels *kernels);
void LEVELED(fill_delta)(cpu_kernels *kernels);
void LEVELED(fill_heads)(cpu_kernels *kernels);
void LEVELED(fill_attend)(cpu_kernels *kernels);
void LEVELED(fill_kernels)(cpu_kernels *kernels, bool has_bf16);

/* What a norm multiplies by, before its weights. */
float LEVELED(norm_factor)(const norm *form, const float *x);
