"""Ollama's protocol, through its own client."""

import json

import ollama
import pytest
from server.support import GREETING, SCHEMA, THOUGHT, TOOLS, user


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as made:
        yield made


def test_chat_whole_and_streamed(client):
    whole = client.chat("m", user("Ponder"))
    assert (whole.message.thinking, whole.message.content) == (THOUGHT, GREETING)
    lines = list(client.chat("m", user("Ponder"), stream=True))
    assert "".join(line.message.thinking or "" for line in lines) == THOUGHT
    assert "".join(line.message.content for line in lines) == GREETING
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    for last in (whole, lines[-1]):
        assert (last.done_reason, last.eval_count) == ("stop", whole.eval_count)
        assert last.total_duration > last.eval_duration > 0
    assert client.chat("m", user("Ponder"), think=False).message.thinking is None


def test_a_tool_round(client):
    lines = client.chat("m", user("Twice"), tools=TOOLS, stream=True)
    calls = [call for line in lines for call in line.message.tool_calls or []]
    assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    message = client.chat("m", user("Twice"), tools=TOOLS).message
    assert message.tool_calls == calls
    result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
    answer = client.chat("m", [*user("Twice"), message, result, result], tools=TOOLS)
    assert answer.message.content == "It is sunny."


def test_generate(client):
    templated = client.generate("m", "Hi", system="Sunny")
    assert templated.response == "It is sunny."
    raw = client.generate("m", "Hi", raw=True, options={"num_predict": 1}, logprobs=True)
    assert (raw.response, raw.done_reason, raw.prompt_eval_count) == ("Hello", "length", 2)
    assert [token.token for token in raw.logprobs] == ["Hello"]
    assert client.generate("m", "def", suffix="\n").response == "return a + b"
    for shape in ("json", SCHEMA):
        assert json.loads(client.generate("m", "Record", format=shape).response) == {"city": "Oslo"}


def test_models(client, server, scripted):
    (listed,) = client.list().models
    assert (listed.model, listed.size) == ("scripted", scripted.stat().st_size)
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    shown = client.show("scripted:latest")
    assert shown.modelinfo["llama.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert [model.context_length for model in client.ps().models] == [4096]
    assert server.call("/api/version")["version"].count(".") == 2


def test_errors_reach_the_client(client):
    with pytest.raises(ollama.ResponseError, match="exceeds the available context size"):
        list(client.chat("m", user("x" * 5000), stream=True))
    with pytest.raises(ollama.ResponseError, match="only text"):
        client.generate("m", "What is this?", images=[b"not a picture"])
