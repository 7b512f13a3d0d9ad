/* What `stoker bench` measures, and writing it under llama-bench's names. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

typedef enum bench_format { BENCH_MD, BENCH_JSON, BENCH_JSONL, BENCH_CSV } bench_format;

typedef struct bench_test {
    int prompt, generated, depth;
} bench_test;

typedef struct bench_streams {
    stoker_model *model;
    int count;
    stoker_reply **replies; /* [count] */
    int32_t *tokens;        /* room for a context */
    bool quiet;
    uint64_t random;
} bench_streams;

/* A test with no tokens of its own fills the contexts. Generation alone is timed from its first
 * token, so that it counts exactly `generated` steps. */
stoker_status bench_run_streams(bench_streams *self, bench_test test, double *seconds,
                                stoker_error *error);

typedef struct bench_result {
    const invocation *call;
    const char *path;
    const stoker_model_info *model;
    bench_test test;
    const double *seconds; /* of each repetition */
    int repetitions;
} bench_result;

typedef struct bench_report {
    bench_format format;
    bool settings_vary; /* the table needs a column that tells its rows apart */
    int rows;
} bench_report;

stoker_status bench_report_add(bench_report *self, const bench_result *result, stoker_error *error);
void bench_report_finish(const bench_report *self);
