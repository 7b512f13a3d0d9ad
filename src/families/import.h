/* From a Hugging Face checkpoint, in any container, to GGUF's keys, names and layouts. */
#pragma once

#include "base/json.h"
#include "format/model_file.h"

/* `file` holds tensors under their Hugging Face names, with the length of a row first in their
 * shapes. Replaces them with what llama.cpp's converter would write, sets the keys from `config`
 * and from the tokenizer and generation_config.json in `folder`, and finishes the file. */
stoker_status import_checkpoint(model_file *file, const char *folder, const json *config,
                                stoker_error *error);
