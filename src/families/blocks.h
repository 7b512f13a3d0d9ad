/* The parts that families share: embedding, attention, feed-forward, experts and logits. */
#pragma once

#include "families/builder.h"
#include "families/rope.h"

#define NO_VALUE ((value){0})
#define NO_NORM ((norm){0})
#define SILU ((activation){ACTIVATION_SILU})
#define GELU ((activation){ACTIVATION_GELU})
#define SIGMOID ((activation){ACTIVATION_SIGMOID})

value embed_tokens(builder *b, float scale);
/* Rows of another table, for the same tokens. */
value embed_from(builder *b, const char *name, int width, float scale);
/* Uses the embedding table if there is no output matrix, and applies the model's soft cap. */
void emit_logits(builder *b, value x, const char *norm_name, float scale);

/* residual + weights . norm(x) */
value project(builder *b, value x, norm before, matrix weights, value residual);
/* The same through a matrix of that name, back to the model's width. */
value project_back(builder *b, value x, const char *name, value residual);
/* residual + norm(x), with the norm of that name. */
value add_normed(builder *b, value x, const char *norm_name, value residual);
/* Multiplies x, under "attn_norm", by several matrices in one node, and gives each product. */
void project_input(builder *b, value x, const matrix *parts, int count, value *products);

typedef struct head_shape {
    int heads, kv_heads, size;
} head_shape;

int read_head_size(builder *b);
head_shape read_heads(builder *b);
/* For layers whose head size has keys of its own. */
head_shape read_heads_from(builder *b, const char *key_length, const char *value_length);

/* Whether this layer has a window, where by default all but the last of every `period` do. With a
 * period of 0, all do. */
bool layer_is_local(builder *b, int period);
/* This layer's window, or 0 if it has none that could ever hide a position. */
int read_window(builder *b, int period);

/* From three tensors, or from one fused one. */
void read_qkv(builder *b, int query_rows, int kv_rows, matrix qkv[3]);
/* Projects x to q, k and v, and gives them a new cache. The caller adds RoPE and norms. */
attention_op begin_attention(builder *b, value x, int window);
/* The same for products that the caller made. */
attention_op attention_over(builder *b, head_shape shape, const value qkv[3], int window);
void add_qk_norms(builder *b, attention_op *attention);
/* residual + attn_output . attention */
value end_attention(builder *b, attention_op attention, value residual);

/* The delta rule, then ssm_norm on each head, times act(gate). */
value gated_delta(builder *b, delta_op delta, value gate, activation act);

/* act(gate . norm(x)) * (up . norm(x)) */
value gated_product(builder *b, value x, norm before, matrix gate, matrix up, activation act);
/* The same with ffn_gate and ffn_up. */
value gated_hidden(builder *b, value x, norm before, activation act);
/* x + ffn_down . gated_hidden, with SiLU. */
value feed_forward(builder *b, value x, const char *norm_name);
/* gated_product for the expert that every token uses. */
value shared_expert_hidden(builder *b, value x, norm before, activation act, int default_size);

/* GGUF's numbers for expert_gating_func. The last is softmax after top-k. */
enum { GATING_SOFTMAX = 1, GATING_SIGMOID = 2, GATING_SOFTMAX_WEIGHT = 3 };

/* The weights and the routing, by default softmax, top-k and normalise. The caller adds the
 * router's logits and a residual. */
experts_op read_experts(builder *b, value x, norm before, activation act);
/* x + experts, chosen by ffn_gate_inp. */
value mix_experts(builder *b, value x, const char *norm_name, activation act);
