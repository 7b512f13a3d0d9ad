"""A server over time: several models, sleep, long prompts, disconnects, a full queue, stopping."""

import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from scripted_model import write_scripted_model
from server.support import CHAT, GREETING, chat, metrics, user
from server_process import ServerProcess, events, wait_for

LONG = "x" * 60000  # far more than any test waits for
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    path = tmp_path_factory.mktemp("slow") / "slow.gguf"
    return write_scripted_model(path, GREETING, context=65536, idle_layers=8)


@pytest.fixture(scope="module")
def slow_server(launch, slow):
    with launch("-m", slow, "-b", "64", "--sse-ping-interval", "0.01") as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    write_scripted_model(tmp_path / "one.gguf", "First.", context=512)
    (tmp_path / "two").mkdir()
    write_scripted_model(tmp_path / "two" / "weights.gguf", "Second.", context=1024)
    (tmp_path / "two" / "mmproj-F16.gguf").touch()
    (tmp_path / "notes.txt").touch()
    return tmp_path


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.call("/models")["data"]}


def gauge(server, name):
    return metrics(server)[f"llamacpp:{name}", "slow"]


def test_models_load_by_name_and_make_room(serve, folder):
    server = serve("--models-dir", folder)
    assert states(server) == {"one": "unloaded", "two": "unloaded"}
    assert [model["meta"]["n_ctx"] for model in server.call("/models")["data"]] == [512, 1024]
    assert server.call("/props")["models_autoload"]
    assert server.call("/props?model=two&autoload=false")["chat_template"]
    assert server.call("/tokenize", {"model": "two", "content": "a"})["tokens"] == [97]
    assert set(states(server).values()) == {"unloaded"}
    assert server.request(CHAT, {"messages": user("Hi")}).status == 400

    assert chat(server, "Hi", model="one")["content"] == "First."
    assert chat(server, "Hi", model="two")["content"] == "Second."
    assert states(server) == {"one": "unloaded", "two": "loaded"}
    assert chat(server, "Hi")["content"] == "Second."
    for name in ("three", "./one", "two/weights.gguf", str(folder / "one.gguf")):
        assert server.request(CHAT, {"model": name, "messages": user("Hi")}).status == 404
    shutil.copy(folder / "one.gguf", folder / "three.gguf")
    assert chat(server, "Hi", model="three:latest")["content"] == "First."
    assert server.request("/api/show", {"model": "three" + ":latest" * 500_000}).status == 404


def test_a_replaced_file_is_described_anew(serve, folder):
    server = serve("--models-dir", folder)
    assert server.call("/models")["data"][0]["meta"]["n_ctx"] == 512
    (folder / "two" / "weights.gguf").replace(folder / "one.gguf")
    os.utime(folder / "one.gguf", (1, 1))
    assert [model["meta"]["n_ctx"] for model in server.call("/models")["data"]] == [1024]


def test_requests_share_the_tokenizer_of_a_model_that_is_not_loaded(serve, folder):
    server = serve("--models-dir", folder)
    body = {"model": "one", "content": "a"}
    # This answer is too long for the socket's buffers, so its request lasts until it is read.
    with server.open("/tokenize", body | {"content": "a " * 300_000, "with_pieces": True}) as held:
        (folder / "one.gguf").unlink()
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: server.call("/tokenize", body), range(8))
            assert list(answers) == [{"tokens": [97]}] * 8
        assert held.read().endswith(b"]}")
    wait_for(lambda: server.request("/tokenize", body).status != 200)


def test_requests_for_models_that_do_not_fit_together_take_turns(serve, folder):
    server = serve("--models-dir", folder)
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda name: chat(server, "Hi", model=name), ["one", "two"] * 6)
        assert [reply["content"] for reply in replies] == ["First.", "Second."] * 6


def test_load_unload_and_a_broken_file(serve, folder):
    (folder / "page.gguf").write_text("<!DOCTYPE html><html>Not found</html>")
    server = serve("--models-dir", folder, "--models-max", "2")
    server.call("/models/load", {"model": "one"})
    assert server.call("/api/generate", {"model": "two"})["done_reason"] == "load"
    assert states(server) == {"one": "loaded", "page": "unloaded", "two": "loaded"}
    server.call("/models/unload", {"model": "one"})
    server.call("/api/chat", {"model": "two", "keep_alive": 0})
    wait_for(lambda: set(states(server).values()) == {"unloaded"})

    answer = server.request(CHAT, {"model": "page", "messages": user("Hi")})
    assert answer.status == 400 and "HTML" in answer.text
    failed = [model["id"] for model in server.call("/models")["data"] if model["status"]["failed"]]
    assert failed == ["page"]
    assert chat(server, "Hi", model="one")["content"] == "First."


def test_an_idle_model_sleeps_and_only_a_reply_wakes_it(serve, scripted):
    server = serve("-m", scripted, "--sleep-idle-seconds", "0.05")
    wait_for(lambda: server.call("/props")["is_sleeping"])
    assert server.call("/props")["default_generation_settings"]["n_ctx"] == 4096
    assert server.request("/health").status == server.request("/metrics").status == 200
    assert states(server) == {"scripted": "sleeping"}
    assert chat(server, "Hi")["content"] == GREETING


