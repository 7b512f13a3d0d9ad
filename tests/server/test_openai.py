"""OpenAI's protocols, through its own client, which checks every answer against its types."""

import json
import math

import openai
import pytest
from server.support import CHAT, GREETING, SCHEMA, THOUGHT, TOOLS, WEATHER, chat, user


@pytest.fixture(scope="module")
def client(server):
    settings = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as made:
        yield made


def test_models_lists_the_file(client):
    assert [model.id for model in client.models.list()] == ["scripted"]


def test_chat_reports_usage_and_reuses_the_prompt(client):
    messages = user("Tell me more. " * 20)
    first, second = (client.chat.completions.create(model="any", messages=messages) for _ in "12")
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == (GREETING, "stop")
    assert first.model == "scripted" and first.id != second.id
    assert first.usage.completion_tokens == 4
    assert first.usage.total_tokens == first.usage.prompt_tokens + 4
    assert first.usage.prompt_tokens_details.cached_tokens < 20
    assert second.usage.prompt_tokens == first.usage.prompt_tokens
    assert second.usage.prompt_tokens_details.cached_tokens > 250


def test_a_stream_ends_with_the_reason_then_usage_then_done(server):
    body = {"messages": user("Hi"), "stream": True, "stream_options": {"include_usage": True}}
    answer = server.request(CHAT, body)
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    *_, finish, usage, done, rest = answer.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert json.loads(finish[6:])["choices"][0]["finish_reason"] == "stop"
    assert json.loads(usage[6:])["choices"] == []
    assert json.loads(usage[6:])["usage"]["completion_tokens"] == 4


def test_a_tool_round(client):
    messages = user("Weather?")
    with client.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert answer.choices[0].message.content == "It is sunny."


def test_parallel_calls_can_be_turned_off(server):
    both = chat(server, "Twice", tools=TOOLS)
    assert [json.loads(call["arguments"])["city"] for call in both["calls"]] == ["Oslo", "Rome"]
    assert both["content"] == "Both."
    assert len({call["id"] for call in both["tool_calls"]}) == 2
    assert len(chat(server, "Twice", tools=TOOLS, parallel_tool_calls=False)["calls"]) == 1


def test_tool_choice(server):
    named = {"type": "function", "function": {"name": "weather"}}
    assert chat(server, "Weather", tools=TOOLS, tool_choice=named)["finish"] == "tool_calls"
    none = chat(server, "Weather", tools=TOOLS, tool_choice="none", max_tokens=20, temperature=0)
    assert none["calls"] == []


def test_stop_strings_and_the_output_limit(server):
    stopped = chat(server, "Hi", stop=["ere, fr"])
    assert (stopped["content"], stopped["finish"]) == ("Hello th", "stop")
    cut = chat(server, "Hi", max_completion_tokens=2)
    assert (cut["content"], cut["finish"]) == ("Hello there,", "length")
    assert chat(server, "Hi", max_tokens=2**53)["content"] == GREETING


def test_n_replies_differ_and_a_seed_repeats_them(client):
    def replies(seed, **more):
        request = {
            "temperature": 100,
            "max_tokens": 6,
            "extra_body": {"top_k": 0, "top_p": 1, "min_p": 0},
        }
        return client.chat.completions.create(
            model="m", messages=user("Hi"), n=3, seed=seed, **request, **more
        )

    texts = [choice.message.content for choice in replies(7).choices]
    assert len(set(texts)) == 3
    streamed = ["", "", ""]
    for chunk in replies(7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    assert not {choice.message.content for choice in replies(6).choices} & set(texts)


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities(client, stream):
    answer = client.chat.completions.create(
        model="m", messages=user("Emoji"), logprobs=True, top_logprobs=3, stream=stream
    )
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "A😀B"
    for token in tokens:
        best, second, _ = token.top_logprobs
        assert best.bytes == token.bytes and math.isclose(token.logprob, 0, abs_tol=1e-4)
        assert second.logprob < -20


def test_history_of_any_shape_gets_an_answer(server):
    broken = {"id": "a", "type": "function", "function": {"name": "invalid", "arguments": '{"ci'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {"role": "assistant", "content": None, "tool_calls": [broken]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Sunny"}]},
        {"role": "system", "content": "Late news."},
        {"role": "user", "content": "\0"},
    ]
    assert chat(server, messages, tools=TOOLS)["content"] == "It is sunny."
    prompt = server.call("/apply-template", {"messages": messages})["prompt"]
    assert all(text in prompt for text in ("Be brief.", "A\nB", "Late news."))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(client):
    answer = client.completions.create(model="m", prompt=["Hi", "Sunny"], n=2, logprobs=2)
    assert [choice.text for choice in answer.choices] == [GREETING] * 2 + ["It is sunny."] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 16)
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == ["Hello", " there,", " friend."]
    assert logprobs.text_offset == [0, 5, 12]
    assert [max(top, key=top.get) for top in logprobs.top_logprobs] == logprobs.tokens
    assert client.completions.create(model="m", prompt=[72, 105]).choices[0].text == GREETING
    assert client.completions.create(model="m", prompt="def", suffix="\n").choices[0].text == (
        "return a + b"
    )


def test_completions_stream_and_echo(server):
    chunks = server.stream("/v1/completions", {"prompt": "Hi. ", "echo": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == f"Hi. {GREETING}"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def respond(client, **request):
    """A response, checked to be the same whole and streamed."""
    whole = client.responses.create(model="m", **request)
    events = list(client.responses.create(model="m", stream=True, **request))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert items == events[-1].response.output
    same = {"exclude": {"id", "call_id"}}
    assert [i.model_dump(**same) for i in items] == [i.model_dump(**same) for i in whole.output]
    return whole


def test_responses_reason_and_answer(client):
    response = respond(client, input="Ponder", instructions="Be brief.")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, GREETING)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    with client.responses.stream(model="m", input="Ponder") as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
    assert deltas[-1].snapshot == GREETING
    assert len(respond(client, input="Ponder", reasoning={"effort": "none"}).output) == 1


def test_responses_tool_round(client):
    tools = [{"type": "function", **WEATHER}, {"type": "web_search"}]
    first = respond(client, input="Twice", tools=tools)
    assert [item.type for item in first.output] == ["message", "function_call", "function_call"]
    assert json.loads(first.output[2].arguments) == {"city": "Rome"}
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        for call in first.output[1:]
    ]
    history = [*user("Twice"), *first.output, *results]
    assert respond(client, input=history, tools=tools).output_text == "It is sunny."


def test_responses_custom_tool_in_a_namespace(client):
    patch = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "Files", "tools": [patch]}]
    (call,) = respond(client, input="Patch", tools=tools).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert call.input == "*** Begin"
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Sunny"}
    history = [*user("Patch"), call, result]
    assert respond(client, input=history, tools=tools).output_text == "It is sunny."


def test_responses_cut_short_and_constrained(client):
    cut = respond(client, input="Hi", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    text = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    assert json.loads(respond(client, input="Record", text=text).output_text) == {"city": "Oslo"}
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        client.responses.create(model="m", input="Hi", previous_response_id="resp_1")
