"""The keys and tensor shapes of published models: one row for each, and a function per family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gguf_writer import Value


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    ff: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rope_base: float
    tied: bool = False
    context: int = 131072
    experts: int = 0
    used_experts: int = 0
    expert_ff: int = 0


# fmt: off
SHAPES = {
    #                       architecture  layers width   ff  heads KV size vocabulary RoPE
    "minicpm5-2b":     Shape("llama",         42, 2048,  6144, 16,  2, 128, 130560, 5e6),
    "llama-1b":        Shape("llama",         16, 2048,  8192, 32,  8,  64, 128256, 5e5, True),
    "llama-3b":        Shape("llama",         28, 3072,  8192, 24,  8, 128, 128256, 5e5, True),
    "llama-8b":        Shape("llama",         32, 4096, 14336, 32,  8, 128, 128256, 5e5),
    "minicpm-2b":      Shape("minicpm",       40, 2304,  5760, 36, 36,  64, 122753, 1e4, True),
    "ministral3-14b":  Shape("mistral3",      40, 5120, 16384, 32,  8, 128, 131072, 1e9,
                             context=262144),
    "qwen2.5-1.5b":    Shape("qwen2",         28, 1536,  8960, 12,  2, 128, 151936, 1e6, True),
    "qwen3-8b":        Shape("qwen3",         36, 4096, 12288, 32,  8, 128, 151936, 1e6),
    "qwen3-30b-a3b":   Shape("qwen3moe",      48, 2048,  6144, 32,  4, 128, 151936, 1e6,
                             experts=128, used_experts=8, expert_ff=768),
    "qwen3.5-4b":      Shape("qwen35",        32, 2560,  9216, 16,  4, 256, 248320, 1e7, True),
    "qwen3.5-35b-a3b": Shape("qwen35moe",     40, 2048,   512, 16,  2, 256, 248320, 1e7,
                             experts=256, used_experts=8, expert_ff=512),
    "hunyuan-7b":      Shape("hunyuan-dense", 32, 4096, 14336, 32,  8, 128, 128167, 1.2e9, True),
    "phi4-mini":       Shape("phi3",          32, 3072,  8192, 24,  8, 128, 200064, 1e4, True),
    "lfm2.5-350m":     Shape("lfm2",          16, 1024,  4608, 16,  8,  64,  65536, 1e6, True),
    "gpt-oss-20b":     Shape("gpt-oss",       24, 2880,  2880, 64,  8,  64, 201088, 1.5e5,
                             experts=32, used_experts=4, expert_ff=2880),
    "gemma3-4b":       Shape("gemma3",        34, 2560, 10240,  8,  4, 256, 262144, 1e6, True),
    "gemma4-e4b":      Shape("gemma4",        42, 2560, 10240,  8,  2, 256, 262144, 1e6, True),
    "gemma4-31b":      Shape("gemma4",        60, 5376, 21504, 32, 16, 256, 262144, 1e6, True),
    "gemma4-26b-a4b":  Shape("gemma4",        30, 2816,  2112, 16,  8, 256, 262144, 1e6, True,
                             experts=128, used_experts=8, expert_ff=704),
    "ling3-tiny":      Shape("bailingmoe3",   24, 1536,  4608, 16,  1, 128, 157184, 6e6,
                             experts=128, used_experts=8, expert_ff=512),
}
# fmt: on


class Weight(NamedTuple):
    shape: tuple[int, ...]
    quantized: bool = False
    mean: float = 0
    deviation: float = 0.02


@dataclass
class Model:
    """Collects keys, without the architecture's prefix, and weights."""

    shape: Shape
    keys: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    prefix: str = ""

    def matrix(self, name: str, *shape: int, bias: bool = False) -> None:
        self.weights[f"{self.prefix}{name}.weight"] = Weight(shape, quantized=True)
        if bias:
            self.floats(f"{name}.bias", *shape[1:])

    def floats(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.02) -> None:
        self.weights[self.prefix + name] = Weight(shape, False, mean, deviation)

    def norms(self, *names: str, size: int = 0, mean: float = 1) -> None:
        for name in names:
            self.floats(f"{name}.weight", size or self.shape.width, mean=mean, deviation=mean / 20)

    def table(self, name: str, size: int) -> None:
        """RoPE divisors, which all layers share."""
        self.weights[f"{name}.weight"] = Weight((size,), mean=1, deviation=0)

    def attention(self, *, bias: bool = False, qk_norm: bool = False, gated: bool = False) -> None:
        s = self.shape
        self.matrix("attn_q", s.width, s.heads * s.head_size * (1 + gated), bias=bias)
        self.matrix("attn_k", s.width, s.kv_heads * s.head_size, bias=bias)
        self.matrix("attn_v", s.width, s.kv_heads * s.head_size, bias=bias)
        self.matrix("attn_output", s.heads * s.head_size, s.width)
        if qk_norm:
            self.norms("attn_q_norm", "attn_k_norm", size=s.head_size)

    def feed_forward(self, size: int, suffix: str = "", *count: int, bias: bool = False) -> None:
        self.matrix(f"ffn_gate{suffix}", self.shape.width, size, *count, bias=bias)
        self.matrix(f"ffn_up{suffix}", self.shape.width, size, *count, bias=bias)
        self.matrix(f"ffn_down{suffix}", size, self.shape.width, *count, bias=bias)

    def mixture(self, *, bias: bool = False) -> None:
        s = self.shape
        self.floats("ffn_gate_inp.weight", s.width, s.experts)
        self.feed_forward(s.expert_ff, "_exps", s.experts, bias=bias)

    def experts_or_dense(self) -> None:
        if self.shape.experts:
            self.mixture()
        else:
            self.feed_forward(self.shape.ff)

    def yarn(self, original: int) -> None:
        self.keys["rope.scaling.type"] = "yarn"
        self.keys["rope.scaling.factor"] = self.shape.context / original
        self.keys["rope.scaling.original_context_length"] = original


