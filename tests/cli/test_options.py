"""Help, wrong calls, and the commands that load no weights."""

import json
import re

import pytest
from cli.commands import call, refusal
from conftest import ROOT
from scripted_model import write_scripted_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("a földer") / "my model.gguf", "Hello.")


def test_every_command_has_help_and_a_place_in_the_manual(stoker):
    manual = (ROOT / "docs" / "cli.md").read_text()
    commands = re.findall(r"^  (\w+)  ", call(stoker, "--help")[0], re.MULTILINE)
    assert {"run", "chat", "bench", "perplexity", "tokenize", "devices"} <= set(commands)
    for command in commands:
        text = call(stoker, command, "--help")[0]
        assert text == call(stoker, "help", command)[0]
        assert f"stoker {command}" in text.split("Examples:")[1]
        if command in ("serve", "agent", "doctor"):
            continue  # they have pages of their own
        for names in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", text, re.MULTILINE):
            assert any(re.search(f"[` ]{n}[` ,]", manual) for n in names.split(", ")), names


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("rnu", 'unknown command "rnu"'),
        ("chta", 'unknown command "chta"'),
        ("tokenise", "did you mean tokenize?"),
        ("-m x.gguf", "a command comes first"),
        ("run --tmep 1", "did you mean --temp?"),
        ("run -p", "-p needs a value"),
        ("run -p hi", "name a model with -m PATH or -hf REPO"),
        ("run -m a -hf b/c -p hi", "not both"),
        ("run -m a hello", 'unexpected argument "hello"'),
        ("run --raw=1", "--raw takes no value"),
        ("run -c 4k", '--ctx-size takes a whole number from 0 to 16777216, not "4k"'),
        ("run -n 99999999999999999999", "takes a whole number"),
        ("run --temp nan", "--temp takes a number from 0 to 1000"),
        ("run --top-p 0,9", 'not "0,9"'),
        ("run --memory 8X", "a size such as 512M or 8G"),
        ("run --reasoning maybe", "auto|on|off"),
        ("run -l 12", "a token and a signed bias"),
        ("run -ngl 0 --device vulkan", "-ngl 0 asks for the CPU"),
        ("run -m a --raw -sys x -p y", "needs the chat template"),
        ("run -m a", "the prompt is empty"),
        ("bench -m a -p 1,x", 'not "x"'),
        ("bench -m a -t 1,two", 'not "two"'),
        ("bench -m a -pg 5", "two numbers"),
        ("bench -m a -p 0 -n 0", "nothing to measure"),
        ("perplexity -m a", "-f PATH"),
        ("perplexity -m a --kl-divergence", "needs --kl-divergence-base"),
        ("perplexity -m a -f b -c 2", "nothing to score"),
        ("tokenize -m a -p x --stdin", "one of -p"),
        ("quantize a b", "a source, a target and a type"),
        ("pull", "name one repository"),
        ("inspect", "name one model"),
    ],
)
def test_a_wrong_call_exits_with_2(stoker, line, words):
    assert words in refusal(stoker, *line.split(), status=2)


def test_a_message_cannot_steer_the_terminal(stoker):
    line = refusal(stoker, "run", "--x\x1b[2J\x9b\n", status=2)
    assert not {"\x1b", "\x9b"} & set(line)


def test_tokenize_takes_its_input_byte_for_byte(stoker, model, tmp_path):
    def ids(*arguments, given=b""):
        return json.loads(
            call(stoker, "tokenize", "-m", model, "--ids", *arguments, given=given)[0]
        )

    text = "\ufeffa\r\n"
    (tmp_path / "text").write_bytes(text.encode())
    assert len(ids("-p", text)) == len(text.encode())
    assert ids("-p", text) == ids("-f", tmp_path / "text") == ids("--stdin", given=text.encode())
    assert ids("-p", r"\n\x41\\\q") == ids("--no-escape", "-p", "\nA\\\\q")
    assert len(ids("-p", "<|im_end|>")) == 1
    assert len(ids("-p", "<|im_end|>", "--no-parse-special")) == 10
    assert ids("-p", "") == []
    listing = call(stoker, "tokenize", "-m", model, "-p", "a", "--show-count")[0]
    assert listing == f"{ids('-p', 'a')[0]:6} -> 'a'\nTotal number of tokens: 1\n"


def test_inspect_and_devices_speak_to_people_and_programs(stoker, model):
    assert json.loads(call(stoker, "inspect", "--json", model)[0])["architecture"] == "llama"
    summary = call(stoker, "inspect", model)[0]
    assert "architecture: llama\n" in summary
    assert "token_embd.weight" not in summary
    assert "token_embd.weight" in call(stoker, "inspect", "-v", "-m", model)[0]
    devices = {d["name"]: d for d in json.loads(call(stoker, "devices", "--json")[0])}
    assert devices["cpu"]["description"] in call(stoker, "--list-devices")[0]
