#include "format/tensor.h"

#include "base/file.h"

#include <stdlib.h>

static int compare_addresses(const void *a, const void *b) {
    const uintptr_t left = (uintptr_t)*(const uint8_t *const *)a;
    const uintptr_t right = (uintptr_t)*(const uint8_t *const *)b;
    return (left > right) - (left < right);
}

void tensor_release_rows(const tensor *source, int64_t first, int64_t count) {
    if (!source->mapped || count < 1)
        return;
    if (!source->locate_row) {
        file_map_release(tensor_row(source, first), (size_t)count * source->row_bytes);
        return;
    }
    /* Reordered rows are joined into runs again, which saves a system call for each. */
    const uint8_t *rows[1024];
    for (int64_t done = 0; done < count; done += (int64_t)COUNT_OF(rows)) {
        const size_t taken = MIN((size_t)(count - done), COUNT_OF(rows));
        for (size_t i = 0; i < taken; i++)
            rows[i] = tensor_row(source, first + done + (int64_t)i);
        qsort(rows, taken, sizeof rows[0], compare_addresses);
        for (size_t begin = 0, end = 1; end <= taken; end++)
            if (end == taken || rows[end] != rows[end - 1] + source->row_bytes) {
                file_map_release(rows[begin], (end - begin) * source->row_bytes);
                begin = end;
            }
    }
}
