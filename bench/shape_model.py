#!/usr/bin/env python3
"""Writes a GGUF with a published model's shapes and tensor types, and random weights."""

import argparse
import dataclasses
import itertools
import string
from pathlib import Path

import numpy as np
from gguf_writer import TYPES, Tensor, Value, f32_tensor, random_tensor, write_gguf
from shapes import SHAPES, Shape, describe

MIXES = ("Q4_K_M", "Q5_K_M", "Q6_K_XL", "MXFP4_MOE")
FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "Q4_K_M": 15, "Q5_K_M": 17, "Q6_K": 18}
FILE_TYPES |= {"Q6_K_XL": 18, "BF16": 32, "MXFP4_MOE": 38}
# For rows that are not whole blocks; the other I-quants become IQ4_NL, and the rest Q4_0.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MIN_VOCABULARY = 512
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer(size: int) -> dict[str, Value]:
    """Byte-level BPE: the bytes, the markers, then ever longer runs of letters."""
    unprintable = [*range(33), *range(127, 161), 173]
    tokens = [chr(256 + unprintable.index(b) if b in unprintable else b) for b in range(256)]
    letters = string.ascii_lowercase
    words = (
        "".join(word)
        for length in itertools.count(1)
        for word in itertools.product(tokens[32] + letters, *[letters] * length)
    )
    merged = list(itertools.islice(words, size - len(tokens) - len(MARKERS)))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*tokens, *MARKERS, *merged],
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(MARKERS) + [1] * len(merged),
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }


def wanted_type(recipe: str, name: str, shape: Shape) -> str:
    parts = name.split(".")
    layer, role = (int(parts[1]), parts[2]) if parts[0] == "blk" else (0, parts[0])
    is_output = role == "output" or (role == "token_embd" and shape.tied)
    if recipe == "MXFP4_MOE":
        return "MXFP4" if role.endswith("_exps") else "Q8_0"
    if recipe == "Q6_K_XL":
        # For MiniCPM5-2B this gives the tensor counts and the size of the published mix.
        wide = role in ("attn_k", "attn_v") or (role == "ffn_down" and layer % 14 < 5)
        return "Q8_0" if is_output or wide or (role == "attn_output" and layer % 6 == 0) else "Q6_K"
    if recipe in MIXES:
        eighth = shape.layers // 8
        favoured = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        sensitive = role in ("attn_v", "attn_qkv") or role.startswith("ffn_down")
        return "Q6_K" if is_output or (sensitive and favoured) else recipe.removesuffix("_M")
    return recipe


def fitting_type(name: str, row: int) -> str:
    fallback = FALLBACKS.get(name, "IQ4_NL" if name.startswith("IQ") else "Q4_0")
    return next(kind for kind in (name, fallback, "F16") if row % TYPES[kind].block_weights == 0)


def write_shape_model(
    path: Path,
    shape: Shape,
    recipe: str,
    seed: int = 0,
    tokenizer_keys: dict[str, Value] | None = None,
) -> Path:
    model = describe(shape)
    rng = np.random.default_rng(seed)
    tensors: list[Tensor] = []
    for name, weight in model.weights.items():
        if weight.quantized:
            kind = fitting_type(wanted_type(recipe, name, shape), weight.shape[0])
            tensors.append(random_tensor(name, kind, weight.shape, weight.deviation, rng))
        else:
            values = rng.normal(weight.mean, weight.deviation, weight.shape[::-1])
            tensors.append(f32_tensor(name, values))
    metadata: dict[str, Value] = {
        "general.architecture": shape.architecture,
        "general.name": path.stem,
        "general.quantization_version": 2,
    }
    if recipe in FILE_TYPES:
        metadata["general.file_type"] = FILE_TYPES[recipe]
    metadata |= {f"{shape.architecture}.{key}": value for key, value in model.keys.items()}
    return write_gguf(path, metadata | (tokenizer_keys or tokenizer(shape.vocabulary)), tensors)


def cut(shape: Shape, layers: int) -> Shape:
    vocabulary = shape.vocabulary * layers // shape.layers // 64 * 64
    return dataclasses.replace(shape, layers=layers, vocabulary=vocabulary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("recipe", type=str.upper, choices=[*MIXES, *TYPES])
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="keep this many, and cut the vocabulary alike")
    parser.add_argument("--vocabulary", type=int, help="this many tokens instead")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists")

    shape = SHAPES[arguments.shape]
    if arguments.layers is not None:
        shape = cut(shape, arguments.layers)
    if arguments.vocabulary is not None:
        shape = dataclasses.replace(shape, vocabulary=arguments.vocabulary)
    if shape.layers < 1 or shape.vocabulary < MIN_VOCABULARY:
        parser.error(f"a model needs at least one layer and {MIN_VOCABULARY} tokens")
    write_shape_model(arguments.output, shape, arguments.recipe, arguments.seed)
    print(f"{arguments.output}: {arguments.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
