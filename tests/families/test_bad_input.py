"""A fault in a model's keys, tensors or folder is named in one line, before any work."""

import json
import random
import re

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint, write_safetensors
from families.whole_model import Part, dump_logits, run_steps


def refusal(build, path):
    done = dump_logits(build, path)
    assert done.returncode == 1, done.stderr
    message = done.stderr.decode()
    assert message.startswith(str(path)) and message.count("\n") == 1
    return message


# fmt: off
BAD_KEYS = [
    ("qwen2", {"general.architecture": "mamba"}, "the architecture 'mamba' is not supported"),
    ("qwen2", {"general.architecture": None}, "general.architecture is missing"),
    ("qwen2", {"block_count": None}, "qwen2.block_count is missing"),
    ("qwen2", {"block_count": "two"}, "qwen2.block_count is not a number"),
    ("qwen2", {"block_count": 0}, "qwen2.block_count is 0, outside"),
    ("qwen2", {"block_count": 4000000000}, "qwen2.block_count is 4000000000, outside"),
    ("qwen2", {"block_count": 1}, "qwen2.block_count is 1, but there is a tensor blk.1."),
    ("qwen2", {"block_count": 3}, "block_count is 3, but the tensor blk.2.attn_norm.weight is"),
    ("qwen2", {"embedding_length": 64}, "qwen2.embedding_length = 64"),
    ("qwen2", {"vocab_size": 321}, "qwen2.vocab_size = 321"),
    ("qwen2", {"tokenizer.ggml.tokens": ["a", "b"]}, "320 rows, but tokenizer.ggml.tokens has 2"),
    ("qwen2", {"feed_forward_length": 128},
     "blk.0.ffn_gate.weight has the shape [96, 96], but the model needs [96, 128], given "
     "qwen2.feed_forward_length = 128\n"),
    ("qwen2", {"feed_forward_length": [96, 96, 96]}, "has 3 values, but the model has 2 layers"),
    ("qwen2", {"attention.head_count": 6}, "qwen2.attention.head_count = 6"),
    ("qwen2", {"attention.head_count_kv": 2}, "head_count_kv is 2, which does not divide"),
    ("qwen2", {"attention.head_count_kv": 3}, "qwen2.attention.head_count_kv = 3"),
    ("qwen2", {"attention.value_length": 16}, "attention.value_length is 16"),
    ("qwen2", {"attention.layer_norm_rms_epsilon": float("nan")}, "rms_epsilon is nan"),
    ("qwen2", {"rope.dimension_count": 64}, "rope.dimension_count is 64, outside"),
    ("qwen2", {"rope.dimension_count": 31}, "rope.dimension_count is 31, which is odd"),
    ("qwen2", {"rope.freq_base": 0.0}, "rope.freq_base is 0"),
    ("qwen2", {"rope.scaling.type": "spiral"}, "rope.scaling.type 'spiral' is not supported"),
    ("qwen2", {"attention.causal": False}, "qwen2.attention.causal asks for a feature"),
    ("qwen2", {"attention.max_alibi_bias": 8.0}, "max_alibi_bias asks for a feature"),
    ("qwen2", {"expert_count": 4}, "qwen2.expert_count asks for a feature"),
    ("qwen2", {"prism.hadamard.version": 1}, "prism.hadamard"),
    ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping asks for a feature"),
    ("mixtral", {"expert_used_count": 5}, "expert_used_count is 5, outside the range 1 to 4"),
    ("mixtral", {"expert_count": 8}, "llama.expert_count = 8"),
    ("mixtral", {"expert_gating_func": 4}, "expert_gating_func 4 is not supported"),
    ("lfm2", {"shortconv.l_cache": 4}, "lfm2.shortconv.l_cache = 4"),
    ("qwen35", {"ssm.time_step_rank": 3}, "ssm.time_step_rank is 3, which does not suit"),
    ("gemma4", {"attention.value_length_swa": 64}, "attention.value_length_swa is 64, but"),
    ("gemma4-e2b", {"attention.shared_kv_layers": 3}, "leaves layer 1 no cache to borrow"),
    ("bailingmoe3", {"kda.safe_gate": False}, "kda.safe_gate = false is not supported"),
    ("bailingmoe3", {"expert_group_count": 3}, "expert_group_count is 3"),
    ("bailingmoe3", {"attention.key_length": 64}, "attention.key_length is 64"),
]

