"""The tensors of each family's published checkpoints, and how their tiny versions are drawn."""

from typing import NamedTuple

SHARP = 1.4  # of queries and keys, so that attention picks a few positions


class Random(NamedTuple):
    shape: tuple
    deviation: float
    mean: float = 0
    is_bytes: bool = False


def linear(name, rows, columns, gain=1, bias=False):
    weight = {f"{name}.weight": Random((rows, columns), gain / columns**0.5)}
    return weight | ({f"{name}.bias": Random((rows,), 0.5)} if bias else {})


def norms(width, *names, mean=1):
    return {
        f"{name}.weight": Random((width,), 0.3 if mean == 0 else 0.3 * mean, mean) for name in names
    }


def kernel(name, channels, taps):
    return {f"{name}.weight": Random((channels, 1, taps), 0.6)}


def under(prefix, tensors):
    return {f"{prefix}.{name}": kind for name, kind in tensors.items()}


def head_size(c):
    return c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]


def attention(c, qkv_bias=False, output="o_proj", query_parts=1):
    width, queries = c["hidden_size"], c["num_attention_heads"] * head_size(c)
    keys = c["num_key_value_heads"] * head_size(c)
    bias = c.get("attention_bias", False)
    return under(
        "self_attn",
        linear("q_proj", query_parts * queries, width, SHARP, bias or qkv_bias)
        | linear("k_proj", keys, width, SHARP, bias or qkv_bias)
        | linear("v_proj", keys, width, 1, bias or qkv_bias)
        | linear(output, width, queries, 1, bias),
    )


def mlp(c, prefix="mlp", size=None, names=("gate_proj", "up_proj", "down_proj"), gain=1):
    width, size = c["hidden_size"], size or c["intermediate_size"]
    gate, up, down = names
    bias = c.get("mlp_bias", False)
    return under(
        prefix,
        linear(gate, size, width, 1, bias)
        | linear(up, size, width, 1, bias)
        | linear(down, width, size, gain, bias),
    )


def separate_experts(c, prefix, count, size, **more):
    tensors = linear(f"{prefix}.gate", count, c["hidden_size"], 2)
    for expert in range(count):
        tensors |= mlp(c, f"{prefix}.experts.{expert}", size, **more)
    return tensors


def stacked_experts(c, prefix):
    width, count, size = c["hidden_size"], c["num_experts"], c["moe_intermediate_size"]
    return {
        f"{prefix}.gate_up_proj": Random((count, 2 * size, width), width**-0.5),
        f"{prefix}.down_proj": Random((count, width, size), size**-0.5),
    }


def layer_norms(c, *more, mean=1):
    return norms(c["hidden_size"], "input_layernorm", "post_attention_layernorm", *more, mean=mean)


def decoder(c, layer, table="embed_tokens", last_norm="norm", norm_mean=1, embedding=0.25):
    """`layer` gives the tensors of a layer from its number."""
    width = c["hidden_size"]
    tensors = {f"{table}.weight": Random((c["vocab_size"], width), embedding)}
    for index in range(c["num_hidden_layers"]):
        tensors |= under(f"layers.{index}", layer(index))
    tensors = under("model", tensors | norms(width, last_norm, mean=norm_mean))
    return tensors | ({} if c["tie_word_embeddings"] else linear("lm_head", c["vocab_size"], width))


def llama(c):
    return decoder(c, lambda _: layer_norms(c) | attention(c) | mlp(c))


def mixtral(c):
    experts = separate_experts(
        c, "block_sparse_moe", c["num_local_experts"], None, names=("w1", "w3", "w2")
    )
    return decoder(c, lambda _: layer_norms(c) | attention(c) | experts)


def qwen2(c):
    return decoder(c, lambda _: layer_norms(c) | attention(c, qkv_bias=True) | mlp(c))


def normed_attention(c, names=("q_norm", "k_norm"), mean=SHARP, **more):
    return attention(c, **more) | under("self_attn", norms(head_size(c), *names, mean=mean))


def qwen3(c):
    return decoder(c, lambda _: layer_norms(c) | normed_attention(c) | mlp(c))


