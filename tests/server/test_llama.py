"""llama-server's own routes."""

import math

from scripted_model import CHATML, write_scripted_model
from server.support import GREETING, metrics, user


def test_completion_of_text_tokens_and_a_mix(server):
    for prompt in ("Hi", [72, 105], [72, "i"]):
        answer = server.call("/completion", {"prompt": prompt})
        assert (answer["content"], answer["stop_type"]) == (GREETING, "eos")
        assert (answer["tokens_evaluated"], answer["tokens_predicted"]) == (2, 4)
        timings = answer["timings"]
        assert (timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (2, 4)
    several = server.call("/completion", {"prompt": ["Hi", "Sunny"], "stop": [" sun"]})
    assert [(one["content"], one["stopping_word"]) for one in several] == [
        (GREETING, ""),
        ("It is", " sun"),
    ]


def test_completion_streams_its_tokens(server):
    whole = server.call("/completion", {"prompt": "Emoji", "return_tokens": True})
    chunks = server.stream("/completion", {"prompt": "Emoji"})
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] == "A😀B"
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_probabilities_of_the_whole_vocabulary(server):
    size = server.call("/models")["data"][0]["meta"]["n_vocab"]
    answer = server.call("/completion", {"prompt": "Hi", "n_predict": 1, "n_probs": 10**6})
    (first,) = answer["completion_probabilities"]
    assert sorted(top["id"] for top in first["top_logprobs"]) == list(range(size))
    total = sum(math.exp(top["logprob"]) for top in first["top_logprobs"])
    assert math.isclose(total, 1, rel_tol=1e-5)


def test_bias_ignore_eos_grammar_and_reading_only(server):
    def complete(**fields):
        return server.call("/completion", {"prompt": "Hi", "temperature": 0} | fields)

    for bias in ([[120, 1000]], {"120": 1000}, [["x", 1000]]):
        assert complete(logit_bias=bias, n_predict=3)["content"] == "xxx"
    (hello,) = complete(n_predict=1, return_tokens=True)["tokens"]
    assert complete(logit_bias=[[hello, False]], n_predict=1)["content"] != "Hello"
    endless = complete(ignore_eos=True, n_predict=30)
    assert (endless["tokens_predicted"], endless["stop_type"]) == (30, "limit")
    assert complete(grammar='root ::= "yes"')["content"] == "yes"
    assert complete(prompt="w" * 300, n_predict=0)["tokens_predicted"] == 0
    assert complete(prompt="w" * 300)["tokens_cached"] > 250
    assert complete(prompt="w" * 300, cache_prompt=False)["tokens_cached"] == 0


def test_infill(server):
    body = {"input_prefix": "ab", "input_suffix": "c", "input_extra": [{"text": "de"}]}
    answer = server.call("/infill", body)
    assert (answer["content"], answer["tokens_evaluated"]) == ("return a + b", 3 + 6)


def test_tokens_and_template(server):
    text = "é<|im_end|>"
    tokens = server.call("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    assert [token["piece"] for token in tokens] == [[0xC3], [0xA9], "<|im_end|>"]
    assert server.call("/detokenize", {"tokens": [t["id"] for t in tokens]})["content"] == text
    plain = server.call("/tokenize", {"content": text, "parse_special": False})["tokens"]
    assert bytes(plain).decode() == text
    assert server.call("/apply-template", {"messages": user("Hi")})["prompt"] == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_what_pi_discovers(server):
    (model,) = server.call("/models")["data"]
    assert (model["status"]["value"], model["meta"]["n_ctx"]) == ("loaded", 4096)
    assert model["architecture"]["input_modalities"] == ["text"]
    props = server.call("/props?model=scripted&autoload=false")
    assert (props["chat_template"], props["default_generation_settings"]["n_ctx"]) == (CHATML, 4096)
    assert "reasoning_effort_levels" not in props["chat_template_caps"]


def test_pi_discovers_levels_of_effort(serve, tmp_path):
    template = "{{- reasoning_effort }}" + CHATML
    server = serve("-m", write_scripted_model(tmp_path / "m.gguf", GREETING, template=template))
    levels = server.call("/props")["chat_template_caps"]["reasoning_effort_levels"]
    assert levels == ["none", "low", "medium", "high"]


def test_metrics_and_the_log_count_a_request(server):
    before = metrics(server)
    server.call("/completion", {"prompt": "q" * 77, "n_predict": 2})
    change = {key: value - before[key] for key, value in metrics(server).items()}
    assert change["llamacpp:prompt_tokens_total", "scripted"] == 77
    assert change["llamacpp:tokens_predicted_total", "scripted"] == 2
    assert change["stoker:replies_total", "max_tokens"] == 1
    line = server.log.splitlines()[-1]
    assert "/completion scripted: prompt 77 (0 reused, 77 computed at " in line
    assert "reply 2 at " in line and line.endswith(", max_tokens")


def test_flags_set_the_defaults(serve, scripted):
    server = serve("-m", scripted, "-a", 'a "<b>"\\', "-n", "1", "--reasoning", "off")
    answer = server.call("/v1/chat/completions", {"messages": user("Ponder")})
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ('a "<b>"\\', "Hello")
    assert server.call("/completion", {"prompt": "Hi", "n_predict": 9})["content"] == GREETING
    assert metrics(server)["stoker:healthy", 'a "<b>"\\'] == 1
