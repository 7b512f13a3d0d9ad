"""OpenVINO exports as a source of weights.

The exports here hold only the layers that name and decompress weights, in optimum-intel's form.
"""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint
from families.whole_model import TOKENS, dump_logits, row_errors, run_prompt

GROUP = 32


class Export:
    def __init__(self):
        self.layers, self.edges, self.bin = [], [], bytearray()

    def add(self, kind, *inputs, name="", data=""):
        number = len(self.layers)
        self.layers.append(
            f'<layer id="{number}" name="{name}" type="{kind}"><data {data}/></layer>'
        )
        for port, source in enumerate(inputs):
            self.edges.append(f'<edge from-layer="{source}" to-layer="{number}" to-port="{port}"/>')
        return number

    def constant(self, values, element):
        flat = values.ravel().astype({"f32": "<f4", "f16": "<f2"}.get(element, np.int64))
        if element in ("u4", "i4"):
            flat = (flat[::2] & 15) | (flat[1::2] & 15) << 4
        data = (flat if element[0] == "f" else flat.astype(np.uint8)).tobytes()
        shape = ", ".join(map(str, values.shape))
        place = f'offset="{len(self.bin)}" size="{len(data)}"'
        self.bin += data
        return self.add("Const", data=f'element_type="{element}" shape="{shape}" {place}')

    def matrix(self, values, element):
        """Returns the layer that gives the weights, and what they have become."""
        if element == "f16":
            return self.add("Convert", self.constant(values, "f16")), values.astype(np.float16)
        bits, is_signed = int(element[1]), element[0] == "i"
        groups = values.reshape(*values.shape[:-1], -1, GROUP) if bits == 4 else values
        scales = (np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 2)).astype(np.float16)
        zeros = 2 ** (bits - 1) - np.arange(scales.size).reshape(scales.shape) % 2
        steps = np.rint(groups / scales)
        layer = self.add("Convert", self.constant(steps + (0 if is_signed else zeros), element))
        if not is_signed:
            layer = self.add("Subtract", layer, self.add("Convert", self.constant(zeros, element)))
        layer = self.add("Multiply", layer, self.constant(scales, "f16"))
        layer = self.add("Reshape", layer) if bits == 4 else layer
        return self.add("Convert", layer), (steps * scales).reshape(values.shape)

    def write(self, folder):
        layers, edges = "\n".join(self.layers), "\n".join(self.edges)
        xml = f'<?xml version="1.0"?>\n<net><layers>{layers}</layers><edges>{edges}</edges></net>'
        (folder / "openvino_model.xml").write_text(xml)
        (folder / "openvino_model.bin").write_bytes(self.bin)


def add_experts(export, x, weights, prefix, element):
    count = sum(name.startswith(prefix) for name in weights) // 3
    products = {}
    for role in ("gate", "up", "down"):
        names = [f"{prefix}{expert}.{role}_proj.weight" for expert in range(count)]
        layer, rounded = export.matrix(np.stack([weights[name] for name in names]), element)
        weights |= zip(names, rounded, strict=True)
        if role == "down":
            x = export.add("Multiply", export.add("Swish", products["gate"]), products["up"])
        products[role] = export.add("MatMul", x, layer, data='transpose_b="true"')


def build_export(model, element):
    """Returns the export, and the checkpoint's weights as it has rounded them."""
    export, weights = Export(), model.weights()
    x = export.add("Parameter")
    for name in sorted(weights, key=lambda name: "embed_tokens" not in name):
        path = name.removesuffix(".weight")
        module = f"__module.{path}"
        if name.endswith("norm.weight"):
            factors = weights[name] + (model.architecture == "gemma3")
            constant = export.constant(factors[None, None], "f32")
            normed = export.add("Multiply", constant, x, name=f"{module}/aten::mul/Multiply_1")
            if model.has_experts and "post_attention" in name:
                prefix = path.replace("post_attention_layernorm", "mlp.experts.")
                add_experts(export, export.add("Tile", normed), weights, prefix, element)
        elif name.endswith(".weight") and ".experts." not in name:
            layer, weights[name] = export.matrix(weights[name], element)
            if "embed_tokens" in name:
                export.add("Gather", layer, x, name=f"{module}/aten::embedding/Gather")
                continue
            names = {"name": f"{module}/ov_ext::linear/MatMul", "data": 'transpose_b="true"'}
            product = export.add("MatMul", x, layer, **names)
            if f"{path}.bias" in weights:
                export.add("Add", product, export.constant(weights[f"{path}.bias"][None], "f32"))
    return export, {name: values.astype(np.float32) for name, values in weights.items()}


