#include "base/machine.h"
#include "cli/bench.h"
#include "cli/tally.h"

#include <stdio.h>
#include <time.h>

static double speed_of(const bench_result *result, int repetition) {
    const double tokens = (double)result->test.prompt + result->test.generated;
    return tokens * result->model->parallel / result->seconds[repetition];
}

static void write_samples(buffer *out, const bench_result *result) {
    json_format(out, ",'samples_ns':[");
    for (int i = 0; i < result->repetitions; i++)
        json_format(out, i ? ",%D" : "%D", (int64_t)(result->seconds[i] * 1e9));
    json_format(out, "],'samples_ts':[");
    for (int i = 0; i < result->repetitions; i++)
        json_format(out, i ? ",%f" : "%f", speed_of(result, i));
    json_format(out, "]");
}

static void write_record(buffer *out, const bench_result *result, const tally *times,
                         const tally *speeds) {
    const stoker_model_info *model = result->model;
    const stoker_model_options *asked = &result->call->model;
    const bool on_cpu = strcmp(model->device, "cpu") == 0;
    char cpu[128], kind[128], when[32];
    machine_cpu_name(cpu, sizeof cpu);
    snprintf(kind, sizeof kind, "%s %s", model->architecture, model->weight_type);
    const time_t now = time(NULL);
    strftime(when, sizeof when, "%FT%TZ", gmtime(&now));
    json_format(out, "{'build_commit':%s,'cpu_info':%s,'gpu_info':%s,'backends':%S,'devices':%s,",
                stoker_version(), cpu, on_cpu ? "" : model->device_description,
                (slice){model->device, strcspn(model->device, ":")}, model->device);
    json_format(out, "'model_filename':%s,'model_type':%s,'model_size':%D,'model_n_params':%D,",
                result->path, kind, (int64_t)model->file_size, (int64_t)model->parameters);
    json_format(out, "'n_batch':%d,'n_ubatch':%d,'n_threads':%d,'n_parallel':%d,'n_gpu_layers':%d,",
                model->batch, model->batch, model->threads, model->parallel,
                on_cpu                 ? 0
                : asked->device_layers ? asked->device_layers
                                       : model->layers);
    json_format(out, "'n_cpu_moe':%d,'tensor_split':%s,",
                MIN(asked->cpu_expert_layers, model->layers),
                asked->shares ? asked->shares : "0.00");
    json_format(out, "'isa':%s,'type_k':%s,'type_v':%s,'flash_attn':1,",
                result->call->model.isa ? result->call->model.isa : "auto", model->key_type,
                model->value_type);
    json_format(out, "'n_prompt':%d,'n_gen':%d,'n_depth':%d,'test_time':%s,", result->test.prompt,
                result->test.generated, result->test.depth, when);
    json_format(out, "'avg_ns':%D,'stddev_ns':%D,'avg_ts':%f,'stddev_ts':%f",
                (int64_t)(times->mean * 1e9), (int64_t)(tally_deviation(times) * 1e9), speeds->mean,
                tally_deviation(speeds));
    write_samples(out, result);
    json_format(out, "}");
}

/* Spreadsheets run a text that starts like a formula, unless an apostrophe comes first. */
static void write_csv_text(buffer *out, slice text) {
    buffer_append_char(out, '"');
    if (text.size && strchr("=+-@\t\r", text.data[0]))
        buffer_append_char(out, '\'');
    for (size_t i = 0; i < text.size; i++)
        buffer_printf(out, text.data[i] == '"' ? "%c\"" : "%c", text.data[i]);
    buffer_append_char(out, '"');
}

static void write_csv_line(buffer *out, const json *record, bool heading) {
    JSON_EACH (field, record) {
        if (field->type == JSON_ARRAY)
            continue;
        buffer_append_string(out, field == record->items ? "" : ",");
        if (heading)
            buffer_append_slice(out, field->key);
        else if (field->type == JSON_STRING)
            write_csv_text(out, field->string);
        else
            json_format(out, "'%j'", field);
    }
    buffer_append_char(out, '\n');
}