BAD_TENSORS = [
    ("qwen2", {"token_embd.weight": None}, "token_embd.weight is missing"),
    ("qwen2", {"blk.1.attn_k.bias": None}, "blk.1.attn_k.bias is missing"),
    ("qwen2", {"output.weight": np.ones((96, 320))}, "output.weight has the shape [320, 96]"),
    ("qwen2", {"output_norm.weight": np.full(96, np.inf)}, "output_norm.weight holds a number"),
    ("qwen2", {"blk.0.attn_q_norm.weight": np.ones(32)}, "blk.0.attn_q_norm.weight belongs to no"),
    ("qwen2", {"blk.0.attn_norm.bias": np.ones(96)}, "blk.0.attn_norm.bias belongs to no"),
    ("phi3", {"rope_factors_short.weight": None}, "rope_factors_short.weight is missing"),
    ("phi3", {"rope_factors_short.weight": np.zeros(24)}, "holds the divisor 0"),
    ("gemma4", {"rope_freqs.weight": None}, "rope_freqs.weight is missing"),
    ("gemma4", {"blk.0.attn_v.weight": None}, "blk.0.attn_v.weight is missing"),
]

BAD_CONFIGS = [
    ("qwen2", {"architectures": ["BertModel"]}, "the architecture 'BertModel' is not supported"),
    ("qwen2", {"architectures": None}, "config.json names no architectures"),
    ("qwen2", {"hidden_size": None}, "hidden_size in config.json is missing"),
    ("qwen2", {"hidden_size": "96"}, "hidden_size in config.json is not a usable number"),
    ("qwen2", {"num_hidden_layers": -1}, "num_hidden_layers in config.json is -1"),
    ("qwen2", {"num_hidden_layers": 1}, "block_count is 1, but there is a tensor blk.1."),
    ("qwen2", {"hidden_act": "relu"}, "hidden_act 'relu' in config.json is not supported"),
    ("qwen2", {"rope_scaling": {"type": "dynamic"}}, "the RoPE type 'dynamic' is not supported"),
    ("qwen2", {"quantization_config": {"quant_method": "awq"}}, "the quantization 'awq' is not"),
    ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ("mistral", {"head_dim": 48}, "q_proj.weight has a dimension of 128"),
    ("mixtral", {"num_local_experts": 5}, "experts.4.w1.weight is missing"),
    ("mixtral", {"num_local_experts": 3}, "experts.3.w1.weight does not suit the 3 experts"),
    ("phi3", {"partial_rotary_factor": 0.5}, "long_factor in config.json has 24 values for 16"),
    ("lfm2", {"layer_types": ["conv"]}, "layer_types in config.json has 1 entries for 3 layers"),
    ("gpt-oss", {"layer_types": ["chunked_attention"] * 2}, "layer type 'chunked_attention'"),
    ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping = 50 in config.json"),
    ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
]
# fmt: on


@pytest.mark.parametrize(("name", "keys", "expected"), BAD_KEYS)
def test_bad_key(build, tiny_gguf, tmp_path, name, keys, expected):
    assert expected in refusal(build, tiny_gguf(name).changed(keys).write(tmp_path / "bad.gguf"))


@pytest.mark.parametrize(("name", "tensors", "expected"), BAD_TENSORS)
def test_bad_tensor(build, tiny_gguf, tmp_path, name, tensors, expected):
    path = tiny_gguf(name).changed(tensors=tensors).write(tmp_path / "bad.gguf")
    assert expected in refusal(build, path)


@pytest.mark.parametrize(("name", "members", "expected"), BAD_CONFIGS)
def test_bad_config(build, tmp_path, name, members, expected):
    model = TINY_MODELS[name]
    folder = write_checkpoint(model.changed(**members), tmp_path, weights=model.weights())
    assert expected in refusal(build, folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_MODELS)
def test_any_misshapen_tensor_is_named(build, tiny_gguf, tmp_path, name):
    contents = tiny_gguf(name)
    one_of_each = {
        tensor.split(".", 2)[-1] if tensor.startswith("blk.") else tensor: tensor
        for tensor in contents.tensors
    }
    for tensor in one_of_each.values():
        longer = np.concatenate([contents.tensors[tensor]] * 2)
        path = contents.changed(tensors={tensor: longer}).write(tmp_path / "bad.gguf")
        assert tensor in refusal(build, path)


def with_header(change):
    def damaged(data):
        size = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + size])
        change(header["model.norm.weight"])
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data[8 + size :]

    return damaged


