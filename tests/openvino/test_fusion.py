"""The plugins must find their fused kernels in what the back end writes."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from families.tiny_models import TINY_MODELS, write_gguf
from shape_model import write_shape_model
from shapes import SHAPES

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.unsanitized]

HERE = Path(__file__).parent
POCL = HERE.parents[1] / "build-tools/pocl/etc/OpenCL/vendors"


def list_kernels(build, path, device, folder, env=None):
    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    properties = run(build / "tests/openvino/write_ir", path, f"openvino:{device}", folder).split()
    lister = [sys.executable, HERE / "list_kernels.py"]
    return json.loads(run(*lister, folder / "model.xml", device.upper(), *properties))


@pytest.fixture
def pretend_gpu(build):
    if not POCL.is_dir():
        pytest.skip("PoCL is not installed; ./check --all installs it with micromamba")
    shim = build / "tests/openvino/libpretend_gpu.so"
    return os.environ | {"OCL_ICD_VENDORS": str(POCL), "LD_PRELOAD": str(shim)}


def test_profile_of_a_run(stoker, tiny_gguf):
    command = [stoker, "run", "-m", tiny_gguf("llama", "Q4_K_M"), "-p", "Hi", "-n", "2", "-t", "1"]
    device = ["--device", "openvino:cpu", "--openvino-property", "PERF_COUNT=YES"]
    log = subprocess.run(command + device, capture_output=True, check=True).stderr.decode()
    counts = {}
    for words in (line.split() for line in log.splitlines() if line.endswith(" ms")):
        counts[words[2]] = counts.get(words[2], 0) + int(words[1])
    assert counts["ScaledDotProductAttentionWithKVCache"] == 2
    assert counts["RoPE"] == 4
    assert counts["RMS"] == 5
    assert counts["FullyConnectedCompressed"] == 15
    assert not counts.keys() & {"MatMul", "Softmax", "Broadcast", "Concat"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen35moe", {"GatedDeltaNet": 3, "GatherMatmul i8": 12, "ScaledDotProductAttention": 1}),
        pytest.param("gpt-oss-mxfp4", {"GatherMatmul i8": 6, "RoPE": 4}, marks=pytest.mark.slow),
        pytest.param("gemma4-e2b", {"ScaledDotProductAttention": 4}, marks=pytest.mark.slow),
    ],
)
def test_cpu_plugin(build, tiny_gguf, tmp_path, name, expected):
    kernels = list_kernels(build, tiny_gguf(name), "cpu", tmp_path)
    assert {kind: kernels.get(kind) for kind in expected} == expected
    assert not kernels.keys() & {"MatMul", "TensorIterator", "Broadcast"}


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_MODELS)
def test_gpu_plugin_compiles_and_fuses(build, stoker, tmp_path, pretend_gpu, name):
    model = TINY_MODELS[name]
    if model.config.get("head_dim") == 32:  # below the smallest that the attention kernels take
        model = model.changed(head_dim=64)
    path = write_gguf(stoker, model, tmp_path / "model.gguf", "Q8_0")
    kernels = list_kernels(build, path, "gpu", tmp_path, pretend_gpu)
    assert {"rms", "RoPE", "kv_cache", "FullyConnected i8"} <= kernels.keys()
    assert "loop" not in kernels
    # Without XMX the plugin has no attention kernel with sinks.
    config = model.config
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if head_size >= 64 and model.architecture != "gpt-oss":
        assert kernels["scaled_dot_product_attention"] == kernels["kv_cache"] // 2
        assert "broadcast" not in kernels


@pytest.mark.slow
def test_gpu_plugin_takes_q6_k_beside_q8_0(build, tmp_path, pretend_gpu):
    """It merges the products of q, k and v, and fails if they have one type but other groups."""
    small = {"layers": 1, "width": 256, "ff": 256, "heads": 4, "vocabulary": 512}
    shape = dataclasses.replace(SHAPES["minicpm5-2b"], **small)
    path = write_shape_model(tmp_path / "mixed.gguf", shape, "Q6_K_XL")
    kernels = list_kernels(build, path, "gpu", tmp_path, pretend_gpu)
    assert kernels["FullyConnected u8"] >= 2
    assert kernels["FullyConnected i8"] >= 3
    assert kernels["scaled_dot_product_attention"] == 1


@pytest.mark.slow
def test_auto_passes_over_a_gpu_with_wrong_results(stoker, tiny_gguf, pretend_gpu):
    command = [stoker, "run", "-m", tiny_gguf("llama"), "-p", "Hi", "-n", "2", "-t", "1"]
    log = subprocess.run(command, capture_output=True, check=True, env=pretend_gpu).stderr.decode()
    assert "openvino:gpu.0 was passed over" in log
    assert "device: openvino" not in log
