#!/usr/bin/env python3
"""Runs compare.py on a cut model of every family or tensor type. Other flags are passed on."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from compare import argument_parser, compare
from gguf_writer import TYPES
from shape_model import cut, write_shape_model
from shapes import SHAPES

# A shape, its recipe, and enough layers to hold each kind that it has.
FAMILIES = {
    "llama": ("llama-3b", "Q4_K_M", 3),
    "minicpm": ("minicpm-2b", "Q4_K_M", 4),
    "mistral3": ("ministral3-14b", "Q4_K_M", 2),
    "qwen2": ("qwen2.5-1.5b", "Q4_K_M", 6),
    "qwen3": ("qwen3-8b", "Q4_K_M", 2),
    "qwen3moe": ("qwen3-30b-a3b", "Q4_K_M", 3),
    "qwen35": ("qwen3.5-4b", "Q4_K_M", 4),
    "qwen35moe": ("qwen3.5-35b-a3b", "Q4_K_M", 4),
    "hunyuan-dense": ("hunyuan-7b", "Q4_K_M", 2),
    "phi3": ("phi4-mini", "Q4_K_M", 3),
    "lfm2": ("lfm2.5-350m", "Q4_K_M", 16),
    "gpt-oss": ("gpt-oss-20b", "MXFP4_MOE", 3),
    "gemma3": ("gemma3-4b", "Q4_K_M", 6),
    "gemma4": ("gemma4-e4b", "Q4_K_M", 12),
    "gemma4-moe": ("gemma4-26b-a4b", "Q4_K_M", 6),
    "bailingmoe3": ("ling3-tiny", "Q4_K_M", 4),
}
MODELS = FAMILIES | {name: ("minicpm5-2b", name, 4) for name in TYPES}
GROUPS = {"families": list(FAMILIES), "types": list(TYPES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", help="a comma list of families and types, or: families, types")
    own, passed = parser.parse_known_args()
    names = [name for word in own.names.split(",") for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"unknown: {', '.join(unknown)}")
    print("| Model | Tokens/s, ratio to the peer and share of the limit, for each test |")
    for name in names:
        shape, recipe, layers = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = write_shape_model(
                Path(folder) / "model.gguf", cut(SHAPES[shape], layers), recipe
            )
            result = compare(argument_parser().parse_args([str(path), *passed]))
        cells = [name]
        for test in result["tests"]:
            cells.append(f"{median(test['stoker']):.0f}")
            cells.append(f"{test['ratio']:.2f}" if "ratio" in test else "")
            cells.append(f"{test['share']:.0%}" if test["share"] else "")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
