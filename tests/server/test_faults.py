"""Kinds of fault that users have reported against other servers.

Foreign pages are in test_refusals.py; a retried prompt and a lost device in test_running.py;
a restored cache in test_cache.py.
"""

import json
import re
import subprocess

import pytest
from scripted_model import CHATML, CHATML_MARKERS, write_scripted_model
from server.support import (
    CHAT,
    CODE,
    GREETING,
    SCHEMA,
    THOUGHT,
    TOOLS,
    chat,
    peak_bytes,
    tool_round,
    usage,
    user,
)


@pytest.mark.parametrize("character", ["Z", " ", "\n", ".", "字"])
def test_a_long_run_of_one_character_is_an_overflow_and_no_crash(server, character):
    messages = user("Hi") + tool_round(character * 131072)
    answer = server.request(CHAT, {"messages": messages, "tools": TOOLS})
    assert answer.json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|im_start|>", "</think>"])
def test_a_spelled_out_marker_stays_text(server, marker):
    def count(text):
        return usage(server, {"messages": user(text) + tool_round(text), "tools": TOOLS})[0]

    assert count(f"A{marker}B") == count("AB") + 2 * len(marker)


def test_a_character_split_over_tokens(server):
    assert chat(server, "Emoji")["content"] == "A😀B"
    cut = chat(server, "Emoji", max_tokens=3)
    assert re.fullmatch("A\ufffd+", cut["content"]) and cut["finish"] == "length"


@pytest.mark.parametrize("cue", ["Braces", "Crumbs"])
def test_streamed_arguments_are_the_same_json(server, cue):
    reply = chat(server, cue, tools=TOOLS, tool_choice="required")
    assert [json.loads(call["arguments"]) for call in reply["calls"]] == [{"city": CODE}]
    assert not reply["content"]


def test_tool_syntax_mentioned_in_thinking_is_prose(server):
    reply = chat(server, "Mention", tools=TOOLS)
    assert (reply["content"], reply["calls"], reply["finish"]) == ("No call.", [], "stop")
    assert reply["reasoning_content"] == "I could write <tool_call> here, but need not."


def test_minicpm_tags_that_are_special_tokens(serve, outside_data, tmp_path):
    template = (outside_data / "templates" / "openbmb-MiniCPM5-1B.jinja").read_text()
    markers = (*CHATML_MARKERS, "<function", "</function>", "<param", "</param>")
    value = "a < b &\nc"
    script = f'<function name="weather"><param name="city"><![CDATA[{value}]]></param></function>'
    model = write_scripted_model(tmp_path / "m.gguf", script, template=template, markers=markers)
    reply = chat(serve("-m", model), "Hi", tools=TOOLS)
    assert [json.loads(call["arguments"]) for call in reply["calls"]] == [{"city": value}]
    assert not reply["content"]


def test_qwen_calls_inside_thinking_and_their_types(serve, outside_data, tmp_path):
    def call(*pairs):
        parameters = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in pairs)
        return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"

    scripts = {
        "Inside": f"I will look.\n{call(('city', 'Oslo'))}",
        "Types": "Hm.\n</think>\n\n" + call(("city", '{"a":1}'), ("days", 80), ("days", 80)),
    }
    template = (outside_data / "templates" / "Qwen3.5-4B.jinja").read_text()
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", scripts, template=template))
    inside = chat(server, "Inside", tools=TOOLS)
    assert (inside["finish"], inside["reasoning_content"]) == ("tool_calls", "I will look.")
    assert json.loads(inside["calls"][0]["arguments"]) == {"city": "Oslo"}
    (typed,) = chat(server, "Types", tools=TOOLS)["calls"]
    pairs = json.loads(typed["arguments"], object_pairs_hook=list)
    assert pairs == [("city", '{"a":1}'), ("days", 80)]


@pytest.mark.parametrize("count", [1, 60])
def test_a_schema_that_no_grammar_can_hold_is_relaxed(serve, tmp_path, count):
    text = {"type": "string", "maxLength": 65536, "pattern": r"\S"}
    schema = {"type": "object", "properties": {"a": {"type": "object", "properties": {"b": text}}}}
    tools = [
        {"type": "function", "function": {"name": f"f{i}", "parameters": schema}}
        for i in range(count)
    ]
    script = '<tool_call>\n{"name": "f0", "arguments": {"a": {"b": "x y"}}}\n</tool_call>'
    # The tools' own text would only make the test slow.
    template = CHATML.replace("tool | tojson", "tool.function.name")
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", script, template=template))
    (call,) = chat(server, "Hi", tools=tools)["calls"]
    assert json.loads(call["arguments"]) == {"a": {"b": "x y"}}
    assert "pattern" in server.log


@pytest.mark.parametrize(
    "off",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"thinking_budget_tokens": 0},
        {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=str,
)
def test_thinking_is_off_in_every_spelling(server, off):
    reply = chat(server, "Ponder: 1+1?", max_tokens=100, **off)
    assert (reply["content"], reply.get("reasoning_content")) == (GREETING, None)


