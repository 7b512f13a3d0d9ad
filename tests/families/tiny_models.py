"""Tiny random models of every family, as Hugging Face folders, made from their names alone.

    folder = write_checkpoint(TINY_MODELS["qwen3moe"], tmp_path / "model")
    path = write_gguf(stoker, TINY_MODELS["llama"], tmp_path / "model.gguf", "Q4_K_M")

Each has a byte-level tokenizer (a byte's token is its value) and a ChatML template. Every row
is a multiple of 32 weights long, and in "llama" and "qwen3moe" of 256. Windows and original RoPE
contexts are shorter than a page, and weights are large enough for every feature to show.
"""

import json
import math
import subprocess
import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from families import layouts

VOCABULARY = 320
WINDOW = 40
ORIGINAL_CONTEXT = 48
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class TinyModel:
    architecture: str  # GGUF's
    layout: object  # config -> {tensor name: Random}
    config: dict = field(default_factory=dict)

    def changed(self, **members):
        return replace(self, config=self.config | members)

    @property
    def has_experts(self):
        return any("experts" in name for name in self.layout(self.config))

    def weights(self):
        """Floats that bfloat16 holds exactly, or bytes."""
        return {name: draw(name, kind) for name, kind in self.layout(self.config).items()}


def draw(name, kind):
    # Raw bits, because numpy does not promise to keep its distributions from version to version.
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(kind.shape))
    centred = (bits >> 40).astype(np.float32).reshape(kind.shape) / 2**23 - 1
    values = np.float32(kind.mean) + centred * np.float32(kind.deviation * 3**0.5)
    if kind.is_bytes:
        return values.astype(np.uint8)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def tiny(architecture, layout, class_name, model_type, **members):
    config = {
        "architectures": [class_name],
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": 257,
        "eos_token_id": 259,
        "pad_token_id": 257,
    }
    config |= members
    return TinyModel(architecture, layout, {k: v for k, v in config.items() if v is not None})


def longrope(pairs, original_context):
    return {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": original_context,
        "short_factor": [1 + i / 32 for i in range(pairs)],
        "long_factor": [1 + i / 2 for i in range(pairs)],
    }


def yarn(base, factor, **more):
    return {
        "rope_type": "yarn",
        "rope_theta": base,
        "factor": factor,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
    } | more


LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GPT_OSS = {
    "head_dim": 64,
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "layer_types": [LOCAL, FULL],
    "attention_bias": True,
    "rope_theta": 150000,
    "rope_scaling": yarn(150000, 32.0, beta_fast=32.0, beta_slow=1.0, truncate=False),
}
GEMMA4 = {
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "layer_types": [LOCAL, FULL],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 1e3},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4},
    },
}
LING = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "layer_group_size": 3,
    "short_conv_kernel_size": 4,
    "no_kda_lora": True,
    "kda_safe_gate": True,
    "kda_lower_bound": -5.0,
    "gated_attention_proj_granularity_type": "head_wise",
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "rope_theta": 1e4,
    "first_k_dense_replace": 1,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "score_function": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "num_shared_experts": 1,
    "num_nextn_predict_layers": 0,
}

