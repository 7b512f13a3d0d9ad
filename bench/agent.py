#!/usr/bin/env python3
"""Times what the prompt cache and drafting give an agent, beside a llama-server on loopback."""

import argparse
import json
import os
import random
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from compare import ROOT, print_table, spread
from server_process import ServerProcess

CHAT = "/v1/chat/completions"
TESTS = ("replay", "copy", "edit", "prose")
ROUNDS, TITLE_AFTER, RESTART_AFTER = 10, 1, 5
TOOLS, RESULT_TOKENS, REPLY_TOKENS, TITLE_TOKENS = 8, 300, 48, 12
COPIED_TOKENS = 256
EDITS = (
    ("src/base/arena.c", "Rename the parameter `owner` to `pool`."),
    ("src/base/error.c", "Add a one-line comment above each function."),
    ("bench/server_process.py", "Change the time-out to 300 seconds."),
)
TOPICS = ("a story about a lighthouse keeper", "an essay on why bridges have expansion joints")
Json = dict[str, Any]
Command = Sequence[object]
Results = dict[str, dict[str, list[float]]]


def tokens_of(server: ServerProcess, text: str) -> list[int]:
    return list(server.call("/tokenize", {"content": text})["tokens"])


def passages(server: ServerProcess, pattern: str, size: int) -> Iterator[str]:
    """This project's own files, in pieces of `size` tokens."""
    text = "".join(path.read_text() for path in sorted(ROOT.glob(pattern)))
    tokens = tokens_of(server, text.encode("ascii", "ignore").decode()[:200_000])
    for start in range(0, len(tokens), size):
        yield server.call("/detokenize", {"tokens": tokens[start : start + size]})["content"]


def script_requests(server: ServerProcess, opening: int) -> list[tuple[str, Json]]:
    """An agent's requests, each under the name of its part of the time."""
    descriptions = passages(server, "include/*.h", opening // 100)
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    functions = [
        {"name": f"tool_{i}", "description": next(descriptions), "parameters": parameters}
        for i in range(TOOLS)
    ]
    question = {"role": "user", "content": "Find out why the build fails, and mend it."}
    system = {"role": "system", "content": "."}
    body = {
        "messages": [system, question],
        "tools": [{"type": "function", "function": f} for f in functions],
    }
    bare = len(tokens_of(server, server.call("/apply-template", body)["prompt"]))
    system["content"] = next(passages(server, "docs/*.md", max(opening - bare, 1)))

    results = passages(server, "src/engine/*.c", RESULT_TOKENS)
    messages: list[Json] = [system, question]
    requests = []
    for done in range(ROUNDS + 1):
        part = {0: "first request", RESTART_AFTER: "request after the restart"}.get(
            done, "other rounds"
        )
        requests.append((part, body | {"messages": messages, "max_tokens": REPLY_TOKENS}))
        if done + 1 == TITLE_AFTER:
            title = [{"role": "system", "content": "Give this task a short title."}, question]
            requests.append(("title", {"messages": title, "max_tokens": TITLE_TOKENS}))
        function = {"name": "tool_0", "arguments": json.dumps({"path": f"src/file{done}.c"})}
        call = {"id": f"call{done:05}", "type": "function", "function": function}
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": next(results)},
        ]
    return requests


@contextmanager
def fresh_server(command: Command) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as logs, ServerProcess(command, Path(logs, "log")) as server:
        yield server


def replay(command: Command, requests: list[tuple[str, Json]]) -> dict[str, float]:
    """Seconds for each part. Replies are sampled evenly, so that drafts do not help."""
    sampling = {"temperature": 100, "top_k": 40, "min_p": 0, "top_p": 1, "ignore_eos": True}
    restart = [part for part, _ in requests].index("request after the restart")
    spent: dict[str, float] = defaultdict(float)
    stopped_at = None
    with tempfile.TemporaryDirectory() as cache_home:
        os.environ["XDG_CACHE_HOME"] = cache_home
        for life in (requests[:restart], requests[restart:]):
            with fresh_server(command) as server:
                if stopped_at:
                    spent["restart"] = time.perf_counter() - stopped_at
                for part, body in life:
                    start = time.perf_counter()
                    usage = server.call(CHAT, body | sampling)["usage"]
                    spent[part] += time.perf_counter() - start
                    if usage["completion_tokens"] != body["max_tokens"]:
                        sys.exit(f"a reply ended early: {usage}")
                stopped_at = time.perf_counter()
    return {"all": sum(spent.values()), **spent}


