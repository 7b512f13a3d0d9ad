"""The op suite and the whole-model tests, on the CPU plugin and on the NPU's path through NPUW."""

import subprocess

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS, write_gguf
from families.whole_model import (
    HALF,
    INT8,
    Device,
    Part,
    check_family,
    check_file,
    decode,
    disagreement,
    row_errors,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("runtime")

CPU = Device("openvino:cpu")
EXACT_CPU = Device("openvino:cpu", kv="f32")
NPU = Device("openvino:npu", properties=("NPU_USE_NPUW=YES", "NPUW_DEVICES=CPU"))
STEPS = ["chunks, then decode"]


def sample(names, chosen):
    return [pytest.param(n, marks=() if n in chosen else pytest.mark.slow) for n in names]


def run_ops(build, device, *arguments):
    flags = [f"--property={setting}" for setting in device.properties]
    command = [build / "tests/ops_test", "--device", device.name, *flags, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ops(build, pytestconfig):
    some = ["product/", "six_parts", "experts/groups", "latent_small", "delta/channels", "model/"]
    run_ops(build, CPU, *(["--all"] if pytestconfig.getoption("--all") else some))


def test_ops_with_fixed_shapes(build, pytestconfig):
    """The NPU takes only some weight types, so these are the cases that have no others."""
    some = ["model/dcfw", "experts/gpt_oss"]
    more = ["attention/", "delta/", "convolve/", "model/", "norm/", "gate/", "experts/groups"]
    run_ops(build, NPU, *some, *(more if pytestconfig.getoption("--all") else []))


@pytest.mark.parametrize("name", sample(TINY_MODELS, {"llama", "gemma4-e2b"}))
def test_family(build, tmp_path, pytestconfig, name):
    """With float weights and an f32 cache, only the order of sums differs from the interpreter."""
    schedules = None if pytestconfig.getoption("--all") else STEPS
    tolerance = INT8 if "mxfp4" in name else 1e-4
    check_family(build, name, tmp_path, EXACT_CPU, tolerance, schedules=schedules)


@pytest.mark.parametrize("name", sample(["llama", "qwen3moe"], {"qwen3moe"}))
def test_k_quants(build, tiny_gguf, name):
    has_experts = TINY_MODELS[name].has_experts
    check_file(build, tiny_gguf(name, "Q4_K_M"), CPU, INT8, has_experts, STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_MODELS)
def test_family_with_fixed_shapes(build, tiny_gguf, name):
    check_file(build, tiny_gguf(name), NPU, INT8, TINY_MODELS[name].has_experts, STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gemma3", "lfm2", "qwen35", "gpt-oss"])
def test_layers_that_npuw_folds(build, stoker, tmp_path, name):
    """From 12 layers on, NPUW cuts a model into repeated parts. That must change nothing."""
    config = TINY_MODELS[name].config
    times = 12 // config["num_hidden_layers"]
    deeper = {"num_hidden_layers": 12}
    if "layer_types" in config:
        deeper["layer_types"] = config["layer_types"] * times
    path = write_gguf(stoker, TINY_MODELS[name].changed(**deeper), tmp_path / "deep.gguf", "Q8_0")
    steps = [[Part(0, 30, 1)], *[[decode(0)]] * 3]
    expected = run_steps(build, path, steps)[1]
    assert np.median(row_errors(run_steps(build, path, steps, NPU)[1], expected)) < INT8


@pytest.mark.slow
def test_long_prompt_and_long_reply_climb_the_ladder(build, tiny_gguf):
    path = tiny_gguf("llama", "F16")
    tokens = np.random.default_rng(0).integers(256, size=6000, dtype=np.int32)
    prompt = [[Part(0, 500, 1)]] * 6
    positions, found = run_steps(build, path, prompt + [[decode(0)]] * 3000, NPU, tokens)
    expected = run_steps(build, path, [[Part(0, 500, 500)]] * 12, tokens=tokens)[1]
    assert not disagreement(row_errors(found, expected[positions]), HALF)
