/* Writes every tensor of a GGUF to standard output as f32, for comparison with other decoders. */
#include "format/model_file.h"

#include <stdio.h>
#include <stdlib.h>

static stoker_status decode(const char *path, stoker_error *error) {
    model_file *file;
    TRY(gguf_open(path, &file, error));
    stoker_status status = STOKER_OK;
    for (size_t i = 0; status == STOKER_OK && i < file->tensors.count; i++) {
        const tensor *source = &file->tensors.items[i];
        const size_t count = (size_t)(source->shape[0] * tensor_row_count(source));
        float *weights = malloc(count * sizeof *weights);
        if (weights) {
            type_decode(source->type, source->data, weights, count);
            fwrite(weights, sizeof *weights, count, stdout);
        } else {
            status = FAIL_MEMORY(error);
        }
        free(weights);
    }
    model_file_free(file);
    return status;
}

int main(int count, char **arguments) {
    stoker_error error;
    if (count != 2)
        return 2;
    if (decode(arguments[1], &error) == STOKER_OK)
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
