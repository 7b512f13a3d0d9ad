"""Every family agrees with transformers, however its rows are cut into steps."""

import json
import subprocess

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS, write_gguf
from families.whole_model import (
    INT8,
    REFERENCE,
    Device,
    check_family,
    check_file,
    disagreement,
    record_of,
    row_errors,
    run_prompt,
)

from families import real_model

LEVELS = ["generic", "avx2", "avx-vnni", "avx512"]


def models_at_levels():
    """By default each model at one level."""
    for index, name in enumerate(TINY_MODELS):
        for isa in LEVELS:
            marks = [] if isa == LEVELS[index % len(LEVELS)] else [pytest.mark.slow]
            yield pytest.param(name, isa, marks=marks)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_interpreter(build, tmp_path, name):
    check_family(build, name, tmp_path)


@pytest.mark.parametrize(("name", "isa"), list(models_at_levels()))
def test_cpu(build, tmp_path, name, isa):
    check_family(build, name, tmp_path, Device("cpu", isa=isa, kv="i16", threads=2))


@pytest.mark.parametrize(("name", "isa"), list(models_at_levels()))
def test_cpu_with_an_8_bit_cache(build, tmp_path, name, isa):
    check_family(build, name, tmp_path, Device("cpu", isa=isa, kv="i8"), INT8, schedules=["prompt"])


@pytest.mark.parametrize(
    ("name", "stem"), [("llama", "attn_{}."), ("qwen2", "attn_{}."), ("qwen3", "attn_{}_norm.")]
)
def test_outlier_keys_cost_the_8_bit_cache_nothing(build, tiny_gguf, tmp_path, name, stem):
    """One rotary pair is 64 times larger in the keys and smaller in the queries: the same model."""
    plain = tiny_gguf(name)
    size = plain.keys[plain.prefix + "attention.key_length"]
    factors = np.ones(size, np.float32)
    factors[[0, 1 if name == "llama" else size // 2]] = 64
    scaled = {
        title: (rows.T * np.tile(factors**power, len(rows) // size)).T
        for title, rows in plain.tensors.items()
        for side, power in [("k", 1), ("q", -1)]
        if stem.format(side) in title
    }
    assert scaled
    paths = tmp_path / "plain.gguf", tmp_path / "outliers.gguf"
    plain.write(paths[0])
    plain.changed(tensors=scaled).write(paths[1])
    expected = run_prompt(build, paths[0])
    usual, with_outliers = (
        np.median(row_errors(run_prompt(build, path, Device("cpu", kv="i8")), expected))
        for path in paths
    )
    assert with_outliers <= 1.25 * usual


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("llama", "qwen3moe") else pytest.param(n, marks=pytest.mark.slow)
        for n in TINY_MODELS
    ],
)
def test_cpu_on_quantized_weights(build, stoker, tmp_path, name):
    path = write_gguf(stoker, TINY_MODELS[name], tmp_path / "model.gguf", "Q4_K_M")
    check_file(build, path, Device("cpu"), INT8, TINY_MODELS[name].has_experts)


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "device", [Device("cpu"), pytest.param(REFERENCE, marks=pytest.mark.slow)], ids=lambda d: d.name
)
def test_real_model(build, stoker, device):
    folder = real_model.cached_folder()
    if not folder:
        pytest.skip(f"{real_model.REPOSITORY} is not in the Hugging Face cache")
    tokens, best = record_of("real.tokens"), record_of("real.best")
    command = [stoker, "tokenize", "-m", folder, "--ids", "--stdin"]
    done = subprocess.run(
        command, input=real_model.TEXT, text=True, capture_output=True, check=True
    )
    assert json.loads(done.stdout) == tokens.tolist()

    logits = np.take_along_axis(run_prompt(build, folder, device, tokens), best, axis=1)
    assert disagreement(row_errors(logits, record_of("real.logits")), device.tolerance) is None
