"""Every tier and tile shape under lavapipe, against the f32 interpreter."""

import subprocess

import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint, write_gguf
from families.whole_model import (
    INT8,
    Device,
    Part,
    check_family,
    decode,
    disagreement,
    row_errors,
    run_prompt,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("lavapipe")

# Lanes share the rows of a tile as on NVIDIA's wide subgroups.
SHARED_ROWS = [f"{role}.shares=4" for role in ("matmul", "float-matmul", "prompt", "reply")]
# The driver compiles those slowly unless the tiles are few.
FEW_TILES = ["matmul.token_tiles=1", "matmul.depth=1"]
KERNELS = {
    "plain": ["tier=plain"],
    "dot": ["tier=dot"],
    "alchemist": ["tier=matrix", "tile=8x8x16"],
    "alchemist-int8": ["tier=matrix-int8", "tile=8x8x32"],
    "xe2": ["tier=matrix", "tile=8x16x16"],
    "xe2-int8": ["tier=matrix-int8", "tile=8x16x32"],
    "nvidia": ["tier=matrix", "tile=16x8x16", *SHARED_ROWS, *FEW_TILES],
}
OP_GROUPS = (
    "embed product tied project top_k norm gate combine experts attention convolve delta model"
)


def run_ops(build, kernels, *names):
    options = [f"--property={option}" for option in KERNELS[kernels]]
    command = [build / "tests/ops_test", "--device=vulkan", *options, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=7200)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("kernels", "name", "recipe"),
    [
        pytest.param("xe2", "llama", "Q4_K_M"),
        pytest.param("dot", "qwen3moe", "Q4_K_M", marks=pytest.mark.unsanitized),
    ],
)
def test_a_prompt_and_a_reply(build, stoker, tmp_path, kernels, name, recipe):
    path = write_gguf(stoker, TINY_MODELS[name], tmp_path / "model.gguf", recipe)
    device = Device("vulkan", properties=tuple(KERNELS[kernels]))
    positions, found = run_steps(build, path, [[Part(0, 70, 1)], *[[decode(0)]] * 10], device)
    errors = row_errors(found, run_prompt(build, path)[positions])
    assert not disagreement(errors, INT8, TINY_MODELS[name].has_experts)


@pytest.mark.unsanitized
def test_int8_matrices(build):
    run_ops(build, "alchemist-int8", "product/Q6_K")


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("group", OP_GROUPS.split())
@pytest.mark.parametrize("kernels", KERNELS)
def test_operations(build, kernels, group):
    run_ops(build, kernels, group if group == "top_k" else f"{group}/")


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize("kernels", ["plain", "dot", "alchemist", "xe2"])
def test_families(build, tmp_path, kernels, name):
    check_family(build, name, tmp_path, Device("vulkan", properties=tuple(KERNELS[kernels])))


@pytest.mark.slow
def test_kernels_are_checked_once_and_wrong_ones_rejected(stoker, tmp_path, cache_home):
    """Lavapipe lays its tiles out unlike a GPU, so there the direct kernels really are wrong."""
    path = write_checkpoint(TINY_MODELS["llama-biased"], tmp_path / "model")

    def start(*options):
        flags = [word for option in ("tune=1", *options) for word in ("--vulkan-option", option)]
        command = [stoker, "run", "-m", path, "-dev", "vulkan", "-p", "Hi", "-n", "1", *flags]
        return subprocess.run(command, capture_output=True, errors="replace", timeout=3600).stderr

    assert "rejected for wrong results" in start()
    assert "checked and timed earlier" in start()
    assert "kernel gives wrong results" in start(
        "tier=matrix", "float-matmul.tier=2", "float-matmul.m=8", "float-matmul.direct=1"
    )
    for kept in (cache_home / "stoker" / "vulkan").iterdir():
        kept.write_bytes(kept.read_bytes()[:-9])
    assert "checked and timed in" in start()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vulkan-option tier=fast", 'the Vulkan option "tier=fast" is unknown'),
        ("--vulkan-option tier=matrix-int8", "has no matrix-int8 kernels"),
        ("--vulkan-option matmul.row_tiles=3", "cannot run the matmul kernel in that shape"),
        ("-ctk q8_0", "keeps its cache in f16"),
    ],
)
def test_wrong_options_are_named(stoker, tmp_path, flags, message):
    path = write_checkpoint(TINY_MODELS["llama-biased"], tmp_path / "model")
    command = [stoker, "run", "-m", path, "-dev", "vulkan", "-p", "Hi", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode != 0 and message in done.stderr