def copy_rate(server: ServerProcess, depth: int) -> float:
    """Any weights copy the passage: biases rank its tokens, and a penalty drops each once said."""
    known = sorted(set(tokens_of(server, "".join(passages(server, "docs/*.md", 50_000)))))
    chance = random.Random(1)
    chance.shuffle(known)
    count = min(COPIED_TOKENS, len(known) // 4 * 3)
    passage, others = known[:count], known[count:]
    body = {
        "prompt": passage + chance.choices(others, k=max(depth - count, count)),
        "n_predict": count,
        "temperature": 0,
        "logit_bias": [[token, 100 * (count - i + 10)] for i, token in enumerate(passage)],
        "repeat_penalty": 100,
        "repeat_last_n": count,
        "return_tokens": True,
        "cache_prompt": False,
    }
    answer = server.call("/completion", body)
    if answer["tokens"] != passage:
        sys.exit("the reply did not copy the passage")
    return float(answer["timings"]["predicted_per_second"])


def chat_rate(server: ServerProcess, test: str, tokens: int) -> tuple[float, int, int]:
    """Tokens a second over all the tasks, and the drafts that were right and that were run."""
    if test == "edit":
        ask = "{} Reply with the whole changed code.\n\n```\n{}\n```"
        tasks = [ask.format(task, (ROOT / path).read_text()[:1500]) for path, task in EDITS]
        sampling = {"temperature": 0.0}
    else:
        tasks = [f"Write {topic}." for topic in TOPICS]
        sampling = {"temperature": 0.8, "seed": 1}
    limits = {"max_tokens": tokens, "cache_prompt": False, **sampling}
    timings = [
        server.call(CHAT, {"messages": [{"role": "user", "content": task}], **limits})["timings"]
        for task in tasks
    ]
    count, ms, right, run = (
        sum(each.get(key, 0) for each in timings)
        for key in ("predicted_n", "predicted_ms", "draft_n_accepted", "draft_n")
    )
    return 1000 * count / ms, right, run


def measure(options: argparse.Namespace) -> Results:
    shared = ["-m", options.model, "-t", options.threads, "-c", options.context]
    ours = [options.build / "stoker", "serve", *shared, "--device", "cpu"]
    own = shlex.split(options.stoker_setting)
    commands: dict[str, Command] = {"stoker": [*ours, *own]}
    if options.peer:
        quiet = ["--host", "127.0.0.1", "--offline", "-ngl", 0]
        commands["peer"] = [options.peer, *shared, *quiet, *shlex.split(options.peer_setting)]
    drafting = commands | {
        "stoker": [
            *ours,
            *own,
            "--no-disk-cache",
            *(["-md", options.draft] if options.draft else []),
        ],
        "plain": [*ours, *own, "--no-disk-cache", "--no-draft"],
    }
    results: Results = defaultdict(lambda: defaultdict(list))
    requests = []
    if "replay" in options.tests:
        with fresh_server(drafting["plain"]) as server:
            requests = script_requests(server, options.opening)
    rates = [test for test in options.tests if test != "replay"]
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for name, command in commands.items() if requests else ():
            for part, seconds in replay(command, requests).items():
                results[f"replay: {part}"][name].append(seconds)
        for name, command in drafting.items() if rates else ():
            with fresh_server(command) as server:
                for test in rates:
                    if test == "copy":
                        results[test][name].append(copy_rate(server, options.depth))
                        continue
                    rate, right, run = chat_rate(server, test, options.generate)
                    results[test][name].append(rate)
                    if name == "stoker":
                        results[test]["right"].append(right)
                        results[test]["run"].append(run)
    return results


def print_report(results: Results) -> None:
    rows = [["Test", "stoker", "Without drafts", "Peer", "stoker against", "Drafts right"]]
    for test, samples in results.items():
        is_time = test.startswith("replay")
        against = []
        for name, title in (("plain", "no drafts"), ("peer", "the peer")):
            if name in samples:
                ratio = median(a / b for a, b in zip(samples["stoker"], samples[name], strict=True))
                against.append(f"{title}: {1 / ratio if is_time else ratio:.2f}x")
        figures = [spread(samples[n]) if n in samples else "" for n in ("stoker", "plain", "peer")]
        drafts = f"{sum(samples['right'])} of {sum(samples['run'])}" if "run" in samples else ""
        rows.append(
            [f"{test}, {'s' if is_time else 'tokens/s'}", *figures, "; ".join(against), drafts]
        )
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--peer", type=Path, help="a llama-server; without it, only stoker runs")
    add("--peer-setting", default="", metavar="FLAGS", help="further flags for the peer")
    add("--stoker-setting", default="", metavar="FLAGS", help="further flags for stoker")
    add("--draft", type=Path, help="a draft model for stoker")
    add("--build", type=Path, default=ROOT / "build", help="the Meson build to time")
    add(
        "--tests",
        nargs="+",
        choices=TESTS,
        default=TESTS[:2],
        help="edit and prose need real weights",
    )
    add("--opening", type=int, default=7000, help="tokens of instructions and tools in the replay")
    add("-d", "--depth", type=int, default=512, help="tokens in the prompt that is copied from")
    add("-n", "--generate", type=int, default=256, help="most tokens in an edit or in prose")
    add("-c", "--context", type=int, default=16384)
    add("-t", "--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--json", action="store_true")
    options = parser.parse_args()
    try:
        results = measure(options)
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps({"version": 1, "model": str(options.model), **results}, indent=2))
    else:
        print_report(results)


if __name__ == "__main__":
    main()