def test_a_spent_budget_closes_the_thinking_and_answers(server):
    assert chat(server, "Ponder", reasoning_effort="high")["reasoning_content"] == THOUGHT
    reply = chat(server, "Ponder", thinking_budget_tokens=3)
    assert THOUGHT.startswith(reply["reasoning_content"]) and reply["reasoning_content"] != THOUGHT
    assert reply["content"] == GREETING


def test_a_spelling_that_is_not_honoured_is_reported(server):
    body = {"messages": user("Ponder")}
    assert server.request(CHAT, body | {"no_think": True}).headers["Stoker-Ignored"] == "no_think"
    refused = server.request(CHAT, body | {"reasoning_effort": "never"})
    assert refused.status == 400 and "never" in refused.text


def test_a_schema_binds_the_answer_and_not_the_thinking(server):
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    reply = chat(server, "Muse", response_format=shape)
    assert (reply["reasoning_content"], json.loads(reply["content"])) == (THOUGHT, {"city": "Oslo"})


@pytest.fixture(scope="module")
def hybrid(launch, hybrid_flags):
    with launch(*hybrid_flags) as running:
        yield running


@pytest.mark.parametrize("size", [600, pytest.param(8000, marks=pytest.mark.slow)])
def test_a_new_user_turn_reuses_the_last_one(hybrid, size):
    messages = user(str(size) * (size // len(str(size))))
    first, _ = usage(hybrid, {"messages": messages, "tools": TOOLS})
    for result in ("one", "two"):
        messages += tool_round(result, reasoning_content="Let me look it up. " * 10)
        assert usage(hybrid, {"messages": messages, "tools": TOOLS})[1] >= first - 20
    messages += [{"role": "assistant", "content": "Done."}, *user("And now?")]
    prompt, cached = usage(hybrid, {"messages": messages, "tools": TOOLS})
    assert first - len("<assistant\n") - 1 <= cached < prompt


def test_reuse_does_not_change_the_reply(hybrid):
    def reply(prompt):
        body = {"prompt": prompt, "temperature": 0, "n_predict": 12, "ignore_eos": True}
        answer = hybrid.call("/completion", body | {"return_tokens": True})
        return answer["tokens"], answer["tokens_cached"]

    prompt = [(37 * i * i + i) % 251 for i in range(230)]
    cold, warm, _, later = reply(prompt), reply(prompt), reply([*prompt, 1, 2, 3]), reply(prompt)
    assert cold[0] == warm[0] == later[0] and len(set(cold[0])) > 1
    assert cold[1] == 0 and min(warm[1], later[1]) > 150


@pytest.mark.parametrize("rest", ["\n{}", "{}"])
def test_a_billing_line_does_not_defeat_the_cache(server, rest):
    def cached(nonce):
        line = f"x-anthropic-billing-header: cc_version=2.1.{nonce}; cch={nonce};"
        system = line + rest.format(f"Be brief{len(rest)}. " * 30)
        body = {"system": [{"type": "text", "text": system}], "messages": user("Hi")}
        return server.call("/v1/messages", body)["usage"]["cache_read_input_tokens"]

    assert cached("a5145") < 30
    assert cached("ef01a") > 300


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("prompts", "size"), [(80, 300), pytest.param(200, 2000, marks=pytest.mark.slow)]
)
def test_the_cache_stays_within_the_memory_budget(serve, tmp_path, prompts, size):
    model = write_scripted_model(tmp_path / "m.gguf", GREETING, context=2048, idle_layers=3)
    budget = 16 << 20
    server = serve("-m", model, "--memory", budget, "-b", "64")
    at_start = peak_bytes(server)
    for number in range(prompts):
        server.call("/completion", {"prompt": f"{number:04}" * (size // 4), "n_predict": 1})
    memory = server.call("/props")["memory"]
    assert 0 < memory["cache_kept"] <= memory["cache_capacity"] < prompts * size
    assert memory["weight_bytes"] + memory["cache_bytes"] <= budget
    assert peak_bytes(server) - at_start <= budget


def test_nothing_is_truncated(server):
    size, _ = usage(server, {"messages": user("")})
    answer = server.request(CHAT, {"messages": user("x" * (8192 - size)), "stream": True})
    assert (answer.status, answer.json["error"]) == (
        400,
        {
            "message": "request (8192 tokens) exceeds the available context size (4096 tokens)",
            "type": "exceed_context_size_error",
            "code": "context_length_exceeded",
            "param": None,
        },
    )
    cut = chat(server, "x" * (4094 - size), max_tokens=16384)
    assert (cut["content"], cut["finish"]) == ("Hello there,", "length")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda whole: whole[: len(whole) * 9 // 10], "truncated"),
        (lambda whole: b"<!DOCTYPE html>\n<html>Not found</html>", "HTML"),
        (lambda whole: b"PWRI" + whole[4:], "PWRI"),
    ],
    ids=["cut", "page", "magic"],
)
def test_a_bad_file_ends_it_before_serving(stoker, scripted, tmp_path, spoil, words):
    (tmp_path / "bad.gguf").write_bytes(spoil(scripted.read_bytes()))
    command = [stoker, "serve", "-m", tmp_path / "bad.gguf", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and words in result.stderr and "listening" not in result.stderr
