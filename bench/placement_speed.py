#!/usr/bin/env python3
"""What it costs to hand rows from one device or rank to the next.

Runs a model whole on one device, cut into parts on that same device, and on MPI ranks of this
machine, taking turns. Only one part works at a time in decoding, so the difference is the cost.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

# Over TCP, as between machines, and on loopback only.
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,tcp"),
    *("--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"),
]


def best_speeds(command: list[str]) -> list[float]:
    """Tokens a second of each test. The fastest run is the least disturbed."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return [max(test["samples_ts"]) for test in json.loads(done.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--stoker", default=str(Path(__file__).parent.parent / "build" / "stoker"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", type=int, default=2)
    parser.add_argument("--threads", default="0")
    parser.add_argument("--prompt", default="0", help="also read a prompt of this many tokens")
    parser.add_argument("--tokens", default="16")
    parser.add_argument("--repetitions", default="5")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()

    bench = [asked.stoker, "bench", "-q", "-o", "json", "-m", asked.model, "-t", asked.threads]
    bench += ["-p", asked.prompt, "-n", asked.tokens, "-r", asked.repetitions, "--device"]
    commands = {
        "whole": [*bench, asked.device],
        f"{asked.parts} parts": [*bench, "/".join([asked.device] * asked.parts)],
    }
    if shutil.which("mpirun"):
        commands[f"{asked.parts} ranks"] = [*MPIRUN, "-n", str(asked.parts), *bench, asked.device]
    runs: dict[str, list[list[float]]] = {title: [] for title in commands}
    for _ in range(asked.rounds):
        for title, command in commands.items():
            runs[title].append(best_speeds(command))

    print("| Placement | Prompt, t/s | Decode step, ms | Each cut, ms | Share of a step |")
    print("|---|---|---|---|---|")
    whole = 1000 / max(run[-1] for run in runs["whole"])
    for title, rounds in runs.items():
        *prompt, decode = map(max, zip(*rounds, strict=True))
        cut = (1000 / decode - whole) / (asked.parts - 1)
        read = f"{prompt[0]:.0f}" if prompt else ""
        print(f"| {title} | {read} | {1000 / decode:.2f} | {cut:.3f} | {cut / whole:.1%} |")


if __name__ == "__main__":
    main()
