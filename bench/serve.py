#!/usr/bin/env python3
"""Times `stoker serve` beside a llama-server, in alternating rounds on loopback."""

import argparse
import dataclasses
import json
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import gguf
from compare import ROOT, print_table, run, spread
from gguf_writer import Value
from server_process import ServerProcess, events
from shape_model import write_shape_model
from shapes import SHAPES

TESTS = ("streams", "single", "schema", "overhead", "idle")
STREAMS = 4
PROMPT_TOKENS = 16
REQUEST_BYTES = 100_000
IDLE_SECONDS = 5
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "kind": {"enum": ["file", "folder", "link"]},
    "size": {"type": "integer", "minimum": 0, "maximum": 1_000_000},
    "hidden": {"type": "boolean"},
}
# Long enough that no reply ends before its limit.
SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
}
Samples = dict[str, list[float]]


def arrivals(server: ServerProcess, body: Mapping[str, object]) -> list[tuple[float, int]]:
    """When each event of a stream came, and how many tokens there were by then."""
    with server.open("/completion", {**body, "stream": True}) as response:
        if response.status != 200:
            sys.exit(f"the server answered {response.status}: {response.read().decode()}")
        seen = [(time.perf_counter(), event["tokens_predicted"]) for event in events(response)]
    if seen[-1][1] != body["n_predict"]:
        sys.exit(f"a reply ended after {seen[-1][1]} tokens")
    return seen


def decode_rate(server: ServerProcess, streams: int, tokens: int, **fields: object) -> float:
    """Tokens a second as the clients see them, in total, while all streams are running."""
    bodies = [
        {"prompt": [65 + i] * PROMPT_TOKENS, "n_predict": tokens, "seed": i, **fields}
        for i in range(streams)
    ]
    with ThreadPoolExecutor(streams) as pool:
        records = list(pool.map(lambda body: arrivals(server, body), bodies))
    begin, end = max(seen[0][0] for seen in records), min(seen[-1][0] for seen in records)
    rate = 0.0
    for seen in records:
        first, *_, last = (arrival for arrival in seen if begin <= arrival[0] <= end)
        rate += (last[1] - first[1]) / (last[0] - first[0])
    return rate


def agent_request() -> bytes:
    """Twenty tools, and rounds of calls whose results are this project's own sources."""
    source = "".join(path.read_text() for path in sorted((ROOT / "src").glob("*/*.c")))
    words = (ROOT / "include" / "stoker.h").read_text()
    parameters = {"type": "object", "properties": RECORD, "required": ["name"]}
    functions = [
        {"name": f"tool_{i}", "description": words[500 * i :][:600], "parameters": parameters}
        for i in range(20)
    ]
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Review this project."}]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": messages, "tools": tools, "max_tokens": 1}
    while len(data := json.dumps(body).encode()) < REQUEST_BYTES:
        call_id = f"call{len(messages):05}"
        function = {"name": "tool_0", "arguments": json.dumps({"name": f"{call_id}.c"})}
        call = {"id": call_id, "type": "function", "function": function}
        result = source[1000 * len(messages) :][:2000]
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return data


def write_hollow_model(path: Path, vocabulary: Path) -> Path:
    """Another model's tokenizer on next to no weights, so that a request's time is the server's."""
    fields = gguf.GGUFReader(vocabulary).fields
    keys: dict[str, Value] = {
        key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")
    }
    size = len(fields["tokenizer.ggml.tokens"].data)
    shape = dataclasses.replace(
        SHAPES["llama-1b"], layers=1, width=64, ff=64, heads=1, kv_heads=1, vocabulary=size
    )
    return write_shape_model(path, shape, "Q8_0", tokenizer_keys=keys)


def cached_request_ms(server: ServerProcess, body: bytes) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        usage = server.call("/v1/chat/completions", body)["usage"]
        times.append(1000 * (time.perf_counter() - start))
    if usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"] - 8:
        sys.exit(f"the request was not cached: {usage}")
    return median(times)


