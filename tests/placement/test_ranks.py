"""One model on real Open MPI ranks, which talk over loopback."""

import http.client
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint
from placement_speed import MPIRUN
from server_process import TIMEOUT, ServerProcess, events

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")

PROMPT = [33 + position * 7 % 94 for position in range(300)]
ON_CPU = ["--device", "cpu", "-t", "1", "-ctk", "i16"]


@pytest.fixture(autouse=True)
def forgive_open_mpi(monkeypatch):
    """It never frees much of what it allocates."""
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")


@contextmanager
def serving(command, log):
    server = ServerProcess(command, log)
    try:
        yield server
    finally:
        server.process.terminate()
        server.process.wait(TIMEOUT)


def rank_process(server, rank):
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    for child in " ".join((task / "children").read_text() for task in tasks).split():
        if f"OMPI_COMM_WORLD_RANK={rank}\0".encode() in Path(f"/proc/{child}/environ").read_bytes():
            return int(child)
    raise AssertionError(f"there is no rank {rank}")


def complete(server, prompt):
    answer = server.call("/completion", {"prompt": prompt, "n_predict": 8, "n_probs": 3, "seed": 1})
    return answer["completion_probabilities"], answer["timings"]["cache_n"]


@pytest.mark.parametrize(
    "name",
    [
        "qwen35moe",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("llama", "gpt-oss", "gemma4-e2b")),
    ],
)
def test_ranks_answer_like_one_process(stoker, tmp_path, name):
    command = [stoker, "serve", "-m", write_checkpoint(TINY_MODELS[name], tmp_path / name), *ON_CPU]
    prompts = [PROMPT, PROMPT + PROMPT[:40], PROMPT[:200] + PROMPT[:9], PROMPT]

    def answers(launcher, title):
        # Twice, so that the second finds what the first has left on disk.
        for turn in range(2):
            own = ["env", f"XDG_CACHE_HOME={tmp_path / title}", *launcher, *command]
            with serving(own, tmp_path / f"{title}.log") as server:
                yield from (complete(server, prompt) for prompt in prompts[: 1 if turn else None])
                if launcher:
                    os.kill(rank_process(server, 0), signal.SIGTERM)
                    assert server.process.wait(TIMEOUT) == 0, server.log

    found = list(answers([*MPIRUN, "-n", "3"], "ranks"))
    assert found == list(answers([], "alone"))
    assert found[1][1] >= len(PROMPT) - 1
    assert found[-1][1] >= 256
    log = (tmp_path / "ranks.log").read_text()
    assert len(re.findall(r"^  cpu(@\d)?: .*; weights", log, re.MULTILINE)) == 3, log


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (signal.SIGKILL, "rank 1 .* signal 9"),
        pytest.param(signal.SIGSTOP, "rank 1 has not answered", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_ends_the_job(stoker, tmp_path, loss, words):
    model = write_checkpoint(TINY_MODELS["llama-biased"], tmp_path / "model")
    command = [stoker, "serve", "-m", model, *ON_CPU]
    body = {"prompt": "Hi", "ignore_eos": True, "seed": 1, "return_tokens": True}
    with serving([*MPIRUN, "-n", "2", *command], tmp_path / "ranks.log") as server:
        victim, tokens = rank_process(server, 1), []
        with (
            server.open("/completion", body | {"stream": True, "n_predict": 4000}) as response,
            suppress(OSError, http.client.HTTPException),
        ):
            for event in events(response):
                if not tokens:
                    os.kill(victim, loss)
                tokens += event.get("tokens", [])
        assert server.process.wait(TIMEOUT) != 0
        assert re.search(words, server.log), server.log
    assert 0 < len(tokens) < 4000
    with serving(command, tmp_path / "alone.log") as server:
        assert server.call("/completion", body | {"n_predict": len(tokens)})["tokens"] == tokens


@pytest.mark.parametrize(
    ("other", "flags", "words"),
    [
        ("mistral", [], "rank 1: its model is not the one that rank 0 has"),
        (None, [], "rank 1: .*missing"),
        ("llama-biased", ["--memory", "1M"], "too little memory on cpu@1: the model needs"),
        ("llama-biased", ["--device", "cpu,cpu"], "rank 1: .* on one device"),
    ],
)
def test_a_rank_that_cannot_serve_ends_the_job(stoker, tmp_path, other, flags, words):
    def command(name):
        path = (
            write_checkpoint(TINY_MODELS[name], tmp_path / name) if name else tmp_path / "missing"
        )
        return ["-n", "1", stoker, "run", "-m", path, "-p", "Hi", "-n", "1", *ON_CPU]

    job = [*MPIRUN, *command("llama-biased"), ":", *command(other), *flags]
    done = subprocess.run(job, input="", capture_output=True, errors="replace", timeout=TIMEOUT)
    assert done.returncode != 0 and re.search(words, done.stderr), done.stderr
