/* Most constants lose their names in an export, but each operation keeps the path of its PyTorch
 * module, as in "__module.model.layers.0.mlp.up_proj/aten::linear/MatMul". So a weight is named
 * after the operation that reads it. */
#include "format/openvino_export.h"

#include "format/ir_weights.h"
#include "format/tensor_view.h"

/* No search through the graph goes further, so a cycle cannot hold it. */
enum { LONGEST_WALK = 24 };

typedef struct export_reader {
    arena scratch;
    model_file *file;
    file_map bin;
    bool norms_add_one;
    const ir_node *table; /* the codes of the embedding */
    stoker_error *error;
} export_reader;

/* Empty for an operation that a later pass has made. */
static slice module_of(const ir_node *operation) {
    const slice prefix = SLICE("__module.");
    if (!slice_starts_with(slice_of(operation->name), prefix))
        return SLICE("");
    const char *path = operation->name + prefix.size;
    return (slice){path, strcspn(path, "/")};
}

static bool contains(slice text, const char *part) {
    return slice_find(text, slice_of(part)) != NOT_FOUND;
}

static stoker_status read_tensor(export_reader *in, ir_weights stored, slice module,
                                 const char *suffix, tensor *made) {
    const stoker_status status =
        ir_weights_tensor(&in->file->memory, stored, in->bin, made, in->error);
    if (status != STOKER_OK) {
        error_prefix(in->error, "%s: %.200s", in->file->path, stored.codes->name);
        return status;
    }
    made->name = arena_printf(&in->scratch, "%.*s%s", SLICE_ARGS(module), suffix);
    return made->name ? STOKER_OK : FAIL_MEMORY(in->error);
}

static stoker_status add(export_reader *in, ir_weights stored, slice module, const char *suffix) {
    tensor made;
    TRY(read_tensor(in, stored, module, suffix, &made));
    model_file_add_tensor(in->file, &made);
    return STOKER_OK;
}

static void write_less_one(const void *context, int64_t row, uint8_t *bytes) {
    const tensor *sums = context;
    float *weights = (float *)bytes;
    type_decode(sums->type, tensor_row(sums, row), weights, (size_t)sums->shape[0]);
    for (int64_t i = 0; i < sums->shape[0]; i++)
        weights[i] -= 1;
}

static stoker_status add_norm(export_reader *in, ir_weights stored, slice module) {
    tensor made;
    TRY(read_tensor(in, stored, module, ".weight", &made));
    if (in->norms_add_one) {
        const tensor *sums = arena_copy(&in->file->memory, &made, sizeof made);
        made.type = TYPE_F32;
        tensor_compute_rows(&in->file->memory, &made, write_less_one, sums);
    }
    model_file_add_tensor(in->file, &made);
    return STOKER_OK;
}

/* ---- Experts ---- */

static bool is_stack(ir_weights stored) {
    return stored.codes && stored.codes->rank - stored.regrouped == 3;
}

static ir_weights bias_of(const ir_node *product) {
    return ir_is(product->reader, "Add") && product->reader->inputs[0] == product
               ? ir_weights_at(product->reader->inputs[1])
               : (ir_weights){0};
}

/* The products of stacked experts may have no module. The way back to the norm before them tells
 * the layer, and whether a product is the last; what reads it, whether it is the gate. */
static stoker_status add_stack(export_reader *in, const ir_node *product, ir_weights stored) {
    const ir_weights bias = bias_of(product);
    const char *role = bias.codes ? "gate_up"
                       : ir_is(product->reader, "Swish") || ir_is(product->reader, "Gelu") ? "gate"
                                                                                           : "up";
    const ir_node *source = product->inputs[0];
    for (int i = 0; i < LONGEST_WALK && source && !contains(module_of(source), "norm"); i++) {
        role = ir_is(source, "MatMul") ? "down" : role;
        source = source->inputs[0];
    }
    const slice before = source ? module_of(source) : SLICE("");
    if (!contains(before, "layers.") || !(bias.codes || product->transposes_b))
        return FAIL(in->error, STOKER_UNSUPPORTED, "%s: the experts in %.200s are not supported",
                    in->file->path, product->name);
    const char *number = before.data + slice_find(before, SLICE("layers.")) + strlen("layers.");
    const char *module = arena_printf(&in->scratch, "model.layers.%.*s.mlp.experts.%s_proj",
                                      (int)strspn(number, "0123456789"), number, role);
    if (!module)
        return FAIL_MEMORY(in->error);
    if (bias.codes)
        TRY(add(in, bias, slice_of(module), "_bias"));
    /* Experts with a bias are gpt-oss's, which has this name for matrices that are not transposed.
     */
    return add(in, stored, slice_of(module), bias.codes && product->transposes_b ? "_blocks" : "");
}

