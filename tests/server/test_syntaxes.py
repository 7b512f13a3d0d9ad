"""Each family's way of writing calls and reasoning, through its real template, and how replies are
steered. The parser's own cases are in tests/chat."""

import dataclasses
import json
import re

import pytest
from scripted_model import CHATML, write_scripted_model
from server.support import CHAT, SCHEMA, THOUGHT, TOOLS, bytewise, chat, user
from shape_model import write_shape_model
from shapes import SHAPES

CITY = 'Ås & "B"\n<1>'
ARGUMENTS = json.dumps({"days": 2, "city": CITY}, ensure_ascii=False)
NAMED = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'


@dataclasses.dataclass
class Family:
    """In `call` and `answer`, markers stand between « and »."""

    template: str
    call: str
    answer: str = "It is sunny."
    end: str = "<|im_end|>"


FAMILIES = [
    Family(
        "openbmb-MiniCPM5-1B",
        f'«<think>»\n{THOUGHT}\n«</think>»\n\n«<function» name="weather">«<param» name="days">2'
        f'«</param>»«<param» name="city"><![CDATA[{CITY}]]>«</param>»«</function>»',
    ),
    Family(
        "inclusionai-ling-3.0-flash",
        f"{THOUGHT}«</think>»«<tool_call>»weather\n«<arg_key>»days«</arg_key>»\n«<arg_value>»2"
        f"«</arg_value>»«<arg_key>»city«</arg_key>»\n«<arg_value>»{CITY}«</arg_value>»\n"
        "«</tool_call>»",
        "Hm.«</think>»It is sunny.",
        "<|role_end|>",
    ),
    Family(
        "meta-llama-Llama-3.2-3B-Instruct",
        f'«<|python_tag|>»{{"name": "weather", "parameters": {ARGUMENTS}}}',
        end="<|eot_id|>",
    ),
    Family(
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        f"{THOUGHT}\n«</think>»\n\n«<｜tool▁calls▁begin｜>»«<｜tool▁call▁begin｜>»function"
        f"«<｜tool▁sep｜>»weather\n```json\n{ARGUMENTS}\n```«<｜tool▁call▁end｜>»"
        "«<｜tool▁calls▁end｜>»",
        "Hm.\n«</think>»\n\nIt is sunny.",
        "<｜end▁of▁sentence｜>",
    ),
    Family(
        "Qwen-Qwen3-0.6B",
        f"«<think>»\n{THOUGHT}\n«</think>»\n\n«<tool_call>»\n{NAMED}\n«</tool_call>»",
    ),
    Family(
        "Qwen3.5-4B",
        f"{THOUGHT}\n«</think>»\n\n«<tool_call>»\n<function=weather>\n<parameter=days>\n2\n"
        f"</parameter>\n<parameter=city>\n{CITY}\n</parameter>\n</function>\n«</tool_call>»",
        "Hm.\n«</think>»\n\nIt is sunny.",
    ),
    Family("mistralai-Mistral-Nemo-Instruct-2407", f"«[TOOL_CALLS]»[{NAMED}]", end="</s>"),
    Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"«[THINK]»{THOUGHT}«[/THINK]»«[TOOL_CALLS]»weather«[ARGS]»{ARGUMENTS}",
        end="</s>",
    ),
    Family("microsoft-Phi-3.5-mini-instruct", f"<tool_call>\n{NAMED}\n</tool_call>", end="<|end|>"),
    Family(
        "LFM2.5-Instruct",
        f"«<|tool_call_start|>»[weather(days=2, city={json.dumps(CITY)})]«<|tool_call_end|>»",
    ),
    Family(
        "openai-gpt-oss-120b",
        f"«<|channel|>»analysis«<|message|>»{THOUGHT}«<|end|>»«<|start|>»assistant«<|channel|>»"
        f"commentary to=functions.weather «<|constrain|>»json«<|message|>»{ARGUMENTS}«<|call|>»",
        "«<|channel|>»final«<|message|>»It is sunny.",
        "<|return|>",
    ),
    Family(
        "google-gemma-4-31B-it",
        f"«<|channel>»thought\n{THOUGHT}\n«<channel|>»«<|tool_call>»call:weather{{days:2,"
        f'city:«<|"|>»{CITY}«<|"|>»}}«<tool_call|>»«<|tool_response>»',
        end="<turn|>",
    ),
]
TURN_ENDS = ("<|call|>", "<|tool_response>")


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.template)
def test_a_tool_round_in_each_syntax(serve, outside_data, tmp_path, family):
    def plain(script):
        return re.sub("[«»]", "", script)

    markers = {family.end, *re.findall("«(.*?)»", family.call + family.answer)}
    call = plain(family.call)
    last = [end for end in TURN_ENDS if call.endswith(end)]
    scripts = {
        "Marked": call,
        "Spelled": bytewise(call.removesuffix("".join(last))) + last,
        "Sunny": plain(family.answer),
    }
    template = (outside_data / "templates" / f"{family.template}.jinja").read_text()
    path = tmp_path / "m.gguf"
    write_scripted_model(path, scripts, template=template, markers=sorted(markers), end=family.end)
    server = serve("-m", path)

    for cue in ("Marked", "Spelled"):
        reply = chat(server, cue, tools=TOOLS, max_tokens=400, enable_thinking=True)
        assert [json.loads(call["arguments"]) for call in reply["calls"]] == [json.loads(ARGUMENTS)]
        assert (reply["finish"], reply["content"] or None) == ("tool_calls", None)
        assert reply.get("reasoning_content") == (THOUGHT if THOUGHT in call else None)

    asked = {key: reply.get(key) for key in ("role", "content", "reasoning_content", "tool_calls")}
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Sunny"}
    answer = chat(server, [*user("Spelled"), asked, result], tools=TOOLS, max_tokens=400)
    assert (answer["content"], answer["finish"]) == ("It is sunny.", "stop")


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    sizes = {"layers": 1, "width": 64, "ff": 64, "heads": 2, "kv_heads": 1, "head_size": 32}
    shape = dataclasses.replace(SHAPES["llama-1b"], **sizes, vocabulary=1024, context=4096)
    return write_shape_model(tmp_path_factory.mktemp("random") / "m.gguf", shape, "Q8_0")


