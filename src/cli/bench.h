/* What `stoker bench` measures, and writing it under llama-bench's names. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

typedef enum bench_format { BENCH_MD, BENCH_JSON, BENCH_JSONL, BENCH_CSV } bench_format;

typedef struct bench_test {
    int prompt, generated, depth;
} bench_test;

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
