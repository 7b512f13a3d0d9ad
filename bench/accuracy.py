#!/usr/bin/env python3
"""The accuracy gate: how far stoker and a peer each are from the f32 interpreter on one file."""

import argparse
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare import ROOT, print_table, run
from gguf import GGUFReader

MOST_RATIO, ALWAYS_PASSES = 1.25, 0.001
CHUNKS = {512: 4, 8192: 1}  # the second half of each chunk is scored
OUTLIER_FACTOR = 64  # a power of two, so that the weights keep their digits


def add_outliers(source: Path, target: Path) -> None:
    """Scales two rotary pairs of each key up and those of each query down: the same function."""
    shutil.copyfile(source, target)
    model = GGUFReader(target, "r+")
    head = model.fields["llama.rope.dimension_count"].contents()
    for tensor in model.tensors:
        if not re.search(r"attn_[qk]\.weight", tensor.name):
            continue
        if tensor.tensor_type.name != "Q8_0":
            sys.exit("--outliers needs a llama model in Q8_0")
        blocks = tensor.data.view(np.float16).reshape(-1, head, tensor.data.shape[1] // 34, 17)
        factor = OUTLIER_FACTOR if "attn_k" in tensor.name else 1 / OUTLIER_FACTOR
        blocks[:, [6, 7, head - 4, head - 3], :, 0] *= factor
    model.data.flush()


def divergence(*command: object) -> float:
    found = re.search(rb"Mean +KLD: +([-\d.e]+)", run(*command).output)
    assert found, command
    return float(found[1])


def measure(options: argparse.Namespace, model: Path, context: int) -> tuple[float, float]:
    stoker = options.build / "stoker"
    oracle = options.oracles / f"{options.model.stem}-{context}.kld"
    shared = ["-c", context, "-t", options.threads, "--kl-divergence-base", oracle]
    if not oracle.exists():
        text = ["-f", options.text, "--chunks", CHUNKS[context]]
        run(stoker, "perplexity", "-m", options.model, "--device", "reference", *text, *shared)
    shared += ["-m", model, "--kl-divergence"]
    ours = divergence(stoker, "perplexity", *shared, *shlex.split(options.stoker_setting))
    return ours, divergence(options.peer, *shared, "-b", 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("text", type=Path, help="real text, twice as long as the longest context")
    add("--peer", type=Path, required=True, help="a llama-perplexity")
    add("--oracles", type=Path, required=True, help="a folder that keeps the interpreter's output")
    add("--context", type=int, choices=CHUNKS, action="append")
    add("--outliers", action="store_true", help="give the keys outlier channels first")
    add("--stoker-setting", default="--device cpu", metavar="FLAGS")
    add("--build", type=Path, default=ROOT / "build")
    add("-t", "--threads", type=int, default=2)
    options = parser.parse_args()
    options.oracles.mkdir(parents=True, exist_ok=True)
    rows = [["Context", "stoker", "Peer", "Ratio", "Gate"]]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "outliers.gguf" if options.outliers else options.model
        if options.outliers:
            add_outliers(options.model, model)
        for context in options.context or CHUNKS:
            ours, peer = measure(options, model, context)
            verdict = "passes" if ours <= max(MOST_RATIO * peer, ALWAYS_PASSES) else "fails"
            rows.append([str(context), f"{ours:.5f}", f"{peer:.5f}", f"{ours / peer:.2f}", verdict])
    print_table(rows)
    sys.exit(any(row[-1] == "fails" for row in rows))


if __name__ == "__main__":
    main()
