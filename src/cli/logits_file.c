#include "cli/logits_file.h"

#include <math.h>

typedef struct logits_header {
    char magic[8];
    int32_t context, vocabulary, chunks;
} logits_header;

#define MAGIC {'_', 'l', 'o', 'g', 'i', 't', 's', '_'}

size_t logits_record_size(int vocabulary) {
    return sizeof(logits_record) + ROUND_UP((size_t)vocabulary, 2) * sizeof(uint16_t);
}

void logits_file_write_header(file_writer *writer, const text_chunks *chunks) {
    const logits_header header = {MAGIC, chunks->context, chunks->vocabulary, chunks->count};
    file_writer_append(writer, &header, sizeof header);
    file_writer_append(writer, chunks->tokens,
                       (size_t)chunks->count * (size_t)chunks->context * sizeof(int32_t));
}

void logits_record_fill(logits_record *record, const float *logits, int vocabulary, float peak,
                        float log_total) {
    float lowest = peak;
    for (int i = 0; i < vocabulary; i++)
        lowest = MIN(lowest, logits[i]);
    lowest = MAX(lowest, peak - LOGIT_RANGE);
    record->step = (peak - lowest) / UINT16_MAX;
    record->lowest = lowest - log_total;
    for (int i = 0; i < vocabulary; i++)
        record->levels[i] =
            logits[i] > lowest
                ? (uint16_t)MIN((logits[i] - lowest) / record->step + 0.5F, UINT16_MAX)
                : 0;
}

stoker_status logits_file_read(const char *path, const file_map *map, text_chunks *chunks,
                               const uint8_t **records, stoker_error *error) {
    const logits_header *header = (const logits_header *)map->data;
    if (map->size < sizeof *header ||
        memcmp(header->magic, (char[])MAGIC, sizeof header->magic) != 0)
        return FAIL(error, STOKER_INVALID, "%s was not written by --kl-divergence-base", path);
    if (header->context < 3 || header->vocabulary < 1 || header->chunks < 1)
        return FAIL(error, STOKER_INVALID, "%s is damaged: %d chunks of %d tokens, vocabulary %d",
                    path, header->chunks, header->context, header->vocabulary);
    const double chunk_size =
        (double)header->context * sizeof(int32_t) +
        (double)scored_count(header->context) * (double)logits_record_size(header->vocabulary);
    const double size = sizeof *header + header->chunks * chunk_size;
    if ((double)map->size < size)
        return FAIL(error, STOKER_INVALID, "%s is cut short: it has %zu bytes of %.0f", path,
                    map->size, size);
    *chunks = (text_chunks){header->context, header->vocabulary, header->chunks,
                            (const int32_t *)(header + 1)};
    const size_t token_count = (size_t)chunks->count * (size_t)chunks->context;
    for (size_t i = 0; i < token_count; i++)
        if (chunks->tokens[i] < 0 || chunks->tokens[i] >= chunks->vocabulary)
            return FAIL(error, STOKER_INVALID,
                        "%s is damaged: it has token %d in a vocabulary of %d", path,
                        chunks->tokens[i], chunks->vocabulary);
    *records = (const uint8_t *)(chunks->tokens + token_count);
    return STOKER_OK;
}
