#!/usr/bin/env python3
"""Times stoker and a peer's llama-bench in alternating rounds, beside this machine's limits."""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CPU_SETTINGS = [f"--repack {repack} -fa {flash}" for repack in "10" for flash in ("on", "off")]
GPU_SETTINGS = ["-fa on", "-fa off"]
START_SETTINGS = ["--repack", "--no-repack"]
Record = dict[str, Any]


class Test(NamedTuple):
    n_prompt: int
    n_gen: int
    n_depth: int

    def __str__(self) -> str:
        name = f"prefill {self.n_prompt}" if self.n_prompt else f"decode {self.n_gen}"
        return f"{name} at depth {self.n_depth}" if self.n_depth else name


class Run(NamedTuple):
    output: bytes
    first_output_seconds: float
    peak_bytes: int


def run(*command: object) -> Run:
    words = [str(word) for word in command]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            assert process.stdout
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            output = first + process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{shlex.join(words)} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return Run(output, seconds, usage.ru_maxrss * 1024)


@dataclass
class Contender:
    """One program at one setting."""

    command: Sequence[object]
    setting: str = ""
    speeds: dict[Test, list[float]] = field(default_factory=lambda: defaultdict(list))
    peak_bytes: int = 0

    def measure(self, tests: Sequence[Test]) -> None:
        """Takes one process for each depth, whose tests share the reading of that much context."""
        for depth in sorted({test.n_depth for test in tests}):
            group = [test for test in tests if test.n_depth == depth]
            prompt, generated = max(t.n_prompt for t in group), max(t.n_gen for t in group)
            sizes = ["-p", prompt, "-n", generated, *(["-d", depth] if depth else [])]
            result = run(*self.command, *shlex.split(self.setting), *sizes, "-o", "json")
            self.peak_bytes = max(self.peak_bytes, result.peak_bytes)
            for row in json.loads(result.output):
                self.speeds[Test(row["n_prompt"], row["n_gen"], depth)].append(row["avg_ts"])


def cost_per_token(model: Record) -> tuple[float, float]:
    """The matrix operations that a prompt token needs, and the bytes that a reply token reads."""
    keys, prefix = model["metadata"], model["architecture"]
    used = keys.get(f"{prefix}.expert_used_count", 1) / (keys.get(f"{prefix}.expert_count") or 1)
    names = {tensor["name"] for tensor in model["tensors"]}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    last = f"blk.{model['needs']['layers'] - 1}."
    operations = traffic = 0.0
    for tensor in model["tensors"]:
        name, shape = tensor["name"], tensor["shape"]
        if "token_embd" in name and name != output:
            continue
        share = used if "_exps" in name else 1
        traffic += share * tensor["bytes"]
        # Of the last layer, a prompt needs only the keys and values.
        needed = not name.startswith(last) or name.split(".")[2] in ("attn_k", "attn_v")
        if name != output and len(shape) > 1 and needed:
            operations += 2 * share * math.prod(shape)
    return operations, traffic


def summarise(
    test: Test, ours: Contender, peer: Contender | None, limits: Sequence[Record], model: Record
) -> Record:
    """Ratios and shares are taken within each round, since a machine's speed drifts."""
    speeds = ours.speeds[test]
    row: Record = {"test": str(test), **test._asdict(), "stoker": speeds, "share": None}
    if peer:
        ratios = [a / b for a, b in zip(speeds, peer.speeds[test], strict=True)]
        row |= {"peer": peer.speeds[test], "peer_setting": peer.setting, "ratio": median(ratios)}
    operations, traffic = cost_per_token(model)
    cost, limit = (operations, "int8_ops") if test.n_prompt else (traffic, "read_bytes")
    if limits and limits[0][limit] and not test.n_depth:
        row["share"] = median(s * cost / at[limit] for s, at in zip(speeds, limits, strict=True))
    return row


def measure_start(commands: dict[str, Sequence[object]], rounds: int) -> dict[str, float]:
    """Seconds from the start of a process to its first token."""
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, command in commands.items():
            seconds[name].append(run(*command).first_output_seconds)
    return {name: median(values) for name, values in seconds.items()}


