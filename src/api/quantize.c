#include "format/quantize.h"

#include "families/family.h"

stoker_status stoker_quantize(const char *source, const char *target, const char *recipe,
                              int threads, const stoker_observer *observer, stoker_error *error) {
    model_file *file = NULL;
    TRY(recipe_check(recipe, error));
    TRY(model_file_open(source, &file, error));
    const stoker_status status =
        model_file_quantize(file, target, recipe, threads, observer, error);
    model_file_free(file);
    return status;
}
