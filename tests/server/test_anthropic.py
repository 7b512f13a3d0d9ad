"""Anthropic's protocol, through its own client."""

import anthropic
import pytest
from server.support import GREETING, SCHEMA, THOUGHT, user

TOOLS = [{"name": "weather", "description": "The forecast", "input_schema": SCHEMA}]


@pytest.fixture(scope="module")
def client(server):
    settings = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **settings) as made:
        yield made


def ask(client, messages, **request):
    """A message, checked to be the same whole and streamed."""
    request = {"model": "m", "max_tokens": 200, "messages": messages} | request
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    return whole


def test_text_and_its_token_count(client):
    request = {"messages": user("Hi"), "system": "Be brief.", "tools": TOOLS}
    message = ask(client, **request)
    assert ([block.text for block in message.content], message.stop_reason) == (
        [GREETING],
        "end_turn",
    )
    total = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert client.messages.count_tokens(model="m", **request).input_tokens == total


def test_it_thinks_only_when_asked(client):
    assert [block.type for block in ask(client, user("Ponder")).content] == ["text"]
    message = ask(client, user("Ponder"), thinking={"type": "enabled", "budget_tokens": 1024})
    assert (message.content[0].thinking, message.content[1].text) == (THOUGHT, GREETING)


def test_a_tool_round(client):
    first = ask(client, user("Twice"), tools=TOOLS)
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("Both.", "tool_use")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    sunny = [{"type": "text", "text": "Sunny"}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": sunny} for call in calls]
    history = [*user("Twice"), {"role": "assistant", "content": first.content}, *user(results)]
    assert ask(client, history, tools=TOOLS).content[0].text == "It is sunny."
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(client, user("Twice"), tools=TOOLS, tool_choice=single).content) == 2


def test_reasons_to_stop(client):
    stopped = ask(client, user("Hi"), stop_sequences=[", fr"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", fr")
    assert ask(client, user("Hi"), max_tokens=1).stop_reason == "max_tokens"


def test_a_last_assistant_message_is_continued(client):
    def count(messages):
        return client.messages.count_tokens(model="m", messages=messages).input_tokens

    assert count([*user("Hi"), {"role": "assistant", "content": "Good"}]) == count(user("Hi")) + 4


def test_overflow_has_the_words_that_its_clients_know(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        ask(client, user("x" * 5000))
    assert raised.value.body["error"]["type"] == "invalid_request_error"