def qwen3moe(c):
    experts = separate_experts(c, "mlp", c["num_experts"], c["moe_intermediate_size"])
    return decoder(c, lambda _: layer_norms(c) | normed_attention(c) | experts)


def hunyuan(c):
    names = ("query_layernorm", "key_layernorm")
    return decoder(c, lambda _: layer_norms(c) | normed_attention(c, names) | mlp(c))


def phi3(c):
    width, size = c["hidden_size"], c["intermediate_size"]
    rows = width + 2 * c["num_key_value_heads"] * head_size(c)
    layer = (
        layer_norms(c)
        | linear("self_attn.qkv_proj", rows, width, 1.2)
        | linear("self_attn.o_proj", width, width)
        | linear("mlp.gate_up_proj", 2 * size, width)
        | linear("mlp.down_proj", width, size)
    )
    return decoder(c, lambda _: layer)


def lfm2(c):
    width = c["hidden_size"]
    convolution = (
        linear("conv.in_proj", 3 * width, width)
        | kernel("conv.conv", width, c["conv_L_cache"])
        | linear("conv.out_proj", width, width, 0.5)
    )
    attending = normed_attention(c, ("q_layernorm", "k_layernorm"), output="out_proj")
    rest = norms(width, "operator_norm", "ffn_norm") | mlp(
        c, "feed_forward", 96, ("w1", "w3", "w2")
    )
    return decoder(
        c,
        lambda index: rest | (convolution if c["layer_types"][index] == "conv" else attending),
        last_norm="embedding_norm",
    )


