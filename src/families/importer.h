/* How a family describes its Hugging Face checkpoints: two tables, and a function for the rest.
 * As with the builder, the first fault is kept and later calls are harmless. */
#pragma once

#include "base/json.h"
#include "format/model_file.h"
#include "format/tensor_view.h"

typedef struct importer importer;

typedef enum config_use {
    AS_COUNT,
    AS_NUMBER,
    AS_FLAG,
    NEEDED_COUNT,
    DEFAULTS_TO, /* the model's class has `number` where config.json is silent */
    MUST_BE,     /* anything but `number` is a feature that we lack */
} config_use;

/* What becomes of a member of config.json. A family's rules come after those common to all. */
typedef struct config_rule {
    const char *name;
    config_use use;
    const char *key;
    double number;
} config_rule;

/* What becomes of a tensor. Names lack "model.", "layers.N." and "blk.N.", and also ".weight" and
 * ".bias" if `from` has either. "#" stands for the number of an expert; they are stacked. A name
 * may have several rules, and a family's rules for it replace the common ones. */
typedef struct tensor_rule {
    const char *from, *to;
    void (*change)(importer *in, tensor *changed);
} tensor_rule;

/* The lists end with a zeroed entry. */
typedef struct checkpoint_format {
    const char *classes[5]; /* config.json's "architectures" */
    const char *activation; /* NULL for "silu" */
    const config_rule *config;
    void (*import_keys)(importer *in); /* after the tables, and before RoPE */
    const tensor_rule *tensors;
} checkpoint_format;

struct importer {
    model_file *file;
    const char *architecture, *class_name;
    const checkpoint_format *format;
    const json *config;
    int layer_count, width, heads, head_size;
    int layer; /* of the tensor being changed */
    stoker_error error;
};

void import_fail(importer *in, stoker_status status, const char *format, ...) PRINTF_LIKE(3, 4);

/* These look in text_config, then beside it, then among the family's defaults. Null is absent. */
const json *config_member(const importer *in, const char *name);
const json *config_rope_member(importer *in, const char *name);
double config_number(importer *in, const char *name, double fallback);
int config_count(importer *in, const char *name, int fallback);
/* `member` is called `name` in config.json, or NULL. */
double json_as_number(importer *in, const json *member, const char *name, double fallback);
int json_as_count(importer *in, const json *member, const char *name, int fallback);

/* Keys are named without the architecture. */
void set_count(importer *in, const char *key, int count);
void set_number(importer *in, const char *key, double number);
void set_flag(importer *in, const char *key, bool flag);
void set_text(importer *in, const char *key, const char *text);
/* Sets an array of zeros, and returns it to be filled. NULL after a fault. */
void *set_array(importer *in, const char *key, meta_type type, int count);
/* What a key was set to, or 0. */
int imported_count(importer *in, const char *key);

/* For each layer, whether layer_types calls it `type` rather than "full_attention". Without that
 * member, all but the last of every `period` are. NULL after a fault. */
bool *layers_of_type(importer *in, const char *type, int period);
/* From sliding_window and layer_types. `period` is as above, or 0 if by default all have one. */
void import_window(importer *in, int period);
/* The same, for Qwen's switch and its rule for the first layers. */
void import_qwen_window(importer *in);

void import_config(importer *in);
/* Keeps a rope.dimension_count that the family has set. */
void import_rope(importer *in);

/* Changes to tensors, for the rules. */
void pair_rotary_rows(importer *in, tensor *changed); /* for RoPE on adjacent pairs */
void add_one(importer *in, tensor *changed);
void as_kernel(importer *in, tensor *changed); /* of a depthwise convolution: [taps, channels] */

/* Gives the tensor F32 weights of its own, to be changed. NULL after a fault. */
float *own_weights(importer *in, tensor *changed);
/* `first` and the numbers after it, for a selection. NULL after a fault. */
int32_t *new_order(importer *in, int64_t first, int64_t count);
/* Selects the rows of a matrix, or the values of a vector. */
void select_outputs(importer *in, tensor *changed, selection kept);
void select_columns(importer *in, tensor *changed, selection kept);

void import_tensors(importer *in, const model_file *stored);