BAD_FILES = {
    "the file is empty": lambda _: b"",
    "truncated: it has only 5 bytes": lambda data: data[:5],
    "truncated: its header needs": lambda data: data[:100],
    "truncated: tensor lm_head.weight ends": lambda data: data[:-1],
    "an HTML page": lambda _: b"<!DOCTYPE html><html><body>Sign in</body></html>",
    "a Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    'not a safetensors file: its magic is "PWRI"': lambda data: b"PWRI" + data[4:],
    "unsupported type 'I32'": with_header(lambda entry: entry.update(dtype="I32")),
    "impossible shape": with_header(lambda entry: entry.update(shape=[2**62, 2**62])),
    "do not match its 192 bytes": with_header(lambda entry: entry.update(data_offsets=[0, 8])),
    "not half of an MXFP4 pair": with_header(lambda entry: entry.update(dtype="U8", shape=[192])),
}


@pytest.mark.parametrize("expected", BAD_FILES)
def test_bad_safetensors_file(build, tmp_path, expected):
    path = write_checkpoint(TINY_MODELS["qwen2"], tmp_path) / "model.safetensors"
    path.write_bytes(BAD_FILES[expected](path.read_bytes()))
    assert expected in refusal(build, tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_what_a_failed_download_leaves_for_json(build, tmp_path, name):
    path = write_checkpoint(TINY_MODELS["qwen2"], tmp_path) / name
    for kind in ["the file is empty", "an HTML page", "a Git LFS pointer"]:
        path.write_bytes(BAD_FILES[kind](b""))
        assert re.search(f"{name}: .*{kind}", refusal(build, tmp_path))


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors", "tokenizer.json"])
def test_missing_file(build, tmp_path, absent):
    (write_checkpoint(TINY_MODELS["qwen2"], tmp_path) / absent).unlink()
    assert absent in refusal(build, tmp_path)


@pytest.mark.parametrize("shard", ["model-00002-of-00002.safetensors", "../outside.safetensors"])
def test_shard_that_is_not_in_the_folder(build, tmp_path, shard):
    folder = write_checkpoint(TINY_MODELS["qwen2"], tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    assert shard in refusal(build, folder)


def test_unknown_checkpoint_tensor(build, tmp_path):
    model = TINY_MODELS["qwen2"]
    extra = {"model.layers.0.mlp.adapter.weight": np.ones((2, 2), np.float32)}
    folder = write_checkpoint(model, tmp_path, weights=model.weights() | extra)
    assert "model.layers.0.mlp.adapter.weight belongs to no feature" in refusal(build, folder)


ODD_VALUES = [
    None,
    0,
    1,
    2,
    3,
    7,
    32,
    1024,
    4096,
    2**20,
    2**30,
    2**31,
    0.5,
    -1.0,
    1e30,
    "x",
    [1],
    True,
]


def assert_runs_or_is_refused(build, path):
    done = dump_logits(build, path)
    assert done.returncode in (0, 1), done.stderr
    if done.returncode == 0:
        assert run_steps(build, path, [[Part(0, 2, 1)]])[1].size > 0


def mutations(rng, members, count):
    for _ in range(count):
        yield {
            name: rng.choice(ODD_VALUES)
            for name in rng.sample(sorted(members), rng.choice([1, 1, 2]))
        }


@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(set(TINY_MODELS) - {"llama", "qwen3moe"}))
def test_odd_values_never_crash(build, tiny_gguf, tmp_path, name, count):
    rng, model = random.Random(name), TINY_MODELS[name]
    contents, weights = tiny_gguf(name), model.weights()
    keys = [key.removeprefix(contents.prefix) for key in contents.model_keys()]
    for changes in mutations(rng, keys, count):
        assert_runs_or_is_refused(build, contents.changed(changes).write(tmp_path / "odd.gguf"))

    folder = write_checkpoint(model, tmp_path / "odd")
    for changes in mutations(rng, model.config, count):
        (folder / "config.json").write_text(json.dumps(model.config | changes))
        assert_runs_or_is_refused(build, folder)

    (folder / "config.json").write_text(json.dumps(model.config))
    for tensor in rng.choices(sorted(weights), k=count // 2):
        shape = [rng.choice([1, 2, 3, 32, 64]) for _ in range(rng.randrange(4))]
        odd = {tensor: np.ones(shape, weights[tensor].dtype)}
        write_safetensors(folder / "model.safetensors", weights | odd)
        assert_runs_or_is_refused(build, folder)
