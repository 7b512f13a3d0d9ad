"""Three replicas behind real routers, with the configurations that are shipped. All on loopback."""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scripted_model import write_scripted_model
from server_process import TIMEOUT, ServerProcess, wait_for

ROUTERS = Path(__file__).parents[2] / "packaging" / "routers"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
CONVERSATIONS = 12
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def haproxy_command(replicas, port, folder):
    text = (ROUTERS / "haproxy.cfg").read_text()
    for usual, own in zip(range(9930, 9934), [port, *(r.port for r in replicas)], strict=True):
        text = text.replace(f":{usual}\n", f":{own}\n")
    (folder / "haproxy.cfg").write_text(text)
    return ["haproxy", "-db", "-f", folder / "haproxy.cfg"]


def smg_command(replicas, port, _):
    urls = [replica.url for replica in replicas]
    return [ROUTERS / "smg.sh", *urls, f"--port={port}", f"--prometheus-port={free_port()}"]


def gauges(replica):
    families = text_string_to_metric_families(replica.request("/metrics").text)
    return {sample.name: sample for family in families for sample in family.samples}


def ask(port, messages, **more):
    body = json.dumps({"model": "scripted", "messages": messages, **more}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    return DIRECT.open(request, timeout=TIMEOUT)


def words(seed, count):
    return " ".join(random.Random(seed).choices(["coal", "ash", "steam", "grate", "flue"], k=count))


def take_turn(port, messages):
    """Returns the prompt's tokens, and how many of them were cached."""
    with ask(port, messages) as response:
        answer = json.load(response)
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    messages.append({"role": "user", "content": words(len(messages), 4)})
    return answer["usage"]["prompt_tokens"], answer["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.fixture
def replicas(stoker, tmp_path):
    model = write_scripted_model(tmp_path / "scripted.gguf", "Stoked.", context=1 << 16)
    command = [stoker, "serve", "-m", model, "--device", "cpu", "-t", "1"]
    with ExitStack() as running:
        started = []
        for number in range(3):
            # They stand for three machines, so they share no cache on disk.
            own = ["env", f"XDG_CACHE_HOME={tmp_path / str(number)}", *command]
            started.append(ServerProcess(own, tmp_path / f"{number}.log"))
            running.callback(started[-1].process.wait)
            running.callback(started[-1].process.kill)
        yield started


@contextmanager
def routing(name, replicas, folder):
    if not shutil.which(name, path=PATH):
        pytest.skip(f"{name} is not installed")
    port = free_port()
    command = {"haproxy": haproxy_command, "smg": smg_command}[name](replicas, port, folder)
    with (folder / "router.log").open("wb") as log:
        env = os.environ | {"PATH": PATH, "HF_HUB_OFFLINE": "1", "NO_PROXY": "*"}
        router = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def all_answer():
        assert router.poll() is None, (folder / "router.log").read_text()
        try:
            ask(port, [{"role": "user", "content": words(random.random(), 9)}]).close()
        except OSError:
            return False
        return all(gauges(r)["llamacpp:tokens_predicted_total"].value for r in replicas)

    try:
        wait_for(all_answer)
        yield port
    finally:
        router.kill()
        router.wait()


@pytest.mark.parametrize("name", ["haproxy", pytest.param("smg", marks=pytest.mark.slow)])
def test_conversations_stay_cached_and_outlive_a_replica(replicas, tmp_path, name):
    system = {"role": "system", "content": words("system", 20)}
    talks = [[system, {"role": "user", "content": words(n, 200)}] for n in range(CONVERSATIONS)]
    with routing(name, replicas, tmp_path) as port, ThreadPoolExecutor(4) as pool:

        def take_turns():
            return list(pool.map(lambda talk: take_turn(port, talk), talks))

        take_turns()
        read = [gauges(r)["llamacpp:prompt_tokens_total"].value for r in replicas]
        assert min(read) > len(talks[0][1]["content"])
        prompts, cached = map(sum, zip(*take_turns(), *take_turns(), *take_turns(), strict=True))
        print(f"{name}: {cached} of {prompts} prompt tokens were cached")
        assert cached >= 0.9 * prompts

        with ask(port, talks[0], stream=True, ignore_eos=True, max_tokens=60000) as in_flight:
            in_flight.readline()
            busy = wait_for(
                lambda: [r for r in replicas if gauges(r)["vllm:num_requests_running"].value]
            )
            busy[0].process.kill()
            busy[0].process.wait()
            try:
                rest = in_flight.read()
            except (OSError, http.client.HTTPException):
                rest = b""
        assert b'"finish_reason":"length"' not in rest
        # Every request is answered, and only that replica's conversations are read again.
        cold = [cached < 0.9 * prompt for prompt, cached in take_turns()]
        assert 1 <= sum(cold) <= read[replicas.index(busy[0])] / len(talks[0][1]["content"])


def test_what_routers_ask_of_a_replica(replicas, stoker):
    replica = replicas[0]
    version = subprocess.run([stoker, "--version"], capture_output=True, text=True).stdout
    assert version.split() == ["stoker", replica.call("/version")["version"]]
    names = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
    assert [gauges(replica)[name].value for name in names] == [0, 0, 0]
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 60000}
    with replica.open("/v1/completions", body) as response:
        response.readline()
        wait_for(lambda: gauges(replica)[names[0]].value == 1)
        usage = wait_for(lambda: (sample := gauges(replica)[names[2]]).value and sample)
        assert usage.value < 1 and usage.labels == {"model_name": "scripted"}