def test_no_thread_wakes_while_it_is_idle(server):
    def context_switches():
        tasks = Path(f"/proc/{server.process.pid}/task").glob("*/status")
        return [line for t in tasks for line in t.read_text().splitlines() if "ctxt_sw" in line]

    def sleeps_through():
        before = context_switches(), server.cpu_seconds()
        time.sleep(1)
        return (context_switches(), server.cpu_seconds()) == before

    chat(server, "Hi")
    time.sleep(0.2)
    assert any(sleeps_through() for _ in range(5))


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, b": read "),
        ("/v1/responses", b"event: response.in_progress"),
        ("/v1/messages", b"event: ping"),
        ("/api/chat", b'{"model":"slow"'),
    ],
)
def test_a_long_prompt_keeps_the_stream_alive(slow_server, path, sign):
    body = {"messages": user(path + LONG), "input": path + LONG, "stream": True}
    with slow_server.open(path, body) as response:
        signs = (line for line in response if line.startswith(sign))
        assert len([next(signs) for _ in range(3)]) == 3


def test_a_disconnect_stops_the_prompt_and_the_retry_resumes_it(slow_server):
    body = {"prompt": f"retry {LONG}", "stream": True, "return_progress": True}

    def read_until(count):
        with slow_server.open("/completion", body) as response:
            reports = (event["prompt_progress"] for event in events(response))
            return next(report for report in reports if report["processed"] >= count)

    first = read_until(1000)
    assert (first["total"], first["cache"]) == (len(body["prompt"]), 0)
    wait_for(lambda: gauge(slow_server, "requests_processing") == 0)
    assert first["processed"] - 64 <= read_until(1)["cache"] < first["total"] / 2


def test_a_disconnect_stops_a_reply_that_is_not_streamed(slow_server):
    wait_for(lambda: gauge(slow_server, "requests_processing") == 0)
    before = metrics(slow_server)["stoker:replies_total", "cancelled"]
    body = json.dumps({"prompt": f"whole {LONG}"})
    with socket.create_connection(("127.0.0.1", slow_server.port)) as client:
        head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: gauge(slow_server, "requests_processing") == 1)
    wait_for(lambda: gauge(slow_server, "requests_processing") == 0)
    assert metrics(slow_server)["stoker:replies_total", "cancelled"] == before + 1


def test_a_short_request_is_answered_during_a_long_prompt(slow_server):
    with slow_server.open("/completion", {"prompt": f"side {LONG}", "stream": True}):
        assert chat(slow_server, "Hi")["content"] == GREETING
        assert gauge(slow_server, "requests_processing") >= 1


def test_a_full_queue_is_refused_at_once(serve, slow):
    server = serve("-m", slow, "-np", "1", "-b", "64")
    with ExitStack() as streams:
        streams.enter_context(server.open("/completion", ENDLESS))
        wait_for(lambda: gauge(server, "requests_processing") == 1)
        for _ in range(4):
            streams.enter_context(server.open("/completion", ENDLESS | {"prompt": ["Hi"] * 64}))
        assert gauge(server, "requests_deferred") == 256
        answer = server.request("/v1/messages", {"messages": user("Hi"), "stream": True})
        assert (answer.status, answer.json["error"]["type"]) == (503, "overloaded_error")
        assert answer.headers["Retry-After"] == "1"
    wait_for(lambda: gauge(server, "requests_deferred") == 0)
    assert chat(server, "Hi")["content"] == GREETING


@pytest.mark.parametrize(
    ("path", "last_line"),
    [
        (CHAT, 'data: {"error":{"message":'),
        ("/v1/responses", 'data: {"type":"response.failed"'),
        ("/v1/messages", 'data: {"type":"error"'),
        ("/api/chat", '{"error":'),
    ],
)
def test_a_lost_device_ends_the_reply_and_the_next_one_works(
    build, slow, tmp_path, path, last_line
):
    lost = tmp_path / "lost"
    program = ["env", f"SIGN_OF_LOSS={lost}", build / "tests" / "server" / "faulty_stoker"]
    command = [*program, "serve", "-m", slow, "-t", "1", "-b", "64", "--device", "cpu"]
    with ServerProcess(command, tmp_path / "log") as server:
        with server.open(path, {"messages": user(LONG), "input": LONG, "stream": True}) as response:
            wait_for(lambda: gauge(server, "requests_processing") == 1)
            lost.touch()
            last = response.read().decode().strip().splitlines()[-1]
        assert last.startswith(last_line) and "the device was lost" in last
        assert server.request("/health").status == 503
        assert server.request(CHAT, {"messages": user("1+1?")}).status == 500
        lost.unlink()
        assert chat(server, "1+1?")["content"] == GREETING
        assert server.request("/health").status == 200


def test_sigterm_lets_a_running_reply_finish(serve, slow):
    server = serve("-m", slow, "-np", "1", "-b", "64")
    blocker = server.open("/completion", ENDLESS)
    wait_for(lambda: gauge(server, "requests_processing") == 1)
    with server.open("/completion", {"prompt": "Hi", "stream": True}) as queued:
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("stopping once")
        assert server.request("/health").status == 503
        assert server.request(CHAT, {"messages": user("Hi")}).status == 503
        blocker.close()
        assert "".join(event["content"] for event in events(queued)) == GREETING
    assert server.process.wait(300) == 0


@pytest.mark.slow
def test_what_outlasts_the_drain_ends_with_an_error(serve, folder):
    write_scripted_model(folder / "long.gguf", GREETING, context=65536)
    server = serve("--models-dir", folder)
    # Nobody reads this reply, so it stalls, and its model cannot make room for the next.
    unread = ENDLESS | {"model": "long", "n_probs": 300}
    with server.open("/completion", unread), ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.request, "/completion", {"model": "one", "prompt": "Hi"})
        wait_for(lambda: states(server)["one"] == "loading")
        server.process.send_signal(signal.SIGTERM)
        assert waiting.result().status == 503 and "shutting down" in waiting.result().text
        assert server.process.wait(300) == 0
