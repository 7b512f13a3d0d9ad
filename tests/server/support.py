"""The scripts of the model that most server tests use, and helpers for its replies."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
GREETING = "Hello there, friend."
THOUGHT = "One and one make two."
CODE = 'if (a) { b("}\\"{"); }\n\t<é> & 😀'
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]


def tool_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


SCRIPTS = {
    "": GREETING,
    "Ponder": f"<think>\n{THOUGHT}\n</think>",
    # Thinking that is off or spent ends in this marker too.
    "</think>": GREETING,
    "Emoji": ["A", *bytewise("😀"), "B"],
    "Record": '{"city": "Oslo"}',
    "Muse": f'<think>\n{THOUGHT}\n</think>\n\n{{"city": "Oslo"}}',
    "Mention": "<think>\nI could write <tool_call> here, but need not.\n</think>\n\nNo call.",
    "Weather": tool_call("weather", city="Oslo", days=2),
    "Twice": f"Both.\n{tool_call('weather', city='Oslo')}\n{tool_call('weather', city='Rome')}",
    "Braces": tool_call("weather", city=CODE),
    "Crumbs": bytewise(tool_call("weather", city=CODE)),
    "Patch": tool_call("files__patch", input="*** Begin"),
    "Sunny": "It is sunny.",
    "<MID>": "return a + b",
}


def user(text):
    return [{"role": "user", "content": text}]


def tool_round(result, **assistant):
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    calls = [{"id": "a", "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls, **assistant},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def chat(server, text, **fields):
    """The choice of a chat completion, checked to be the same whole and streamed."""
    body = {"messages": user(text) if isinstance(text, str) else text, **fields}
    answer = server.call(CHAT, body)
    (whole,) = answer["choices"]
    message = whole["message"]
    choices = [chunk["choices"][0] for chunk in server.stream(CHAT, body)]
    deltas = [choice["delta"] for choice in choices]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
    calls = []
    for fragment in (call for delta in deltas for call in delta.get("tool_calls", [])):
        if fragment["index"] == len(calls):
            assert fragment["id"]
            calls.append({"name": fragment["function"]["name"], "arguments": ""})
        calls[fragment["index"]]["arguments"] += fragment["function"]["arguments"]
    assert calls == [call["function"] for call in message.get("tool_calls", [])]
    reasons = [choice["finish_reason"] for choice in choices]
    assert reasons == [None] * (len(reasons) - 1) + [whole["finish_reason"]]
    return message | {"finish": whole["finish_reason"], "calls": calls, "usage": answer["usage"]}


def usage(server, body, headers=None):
    """Prompt tokens, and how many of them came from the cache."""
    counts = server.call(CHAT, {"max_tokens": 1} | body, headers)["usage"]
    return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]


def metrics(server):
    """Each sample's value under its name and the values of its labels."""
    families = text_string_to_metric_families(server.request("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10
