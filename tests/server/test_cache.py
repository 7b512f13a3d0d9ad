"""No prompt is read twice: the cache on disk, preparing the next turn, and why the cache missed."""

import stat
from pathlib import Path

import pytest
from cli.commands import ON_CPU, call
from scripted_model import CHATML, write_scripted_model
from server.support import CHAT, TOOLS, WEATHER, tool_round, usage, user
from server_process import wait_for

RULES = "".join(f"rule {number}: be brief. " for number in range(30))
OPENING = [{"role": "system", "content": RULES}, *user("hello")]


def kept_files(cache_home):
    return list((cache_home / "stoker" / "prompts").glob("*"))


def timings(server, messages, **fields):
    return server.call(CHAT, {"messages": messages, "max_tokens": 1, **fields})["timings"]


@pytest.mark.parametrize("size", [600, pytest.param(4000, marks=pytest.mark.slow)])
def test_after_a_restart_only_the_new_turn_is_computed(launch, hybrid_flags, size):
    def answer(server, **fields):
        settings = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
        return server.call(CHAT, {"messages": messages, **settings, **fields})

    messages = user((RULES * 8)[:size])
    with launch(*hybrid_flags) as server:
        first, _ = usage(server, {"messages": messages})
    messages += [{"role": "assistant", "content": "Yes."}, *user("And now?")]
    with launch(*hybrid_flags) as server:
        restored, cold = answer(server), answer(server, cache_prompt=False)
        assert f"{first} from disk" in server.log
    assert restored["timings"]["cache_n"] == restored["timings"]["cache_disk_n"] == first
    assert restored["choices"] == cold["choices"]


def test_it_is_written_while_idle_and_outlasts_an_unload(serve, scripted, cache_home):
    server = serve("-m", scripted, "--sleep-idle-seconds", 3)
    assert f"kept for a week in {cache_home}/stoker/prompts, up to 10" in server.log
    prompt, _ = usage(server, {"messages": OPENING})
    wait_for(lambda: any(path.suffix == ".tokens" for path in kept_files(cache_home)))
    files = kept_files(cache_home)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700
    server.wait_for_log("unloaded")
    assert timings(server, OPENING)["cache_disk_n"] == prompt - 1


def test_keys_settings_and_changed_files_share_nothing(launch, tmp_path):
    def cached(*keys, flags=()):
        with launch("-m", model, "--api-key", "one,two", *flags) as server:
            headers = [{"Authorization": f"Bearer {key}"} for key in keys]
            return [usage(server, {"messages": OPENING}, each)[1] > 0 for each in headers]

    model = write_scripted_model(tmp_path / "m.gguf", "Yes.", context=2048)
    assert cached("one", flags=("-ctk", "i8")) == [False]
    assert cached("two", "one", flags=("-ctk", "i8", "-c", 1024)) == [False, True]
    assert cached("one", flags=("-ctk", "i16")) == [False]
    write_scripted_model(model, "Yep.", context=2048)
    assert cached("one", flags=("-ctk", "i8")) == [False]


def test_the_commands_that_keep_show_and_clear_it(stoker, scripted, cache_home, tmp_path):
    model = ("-m", scripted, *ON_CPU)
    (tmp_path / "text").write_text(RULES * 2)
    call(stoker, "bench", *model, "-p", 300, "-n", 0, "-d", 300, "-r", 1)
    call(stoker, "perplexity", *model, "-f", tmp_path / "text", "-c", 512)
    assert "disk cache" not in call(stoker, "run", *model, "-p", RULES, "--no-disk-cache")[1]
    assert not kept_files(cache_home)

    first, second = (call(stoker, "run", *model, "-p", RULES) for _ in range(2))
    assert first[0] == second[0] and "from disk" in second[1] and "from disk" not in first[1]
    assert "KiB of prompts in" in call(stoker, "cache")[0] and kept_files(cache_home)
    assert call(stoker, "cache", "clear")[0].startswith("deleted")
    assert not kept_files(cache_home)


def test_a_folder_that_cannot_be_made_is_a_warning(stoker, scripted, cache_home):
    (cache_home / "stoker").write_text("in the way")
    output, errors = call(stoker, "run", "-m", scripted, *ON_CPU, "-p", RULES)
    assert output and "warning: prompts are not kept on disk" in errors


def test_a_miss_names_the_message_or_tool_that_changed(server):
    def miss(messages, tools):
        return timings(server, messages, tools=tools).get("cache_miss")

    def other_tool(name, description):
        return {
            "type": "function",
            "function": WEATHER | {"name": name, "description": description},
        }

    tools = [*TOOLS, other_tool("clock", "Unlike weather"), other_tool("lamp", "Unlike clock")]
    messages = [*OPENING, *tool_round("rain " * 20), *tool_round("snow " * 20), *user("so?")]
    assert miss(messages, tools) is None
    assert miss([*messages, *tool_round(RULES[:100].upper())], tools) is None

    messages[3] = messages[3] | {"content": "rain, cleared"}
    found = miss(messages, tools)
    assert (found["cause"], found["place"]) == ("changed", "in message 4 (tool)")
    assert 150 < found["n"] < 250 and found["ms"] > 0
    server.wait_for_log(
        r"cache miss: the prompt changed at token \d+ in message 4 \(tool\), so \d+"
    )

    messages[2] = messages[2] | {"reasoning_content": "let me see"}
    assert miss(messages, tools)["place"] == "before message 3 (assistant)"
    assert miss(messages, [tools[0], tools[2], tools[1]])["place"] == 'in tool "lamp"'
    tools[1] = other_tool("clock", "The time")
    assert miss(messages, tools)["place"] == 'in tool "clock"'


def on_battery():

    return any(
        "Discharging" in p.read_text() for p in Path("/sys/class/power_supply").glob("*/status")
    )


@pytest.mark.skipif(on_battery(), reason="nothing is prepared on battery")
@pytest.mark.parametrize("flags", [(), ("--no-prepare",)])
def test_the_next_turn_is_prepared_while_the_user_reads(serve, tmp_path, cache_home, flags):
    answer = "so it goes, " * 12 + "and ends."
    script = [b"<think>", "hm", b"</think>", *(bytes([byte]) for byte in answer.encode())]
    template = CHATML.replace("if message.reasoning_content", "if false")
    model = write_scripted_model(tmp_path / "m.gguf", script, template=template, context=2048)
    server = serve("-m", model, *flags)
    message = server.call(CHAT, {"messages": OPENING})["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hm", answer)
    # Saving comes after preparing.
    wait_for(lambda: any(path.suffix == ".tokens" for path in kept_files(cache_home)))
    computed = timings(server, [*OPENING, message, *user("why?")])["prompt_n"]
    assert computed > len(answer) if flags else computed < 20
