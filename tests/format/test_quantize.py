"""`stoker quantize`, read back with the `gguf` package."""

import json
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf_writer import f32_tensor, write_gguf
from shape_model import write_shape_model
from shapes import SHAPES

# The rows of ffn_down are not whole blocks of 256.
SHAPE = replace(
    SHAPES["llama-8b"],
    layers=3,
    width=256,
    ff=96,
    heads=2,
    kv_heads=1,
    head_size=32,
    vocabulary=512,
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_shape_model(tmp_path_factory.mktemp("quantize") / "source.gguf", SHAPE, "BF16")


@pytest.fixture
def quantize(stoker, tmp_path):
    def run(source, recipe, *flags, name="target.gguf", status=0):
        command = [stoker, "quantize", source, tmp_path / name, recipe, "-t", "1", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return tmp_path / name, result.stderr

    return run


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)


@pytest.fixture(scope="module")
def originals(source):
    return {name: values(tensor) for name, tensor in read(source).items()}


@pytest.mark.parametrize(
    ("recipe", "types"),
    [
        # output, attn_q, attn_v and ffn_down of the first layer, attn_v of the last
        ("F16", "F16 F16 F16 F16 F16"),
        ("BF16", "BF16 BF16 BF16 BF16 BF16"),
        ("Q8_0", "Q8_0 Q8_0 Q8_0 Q8_0 Q8_0"),
        ("Q6_K", "Q6_K Q6_K Q6_K Q8_0 Q6_K"),
        ("Q5_K_M", "Q6_K Q5_K Q5_K Q5_1 Q6_K"),
        ("q4_k_m", "Q6_K Q4_K Q4_K Q5_0 Q6_K"),
        ("Q4_1", "Q6_K Q4_1 Q4_1 Q4_1 Q4_1"),
        ("Q4_0", "Q6_K Q4_0 Q4_0 Q4_0 Q4_0"),
        ("Q3_K", "Q6_K Q3_K Q3_K Q4_0 Q3_K"),
        ("Q2_K", "Q6_K Q2_K Q2_K Q4_0 Q2_K"),
    ],
)
def test_recipes(quantize, source, originals, recipe, types):
    tensors = read(quantize(source, recipe)[0])
    roles = ["output", "blk.0.attn_q", "blk.0.attn_v", "blk.0.ffn_down", "blk.2.attn_v"]
    assert [tensors[f"{role}.weight"].tensor_type.name for role in roles] == types.split()
    assert list(tensors) == list(originals)
    for name, tensor in tensors.items():
        kind, original = tensor.tensor_type.name, originals[name]
        assert (kind == "F32") == ("norm" in name)
        # Plain rounding of uniform weights to n levels leaves 1/(n - 1) of their deviation.
        levels = 2 ** (int(kind[1]) if kind[0] == "Q" else 11)
        assert (values(tensor) - original).std() < original.std() / (levels - 1), name


@pytest.mark.parametrize("recipe", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_error_is_no_larger_than_the_packages(quantize, tmp_path, recipe):
    weights = np.random.default_rng(0).standard_t(5, (64, 1024)).astype(np.float32)
    source = write_gguf(tmp_path / "source.gguf", {}, [f32_tensor("m.weight", weights)])
    ours = values(read(quantize(source, recipe)[0])["m.weight"])
    kind = gguf.GGMLQuantizationType[recipe]
    theirs = gguf.dequantize(gguf.quantize(weights, kind), kind)
    assert (ours - weights).std() <= (theirs - weights).std()


def test_keys_survive_and_threads_change_nothing(stoker, quantize, source):
    target, log = quantize(source, "Q4_K_M")
    assert target.read_bytes() == quantize(source, "Q4_K_M", "-t", "3", name="3")[0].read_bytes()
    assert "not whole blocks of 256" in log
    before, after = (
        json.loads(subprocess.check_output([stoker, "inspect", "--json", path]))
        for path in (source, target)
    )
    assert after["metadata"] == before["metadata"] | {"general.file_type": 15}
    assert after["runs"] and after["weight_type"] == "Q4_K_M"
    assert after["needs"]["kv_bytes_per_token"] == 3 * 2 * 32 * 2
    assert "quantized already" in quantize(target, "Q4_0", name="again")[1]


def test_routers_and_trained_mxfp4_are_kept(quantize, tmp_path):
    shape = replace(SHAPES["gpt-oss-20b"], layers=1, width=64, heads=8, vocabulary=512)
    source = write_shape_model(tmp_path / "moe.gguf", replace(shape, expert_ff=32), "MXFP4_MOE")
    before, after = read(source), read(quantize(source, "Q4_0")[0])
    for name in ("ffn_gate_inp.weight", "ffn_up_exps.weight", "ffn_up_exps.bias"):
        assert np.array_equal(after[f"blk.0.{name}"].data, before[f"blk.0.{name}"].data)


def test_failures_lose_nothing_and_leave_nothing(quantize, source, tmp_path):
    kept = tmp_path / "kept.gguf"
    kept.write_text("precious")
    assert "exists" in quantize(source, "Q8_0", name=kept.name, status=1)[1]
    assert "choose one of" in quantize(source, "Q9", status=1)[1]
    assert "No such file" in quantize(source, "Q8_0", name="no/folder", status=1)[1]
    broken = write_gguf(tmp_path / "nan", {}, [f32_tensor("m.weight", np.full((2, 32), np.nan))])
    assert "m.weight has weights that are not finite" in quantize(broken, "Q8_0", status=1)[1]
    assert kept.read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == [kept, broken]