def llama(m: Model, s: Shape, layer: int) -> None:
    qk_norm = s.architecture in ("qwen3", "qwen3moe", "hunyuan-dense")
    m.attention(bias=s.architecture == "qwen2", qk_norm=qk_norm)
    m.norms("ffn_norm")
    m.experts_or_dense()


def minicpm(m: Model, s: Shape, layer: int) -> None:
    llama(m, s, layer)
    m.keys["embedding_scale"] = 12.0
    m.keys["residual_scale"] = 1.4 / s.layers**0.5
    m.keys["logit_scale"] = s.width / 256


def mistral3(m: Model, s: Shape, layer: int) -> None:
    llama(m, s, layer)
    m.yarn(16384)
    m.keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}


def phi3(m: Model, s: Shape, layer: int) -> None:
    m.keys |= {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096}
    m.keys["rope.scaling.attn_factor"] = 1.19
    m.table("rope_factors_long", 48)
    m.table("rope_factors_short", 48)
    m.matrix("attn_qkv", s.width, (s.heads + 2 * s.kv_heads) * s.head_size)
    m.matrix("attn_output", s.heads * s.head_size, s.width)
    m.norms("ffn_norm")
    m.matrix("ffn_up", s.width, 2 * s.ff)
    m.matrix("ffn_down", s.ff, s.width)


def qwen35(m: Model, s: Shape, layer: int) -> None:
    key_heads, value_heads, size = 16, 32, 128
    m.keys |= {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
    }
    if layer % 4 == 3:
        m.attention(qk_norm=True, gated=True)
    else:
        channels = (2 * key_heads + value_heads) * size
        m.matrix("attn_qkv", s.width, channels)
        m.matrix("attn_gate", s.width, value_heads * size)
        m.floats("ssm_conv1d.weight", 4, channels, deviation=0.5)
        m.floats("ssm_dt.bias", value_heads)
        m.floats("ssm_a", value_heads, mean=-0.1)
        m.matrix("ssm_beta", s.width, value_heads)
        m.matrix("ssm_alpha", s.width, value_heads)
        m.norms("ssm_norm", size=size)
        m.matrix("ssm_out", value_heads * size, s.width)
    m.norms("post_attention_norm")
    m.experts_or_dense()
    if s.experts:
        m.keys["expert_shared_feed_forward_length"] = s.ff
        m.floats("ffn_gate_inp_shexp.weight", s.width)
        m.feed_forward(s.ff, "_shexp")