static void write_table_row(buffer *out, const bench_report *self, const bench_result *result,
                            const tally *speeds) {
    if (self->rows == 0)
        buffer_printf(
            out,
            "| %-24s | %10s | %10s | %-12s | threads |%s %20s | %20s |\n"
            "| ------------------------ | ---------: | ---------: | ------------ | ------: "
            "|%s -------------------: | -------------------: |\n",
            "model", "size", "params", "backend",
            self->settings_vary ? " settings                        |" : "", "test", "t/s",
            self->settings_vary ? " ------------------------------- |" : "");
    const stoker_model_info *model = result->model;
    const bench_test *test = &result->test;
    buffer name = {0};
    if (test->prompt)
        buffer_printf(&name, "pp%d%s", test->prompt, test->generated ? "+" : "");
    if (test->generated)
        buffer_printf(&name, "tg%d", test->generated);
    if (model->parallel > 1)
        buffer_printf(&name, " x%d", model->parallel);
    if (test->depth)
        buffer_printf(&name, " @ d%d", test->depth);
    char kind[128], settings[128];
    snprintf(kind, sizeof kind, "%s %s", model->architecture, model->weight_type);
    snprintf(settings, sizeof settings, "b %d, kv %s/%s, %s", model->batch, model->key_type,
             model->value_type, result->call->model.isa ? result->call->model.isa : "auto");
    const bool billions = model->parameters >= 1000000000;
    buffer_printf(out, "| %-24s | %10s | %8.2f %c | %-12s | %7d |", kind,
                  size_text_of(model->file_size).text,
                  (double)model->parameters / (billions ? 1e9 : 1e6), billions ? 'B' : 'M',
                  model->device, model->threads);
    if (self->settings_vary)
        buffer_printf(out, " %-31s |", settings);
    buffer_printf(out, " %20s | %10.2f ± %7.2f |\n", buffer_slice(&name).data, speeds->mean,
                  tally_deviation(speeds));
    buffer_free(&name);
}

static stoker_status write_data(buffer *out, const bench_report *self, slice record_text,
                                stoker_error *error) {
    arena memory = {0};
    const json *record;
    const stoker_status status = json_parse(&memory, record_text, &record, error);
    if (status == STOKER_OK && self->format == BENCH_CSV) {
        if (self->rows == 0)
            write_csv_line(out, record, true);
        write_csv_line(out, record, false);
    } else if (status == STOKER_OK && self->format == BENCH_JSON) {
        buffer_append_string(out, self->rows ? ",\n" : "[\n");
        json_write(out, record, &(json_style){",", ": ", "  "});
    } else if (status == STOKER_OK) {
        json_write(out, record, &(json_style){", ", ": "});
        buffer_append_char(out, '\n');
    }
    arena_free(&memory);
    return status;
}

stoker_status bench_report_add(bench_report *self, const bench_result *result,
                               stoker_error *error) {
    tally times = {0}, speeds = {0};
    for (int i = 0; i < result->repetitions; i++) {
        tally_add(&times, result->seconds[i]);
        tally_add(&speeds, speed_of(result, i));
    }
    buffer record = {0}, out = {0};
    stoker_status status = STOKER_OK;
    if (self->format == BENCH_MD) {
        write_table_row(&out, self, result, &speeds);
    } else {
        write_record(&record, result, &times, &speeds);
        status = write_data(&out, self, buffer_slice(&record), error);
    }
    if (record.failed || out.failed)
        status = FAIL_MEMORY(error);
    if (status == STOKER_OK) {
        progress_clear();
        print_text(buffer_slice(&out));
        self->rows++;
    }
    buffer_free(&record);
    buffer_free(&out);
    return status;
}

void bench_report_finish(const bench_report *self) {
    if (self->format == BENCH_JSON && self->rows)
        print_text(SLICE("\n]\n"));
}
