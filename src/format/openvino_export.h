/* The weights of a model that optimum-intel exported for OpenVINO. */
#pragma once

#include "format/model_file.h"

#define OPENVINO_EXPORT_NAME "openvino_model"

/* Adds the tensors under their Hugging Face names, and leaves `file` unfinished. The model's own
 * graph is only used to find them. A model whose norms multiply by 1 + weight has the sum in its
 * export, so `norms_add_one` takes the 1 off again. */
stoker_status openvino_export_read(const char *folder, bool norms_add_one, model_file *file,
                                   stoker_error *error);
