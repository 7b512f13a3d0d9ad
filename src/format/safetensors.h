/* The safetensors container. */
#pragma once

#include "format/model_file.h"

/* Maps a folder's model.safetensors, or the shards that its index lists, and adds their tensors to
 * `file` under the names that they have there. A pair NAME_blocks and NAME_scales becomes one MXFP4
 * tensor NAME_blocks. Tensors of a type that is no weight type are refused. */
stoker_status safetensors_read(const char *folder, model_file *file, stoker_error *error);
