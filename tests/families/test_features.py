"""The comparison with transformers notices each family's distinguishing features.

Each case breaks one in the file, which has the effect of our ignoring it, and the check must then
fail even at the tolerance of devices that compute in 16 bits.
"""

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS
from families.whole_model import HALF, disagreement, kept, record_of, row_errors, run_prompt


def keys(**changes):
    """Two underscores stand for a dot."""
    return lambda file: file.changed({k.replace("__", "."): v for k, v in changes.items()})


def tensors(part, change):
    def broken(file):
        chosen = {name: change(weights) for name, weights in file.tensors.items() if part in name}
        assert chosen
        return file.changed(tensors=chosen)

    return broken


def without(part):
    return tensors(part, lambda _: None)


def ones(part):
    return tensors(part, np.ones_like)


def zeros(part):
    return tensors(part, np.zeros_like)


def reversed_taps(part):
    return tensors(part, lambda weights: weights[..., ::-1])


def read_as(architecture):
    def broken(file):
        renamed = {k.replace(file.prefix, architecture + "."): v for k, v in file.keys.items()}
        return type(file)(renamed | {"general.architecture": architecture}, file.tensors)

    return broken


def undealt(weights):
    return weights[[0, 2, 1, 3]]


NO_WINDOW = keys(attention__sliding_window=4096)
NO_SCALING = keys(rope__scaling__type="none")

BREAKS = {
    "llama": {"adjacent pairs": read_as("qwen2"), "Llama 3 divisors": without("rope_freqs")},
    "llama-biased": {"biases": without(".bias"), "linear scaling": NO_SCALING},
    "mistral": {"window": NO_WINDOW, "window's edge": keys(attention__sliding_window=41)},
    "mixtral": {"top-k": keys(expert_used_count=1)},
    "minicpm": {
        "embedding scale": keys(embedding_scale=1.0),
        "residual scale": keys(residual_scale=1.0),
        "logit scale": keys(logit_scale=0.5),
        "short table": ones("rope_factors_short"),
    },
    "mistral3": {
        "query growth": keys(attention__temperature_scale=None),
        "YaRN's log multiplier": keys(rope__scaling__yarn_log_multiplier=None),
    },
    "qwen2": {"biases": without(".bias"), "halves": read_as("llama"), "YaRN": NO_SCALING},
    "qwen3": {"q norm": ones("attn_q_norm"), "norm before RoPE": read_as("hunyuan-dense")},
    "qwen3-window": {"first layer full": keys(attention__sliding_window_pattern=None)},
    "qwen3moe": {"renormalising": keys(expert_weights_norm=False)},
    "qwen35": {
        "decay": tensors("ssm_dt", lambda w: w - 100),
        "order of value heads": tensors("ssm_beta", undealt),
        "order of taps": reversed_taps("ssm_conv1d"),
        "partial RoPE": keys(rope__dimension_count=64),
        "attention's gate": tensors(
            "attn_q.", lambda w: w * (np.arange(len(w)) % 128 < 64)[:, None]
        ),
    },
    "qwen35moe": {"shared expert's gate": zeros("ffn_gate_inp_shexp")},
    "hunyuan-dense": {"norm after RoPE": read_as("qwen3"), "NTK base": keys(rope__freq_base=1e4)},
    "phi3": {
        "long table": keys(rope__scaling__original_context_length=4096),
        "magnitude": keys(rope__scaling__attn_factor=None),
        "gate first": tensors("ffn_up", lambda w: np.roll(w, len(w) // 2, axis=0)),
    },
    "phi3-window": {"window": NO_WINDOW},
    "lfm2": {
        "order of taps": reversed_taps("shortconv.conv"),
        "order of gates": tensors("in_proj", lambda w: np.roll(w, len(w) // 3, axis=0)),
    },
    "gpt-oss": {
        "sinks": tensors("attn_sinks", lambda w: w - 100),
        "even layers windowed": keys(attention__sliding_window_pattern=[False, True]),
        "unrounded YaRN": keys(rope__scaling__yarn_truncate=True),
        "experts' biases": without("exps.bias"),
        "router's bias": without("ffn_gate_inp.bias"),
    },
    "gemma3": {
        "window": NO_WINDOW,
        "local base": keys(rope__freq_base_swa=1e5),
        "scaling of full layers": NO_SCALING,
        "norm after a branch": ones("post_ffw_norm"),
    },
    "gemma4": {
        "proportional RoPE": ones("rope_freqs"),
        "soft cap": keys(final_logit_softcapping=None),
        "layer scale": without("layer_output_scale"),
    },
    "gemma4-moe": {
        "experts' scales": without("ffn_down_exps.scale"),
        "router's scale": ones("ffn_gate_inp.scale"),
    },
    "gemma4-e2b": {"layers' embeddings": zeros("per_layer_token_embd"), "window": NO_WINDOW},
    "bailingmoe3": {
        "decay of each channel": tensors("ssm_dt", lambda w: w.reshape(4, -1)[:, :1].repeat(32)),
        "decay's floor": keys(kda__gate_lower_bound=-1.0),
        "latent's norm": ones("attn_kv_a_norm"),
        "heads' gates": zeros("attn_gate"),
        "groups": keys(expert_group_count=None),
        "choice bias": zeros("exp_probs_b"),
        "sigmoid scores": keys(expert_gating_func=1),
        "routed scale": keys(expert_weights_scale=None),
    },
    "bailingmoe3-flash": {
        "routed clamp": keys(swiglu_clamp_exp=None),
        "shared clamp": keys(swiglu_clamp_shexp=None),
    },
}


def cases():
    """By default only each model's first."""
    for name, breaks in BREAKS.items():
        for index, feature in enumerate(breaks):
            yield pytest.param(name, feature, marks=[pytest.mark.slow] if index else [])


def test_every_family_has_a_case():
    assert {TINY_MODELS[name].architecture for name in BREAKS} == {
        model.architecture for model in TINY_MODELS.values()
    }


@pytest.mark.unsanitized
@pytest.mark.parametrize(("name", "feature"), list(cases()))
def test_a_broken_feature_fails_the_check(build, tiny_gguf, tmp_path, name, feature):
    path = BREAKS[name][feature](tiny_gguf(name)).write(tmp_path / "broken.gguf")
    errors = row_errors(kept(run_prompt(build, path)), record_of(name))
    assert disagreement(errors, HALF, TINY_MODELS[name].has_experts)
