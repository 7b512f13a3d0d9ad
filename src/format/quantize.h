/* Writing a model in other tensor types. A recipe gives each tensor a type by its role. */
#pragma once

#include "format/model_file.h"

/* Fails with a list of the recipes unless `name` is one. */
stoker_status recipe_check(const char *name, stoker_error *error);

/* Writes a GGUF, and never over an existing file. Sets the keys of `source` that name the recipe.
 * `threads` may be 0 for the machine's own count. */
stoker_status model_file_quantize(model_file *source, const char *target, const char *recipe_name,
                                  int threads, const stoker_observer *observer,
                                  stoker_error *error);

/* Frees `*file` and puts its conversion there; after a failure `*file` is still the original. */
stoker_status model_file_requantize(model_file **file, const char *recipe_name, int threads,
                                    const stoker_observer *observer, stoker_error *error);

/* The recipe that the file names, if its tensors bear that out, or else its main type. */
const char *model_file_weight_type(const model_file *file);
uint64_t model_file_parameters(const model_file *file);
