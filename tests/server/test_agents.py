"""Real coding agents, configured by `stoker agent`, read a file, edit it and answer."""

import json
import os
import shutil
import socket
import subprocess
import tomllib

import pytest
from scripted_model import write_scripted_model
from server.support import tool_call

KEY = "!a$key"  # what a configuration might take for a command and a variable
ANSWER = "The note now names another animal."
AGENTS = {
    "pi": {
        "files": {".pi/agent/models.json": [], ".pi/agent/settings.json": ["--settings"]},
        "command": ["pi", "--print"],
        "read": tool_call("read", path="note.txt"),
        "edit": tool_call(
            "edit", path="note.txt", edits=[{"oldText": "Zebra", "newText": "Quokka"}]
        ),
    },
    "opencode": {
        "files": {".config/opencode/opencode.json": []},
        "command": ["opencode", "run"],
        "read": tool_call("read", filePath="note.txt"),
        "edit": tool_call("edit", filePath="note.txt", oldString="Zebra", newString="Quokka"),
    },
    "codex": {
        "files": {".codex/config.toml": []},
        "command": ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        + ["--disable", "plugins", "--disable", "apps"],
        "read": tool_call("exec_command", cmd="cat note.txt"),
        "edit": tool_call("exec_command", cmd="sed -i s/Zebra/Quokka/ note.txt"),
    },
}
OFFLINE = {
    "PI_OFFLINE": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "npm_config_offline": "true",
}


def configuration(stoker, *arguments):
    command = [stoker, "agent", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_configurations_hold_the_servers_address_model_and_context(stoker, serve, scripted):
    server = serve("-m", scripted, "-c", "2048", "-a", 'my "model"', "--api-key", "k")
    pi, opencode, codex = (
        configuration(stoker, agent, "--port", server.port, "--api-key", "k").stdout
        for agent in AGENTS
    )
    provider = json.loads(pi)["providers"]["stoker"]
    assert (provider["baseUrl"], provider["apiKey"]) == (f"{server.url}/v1", "k")
    assert provider["models"] == [
        {"id": 'my "model"', "reasoning": True, "contextWindow": 2048, "maxTokens": 512}
    ]
    models = json.loads(opencode)["provider"]["stoker"]["models"]
    assert models['my "model"']["limit"] == {"context": 2048, "output": 512}
    settings = tomllib.loads(codex)
    assert (settings["model"], settings["model_context_window"]) == ('my "model"', 2048)
    refused = configuration(stoker, "pi", "--port", server.port)
    assert (refused.returncode, refused.stdout) == (1, "") and "API key" in refused.stderr


def test_a_configuration_without_a_server(stoker, scripted, closed_port):
    missing = configuration(stoker, "codex", "--port", closed_port)
    assert (missing.returncode, missing.stdout) == (1, "") and "stoker serve" in missing.stderr
    for flags, context in ((["-c", 9000], 9000), (["-m", scripted, "--device", "cpu"], 4096)):
        settings = tomllib.loads(configuration(stoker, "codex", *flags).stdout)
        assert settings["model_context_window"] == context
    compaction = json.loads(configuration(stoker, "pi", "--settings", "-c", 8192).stdout)[
        "compaction"
    ]
    assert compaction == {"reserveTokens": 5120, "keepRecentTokens": 1024}
    assert configuration(stoker, "emacs").returncode == 2


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_reads_edits_and_answers(stoker, serve, tmp_path, closed_port, name):
    agent = AGENTS[name]
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    if name == "pi" and subprocess.getoutput("node --version") < "v22.19":
        pytest.skip("pi needs Node.js 22.19 or later")
    # Only the file's text starts the edit, and only the edit starts the answer.
    scripts = {"": agent["read"], "Zebra": agent["edit"], "Quokka": ANSWER}
    model = write_scripted_model(tmp_path / "model.gguf", scripts, context=131072)
    server = serve("-m", model, "--api-key", KEY)
    home, project = tmp_path / "home", tmp_path / "project"
    for path, flags in agent["files"].items():
        printed = configuration(stoker, name, "--port", server.port, "--api-key", KEY, *flags)
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(printed.stdout)
    project.mkdir()
    (project / "note.txt").write_text("A Zebra.\n")

    # Whatever else an agent would call meets a proxy that is not there.
    proxy = f"http://127.0.0.1:{closed_port}"
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "NO_PROXY": "127.0.0.1"}
    result = subprocess.run(
        [*agent["command"], "Change the animal in note.txt."],
        cwd=project,
        env=environment | OFFLINE | {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr + server.log
    assert (project / "note.txt").read_text() == "A Quokka.\n"
    last = server.wait_for_log(r"prompt (\d+) \((\d+) reused.*, end.*\n$")
    assert int(last[2]) > 0.9 * int(last[1])