SETTINGS = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["fast", "slow"]},
        "level": {"type": "integer", "minimum": 1, "maximum": 9},
        "sure": {"type": "boolean"},
    },
    "required": ["mode", "level"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "name", [None, "openbmb-MiniCPM5-1B", "LFM2.5-Instruct", "google-gemma-4-31B-it"]
)
def test_a_model_that_knows_nothing_is_steered(request, serve, random_model, tmp_path, name):
    """Without a name, the template has no tools and the generic form is used."""
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}me:")
    if name:
        template = request.getfixturevalue("outside_data") / "templates" / f"{name}.jinja"
    server = serve("-m", random_model, "--chat-template-file", template, "--reasoning", "off")
    tools = [*TOOLS, {"type": "function", "function": {"name": "set", "parameters": SETTINGS}}]
    choice = {"type": "function", "function": {"name": "set"}}
    shape = {"type": "json_schema", "json_schema": {"name": "settings", "schema": SETTINGS}}
    for seed in range(3):
        common = {"seed": seed, "temperature": 1, "max_tokens": 1500, "parallel_tool_calls": False}
        called = chat(server, "Go", tools=tools, tool_choice=choice, **common)
        answered = chat(server, "Go", response_format=shape, **common)
        assert (called["finish"], answered["finish"]) == ("tool_calls", "stop")
        assert [call["name"] for call in called["calls"]] == ["set"]
        for value in map(json.loads, [called["calls"][0]["arguments"], answered["content"]]):
            assert value["mode"] in ("fast", "slow") and value["level"] in range(1, 10)
            assert value.keys() <= SETTINGS["properties"].keys()


def test_parallel_calls_have_ids_of_their_own_and_can_be_limited(server):
    both = chat(server, "Twice", tools=TOOLS)
    assert both["content"] == "Both." and len({call["id"] for call in both["tool_calls"]}) == 2
    one = chat(server, "Twice", tools=TOOLS, parallel_tool_calls=False)
    assert (one["calls"], one["finish"]) == (both["calls"][:1], "tool_calls")
    assert one["usage"]["completion_tokens"] < both["usage"]["completion_tokens"] / 2 + 1


def test_no_call_is_made_when_none_is_wanted(server):
    reply = chat(server, "Weather", tools=TOOLS, tool_choice="none", max_tokens=20, seed=1)
    assert reply["calls"] == [] and "<tool_call>" not in (reply["content"] or "")


def test_a_stop_string_ends_the_work_on_its_last_token(server):
    stops = [f"never {number}" for number in range(3)] + ["lo th"]
    reply = chat(server, "Hi", stop=stops)
    assert (reply["content"], reply["usage"]["completion_tokens"]) == ("Hel", 2)


def test_control_tokens_are_hidden_but_can_stop(serve, tmp_path):
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", "One<|im_start|> two"))
    assert server.call("/completion", {"prompt": "a"})["content"] == "One two"
    assert server.call("/completion", {"prompt": "a", "stop": ["<|im_start|>"]})["content"] == "One"


def test_off_and_budgets_hold_where_the_template_always_opens_a_block(serve, tmp_path):
    template = CHATML.replace(
        r"{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
        r"{{- '<think>' }}",
    )
    scripts = {"": ["Long", *bytewise("😀"), " thought", "</think>", "Two."], "</think>": "Two."}
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", scripts, template=template))
    off = chat(server, "1+1?", reasoning_effort="none")
    assert (off["content"], off.get("reasoning_content")) == ("Two.", None)
    assert off["usage"]["completion_tokens"] == 2
    spent = chat(server, "1+1?", thinking_budget_tokens=2)
    assert (spent["content"], spent["reasoning_content"]) == ("Two.", "Long😀")


def test_with_tools_and_a_schema_a_call_is_still_possible(server):
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    assert chat(server, "Weather", tools=TOOLS, response_format=shape)["finish"] == "tool_calls"
    assert (
        chat(server, "Record", tools=TOOLS, response_format=shape)["content"] == '{"city": "Oslo"}'
    )


def test_a_broken_template_leaves_raw_prompts_working(serve, tmp_path):
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", "Yes.", template="{% if"))
    assert server.call("/completion", {"prompt": "a"})["content"] == "Yes."
    refused = server.request(CHAT, {"messages": user("Hi")})
    assert refused.status == 400 and "template" in refused.text
