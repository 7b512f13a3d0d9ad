/* Moves pages and states between the GPU and the host. A saved page has the layout of heads.glsl
 * with its values' positions in their natural order, so it does not depend on the kernels chosen.
 */
#pragma once

#include "backend/vulkan/runner.h"

/* As in backend.h. */
stoker_status slot_save(gpu_runner *self, slot_kind kind, int slot, void *bytes,
                        stoker_error *error);
stoker_status slot_restore(gpu_runner *self, slot_kind kind, int slot, const void *bytes,
                           stoker_error *error);
void saved_cache_unpack(const graph *model, int cache, const void *page, float *plain);
void saved_cache_pack(const graph *model, int cache, const float *plain, void *page);
