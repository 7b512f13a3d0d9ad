#!/usr/bin/env python3
"""Times OpenVINO GenAI on the CPU behind llama-bench's flags, so that it can be compare.py's peer.

    compare.py MODEL --peer bench/genai_bench.py --peer-setting='--pipeline stateful'

GenAI reads a Llama or Qwen GGUF itself. Use Q4_0 or Q8_0, which it holds at the file's size.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np

# Importing OpenVINO would otherwise send a usage event.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
import openvino_genai  # noqa: E402

VOCABULARY = 256  # tokens are drawn below this


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """GenAI prints its progress to standard output."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def generate(pipeline: Any, prompt_tokens: int, new_tokens: int, rng: np.random.Generator) -> Any:
    tokens = rng.integers(VOCABULARY, size=(1, prompt_tokens), dtype=np.int64)
    result = pipeline.generate(openvino.Tensor(tokens), max_new_tokens=new_tokens, ignore_eos=True)
    return result.perf_metrics


def measure(options: argparse.Namespace) -> list[dict[str, float]]:
    properties = {
        "ATTENTION_BACKEND": "SDPA" if options.pipeline == "stateful" else "PA",
        "INFERENCE_NUM_THREADS": options.threads,
    } | dict(setting.split("=", 1) for setting in options.property)
    pipeline = openvino_genai.LLMPipeline(options.export or options.model, "CPU", **properties)
    rng = np.random.default_rng(0)
    generate(pipeline, max(options.prompt, 1), 2, rng)  # the first run prepares the weights
    prompts, replies = [], []
    for _ in range(options.repetitions):
        # Within a chat, each call goes on from the cache of the one before.
        pipeline.start_chat()
        metrics = generate(pipeline, max(options.depth, 1), options.generate + 1, rng)
        if options.generate:
            replies.append(1000 / metrics.get_tpot().mean)
        if not options.depth:
            pipeline.finish_chat()
        if options.prompt:
            metrics = generate(pipeline, options.prompt, 1, rng)
            prompts.append(1000 * options.prompt / metrics.get_ttft().mean)
        pipeline.finish_chat()
    tests = ((options.prompt, 0, prompts), (0, options.generate, replies))
    return [
        {"n_prompt": prompt, "n_gen": generated, "n_depth": options.depth, "avg_ts": mean(speeds)}
        for prompt, generated, speeds in tests
        if speeds
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-m", "--model", required=True, help="a GGUF, or a folder that optimum-intel exported")
    add("--export", help="run this export of the same model instead")
    add("--pipeline", choices=("stateful", "paged"), default="stateful")
    add("--property", action="append", default=[], metavar="KEY=VALUE")
    add("-t", "--threads", type=int, default=0)
    add("-p", "--prompt", type=int, default=512)
    add("-n", "--generate", type=int, default=64)
    add("-d", "--depth", type=int, default=0)
    add("-r", "--repetitions", type=int, default=2)
    add("-o", choices=("json",))
    add("-ngl", help="ignored")
    options = parser.parse_args()
    with output_to_stderr():
        rows = measure(options)
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
