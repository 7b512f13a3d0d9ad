"""Downloads, from a mock hub and a mock content server on loopback."""

import hashlib
import json
import os
import random
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from scripted_model import write_scripted_model

REPOSITORY = "owner/model"
WEIGHTS = random.Random(0).randbytes(300_000)
PAGE_SIZE = 3
PATIENCE = 300


def is_large(name):
    return name.endswith((".gguf", ".safetensors", ".bin"))


def describe(name, data):
    git_name = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": git_name}
    return entry | ({"lfs": {"oid": hashlib.sha256(data).hexdigest()}} if is_large(name) else {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code, body=b"", **headers):
        self.send_response(code)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        hub.tokens[self.server].add(self.headers["Authorization"])
        name = unquote(url.path).partition(f"/resolve/{hub.revision}/")[2]
        if hub.status or f"/{REPOSITORY}/" not in url.path:
            self.reply(hub.status or 404)
        elif url.path.endswith("/revision/main"):
            self.reply(200, json.dumps({"sha": hub.revision}).encode())
        elif url.path.endswith(f"/tree/{hub.revision}"):
            self.send_page(hub, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif is_large(name) and self.server is hub.api:
            self.reply(302, Location=hub.address(hub.content) + self.path)
        else:
            self.send_file(hub, name)

    def send_page(self, hub, first):
        entries = [describe(*file) | hub.overrides for file in hub.files.items()]
        # Mirrors pass on links to another host.
        link = f'<{hub.address(hub.content)}/x?cursor={first + PAGE_SIZE}>; rel="next"'
        more = {"Link": link} if first + PAGE_SIZE < len(entries) else {}
        self.reply(200, json.dumps(entries[first : first + PAGE_SIZE]).encode(), **more)

    def send_file(self, hub, name):
        asked = int((self.headers["Range"] or "bytes=0-")[6:-1])
        hub.downloads.append((name, asked))
        data, start = hub.tamper(hub.files[name]), asked * hub.has_ranges
        end = hub.cuts.pop(0) if hub.cuts else len(data)
        span = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self.reply(206 if start else 200, data[start:end], Content_Length=len(data) - start, **span)
        if end < len(data):
            hub.unstalled.wait(PATIENCE)


class Hub:
    def __init__(self, stoker, home):
        self.stoker, self.home = stoker, home
        self.folder = home / "hub" / "models--owner--model"
        self.files = {"model-Q4_K_M.gguf": WEIGHTS}
        self.revision = "a" * 40
        self.status = None  # of every reply
        self.overrides = {}  # of every entry of the listing
        self.tamper = lambda data: data
        self.has_ranges = True
        self.cuts = []  # where the next replies break off
        self.unstalled = threading.Event()
        self.unstalled.set()
        self.downloads = []
        self.api, self.content = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.tokens = {self.api: set(), self.content: set()}
        for server in self.tokens:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def address(self, server):
        return f"http://127.0.0.1:{server.server_port}"

    def start(self, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
        environment |= {"HF_HOME": str(self.home), "HF_ENDPOINT": self.address(self.api) + "/"}
        return subprocess.Popen(
            [self.stoker, *(arguments or ["pull", REPOSITORY])],
            env=environment | {"no_proxy": "127.0.0.1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        output, log = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, log
        return output.strip(), log

    def pull(self, quant="", **variables):
        return Path(self.run("pull", REPOSITORY + quant, **variables)[0])

    def fail(self, quant="", **variables):
        log = self.run("pull", REPOSITORY + quant, status=1, **variables)[1]
        assert not (self.folder / "snapshots").exists()
        return log

    def blobs(self):
        return {path.suffix: path.stat().st_size for path in self.folder.glob("blobs/*")}


@pytest.fixture
def hub(stoker, tmp_path):
    hub = Hub(stoker, tmp_path / "home")
    yield hub
    hub.unstalled.set()
    for server in hub.tokens:
        server.shutdown()
        server.server_close()


def test_layout_is_the_hugging_face_cache(hub):
    path = hub.pull()
    assert path == hub.folder / "snapshots" / hub.revision / "model-Q4_K_M.gguf"
    assert os.readlink(path) == f"../../blobs/{hashlib.sha256(WEIGHTS).hexdigest()}"
    assert path.read_bytes() == WEIGHTS
    assert (hub.folder / "refs/main").read_text() == hub.revision
    assert hub.home / "other" in hub.pull(HF_HUB_CACHE=str(hub.home / "other")).parents


def test_a_cached_model_needs_no_network(hub, tmp_path):
    model = write_scripted_model(tmp_path / "model.gguf", "Hello.")
    hub.files = {"model.gguf": model.read_bytes()}
    command = ["tokenize", "-hf", REPOSITORY, "-p", "A", "--ids"]
    assert hub.run(*command)[0] == "[65]"
    hub.tokens[hub.api].clear()
    assert hub.run(*command)[0] == "[65]"
    assert not hub.tokens[hub.api]


def test_another_programs_download_serves_when_the_hub_does_not(hub):
    assert "HF_HUB_OFFLINE" in hub.fail(HF_HUB_OFFLINE="1")
    path = hub.folder / "snapshots" / ("b" * 40) / "Q8_0" / "m-00001-of-00002.gguf"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"1")
    hub.status = 503
    assert "503" in hub.run(status=1)[1]
    path.with_name("m-00002-of-00002.gguf").write_bytes(b"2")
    output, log = hub.run()
    assert output == str(path) and "using the cached copy" in log
    assert hub.pull(":q8_0", HF_HUB_OFFLINE="1") == path


def test_a_new_revision_fetches_only_what_changed(hub):
    hub.files = {"model.safetensors": WEIGHTS, "config.json": b"{}", "tokenizer.json": b""}
    old = hub.pull()
    hub.revision, hub.files["config.json"], hub.downloads = "0" * 40, b"{ }", []
    new = hub.pull()
    assert hub.downloads == [("config.json", 0)]
    assert [(folder / "config.json").read_text() for folder in (old, new)] == ["{}", "{ }"]
    assert hub.pull(HF_HUB_OFFLINE="1") == new


SHARDS = ["BF16/m 1#-00001-of-00002.gguf", "BF16/m 1#-00002-of-00002.gguf"]
GGUFS = ["mmproj-F16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-v2-F16.gguf", *SHARDS]
TEXTS = ["config.json", "tokenizer.json", "chat_template.jinja"]
SAFETENSORS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", *TEXTS]
EXPORT = ["openvino_model.xml", "openvino_model.bin", *TEXTS]


@pytest.mark.parametrize(
    ("names", "quant", "expected"),
    [
        (GGUFS + SAFETENSORS, "", ["m-Q4_K_M.gguf"]),
        (GGUFS, ":ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        (GGUFS, ":F16", ["m-v2-F16.gguf"]),
        (GGUFS, ":BF16", SHARDS),
        ([*SAFETENSORS, "consolidated.safetensors", "onnx/config.json", "x.py"], "", SAFETENSORS),
        ([*EXPORT, "openvino_tokenizer.bin"], "", EXPORT),
    ],
)
def test_only_the_models_files_are_fetched(hub, names, quant, expected):
    hub.files = {name: name.encode() for name in names}
    snapshot = hub.folder / "snapshots" / hub.revision
    assert hub.pull(quant) == (snapshot / expected[0] if ".gguf" in expected[0] else snapshot)
    assert sorted(name for name, _ in hub.downloads) == sorted(expected)
    assert [(snapshot / name).read_text() for name in expected] == expected


@pytest.mark.parametrize(
    ("names", "quant", "words"),
    [
        (GGUFS, ":Q4_K", "no GGUF file is named Q4_K; there are: Q4_K_M"),
        (SAFETENSORS, ":Q8_0", 'leave out ":Q8_0"'),
        (SHARDS[:1], "", "00002-of-00002.gguf is missing"),
        (SAFETENSORS[1:], "", "1 of 2 safetensors shards"),
        (SAFETENSORS[:3], "", "tokenizer.json is missing"),
        (["pytorch_model.bin"], "", "no GGUF file, safetensors model or OpenVINO export"),
        (["../../../x.gguf", "/x.gguf", "a/../../x.gguf", "..\\x.gguf", "x\n.gguf"], "", "no GGUF"),
        (GGUFS, "/../x", "expected OWNER/NAME"),
        (GGUFS, "x", "not found, or private or gated (HTTP 404)"),
    ],
)
def test_what_cannot_work_fails_before_any_download(hub, names, quant, words):
    hub.files = dict.fromkeys(names, b"x")
    assert words in hub.fail(quant)
    assert not hub.downloads and not hub.home.exists()


def test_revisions_and_checksums_cannot_name_other_files(hub):
    hub.overrides = {"lfs": {"oid": "../" * 21 + "x"}}
    assert "withholds its checksum" in hub.fail()
    hub.revision = "../" * 13 + "x"
    assert "names no revision" in hub.fail()
    assert not hub.home.exists()


def test_the_token_goes_to_the_hub_alone(hub):
    hub.files |= {f"{index}.md": b"" for index in range(PAGE_SIZE)}
    hub.home.mkdir()
    (hub.home / "token").write_bytes(b"\xef\xbb\xbfsaved\r\n")
    hub.pull()
    hub.pull(HF_TOKEN="given")
    assert hub.tokens == {hub.api: {"Bearer saved", "Bearer given"}, hub.content: {None}}
    hub.pull(HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert None in hub.tokens[hub.api]


def test_a_broken_connection_is_resumed(hub):
    hub.cuts = [1000, 5000, 5000]
    assert "stopped at 5000 of 300000 bytes" in hub.fail()
    assert hub.blobs() == {".incomplete": 5000}
    assert hub.pull().read_bytes() == WEIGHTS
    assert [start for _, start in hub.downloads] == [0, 1000, 5000, 5000]
    assert hub.blobs() == {"": len(WEIGHTS)}


@pytest.mark.parametrize("fault", ["no ranges", "damaged part"])
def test_a_resume_that_cannot_work_starts_over(hub, fault):
    hub.cuts = [5000, 5000]
    hub.fail()
    if fault == "no ranges":
        hub.has_ranges = False
    else:
        next(hub.folder.glob("blobs/*")).write_bytes(bytes(5000))
    assert hub.pull().read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("tamper", "words"),
    [(lambda data: data[::-1], "wrong checksum"), (lambda data: data * 2, "more than the listed")],
)
def test_wrong_contents_are_discarded(hub, tamper, words):
    hub.tamper = tamper
    assert words in hub.fail()
    assert not hub.blobs()


@pytest.mark.parametrize("killed", [False, True])
def test_two_processes_share_one_download(hub, killed):
    hub.cuts = [5000]
    hub.unstalled.clear()
    first = hub.start()
    deadline = time.monotonic() + PATIENCE
    while hub.blobs() != {".incomplete": 5000}:
        assert first.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    second = hub.start()
    assert any("waiting for another download" in line for line in second.stderr)
    assert not (hub.folder / "snapshots").exists()
    if killed:
        first.kill()
    hub.unstalled.set()
    assert Path(second.communicate(timeout=PATIENCE)[0].strip()).read_bytes() == WEIGHTS
    first.communicate(timeout=PATIENCE)
    assert (first.returncode == 0) != killed
    assert [start for _, start in hub.downloads] == [0, 5000]