def gpt_oss_matrix(c, name, rows, columns, gain):
    count = c["num_local_experts"]
    bias = {f"{name}_bias": Random((count, rows), 0.5)}
    if "quantization_config" not in c:
        return bias | {name: Random((count, columns, rows), gain / columns**0.5)}
    exponent = 124.5 if gain > 1 else 119.5
    return bias | {
        f"{name}_blocks": Random((count, rows, columns // 32, 16), 73.8, 128, True),
        f"{name}_scales": Random((count, rows, columns // 32), 0.8, exponent, True),
    }


def gpt_oss(c):
    width, size = c["hidden_size"], c["intermediate_size"]
    layer = (
        layer_norms(c)
        | attention(c)
        | {"self_attn.sinks": Random((c["num_attention_heads"],), 1.5, 5)}
        | linear("mlp.router", c["num_local_experts"], width, 2, bias=True)
        # Large enough to reach the clamps.
        | gpt_oss_matrix(c, "mlp.experts.gate_up_proj", 2 * size, width, 4)
        | gpt_oss_matrix(c, "mlp.experts.down_proj", width, size, 0.1)
    )
    return decoder(c, lambda _: layer)


GEMMA_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")


def gemma3(c):
    layer = layer_norms(c, *GEMMA_NORMS, mean=0) | normed_attention(c, mean=0) | mlp(c)
    return decoder(c, lambda _: layer, norm_mean=0)


def gemma4_layer(c, index):
    width, extra = c["hidden_size"], c["hidden_size_per_layer_input"]
    borrows = index >= c["num_hidden_layers"] - c["num_kv_shared_layers"]
    absent = ("k_proj", "v_proj", "k_norm") if borrows else ()
    if c["layer_types"][index] == "full_attention":
        c = c | {"head_dim": c["global_head_dim"]}
        if c["attention_k_eq_v"]:
            c |= {"num_key_value_heads": c["num_global_key_value_heads"]}
            absent += ("v_proj",)
    attending = normed_attention(c, mean=head_size(c) ** -0.25 * 1.2)  # nothing else scales scores
    tensors = {name: kind for name, kind in attending.items() if name.split(".")[1] not in absent}
    tensors |= layer_norms(c, *GEMMA_NORMS) | {"layer_scalar": Random((1,), 0.1, 0.6)}
    wide = borrows and c.get("use_double_wide_mlp")
    tensors |= mlp(c, size=c["intermediate_size"] * (2 if wide else 1))
    if c.get("enable_moe_block"):
        tensors |= stacked_experts(c, "experts") | linear(
            "router.proj", c["num_experts"], width, 12
        )
        tensors |= norms(width, *(f"post_feedforward_layernorm_{i}" for i in (1, 2)))
        tensors |= norms(width, "pre_feedforward_layernorm_2")
        tensors["router.scale"] = Random((width,), 0.4, 1)
        tensors["router.per_expert_scale"] = Random((c["num_experts"],), 0.5, 1)
    if extra:
        tensors |= linear("per_layer_input_gate", extra, width)
        tensors |= linear("per_layer_projection", width, extra)
        tensors |= norms(width, "post_per_layer_input_norm")
    return tensors


def gemma4(c):
    tensors = decoder(c, lambda index: gemma4_layer(c, index))
    if extra := c["hidden_size_per_layer_input"]:
        total = extra * c["num_hidden_layers"]
        tensors["model.embed_tokens_per_layer.weight"] = Random((c["vocab_size"], total), 0.2)
        tensors |= linear("model.per_layer_model_projection", total, c["hidden_size"])
        tensors |= norms(extra, "model.per_layer_projection_norm")
    return tensors


def qwen35(c):
    width, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = values + 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
    delta = under(
        "linear_attn",
        linear("in_proj_qkv", channels, width)
        | linear("in_proj_z", values, width)
        | linear("in_proj_b", heads, width)
        | linear("in_proj_a", heads, width)
        | kernel("conv1d", channels, c["linear_conv_kernel_dim"])
        | {"A_log": Random((heads,), 1, -2.5), "dt_bias": Random((heads,), 0.5)}
        | norms(c["linear_value_head_dim"], "norm")
        | linear("out_proj", width, values),
    )
    attending = normed_attention(c, mean=0.4, query_parts=2)
    if "num_experts" in c:
        rest = (
            stacked_experts(c, "mlp.experts")
            | linear("mlp.gate", c["num_experts"], width, 2)
            | mlp(c, "mlp.shared_expert", c["shared_expert_intermediate_size"])
            | linear("mlp.shared_expert_gate", 1, width, 2)
        )
    else:
        rest = mlp(c)
    rest |= layer_norms(c, mean=0)
    return decoder(
        c,
        lambda index: rest | (attending if c["layer_types"][index] == "full_attention" else delta),
        norm_mean=0,
        embedding=1,
    )


def ling_delta(c):
    width, heads = c["hidden_size"], c["num_attention_heads"]
    inner = heads * c["head_dim"]
    tensors = {"A_log": Random((heads,), 0.3), "dt_bias": Random((inner,), 1, -4)}
    for part in "qkvfg":
        tensors |= linear(f"{part}_proj", inner, width)
    for part in "qkv":
        tensors |= kernel(f"{part}_conv1d", inner, c["short_conv_kernel_size"])
    tensors |= linear("b_proj", heads, width) | norms(c["head_dim"], "o_norm")
    return tensors | linear("o_proj", width, inner)


def ling_latent(c):
    width, heads, rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    plain, turned, values = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    if query_rank := c.get("q_lora_rank"):
        tensors = linear("q_a_proj", query_rank, width) | norms(query_rank, "q_a_layernorm")
        tensors |= linear("q_b_proj", heads * (plain + turned), query_rank, 2)
    else:
        tensors = linear("q_proj", heads * (plain + turned), width, 2)
    return (
        tensors
        | linear("kv_a_proj_with_mqa", rank + turned, width)
        | norms(rank, "kv_a_layernorm")
        | linear("kv_b_proj", heads * (plain + values), rank)
        | linear("g_proj", heads, width)
        | linear("dense", width, heads * values, 3)
    )


def ling(c):
    experts = (
        separate_experts(c, "mlp", c["num_experts"], c["moe_intermediate_size"], gain=0.7)
        | {"mlp.gate.expert_bias": Random((c["num_experts"],), 0.2)}
        | mlp(c, "mlp.shared_experts", c["moe_shared_expert_intermediate_size"])
    )

    def layer(index):
        attends = (index + 1) % c["layer_group_size"] == 0
        return (
            layer_norms(c)
            | under("attention", ling_latent(c) if attends else ling_delta(c))
            | (mlp(c) if index < c["first_k_dense_replace"] else experts)
        )

    return decoder(c, layer, table="word_embeddings", embedding=1)
