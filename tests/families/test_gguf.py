"""The import writes the tensors that llama.cpp's converter does, and from the converter's own
keys we compute what llama.cpp and transformers do."""

import numpy as np
import pytest
from cli.commands import ON_CPU, call
from families.gguf_files import converter_record, log_probabilities
from families.tiny_models import TINY_MODELS
from families.whole_model import (
    F32,
    HALF,
    INT8,
    TOKENS,
    disagreement,
    kept,
    record_of,
    row_errors,
    run_prompt,
)

# The converter writes no window for these, so its file is another model than the checkpoint.
CONVERTER_LOSES_WINDOW = {"mistral", "qwen3-window"}

# Where llama.cpp departs from the makers: the keys under which we compute what it does.
DEPARTURES = {
    "phi3-window": {"attention.sliding_window": 0},
    "gpt-oss": {"rope.scaling.yarn_truncate": True},
    "gpt-oss-mxfp4": {"rope.scaling.yarn_truncate": True},
}


def peer_tolerance(name):
    if name.endswith("mxfp4"):
        return INT8  # it rounds activations to 8 bits
    if name.startswith("gemma"):
        return HALF / 4  # it looks GELU up in a table of f16
    return 16 / 65535  # the step of the saved log-probabilities


def assert_agree(found, expected):
    assert disagreement(row_errors(found, expected), F32) is None


@pytest.mark.parametrize("name", TINY_MODELS)
def test_converted_file(build, tiny_gguf, tmp_path, name):
    ours, record = tiny_gguf(name), converter_record(name)
    assert ours.shapes() == record["shapes"]
    assert ours.digests() == pytest.approx(record["digests"], abs=1e-3)

    theirs = ours.with_model_keys(record["keys"])
    logits = run_prompt(build, theirs.write(tmp_path / "theirs.gguf"))
    if name not in CONVERTER_LOSES_WINDOW:
        assert_agree(kept(logits), record_of(name))
    if name in DEPARTURES:
        logits = run_prompt(build, theirs.changed(DEPARTURES[name]).write(tmp_path / "peer.gguf"))
    differences = kept(log_probabilities(logits)) - record_of(name, "llama_cpp")
    errors = np.sqrt(np.mean(differences**2, axis=1)) / logits.std()
    assert disagreement(errors, peer_tolerance(name), name.endswith("mxfp4")) is None


def fuse(contents, parts, whole):
    """Joins the rows of matrices, and their biases, in every layer that has them all."""
    tensors = dict(contents.tensors)
    for name in contents.tensors:
        names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
        if f".{parts[0]}." in name and all(each in tensors for each in names):
            axis = -2 if name.endswith(".weight") else -1
            joined = np.concatenate([tensors.pop(each) for each in names], axis)
            tensors[name.replace(parts[0], whole)] = joined
    assert tensors.keys() != contents.tensors.keys()
    return type(contents)(contents.keys, tensors)


QKV = ("attn_q", "attn_k", "attn_v"), "attn_qkv"
GATE_UP = ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"


@pytest.mark.parametrize(
    ("name", "fusion"),
    [("qwen2", QKV), ("qwen35", QKV), ("gemma4", QKV), ("bailingmoe3", QKV), ("gpt-oss", GATE_UP)],
)
def test_fused_tensors(build, tiny_gguf, tmp_path, name, fusion):
    path = fuse(tiny_gguf(name), *fusion).write(tmp_path / "fused.gguf")
    assert_agree(kept(run_prompt(build, path)), record_of(name))


def test_scale_tensors_multiply_their_matrices(build, tiny_gguf, tmp_path):
    contents = tiny_gguf("mixtral")
    tensors = {}
    for name, weights in contents.tensors.items():
        if weights.ndim > 1:
            scales = np.float32(2) ** (1 + np.arange(len(weights) if weights.ndim == 3 else 1))
            tensors[name] = weights / scales.reshape(-1, *[1] * (weights.ndim - 1))
            tensors[name.replace(".weight", ".scale")] = scales
            tensors[name.replace(".weight", ".input_scale")] = scales * 3
    path = contents.changed(tensors=tensors).write(tmp_path / "scaled.gguf")
    assert_agree(kept(run_prompt(build, path)), record_of("mixtral"))


def test_a_drafting_block_is_not_a_layer(build, tiny_gguf, tmp_path):
    keys = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [True, True, True, False, False],
    }
    tensors = {"blk.4.nextn.enorm.weight": np.ones(64)}
    path = tiny_gguf("qwen35").changed(keys, tensors).write(tmp_path / "drafting.gguf")
    assert_agree(kept(run_prompt(build, path)), record_of("qwen35"))


@pytest.mark.parametrize(
    ("name", "absent"),
    [("qwen35", "attention.recurrent_layers"), ("gpt-oss", "rope.scaling.yarn_truncate")],
)
def test_older_files_lack_a_key(build, tiny_gguf, tmp_path, name, absent):
    path = tiny_gguf(name).changed({absent: None}).write(tmp_path / "old.gguf")
    assert_agree(kept(run_prompt(build, path)), record_of(name))


def test_early_minicpm_files_get_the_makers_scales(build, tiny_gguf, tmp_path):
    scales = {"embedding_scale": 12.0, "residual_scale": 1.4 / 2**0.5, "logit_scale": 64 / 256}
    given = tiny_gguf("minicpm").changed(scales).write(tmp_path / "given.gguf")
    early = tiny_gguf("minicpm").changed(dict.fromkeys(scales)).write(tmp_path / "early.gguf")
    assert_agree(
        run_prompt(build, early, tokens=TOKENS[:8]), run_prompt(build, given, tokens=TOKENS[:8])
    )


def test_gemma_27b_is_known_by_its_depth(build, tiny_gguf, tmp_path):
    contents = tiny_gguf("gemma3")
    layer = {k[6:]: v for k, v in contents.tensors.items() if k.startswith("blk.0.")}
    deep = contents.changed(
        {"block_count": 62, "attention.sliding_window_pattern": None},
        {f"blk.{i}.{name}": weights for i in range(62) for name, weights in layer.items()},
    )
    found, expected = (
        run_prompt(
            build,
            deep.changed({"attention.scale": scale}).write(tmp_path / "deep.gguf"),
            tokens=TOKENS[:4],
        )
        for scale in (None, (64 / 4) ** -0.5)
    )
    assert_agree(found, expected)


def test_the_context_chooses_the_longrope_table(build, tiny_gguf, tmp_path):
    contents = tiny_gguf("phi3")
    short = {"rope_factors_long.weight": contents.tensors["rope_factors_short.weight"]}
    both = contents.write(tmp_path / "both.gguf")
    only_short = contents.changed(tensors=short).write(tmp_path / "short.gguf")
    tokens = TOKENS[:20]
    expected = run_prompt(build, only_short, tokens=tokens, context=49)
    assert_agree(run_prompt(build, both, tokens=tokens, context=48), expected)
    assert row_errors(run_prompt(build, both, tokens=tokens, context=49), expected).max() > INT8


def test_a_revision_is_not_taken_for_a_name(stoker, tiny_gguf, tmp_path):
    path = tmp_path / "Tiny.gguf"
    tiny_gguf("qwen2").changed(keys={"general.name": "1f" * 20}).write(path)
    _, errors = call(stoker, "run", "-m", path, *ON_CPU, "-p", "Hi", "-n", 1)
    assert "model: Tiny (qwen2)" in errors