def lfm2(m: Model, s: Shape, layer: int) -> None:
    attends = (2, 5, 8, 10, 12, 14)
    m.keys["attention.head_count_kv"] = [s.kv_heads * (i in attends) for i in range(s.layers)]
    m.keys["shortconv.l_cache"] = 3
    if layer in attends:
        m.attention(qk_norm=True)
    else:
        m.matrix("shortconv.in_proj", s.width, 3 * s.width)
        m.floats("shortconv.conv.weight", 3, s.width, deviation=0.5)
        m.matrix("shortconv.out_proj", s.width, s.width)
    m.norms("ffn_norm")
    m.feed_forward(s.ff)


def gpt_oss(m: Model, s: Shape, layer: int) -> None:
    m.yarn(4096)
    m.keys["attention.sliding_window"] = 128
    m.attention(bias=True)
    m.floats("attn_output.bias", s.width)
    m.floats("attn_sinks.weight", s.heads, deviation=1)
    m.norms("post_attention_norm")
    m.mixture(bias=True)
    m.floats("ffn_gate_inp.bias", s.experts)


def gemma3(m: Model, s: Shape, layer: int) -> None:
    m.keys |= {"attention.sliding_window": 1024, "rope.freq_base_swa": 1e4}
    m.keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    m.attention(qk_norm=True)
    m.norms("post_attention_norm", "ffn_norm", "post_ffw_norm")
    m.feed_forward(s.ff)