def compare(options: argparse.Namespace) -> Record:
    stoker, probe = options.build / "stoker", options.build / "bench" / "probe"
    on_cpu = options.device == "cpu"
    model = json.loads(run(stoker, "inspect", "--json", options.model).output)
    if not model["runs"]:
        sys.exit(f"{options.model}: {model['problem']}")
    threads = options.threads or json.loads(run(probe).output)["threads"]
    shared = ["-m", options.model, "-t", threads]
    own = [*shared, "--device", options.device, *shlex.split(options.stoker_setting)]
    own += ["--isa", options.isa] if options.isa else []
    theirs = [*shared, "-ngl", 0 if on_cpu else 99]
    settings = options.peer_setting or (CPU_SETTINGS if on_cpu else GPU_SETTINGS)
    repeat = ["-r", options.repetitions]
    ours = Contender([stoker, "bench", *own, *repeat])
    peers = [Contender([options.peer, *theirs, *repeat], s) for s in settings if options.peer]

    sizes = [size for size in ((options.prompt, 0), (0, options.generate)) if any(size)]
    tests = [Test(p, n, depth) for depth in options.depth for p, n in sizes]
    best: dict[Test, Contender] = {}
    limits: list[Record] = []
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        if on_cpu:
            limits.append(json.loads(run(probe, options.isa or "auto", threads).output))
        ours.measure(tests)
        # The first round tries every setting; the others keep each test's best.
        for peer in peers:
            peer.measure([test for test in tests if best.get(test, peer) is peer])
        if peers and not best:
            best = {test: max(peers, key=lambda peer: peer.speeds[test]) for test in tests}

    starts: dict[str, Sequence[object]] = {}
    one_token = ["-p", "Hello", "-n", 1, "--temp", 0]
    if options.start:
        starts["stoker"] = [stoker, "run", *own, *one_token, "--raw"]
    if options.start and options.peer:
        completion = [options.peer.with_name("llama-completion"), *theirs, *one_token, "-c", 4096]
        quick = ["-no-cnv", "--no-warmup", "--no-display-prompt", "-fit", "off"]
        starts |= {f"peer {flag}": [*completion, *quick, flag] for flag in START_SETTINGS}
    return {
        "version": 1,
        "model": str(options.model),
        "file_bytes": model["file_size"],
        "device": options.device,
        "threads": threads,
        "limits": limits,
        "tests": [summarise(test, ours, best.get(test), limits, model) for test in tests],
        "first_token_seconds": measure_start(starts, options.rounds),
        "peak_bytes": {"stoker": ours.peak_bytes}
        | {f"peer {peer.setting}": peer.peak_bytes for peer in best.values()},
    }


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def print_table(rows: Iterable[Sequence[str]]) -> None:
    head, *body = rows
    print(*(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]), sep="\n")


def print_report(result: Record) -> None:
    print(f"{result['model']} on {result['device']}, {result['threads']} threads")
    if limits := result["limits"]:
        operations = spread([limit["int8_ops"] / 1e9 for limit in limits])
        traffic = spread([limit["read_bytes"] / 1e9 for limit in limits])
        print(f"Limits with {limits[0]['isa']}: int8 {operations} Gop/s, read {traffic} GB/s")
    rows = [["Test", "stoker, tokens/s", "Peer", "Its setting", "Ratio", "Share of the limit"]]
    for row in result["tests"]:
        peer = ["", "", ""]
        if "peer" in row:
            peer = [spread(row["peer"]), f"`{row['peer_setting']}`", f"{row['ratio']:.2f}"]
        share = f"{row['share']:.0%}" if row["share"] else ""
        rows.append([row["test"], spread(row["stoker"]), *peer, share])
    print()
    print_table(rows)
    peaks = [f"{name} {size / 1e6:.0f} MB" for name, size in result["peak_bytes"].items()]
    print(f"\nPeak memory, for a file of {result['file_bytes'] / 1e6:.0f} MB: {'; '.join(peaks)}")
    if starts := [f"{name} {value:.3f} s" for name, value in result["first_token_seconds"].items()]:
        print(f"Process start to first token: {'; '.join(starts)}")


def numbers(text: str) -> list[int]:
    return sorted({int(word) for word in text.split(",")})


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--peer", type=Path, help="a llama-bench; without it, only stoker runs")
    add("--peer-setting", action="append", metavar="FLAGS", help="try these, not the usual ones")
    add("--stoker-setting", default="", metavar="FLAGS", help="further flags for stoker")
    add("--build", type=Path, default=ROOT / "build", help="the Meson build to time")
    add("--device", default="cpu", help="stoker's device; the peer then takes its own GPU")
    add("--isa", help="caps stoker and the limits; give a peer built for the same level")
    add("-t", "--threads", type=int)
    add("-p", "--prompt", type=int, default=512, help="tokens; 0 leaves the test out")
    add("-n", "--generate", type=int, default=64, help="likewise")
    add("-d", "--depth", type=numbers, default=[0], help="a comma list")
    add("-r", "--repetitions", type=int, default=2, help="in each round")
    add("--rounds", type=int, default=3)
    add("--start", action="store_true", help="also time process start to first token")
    add("--json", action="store_true")
    return parser


def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    if options.rounds < 1 or not (options.prompt or options.generate):
        parser.error("there is nothing to measure")
    try:
        result = compare(options)
    except OSError as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print_report(result)


if __name__ == "__main__":
    main()