def write_export(model, export, folder):
    (write_checkpoint(model, folder) / "model.safetensors").unlink()
    export.write(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "element", "tolerance"),
    [
        ("gemma3", "f16", 1e-5),
        ("llama", "i4", 1e-5),
        ("qwen2", "i8", 1e-5),
        # These round each weight, or each group's offset, to f16.
        ("qwen2", "u8", 3e-3),
        ("qwen3moe", "u4", 1e-2),
    ],
)
def test_export_equals_its_weights(build, tmp_path, name, element, tolerance):
    model = TINY_MODELS[name]
    export, weights = build_export(model, element)
    plain = write_checkpoint(model, tmp_path / "plain", "F32", weights)
    folder = write_export(model, export, tmp_path / "export")
    found, expected = (run_prompt(build, path, tokens=TOKENS[:20]) for path in (folder, plain))
    assert np.median(row_errors(found, expected)) < tolerance


def replace_once(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("bin", lambda data: data[: len(data) // 2], "cut short"),
        ("xml", lambda data: data[: len(data) // 2], "openvino_model.xml: line"),
        ("xml", lambda data: b"<html></html>", "not an OpenVINO model"),
        ("xml", replace_once(b'"u4"', b'"nf4"'), "weights in nf4 are not supported"),
        ("xml", replace_once(b'shape="320', b'shape="9223372036854775'), "does not suit its shape"),
        ("xml", replace_once(b'offset="0"', b'offset="-1"'), "not a number"),
        ("xml", replace_once(b'from-layer="1"', b'from-layer="9999"'), "not there"),
        ("xml", replace_once(b"embedding", b"other"), "no embedding"),
        ("xml", replace_once(b"/Multiply_1", b"/awq_mul"), "without AWQ"),
    ],
)
def test_bad_export(build, tmp_path, suffix, damage, words):
    model = TINY_MODELS["qwen3"]
    path = write_export(model, build_export(model, "u4")[0], tmp_path) / f"openvino_model.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    done = dump_logits(build, tmp_path)
    assert done.returncode == 1
    assert words in done.stderr.decode()


EXPORT_AND_RUN = """
import sys
sys.modules["openvino_telemetry"] = None
import numpy, torch
from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
source, folder, *tokens = sys.argv[1:]
exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32",
         "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
int4 = OVWeightQuantizationConfig(bits=4, group_size=32, ratio=0.8)
model = OVModelForCausalLM.from_pretrained(source, export=True, quantization_config=int4,
                                           ov_config=exact)
model.save_pretrained(folder)
ids = torch.tensor([list(map(int, tokens))])
numpy.save(f"{folder}/logits", model(ids, torch.ones_like(ids)).logits[0].numpy())
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3moe", "phi3-window", "gemma3", "gpt-oss"])
def test_export_by_optimum_agrees_with_openvino(build, tmp_path, name):
    if not find_spec("optimum"):
        pytest.skip("optimum-intel is not installed")
    source = write_checkpoint(TINY_MODELS[name], tmp_path, "F32")
    tokens = TOKENS[:30]
    command = [sys.executable, "-c", EXPORT_AND_RUN, source, source, *map(str, tokens)]
    subprocess.run(command, check=True, capture_output=True)
    errors = row_errors(run_prompt(build, source, tokens=tokens), np.load(source / "logits.npy"))
    assert np.median(errors) < 1e-2