# Some keep the spellings of transformers 4, as most published files do.
# fmt: off
TINY_MODELS = {
    "llama": tiny(
        "llama", layouts.llama, "LlamaForCausalLM", "llama",
        hidden_size=256, intermediate_size=256, head_dim=64, tie_word_embeddings=True,
        rope_theta=5e4, rope_scaling={
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": ORIGINAL_CONTEXT}),
    "llama-biased": tiny(
        "llama", layouts.llama, "LlamaForCausalLM", "llama", attention_bias=True, mlp_bias=True,
        rope_theta=1e4, rope_scaling={"type": "linear", "factor": 4.0}),
    "mistral": tiny(
        "llama", layouts.llama, "MistralForCausalLM", "mistral", sliding_window=WINDOW),
    "mixtral": tiny(
        "llama", layouts.mixtral, "MixtralForCausalLM", "mixtral",
        num_local_experts=4, num_experts_per_tok=2, rope_theta=1e4),
    "minicpm": tiny(
        "minicpm", layouts.llama, "MiniCPMForCausalLM", "minicpm",
        head_dim=None, num_attention_heads=2, tie_word_embeddings=True,
        scale_emb=4, scale_depth=1.0, dim_model_base=32,
        rope_scaling=longrope(16, 4096)),
    "mistral3": tiny(
        "mistral3", layouts.llama, "Ministral3ForCausalLM", "ministral3",
        rope_parameters=yarn(1e4, 16.0, beta_fast=32.0, beta_slow=1.0, mscale=1.0,
                             mscale_all_dim=1.0, llama_4_scaling_beta=0.3)),
    "qwen2": tiny(
        "qwen2", layouts.qwen2, "Qwen2ForCausalLM", "qwen2",
        head_dim=None, hidden_size=96, num_attention_heads=3, num_key_value_heads=1,
        use_sliding_window=False, sliding_window=WINDOW,
        rope_theta=1e4, rope_scaling=yarn(1e4, 4.0)),
    "qwen3": tiny(
        "qwen3", layouts.qwen3, "Qwen3ForCausalLM", "qwen3",
        head_dim=128, tie_word_embeddings=True, rope_theta=1e6),
    "qwen3-window": tiny(
        "qwen3", layouts.qwen3, "Qwen3ForCausalLM", "qwen3",
        use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1),
    "qwen3moe": tiny(
        "qwen3moe", layouts.qwen3moe, "Qwen3MoeForCausalLM", "qwen3_moe",
        hidden_size=256, head_dim=64, moe_intermediate_size=256, num_experts=4,
        num_experts_per_tok=2, norm_topk_prob=True, rope_theta=1e6),
    "qwen35": tiny("qwen35", layouts.qwen35, "Qwen3_5ForCausalLM", "qwen3_5_text", **QWEN35),
    "qwen35moe": tiny(
        "qwen35moe", layouts.qwen35, "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", **QWEN35,
        intermediate_size=None, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
        shared_expert_intermediate_size=64),
    "hunyuan-dense": tiny(
        "hunyuan-dense", layouts.hunyuan, "HunYuanDenseV1ForCausalLM", "hunyuan_v1_dense",
        max_position_embeddings=32768, tie_word_embeddings=True,
        rope_theta=1e4, rope_scaling={"type": "dynamic", "alpha": 1000.0, "factor": 1.0}),
    "phi3": tiny(
        "phi3", layouts.phi3, "Phi3ForCausalLM", "phi3",
        head_dim=None, hidden_size=128, num_attention_heads=2, num_key_value_heads=1,
        partial_rotary_factor=0.75, original_max_position_embeddings=ORIGINAL_CONTEXT,
        rope_theta=1e4, rope_scaling=longrope(24, ORIGINAL_CONTEXT)),
    "phi3-window": tiny(
        "phi3", layouts.phi3, "Phi3ForCausalLM", "phi3",
        head_dim=None, hidden_size=192, num_attention_heads=2, sliding_window=WINDOW,
        original_max_position_embeddings=4096, rope_theta=1e4),
    "lfm2": tiny(
        "lfm2", layouts.lfm2, "Lfm2ForCausalLM", "lfm2",
        head_dim=None, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=3,
        layer_types=["conv", FULL, "conv"], conv_L_cache=3, conv_bias=False,
        intermediate_size=None, block_ff_dim=130, block_auto_adjust_ff_dim=True,
        block_ffn_dim_multiplier=1.0, block_multiple_of=32, rms_norm_eps=None, norm_eps=1e-5,
        tie_word_embeddings=True, rope_theta=1e6),
    "gpt-oss": tiny("gpt-oss", layouts.gpt_oss, "GptOssForCausalLM", "gpt_oss", **GPT_OSS),
    "gpt-oss-mxfp4": tiny(
        "gpt-oss", layouts.gpt_oss, "GptOssForCausalLM", "gpt_oss", **GPT_OSS,
        quantization_config={"quant_method": "mxfp4"}),
    "gemma3": tiny(
        "gemma3", layouts.gemma3, "Gemma3ForCausalLM", "gemma3_text",
        num_hidden_layers=6, hidden_activation="gelu_pytorch_tanh", tie_word_embeddings=True,
        sliding_window=WINDOW, sliding_window_pattern=6, query_pre_attn_scalar=32,
        rope_theta=1e5, rope_local_base_freq=1e3,
        rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma4": tiny("gemma4", layouts.gemma4, "Gemma4ForCausalLM", "gemma4_text", **GEMMA4),
    "gemma4-moe": tiny(
        "gemma4", layouts.gemma4, "Gemma4ForCausalLM", "gemma4_text", **GEMMA4,
        enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    "gemma4-e2b": tiny(
        "gemma4", layouts.gemma4, "Gemma4ForCausalLM", "gemma4_text", **GEMMA4 | {
            "num_hidden_layers": 4, "layer_types": [LOCAL, FULL, LOCAL, FULL],
            "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": False,
            "num_global_key_value_heads": None, "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY}),
    "bailingmoe3": tiny(
        "bailingmoe3", layouts.ling, "BailingMoeV3ForCausalLM", "bailing_hybrid", **LING,
        q_lora_rank=32),
    "bailingmoe3-flash": tiny(
        "bailingmoe3", layouts.ling, "BailingMoeV3ForCausalLM", "bailing_hybrid", **LING,
        expert_swiglu_limit_list=[0, 0, 0.75], share_expert_swiglu_limit_list=[0, 0.5, 0]),
}
# fmt: on


def byte_tokens():
    """GPT-2's printable spelling of each byte."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in kept]
    return [chr(byte if byte in kept else 256 + moved.index(byte)) for byte in range(256)]


def tokenizer_json():
    tokens = byte_tokens()
    merge = [tokens[0], tokens[1]]  # some readers insist on one
    tokens.append("".join(merge))
    return {
        "added_tokens": [
            {"id": len(tokens) + i, "content": marker, "special": True}
            for i, marker in enumerate(MARKERS)
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": [merge]},
    }


def encode(values, dtype):
    if values.dtype == np.uint8:
        return "U8", values.tobytes()
    if dtype == "BF16":
        return dtype, (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return dtype, values.astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()


def write_safetensors(path, weights, dtype="BF16"):
    """A weight is an array, or (its dtype, its shape, its bytes)."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        if isinstance(values, tuple):
            kind, shape, encoded = values
        else:
            shape, (kind, encoded) = values.shape, encode(values, dtype)
        offsets = [len(data), len(data) + len(encoded)]
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": offsets}
        data += encoded
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(model, folder, dtype="BF16", weights=None):
    """Returns `folder`. `weights` replace the model's own."""
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", weights or model.weights(), dtype)
    files = {
        "config.json": model.config,
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {"eos_token": MARKERS[-1], "chat_template": TEMPLATE},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def quantize(stoker, source, path, recipe="F32"):
    command = [stoker, "quantize", "-t", "1", source, path, recipe]
    subprocess.run(command, check=True, capture_output=True)
    return path


def write_gguf(stoker, model, path, recipe="F32"):
    """Through `stoker quantize`, which takes any `recipe`. Returns `path`."""
    return quantize(stoker, write_checkpoint(model, path.with_suffix(".folder")), path, recipe)