def gemma4(m: Model, s: Shape, layer: int) -> None:
    on_device = s.kv_heads == 2  # E2B and E4B: per-layer embeddings, and borrowed keys and values
    local = [i % 6 != 5 for i in range(s.layers)]
    kv_heads = [s.kv_heads if is_local or on_device else s.kv_heads // 4 for is_local in local]
    # A layer borrows from the last of its kind, so whole periods of six must come before it.
    borrowing = max(s.layers - 6 * max(round(s.layers * 4 / 7 / 6), 1), 0) if on_device else 0
    extra = 256 * on_device
    m.keys |= {
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 512 if on_device else 1024,
        "attention.sliding_window_pattern": local,
        "attention.shared_kv_layers": borrowing,
        "embedding_length_per_layer_input": extra,
        "final_logit_softcapping": 30.0,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        m.keys |= {key: 2 * s.head_size, f"{key}_swa": s.head_size}

    size = s.head_size if local[layer] else 2 * s.head_size
    m.matrix("attn_q", s.width, s.heads * size)
    m.norms("attn_q_norm", size=size, mean=size**-0.5)  # the scores have no scale of their own
    if layer < s.layers - borrowing:
        m.matrix("attn_k", s.width, kv_heads[layer] * size)
        m.norms("attn_k_norm", size=size)
        if local[layer] or on_device:
            m.matrix("attn_v", s.width, kv_heads[layer] * size)
    if not local[layer]:
        m.table("rope_freqs", size // 2)
    m.matrix("attn_output", s.heads * size, s.width)
    m.norms("post_attention_norm", "ffn_norm", "post_ffw_norm")
    m.norms("layer_output_scale", size=1)
    m.feed_forward(s.ff)
    if s.experts:
        m.floats("ffn_gate_inp.weight", s.width, s.experts, deviation=1)
        m.floats("ffn_gate_inp.scale", s.width, mean=1)
        m.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        m.matrix("ffn_gate_up_exps", s.width, 2 * s.expert_ff, s.experts)
        m.matrix("ffn_down_exps", s.expert_ff, s.width, s.experts)
        m.floats("ffn_down_exps.scale", s.experts, mean=1)
    if extra:
        m.matrix("inp_gate", s.width, extra)
        m.matrix("proj", extra, s.width)
        m.norms("post_norm")
        m.prefix = ""
        m.matrix("per_layer_token_embd", extra * s.layers, s.vocabulary)
        m.matrix("per_layer_model_proj", s.width, extra * s.layers)
        m.norms("per_layer_proj_norm", size=extra)


def bailingmoe3(m: Model, s: Shape, layer: int) -> None:
    q_rank, kv_rank, rotated, inner = 256, 512, 64, s.heads * s.head_size
    m.keys |= {
        "attention.head_count_kv": [int(i % 4 == 3) for i in range(s.layers)],
        "attention.key_length": kv_rank + rotated,
        "attention.value_length": kv_rank,
        "attention.key_length_mla": s.head_size + rotated,
        "attention.value_length_mla": s.head_size,
        "attention.q_lora_rank": q_rank,
        "attention.kv_lora_rank": kv_rank,
        "rope.dimension_count": rotated,
        "ssm.conv_kernel": 4,
        "kda.head_dim": s.head_size,
        "kda.gate_lower_bound": -5.0,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": s.expert_ff,
        "expert_group_count": 8,
        "expert_group_used_count": 4,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    if layer % 4 == 3:
        m.matrix("attn_q_a", s.width, q_rank)
        m.norms("attn_q_a_norm", size=q_rank)
        m.matrix("attn_q_b", q_rank, s.heads * (s.head_size + rotated))
        m.matrix("attn_kv_a_mqa", s.width, kv_rank + rotated)
        m.norms("attn_kv_a_norm", size=kv_rank)
        m.matrix("attn_k_b", s.head_size, kv_rank, s.heads)
        m.matrix("attn_v_b", kv_rank, s.head_size, s.heads)
        m.matrix("attn_gate", s.width, s.heads)
    else:
        for part in "qkv":
            m.matrix(f"attn_{part}", s.width, inner)
            m.floats(f"ssm_conv1d_{part}.weight", 4, 1, inner, deviation=0.5)
        m.matrix("ssm_f_a", s.width, inner)
        m.matrix("ssm_g_a", s.width, inner)
        m.matrix("ssm_beta", s.width, s.heads)
        m.floats("ssm_a", 1, s.heads, mean=1)
        m.floats("ssm_dt.bias", inner, mean=-4)
        m.norms("ssm_norm", size=s.head_size)
    m.matrix("attn_output", inner, s.width)
    m.norms("ffn_norm")
    if layer == 0:
        m.feed_forward(s.ff)
    else:
        m.mixture()
        m.floats("exp_probs_b.bias", s.experts)
        m.feed_forward(s.expert_ff, "_shexp")


# Each adds one layer and its family's keys. Other architectures are built like Llama.
FAMILIES: dict[str, Callable[[Model, Shape, int], None]] = {
    "minicpm": minicpm,
    "mistral3": mistral3,
    "phi3": phi3,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "lfm2": lfm2,
    "gpt-oss": gpt_oss,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "bailingmoe3": bailingmoe3,
}


def describe(s: Shape) -> Model:
    m = Model(s)
    m.keys = {
        "block_count": s.layers,
        "context_length": s.context,
        "vocab_size": s.vocabulary,
        "embedding_length": s.width,
        "feed_forward_length": s.ff,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": s.head_size,
        "rope.freq_base": s.rope_base,
    }
    if s.experts:
        m.keys |= {"expert_count": s.experts, "expert_used_count": s.used_experts}
        m.keys["expert_feed_forward_length"] = s.expert_ff
    # Large embeddings keep tokens apart through all layers, so that they choose different experts.
    for name in ["token_embd"] if s.tied else ["token_embd", "output"]:
        m.weights[f"{name}.weight"] = Weight((s.width, s.vocabulary), True, deviation=1)
    # Mixed signs keep a tied model from predicting its input; the size gives logits near 2.
    final_norm = "token_embd_norm" if s.architecture == "lfm2" else "output_norm"
    m.floats(f"{final_norm}.weight", s.width, deviation=2 / s.width**0.5)
    for layer in range(s.layers):
        m.prefix = f"blk.{layer}."
        m.norms("attn_norm")
        FAMILIES.get(s.architecture, llama)(m, s, layer)
    return m