/* ---- The walk ---- */

static bool is_vector(ir_weights stored) {
    return stored.codes && stored.codes->size > 8 && stored.codes->element[0] != 'i';
}

/* Rotary frequencies come from config.json. Any other weights that no rule takes, such as the
 * scales that AWQ may put before a product, would be left out in silence. */
static stoker_status check_unclaimed(export_reader *in, const ir_node *operation) {
    const bool computes = ir_is(operation, "MatMul") || ir_is(operation, "Multiply");
    const slice name = slice_of(operation->name);
    if (!computes || contains(name, "rotary") || contains(name, "pos_emb") ||
        ir_weights_at(operation).codes)
        return STOKER_OK;
    for (int i = 0; i < 2; i++)
        if (is_vector(ir_weights_at(operation->inputs[i])))
            return FAIL(in->error, STOKER_UNSUPPORTED,
                        "%s: the weights of %.200s are no part of the original model; export it "
                        "without AWQ or LoRA correction",
                        in->file->path, operation->name);
    return STOKER_OK;
}

static stoker_status add_linear(export_reader *in, const ir_node *product, ir_weights stored) {
    const slice module = module_of(product);
    if (!product->transposes_b)
        return FAIL(in->error, STOKER_UNSUPPORTED, "%s: the weights of %.200s are transposed",
                    in->file->path, product->name);
    const ir_weights bias = bias_of(product);
    if (bias.codes)
        TRY(add(in, bias, module, ".bias"));
    const bool is_tied = in->table && stored.codes->offset == in->table->offset;
    return is_tied ? STOKER_OK : add(in, stored, module, ".weight");
}

static stoker_status read_operation(export_reader *in, const ir_node *operation) {
    const slice module = module_of(operation);
    const ir_weights first = ir_weights_at(operation->inputs[0]);
    const ir_weights second = ir_weights_at(operation->inputs[1]);
    const ir_weights sinks = ir_weights_at(operation->inputs[5]);
    if (ir_is(operation, "MatMul") && is_stack(second) && !first.codes)
        return add_stack(in, operation, second);
    if (module.size == 0)
        return check_unclaimed(in, operation);
    const slice source = slice_of(module.data + module.size);
    if (ir_is(operation, "MatMul") && second.codes && contains(source, "::linear"))
        return add_linear(in, operation, second);
    if (ir_is(operation, "Gather") && first.codes && contains(source, "::embedding")) {
        in->table = first.codes;
        return add(in, first, module, ".weight");
    }
    if (ir_is(operation, "GroupConvolution") && second.codes)
        return add(in, second, module, ".conv.weight");
    if (ir_is(operation, "ScaledDotProductAttention") && sinks.codes)
        return add(in, sinks, module, ".sinks");
    if (ir_is(operation, "Multiply") && slice_ends_with(module, SLICE("norm")) &&
        !contains(source, "awq") && is_vector(first) != is_vector(second))
        return add_norm(in, is_vector(first) ? first : second, module);
    return check_unclaimed(in, operation);
}

static stoker_status read_export(export_reader *in, const char *folder) {
    const char *xml = arena_printf(&in->scratch, "%s/" OPENVINO_EXPORT_NAME ".xml", folder);
    const char *bin = arena_printf(&in->scratch, "%s/" OPENVINO_EXPORT_NAME ".bin", folder);
    if (!xml || !bin)
        return FAIL_MEMORY(in->error);
    const ir_node *nodes;
    size_t count;
    TRY(ir_file_read(&in->scratch, xml, &nodes, &count, in->error));
    TRY(model_file_map(in->file, bin, &in->bin, in->error));
    for (size_t i = 0; i < count; i++)
        TRY(read_operation(in, &nodes[i]));
    if (!in->table)
        return FAIL(in->error, STOKER_UNSUPPORTED,
                    "%s: there is no embedding, so optimum-intel did not export it for "
                    "text-generation",
                    xml);
    return STOKER_OK;
}

stoker_status openvino_export_read(const char *folder, bool norms_add_one, model_file *file,
                                   stoker_error *error) {
    export_reader in = {.file = file, .norms_add_one = norms_add_one, .error = error};
    const stoker_status status = read_export(&in, folder);
    arena_free(&in.scratch);
    return status;
}