def idle_cpu_ms(server: ServerProcess) -> float:
    decode_rate(server, 1, 8, ignore_eos=True)
    time.sleep(1)
    before = server.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return 1000 * (server.cpu_seconds() - before) / IDLE_SECONDS


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Samples]:
    stoker = options.build / "stoker"
    own = ["-t", options.threads, "--device", "cpu", *shlex.split(options.stoker_setting)]
    commands = {"stoker": [stoker, "serve", "--no-draft", *own]}
    if options.peer:
        theirs = ["-t", options.threads, "-ngl", 0, *shlex.split(options.peer_setting)]
        commands["peer"] = [options.peer, "--host", "127.0.0.1", "--offline", *theirs]
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))

    def bench_rate() -> float:
        sizes = ["-p", 0, "-n", options.generate, "-d", PROMPT_TOKENS, "-r", 1]
        output = run(stoker, "bench", "-m", options.model, *own, *sizes, "-o", "json").output
        return float(json.loads(output)[0]["avg_ts"])

    def take_turns(tests: Mapping[str, Callable[[ServerProcess], float]], *flags: object) -> None:
        with ExitStack() as running:
            servers = {
                name: running.enter_context(ServerProcess([*command, *flags], folder / name))
                for name, command in commands.items()
            }
            for number in range(options.rounds):
                for test, take in tests.items():
                    print(f"{test}, round {number + 1} of {options.rounds}", file=sys.stderr)
                    for name, server in servers.items():
                        results[test][name].append(take(server))
                if "single" in tests:
                    results["single"]["bench"].append(bench_rate())

    tokens = options.generate
    on_the_model: dict[str, Callable[[ServerProcess], float]] = {
        "streams": lambda server: decode_rate(server, STREAMS, tokens, ignore_eos=True),
        "schema": lambda server: decode_rate(server, 1, tokens, json_schema=SCHEMA),
        "single": lambda server: decode_rate(server, 1, tokens, ignore_eos=True),
        "idle": idle_cpu_ms,
    }
    wanted = {*options.tests, *(["single"] if "schema" in options.tests else [])}
    if chosen := {test: take for test, take in on_the_model.items() if test in wanted}:
        take_turns(chosen, "-m", options.model, "-np", STREAMS, "-c", 4096)
    if "overhead" in wanted:
        hollow = write_hollow_model(folder / "hollow.gguf", options.vocabulary or options.model)
        template = ["--chat-template-file", options.template] if options.template else []
        body = agent_request()
        overhead = {"overhead": lambda server: cached_request_ms(server, body)}
        take_turns(overhead, "-m", hollow, "-np", 1, "-c", 65536, *template)
    return results


def print_report(results: Mapping[str, Samples]) -> None:
    def ratio(ours: list[float], other: list[float]) -> float:
        return median(a / b for a, b in zip(ours, other, strict=True))

    titles = {
        "streams": f"{STREAMS} streams, tokens/s in total",
        "single": "One stream, tokens/s",
        "schema": "One stream under a schema, tokens/s",
        "overhead": f"A cached request of {REQUEST_BYTES // 1000} kB, ms",
        "idle": "Processor time while idle, ms/s",
    }
    rows = [["Test", "stoker", "Peer", "stoker against"]]
    for test in filter(results.__contains__, titles):
        ours, peer = results[test]["stoker"], results[test].get("peer")
        against = []
        if peer and test != "idle":
            faster = ratio(peer, ours) if test == "overhead" else ratio(ours, peer)
            against.append(f"the peer: {faster:.2f}x")
        if test == "single":
            against.append(f"`stoker bench`: {ratio(ours, results[test]['bench']):.1%}")
        if test == "schema":
            against.append(f"no schema: {ratio(ours, results['single']['stoker']):.1%}")
        rows.append([titles[test], spread(ours), spread(peer) if peer else "", "; ".join(against)])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--peer", type=Path, help="a llama-server; without it, only stoker runs")
    add("--peer-setting", default="", metavar="FLAGS", help="further flags for the peer")
    add("--stoker-setting", default="", metavar="FLAGS", help="further flags for stoker")
    add("--build", type=Path, default=ROOT / "build", help="the Meson build to time")
    add("--tests", nargs="+", choices=TESTS, default=TESTS)
    add("--vocabulary", type=Path, help="a GGUF whose tokenizer the overhead test takes instead")
    add("--template", type=Path, help="a chat template that the overhead test takes instead")
    add("-t", "--threads", type=int, default=2)
    add("-n", "--generate", type=int, default=128, help="tokens in each reply")
    add("--rounds", type=int, default=3)
    add("--json", action="store_true")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(options, Path(folder))
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps({"version": 1, "model": str(options.model), **results}, indent=2))
    else:
        print_report(results)


if __name__ == "__main__":
    main()
