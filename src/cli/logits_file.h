/* The file of llama-perplexity's --kl-divergence-base, which either program can write and read.
 * The format is llama.cpp's:
 *     "_logits_", then int32 context, vocabulary and chunks, then int32 tokens[chunks][context]
 * and for each scored position a record: float step, float lowest, and for each token of the
 * vocabulary, padded to an even number, a uint16 q. Its log probability is lowest + step * q. */
#pragma once

#include "base/file.h"

/* Log probabilities this far below the best are not told apart. */
enum { LOGIT_RANGE = 16 };

typedef struct text_chunks {
    int32_t context, vocabulary, count;
    const int32_t *tokens;
} text_chunks;

/* The second half of a chunk is scored, so that every prediction has some context. */
static inline int first_scored(int context) {
    return context / 2;
}

static inline int scored_count(int context) {
    return context - 1 - first_scored(context);
}

typedef struct logits_record {
    float step, lowest;
    uint16_t levels[];
} logits_record;

size_t logits_record_size(int vocabulary);

void logits_file_write_header(file_writer *writer, const text_chunks *chunks);
/* `peak` is the highest logit, and `log_total` the log of the sum of exp(logit). */
void logits_record_fill(logits_record *record, const float *logits, int vocabulary, float peak,
                        float log_total);

/* Checks a whole file. The chunks and the records point into it. */
stoker_status logits_file_read(const char *path, const file_map *map, text_chunks *chunks,
                               const uint8_t **records, stoker_error *error);
