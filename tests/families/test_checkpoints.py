"""A folder gives the same model in each of the forms that checkpoints are published in."""

import json

import numpy as np
import pytest
from families.gguf_files import Contents
from families.tiny_models import TINY_MODELS, quantize, write_checkpoint, write_safetensors
from families.whole_model import F32, TOKENS, disagreement, kept, record_of, row_errors, run_prompt
from gguf_writer import near_e4m3


def assert_is_model(build, folder, name):
    assert disagreement(row_errors(kept(run_prompt(build, folder)), record_of(name)), F32) is None


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_other_float_types(build, tmp_path, dtype):
    assert_is_model(build, write_checkpoint(TINY_MODELS["gpt-oss"], tmp_path, dtype), "gpt-oss")


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss-mxfp4"])
def test_shards_that_part_experts_and_their_scales(build, tmp_path, name):
    weights = TINY_MODELS[name].weights()
    folder = write_checkpoint(TINY_MODELS[name], tmp_path)
    (folder / "model.safetensors").unlink()
    places = {
        tensor: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, tensor in enumerate(weights)
    }
    for shard in set(places.values()):
        write_safetensors(folder / shard, {k: v for k, v in weights.items() if places[k] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_is_model(build, folder, name)


@pytest.mark.parametrize(
    ("name", "class_name", "old", "new", "unused"),
    [
        ("gemma3", "Gemma3", "", "language_model.", "vision_tower.vision_model.head.probe"),
        ("mistral3", "Mistral3", "", "language_model.", "multi_modal_projector.norm.weight"),
        ("qwen35", "Qwen3_5", "model.", "model.language_model.", "model.visual.patch_embed.weight"),
        ("qwen35moe", "Qwen3_5Moe", "model.", "model.language_model.", "mtp.fc.weight"),
        ("gemma4", "Gemma4", "model.", "model.language_model.", "model.audio_tower.conv.weight"),
    ],
)
def test_text_part_of_a_larger_model(build, tmp_path, name, class_name, old, new, unused):
    model = TINY_MODELS[name]
    weights = {tensor.replace(old, new, 1): values for tensor, values in model.weights().items()}
    weights[unused] = np.ones((2, 3, 2, 4, 4), np.float32)
    folder = write_checkpoint(model, tmp_path, weights=weights)
    config = {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "text_config": model.config,
    }
    (folder / "config.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
    assert_is_model(build, folder, name)


def test_scaling_added_to_a_newer_config(build, tmp_path):
    model = TINY_MODELS["gemma3"]
    bases = {"full_attention": {"rope_theta": 1e5}, "sliding_attention": {"rope_theta": 1e3}}
    newer = model.changed(rope_theta=None, rope_local_base_freq=None, rope_parameters=bases)
    assert_is_model(build, write_checkpoint(newer, tmp_path), "gemma3")


def test_fp8_with_a_scale_for_each_tensor(build, tmp_path):
    model = TINY_MODELS["mistral3"].changed(quantization_config={"quant_method": "fp8"})
    stored, widened = model.weights(), model.weights()
    for name in [name for name in stored if "_proj" in name]:
        codes = near_e4m3(stored[name] * 64)
        exponent, fraction = (codes >> 3 & 15).astype(int), codes & 7
        size = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction / 512)
        widened[name] = (np.where(codes & 128, -size, size) / 64).astype(np.float32)
        stored[name] = ("F8_E4M3", codes.shape, codes.tobytes())
        stored[name + "_scale_inv"] = np.array(1 / 64, np.float32)
        stored[name.replace(".weight", ".activation_scale")] = np.array(3, np.float32)
    found, expected = (
        run_prompt(build, write_checkpoint(model, tmp_path, weights=each), tokens=TOKENS[:16])
        for each in (stored, widened)
    )
    assert disagreement(row_errors(found, expected), F32) is None


def test_name_and_sampling_defaults(stoker, tmp_path):
    folder = write_checkpoint(TINY_MODELS["qwen2"], tmp_path / "models--Owner--Tiny-2/snapshots/1f")
    settings = {
        "temperature": 0.75,
        "top_k": 20,
        "top_p": 0.5,
        "min_p": 0,
        "repetition_penalty": 1.25,
    }
    (folder / "generation_config.json").write_text(json.dumps(settings))
    keys = Contents.read(quantize(stoker, folder, tmp_path / "model.gguf")).keys
    assert keys["general.name"] == "Tiny-2"
    names = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"]
    assert [keys[f"general.sampling.{name}"] for name in names] == list(settings.values())
