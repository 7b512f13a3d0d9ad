"""Who may call, and what bad input and the limits are answered with."""

import http.client
import json
import subprocess
import time
from contextlib import closing

import pytest
from server.support import CHAT, GREETING, peak_bytes, usage, user

HELLO = {"messages": user("Hi")}
# For each protocol: a route, and the message of an error in its shape.
SHAPES = {
    CHAT: lambda body: body["error"]["message"] if "param" in body["error"] else None,
    "/v1/responses": lambda body: body["error"]["message"],
    "/v1/messages": lambda body: body["error"]["message"] if body["type"] == "error" else None,
    "/api/chat": lambda body: body["error"] + "",
    "/completion": lambda body: body["error"]["message"] if body["error"]["code"] >= 400 else None,
}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://foreign.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "foreign.example"},
        {"Host": "localhost.foreign.example"},
        {"Host": "127.0.0.1.foreign.example"},
        {"Host": "foreign.example", "Origin": "http://foreign.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_a_foreign_page_or_host_is_refused(server, headers):
    for answer in (server.request(CHAT, HELLO, headers), server.request("/props", None, headers)):
        assert answer.status == 403
        assert "Access-Control-Allow-Origin" not in answer.headers


def test_local_clients_and_its_own_page_are_served(server):
    for host in (f"localhost:{server.port}", f"[::1]:{server.port}", "127.0.0.1"):
        assert server.request(CHAT, HELLO, {"Host": host}).status == 200
    assert server.request(CHAT, HELLO, {"Origin": server.url}).status == 200


def test_an_origin_and_a_host_can_be_allowed(serve, scripted):
    origin = "https://app.example"
    server = serve("-m", scripted, "--cors", origin, "--allow-host", "laptop.example")
    asking = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
    preflight = server.request(CHAT, None, asking, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (200, origin)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    assert server.request(CHAT, HELLO, {"Origin": origin, "Host": "laptop.example"}).status == 200
    assert server.request(CHAT, HELLO, {"Origin": f"{origin}.example"}).status == 403


def test_keys_guard_the_routes_and_share_no_cache(serve, scripted, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfthird\r\n\r\n# a comment\r\n")
    server = serve("-m", scripted, "--api-key", "first,second", "--api-key-file", tmp_path / "keys")
    for wrong in ("", "Bearer ", "Bearer firs", "Bearer first,second", "Bearer # a comment"):
        assert server.request(CHAT, HELLO, {"Authorization": wrong}).status == 401
    assert {server.request(path).status for path in ("/metrics", "/props", "/api/tags")} == {401}
    assert "scripted" not in server.request("/").text
    secret = {"messages": user("A secret. " * 30)}
    assert usage(server, secret, {"Authorization": "Bearer first"})[1] == 0
    assert usage(server, secret, {"Authorization": "Bearer third"})[1] == 0
    assert usage(server, secret, {"X-Api-Key": "first"})[1] > 250
    assert "first" not in server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--host", "0.0.0.0"], "give --api-key"), (["--api-key", ""], "holds no API key")],
)
def test_it_does_not_start_open_by_accident(stoker, scripted, flags, words):
    command = [stoker, "serve", "-m", scripted, "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and words in result.stderr


def test_a_port_in_use_is_named(stoker, scripted, server):
    command = [stoker, "serve", "-m", scripted, "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and f"port {server.port}: Address already" in result.stderr


@pytest.mark.parametrize("path", SHAPES)
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "invalid JSON"),
        (b'{"messages": [', 400, "invalid JSON at byte"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 200 + b"]" * 200, 400, "nested more than 128 deep"),
        (b"[" + b"{}," * 300_000 + b"{}]", 400, "more than 524288 values"),
        (b" " * ((16 << 20) + 1), 413, "limit of 16 MiB"),
    ],
    ids=["empty", "cut", "array", "deep", "many", "large"],
)
def test_a_bad_body_gets_the_protocols_own_error(server, path, body, status, words):
    answer = server.request(path, body)
    assert answer.status == status and words in SHAPES[path](answer.json)


def test_punctuation_in_a_string_is_no_value(server):
    assert server.request(CHAT, HELLO | {"user": "\"',[{" * 200_000}).status == 200


def test_a_body_without_a_length_has_the_same_limit(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    for megabytes, status in ((17, 413), (15, 200)):
        pieces = [json.dumps(HELLO).encode(), *[b" " * (1 << 20)] * megabytes]
        connection.request("POST", CHAT, iter(pieces))
        with connection.getresponse() as response:
            assert (response.status, bool(response.read())) == (status, True)
    connection.close()


@pytest.mark.unsanitized
@pytest.mark.parametrize("method", ["GET", "OPTIONS"])
def test_a_caller_without_a_key_has_no_body_kept(serve, scripted, method):
    server = serve("-m", scripted, "--api-key", "secret")
    before = peak_bytes(server)
    assert server.request("/health", b" " * (15 << 20), None, method).status == 200
    assert peak_bytes(server) - before < 8 << 20


@pytest.mark.slow
def test_a_body_that_trickles_is_cut_off(server):
    def pieces():
        for _ in range(30):
            time.sleep(5)
            yield b" "

    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    with closing(connection), pytest.raises(ConnectionError):
        connection.request("POST", CHAT, pieces())
    assert "its body had not ended" in server.log


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
UNSUPPORTED = {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": None}, '"messages" is required'),
        ({"messages": []}, "no messages"),
        ({"messages": [7]}, '"role" must be'),
        ({"messages": user(7)}, '"content" must be'),
        ({"messages": user([IMAGE])}, "only text"),
        ({"temperature": "hot"}, '"temperature" must be a number'),
        ({"top_p": 2}, '"top_p" must be a number from 0 to 1'),
        ({"max_tokens": 1.5}, '"max_tokens" must be a whole number'),
        ({"seed": 1.5}, '"seed" must be a whole number'),
        ({"n": 65}, '"n" must be a whole number from 1 to 64'),
        ({"stop": [1]}, '"stop" must be'),
        ({"stream": "yes"}, '"stream" must be true or false'),
        ({"logit_bias": {"999999": 1}}, "a token must be"),
        ({"logit_bias": [["abcdefghij", 1]] * 100}, "more tokens than the vocabulary"),
        ({"stop": ["x" * 70_000]}, "more than 65536 bytes"),
        ({"tool_choice": "often"}, '"tool_choice" must be'),
        ({"response_format": {"type": "yaml"}}, "response format"),
        ({"response_format": UNSUPPORTED}, "not"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_field_is_named_before_the_stream_begins(server, fields, words):
    answer = server.request(CHAT, HELLO | {"stream": True} | fields)
    assert answer.status == 400 and words in answer.json["error"]["message"]


def test_replies_share_the_limit_on_log_probabilities(server):
    body = {"prompt": "Hi", "n_cmpl": 64, "n_probs": 256, "n_predict": 300, "ignore_eos": True}
    answer = server.request("/completion", body)
    assert answer.status == 400 and "log probabilities" in answer.text


def test_unknown_routes_and_methods(server):
    assert server.request("/v1/embeddings", {}).status == 404
    assert isinstance(server.request("/api/pull", {}).json["error"], str)
    wrong = server.request(CHAT)
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")


def test_a_setting_without_effect_is_reported(server):
    answer = server.request(CHAT, HELLO | {"mirostat": 2, "a\r\nb: c": 1, "user": "me"})
    assert answer.json["choices"][0]["message"]["content"] == GREETING
    assert answer.headers["Stoker-Ignored"] == "mirostat, a__b__c"
    assert server.log.splitlines()[-1].endswith("ignored: mirostat, a__b__c")
    assert "Stoker-Ignored" not in server.request(CHAT, HELLO).headers


def test_no_setting_is_dropped_in_silence(server):
    answer = server.request("/apply-template", HELLO | {"add_generation_prompt": False})
    assert answer.headers["Stoker-Ignored"] == "add_generation_prompt"
    answer = server.request("/v1/completions", {"prompt": [97], "suffix": "b"})
    assert answer.status == 400 and "suffix" in answer.text
    bodies = [{"prompt": "Hi", "n_predict": 1, "seed": 2**63 + n * 2**20} for n in (1, 2)]
    seeds = {server.call("/completion", body)["generation_settings"]["seed"] for body in bodies}
    assert len(seeds) == 2


def test_headers_have_a_limit(server):
    assert server.request("/health", None, {"X-Padding": "x" * 30_000}).status == 200
    assert server.request("/health", None, {"X-Padding": "x" * 66_000}).status == 431


TEXT = {"type": "text", "text": "Weather"}
CALL = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
FULL_REQUESTS = {
    CHAT: {
        "messages": [
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "name": "weather", "content": [TEXT]},
        ],
        "tools": [{"type": "function", "function": {"name": "weather"}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "chat_template_kwargs": {"enable_thinking": True},
        "reasoning": {"effort": "low", "max_tokens": 1},
        "logit_bias": [[1, 1]],
        "stop": ["x"],
        "seed": 1,
        "n": 2,
        "top_logprobs": 1,
    },
    "/v1/completions": {"prompt": [[1, "a"], "b"], "logprobs": 1, "suffix": "", "echo": False},
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "summary": [TEXT]},
            {
                "type": "custom_tool_call",
                "call_id": "a",
                "namespace": "n",
                "name": "f",
                "input": "",
            },
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
            {"type": "message", "role": "assistant", "content": [TEXT]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "description": "F", "input_schema": {}}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/api/generate": {"prompt": "a", "system": "b", "format": "json", "think": True},
    "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": [TEXT], "n_probs": 1},
    "/detokenize": {"tokens": [1], "model": "m"},
}


def mutations(value):
    """Copies of `value` in which one place holds something else."""
    yield from (None, True, -1, 1e300, "", "\0", [], [[]], {})
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: other} for other in mutations(member))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in mutations(item))


@pytest.mark.parametrize("path", FULL_REQUESTS)
def test_any_value_in_any_place_gets_an_answer_or_a_400(server, path):
    limit = {"max_tokens": 2, "options": {"num_predict": 2}, "stream": False}
    server.call(path, FULL_REQUESTS[path] | limit)
    for body in mutations(FULL_REQUESTS[path]):
        if isinstance(body, dict):
            answer = server.request(path, body | limit)
            assert (answer.status, bool(answer.json.get("error"))) in {(200, False), (400, True)}
